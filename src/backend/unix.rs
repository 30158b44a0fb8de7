//! The file calls that differ from those of Windows.

use std::fs::{File, Metadata, TryLockError};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, fchown};
use std::path::Path;

use super::disk::Lock;

pub fn read_at(file: &File, offset: usize, to: &mut [u8]) -> io::Result<()> {
    file.read_exact_at(to, offset as u64)
}

pub fn write_at(file: &File, offset: usize, bytes: &[u8]) -> io::Result<()> {
    file.write_all_at(bytes, offset as u64)
}

/// On macOS `sync_all` is `F_FULLFSYNC`, which empties the drive's cache as `fsync` there does not.
pub fn sync(file: &File) -> io::Result<()> {
    // A network share has no such call, and leaves its drives to its server.
    let lacks_it = |code| cfg!(target_os = "macos") && matches!(code, libc::ENOTSUP | libc::ENOTTY);
    match file.sync_all() {
        Err(cause) if cause.raw_os_error().is_some_and(lacks_it) => {
            // SAFETY: the descriptor is open.
            match unsafe { libc::fsync(std::os::fd::AsRawFd::as_raw_fd(file)) } {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error()),
            }
        }
        synced => synced,
    }
}

pub fn sync_folder(path: &Path) -> io::Result<()> {
    sync(&File::open(path)?)
}

/// macOS has a second number for a call that a volume lacks, which std does not sort.
pub fn link(from: &Path, to: &Path) -> io::Result<()> {
    std::fs::hard_link(from, to).map_err(|cause| match cause.raw_os_error() {
        Some(libc::ENOTSUP) => io::ErrorKind::Unsupported.into(),
        _ => cause,
    })
}

pub fn lock(file: &File, lock: Lock) -> Result<(), TryLockError> {
    match lock {
        Lock::Wait => file.lock().map_err(TryLockError::Error),
        Lock::TryExclusive => file.try_lock(),
        Lock::TryShared => file.try_lock_shared(),
    }
}

pub fn unlock(file: &File) {
    drop(file.unlock());
}

pub fn device(metadata: &Metadata) -> u64 {
    metadata.dev()
}

/// Only root may give a file away, and only a member may choose its group.
pub fn imitate_owner(file: &File, old: &Metadata) {
    drop(
        fchown(file, Some(old.uid()), Some(old.gid()))
            .or_else(|_| fchown(file, None, Some(old.gid()))),
    );
}
