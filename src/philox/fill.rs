//! Filling memory. Element `i` comes from word `i % 4` of block `i / 4`, whoever computes it.

use super::{Address, narrow, normal_pair, unit};
use crate::base::parallel;
use crate::base::simd::vectorised;
use crate::types::dtype::DType;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Distribution {
    /// `unit * scale + shift`, held within `low..=high`.
    Uniform {
        scale: f32,
        shift: f32,
        low: f32,
        high: f32,
    },
    Normal {
        scale: f32,
        shift: f32,
    },
    /// An element with these bits where the word is below the threshold, and zero elsewhere.
    Mask {
        threshold: u64,
        bits: u64,
    },
}

/// Blocks that are computed side by side.
const LANES: usize = 64;
const SPAN_BYTES: usize = 1 << 20;

/// `threads` is 0 for the default.
pub(crate) fn fill(
    distribution: Distribution,
    start: Address,
    dtype: DType,
    out: &mut [u8],
    threads: usize,
) {
    let blocks_in_span = (dtype.count_in(SPAN_BYTES) / 4) as u64;
    let threads = parallel::threads_for(threads, out.len());
    parallel::for_all(threads, out.chunks_mut(SPAN_BYTES).zip(0..), |(span, number)| {
        let start = start.plus(number * blocks_in_span);
        vectorised(
            #[inline(always)]
            || fill_span(distribution, start, dtype, span),
        );
    });
}

#[inline(always)]
fn fill_span(distribution: Distribution, start: Address, dtype: DType, span: &mut [u8]) {
    let width = dtype.bits() / 8;
    // Each row is one word of every block, which is the order that vector units want.
    let mut rows = [[0u32; LANES]; 4];
    let mut in_order = [[0u32; 4]; LANES];
    for (out, number) in span.chunks_mut(4 * LANES * width).zip(0..) {
        let start = start.plus(number * LANES as u64);
        #[allow(clippy::needless_range_loop)]
        for lane in 0..LANES {
            [rows[0][lane], rows[1][lane], rows[2][lane], rows[3][lane]] =
                start.plus(lane as u64).words();
        }
        match distribution {
            Distribution::Uniform { scale, shift, low, high } => {
                for word in rows.as_flattened_mut() {
                    let value = unit(*word) * scale + shift;
                    *word = if value < low {
                        low
                    } else if value > high {
                        high
                    } else {
                        value
                    }
                    .to_bits();
                }
            }
            Distribution::Normal { scale, shift } => {
                for [lengths, turns] in rows.as_chunks_mut().0 {
                    for (length, turn) in lengths.iter_mut().zip(turns) {
                        let [x, y] = normal_pair(*length, *turn);
                        (*length, *turn) =
                            ((x * scale + shift).to_bits(), (y * scale + shift).to_bits());
                    }
                }
            }
            Distribution::Mask { .. } => {}
        }
        for (lane, block) in in_order.iter_mut().enumerate() {
            *block = [rows[0][lane], rows[1][lane], rows[2][lane], rows[3][lane]];
        }
        let words = in_order.as_flattened();
        match (distribution, dtype) {
            (Distribution::Mask { threshold, bits }, _) => {
                store(out, width, words, |word| if u64::from(word) < threshold { bits } else { 0 })
            }
            (_, DType::F32) => out.copy_from_slice(&bytemuck::cast_slice(words)[..out.len()]),
            _ => store(out, width, words, |word| narrow(dtype, f32::from_bits(word))),
        }
    }
}

#[inline(always)]
fn store(out: &mut [u8], width: usize, words: &[u32], bits_of: impl Fn(u32) -> u64) {
    macro_rules! each {
        ($type:ty) => {
            for (element, &word) in out.as_chunks_mut().0.iter_mut().zip(words) {
                *element = (bits_of(word) as $type).to_le_bytes();
            }
        };
    }
    match width {
        1 => each!(u8),
        2 => each!(u16),
        4 => each!(u32),
        8 => each!(u64),
        _ => each!(u128),
    }
}
