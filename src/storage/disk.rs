//! The file operations that durability rests on, so that tests can put a faulty disk under them.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{Guard, ReadFile};

pub(crate) trait Disk: Send + Sync {
    /// The file, and its length.
    fn open(&self, path: &Path) -> io::Result<(Box<dyn ReadFile>, usize)>;
    /// Makes a file that must not exist, and holds its lock until it is dropped.
    /// It takes the permissions of `like`, if that exists.
    fn create(
        &self,
        path: &Path,
        like: Option<&Path>,
        durable: bool,
    ) -> io::Result<Box<dyn NewFile>>;
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// A rename that fails with `AlreadyExists` where the other would replace.
    fn rename_new(&self, from: &Path, to: &Path) -> io::Result<()>;
    fn remove(&self, path: &Path) -> io::Result<()>;
    fn create_folder(&self, path: &Path) -> io::Result<()>;
    /// The time since the file was last written.
    fn age(&self, path: &Path) -> io::Result<Duration>;
    fn sync_folder(&self, path: &Path) -> io::Result<()>;
    fn list(&self, path: &Path) -> io::Result<Vec<String>>;
    /// Takes a file's lock if its writer has let go of it.
    fn try_lock(&self, path: &Path) -> io::Result<Option<Guard>>;
}

pub(crate) trait NewFile: Write + Send {
    /// After this the file is whole under its name, and synced if it was made durable.
    /// Its folder is not synced.
    fn finish(&mut self) -> io::Result<()>;
}

pub(crate) struct RealDisk;

fn or_current(folder: &Path) -> &Path {
    if folder.as_os_str().is_empty() { Path::new(".") } else { folder }
}

impl Disk for RealDisk {
    fn open(&self, path: &Path) -> io::Result<(Box<dyn ReadFile>, usize)> {
        // Checked first, because opening a pipe blocks.
        match fs::metadata(path)?.file_type() {
            kind if kind.is_file() => {}
            kind if kind.is_dir() => return Err(io::ErrorKind::IsADirectory.into()),
            _ => {
                return Err(io::Error::other(
                    "it is a pipe or a device, and the reader has to seek",
                ));
            }
        }
        let file = File::open(path)?;
        // This doubles the kernel's read-ahead, which is what bounds a cold load.
        #[cfg(target_os = "linux")]
        let _ = rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::Sequential);
        let len = file.metadata()?.len() as usize;
        Ok((Box::new(file), len))
    }

    fn create(
        &self,
        path: &Path,
        like: Option<&Path>,
        durable: bool,
    ) -> io::Result<Box<dyn NewFile>> {
        let (file, unnamed) =
            match create_unnamed(or_current(path.parent().unwrap_or(Path::new("")))) {
                Some(file) => (file, Some(path.to_owned())),
                None => (File::create_new(path)?, None),
            };
        // A file system without locks refuses them to collectors too.
        drop(file.lock());
        if unnamed.is_none() && !path.exists() {
            // A collector came between the name and the lock, and took it for a dead writer's.
            return self.create(path, like, durable);
        }
        if let Some(old) = like.and_then(|like| fs::metadata(like).ok()) {
            #[cfg(unix)]
            {
                use std::os::unix::fs::{MetadataExt, fchown};
                // Only root may give a file away, and only a member may choose its group.
                drop(
                    fchown(&file, Some(old.uid()), Some(old.gid()))
                        .or_else(|_| fchown(&file, None, Some(old.gid()))),
                );
            }
            if file.metadata()?.permissions() != old.permissions() {
                file.set_permissions(old.permissions())?;
            }
        }
        let writer = writer(file.try_clone()?, durable);
        Ok(Box::new(RealFile { writer, file, unnamed, durable }))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn rename_new(&self, from: &Path, to: &Path) -> io::Result<()> {
        match fs::hard_link(from, to) {
            // Some file systems have no links.
            #[cfg(target_os = "linux")]
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                use rustix::fs::{CWD, RenameFlags, renameat_with};
                renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE).map_err(|second| {
                    if second == rustix::io::Errno::EXIST { second.into() } else { error }
                })
            }
            // A name that is left behind goes in a later sweep.
            linked => linked.map(|()| drop(fs::remove_file(from))),
        }
    }

    fn create_folder(&self, path: &Path) -> io::Result<()> {
        fs::create_dir(path)
    }

    fn age(&self, path: &Path) -> io::Result<Duration> {
        Ok(fs::metadata(path)?.modified()?.elapsed().unwrap_or_default())
    }

    fn sync_folder(&self, path: &Path) -> io::Result<()> {
        if cfg!(windows) {
            return Ok(());
        }
        match File::open(or_current(path))?.sync_all() {
            // Some network file systems have no such call, and need none.
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported
                ) =>
            {
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn list(&self, path: &Path) -> io::Result<Vec<String>> {
        fs::read_dir(or_current(path))?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect()
    }

    fn try_lock(&self, path: &Path) -> io::Result<Option<Guard>> {
        let file = File::open(path)?;
        // A shared lock, because NFS gives exclusive ones only to files that are open for writing.
        match file.try_lock_shared() {
            Ok(()) => Ok(Some(Box::new(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(cause)) => {
                Err(io::Error::new(io::ErrorKind::Unsupported, cause))
            }
        }
    }
}

struct RealFile {
    writer: Box<dyn Write + Send>,
    file: File,
    /// The name that the file is yet to be given.
    unnamed: Option<PathBuf>,
    durable: bool,
}

impl Write for RealFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.writer.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}

impl NewFile for RealFile {
    fn finish(&mut self) -> io::Result<()> {
        self.writer.flush()?;
        self.writer = Box::new(io::sink());
        let sync = || if self.durable { self.file.sync_all() } else { Ok(()) };
        sync()?;
        if let Some(path) = self.unnamed.take() {
            give_name(&self.file, &path)?;
            // The link count has changed. The slow sync came first, while a kill left nothing.
            sync()?;
        }
        Ok(())
    }
}

impl Drop for RealFile {
    fn drop(&mut self) {
        // Closing is not enough if a forked child has inherited the descriptor.
        drop(self.file.unlock());
    }
}

/// A file with no name, which the kernel frees if we are killed.
#[cfg(target_os = "linux")]
fn create_unnamed(folder: &Path) -> Option<File> {
    use rustix::fs::{Mode, OFlags};
    let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(folder, flags, Mode::from(0o666)).ok()?);
    // It can be given a name only through /proc.
    descriptor_path(&file).exists().then_some(file)
}

#[cfg(target_os = "linux")]
fn descriptor_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file)).into()
}

#[cfg(target_os = "linux")]
fn give_name(file: &File, path: &Path) -> io::Result<()> {
    use rustix::fs::{AtFlags, CWD, linkat};
    Ok(linkat(CWD, descriptor_path(file), CWD, path, AtFlags::SYMLINK_FOLLOW)?)
}

#[cfg(not(target_os = "linux"))]
fn create_unnamed(_: &Path) -> Option<File> {
    None
}

#[cfg(not(target_os = "linux"))]
fn give_name(_: &File, _: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

fn writer(file: File, durable: bool) -> Box<dyn Write + Send> {
    match durable {
        #[cfg(target_os = "linux")]
        true => Box::new(super::direct::DirectWriter::new(file)),
        _ => Box::new(io::BufWriter::with_capacity(256 << 10, file)),
    }
}
