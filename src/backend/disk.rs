//! The seam under a local folder: one method for each system call, with no decisions. Tests put
//! a faulty disk here, so that they run all the logic that users run.

use std::io;
use std::ops::Range;
use std::path::Path;
use std::time::SystemTime;

use super::ReadFile;

pub(crate) trait Disk: Send + Sync {
    fn open(&self, path: &Path, access: Access) -> io::Result<Box<dyn DiskFile>>;
    /// Follows symbolic links.
    fn stat(&self, path: &Path) -> io::Result<Stat>;
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// A rename that fails with `AlreadyExists` where the other would replace.
    fn rename_new(&self, from: &Path, to: &Path) -> io::Result<()>;
    fn link(&self, from: &Path, to: &Path) -> io::Result<()>;
    fn remove(&self, path: &Path) -> io::Result<()>;
    fn create_folder(&self, path: &Path) -> io::Result<()>;
    fn sync_folder(&self, path: &Path) -> io::Result<()>;
    fn list(&self, path: &Path) -> io::Result<Vec<String>>;
    /// This machine's clock, which need not agree with the disk's.
    fn now(&self) -> SystemTime;
    /// Differs between machines, and between the boots of one.
    fn boot_id(&self) -> Option<u128>;
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    Read,
    /// To a file that exists, which is left as it is.
    Write,
    CreateNew,
    /// The path is a folder. The file has no name, so the kernel frees it if we are killed.
    CreateUnnamed,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    File,
    Folder,
    Other,
}

#[derive(Clone, Copy)]
pub(crate) struct Stat {
    pub kind: Kind,
    pub len: usize,
    pub modified: SystemTime,
    /// Differs between the file systems that are mounted.
    pub device: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Lock {
    /// Waits for an exclusive lock.
    Wait,
    TryExclusive,
    TryShared,
}

pub(crate) trait DiskFile: ReadFile {
    fn stat(&self) -> io::Result<Stat>;
    fn write_at(&self, offset: usize, bytes: &[u8]) -> io::Result<()>;
    /// Reserves space, which lengthens the file. It is `Unsupported` where that would not pay.
    fn allocate(&self, bytes: Range<usize>) -> io::Result<()>;
    fn set_len(&self, len: usize) -> io::Result<()>;
    /// Whether writes go past the page cache.
    fn set_direct(&self, direct: bool) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
    /// Closes a second descriptor. A network file system reports the errors of earlier writes then.
    fn close_duplicate(&self) -> io::Result<()>;
    /// Whether it got the lock, which lasts until the file is dropped.
    fn lock(&self, lock: Lock) -> io::Result<bool>;
    /// For a file that was made with none.
    fn give_name(&self, path: &Path) -> io::Result<()>;
    /// Takes the owner and the permissions of another file, if that exists.
    fn imitate(&self, other: &Path) -> io::Result<()>;
    /// Makes sure that a forked child does not keep this file open.
    fn keep_from_children(&self);
}
