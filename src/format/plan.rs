//! Choosing how to store each chunk, and putting it in a block. Any thread does this.

use super::chunks::{Chain, Place};
use super::layout::{Layout, SMALL_PIECE};
use super::non_finite::count_non_finite;
use super::{History, WriteSettings};
use crate::base::error::Result;
use crate::base::hash::hash;
use crate::base::wire::pb::Codec;
use crate::codec;
use crate::flow::{NonFinite, Scratch, Span};

/// How one chunk is stored.
pub(super) struct Plan {
    pub hash: u128,
    /// Zero unless the settings ask for counts.
    pub non_finite: NonFinite,
    /// Places in earlier files, numbered as in the history.
    pub inherited: Chain,
    /// What this file adds, if anything. The offset is at first one in the block.
    pub own: Option<Place>,
    is_proposal: bool,
}

impl Plan {
    /// Whether the chunk was found in an earlier file, and may yet have to be written.
    pub fn is_proposal(&self) -> bool {
        self.is_proposal
    }

    /// The same plan, once its block has this offset in the file.
    pub fn in_block_at(self, offset: usize) -> Self {
        Self { own: self.own.map(|own| Place { offset: offset + own.offset, ..own }), ..self }
    }
}

pub(super) struct Planner<'a> {
    pub settings: &'a WriteSettings,
    pub history: Option<&'a History>,
}

impl Planner<'_> {
    /// Whether each chunk of a piece has a place of its own.
    pub fn has_chains(&self, piece_bytes: usize) -> bool {
        piece_bytes >= SMALL_PIECE && (self.settings.compress || self.history.is_some())
    }

    /// Fills a block with the spans. `place` is the block's offset in the file, if that is known.
    pub fn fill<'s>(
        &self,
        spans: Vec<Span<'s>>,
        place: Option<usize>,
        layout: &mut Layout,
        scratch: &mut Scratch,
    ) -> Result<Vec<(Span<'s>, Plan)>> {
        layout.reset(place, spans.iter().map(|span| span.range.len()))?;
        self.put_all(spans, self.history, layout, scratch)
    }

    /// As `fill`, for chunks that must lean on nothing.
    pub fn fill_afresh<'s>(
        &self,
        spans: Vec<Span<'s>>,
        layout: &mut Layout,
        scratch: &mut Scratch,
    ) -> Result<Vec<(Span<'s>, Plan)>> {
        layout.reset(None, spans.iter().map(|span| span.range.len()))?;
        self.put_all(spans, None, layout, scratch)
    }

    fn put_all<'s>(
        &self,
        spans: Vec<Span<'s>>,
        history: Option<&History>,
        layout: &mut Layout,
        scratch: &mut Scratch,
    ) -> Result<Vec<(Span<'s>, Plan)>> {
        let mut coded = scratch.take_buffer();
        let plan =
            |span| self.put(&span, history, layout, &mut coded, scratch).map(|plan| (span, plan));
        let plans = spans.into_iter().map(plan).collect();
        layout.end_group();
        scratch.give_back(coded);
        plans
    }

    /// The values are copied once, into the block, so those that are hashed are those that are
    /// written, whatever their owner does meanwhile.
    fn put(
        &self,
        span: &Span<'_>,
        history: Option<&History>,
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
            _ if span.range.start == 0 => layout.begin_raw_piece(piece_bytes, length),
            _ => {}
        }
        let raw = Place { file: 0, offset: layout.block.len(), length, codec: Codec::Raw };
        let values = layout.block.grow(length);
        span.reader.read_at(span.range.start, values, scratch)?;
        let hash = hash(values);
        let non_finite = match self.settings.counts_non_finite {
            true => count_non_finite(span.reader.blob.dtype(), values),
            false => NonFinite::default(),
        };
        let (inherited, codec) = match self.has_chains(piece_bytes) {
            true => self.choose(span, history, values, hash, coded, scratch)?,
            false => (Chain::new(), Some(Codec::Raw)),
        };
        if codec == Some(Codec::Raw) {
            return Ok(Plan { hash, non_finite, inherited, own: Some(raw), is_proposal: false });
        }
        layout.drop_chunk();
        let own = codec.map(|codec| Place {
            file: 0,
            offset: layout.put_coded_chunk(coded),
            length: coded.len(),
            codec,
        });
        let is_proposal = own.is_none() && history.is_some_and(History::only_proposes);
        Ok(Plan { hash, non_finite, inherited, own, is_proposal })
    }

    /// The places to lean on, and the codec of what is left in `coded`, if anything is to be added.
    fn choose(
        &self,
        span: &Span<'_>,
        history: Option<&History>,
        values: &[u8],
        hash: u128,
        coded: &mut Vec<u8>,
        scratch: &mut Scratch,
    ) -> Result<(Chain, Option<Codec>)> {
        let dtype = span.reader.blob.dtype();
        let compress = self.settings.compress;
        if let Some(history) = history {
            if let Some(inherited) = history.find(span, hash, scratch) {
                return Ok((inherited, None));
            }
            if let Some(base) = history.previous(span, scratch) {
                let codec = codec::delta(dtype, values, &base.values, compress, coded)?;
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
        let codec = if compress { codec::compress(dtype, values, coded)? } else { None };
        Ok((Chain::new(), codec.or(Some(Codec::Raw))))
    }
}
