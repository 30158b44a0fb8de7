//! Laying records out in a block, on any thread, before the block's place in the file is known.

use std::ops::Range;

use super::record;
use crate::backend::{Block, PAGE};
use crate::base::error::Result;
use crate::base::wire;

/// Pieces under this size share records, and are never compressed or referred to by later steps.
pub(super) const SMALL_PIECE: usize = 1024;
/// The alignment of raw pieces of 256 bytes or more.
pub(super) const ALIGNMENT: usize = 64;
const GROUP_BYTES: usize = 1 << 20;
/// A group's length is not known when it starts, so its varint is padded to three bytes.
const GROUP_HEADER: usize = 4;
const PAYLOAD_TAG: u8 = (record::PAYLOAD << 3 | wire::DELIMITED) as u8;

fn alignment_for(bytes: usize) -> usize {
    match bytes {
        ..256 => 8,
        256..0x1_0000 => ALIGNMENT,
        0x1_0000..0x10_0000 => 256,
        _ => PAGE,
    }
}

/// Appends the records of padding that take `position` to a multiple of `alignment`.
pub(super) fn put_padding(out: &mut Vec<u8>, position: usize, alignment: usize) {
    let mut gap = position.wrapping_neg() % alignment;
    if gap == 1 {
        // No record is shorter than two bytes.
        gap += alignment;
    }
    while gap > 0 {
        let size = if gap > 129 { 128 } else { gap };
        out.extend([(record::PADDING << 3 | wire::DELIMITED) as u8, size as u8 - 2]);
        out.resize(out.len() + size - 2, 0);
        gap -= size;
    }
}

/// Offsets count from the block's start.
#[derive(Default)]
pub(super) struct BlockLayout {
    pub block: Block,
    /// All that is neither a raw chunk nor a chunk table.
    pub framing: Vec<Range<usize>>,
    /// The block's place in the file, if that is known. If not, it will be a multiple of `alignment`.
    place: Option<usize>,
    alignment: usize,
    /// The start of an unfinished record of small pieces.
    group: Option<usize>,
}

impl BlockLayout {
    /// Starts a block for chunks of these lengths.
    pub fn reset(
        &mut self,
        place: Option<usize>,
        lengths: impl Iterator<Item = usize>,
    ) -> Result<()> {
        self.framing.clear();
        self.place = place;
        self.alignment = 1;
        self.group = None;
        // A piece's alignment follows from its size, and its first chunk is over half of 1 MiB or all of it.
        let room = |length| length + alignment_for(2 * length) + 16;
        self.block.reset(lengths.map(room).sum())
    }

    /// What the block's place must be a multiple of. A large one then needs no copy on its way out.
    pub fn alignment(&self) -> usize {
        match self.place {
            Some(_) => 1,
            None if self.block.len() >= Block::WORTH_A_WRITE => PAGE,
            None => self.alignment,
        }
    }

    fn position(&self) -> usize {
        self.place.unwrap_or(0) + self.block.len()
    }

    fn put_framing(&mut self, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.framing.push(self.block.len()..self.block.len() + bytes.len());
            self.block.grow(bytes.len()).copy_from_slice(bytes);
        }
    }

    fn begin(&mut self, length: usize, alignment: usize) {
        self.end_group();
        self.alignment = self.alignment.max(alignment);
        let mut header = Vec::new();
        wire::put_header(&mut header, record::PAYLOAD, length);
        let mut padding = Vec::new();
        put_padding(&mut padding, self.position() + header.len(), alignment);
        self.put_framing(&padding);
        self.put_framing(&header);
    }

    /// Starts a record that may go on in the next blocks. Its chunks are whole pages, but for the last.
    ///
    /// A piece of several chunks starts on a page. A block that ends inside it then ends on one too,
    /// and no padding comes between its chunks.
    pub fn begin_raw_piece(&mut self, length: usize, first_chunk: usize) {
        self.begin(length, if first_chunk < length { PAGE } else { alignment_for(length) });
    }

    /// Starts a record of one chunk, unaligned.
    pub fn begin_chunk(&mut self, length: usize) {
        self.begin(length, 1);
    }

    pub fn begin_small_piece(&mut self, length: usize) {
        if self.group.is_some_and(|start| self.block.len() - start >= GROUP_BYTES) {
            self.end_group();
        }
        if self.group.is_none() {
            self.group = Some(self.block.len());
            self.put_framing(&[0; GROUP_HEADER]);
        }
        self.alignment = self.alignment.max(alignment_for(length));
        self.put_framing(&[0; ALIGNMENT][..self.position().wrapping_neg() % alignment_for(length)]);
    }

    /// Takes back the record that was begun last, with [`begin_chunk`](Self::begin_chunk).
    pub fn drop_chunk(&mut self) {
        self.block.truncate(self.framing.pop().expect("it has a header").start);
    }

    /// Returns the offset of its contents.
    pub fn put_coded_chunk(&mut self, coded: &[u8]) -> usize {
        self.begin_chunk(coded.len());
        self.put_framing(coded);
        self.block.len() - coded.len()
    }

    pub fn end_group(&mut self) {
        let Some(start) = self.group.take() else { return };
        let length = self.block.len() - start - GROUP_HEADER;
        let header =
            [PAYLOAD_TAG, length as u8 | 0x80, (length >> 7) as u8 | 0x80, (length >> 14) as u8];
        self.block.bytes_mut()[start..][..GROUP_HEADER].copy_from_slice(&header);
    }
}

#[cfg(test)]
mod tests {
    use crate::{DType, LazyBlob, State};

    #[test]
    fn no_padding_comes_between_the_chunks_of_a_six_bit_blob() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a.pblob");
        let ones = |_, bytes: &mut [u8]| {
            bytes.fill(1);
            Ok(())
        };
        // Each has one chunk and a part of another, so some block ends inside one.
        let blob =
            |at: usize| LazyBlob::from_bytes_fn(DType::F6E2M3, [1_100_000 + 4004 * at], ones);
        let state = State::from_root(Vec::from_iter((0..9).map(|at| blob(at).unwrap())));
        crate::save(&state, &path).unwrap();
        crate::open(&path).unwrap().check().unwrap();
    }
}
