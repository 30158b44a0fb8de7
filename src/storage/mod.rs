//! Where files live: a private seam with a local folder under it, and under that a disk.

#[cfg(target_os = "linux")]
mod direct;
mod disk;
mod folder;
mod input;
#[cfg(feature = "s3")]
mod s3;
#[cfg(test)]
pub(crate) mod simulated;

use std::any::Any;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub(crate) use disk::{Disk, RealDisk};
pub(crate) use folder::{Folder, is_temporary};
pub(crate) use input::{Input, ReadFile};

use crate::error::{IoContext, Result, err};

/// A flat set of named files. Errors name the file.
pub(crate) trait Storage: Send + Sync {
    /// What to call a file in messages.
    fn locate(&self, name: &Path) -> PathBuf;

    fn open(&self, name: &Path) -> Result<Input>;

    /// Starts a file that, on commit, takes the place of any other of its name in one step.
    fn replace(&self, name: &Path, durable: bool) -> Result<Box<dyn Upload>>;

    /// Starts a file whose name was never used. Its commit makes it durable. Where there are
    /// locks, it holds one until it is dropped.
    fn create(&self, name: &str) -> Result<Box<dyn Upload>>;

    /// Makes a small file, whole and durable, unless the name is taken: then it returns false.
    /// After an error the file may or may not be there.
    fn publish(&self, name: &str, contents: &[u8]) -> Result<bool>;

    /// The names, in any order. A folder that does not exist is `NotFound`.
    fn list(&self) -> Result<Vec<String>>;

    /// A file that is gone already is no error.
    fn remove(&self, name: &str) -> Result<()>;

    /// Makes durable whatever others have published.
    fn sync(&self) -> Result<()>;

    /// Makes the folder, durably, if it is missing.
    fn prepare(&self) -> Result<()>;

    /// Something to hold while a file is removed, if its writer has certainly finished or died.
    /// That is known from its lock if `has_lock` and locks work, and otherwise after a day.
    fn claim(&self, name: &str, has_lock: bool) -> Result<Option<Guard>>;

    /// Whether reading is cheap, and nothing under us checks the bytes at rest.
    fn is_local(&self) -> bool;
}

/// No save takes this long.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 60 * 60);

/// A file being written. Dropping it before its commit removes it.
pub(crate) trait Upload: Write + Send {
    /// Does the slow part of the commit, and frees the buffers. Nothing more may be written.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }

    fn commit(&mut self) -> Result<()>;
}

/// Something to hold on to, such as a lock.
pub(crate) type Guard = Box<dyn Any + Send>;

/// Splits a path into the storage that holds it and its name there.
pub(crate) fn resolve(path: &Path) -> Result<(Arc<dyn Storage>, PathBuf)> {
    let (parent, name) = match path.to_str().filter(|_| is_remote(path)) {
        Some(url) => url
            .rsplit_once('/')
            .filter(|(parent, _)| is_remote(parent.as_ref()))
            .map(|(parent, name)| (parent.as_ref(), name.as_ref())),
        None => path.file_name().map(|name| (path.parent().unwrap_or(Path::new("")), name)),
    }
    .filter(|(_, name)| !name.is_empty())
    .ok_or_else(|| err!(InvalidInput, "this is not the name of a file").in_file(path))?;
    Ok((folder(parent)?, name.into()))
}

/// The scheme and the rest, if the path is a URL.
fn url(path: &Path) -> Option<(&str, &str)> {
    path.to_str()?
        .split_once("://")
        .filter(|(scheme, _)| scheme.len() > 1 && scheme.bytes().all(|c| c.is_ascii_alphanumeric()))
}

pub(crate) fn is_remote(path: &Path) -> bool {
    url(path).is_some()
}

/// The threads to read with, where 0 is the default. Requests mostly wait, so more than the cores pay.
pub(crate) fn reading_threads(path: &Path, requested: usize) -> usize {
    if requested == 0 && is_remote(path) { 32 } else { requested }
}

pub(crate) fn folder(path: &Path) -> Result<Arc<dyn Storage>> {
    match url(path) {
        // Path libraries fold the two slashes, and the checkpoints would land on the local disk.
        None if path.starts_with("s3:") => Err(err!(
            InvalidInput,
            "an S3 address needs both slashes of s3://; pass it as text, not as a path object"
        )
        .in_file(path)),
        None => Ok(Arc::new(Folder::new(Arc::new(RealDisk), path))),
        #[cfg(feature = "s3")]
        Some(("s3", location)) => Ok(Arc::new(s3::Prefix::new(location)?)),
        #[cfg(not(feature = "s3"))]
        Some(("s3", _)) => Err(err!(Unsupported, "this build lacks the s3 feature").in_file(path)),
        Some((scheme, _)) => {
            Err(err!(Unsupported, "{scheme}:// is not supported; only local paths and s3:// are"))
        }
    }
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
