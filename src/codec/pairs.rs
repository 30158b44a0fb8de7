//! `CODEC_PAIRS`: planes, of which the top one is nibbles. The exponents of trained weights lie
//! close together, and with two to a byte the entropy coder has half the work.

use super::bits::{pack_pairs, unpack_pairs};
use super::entropy::sample_counts;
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

/// The first of the sixteen values that nearly all the bytes have, if there are such.
fn window(plane: &[u8]) -> Option<u8> {
    let counts = sample_counts(plane);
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
    let Workspace { streams, places, buffers: [top, pairs, _] } = work;
    let transform = Transform::new(dtype, false);
    let count = values.len() / transform.width;
    let top = resize_buffer(top, count)?;
    transform.extract(values, None, transform.width - 1, top);
    let mut codec = Codec::Planes;
    if let Some(base) = (count >= FEWEST_WORDS).then(|| window(top)).flatten() {
        let pairs = resize_buffer(pairs, count.div_ceil(2))?;
        split(top, base, pairs, places);
        if places.len() <= count / 64 {
            codec = Codec::Pairs;
            out.push(base);
            streams.coder.put(pairs, out)?;
            streams.put_places(places, out)?;
            let exceptions: Vec<_> = places.iter().map(|&place| top[place as usize]).collect();
            streams.coder.put(&exceptions, out)?;
        }
    }
    for significance in 0..transform.width - 1 {
        streams.put_plane(transform, values, None, significance, out)?;
    }
    if codec == Codec::Planes {
        streams.coder.put(top, out)?;
    }
    Ok(codec)
}

fn split(plane: &[u8], base: u8, pairs: &mut [u8], exceptions: &mut Vec<u32>) {
    exceptions.clear();
    vectorised(
        #[inline(always)]
        || {
            let mut symbols = [0; TILE];
            let mut flags = [0; TILE];
            for (number, (bytes, pairs)) in
                plane.chunks(TILE).zip(pairs.chunks_mut(TILE / 2)).enumerate()
            {
                for ((symbol, flag), byte) in symbols.iter_mut().zip(&mut flags).zip(bytes) {
                    *symbol = byte.wrapping_sub(base);
                    *flag = u8::from(*symbol > 15);
                }
                pack_pairs(&symbols[..bytes.len()], pairs);
                places::find(&flags[..bytes.len()], number * TILE, exceptions);
            }
        },
    );
}

pub(super) fn decode(
    work: &mut Workspace,
    dtype: DType,
    encoded: &mut &[u8],
    values: &mut [u8],
) -> Result<()> {
    let Workspace { streams, places, buffers: [top, room, _] } = work;
    let transform = Transform::new(dtype, false);
    let count = values.len() / transform.width;
    let base = streams::take(encoded, 1)?[0];
    let pairs = streams.coder.take(encoded, resize_buffer(room, count.div_ceil(2))?)?;
    let top = resize_buffer(top, count)?;
    vectorised(
        #[inline(always)]
        || unpack_pairs(pairs, base, top),
    );
    streams.take_places(encoded, count, places)?;
    let exceptions = streams.coder.take(encoded, resize_buffer(room, places.len())?)?;
    places.iter().zip(exceptions).for_each(|(&place, &byte)| top[place as usize] = byte);
    streams.take_planes(transform, encoded, Some(top), values)
}
