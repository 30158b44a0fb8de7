//! A local folder: the order of file operations that makes a save atomic and durable.

use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::SystemTime;

use super::disk::{Access, DiskFile, Kind, Stat};
use super::liveness::{parked_name, temporary_name};
use super::new_file::NewFile;
use super::{Block, Directory, Disk, Input, Upload, WriterLock, sibling};
use crate::base::error::{Error, IoContext, Result, err};
use crate::base::hash::random_id;
use crate::base::sync::lock;

#[derive(Clone)]
pub(crate) struct Folder {
    pub(super) disk: Arc<dyn Disk>,
    pub(super) path: PathBuf,
    is_for_saving: bool,
    keeper: Arc<Mutex<Weak<Keeper>>>,
}

/// An empty temporary file, whose lock stands for those of the files that wait for their commit
/// closed. A model may have more shards than a process has descriptors.
struct Keeper {
    id: u64,
    _file: Mutex<Pending>,
}

/// Whether the file system does not have a call, as opposed to failing at it.
fn is_lacking(error: &io::Error) -> bool {
    use ErrorKind::*;
    matches!(error.kind(), Unsupported | InvalidInput | PermissionDenied)
}

impl Folder {
    pub fn new(disk: Arc<dyn Disk>, path: &Path) -> Self {
        Self { disk, path: path.to_owned(), is_for_saving: false, keeper: Arc::default() }
    }

    fn temporary_path(&self) -> PathBuf {
        self.path.join(temporary_name(self.new_id()))
    }

    fn open_file(&self, path: &Path) -> Result<(Box<dyn DiskFile>, Stat)> {
        let open = || {
            // Checked first, because opening a pipe blocks.
            let file = match self.disk.stat(path)?.kind {
                Kind::File => self.disk.open(path, Access::Read)?,
                Kind::Folder => return Err(ErrorKind::IsADirectory.into()),
                Kind::Other => {
                    return Err(io::Error::other(
                        "it is a pipe or a device, and the reader has to seek",
                    ));
                }
            };
            if self.is_for_saving {
                file.keep_from_children();
            }
            file.stat().map(|stat| (file, stat))
        };
        open().cannot("open").map_err(|error| error.in_file(path))
    }

    /// Starts a file at `path`, which is renamed on commit unless it is the destination.
    fn begin(&self, path: PathBuf, destination: PathBuf, durable: bool) -> Result<Pending> {
        let create = || {
            let new = NewFile::create(&*self.disk, &path, durable)?;
            if self.is_for_saving {
                new.file().keep_from_children();
            }
            if path != destination {
                new.file().imitate(&destination)?;
            }
            Ok(new)
        };
        let file = create().cannot("create").map_err(|error| {
            // The file may have been made before the failure.
            if error.io_error().is_none_or(|cause| cause.kind() != ErrorKind::AlreadyExists) {
                drop(self.disk.remove(&path));
            }
            error.in_file(&destination)
        })?;
        let hold = Hold::Open(Box::new(file));
        Ok(Pending { folder: self.clone(), hold, path, destination, durable, committed: false })
    }

    /// An empty temporary file, which is removed when it is dropped.
    fn empty_temporary(&self, id: u64) -> Result<Pending> {
        let path = self.path.join(temporary_name(id));
        let mut pending = self.begin(path.clone(), path, false)?;
        pending.complete().map(|()| pending)
    }

    fn keeper(&self) -> Result<Arc<Keeper>> {
        let mut known = lock(&self.keeper);
        if let Some(keeper) = known.upgrade() {
            return Ok(keeper);
        }
        let id = self.new_id();
        let keeper = Arc::new(Keeper { id, _file: self.empty_temporary(id)?.into() });
        *known = Arc::downgrade(&keeper);
        Ok(keeper)
    }

    fn sync_folder(&self, path: &Path) -> io::Result<()> {
        match self.disk.sync_folder(path) {
            // Some network file systems have no such call, and need none.
            Err(error)
                if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) =>
            {
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.disk.rename(from, to).map_err(|cause| match cause.kind() {
            ErrorKind::Unsupported => io::Error::other(err!(
                Unsupported,
                "this file system cannot rename a file, so no save on it is atomic; if it is a mounted bucket, give the bucket's own address, as in s3://bucket/prefix"
            )),
            _ => cause,
        })
    }

    /// A rename that fails with `AlreadyExists` if the name is taken.
    fn rename_new(&self, from: &Path, to: &Path) -> io::Result<()> {
        match self.disk.link(from, to) {
            Err(error) if is_lacking(&error) => {}
            // A name that is left behind goes in a later sweep.
            linked => return linked.map(|()| drop(self.disk.remove(from))),
        }
        match self.disk.rename_new(from, to) {
            Err(error) if is_lacking(&error) => {}
            renamed => return renamed,
        }
        // Looking first is right for one writer. docs/reliability.md says where that is all there is.
        match self.disk.stat(to) {
            Err(error) if error.kind() == ErrorKind::NotFound => self.rename(from, to),
            found => found.and(Err(ErrorKind::AlreadyExists.into())),
        }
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
                match self.sync_folder(parent) {
                    Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(()),
                    synced => synced,
                }
            }
            made => made.and_then(|()| self.sync_folder(parent)),
        }
    }
}

impl Directory for Folder {
    fn path_of(&self, name: &Path) -> PathBuf {
        self.path.join(name)
    }

    fn open(&self, name: &Path) -> Result<Input> {
        let path = self.path_of(name);
        let (file, stat) = self.open_file(&path)?;
        Ok(Input::new(file, stat.len, path))
    }

    fn open_one_of_many(&self, name: &Path) -> Result<Input> {
        let path = self.path_of(name);
        let (file, stat) = self.open_file(&path)?;
        Ok(Input::new(
            sibling::hold_or_reopen(&self.disk, path.clone(), file, stat),
            stat.len,
            path,
        ))
    }

    fn for_saving(self: Arc<Self>) -> Arc<dyn Directory> {
        Arc::new(Self { is_for_saving: true, ..Self::clone(&self) })
    }

    fn replace(&self, name: &Path, durable: bool) -> Result<Box<dyn Upload>> {
        self.sweep_now_and_then();
        Ok(Box::new(self.begin(self.temporary_path(), self.path_of(name), durable)?))
    }

    fn new_id(&self) -> u64 {
        let random = random_id();
        self.marked(random).unwrap_or(random)
    }

    fn create(&self, name: &str) -> Result<Box<dyn Upload>> {
        Ok(Box::new(self.begin(self.path.join(name), self.path.join(name), true)?))
    }

    fn publish(&self, name: &str, contents: &[u8]) -> Result<bool> {
        let mut pending = self.begin(self.temporary_path(), self.path.join(name), true)?;
        let mut publish = || {
            pending.write_all(contents).cannot("write")?;
            pending.complete()?;
            match self.rename_new(&pending.path, &pending.destination) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(false),
                renamed => renamed.cannot("write")?,
            }
            pending.committed = true;
            self.sync_folder(&self.path).cannot("write").map(|()| true)
        };
        publish().map_err(|error| error.in_file(self.path.join(name)))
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
        self.sync_folder(&self.path).cannot("sync").map_err(|error| error.in_file(&self.path))
    }

    fn prepare(&self) -> Result<()> {
        self.make_folder(&self.path)
            .cannot("create the folder")
            .map_err(|error| error.in_file(&self.path))
    }

    fn writer_lock(&self, name: &str, id: u64) -> WriterLock {
        self.examine(&self.path.join(name), id).map_or(WriterLock::Unknown, |(lock, _)| lock)
    }

    fn modified(&self, name: &str) -> Result<Option<SystemTime>> {
        let path = self.path.join(name);
        match self.disk.stat(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            found => {
                Ok(Some(found.cannot("examine").map_err(|error| error.in_file(path))?.modified))
            }
        }
    }

    fn our_time(&self) -> SystemTime {
        self.disk.now()
    }

    fn its_time(&self) -> Result<SystemTime> {
        let probe = self.empty_temporary(self.new_id())?;
        Ok(self.disk.stat(&probe.path).cannot("examine")?.modified)
    }

    fn sweep_temporaries(&self, names: &[String]) {
        self.remove_dead_temporaries(names);
    }

    fn is_local(&self) -> bool {
        true
    }
}

struct Pending {
    folder: Folder,
    hold: Hold,
    path: PathBuf,
    destination: PathBuf,
    durable: bool,
    committed: bool,
}

/// What shows collectors that a pending file's writer lives.
enum Hold {
    Open(Box<NewFile>),
    Parked { _keeper: Arc<Keeper> },
}

impl Pending {
    fn file(&mut self) -> &mut NewFile {
        match &mut self.hold {
            Hold::Open(file) => file,
            Hold::Parked { .. } => unreachable!("nothing is written after the end"),
        }
    }

    fn complete(&mut self) -> Result<()> {
        match &mut self.hold {
            Hold::Open(file) => file.finish().cannot("write"),
            Hold::Parked { .. } => Ok(()),
        }
    }
}

impl Write for Pending {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file().write(bytes)
    }

    /// Does nothing: nobody may read the file before its commit.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Upload for Pending {
    fn write_block(&mut self, block: &mut Block) -> io::Result<()> {
        self.file().write_block(block)
    }

    fn can_replace_start(&self) -> bool {
        true
    }

    fn replace_start(&mut self, start: Vec<u8>) {
        self.file().new_start = start;
    }

    fn finish(&mut self) -> Result<()> {
        let mut park = || {
            self.complete()?;
            let keeper = self.folder.keeper()?;
            let parked = self.folder.path.join(parked_name(keeper.id));
            self.folder.rename(&self.path, &parked).cannot("write")?;
            self.path = parked;
            self.hold = Hold::Parked { _keeper: keeper };
            Ok(())
        };
        park().map_err(|error: Error| error.in_file(&self.destination))
    }

    fn commit(&mut self) -> Result<()> {
        let mut commit = || {
            self.complete()?;
            let folder = &self.folder;
            if self.path == self.destination {
                // Nothing refers to this file yet, so if the sync fails it is simply removed.
                folder.sync_folder(&folder.path).cannot("sync the folder")?;
                self.committed = true;
                return Ok(());
            }
            folder.rename(&self.path, &self.destination).cannot("replace")?;
            self.committed = true;
            if self.durable {
                folder.sync_folder(&folder.path).cannot(
                    "sync the folder, so the file is saved but may not survive a power cut",
                )?;
            }
            Ok(())
        };
        commit().map_err(|error: Error| error.in_file(&self.destination))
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
