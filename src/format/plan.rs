//! Choosing how to store each chunk, and putting it in a block. Any thread does this.

use super::chunks::{Chain, Place};
use super::layout::{BlockLayout, SMALL_PIECE};
use super::{History, WriteSettings};
use crate::base::error::Result;
use crate::base::hash::hash;
use crate::base::wire::pb::Codec;
use crate::codec;
use crate::device::ChunkSum;
use crate::flow::{self, Scratch, Span};
use crate::types::non_finite::{Marks, NonFinite};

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
    /// For a chunk that an earlier file has.
    fn reused(
        hash: u128,
        non_finite: NonFinite,
        inherited: Chain,
        history: Option<&History>,
    ) -> Self {
        let is_proposal = history.is_some_and(History::only_proposes);
        Self { hash, non_finite, inherited, own: None, is_proposal }
    }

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

    /// Whether chunks may be compressed, or stored as deltas.
    pub fn codes(&self, history: Option<&History>) -> bool {
        self.settings.compress || history.is_some_and(History::makes_deltas)
    }

    /// Fills a block with the spans. `place` is the block's offset in the file, if that is known.
    pub fn fill<'s>(
        &self,
        spans: Vec<Span<'s>>,
        place: Option<usize>,
        layout: &mut BlockLayout,
        scratch: &mut Scratch,
    ) -> Result<Vec<(Span<'s>, Plan)>> {
        self.put_all(spans, place, self.history, layout, scratch)
    }

    /// As `fill`, for chunks that must lean on nothing.
    pub fn fill_afresh<'s>(
        &self,
        spans: Vec<Span<'s>>,
        layout: &mut BlockLayout,
        scratch: &mut Scratch,
    ) -> Result<Vec<(Span<'s>, Plan)>> {
        self.put_all(spans, None, None, layout, scratch)
    }

    fn put_all<'s>(
        &self,
        spans: Vec<Span<'s>>,
        place: Option<usize>,
        history: Option<&History>,
        layout: &mut BlockLayout,
        scratch: &mut Scratch,
    ) -> Result<Vec<(Span<'s>, Plan)>> {
        if let Some(stream) = spans.iter().find_map(|span| span.reader.stream()) {
            layout.block.pin(stream)?;
        }
        layout.reset(place, spans.iter().map(|span| span.range.len()))?;
        let mut coded = scratch.take_buffer();
        let mut plans = Vec::with_capacity(spans.len());
        let mut unread = Vec::new();
        for span in &spans {
            let unseen = span
                .known_sum()
                .and_then(|sum| self.put_unseen(span, sum, history, layout, scratch));
            if let Some(own) = unseen.as_ref().and_then(|plan| plan.own) {
                unread.push((span, own.offset));
            }
            plans.push(match unseen {
                Some(plan) => plan,
                None => self.put(span, history, layout, &mut coded, scratch)?,
            });
        }
        layout.end_group();
        scratch.give_back(coded);
        flow::read_spans(unread.into_iter(), layout.block.bytes_mut(), scratch, |_| {})?;
        Ok(spans.into_iter().zip(plans).collect())
    }

    /// Starts the record that a span's raw values go in, and makes room for them.
    fn begin(&self, span: &Span<'_>, layout: &mut BlockLayout) -> Place {
        let piece_bytes = span.reader.blob.size();
        let length = span.range.len();
        match piece_bytes {
            0 => {}
            1..SMALL_PIECE => layout.begin_small_piece(length),
            _ if self.has_chains(piece_bytes) => layout.begin_chunk(length),
            _ if span.range.start == 0 => layout.begin_raw_piece(piece_bytes, length),
            _ => {}
        }
        let offset = layout.block.len();
        layout.block.grow(length);
        Place { file: 0, offset, length, codec: Codec::Raw }
    }

    /// Plans a chunk that a GPU has hashed, if that needs no look at its values. One that an earlier
    /// file has is never read. One that stays raw gets its room, which the caller fills.
    fn put_unseen(
        &self,
        span: &Span<'_>,
        ChunkSum { hash, non_finite }: ChunkSum,
        history: Option<&History>,
        layout: &mut BlockLayout,
        scratch: &mut Scratch,
    ) -> Option<Plan> {
        let non_finite =
            if self.settings.counts_non_finite { non_finite } else { NonFinite::default() };
        if self.has_chains(span.reader.blob.size()) {
            if let Some(inherited) = history.and_then(|history| history.find(span, hash, scratch)) {
                return Some(Plan::reused(hash, non_finite, inherited, history));
            }
            if self.codes(history) {
                return None;
            }
        }
        let own = Some(self.begin(span, layout));
        Some(Plan { hash, non_finite, inherited: Chain::new(), own, is_proposal: false })
    }

    /// The values are copied before they are hashed, so those that are hashed are those that are
    /// written, whatever their owner does meanwhile.
    fn put(
        &self,
        span: &Span<'_>,
        history: Option<&History>,
        layout: &mut BlockLayout,
        coded: &mut Vec<u8>,
        scratch: &mut Scratch,
    ) -> Result<Plan> {
        let sum = |values: &[u8]| {
            let hash = span.known_sum().map_or_else(|| hash(values), |sum| sum.hash);
            let non_finite = match self.settings.counts_non_finite {
                true => Marks::of(span.reader.blob.dtype()).count(values),
                false => NonFinite::default(),
            };
            (hash, non_finite)
        };
        let has_chains = self.has_chains(span.reader.blob.size());
        if has_chains && self.codes(history) {
            // The same buffer serves each chunk, and so stays in this core's cache.
            return scratch.with_buffer(span.range.len(), |values, scratch| {
                span.reader.read_at(span.range.start, values, scratch)?;
                let (hash, non_finite) = sum(values);
                let (inherited, codec) =
                    self.choose(span, history, values, hash, coded, scratch)?;
                let Some(codec) = codec else {
                    return Ok(Plan::reused(hash, non_finite, inherited, history));
                };
                let own = if codec == Codec::Raw {
                    let raw = self.begin(span, layout);
                    layout.block.bytes_mut()[raw.offset..].copy_from_slice(values);
                    raw
                } else {
                    Place {
                        file: 0,
                        offset: layout.put_coded_chunk(coded),
                        length: coded.len(),
                        codec,
                    }
                };
                Ok(Plan { hash, non_finite, inherited, own: Some(own), is_proposal: false })
            });
        }
        let raw = self.begin(span, layout);
        let values = &mut layout.block.bytes_mut()[raw.offset..];
        span.reader.read_at(span.range.start, values, scratch)?;
        let (hash, non_finite) = sum(values);
        if let Some(inherited) =
            history.filter(|_| has_chains).and_then(|it| it.find(span, hash, scratch))
        {
            layout.drop_chunk();
            return Ok(Plan::reused(hash, non_finite, inherited, history));
        }
        Ok(Plan { hash, non_finite, inherited: Chain::new(), own: Some(raw), is_proposal: false })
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
