//! A disk for tests. It fails on request, and can show what a power cut might leave.
//!
//! It promises only what POSIX does: a file's bytes are durable once the file is synced, and a
//! name once its folder is. Of the rest, any part may survive, in any order.

mod calls;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;

use rand::prelude::*;

use super::{Directory, Folder};
use crate::base::sync::{lock, wait_while};

#[derive(Clone, Default)]
struct Inode {
    is_folder: bool,
    bytes: Vec<u8>,
    synced: usize,
    modified: Duration,
}

/// Names that are set or cleared together, as by one rename.
type NameChange = Vec<(PathBuf, Option<usize>)>;
type Names = BTreeMap<PathBuf, usize>;

fn apply(names: &mut Names, change: &NameChange) {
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
    /// The most bytes that the files may have together.
    pub capacity: Option<usize>,
    /// While this is set, writes wait.
    pub stalled: bool,
}

#[derive(Clone, Default)]
struct Platter {
    inodes: Vec<Inode>,
    names: Names,
    durable_names: Names,
    unsynced: Vec<NameChange>,
    locks: Vec<HeldLock>,
    quirks: Quirks,
    /// The time since the disk was made.
    clock: Duration,
    faults: Faults,
    operations: usize,
    syncs: usize,
}

/// What a kind of file system lacks.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Quirks {
    pub no_unnamed_files: bool,
    pub no_links: bool,
    pub no_exclusive_rename: bool,
    pub no_rename: bool,
    pub locks: Locks,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Locks {
    #[default]
    Work,
    Refused,
    LocalToANode,
    AlwaysGranted,
}

impl Quirks {
    pub const LOCAL: Self = Self {
        no_unnamed_files: false,
        no_links: false,
        no_exclusive_rename: false,
        no_rename: false,
        locks: Locks::Work,
    };
    pub const NFS: Self = Self { no_unnamed_files: true, no_exclusive_rename: true, ..Self::LOCAL };
    pub const FAT: Self = Self { no_unnamed_files: true, no_links: true, ..Self::LOCAL };
    pub const MOUNTED_BUCKET: Self =
        Self { no_links: true, locks: Locks::LocalToANode, ..Self::NFS };
}

#[derive(Clone)]
struct HeldLock {
    inode: usize,
    node: u32,
    handle: u64,
    is_exclusive: bool,
}

type Hook = (&'static str, Box<dyn FnOnce() + Send>);

#[derive(Default)]
struct Shared {
    platter: Mutex<Platter>,
    changed: Condvar,
    hook: Mutex<Option<Hook>>,
}

#[derive(Clone, Default)]
pub(crate) struct SimulatedDisk(Arc<Shared>, Node);

/// The machine that the disk is seen from.
#[derive(Clone, Copy, Default)]
pub(crate) struct Node {
    pub number: u32,
    /// How far its clock is ahead.
    pub skew_hours: i32,
}

impl Platter {
    fn find(&self, path: &Path) -> io::Result<usize> {
        self.names.get(path).copied().ok_or_else(|| ErrorKind::NotFound.into())
    }

    fn expect_folder(&self, path: &Path) -> io::Result<()> {
        if path.as_os_str().is_empty() { Ok(()) } else { self.find(path).map(drop) }
    }

    fn change(&mut self, change: NameChange) -> io::Result<()> {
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
        self.inodes.push(Inode { is_folder, modified: self.clock, ..Default::default() });
        self.change(vec![(path.to_owned(), Some(inode))]).map(|()| inode)
    }

    fn used_bytes(&self) -> usize {
        self.names.values().map(|&inode| self.inodes[inode].bytes.len()).sum()
    }

    fn sync_is_real(&mut self) -> bool {
        self.syncs += 1;
        self.faults.ignored_sync != Some(self.syncs - 1)
    }
}

impl SimulatedDisk {
    pub fn folder(&self, path: &str) -> Arc<dyn Directory> {
        Arc::new(Folder::new(Arc::new(self.clone()), path.as_ref()))
    }

    pub fn with(quirks: Quirks) -> Self {
        let disk = Self::default();
        lock(&disk.0.platter).quirks = quirks;
        disk
    }

    pub fn seen_from(&self, node: Node) -> Self {
        Self(self.0.clone(), node)
    }

    /// A folder's files, as a user's tools would find them.
    pub fn files(&self, folder: &str) -> BTreeMap<String, Vec<u8>> {
        let platter = lock(&self.0.platter);
        let inside =
            platter.names.iter().filter(|(path, _)| path.parent() == Some(folder.as_ref()));
        let name = |path: &Path| path.file_name().unwrap().to_str().unwrap().to_owned();
        inside.map(|(path, &inode)| (name(path), platter.inodes[inode].bytes.clone())).collect()
    }

    /// Replaces or deletes a file, as a user's tools would.
    pub fn put(&self, folder: &str, name: &str, bytes: Option<Vec<u8>>) {
        let platter = &mut *lock(&self.0.platter);
        let inode = bytes.map(|bytes| {
            let file =
                Inode { synced: bytes.len(), bytes, modified: platter.clock, is_folder: false };
            platter.inodes.push(file);
            platter.inodes.len() - 1
        });
        platter.change(vec![(Path::new(folder).join(name), inode)]).unwrap();
    }

    pub fn used_bytes(&self) -> usize {
        lock(&self.0.platter).used_bytes()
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

    /// Whether the action that was given to `before` is still waiting. It is dropped.
    pub fn cancel_hook(&self) -> bool {
        lock(&self.0.hook).take().is_some()
    }

    pub fn pass(&self, time: Duration) {
        lock(&self.0.platter).clock += time;
    }

    /// The disk as a new process would find it if this one died and the machine stayed up.
    pub fn after_kill(&self) -> Self {
        let platter = Platter {
            locks: Vec::new(),
            faults: Faults::default(),
            ..lock(&self.0.platter).clone()
        };
        Self(Arc::new(Shared { platter: Mutex::new(platter), ..Default::default() }), self.1)
    }

    /// One thing that a power cut could leave. Seed 0 loses all that was not synced, seed 1 keeps
    /// the names and loses the bytes, and the others choose at random.
    pub fn after_power_cut(&self, seed: u64) -> Self {
        let mut disk = self.after_kill();
        disk.1.number += 100;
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

    /// What power cuts with these seeds leave. Most seeds leave the same files as another, since
    /// little is unsynced at any moment, and only one disk of those is given.
    pub fn after_power_cuts(&self, seeds: impl Iterator<Item = u64>) -> Vec<Self> {
        let contents = |disk: &Self| {
            let platter = lock(&disk.0.platter);
            let bytes = platter.names.values().map(|&inode| platter.inodes[inode].bytes.clone());
            (platter.names.clone(), Vec::from_iter(bytes))
        };
        let mut seen = BTreeSet::new();
        let disks = seeds.map(|seed| self.after_power_cut(seed));
        disks.filter(|disk| seen.insert(contents(disk))).collect()
    }

    fn operation(&self, name: &str) -> io::Result<MutexGuard<'_, Platter>> {
        let hook = lock(&self.0.hook).take_if(|(operation, _)| *operation == name);
        if let Some((_, action)) = hook {
            action();
        }
        let mut platter = wait_while(&self.0.changed, lock(&self.0.platter), |platter| {
            name == "write" && platter.faults.stalled
        });
        platter.operations += 1;
        let (first, end) = platter.faults.failing;
        if (first..end).contains(&(platter.operations - 1)) {
            return Err(io::Error::other(format!("injected failure to {name}")));
        }
        Ok(platter)
    }
}
