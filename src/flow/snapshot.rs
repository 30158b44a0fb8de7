//! Blobs whose values stay as they are now.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::card::{CardSnapshot, Copies, NoRoom};
use super::fill::read_into;
use super::lazy::{Backing, Derived};
use super::{LazyBlob, Named};
use crate::base::copy::copy_all;
use crate::base::error::Result;
use crate::memory::{BufferPool, Head, SyncedMemory, new_buffers};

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
pub(crate) fn snapshot_all(blobs: &[Named<'_>]) -> Result<Vec<LazyBlob>> {
    snapshot_the_rest(blobs, None, Copies::new())
}

/// The blobs, and the downloads from GPUs that some of them wait for.
type SnapshotForASave = (Vec<LazyBlob>, Option<CardSnapshot>);

/// As [`snapshot_all`], for a background save, which must [finish](CardSnapshot::finish) the part
/// that is on GPUs before it reads the blobs. With a pool, the memory is that of an earlier snapshot
/// where there is one. `room` tells how much more memory the host can give.
pub(crate) fn snapshot_for_a_save(
    blobs: &[Named<'_>],
    pool: Option<&Arc<BufferPool>>,
    room: impl FnOnce() -> Option<usize>,
) -> Result<Result<SnapshotForASave, NoRoom>> {
    match CardSnapshot::take(blobs, pool, room)? {
        Ok((card, copies)) => Ok(Ok((snapshot_the_rest(blobs, pool, copies)?, card))),
        Err(no_room) => Ok(Err(no_room)),
    }
}

fn snapshot_the_rest(
    blobs: &[Named<'_>],
    pool: Option<&Arc<BufferPool>>,
    from_cards: Copies,
) -> Result<Vec<LazyBlob>> {
    let by_owner = copy_what_cannot_wait(blobs, pool)?;
    let mut snapshots = Snapshots { pool, by_owner, from_cards };
    blobs
        .iter()
        .map(|(name, blob)| snapshots.of(blob).map_err(|error| error.in_blob(name)))
        .collect()
}

/// Copies of the values that we cannot keep from changing, by their owners' identities: those in
/// another library's host memory, and those that are computed. They are made together, since most
/// tensors are too small to be worth several threads, or a huge page, alone.
fn copy_what_cannot_wait(
    blobs: &[Named<'_>],
    pool: Option<&Arc<BufferPool>>,
) -> Result<HashMap<usize, SyncedMemory>> {
    let mut seen = HashSet::new();
    let mut foreign = Vec::new();
    let mut computed = Vec::new();
    for (name, blob) in blobs {
        let blob = blob.underlying();
        if blob.is_in_memory() {
            let memory = blob.memory().map_err(|error| error.in_blob(name))?;
            let is_foreign = memory.host_is_foreign() && memory.head() != Head::AtGpu;
            if is_foreign && seen.insert(memory.identity()) {
                let view = memory.read_host(memory.size()).map_err(|error| error.in_blob(name))?;
                foreign.push((memory.identity(), view));
            }
        } else if matches!(blob.backing, Backing::Computed(_)) && seen.insert(blob.identity()[0]) {
            computed.push((name.clone(), blob));
        }
    }
    let mut sizes = Vec::from_iter(foreign.iter().map(|(_, view)| view.len()));
    sizes.extend(computed.iter().map(|(_, blob)| blob.size()));
    let mut buffers = match pool {
        Some(pool) => pool.take_all(&sizes)?,
        None => new_buffers(&sizes)?,
    };

    let (for_foreign, for_computed) = buffers.split_at_mut(foreign.len());
    let pairs = for_foreign.iter_mut().zip(&foreign);
    copy_all(0, pairs.map(|(buffer, (_, view))| (buffer.bytes_mut(), &view[..])).collect());
    read_into(&computed, for_computed.iter_mut().map(|buffer| buffer.bytes_mut()))?;

    let owners = foreign.iter().map(|(owner, _)| *owner);
    let owners = owners.chain(computed.iter().map(|(_, blob)| blob.identity()[0]));
    Ok(owners.zip(buffers.into_iter().map(SyncedMemory::from_host)).collect())
}

struct Snapshots<'a> {
    pool: Option<&'a Arc<BufferPool>>,
    by_owner: HashMap<usize, SyncedMemory>,
    from_cards: Copies,
}

impl Snapshots<'_> {
    fn of(&mut self, blob: &LazyBlob) -> Result<LazyBlob> {
        if !self.from_cards.is_empty()
            && let Some(copy) = self.from_cards.get(&blob.identity())
        {
            return Ok(blob.with_backing(copy.clone()));
        }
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
                self.once(memory.identity(), |pool| memory.snapshot(pool))?
            }
            Backing::Computed(_) => self.by_owner[&blob.identity()[0]].alias(),
        };
        Ok(blob.in_memory(memory))
    }

    fn once(
        &mut self,
        owner: usize,
        take: impl FnOnce(Option<&Arc<BufferPool>>) -> Result<SyncedMemory>,
    ) -> Result<SyncedMemory> {
        if let Some(known) = self.by_owner.get(&owner) {
            return Ok(known.alias());
        }
        let memory = take(self.pool)?;
        self.by_owner.insert(owner, memory.alias());
        Ok(memory)
    }
}
