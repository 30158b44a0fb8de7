//! One thread's buffers, for the length of one operation.

use std::ops::Range;
use std::sync::Arc;

use super::gather::Gatherer;
use super::{BlobReader, ChunkCache, Wanted};
use crate::base::error::Result;
use crate::base::parallel::PerThread;
use crate::memory::resize_buffer;

#[derive(Default)]
pub(crate) struct Scratch {
    spare: Vec<Vec<u8>>,
    /// Shared with the operation's other threads.
    pub chunks: Arc<ChunkCache>,
    pub gatherer: Gatherer,
    /// Whether nobody will soon read the same bytes of a file again, so that those which are not in
    /// the page cache need not be brought into it.
    pub reads_once: bool,
    /// Whether a read has had to wait for a disk.
    pub has_waited: bool,
    /// The addresses of the target that is being filled, if it is in no cache and will not be read soon.
    cold_target: Range<usize>,
}

impl PerThread for Scratch {
    type Common = Arc<ChunkCache>;

    fn new(chunks: &Arc<ChunkCache>) -> Self {
        Self { chunks: chunks.clone(), ..Self::default() }
    }

    fn has_waited(&self) -> bool {
        self.has_waited
    }
}

impl Scratch {
    /// Says what the next reads will be, so that small ones can be joined.
    pub fn expect<'a>(&mut self, spans: impl Iterator<Item = (&'a BlobReader<'a>, Range<usize>)>) {
        let mut wanted = Wanted::default();
        spans.for_each(|(reader, range)| reader.announce(range, &mut wanted));
        self.gatherer.plan(wanted);
    }

    /// Runs `fill` on a target that is in no cache, and that will not be read soon.
    pub fn filling_cold<R>(
        &mut self,
        target: &mut [u8],
        fill: impl FnOnce(&mut [u8], &mut Self) -> R,
    ) -> R {
        let start = target.as_ptr().addr();
        self.cold_target = start..start + target.len();
        let outcome = fill(target, self);
        self.cold_target = 0..0;
        outcome
    }

    /// Whether these bytes are best written past the processor's caches.
    pub fn is_cold(&self, bytes: &[u8]) -> bool {
        self.cold_target.contains(&bytes.as_ptr().addr())
    }

    /// A buffer of any length and contents, to be given back.
    pub fn take_buffer(&mut self) -> Vec<u8> {
        self.spare.pop().unwrap_or_default()
    }

    pub fn give_back(&mut self, buffer: Vec<u8>) {
        self.spare.push(buffer);
    }

    /// Lends a buffer of `len` bytes, with any contents.
    pub fn with_buffer<R>(
        &mut self,
        len: usize,
        work: impl FnOnce(&mut [u8], &mut Self) -> Result<R>,
    ) -> Result<R> {
        let mut buffer = self.take_buffer();
        let result = resize_buffer(&mut buffer, len).and_then(|bytes| work(bytes, self));
        self.give_back(buffer);
        result
    }
}
