//! Filling blobs with random numbers.

use std::ops::{Bound, RangeBounds};

use super::generators::Generator;
use super::streams::RandomStreams;
use super::truncated::Truncated;
use crate::base::error::{Result, ensure};
use crate::base::parallel;
use crate::blob::Blob;
use crate::memory::Intent;
use crate::philox::{Distribution, largest_at_most, narrow};
use crate::types::dtype::DType;
use crate::types::element::{Element, Float, Real};

/// A named generator that fills blobs. Clones are the same generator.
///
/// Floats are drawn as `f32` and then converted, so a seed gives the same numbers in every float
/// type. On a GPU, uniform, normal and Bernoulli fills run there, with the CPU's bits; the others
/// run on the host. With the `rand_core` feature this is also a generator for the `rand` crate.
#[derive(Clone, Debug)]
pub struct Random(pub(super) Generator);

/// Elements for one thread at a time, where each is drawn alone.
const SPAN: usize = 1 << 14;

/// The least and the greatest value of the type from `low` to `high`, inclusive.
fn bounds(dtype: DType, low: f32, high: f32) -> Result<(f32, f32)> {
    let least = -largest_at_most(dtype, -low);
    let greatest = largest_at_most(dtype, high);
    ensure!(least <= greatest, InvalidInput, "no {dtype} lies between {low} and {high}");
    Ok((least, greatest))
}

pub(super) fn threshold(probability: f64) -> Result<u64> {
    ensure!((0.0..=1.0).contains(&probability), InvalidInput, "{probability} is not a probability");
    Ok((probability * (1u64 << 32) as f64).round() as u64)
}

/// A weight's fan in and fan out, for the shape `[out, in, ...]`.
fn fans(shape: &[usize]) -> Result<(f32, f32)> {
    ensure!(shape.len() >= 2, InvalidInput, "the shape {shape:?} has no fan in and fan out");
    let field: usize = shape[2..].iter().product();
    Ok(((shape[1] * field).max(1) as f32, (shape[0] * field).max(1) as f32))
}

impl Random {
    /// Fills with values from `low` up to but not including `high`.
    pub fn uniform<T: Float>(&self, blob: &mut Blob<T>, low: f32, high: f32) -> Result<()> {
        ensure!(
            low < high && (high - low).is_finite(),
            InvalidInput,
            "{low} to {high} is not a finite range"
        );
        let (least, greatest) = bounds(T::DTYPE, low, high.next_down())?;
        self.0.fill(
            blob,
            Distribution::Uniform { scale: high - low, shift: low, low: least, high: greatest },
        )
    }

    /// Fills from a normal distribution.
    pub fn normal<T: Float>(&self, blob: &mut Blob<T>, mean: f32, deviation: f32) -> Result<()> {
        let is_valid = mean.is_finite() && deviation.is_finite() && deviation >= 0.0;
        ensure!(
            is_valid,
            InvalidInput,
            "no normal has the mean {mean} and the deviation {deviation}"
        );
        self.0.fill(blob, Distribution::Normal { scale: deviation, shift: mean })
    }

    /// Fills from the part of a normal distribution between `low` and `high`, which are values,
    /// not multiples of the deviation. Either may be infinite.
    pub fn truncated_normal<T: Float>(
        &self,
        blob: &mut Blob<T>,
        mean: f32,
        deviation: f32,
        low: f32,
        high: f32,
    ) -> Result<()> {
        let is_valid = mean.is_finite() && deviation.is_finite() && deviation > 0.0 && low < high;
        ensure!(
            is_valid,
            InvalidInput,
            "no normal has the mean {mean} and the deviation {deviation} from {low} to {high}"
        );
        let (least, greatest) = bounds(T::DTYPE, low, high)?;
        let standard = |value: f32| (f64::from(value) - f64::from(mean)) / f64::from(deviation);
        let truncated = Truncated::new(standard(low), standard(high));
        let width = size_of::<T>();
        let threads = parallel::threads_for(0, 16 * blob.size());
        blob.raw.memory.edit(|memory| {
            let mut bytes = memory.write_host::<u8>(blob.size(), Intent::Overwrite)?;
            // An element takes any number of tries, so each has a stream of its own.
            let streams = RandomStreams::at(self.0.reserve(1));
            parallel::for_all(
                threads,
                bytes.chunks_mut(SPAN * width).zip((0..).step_by(SPAN)),
                |(span, first)| {
                    for (element, index) in span.chunks_mut(width).zip(first..) {
                        let value = truncated.draw(&mut streams.get(index)) * f64::from(deviation)
                            + f64::from(mean);
                        element.copy_from_slice(
                            &narrow(T::DTYPE, (value as f32).clamp(least, greatest)).to_le_bytes()
                                [..width],
                        );
                    }
                },
            );
            Ok(())
        })
    }

    /// Fills with ones, or `true`, at this probability, and with zeros otherwise.
    pub fn bernoulli<T: Element>(&self, blob: &mut Blob<T>, probability: f64) -> Result<()> {
        let bits = match T::DTYPE {
            DType::C64 => narrow(DType::F32, 1.0),
            DType::C128 => narrow(DType::F64, 1.0),
            dtype if dtype.is_float() => narrow(dtype, 1.0),
            _ => 1,
        };
        self.0.fill(blob, Distribution::Mask { threshold: threshold(probability)?, bits })
    }

    /// Fills with integers, each equally likely.
    pub fn integers<T: Real + Into<i128> + TryFrom<i128>>(
        &self,
        blob: &mut Blob<T>,
        range: impl RangeBounds<T>,
    ) -> Result<()> {
        let all = 1i128 << T::DTYPE.bits();
        let least = if T::try_from(-1).is_ok() { -all / 2 } else { 0 };
        let low = match range.start_bound() {
            Bound::Included(&first) => first.into(),
            Bound::Excluded(&before) => before.into() + 1,
            Bound::Unbounded => least,
        };
        let high = match range.end_bound() {
            Bound::Included(&last) => last.into() + 1,
            Bound::Excluded(&after) => after.into(),
            Bound::Unbounded => least + all,
        };
        ensure!(low < high, InvalidInput, "the range {low}..{high} is empty");
        let threads = parallel::threads_for(0, 16 * blob.count());
        blob.raw.memory.edit(|memory| {
            let mut values = memory.write_host::<T>(blob.size(), Intent::Overwrite)?;
            let start = self.0.reserve(values.len());
            parallel::for_all(
                threads,
                values.chunks_mut(SPAN).zip((0..).step_by(SPAN)),
                |(span, first)| {
                    for (value, index) in span.iter_mut().zip(first..) {
                        *value = T::try_from(
                            low + i128::from(start.plus(index).below((high - low) as u128)),
                        )
                        .unwrap_or_default();
                    }
                },
            );
            Ok(())
        })
    }

    /// Puts the items in a random order, each order being equally likely.
    pub fn shuffle<T>(&self, items: &mut [T]) {
        let start = self.0.reserve(items.len());
        for last in (1..items.len()).rev() {
            items.swap(last, start.plus(last as u64).below(last as u128 + 1) as usize);
        }
    }

    fn within<T: Float>(&self, blob: &mut Blob<T>, bound: f32) -> Result<()> {
        if bound == 0.0 { blob.fill(T::default()) } else { self.uniform(blob, -bound, bound) }
    }

    /// Xavier (Glorot) initialisation of a weight of the shape `[out, in, ...]`: uniform, with
    /// the deviation `gain * sqrt(2 / (fan_in + fan_out))`.
    pub fn xavier_uniform<T: Float>(&self, blob: &mut Blob<T>, gain: f32) -> Result<()> {
        let (fan_in, fan_out) = fans(blob.shape())?;
        let bound = gain * (6.0 / (fan_in + fan_out)).sqrt();
        self.within(blob, bound)
    }

    /// As [`xavier_uniform`](Self::xavier_uniform), but normal.
    pub fn xavier_normal<T: Float>(&self, blob: &mut Blob<T>, gain: f32) -> Result<()> {
        let (fan_in, fan_out) = fans(blob.shape())?;
        self.normal(blob, 0.0, gain * (2.0 / (fan_in + fan_out)).sqrt())
    }

    /// Kaiming (He) initialisation of a weight of the shape `[out, in, ...]`: uniform, with the
    /// deviation `gain / sqrt(fan_in)`. The gain for ReLU is the square root of 2.
    pub fn kaiming_uniform<T: Float>(&self, blob: &mut Blob<T>, gain: f32) -> Result<()> {
        let bound = gain * (3.0 / fans(blob.shape())?.0).sqrt();
        self.within(blob, bound)
    }

    /// As [`kaiming_uniform`](Self::kaiming_uniform), but normal.
    pub fn kaiming_normal<T: Float>(&self, blob: &mut Blob<T>, gain: f32) -> Result<()> {
        self.normal(blob, 0.0, gain / fans(blob.shape())?.0.sqrt())
    }
}
