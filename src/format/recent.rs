//! The values of the chunks that were last saved as deltas, so that the next save need not decode
//! their chains.

use std::collections::HashMap;
use std::sync::Mutex;

use crate::base::sync::lock;

/// A blob's name, and a chunk's offset in it.
type Key = (String, usize);

pub(super) struct Kept {
    pub values: Vec<u8>,
    pub hash: u128,
    /// Of the chain's bytes as they were stored. While those are the same, they decode to the values.
    pub digest: u128,
}

pub(crate) struct Recent(Mutex<Chunks>);

struct Chunks {
    /// What the save before this one left, and this one has not asked for yet.
    earlier: HashMap<Key, Kept>,
    latest: HashMap<Key, Kept>,
    room: usize,
}

impl Recent {
    pub fn new(budget: usize) -> Self {
        Self(Mutex::new(Chunks { earlier: HashMap::new(), latest: HashMap::new(), room: budget }))
    }

    /// Lets go of the chunks that the last save had no use for.
    pub(super) fn begin_save(&self) {
        let chunks = &mut *lock(&self.0);
        chunks.room += chunks.earlier.values().map(|kept| kept.values.capacity()).sum::<usize>();
        chunks.earlier = std::mem::take(&mut chunks.latest);
    }

    pub(super) fn take(&self, name: &str, offset: usize) -> Option<Kept> {
        let mut chunks = lock(&self.0);
        chunks
            .earlier
            .remove(&(name.to_owned(), offset))
            .inspect(|kept| chunks.room += kept.values.capacity())
    }

    /// Gives it back if there is no room.
    pub(super) fn keep(&self, name: &str, offset: usize, kept: Kept) -> Option<Kept> {
        let mut chunks = lock(&self.0);
        let Some(room) = chunks.room.checked_sub(kept.values.capacity()) else { return Some(kept) };
        chunks.room = room;
        let replaced = chunks.latest.insert((name.to_owned(), offset), kept);
        replaced.inspect(|kept| chunks.room += kept.values.capacity())
    }
}
