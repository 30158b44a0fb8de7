//! A disk for tests. It fails on request, and can show what a power cut might leave.
//!
//! It promises only what POSIX does: a file's bytes are durable once the file is synced, and a
//! name once its folder is. Of the rest, any part may survive, in any order.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;

use rand::prelude::*;

use super::disk::NewFile;
use super::{Disk, Folder, Guard, ReadFile, Storage};
use crate::parallel::{lock, wait_while};

#[derive(Clone, Default)]
struct Inode {
    is_folder: bool,
    bytes: Vec<u8>,
    synced: usize,
    age: Duration,
}

/// Names that are set or cleared together, as by one rename.
type Change = Vec<(PathBuf, Option<usize>)>;
type Names = BTreeMap<PathBuf, usize>;

fn apply(names: &mut Names, change: &Change) {
    for (path, inode) in change {
        match inode {
            Some(inode) => drop(names.insert(path.clone(), *inode)),
            None => drop(names.remove(path)),
        }
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Faults {
    /// The numbers of the operations that fail, from the first up to but not including the second.
    pub failing: (usize, usize),
    /// The number of a sync that reports success and does nothing.
    pub ignored_sync: Option<usize>,
    pub read_only: bool,
    pub no_locks: bool,
    /// While this is set, writes wait.
    pub stalled: bool,
}

#[derive(Clone, Default)]
struct Platter {
    inodes: Vec<Inode>,
    names: Names,
    durable_names: Names,
    unsynced: Vec<Change>,
    locked: HashSet<usize>,
    faults: Faults,
    operations: usize,
    syncs: usize,
}

type Hook = (&'static str, Box<dyn FnOnce() + Send>);

#[derive(Default)]
struct Shared {
    platter: Mutex<Platter>,
    changed: Condvar,
    hook: Mutex<Option<Hook>>,
}

#[derive(Clone, Default)]
pub(crate) struct SimulatedDisk(Arc<Shared>);

impl Platter {
    fn find(&self, path: &Path) -> io::Result<usize> {
        self.names.get(path).copied().ok_or_else(|| ErrorKind::NotFound.into())
    }

    fn expect_folder(&self, path: &Path) -> io::Result<()> {
        if path.as_os_str().is_empty() { Ok(()) } else { self.find(path).map(drop) }
    }

    fn change(&mut self, change: Change) -> io::Result<()> {
        if self.faults.read_only {
            return Err(ErrorKind::ReadOnlyFilesystem.into());
        }
        apply(&mut self.names, &change);
        self.unsynced.push(change);
        Ok(())
    }

    fn make(&mut self, path: &Path, is_folder: bool) -> io::Result<usize> {
        self.expect_folder(path.parent().unwrap())?;
        if self.names.contains_key(path) {
            return Err(ErrorKind::AlreadyExists.into());
        }
        let inode = self.inodes.len();
        self.inodes.push(Inode { is_folder, ..Default::default() });
        self.change(vec![(path.to_owned(), Some(inode))]).map(|()| inode)
    }

    fn sync_is_real(&mut self) -> bool {
        self.syncs += 1;
        self.faults.ignored_sync != Some(self.syncs - 1)
    }
}

impl SimulatedDisk {
    pub fn folder(&self, path: &str) -> Arc<dyn Storage> {
        Arc::new(Folder::new(Arc::new(self.clone()), path.as_ref()))
    }

    /// Sets the faults, and starts counting operations and syncs from zero.
    pub fn set_faults(&self, faults: Faults) {
        let platter = &mut *lock(&self.0.platter);
        (platter.faults, platter.operations, platter.syncs) = (faults, 0, 0);
        self.0.changed.notify_all();
    }

    /// The operations and the syncs so far.
    pub fn counts(&self) -> (usize, usize) {
        let platter = lock(&self.0.platter);
        (platter.operations, platter.syncs)
    }

    /// Runs `action` once, just before the next operation of this name.
    pub fn before(&self, operation: &'static str, action: impl FnOnce() + Send + 'static) {
        *lock(&self.0.hook) = Some((operation, Box::new(action)));
    }

    pub fn pass(&self, time: Duration) {
        lock(&self.0.platter).inodes.iter_mut().for_each(|inode| inode.age += time);
    }

    /// The disk as a new process would find it if this one died and the machine stayed up.
    pub fn after_kill(&self) -> Self {
        let platter = Platter {
            locked: HashSet::new(),
            faults: Faults::default(),
            ..lock(&self.0.platter).clone()
        };
        Self(Arc::new(Shared { platter: Mutex::new(platter), ..Default::default() }))
    }

    /// One thing that a power cut could leave. Seed 0 loses all that was not synced, seed 1 keeps
    /// the names and loses the bytes, and the others choose at random.
    pub fn after_power_cut(&self, seed: u64) -> Self {
        let disk = self.after_kill();
        let mut random = StdRng::seed_from_u64(seed);
        let mut platter = lock(&disk.0.platter);
        let Platter { inodes, names, durable_names, unsynced, .. } = &mut *platter;
        for change in unsynced.drain(..).filter(|_| seed == 1 || seed > 1 && random.random()) {
            apply(durable_names, &change);
        }
        let reachable = durable_names.clone();
        durable_names.retain(|path, _| {
            path.ancestors().all(|above| above == Path::new("") || reachable.contains_key(above))
        });
        *names = durable_names.clone();
        for Inode { bytes, synced, .. } in
            inodes.iter_mut().filter(|inode| inode.synced < inode.bytes.len())
        {
            let torn_at = random.random_range(*synced..bytes.len());
            match if seed < 2 { 0 } else { random.random_range(0..5) } {
                0 => bytes.truncate(*synced),
                1 => bytes.truncate(torn_at),
                2 => bytes[*synced..=torn_at].fill(0),
                3 => bytes[torn_at] ^= 0x55,
                _ => {}
            }
            *synced = bytes.len();
        }
        drop(platter);
        disk
    }

    fn operation(&self, name: &str) -> io::Result<MutexGuard<'_, Platter>> {
        let hook = lock(&self.0.hook).take_if(|(operation, _)| *operation == name);
        hook.into_iter().for_each(|(_, action)| action());
        let mut platter = wait_while(&self.0.changed, lock(&self.0.platter), |platter| {
            name == "write" && platter.faults.stalled
        });
        platter.operations += 1;
        let (first, end) = platter.faults.failing;
        if (first..end).contains(&(platter.operations - 1)) {
            return Err(io::Error::new(
                ErrorKind::StorageFull,
                format!("injected failure to {name}"),
            ));
        }
        Ok(platter)
    }
}

struct OpenFile {
    disk: SimulatedDisk,
    inode: usize,
    holds_lock: bool,
}

impl Disk for SimulatedDisk {
    fn open(&self, path: &Path) -> io::Result<(Box<dyn ReadFile>, usize)> {
        let platter = self.operation("open")?;
        let inode = platter.find(path)?;
        Ok((
            Box::new(OpenFile { disk: self.clone(), inode, holds_lock: false }),
            platter.inodes[inode].bytes.len(),
        ))
    }

    fn create(&self, path: &Path, _: Option<&Path>, _: bool) -> io::Result<Box<dyn NewFile>> {
        let mut platter = self.operation("create")?;
        let inode = platter.make(path, false)?;
        platter.locked.insert(inode);
        Ok(Box::new(io::BufWriter::with_capacity(
            2048,
            OpenFile { disk: self.clone(), inode, holds_lock: true },
        )))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut platter = self.operation("rename")?;
        let inode = platter.find(from)?;
        platter.change(vec![(to.to_owned(), Some(inode)), (from.to_owned(), None)])
    }

    fn rename_new(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut platter = self.operation("link")?;
        let inode = platter.find(from)?;
        if platter.names.contains_key(to) {
            return Err(ErrorKind::AlreadyExists.into());
        }
        platter.change(vec![(to.to_owned(), Some(inode))])?;
        drop(platter);
        drop(self.remove(from));
        Ok(())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let mut platter = self.operation("remove")?;
        platter.find(path)?;
        platter.change(vec![(path.to_owned(), None)])
    }

    fn create_folder(&self, path: &Path) -> io::Result<()> {
        self.operation("create a folder")?.make(path, true).map(drop)
    }

    fn age(&self, path: &Path) -> io::Result<Duration> {
        let platter = self.operation("examine")?;
        Ok(platter.inodes[platter.find(path)?].age)
    }

    fn sync_folder(&self, path: &Path) -> io::Result<()> {
        let platter = &mut *self.operation("sync a folder")?;
        if platter.sync_is_real() {
            for change in
                platter.unsynced.extract_if(.., |change| change[0].0.parent() == Some(path))
            {
                apply(&mut platter.durable_names, &change);
            }
        }
        Ok(())
    }

    fn list(&self, path: &Path) -> io::Result<Vec<String>> {
        let platter = self.operation("list")?;
        platter.expect_folder(path)?;
        let files = platter.names.iter().filter(|(name, inode)| {
            name.parent() == Some(path) && !platter.inodes[**inode].is_folder
        });
        Ok(files.map(|(name, _)| name.file_name().unwrap().to_str().unwrap().into()).collect())
    }

    fn try_lock(&self, path: &Path) -> io::Result<Option<Guard>> {
        let platter = self.operation("lock")?;
        if platter.faults.no_locks {
            return Err(ErrorKind::Unsupported.into());
        }
        Ok((!platter.locked.contains(&platter.find(path)?)).then(|| Box::new(()) as Guard))
    }
}

impl ReadFile for OpenFile {
    fn read_at(&self, offset: usize, to: &mut [u8]) -> io::Result<()> {
        let platter = self.disk.operation("read")?;
        let bytes = platter.inodes[self.inode].bytes.get(offset..offset + to.len());
        to.copy_from_slice(bytes.ok_or(ErrorKind::UnexpectedEof)?);
        Ok(())
    }
}

impl Write for OpenFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // Short writes, so that there are many places to stop at.
        let bytes = &bytes[..bytes.len().min(2048.max(bytes.len() / 2))];
        self.disk.operation("write")?.inodes[self.inode].bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl NewFile for io::BufWriter<OpenFile> {
    fn finish(&mut self) -> io::Result<()> {
        self.flush()?;
        let mut platter = self.get_ref().disk.operation("sync a file")?;
        if platter.sync_is_real() {
            let inode = &mut platter.inodes[self.get_ref().inode];
            inode.synced = inode.bytes.len();
        }
        Ok(())
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        if self.holds_lock {
            lock(&self.disk.0.platter).locked.remove(&self.inode);
        }
    }
}
