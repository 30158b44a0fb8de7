//! A local folder: the order of file operations that makes a save atomic and durable.

use std::cell::Cell;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::disk::NewFile;
use super::{Disk, Input, Storage, Upload};
use crate::error::{IoContext, Result};
use crate::hash::random_id;

#[derive(Clone)]
pub(crate) struct Folder {
    disk: Arc<dyn Disk>,
    path: PathBuf,
}

const TEMPORARY_PREFIX: &str = ".parablob-";
const TEMPORARY_SUFFIX: &str = ".tmp";

fn is_temporary(name: &str) -> bool {
    let id =
        name.strip_prefix(TEMPORARY_PREFIX).and_then(|rest| rest.strip_suffix(TEMPORARY_SUFFIX));
    id.is_some_and(|id| id.len() == 16 && id.bytes().all(|digit| digit.is_ascii_hexdigit()))
}

impl Folder {
    pub fn new(disk: Arc<dyn Disk>, path: &Path) -> Self {
        Self { disk, path: path.to_owned() }
    }

    fn temporary_path(&self) -> PathBuf {
        self.path.join(format!("{TEMPORARY_PREFIX}{:016x}{TEMPORARY_SUFFIX}", random_id()))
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
        for path in names.iter().filter(|name| is_temporary(name)).map(|name| self.path.join(name))
        {
            if let Ok(Some(_lock)) = self.disk.try_lock(&path) {
                drop(self.disk.remove(&path));
            }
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
        let (path, destination) = (self.temporary_path(), self.locate(name));
        let file = self
            .disk
            .create(&path, Some(&destination), durable)
            .cannot("create")
            .map_err(|error| error.in_file(&destination))?;
        Ok(Box::new(Pending {
            folder: self.clone(),
            file,
            path,
            destination,
            durable,
            committed: false,
        }))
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
    fn commit(&mut self) -> Result<()> {
        let Folder { disk, path: folder } = &self.folder;
        let mut commit = || {
            self.file.finish().cannot("write")?;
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
