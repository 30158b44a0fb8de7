//! Choosing how to store each chunk, and putting it in a block. Any thread does this.

use super::History;
use super::chunks::{Chain, Place};
use super::layout::{Layout, SMALL_PIECE};
use crate::base::error::Result;
use crate::base::hash::hash;
use crate::base::wire::pb::Codec;
use crate::codec;
use crate::flow::{Scratch, Span};

/// How one chunk is stored.
pub(super) struct Plan {
    pub hash: u128,
    /// Places in earlier files, numbered as in the history.
    pub inherited: Chain,
    /// What this file adds, if anything, at an offset in the block.
    pub own: Option<Place>,
}

pub(super) struct Planner<'a> {
    pub compress: bool,
    pub history: Option<&'a History>,
}

impl Planner<'_> {
    /// Whether each chunk of a piece has a place of its own.
    pub fn has_chains(&self, piece_bytes: usize) -> bool {
        piece_bytes >= SMALL_PIECE && (self.compress || self.history.is_some())
    }

    /// The values are copied once, into the block, so those that are hashed are those that are
    /// written, whatever their owner does meanwhile.
    pub fn put(
        &self,
        span: &Span<'_>,
        layout: &mut Layout,
        coded: &mut Vec<u8>,
        scratch: &mut Scratch,
    ) -> Result<Plan> {
        let piece_bytes = span.reader.blob.size();
        let length = span.range.len();
        match piece_bytes {
            0 => {}
            1..SMALL_PIECE => layout.begin_small_piece(length),
            _ if self.has_chains(piece_bytes) => layout.begin_chunk(length),
            _ if span.range.start == 0 => layout.begin_raw_piece(piece_bytes),
            _ => {}
        }
        let raw = Place { file: 0, offset: layout.block.len(), length, codec: Codec::Raw };
        let values = layout.block.grow(length);
        span.reader.read_at(span.range.start, values, scratch)?;
        let hash = hash(values);
        let (inherited, codec) = match self.has_chains(piece_bytes) {
            true => self.choose(span, values, hash, coded, scratch)?,
            false => (Chain::new(), Some(Codec::Raw)),
        };
        if codec == Some(Codec::Raw) {
            return Ok(Plan { hash, inherited, own: Some(raw) });
        }
        layout.drop_chunk();
        let own = codec.map(|codec| Place {
            file: 0,
            offset: layout.put_coded_chunk(coded),
            length: coded.len(),
            codec,
        });
        Ok(Plan { hash, inherited, own })
    }

    /// The places to lean on, and the codec of what is left in `coded`, if anything is to be added.
    fn choose(
        &self,
        span: &Span<'_>,
        values: &[u8],
        hash: u128,
        coded: &mut Vec<u8>,
        scratch: &mut Scratch,
    ) -> Result<(Chain, Option<Codec>)> {
        let dtype = span.reader.blob.dtype();
        if let Some(history) = self.history {
            if let Some(inherited) = history.find(span, hash, scratch) {
                return Ok((inherited, None));
            }
            if let Some(base) = history.previous(span, scratch) {
                let codec = codec::delta(dtype, values, &base.values, self.compress, coded)?;
                let inherited = history.build_on(
                    base,
                    span,
                    codec.map(|_| (values, hash, &coded[..])),
                    scratch,
                );
                if codec.is_some() {
                    return Ok((inherited, codec));
                }
            }
        }
        let codec = if self.compress { codec::compress(dtype, values, coded)? } else { None };
        Ok((Chain::new(), codec.or(Some(Codec::Raw))))
    }
}
