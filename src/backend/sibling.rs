//! The other files of a checkpoint, which may be more than a process may hold open.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::disk::{Access, Disk, DiskFile, Stat};
use super::{ReadFile, descriptors};

static HELD: AtomicUsize = AtomicUsize::new(0);

/// Keeps the file open while such files have less than a quarter of the process's descriptors.
pub(super) fn hold_or_reopen(
    disk: &Arc<dyn Disk>,
    path: PathBuf,
    file: Box<dyn DiskFile>,
    stat: Stat,
) -> Box<dyn ReadFile> {
    let others = HELD.fetch_add(1, Relaxed);
    let held = Held(file);
    match others < descriptors::limit() / 4 {
        true => Box::new(held),
        false => Box::new(Reopened { disk: disk.clone(), path, stat }),
    }
}

struct Held(Box<dyn DiskFile>);

impl ReadFile for Held {
    fn read_at(&self, offset: usize, to: &mut [u8]) -> io::Result<()> {
        self.0.read_at(offset, to)
    }

    fn local_file(&self) -> Option<&File> {
        self.0.local_file()
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        HELD.fetch_sub(1, Relaxed);
    }
}

struct Reopened {
    disk: Arc<dyn Disk>,
    path: PathBuf,
    stat: Stat,
}

impl ReadFile for Reopened {
    fn read_at(&self, offset: usize, to: &mut [u8]) -> io::Result<()> {
        let file = self.disk.open(&self.path, Access::Read)?;
        let now = file.stat()?;
        if (now.len, now.modified) != (self.stat.len, self.stat.modified) {
            return Err(io::Error::other("the file was changed or replaced while it was open"));
        }
        file.read_at(offset, to)
    }
}
