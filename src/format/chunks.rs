//! Chunk tables: where each chunk of a piece lies, and what it must hash to.

use smallvec::{SmallVec, smallvec};

use crate::base::error::{Result, ensure, err};
use crate::base::hash::HASH_BYTES;
use crate::base::wire::pb::{self, Codec};
use crate::codec;

/// A chain is decoded link by link, so its length bounds the work that one chunk can cause.
pub(crate) const LONGEST_CHAIN: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Place {
    /// A position in the index's list of files.
    pub file: usize,
    pub offset: usize,
    pub length: usize,
    pub codec: Codec,
}

/// A whole encoding of a chunk, then the deltas that lead to its values.
pub(crate) type Chain = SmallVec<[Place; 1]>;

/// How a piece's bytes are cut into chunks.
#[derive(Clone, Copy)]
pub(crate) struct Cuts {
    pub piece_bytes: usize,
    /// At least 1.
    pub chunk_bytes: usize,
}

impl Cuts {
    pub fn chunks(self) -> usize {
        self.piece_bytes.div_ceil(self.chunk_bytes)
    }

    pub fn length_of(self, chunk: usize) -> usize {
        self.chunk_bytes.min(self.piece_bytes - chunk * self.chunk_bytes)
    }
}

/// A table whose columns are known to agree with each other and with its piece.
pub(crate) struct Table {
    columns: pb::ChunkTable,
    cuts: Cuts,
    first_file: usize,
    /// The first place of each chunk.
    starts: Vec<usize>,
}

impl Table {
    pub fn new(columns: pb::ChunkTable, cuts: Cuts, first_file: usize) -> Result<Self> {
        let chunks = cuts.chunks();
        ensure!(
            chunks.checked_mul(HASH_BYTES) == Some(columns.hashes.len()),
            Damaged,
            "a chunk table does not have {chunks} hashes"
        );
        ensure!(columns.offset <= isize::MAX as u64, Damaged, "a piece lies outside any file");
        let places: usize = columns.chain_lengths.iter().map(|&length| length as usize).sum();
        let even = [
            columns.files.len(),
            columns.offsets.len(),
            columns.lengths.len(),
            columns.codecs.len(),
        ] == [places; 4];
        ensure!(
            even && [0, chunks].contains(&columns.chain_lengths.len()),
            Damaged,
            "a chunk table's columns differ in length"
        );
        let mut starts = Vec::with_capacity(columns.chain_lengths.len());
        let mut start = 0;
        for (chunk, &links) in columns.chain_lengths.iter().enumerate() {
            ensure!(
                (1..=LONGEST_CHAIN).contains(&(links as usize)),
                Damaged,
                "chunk {chunk} has {links} places"
            );
            for place in start..start + links as usize {
                let codec = Codec::try_from(columns.codecs[place]).map_err(|_| {
                    err!(TooNew, "codec {} needs a later release", columns.codecs[place])
                })?;
                let stored = columns.lengths[place] as usize;
                let decoded = cuts.length_of(chunk);
                let fits = if codec == Codec::Raw {
                    stored == decoded
                } else {
                    stored <= decoded + codec::MOST_OVERHEAD
                };
                ensure!(
                    fits && codec.is_delta() == (place > start),
                    Damaged,
                    "chunk {chunk} has an impossible place"
                );
            }
            starts.push(start);
            start += links as usize;
        }
        Ok(Self { columns, cuts, first_file, starts })
    }

    pub fn hash(&self, chunk: usize) -> u128 {
        u128::from_le_bytes(self.columns.hashes.as_chunks().0[chunk])
    }

    /// The file and the offset of the piece, if it lies raw and in one stretch. A piece that a
    /// step reuses whole does so too.
    pub fn stretch(&self) -> Option<(usize, usize)> {
        let Place { file, offset, .. } = self.chain(0)[0];
        let follows = |chunk: usize| {
            matches!(self.chain(chunk)[..], [place] if place.codec == Codec::Raw
                && place.file == file
                && place.offset.checked_sub(offset) == Some(chunk * self.cuts.chunk_bytes))
        };
        (0..self.cuts.chunks()).all(follows).then_some((file, offset))
    }

    fn contiguous_at(&self) -> Option<usize> {
        self.starts.is_empty().then_some(self.columns.offset as usize)
    }

    pub fn chain(&self, chunk: usize) -> Chain {
        if let Some(start) = self.contiguous_at() {
            let offset = start + chunk * self.cuts.chunk_bytes;
            let length = self.cuts.length_of(chunk);
            return smallvec![Place { file: self.first_file, offset, length, codec: Codec::Raw }];
        }
        let pb::ChunkTable { chain_lengths, files, offsets, lengths, codecs, .. } = &self.columns;
        let place = |at: usize| Place {
            file: self.first_file + files[at] as usize,
            offset: offsets[at] as usize,
            length: lengths[at] as usize,
            codec: Codec::try_from(codecs[at]).expect("checked in `new`"),
        };
        (self.starts[chunk]..).take(chain_lengths[chunk] as usize).map(place).collect()
    }
}

pub(super) fn push_chain(columns: &mut pb::ChunkTable, chain: &[Place]) {
    columns.chain_lengths.push(chain.len() as u32);
    for place in chain {
        columns.files.push(place.file as u32);
        columns.offsets.push(place.offset as u64);
        columns.lengths.push(place.length as u32);
        columns.codecs.push(place.codec.into());
    }
}
