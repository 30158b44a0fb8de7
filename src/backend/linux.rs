//! The calls that only Linux has.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, Advice, AtFlags, CWD, Mode, OFlags, RenameFlags};
use rustix::io::{Errno, ReadWriteFlags, preadv2};
use rustix::process::{Resource, getrlimit};

/// This doubles the kernel's read-ahead, which is what bounds a cold read through the cache.
pub fn expect_sequential_reads(file: &File) {
    let _ = fs::fadvise(file, 0, None, Advice::Sequential);
}

/// Whether the page cache has this byte. Unlike `mincore` and `cachestat`, asking by a read is right
/// for other users' files and under overlays too. Network file systems refuse the question.
pub fn is_cached(file: &File, offset: usize) -> io::Result<bool> {
    let mut byte = [0];
    match preadv2(
        file,
        &mut [io::IoSliceMut::new(&mut byte)],
        offset as u64,
        ReadWriteFlags::NOWAIT,
    ) {
        Ok(_) => Ok(true),
        Err(Errno::AGAIN) => Ok(false),
        Err(refusal) => Err(refusal.into()),
    }
}

/// The same file, even if it has lost its name, for reads that go past the page cache.
pub fn reopen_direct(file: &File) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::DIRECT | OFlags::CLOEXEC;
    Ok(File::from(fs::open(descriptor_path(file), flags, Mode::empty())?))
}

/// One read, which is short at the end of the file.
pub fn read_some(file: &File, offset: usize, to: &mut [u8]) -> io::Result<usize> {
    file.read_at(to, offset as u64)
}

pub fn create_unnamed(folder: &Path) -> io::Result<File> {
    let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
    let file = File::from(fs::open(folder, flags, Mode::from(0o666))?);
    // It can be given a name only through /proc.
    descriptor_path(&file).metadata().map(|_| file)
}

fn descriptor_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

pub fn give_name(file: &File, path: &Path) -> io::Result<()> {
    Ok(fs::linkat(CWD, descriptor_path(file), CWD, path, AtFlags::SYMLINK_FOLLOW)?)
}

pub fn rename_new(from: &Path, to: &Path) -> io::Result<()> {
    Ok(fs::renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE)?)
}

pub fn set_direct(file: &File, direct: bool) -> io::Result<()> {
    let mut flags = fs::fcntl_getfl(file)?;
    flags.set(OFlags::DIRECT, direct);
    Ok(fs::fcntl_setfl(file, flags)?)
}

/// Whether it is on ext4 or XFS. Allocating ahead pays there, and on some other
/// file systems it costs compression, or a request to a server.
pub fn has_extents(file: &File) -> bool {
    fs::fstatfs(file).is_ok_and(|system| matches!(system.f_type, 0xef53 | 0x5846_5342))
}

pub fn allocate(file: &File, bytes: Range<usize>) -> io::Result<()> {
    // Passing this limit raises a signal, and the file itself might have stayed within it.
    if getrlimit(Resource::Fsize).current.is_some() {
        return Err(io::ErrorKind::Unsupported.into());
    }
    Ok(fs::fallocate(file, fs::FallocateFlags::empty(), bytes.start as u64, bytes.len() as u64)?)
}

pub fn boot_id() -> Option<Vec<u8>> {
    std::fs::read("/proc/sys/kernel/random/boot_id").ok()
}
