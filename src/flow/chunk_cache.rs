//! Decoded chunks that several reads of one operation need, so that each is decoded once.
//!
//! A chunk is let go as soon as all its bytes have been taken. A read of whole blobs thus holds
//! one chunk for each piece that lies side by side, which is the least that lets it go row by row.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, TryLockError};

use crate::base::error::Result;
use crate::base::sync::lock;
use crate::memory::resize_buffer;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct ChunkKey {
    pub file: usize,
    pub slot: usize,
    pub piece: usize,
    pub chunk: usize,
}

/// Whether to wait for a chunk that another thread is decoding, or to come back for it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Wait {
    Yes,
    No,
}

/// For the threads that are a little ahead of the others, or behind.
const SLACK: usize = 16;

#[derive(Default)]
pub(crate) struct ChunkCache(Mutex<Held>);

#[derive(Default)]
struct Held {
    entries: HashMap<ChunkKey, Entry>,
    /// The most chunks that any blob so far has needed at once.
    abreast: usize,
    clock: u64,
}

struct Entry {
    chunk: Arc<Chunk>,
    untaken: usize,
    last_use: u64,
}

#[derive(Default)]
struct Chunk {
    decoding: Mutex<()>,
    values: OnceLock<Result<Vec<u8>>>,
}

impl ChunkCache {
    /// Shows `take` the chunk of `len` bytes that `decode` gives. It returns how many it took.
    /// Returns false, having done nothing, if the chunk is not ready and it may not wait.
    pub fn visit(
        &self,
        key: ChunkKey,
        len: usize,
        abreast: usize,
        wait: Wait,
        decode: impl FnOnce(&mut [u8]) -> Result<()>,
        take: impl FnOnce(&[u8]) -> Result<usize>,
    ) -> Result<bool> {
        let chunk = lock(&self.0).enter(key, len, abreast);
        let _decoding = match chunk.values.get().is_none().then(|| chunk.decoding.try_lock()) {
            Some(Err(TryLockError::WouldBlock)) if wait == Wait::No => return Ok(false),
            attempt => attempt,
        };
        let values = chunk.values.get_or_init(|| {
            let mut values = Vec::new();
            decode(resize_buffer(&mut values, len)?).map(|()| values)
        });
        let taken = take(values.as_ref().map_err(Clone::clone)?)?;
        let entries = &mut lock(&self.0).entries;
        if let Some(entry) = entries.get_mut(&key) {
            entry.untaken = entry.untaken.saturating_sub(taken);
            if entry.untaken == 0 {
                entries.remove(&key);
            }
        }
        Ok(true)
    }
}

impl Held {
    fn enter(&mut self, key: ChunkKey, len: usize, abreast: usize) -> Arc<Chunk> {
        self.abreast = self.abreast.max(abreast);
        self.clock += 1;
        // A read of a box never takes all of a chunk. Letting go of many at once keeps this cheap.
        let kept = self.abreast + SLACK;
        if self.entries.len() > 2 * kept {
            let mut uses: Vec<_> = self.entries.values().map(|entry| entry.last_use).collect();
            let oldest_kept = *uses.select_nth_unstable(self.entries.len() - kept).1;
            self.entries.retain(|_, entry| entry.last_use >= oldest_kept);
        }
        let new = || Entry { chunk: Arc::default(), untaken: len, last_use: 0 };
        let entry = self.entries.entry(key).or_insert_with(new);
        entry.last_use = self.clock;
        entry.chunk.clone()
    }
}
