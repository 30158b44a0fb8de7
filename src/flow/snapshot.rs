//! Blobs whose values stay as they are now.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::lazy::{Backing, Derived};
use super::{LazyBlob, Named};
use crate::base::error::Result;
use crate::memory::{BufferPool, SyncedMemory};

/// The size of each memory that a snapshot of these blobs would hold.
pub(crate) fn memory_sizes(blobs: &[Named<'_>]) -> Vec<usize> {
    let mut seen = HashSet::new();
    let memories = blobs.iter().filter_map(|(_, blob)| match &blob.underlying().backing {
        Backing::Memory(memory) => Some(memory),
        _ => None,
    });
    memories.filter(|memory| seen.insert(memory.identity())).map(SyncedMemory::size).collect()
}

/// A snapshot of each blob. Ties stay, and memory that several blobs lead to is taken once.
pub(crate) fn snapshot_all(blobs: &[Named<'_>], pool: &Arc<BufferPool>) -> Result<Vec<LazyBlob>> {
    let mut snapshots = Snapshots { pool, by_owner: HashMap::new() };
    blobs
        .iter()
        .map(|(name, blob)| snapshots.of(blob).map_err(|error| error.in_blob(name)))
        .collect()
}

struct Snapshots<'a> {
    pool: &'a Arc<BufferPool>,
    by_owner: HashMap<usize, Backing>,
}

impl Snapshots<'_> {
    fn of(&mut self, blob: &LazyBlob) -> Result<LazyBlob> {
        let [owner, ..] = blob.identity();
        if let Some(backing) = self.by_owner.get(&owner) {
            return Ok(blob.with_backing(backing.clone()));
        }
        // No wildcard: a new kind of backing must say here how it holds still.
        let backing = match &blob.backing {
            Backing::Stored(..) => return Ok(blob.clone()),
            Backing::Memory(memory) => Backing::Memory(memory.snapshot(Some(self.pool))?),
            Backing::Derived(derived) => {
                let input = self.of(&derived.input)?;
                Backing::Derived(Arc::new(Derived { input, wrap: derived.wrap.clone() }))
            }
        };
        self.by_owner.insert(owner, backing.clone());
        Ok(blob.with_backing(backing))
    }
}
