//! The simulated disk's system calls.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::{Duration, SystemTime};

use super::{HeldLock, Inode, Locks, Platter, SimulatedDisk, apply};
use crate::backend::ReadFile;
use crate::backend::disk::{Access, Disk, DiskFile, Kind, Lock, Stat};
use crate::base::sync::lock;

struct OpenFile {
    disk: SimulatedDisk,
    inode: usize,
    handle: u64,
}

fn time(since_made: Duration) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1 << 30) + since_made
}

fn refuse_if(lacks: bool, kind: ErrorKind) -> io::Result<()> {
    if lacks { Err(kind.into()) } else { Ok(()) }
}

impl Inode {
    fn stat(&self) -> Stat {
        let kind = if self.is_folder { Kind::Folder } else { Kind::File };
        Stat { kind, len: self.bytes.len(), modified: time(self.modified), device: 1 }
    }
}

impl Platter {
    fn add_name(&mut self, path: &Path, inode: usize) -> io::Result<()> {
        refuse_if(self.names.contains_key(path), ErrorKind::AlreadyExists)?;
        self.change(vec![(path.to_owned(), Some(inode))])
    }

    fn rename(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        refuse_if(self.quirks.no_rename, ErrorKind::Unsupported)?;
        let inode = self.find(from)?;
        self.change(vec![(to.to_owned(), Some(inode)), (from.to_owned(), None)])
    }
}

impl Disk for SimulatedDisk {
    fn open(&self, path: &Path, access: Access) -> io::Result<Box<dyn DiskFile>> {
        let inode = match access {
            Access::Read | Access::Write => self.operation("open")?.find(path)?,
            Access::CreateNew => self.operation("create")?.make(path, false)?,
            Access::CreateUnnamed => {
                refuse_if(lock(&self.0.platter).quirks.no_unnamed_files, ErrorKind::Unsupported)?;
                let platter = &mut *self.operation("create")?;
                platter.expect_folder(path)?;
                platter.inodes.push(Inode { modified: platter.clock, ..Default::default() });
                platter.inodes.len() - 1
            }
        };
        Ok(Box::new(OpenFile { disk: self.clone(), inode, handle: rand::random() }))
    }

    fn stat(&self, path: &Path) -> io::Result<Stat> {
        let platter = self.operation("examine")?;
        if path.as_os_str().is_empty() {
            return Ok(Inode { is_folder: true, ..Default::default() }.stat());
        }
        Ok(platter.inodes[platter.find(path)?].stat())
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.operation("rename")?.rename(from, to)
    }

    fn rename_new(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut platter = self.operation("rename")?;
        refuse_if(platter.quirks.no_exclusive_rename, ErrorKind::InvalidInput)?;
        refuse_if(platter.names.contains_key(to), ErrorKind::AlreadyExists)?;
        platter.rename(from, to)
    }

    fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut platter = self.operation("link")?;
        refuse_if(platter.quirks.no_links, ErrorKind::PermissionDenied)?;
        let inode = platter.find(from)?;
        platter.add_name(to, inode)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let mut platter = self.operation("remove")?;
        platter.find(path)?;
        platter.change(vec![(path.to_owned(), None)])
    }

    fn create_folder(&self, path: &Path) -> io::Result<()> {
        self.operation("create a folder")?.make(path, true).map(drop)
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

    fn now(&self) -> SystemTime {
        let now = time(lock(&self.0.platter).clock);
        let skew = Duration::from_secs(u64::from(self.1.skew_hours.unsigned_abs()) * 3600);
        if self.1.skew_hours < 0 { now - skew } else { now + skew }
    }

    fn boot_id(&self) -> Option<u128> {
        Some(self.1.number.into())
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

impl DiskFile for OpenFile {
    fn stat(&self) -> io::Result<Stat> {
        Ok(lock(&self.disk.0.platter).inodes[self.inode].stat())
    }

    fn write_at(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        // In several parts, so that there are many places to stop at.
        let step = 4096.max(bytes.len() / 4);
        for (part, start) in bytes.chunks(step).zip((offset..).step_by(step)) {
            let platter = &mut *self.disk.operation("write")?;
            let is_full = platter
                .faults
                .capacity
                .is_some_and(|most| platter.used_bytes() + part.len() > most);
            refuse_if(is_full, ErrorKind::StorageFull)?;
            let Inode { bytes, modified, .. } = &mut platter.inodes[self.inode];
            bytes.resize(bytes.len().max(start + part.len()), 0);
            bytes[start..][..part.len()].copy_from_slice(part);
            *modified = platter.clock;
        }
        Ok(())
    }

    fn allocate(&self, bytes: std::ops::Range<usize>) -> io::Result<()> {
        let platter = &mut *self.disk.operation("allocate")?;
        let is_full =
            platter.faults.capacity.is_some_and(|most| platter.used_bytes() + bytes.len() > most);
        refuse_if(is_full, ErrorKind::StorageFull)?;
        platter.inodes[self.inode].bytes.resize(bytes.end, 0);
        Ok(())
    }

    fn set_len(&self, len: usize) -> io::Result<()> {
        self.disk.operation("set a length")?.inodes[self.inode].bytes.resize(len, 0);
        Ok(())
    }

    fn set_direct(&self, _: bool) -> io::Result<()> {
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let mut platter = self.disk.operation("sync a file")?;
        if platter.sync_is_real() {
            let inode = &mut platter.inodes[self.inode];
            inode.synced = inode.bytes.len();
        }
        Ok(())
    }

    fn close_duplicate(&self) -> io::Result<()> {
        self.disk.operation("close").map(drop)
    }

    fn lock(&self, lock: Lock) -> io::Result<bool> {
        let mut platter = self.disk.operation("lock")?;
        refuse_if(platter.quirks.locks == Locks::Refused, ErrorKind::Unsupported)?;
        let node = self.disk.1.number;
        let is_exclusive = lock != Lock::TryShared;
        let is_seen = |held: &HeldLock| match platter.quirks.locks {
            Locks::LocalToANode => held.node == node,
            locks => locks == Locks::Work,
        };
        let conflicts = |held: &HeldLock| {
            held.inode == self.inode && (held.is_exclusive || is_exclusive) && is_seen(held)
        };
        if platter.locks.iter().any(conflicts) {
            return Ok(false);
        }
        platter.locks.push(HeldLock { inode: self.inode, node, handle: self.handle, is_exclusive });
        Ok(true)
    }

    fn give_name(&self, path: &Path) -> io::Result<()> {
        self.disk.operation("name")?.add_name(path, self.inode)
    }

    fn imitate(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }

    fn keep_from_children(&self) {}
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        lock(&self.disk.0.platter).locks.retain(|held| held.handle != self.handle);
    }
}
