//! Where files live: a private seam with a local folder under it, and under that a disk.

#[cfg(target_os = "linux")]
mod direct;
mod disk;
mod folder;
mod input;

use std::any::Any;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(crate) use disk::{Disk, RealDisk};
pub(crate) use folder::Folder;
pub(crate) use input::{Input, ReadFile};

use crate::error::{IoContext, Result, err};

/// A flat set of named files. Errors name the file.
pub(crate) trait Storage: Send + Sync {
    /// What to call a file in messages.
    fn locate(&self, name: &Path) -> PathBuf;

    fn open(&self, name: &Path) -> Result<Input>;

    /// Starts a file that, on commit, takes the place of any other of its name in one step.
    fn replace(&self, name: &Path, durable: bool) -> Result<Box<dyn Upload>>;
}

/// A file being written. Dropping it before its commit removes it.
pub(crate) trait Upload: Write + Send {
    fn commit(&mut self) -> Result<()>;
}

/// Something to hold on to, such as a lock.
pub(crate) type Guard = Box<dyn Any + Send>;

/// Splits a path into the storage that holds it and its name there.
pub(crate) fn resolve(path: &Path) -> Result<(Arc<dyn Storage>, PathBuf)> {
    let name = path
        .file_name()
        .ok_or_else(|| err!(InvalidInput, "this is not the name of a file").in_file(path))?;
    let folder = Folder::new(Arc::new(RealDisk), path.parent().unwrap_or(Path::new("")));
    Ok((Arc::new(folder), name.into()))
}

/// Starts an atomic replacement of the file at `path`.
///
/// As with an ordinary write, a symbolic link is followed, and a pipe or a device is written
/// to: renaming over those would destroy them.
pub(crate) fn create(path: &Path, durable: bool) -> Result<Box<dyn Upload>> {
    let mut target = path.to_owned();
    if let Ok(metadata) = path.metadata() {
        if !metadata.is_file() {
            let file = std::fs::File::options().write(true).open(path).cannot("write");
            return Ok(Box::new(std::io::BufWriter::new(
                file.map_err(|error| error.in_file(path))?,
            )));
        } else if path.is_symlink() {
            target = path
                .canonicalize()
                .cannot("follow the link")
                .map_err(|error| error.in_file(path))?;
        }
    }
    let (storage, name) = resolve(&target)?;
    storage.replace(&name, durable)
}

impl Upload for std::io::BufWriter<std::fs::File> {
    fn commit(&mut self) -> Result<()> {
        self.flush().cannot("write")
    }
}

/// Checks that a name found in one file can only mean a file at or below that file's folder.
pub(crate) fn confined(name: &str) -> Result<&Path> {
    use std::path::Component::{CurDir, Normal};
    let path = Path::new(name);
    let stays = path.components().all(|part| matches!(part, Normal(_) | CurDir))
        && path.file_name().is_some()
        && !name.contains(['\\', '\0']);
    if stays {
        Ok(path)
    } else {
        Err(err!(Damaged, "it refers to \"{name}\", which is not a file in its folder"))
    }
}
