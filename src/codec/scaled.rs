//! `CODEC_SCALED`: the change of a 16-bit float, given its old exponent.
//!
//! An optimizer moves all the weights of a tensor by about the same distance, which is many units in
//! the last place of a small weight, and seldom one of a large weight. So a small weight's change has
//! low bits that are noise. Those are stored as they are, and what is left is alike for all weights.

use super::bits::{self, SLACK, pack_pairs, unpack_pairs};
use super::words::Transform;
use super::{Workspace, places, streams};
use crate::base::error::{Result, ensure, err};
use crate::base::simd::vectorised;
use crate::memory::resize_buffer;
use crate::types::dtype::DType;

/// The words that are worked on at once, in the first-level cache.
const TILE: usize = 2048;

#[derive(Clone, Copy)]
pub(super) struct Scale {
    mantissa_bits: u32,
    /// A word with this exponent or a higher one has no raw bits.
    pub pivot: u8,
}

#[inline(always)]
pub(super) fn zigzag(new: u16, old: u16) -> u16 {
    let change = new.wrapping_sub(old) as i16;
    (change << 1 ^ change >> 15) as u16
}

impl Scale {
    pub fn new(dtype: DType, pivot: u8) -> Option<Self> {
        let mantissa_bits = match dtype {
            DType::BF16 => 7,
            DType::F16 => 10,
            _ => return None,
        };
        Some(Self { mantissa_bits, pivot })
    }

    pub fn with_pivot(self, pivot: u8) -> Self {
        Self { pivot, ..self }
    }

    #[inline(always)]
    pub fn exponent(self, word: u16) -> u16 {
        (word & 0x7fff) >> (self.mantissa_bits & 15)
    }

    #[inline(always)]
    pub fn raw_bits(self, old: u16) -> u16 {
        u16::from(self.pivot).saturating_sub(self.exponent(old)).min(7)
    }
}

fn bytes_of(words: &mut [u64; TILE / 8]) -> &mut [u8; TILE] {
    bytemuck::cast_mut(words)
}

pub(super) fn encode(
    work: &mut Workspace,
    scale: Scale,
    values: &[u8],
    previous: &[u8],
    out: &mut Vec<u8>,
) -> Result<()> {
    let Workspace { streams, places, buffers: [pairs, run, _] } = work;
    let values = values.as_chunks::<2>().0;
    let previous = previous.as_chunks::<2>().0;
    let pairs = resize_buffer(pairs, values.len().div_ceil(2))?;
    let run = resize_buffer(run, values.len() + SLACK)?;
    let mut position = 0;
    places.clear();
    vectorised(
        #[inline(always)]
        || {
            let mut masks = [0; TILE / 8];
            let mut lows = [0; TILE / 8];
            let mut symbols = [0; TILE];
            let mut flags = [0; TILE];
            let tiles =
                values.chunks(TILE).zip(previous.chunks(TILE)).zip(pairs.chunks_mut(TILE / 2));
            for (number, ((values, previous), pairs)) in tiles.enumerate() {
                let len = values.len().min(previous.len()).min(TILE);
                for at in 0..len {
                    let old = u16::from_le_bytes(previous[at]);
                    let change = zigzag(u16::from_le_bytes(values[at]), old);
                    let raw_bits = scale.raw_bits(old);
                    bytes_of(&mut masks)[at] = ((1u16 << raw_bits) - 1) as u8;
                    bytes_of(&mut lows)[at] = change as u8;
                    flags[at] = u8::from(change >> raw_bits > 15);
                    symbols[at] = if flags[at] == 0 { (change >> raw_bits) as u8 } else { 0 };
                }
                bytes_of(&mut masks)[len..].fill(0);
                position = bits::append(&lows, &masks, run, position);
                pack_pairs(&symbols[..len], pairs);
                places::find(&flags[..len], number * TILE, places);
            }
        },
    );
    out.push(scale.pivot);
    streams.coder.put(pairs, out)?;
    streams.put_places(places, out)?;
    let quotient = |&place: &u32| {
        let old = u16::from_le_bytes(previous[place as usize]);
        zigzag(u16::from_le_bytes(values[place as usize]), old) >> scale.raw_bits(old)
    };
    let exceptions: Vec<_> = places.iter().map(quotient).collect();
    streams.put_planes(
        Transform::new(DType::U16, false),
        bytemuck::cast_slice(&exceptions),
        None,
        out,
    )?;
    out.extend_from_slice(&run[..position.div_ceil(8)]);
    out.extend_from_slice(&[0; SLACK]);
    Ok(())
}

pub(super) fn decode(
    work: &mut Workspace,
    dtype: DType,
    encoded: &mut &[u8],
    values: &mut [u8],
) -> Result<()> {
    let Workspace { streams, places, buffers: [pairs, exceptions, _] } = work;
    let scale = Scale::new(dtype, streams::take(encoded, 1)?[0])
        .ok_or_else(|| err!(Damaged, "a chunk of {dtype} has a codec for 16-bit floats"))?;
    let values = values.as_chunks_mut::<2>().0;
    let pairs = streams.coder.take(encoded, resize_buffer(pairs, values.len().div_ceil(2))?)?;
    streams.take_places(encoded, values.len(), places)?;
    let exceptions = resize_buffer(exceptions, 2 * places.len())?;
    streams.take_planes(Transform::new(DType::U16, false), encoded, exceptions)?;
    let mut exceptions = places.iter().zip(exceptions.as_chunks::<2>().0).peekable();
    let run = std::mem::take(encoded);
    let used = vectorised(
        #[inline(always)]
        || {
            let mut position = 0;
            let mut masks = [0; TILE / 8];
            let mut lows = [0; TILE / 8];
            let mut symbols = [0; TILE];
            let mut changes = [0u16; TILE];
            for (number, (values, pairs)) in
                values.chunks_mut(TILE).zip(pairs.chunks(TILE / 2)).enumerate()
            {
                let len = values.len().min(TILE);
                unpack_pairs(pairs, 0, &mut symbols[..len]);
                for at in 0..len {
                    let raw_bits = scale.raw_bits(u16::from_le_bytes(values[at]));
                    bytes_of(&mut masks)[at] = ((1u16 << raw_bits) - 1) as u8;
                    changes[at] = u16::from(symbols[at]) << raw_bits;
                }
                bytes_of(&mut masks)[len..].fill(0);
                position = bits::take(run, position, &masks, &mut lows)?;
                while let Some((&place, quotient)) =
                    exceptions.next_if(|(place, _)| **place as usize / TILE == number)
                {
                    let at = place as usize % TILE;
                    changes[at] = u16::from_le_bytes(*quotient)
                        .wrapping_mul(u16::from(bytes_of(&mut masks)[at]) + 1);
                }
                for at in 0..len {
                    let change = changes[at] | u16::from(bytes_of(&mut lows)[at]);
                    let change = change >> 1 ^ (change & 1).wrapping_neg();
                    values[at] = u16::from_le_bytes(values[at]).wrapping_add(change).to_le_bytes();
                }
            }
            Some(position.div_ceil(8) + SLACK)
        },
    );
    // A delta on damaged values finds other exponents, and most likely ends here.
    ensure!(used == Some(run.len()), Damaged, "a delta does not fit the values before it");
    Ok(())
}
