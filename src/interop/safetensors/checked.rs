//! The values of a sealed file, checked chunk by chunk as they are read.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use smallvec::SmallVec;

use super::seal;
use crate::backend::Input;
use crate::base::error::{Result, ensure};
use crate::base::hash::hash;
use crate::base::sync::lock;
use crate::flow::{ChunkKey, Reader, Scratch, Wait, Wanted};
use crate::memory::HostBuffer;

/// What the storages of one file share.
pub(super) struct SealedFile {
    input: Input,
    hashes: Vec<u128>,
    chunks_per_hash: usize,
    /// Where one hash covers several chunks: the hash of each, once they have passed together.
    /// The key is the position in `hashes`.
    passed: Mutex<HashMap<usize, Vec<u128>>>,
}

impl SealedFile {
    pub fn new(input: &Input, hashes: Vec<u128>, chunks_per_hash: usize) -> Arc<Self> {
        Arc::new(Self { input: input.clone(), hashes, chunks_per_hash, passed: Mutex::default() })
    }
}

/// One storage. The file holds it once for each name that it has.
pub(super) struct Checked {
    pub file: Arc<SealedFile>,
    /// Where each copy starts. Other tools read them all, so a read checks them all.
    pub copies: SmallVec<[usize; 1]>,
    pub len: usize,
    pub chunk_bytes: usize,
    /// The position of its first hash among the file's.
    pub first_hash: usize,
}

impl Checked {
    fn range_of(&self, chunk: usize) -> Range<usize> {
        let start = chunk * self.chunk_bytes;
        start..self.len.min(start + self.chunk_bytes)
    }

    fn hash_in_file(&self, copy: usize, chunk: usize, scratch: &mut Scratch) -> Result<u128> {
        let range = self.range_of(chunk);
        scratch.with_buffer(range.len(), |values, scratch| {
            self.file.input.read_hashed(copy + range.start, values, scratch)
        })
    }

    fn expect_match(&self, holds: bool, copy: usize, chunk: usize) -> Result<()> {
        let offset = copy + self.range_of(chunk).start;
        ensure!(holds, Damaged, "the chunk at byte {offset} fails its checksum");
        Ok(())
    }

    /// The hash that a chunk must have. If the seal has one hash for several chunks, those are read
    /// and checked together the first time.
    fn expected_hash(&self, chunk: usize, scratch: &mut Scratch) -> Result<u128> {
        let SealedFile { hashes, chunks_per_hash, passed, .. } = &*self.file;
        let position = self.first_hash + chunk / chunks_per_hash;
        let first = chunk - chunk % chunks_per_hash;
        let chunks = first..self.len.div_ceil(self.chunk_bytes).min(first + chunks_per_hash);
        if chunks.len() == 1 {
            return Ok(hashes[position]);
        }
        if let Some(known) = lock(passed).get(&position) {
            return Ok(known[chunk - first]);
        }
        let found = chunks.map(|chunk| self.hash_in_file(self.copies[0], chunk, scratch));
        let found = found.collect::<Result<Vec<_>>>()?;
        self.expect_match(seal::joined(&found) == hashes[position], self.copies[0], first)?;
        Ok(lock(passed).entry(position).or_insert(found)[chunk - first])
    }

    /// `found` is the hash of the chunk as the first copy has it.
    fn check(&self, chunk: usize, found: u128, scratch: &mut Scratch) -> Result<()> {
        let expected = self.expected_hash(chunk, scratch)?;
        self.expect_match(found == expected, self.copies[0], chunk)?;
        for &copy in &self.copies[1..] {
            self.expect_match(self.hash_in_file(copy, chunk, scratch)? == expected, copy, chunk)
                .map_err(|error| error.context("in its copy under a tied name"))?;
        }
        Ok(())
    }

    fn read_chunk(&self, chunk: usize, to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        let offset = self.copies[0] + self.range_of(chunk).start;
        let found = self.file.input.read_hashed(offset, to, scratch)?;
        self.check(chunk, found, scratch)
    }
}

impl Reader for Checked {
    fn read_at(&self, mut offset: usize, mut to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        while !to.is_empty() {
            let chunk = offset / self.chunk_bytes;
            let range = self.range_of(chunk);
            let part = to.split_off_mut(..to.len().min(range.end - offset));
            let part = part.expect("it is within the rest");
            let skipped = offset - range.start;
            offset += part.len();
            if part.len() == range.len() {
                self.read_chunk(chunk, part, scratch)?;
                continue;
            }
            let key =
                ChunkKey { file: self.file.input.id(), slot: self.first_hash, piece: 0, chunk };
            let cache = scratch.chunks.clone();
            let read = |values: &mut [u8]| self.read_chunk(chunk, values, scratch);
            cache.visit(key, range.len(), 1, Wait::Yes, read, |values| {
                part.copy_from_slice(&values[skipped..][..part.len()]);
                Ok(part.len())
            })?;
        }
        Ok(())
    }

    fn announce(&self, range: Range<usize>, wanted: &mut Wanted) {
        let start = range.start - range.start % self.chunk_bytes;
        let end = self.len.min(range.end.next_multiple_of(self.chunk_bytes));
        for copy in &self.copies {
            self.file.input.announce(copy + start, end - start, wanted);
        }
    }

    fn span_end(&self, offset: usize) -> Option<usize> {
        Some(self.range_of(offset / self.chunk_bytes).end)
    }

    fn mapped(&self) -> Option<HostBuffer> {
        self.file.input.mapped(self.copies[0], self.len, 1)
    }

    fn check_mapped(&self, offset: usize, span: &[u8]) -> Result<()> {
        self.check(offset / self.chunk_bytes, hash(span), &mut Scratch::default())
    }
}
