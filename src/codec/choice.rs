//! Which delta to try for a chunk, judged from a sample, so that only one is ever encoded.

use super::entropy::{counts_of, entropy_bits};
use super::scaled::{Scale, zigzag};
use super::sparse::count_changes;
use super::words::Transform;
use crate::types::dtype::DType;

const STRETCHES: usize = 32;
const WORDS_IN_A_STRETCH: usize = 64;
/// In a smaller chunk, more streams cost more than they save.
const FEWEST_WORDS: usize = 2048;
/// A delta pins files and slows reading, so it has to save a tenth.
const MOST_OF_THE_WHOLE: f32 = 0.9;
/// The gap before an exception, and its value.
const BITS_OF_AN_EXCEPTION: f32 = 14.0;

pub(super) enum Delta {
    Planes,
    Sparse,
    Scaled(Scale),
}

pub(super) struct Choice {
    pub delta: Delta,
    /// An encoding that turns out longer is not worth keeping.
    pub most_bytes: usize,
}

pub(super) fn choose(
    dtype: DType,
    values: &[u8],
    previous: &[u8],
    compresses: bool,
) -> Option<Choice> {
    let width = dtype.word_bytes();
    let words = values.len() / width;
    let new = sample(values, width);
    let old = sample(previous, width);
    let whole = if compresses { plane_bits(dtype, &new, None) } else { 8.0 * width as f32 };
    let most_bits = MOST_OF_THE_WHOLE * whole;
    let most_bytes = (most_bits * words as f32 / 8.0) as usize;
    // Changes come in rows, which a sample can miss, so these are counted.
    if words >= FEWEST_WORDS && count_changes(width, values, previous) <= words / 8 {
        return Some(Choice { delta: Delta::Sparse, most_bytes });
    }
    let planes = plane_bits(dtype, &new, Some(&old));
    let scaled = Scale::new(dtype, 0).filter(|_| words >= FEWEST_WORDS);
    let (bits, delta) = match scaled.map(|scale| best_scale(scale, &new, &old)) {
        Some((bits, scale)) if bits < planes => (bits, Delta::Scaled(scale)),
        _ => (planes, Delta::Planes),
    };
    (bits <= most_bits).then_some(Choice { delta, most_bytes })
}

fn sample(values: &[u8], width: usize) -> Vec<u8> {
    // An odd step does not keep to the same columns of a matrix.
    let step = (values.len() / width / STRETCHES).max(WORDS_IN_A_STRETCH) | 1;
    let stretches = values.chunks(step * width);
    let starts: Vec<_> =
        stretches.map(|all| &all[..all.len().min(WORDS_IN_A_STRETCH * width)]).collect();
    starts.concat()
}

/// The bits that a word takes as planes.
fn plane_bits(dtype: DType, values: &[u8], previous: Option<&[u8]>) -> f32 {
    let transform = Transform::new(dtype, previous.is_some());
    let mut plane = vec![0; values.len() / transform.width];
    let bits = |significance| {
        transform.extract(values, previous, significance, &mut plane);
        entropy_bits(&counts_of(&plane))
    };
    (0..transform.width).map(bits).sum()
}

/// The bits that a word takes under the best pivot, which lies a little below the exponent at which
/// the usual change is one unit in the last place.
fn best_scale(scale: Scale, values: &[u8], previous: &[u8]) -> (f32, Scale) {
    let word = |bytes: &[u8; 2]| u16::from_le_bytes(*bytes);
    let pairs = values.as_chunks().0.iter().map(word).zip(previous.as_chunks().0.iter().map(word));
    let changes: Vec<_> = pairs.map(|(new, old)| (zigzag(new, old), old)).collect();
    let moved = changes.iter().filter(|(change, _)| *change > 0);
    let mut sizes: Vec<_> =
        moved.map(|&(change, old)| scale.exponent(old) + change.ilog2() as u16).collect();
    let middle = sizes.len() / 2;
    let usual = if sizes.is_empty() { 0 } else { *sizes.select_nth_unstable(middle).1 };
    let cost = |below: u16| {
        let scale = scale.with_pivot(usual.saturating_sub(below).min(255) as u8);
        let mut counts = [0; 17];
        let mut raw_bits = 0;
        for &(change, old) in &changes {
            raw_bits += u32::from(scale.raw_bits(old));
            counts[usize::from(change >> scale.raw_bits(old)).min(16)] += 1;
        }
        let uncoded = raw_bits as f32 + BITS_OF_AN_EXCEPTION * counts[16] as f32;
        // A pair takes a bit at least.
        (entropy_bits(&counts[..16]).max(0.5) + uncoded / changes.len() as f32, scale)
    };
    (0..3).map(cost).min_by(|a, b| a.0.total_cmp(&b.0)).expect("there are three")
}
