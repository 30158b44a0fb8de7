//! A local folder: the order of file operations that makes a save atomic and durable.

use std::cell::Cell;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::disk::NewFile;
use super::{ABANDONED_AFTER, Disk, Guard, Input, Storage, Upload};
use crate::error::{IoContext, Result};
use crate::hash::random_id;

#[derive(Clone)]
pub(crate) struct Folder {
    disk: Arc<dyn Disk>,
    path: PathBuf,
}

const TEMPORARY_PREFIX: &str = ".parablob-";
const TEMPORARY_SUFFIX: &str = ".tmp";

pub(super) fn temporary_name() -> String {
    format!("{TEMPORARY_PREFIX}{:016x}{TEMPORARY_SUFFIX}", random_id())
}

pub(crate) fn is_temporary(name: &str) -> bool {
    let id =
        name.strip_prefix(TEMPORARY_PREFIX).and_then(|rest| rest.strip_suffix(TEMPORARY_SUFFIX));
    id.is_some_and(|id| id.len() == 16 && id.bytes().all(|digit| digit.is_ascii_hexdigit()))
}

impl Folder {
    pub fn new(disk: Arc<dyn Disk>, path: &Path) -> Self {
        Self { disk, path: path.to_owned() }
    }

    fn temporary_path(&self) -> PathBuf {
        self.path.join(temporary_name())
    }

    /// Removes what killed saves left here. Failing to is no reason to fail this save.
    fn sweep_temporaries(&self) {
        thread_local! {
            /// After a long listing, some saves skip theirs, or filling a folder would be quadratic.
            static SAVES_TO_SKIP: Cell<usize> = const { Cell::new(0) };
        }
        if SAVES_TO_SKIP.replace(SAVES_TO_SKIP.get().saturating_sub(1)) > 0 {
            return;
        }
        let names = self.disk.list(&self.path).unwrap_or_default();
        SAVES_TO_SKIP.set(names.len() / 1000);
        for name in names.iter().filter(|name| is_temporary(name)) {
            if let Ok(Some(_lock)) = self.claim(name, true) {
                drop(self.remove(name));
            }
        }
    }

    /// Starts a file at `path`, which is renamed on commit unless it is the destination.
    fn begin(&self, path: PathBuf, destination: PathBuf, durable: bool) -> Result<Pending> {
        let like = (path != destination).then_some(&*destination);
        let file = self.disk.create(&path, like, durable).cannot("create").map_err(|error| {
            // The file may have been made before the failure.
            if error.io_error().is_none_or(|cause| cause.kind() != ErrorKind::AlreadyExists) {
                drop(self.disk.remove(&path));
            }
            error.in_file(&destination)
        })?;
        Ok(Pending { folder: self.clone(), file, path, destination, durable, committed: false })
    }

    fn make_folder(&self, path: &Path) -> io::Result<()> {
        let Some(parent) = path.parent() else { return Ok(()) };
        let made = match self.disk.create_folder(path) {
            Err(error) if error.kind() == ErrorKind::NotFound && parent.parent().is_some() => {
                self.make_folder(parent).and_then(|()| self.disk.create_folder(path))
            }
            other => other,
        };
        match made {
            // Whoever made it may not have synced it. We may not be allowed to.
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                match self.disk.sync_folder(parent) {
                    Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(()),
                    synced => synced,
                }
            }
            made => made.and_then(|()| self.disk.sync_folder(parent)),
        }
    }
}

impl Storage for Folder {
    fn locate(&self, name: &Path) -> PathBuf {
        self.path.join(name)
    }

    fn open(&self, name: &Path) -> Result<Input> {
        let path = self.locate(name);
        let (file, len) =
            self.disk.open(&path).cannot("open").map_err(|error| error.in_file(&path))?;
        Ok(Input::new(file, len, path))
    }

    fn replace(&self, name: &Path, durable: bool) -> Result<Box<dyn Upload>> {
        self.sweep_temporaries();
        Ok(Box::new(self.begin(self.temporary_path(), self.locate(name), durable)?))
    }

    fn create(&self, name: &str) -> Result<Box<dyn Upload>> {
        Ok(Box::new(self.begin(self.path.join(name), self.path.join(name), true)?))
    }

    fn publish(&self, name: &str, contents: &[u8]) -> Result<bool> {
        let mut pending = self.begin(self.temporary_path(), self.path.join(name), true)?;
        let mut publish = || {
            pending.file.write_all(contents).and_then(|()| pending.file.finish())?;
            match self.disk.rename_new(&pending.path, &pending.destination) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(false),
                renamed => renamed?,
            }
            pending.committed = true;
            self.disk.sync_folder(&self.path).map(|()| true)
        };
        publish().cannot("write").map_err(|error| error.in_file(self.path.join(name)))
    }

    fn list(&self) -> Result<Vec<String>> {
        self.disk.list(&self.path).cannot("list").map_err(|error| error.in_file(&self.path))
    }

    fn remove(&self, name: &str) -> Result<()> {
        let path = self.path.join(name);
        match self.disk.remove(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.cannot("remove").map_err(|error| error.in_file(path)),
        }
    }

    fn sync(&self) -> Result<()> {
        self.disk.sync_folder(&self.path).cannot("sync").map_err(|error| error.in_file(&self.path))
    }

    fn prepare(&self) -> Result<()> {
        self.make_folder(&self.path)
            .cannot("create the folder")
            .map_err(|error| error.in_file(&self.path))
    }

    fn claim(&self, name: &str, has_lock: bool) -> Result<Option<Guard>> {
        let path = self.path.join(name);
        let claimed = match has_lock.then(|| self.disk.try_lock(&path)) {
            Some(Ok(lock)) => Ok(lock),
            _ => self
                .disk
                .age(&path)
                .map(|age| (age > ABANDONED_AFTER).then(|| Box::new(()) as Guard)),
        };
        match claimed {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            other => other.cannot("examine").map_err(|error| error.in_file(path)),
        }
    }

    fn is_local(&self) -> bool {
        true
    }
}

struct Pending {
    folder: Folder,
    file: Box<dyn NewFile>,
    path: PathBuf,
    destination: PathBuf,
    durable: bool,
    committed: bool,
}

impl Write for Pending {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    /// Does nothing: nobody may read the file before its commit.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Upload for Pending {
    fn finish(&mut self) -> Result<()> {
        self.file.finish().cannot("write").map_err(|error| error.in_file(&self.destination))
    }

    fn commit(&mut self) -> Result<()> {
        let Folder { disk, path: folder } = &self.folder;
        let mut commit = || {
            self.file.finish().cannot("write")?;
            if self.path == self.destination {
                // Nothing refers to this file yet, so if the sync fails it is simply removed.
                disk.sync_folder(folder).cannot("sync the folder")?;
                self.committed = true;
                return Ok(());
            }
            disk.rename(&self.path, &self.destination).cannot("replace")?;
            self.committed = true;
            if self.durable {
                disk.sync_folder(folder).cannot(
                    "sync the folder, so the file is saved but may not survive a power cut",
                )?;
            }
            Ok(())
        };
        commit().map_err(|error: crate::Error| error.in_file(&self.destination))
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if !self.committed {
            // If this fails, the next save's sweep finds the file unlocked.
            drop(self.folder.disk.remove(&self.path));
        }
    }
}
