//! The file calls that differ from those of Unix.

use std::fs::{File, Metadata, TryLockError};
use std::io::{self, ErrorKind};
use std::os::windows::fs::{FileExt, OpenOptionsExt};
use std::os::windows::io::AsRawHandle;
use std::path::Path;

use windows_sys::Win32::Foundation::{
    ERROR_ACCESS_DENIED, ERROR_INVALID_FUNCTION, ERROR_LOCK_VIOLATION, ERROR_NOT_SUPPORTED,
};
use windows_sys::Win32::Storage::FileSystem::{
    FILE_FLAG_BACKUP_SEMANTICS, LOCKFILE_EXCLUSIVE_LOCK, LOCKFILE_FAIL_IMMEDIATELY, LockFileEx,
    UnlockFile,
};
use windows_sys::Win32::System::IO::OVERLAPPED;

use super::disk::Lock;

/// A lock here keeps readers from the bytes under it, so ours is on a byte that no file reaches.
const LOCKED_OFFSET_HIGH: u32 = 1 << 30;

pub fn read_at(file: &File, mut offset: usize, mut to: &mut [u8]) -> io::Result<()> {
    while !to.is_empty() {
        match file.seek_read(to, offset as u64)? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            read => (offset, to) = (offset + read, &mut to[read..]),
        }
    }
    Ok(())
}

pub fn write_at(file: &File, mut offset: usize, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match file.seek_write(bytes, offset as u64)? {
            0 => return Err(ErrorKind::WriteZero.into()),
            written => (offset, bytes) = (offset + written, &bytes[written..]),
        }
    }
    Ok(())
}

pub fn sync(file: &File) -> io::Result<()> {
    file.sync_all()
}

fn is_one_of(cause: &io::Error, codes: &[u32]) -> bool {
    cause.raw_os_error().is_some_and(|code| codes.contains(&(code as u32)))
}

/// NTFS flushes a folder that is open for writing. Shares and other file systems may refuse.
pub fn sync_folder(path: &Path) -> io::Result<()> {
    let folder = File::options().write(true).custom_flags(FILE_FLAG_BACKUP_SEMANTICS).open(path);
    folder.and_then(|folder| folder.sync_all()).map_err(or_unsupported)
}

/// FAT, exFAT and many shares have no links.
pub fn link(from: &Path, to: &Path) -> io::Result<()> {
    std::fs::hard_link(from, to).map_err(or_unsupported)
}

fn or_unsupported(cause: io::Error) -> io::Error {
    let refusals = [ERROR_ACCESS_DENIED, ERROR_INVALID_FUNCTION, ERROR_NOT_SUPPORTED];
    if is_one_of(&cause, &refusals) { ErrorKind::Unsupported.into() } else { cause }
}

pub fn lock(file: &File, lock: Lock) -> Result<(), TryLockError> {
    let flags = match lock {
        Lock::Wait => LOCKFILE_EXCLUSIVE_LOCK,
        Lock::TryExclusive => LOCKFILE_EXCLUSIVE_LOCK | LOCKFILE_FAIL_IMMEDIATELY,
        Lock::TryShared => LOCKFILE_FAIL_IMMEDIATELY,
    };
    let mut place = OVERLAPPED::default();
    place.Anonymous.Anonymous.OffsetHigh = LOCKED_OFFSET_HIGH;
    // SAFETY: the handle is open and synchronous, so the call has done with `place` when it returns.
    if unsafe { LockFileEx(file.as_raw_handle(), flags, 0, 1, 0, &mut place) } != 0 {
        return Ok(());
    }
    Err(match io::Error::last_os_error() {
        cause if is_one_of(&cause, &[ERROR_LOCK_VIOLATION]) => TryLockError::WouldBlock,
        cause => TryLockError::Error(cause),
    })
}

pub fn unlock(file: &File) {
    // SAFETY: the handle is open.
    unsafe { UnlockFile(file.as_raw_handle(), 0, LOCKED_OFFSET_HIGH, 1, 0) };
}

pub fn device(_: &Metadata) -> u64 {
    0
}

pub fn imitate_owner(_: &File, _: &Metadata) {}
