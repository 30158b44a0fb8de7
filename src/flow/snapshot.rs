//! Blobs whose values stay as they are now.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::fill::read_into;
use super::lazy::{Backing, Derived};
use super::{LazyBlob, Named};
use crate::base::copy::copy_all;
use crate::base::error::Result;
use crate::memory::{BufferPool, Head, SyncedMemory};

/// The size of each memory that a snapshot of these blobs would hold.
pub(crate) fn memory_sizes(blobs: &[Named<'_>]) -> Vec<usize> {
    let mut seen = HashSet::new();
    let size = |blob: &LazyBlob| match blob.backing {
        Backing::Stored(..) => None,
        Backing::Computed(_) => Some(blob.size()),
        _ => Some(blob.memory().ok()?.size()),
    };
    let underlying = blobs.iter().map(|(_, blob)| blob.underlying());
    underlying.filter(|blob| seen.insert(blob.identity()[0])).filter_map(size).collect()
}

/// A snapshot of each blob. Ties stay, and memory that several blobs lead to is taken once.
pub(crate) fn snapshot_all(blobs: &[Named<'_>], pool: &Arc<BufferPool>) -> Result<Vec<LazyBlob>> {
    let mut snapshots = Snapshots { pool, by_owner: copy_foreign(blobs, pool)? };
    snapshots.by_owner.extend(compute(blobs, pool)?);
    blobs
        .iter()
        .map(|(name, blob)| snapshots.of(blob).map_err(|error| error.in_blob(name)))
        .collect()
}

/// Copies of the host memory that is another library's, by its identity. They are made together,
/// since most tensors are too small to be worth several threads, or a huge page, alone.
fn copy_foreign(
    blobs: &[Named<'_>],
    pool: &Arc<BufferPool>,
) -> Result<HashMap<usize, SyncedMemory>> {
    let mut views = HashMap::new();
    for (name, blob) in blobs.iter().filter(|(_, blob)| blob.underlying().is_in_memory()) {
        let memory = blob.underlying().memory().map_err(|error| error.in_blob(name))?;
        if memory.host_is_foreign() && memory.head() != Head::AtGpu {
            let view = memory.read_host(memory.size()).map_err(|error| error.in_blob(name))?;
            views.insert(memory.identity(), view);
        }
    }
    let mut buffers = pool.take_all(&views.values().map(|view| view.len()).collect::<Vec<_>>())?;
    let pairs = buffers.iter_mut().zip(views.values());
    copy_all(0, pairs.map(|(buffer, view)| (buffer.bytes_mut(), &view[..])).collect());
    buffers.iter().for_each(|buffer| buffer.set_home(pool));
    Ok(views.into_keys().zip(buffers.into_iter().map(SyncedMemory::from_host)).collect())
}

/// The values of the computed blobs, by their identities. They are asked for together too.
fn compute(blobs: &[Named<'_>], pool: &Arc<BufferPool>) -> Result<Vec<(usize, SyncedMemory)>> {
    let mut seen = HashSet::new();
    let computed: Vec<_> = blobs
        .iter()
        .map(|(name, blob)| (name.clone(), blob.underlying()))
        .filter(|(_, blob)| matches!(blob.backing, Backing::Computed(_)))
        .filter(|(_, blob)| seen.insert(blob.identity()[0]))
        .collect();
    let sizes: Vec<_> = computed.iter().map(|(_, blob)| blob.size()).collect();
    let mut buffers = pool.take_all(&sizes)?;
    buffers.iter().for_each(|buffer| buffer.set_home(pool));
    read_into(&computed, buffers.iter_mut().map(|buffer| buffer.bytes_mut()))?;
    let owners = computed.iter().map(|(_, blob)| blob.identity()[0]);
    Ok(owners.zip(buffers.into_iter().map(SyncedMemory::from_host)).collect())
}

struct Snapshots<'a> {
    pool: &'a Arc<BufferPool>,
    by_owner: HashMap<usize, SyncedMemory>,
}

impl Snapshots<'_> {
    fn of(&mut self, blob: &LazyBlob) -> Result<LazyBlob> {
        // No wildcard: a new kind of backing must say here how it holds still.
        let memory = match &blob.backing {
            Backing::Stored(..) => return Ok(blob.clone()),
            Backing::Derived(derived) => {
                let derived =
                    Derived { input: self.of(&derived.input)?, wrap: derived.wrap.clone() };
                return Ok(blob.with_backing(Backing::Derived(Arc::new(derived))));
            }
            Backing::Memory(_) | Backing::Followed(_) => {
                let memory = blob.memory()?;
                self.once(memory.identity(), |pool| memory.snapshot(Some(pool)))?
            }
            Backing::Computed(_) => self.by_owner[&blob.identity()[0]].alias(),
        };
        Ok(blob.in_memory(memory))
    }

    fn once(
        &mut self,
        owner: usize,
        take: impl FnOnce(&Arc<BufferPool>) -> Result<SyncedMemory>,
    ) -> Result<SyncedMemory> {
        if let Some(known) = self.by_owner.get(&owner) {
            return Ok(known.alias());
        }
        let memory = take(self.pool)?;
        self.by_owner.insert(owner, memory.alias());
        Ok(memory)
    }
}
