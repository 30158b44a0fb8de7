//! The operating system's disk.

use std::fs::{self, File, Metadata, TryLockError};
use std::io;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::SystemTime;

use super::disk::{Access, Disk, DiskFile, Kind, Lock, Stat};
use super::{ReadFile, descriptors};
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
    #[cfg(unix)]
    let device = std::os::unix::fs::MetadataExt::dev(&metadata);
    #[cfg(not(unix))]
    let device = 0;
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
        fs::hard_link(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn create_folder(&self, path: &Path) -> io::Result<()> {
        fs::create_dir(path)
    }

    fn sync_folder(&self, path: &Path) -> io::Result<()> {
        if cfg!(windows) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        File::open(or_current(path))?.sync_all()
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
        *ID.get_or_init(|| fs::read("/proc/sys/kernel/random/boot_id").ok().map(|id| hash(&id)))
    }
}

impl ReadFile for RealFile {
    #[cfg(unix)]
    fn read_at(&self, offset: usize, to: &mut [u8]) -> io::Result<()> {
        std::os::unix::fs::FileExt::read_exact_at(&self.file, to, offset as u64)
    }

    #[cfg(windows)]
    fn read_at(&self, mut offset: usize, mut to: &mut [u8]) -> io::Result<()> {
        while !to.is_empty() {
            match std::os::windows::fs::FileExt::seek_read(&self.file, to, offset as u64)? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                read => (offset, to) = (offset + read, &mut to[read..]),
            }
        }
        Ok(())
    }

    fn local_file(&self) -> Option<&File> {
        Some(&self.file)
    }
}

impl DiskFile for RealFile {
    fn stat(&self) -> io::Result<Stat> {
        stat(self.file.metadata()?)
    }

    #[cfg(unix)]
    fn write_at(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        std::os::unix::fs::FileExt::write_all_at(&self.file, bytes, offset as u64)
    }

    #[cfg(windows)]
    fn write_at(&self, mut offset: usize, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match std::os::windows::fs::FileExt::seek_write(&self.file, bytes, offset as u64)? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                written => (offset, bytes) = (offset + written, &bytes[written..]),
            }
        }
        Ok(())
    }

    fn set_direct(&self, direct: bool) -> io::Result<()> {
        system::set_direct(&self.file, direct)
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync_all()
    }

    fn close_duplicate(&self) -> io::Result<()> {
        descriptors::close(self.file.try_clone()?)
    }

    fn lock(&self, lock: Lock) -> io::Result<bool> {
        let outcome = match lock {
            Lock::Wait => self.file.lock().map_err(TryLockError::Error),
            Lock::TryExclusive => self.file.try_lock(),
            Lock::TryShared => self.file.try_lock_shared(),
        };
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
        #[cfg(unix)]
        {
            use std::os::unix::fs::{MetadataExt, fchown};
            // Only root may give a file away, and only a member may choose its group.
            drop(
                fchown(&self.file, Some(old.uid()), Some(old.gid()))
                    .or_else(|_| fchown(&self.file, None, Some(old.gid()))),
            );
        }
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
            drop(self.file.unlock());
        }
        descriptors::keep_from_children(&self.file, false);
    }
}

#[cfg(target_os = "linux")]
mod system {
    use std::fs::File;
    use std::io;
    use std::os::fd::AsRawFd;
    use std::path::{Path, PathBuf};

    use rustix::fs::{self, Advice, AtFlags, CWD, Mode, OFlags, RenameFlags};

    /// This doubles the kernel's read-ahead, which is what bounds a cold load.
    pub fn expect_sequential_reads(file: &File) {
        let _ = fs::fadvise(file, 0, None, Advice::Sequential);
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
}

#[cfg(not(target_os = "linux"))]
mod system {
    use std::fs::File;
    use std::io::{self, ErrorKind::Unsupported};
    use std::path::Path;

    pub fn expect_sequential_reads(_: &File) {}

    pub fn create_unnamed(_: &Path) -> io::Result<File> {
        Err(Unsupported.into())
    }

    pub fn give_name(_: &File, _: &Path) -> io::Result<()> {
        Err(Unsupported.into())
    }

    pub fn rename_new(_: &Path, _: &Path) -> io::Result<()> {
        Err(Unsupported.into())
    }

    pub fn set_direct(_: &File, _: bool) -> io::Result<()> {
        Ok(())
    }
}
