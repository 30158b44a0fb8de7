//! The operating system's disk.

use std::fs::{self, File, Metadata, TryLockError};
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::SystemTime;

use super::disk::{Access, Disk, DiskFile, Kind, Lock, Stat};
use super::{ReadFile, descriptors, family, system};
use crate::base::hash::hash;

pub(crate) struct RealDisk;

struct RealFile {
    file: File,
    is_locked: AtomicBool,
}

fn or_current(folder: &Path) -> &Path {
    if folder.as_os_str().is_empty() { Path::new(".") } else { folder }
}

fn stat(metadata: Metadata) -> io::Result<Stat> {
    let kind = match metadata.file_type() {
        kind if kind.is_file() => Kind::File,
        kind if kind.is_dir() => Kind::Folder,
        _ => Kind::Other,
    };
    let device = family::device(&metadata);
    Ok(Stat { kind, len: metadata.len() as usize, modified: metadata.modified()?, device })
}

impl Disk for RealDisk {
    fn open(&self, path: &Path, access: Access) -> io::Result<Box<dyn DiskFile>> {
        let file = match access {
            Access::Read => File::open(path).inspect(system::expect_sequential_reads),
            Access::Write => File::options().write(true).open(path),
            Access::CreateNew => File::create_new(path),
            Access::CreateUnnamed => system::create_unnamed(or_current(path)),
        };
        Ok(Box::new(RealFile { file: file?, is_locked: false.into() }))
    }

    fn stat(&self, path: &Path) -> io::Result<Stat> {
        stat(fs::metadata(or_current(path))?)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn rename_new(&self, from: &Path, to: &Path) -> io::Result<()> {
        system::rename_new(from, to)
    }

    fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        family::link(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn create_folder(&self, path: &Path) -> io::Result<()> {
        fs::create_dir(path)
    }

    fn sync_folder(&self, path: &Path) -> io::Result<()> {
        family::sync_folder(or_current(path))
    }

    fn list(&self, path: &Path) -> io::Result<Vec<String>> {
        fs::read_dir(or_current(path))?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect()
    }

    fn now(&self) -> SystemTime {
        SystemTime::now()
    }

    fn boot_id(&self) -> Option<u128> {
        static ID: OnceLock<Option<u128>> = OnceLock::new();
        *ID.get_or_init(|| system::boot_id().map(|id| hash(&id)))
    }
}

impl ReadFile for RealFile {
    fn read_at(&self, offset: usize, to: &mut [u8]) -> io::Result<()> {
        family::read_at(&self.file, offset, to)
    }

    fn local_file(&self) -> Option<&File> {
        Some(&self.file)
    }
}

impl DiskFile for RealFile {
    fn stat(&self) -> io::Result<Stat> {
        stat(self.file.metadata()?)
    }

    fn write_at(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        family::write_at(&self.file, offset, bytes)
    }

    fn allocate(&self, bytes: Range<usize>) -> io::Result<()> {
        if !system::has_extents(&self.file) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        system::allocate(&self.file, bytes)
    }

    fn set_len(&self, len: usize) -> io::Result<()> {
        self.file.set_len(len as u64)
    }

    fn set_direct(&self, direct: bool) -> io::Result<()> {
        system::set_direct(&self.file, direct)
    }

    fn sync(&self) -> io::Result<()> {
        family::sync(&self.file)
    }

    fn close_duplicate(&self) -> io::Result<()> {
        descriptors::close(self.file.try_clone()?)
    }

    fn lock(&self, lock: Lock) -> io::Result<bool> {
        let outcome = family::lock(&self.file, lock);
        self.is_locked.store(outcome.is_ok(), Relaxed);
        match outcome {
            Err(TryLockError::Error(cause)) => Err(cause),
            other => Ok(other.is_ok()),
        }
    }

    fn give_name(&self, path: &Path) -> io::Result<()> {
        system::give_name(&self.file, path)
    }

    fn imitate(&self, other: &Path) -> io::Result<()> {
        let Ok(old) = fs::metadata(other) else { return Ok(()) };
        family::imitate_owner(&self.file, &old);
        if self.file.metadata()?.permissions() != old.permissions() {
            self.file.set_permissions(old.permissions())?;
        }
        Ok(())
    }

    fn keep_from_children(&self) {
        descriptors::keep_from_children(&self.file, true);
    }
}

impl Drop for RealFile {
    fn drop(&mut self) {
        // Closing is not enough if a forked child has inherited the descriptor.
        if *self.is_locked.get_mut() {
            family::unlock(&self.file);
        }
        descriptors::keep_from_children(&self.file, false);
    }
}
