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
}

impl PerThread for Scratch {
    type Common = Arc<ChunkCache>;

    fn new(chunks: &Arc<ChunkCache>) -> Self {
        Self { spare: Vec::new(), chunks: chunks.clone(), gatherer: Gatherer::default() }
    }
}

impl Scratch {
    /// Says what the next reads will be, so that small ones can be joined.
    pub fn expect<'a>(&mut self, spans: impl Iterator<Item = (&'a BlobReader<'a>, Range<usize>)>) {
        let mut wanted = Wanted::default();
        spans.for_each(|(reader, range)| reader.announce(range, &mut wanted));
        self.gatherer.plan(wanted);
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
