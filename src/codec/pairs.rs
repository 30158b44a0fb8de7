//! `CODEC_PAIRS`: planes, of which the top one is nibbles. The exponents of trained weights lie
//! close together, and with two to a byte the entropy coder has half the work.

use super::bits::{pack_pairs, unpack_pairs};
use super::entropy::{counts_of, sampled_ranges};
use super::output::{Output, TILE_BYTES};
use super::words::Transform;
use super::{Workspace, places, streams};
use crate::base::error::Result;
use crate::base::simd::vectorised;
use crate::base::wire::pb::Codec;
use crate::memory::resize_buffer;
use crate::types::dtype::DType;

/// Below this, the larger code table costs more than pairs save.
const FEWEST_WORDS: usize = 1 << 15;
const TILE: usize = 4096;

/// The first of the sixteen values that nearly all the top bytes have, if there are such.
fn window(transform: Transform, values: &[u8]) -> Option<u8> {
    let mut sample = Vec::new();
    for words in sampled_ranges(values.len() / transform.width) {
        let start = sample.len();
        sample.resize(start + words.len(), 0);
        let values = &values[words.start * transform.width..words.end * transform.width];
        transform.extract(values, None, transform.width - 1, &mut sample[start..]);
    }
    let counts = counts_of(&sample);
    let inside = |base: &u8| counts[usize::from(*base)..][..16].iter().sum::<u32>();
    let base = (0..=240).max_by_key(inside)?;
    (200 * inside(&base) >= 199 * counts.iter().sum::<u32>()).then_some(base)
}

/// Encodes with this codec if it suits the values, and otherwise as plain planes.
pub(super) fn encode(
    work: &mut Workspace,
    dtype: DType,
    values: &[u8],
    out: &mut Vec<u8>,
) -> Result<Codec> {
    let Workspace { streams, places, buffers: [pairs, exceptions, _] } = work;
    let transform = Transform::new(dtype, false);
    let count = values.len() / transform.width;
    if let Some(base) = (count >= FEWEST_WORDS).then(|| window(transform, values)).flatten() {
        let pairs = resize_buffer(pairs, count.div_ceil(2))?;
        split(transform, values, base, pairs, places, exceptions);
        if places.len() <= count / 64 {
            out.push(base);
            streams.coder.put(pairs, out)?;
            streams.put_places(places, out)?;
            streams.coder.put(exceptions, out)?;
            for significance in 0..transform.width - 1 {
                streams.put_plane(transform, values, None, significance, out)?;
            }
            return Ok(Codec::Pairs);
        }
    }
    streams.put_planes(transform, values, None, out).map(|()| Codec::Planes)
}

/// Packs the top bytes two to a byte, and lists those outside the window with their places. The top
/// plane is made a tile at a time, and so never leaves the cache.
fn split(
    transform: Transform,
    values: &[u8],
    base: u8,
    pairs: &mut [u8],
    places: &mut Vec<u32>,
    exceptions: &mut Vec<u8>,
) {
    places.clear();
    exceptions.clear();
    let [mut top, mut symbols, mut flags] = [[0; TILE]; 3];
    let tiles = values.chunks(TILE * transform.width).zip(pairs.chunks_mut(TILE / 2));
    for (first, (values, pairs)) in (0..).step_by(TILE).zip(tiles) {
        let top = &mut top[..values.len() / transform.width];
        transform.extract(values, None, transform.width - 1, top);
        vectorised(
            #[inline(always)]
            || {
                for ((symbol, flag), byte) in symbols.iter_mut().zip(&mut flags).zip(&*top) {
                    *symbol = byte.wrapping_sub(base);
                    *flag = u8::from(*symbol > 15);
                }
                pack_pairs(&symbols[..top.len()], pairs);
                places::find(&flags[..top.len()], first, places);
            },
        );
        let new_places = &places[exceptions.len()..];
        exceptions.extend(new_places.iter().map(|&place| top[place as usize - first]));
    }
}

pub(super) fn decode(
    work: &mut Workspace,
    dtype: DType,
    encoded: &mut &[u8],
    output: &mut Output<'_>,
) -> Result<()> {
    let Workspace { streams, places, buffers: [for_pairs, for_exceptions, for_tile] } = work;
    let transform = Transform::new(dtype, false);
    let count = output.values.len() / transform.width;
    let base = streams::take(encoded, 1)?[0];
    let pairs = streams.coder.take(encoded, resize_buffer(for_pairs, count.div_ceil(2))?)?;
    streams.take_places(encoded, count, places)?;
    let exceptions = streams.coder.take(encoded, resize_buffer(for_exceptions, places.len())?)?;
    let mut exceptions = places.iter().zip(exceptions).peekable();
    let lower = streams.planes(encoded, transform.width - 1, count)?;
    let mut top = [0; TILE_BYTES];
    output.by_tiles(transform.width, for_tile, |words, tile| {
        let top = &mut top[..words.len()];
        vectorised(
            #[inline(always)]
            || unpack_pairs(&pairs[words.start / 2..], base, top),
        );
        while let Some((&place, &byte)) = exceptions.next_if(|(at, _)| (**at as usize) < words.end)
        {
            top[place as usize - words.start] = byte;
        }
        let mut planes = lower.map(|plane| plane.get(words.clone()).unwrap_or_default());
        planes[transform.width - 1] = top;
        transform.combine(&planes, tile);
    })
}
