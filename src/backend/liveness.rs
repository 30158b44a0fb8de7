//! Telling whether the writer of a local file is dead.
//!
//! A free lock proves that only where the writer's lock would be seen: on its machine, in its boot,
//! through its mount. On GPFS, BeeGFS, and Lustre or NFS with some options, a lock is local to a
//! node. So the random id in a file's name is half a checksum of those three.

use std::cell::Cell;
use std::io;
use std::path::Path;

use super::disk::{Access, DiskFile, Lock};
use super::{Directory, Folder, WriterLock};
use crate::base::hash::{hash, random_id};

const TEMPORARY_PREFIX: &str = ".parablob-";
const TEMPORARY_SUFFIX: &str = ".tmp";

pub(super) fn temporary_name(id: u64) -> String {
    format!("{TEMPORARY_PREFIX}{id:016x}{TEMPORARY_SUFFIX}")
}

/// The name of a finished file that is closed, and lives by the lock of the temporary file `id`.
pub(super) fn parked_name(id: u64) -> String {
    format!("{TEMPORARY_PREFIX}{id:016x}-{:x}{TEMPORARY_SUFFIX}", random_id())
}

/// The id of a temporary file, or of the one that a parked file lives by.
pub(crate) fn temporary_id(name: &str) -> Option<u64> {
    let ids = name.strip_prefix(TEMPORARY_PREFIX)?.strip_suffix(TEMPORARY_SUFFIX)?;
    let (id, own) = ids.split_once('-').unwrap_or((ids, "0"));
    parse_id(id).filter(|_| u64::from_str_radix(own, 16).is_ok())
}

pub(crate) fn parse_id(text: &str) -> Option<u64> {
    let is_id = text.len() == 16 && text.bytes().all(|digit| digit.is_ascii_hexdigit());
    u64::from_str_radix(text, 16).ok().filter(|_| is_id)
}

/// A lock's state, and our own hold on it if it was free.
type Examined = (WriterLock, Option<Box<dyn DiskFile>>);

impl Folder {
    /// The id that a writer here makes from the upper half of `random`.
    pub(super) fn marked(&self, random: u64) -> Option<u64> {
        let boot = self.disk.boot_id()?;
        let device = self.disk.stat(&self.path).ok()?.device;
        let mark = hash(bytemuck::bytes_of(&[boot, device.into(), (random >> 32).into()]));
        Some(random >> 32 << 32 | u64::from(mark as u32))
    }

    pub(super) fn examine(&self, path: &Path, id: u64) -> io::Result<Examined> {
        let is_from_here = self.marked(id) == Some(id);
        let file = match self.disk.open(path, Access::Read) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && is_from_here => {
                return Ok((WriterLock::Released, None));
            }
            opened => opened?,
        };
        // A shared lock, because NFS gives exclusive ones only to files that are open for writing.
        if !file.lock(Lock::TryShared)? {
            return Ok((WriterLock::Held, None));
        }
        // Some file systems grant every lock. Ours must keep another out.
        let proves =
            is_from_here && !self.disk.open(path, Access::Write)?.lock(Lock::TryExclusive)?;
        Ok((if proves { WriterLock::Released } else { WriterLock::Unknown }, Some(file)))
    }

    pub(super) fn remove_dead_temporaries(&self, names: &[String]) {
        for (name, id) in names.iter().filter_map(|name| Some((name, temporary_id(name)?))) {
            // The lock is held meanwhile, so that a writer who is about to take it notices.
            let examined = self.examine(&self.path.join(temporary_name(id)), id);
            let is_dead = match examined.as_ref().map_or(WriterLock::Unknown, |(lock, _)| *lock) {
                WriterLock::Held => false,
                WriterLock::Released => true,
                WriterLock::Unknown => self.is_stale(name).unwrap_or(false),
            };
            if is_dead {
                drop(self.remove(name));
            }
        }
    }

    /// Removes what killed saves left here. Failing to is no reason to fail this save.
    pub(super) fn sweep_now_and_then(&self) {
        thread_local! {
            /// After a long listing, some saves skip theirs, or filling a folder would be quadratic.
            static SAVES_TO_SKIP: Cell<usize> = const { Cell::new(0) };
        }
        if SAVES_TO_SKIP.replace(SAVES_TO_SKIP.get().saturating_sub(1)) == 0 {
            let names = self.disk.list(&self.path).unwrap_or_default();
            let temporaries = names.iter().filter_map(|name| temporary_id(name)).count();
            SAVES_TO_SKIP.set(names.len() / 1000 + temporaries / 10);
            self.remove_dead_temporaries(&names);
        }
    }
}
