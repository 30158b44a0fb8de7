//! A summary of a blob's values.

use crate::base::error::Result;
use crate::base::simd::vectorised;
use crate::blob::Accumulator;
use crate::flow::{self, LazyBlob, Span};
use crate::types::dtype::DType;
use crate::types::numbers::{BLOCK_BYTES, power_of_two, widen};

const BINS: usize = 16;

/// A summary of a blob's values, or of their magnitudes if they are complex.
///
/// All but the two counts are of the finite values, and are NaN if there are none.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stats {
    /// The least value.
    pub min: f64,
    /// The greatest value.
    pub max: f64,
    /// The mean.
    pub mean: f64,
    /// The standard deviation, dividing by the count.
    pub deviation: f64,
    /// The number of NaNs.
    pub nans: u64,
    /// The number of infinities, of either sign.
    pub infinities: u64,
    /// Counts in equal bins from `min` to `max`.
    pub histogram: Vec<u64>,
}

#[derive(Clone, Copy)]
struct Extremes {
    min: f64,
    max: f64,
    nans: u64,
    infinities: u64,
}

impl Default for Extremes {
    fn default() -> Self {
        Self { min: f64::INFINITY, max: f64::NEG_INFINITY, nans: 0, infinities: 0 }
    }
}

/// Sums of the distances from a pivot near the values, which keeps the variance accurate.
#[derive(Default)]
struct Spread {
    sum: Accumulator,
    squares: Accumulator,
    histogram: [u64; BINS],
}

/// Folds each span's numbers into a `P` on some thread, then hands those over in order.
fn pass<P: Default + Send>(
    blob: &LazyBlob,
    add: impl Fn(&mut P, &mut Vec<f64>) + Sync,
    mut merge: impl FnMut(P),
) -> Result<()> {
    let summarise = |_: &Span<'_>, values: &[u8], _: &mut _| {
        let mut part = P::default();
        let mut numbers = Vec::new();
        for block in values.chunks(BLOCK_BYTES) {
            widen(blob.dtype(), block, &mut numbers);
            if matches!(blob.dtype(), DType::C64 | DType::C128) {
                numbers = numbers.chunks(2).map(|pair| pair[0].hypot(pair[1])).collect();
            }
            add(&mut part, &mut numbers);
        }
        Ok(part)
    };
    flow::stream(&[(String::new(), blob)], blob.settings().threads, summarise, |_, _, part| {
        merge(part);
        Ok(())
    })
}

/// A key whose integer order is the order of the floats, since integer `min` vectorises.
#[inline(always)]
fn ordered(bits: i64) -> i64 {
    bits ^ ((bits >> 63) as u64 >> 1) as i64
}

fn add_extremes(found: &mut Extremes, numbers: &mut Vec<f64>) {
    let range = |numbers: &[f64]| {
        let (min, max) = vectorised(
            #[inline(always)]
            || {
                numbers
                    .iter()
                    .map(|number| ordered(number.to_bits() as i64))
                    .fold((i64::MAX, i64::MIN), |(min, max), key| (min.min(key), max.max(key)))
            },
        );
        [min, max].map(|key| f64::from_bits(ordered(key) as u64))
    };
    let mut ends = range(numbers);
    if !ends.iter().all(|end| end.is_finite()) {
        found.nans += numbers.iter().filter(|number| number.is_nan()).count() as u64;
        found.infinities += numbers.iter().filter(|number| number.is_infinite()).count() as u64;
        numbers.retain(|number| number.is_finite());
        ends = range(numbers);
    }
    // The ends of no numbers are NaN, which `min` and `max` pass over.
    (found.min, found.max) = (found.min.min(ends[0]), found.max.max(ends[1]));
}

impl LazyBlob {
    /// Summarises the values, in two passes over them and in bounded memory.
    pub fn stats(&self) -> Result<Stats> {
        let mut all = Extremes::default();
        pass(self, add_extremes, |part| {
            all = Extremes {
                min: all.min.min(part.min),
                max: all.max.max(part.max),
                nans: all.nans + part.nans,
                infinities: all.infinities + part.infinities,
            };
        })?;
        let Extremes { min, max, nans, infinities } = all;
        let finite = (self.count() as u64 - nans - infinities) as f64;
        if finite == 0.0 {
            return Ok(Stats {
                min: f64::NAN,
                max: f64::NAN,
                mean: f64::NAN,
                deviation: f64::NAN,
                nans,
                infinities,
                histogram: vec![0; BINS],
            });
        }
        // Scaling by a power of two is exact, and keeps the squares of any f64 in range.
        let scale = power_of_two(-(min.abs().max(max.abs()).log2().clamp(-1000.0, 1000.0) as i32));
        let low = min * scale;
        let high = max * scale;
        let pivot = 0f64.clamp(low, high);
        let bins_per_unit = BINS as f64 / (high - low);
        let add_spread = |spread: &mut Spread, numbers: &mut Vec<f64>| {
            if nans + infinities > 0 {
                numbers.retain(|number| number.is_finite());
            }
            spread.sum.add_all(numbers, |number| number * scale - pivot);
            spread
                .squares
                .add_all(numbers, |number| (number * scale - pivot) * (number * scale - pivot));
            numbers.iter().for_each(|number| {
                spread.histogram
                    [(((number * scale - low) * bins_per_unit) as u32 as usize).min(BINS - 1)] += 1
            });
        };
        let mut total = Spread::default();
        pass(self, add_spread, |part| {
            total.sum.add(part.sum.total());
            total.squares.add(part.squares.total());
            total.histogram.iter_mut().zip(part.histogram).for_each(|(all, count)| *all += count);
        })?;
        let offset = total.sum.total() / finite;
        let deviation = (total.squares.total() / finite - offset * offset).max(0.0).sqrt() / scale;
        Ok(Stats {
            min,
            max,
            mean: (pivot + offset) / scale,
            deviation,
            nans,
            infinities,
            histogram: total.histogram.into(),
        })
    }
}
