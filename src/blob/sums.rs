//! Sums and means.

use super::Blob;
use crate::base::error::Result;
use crate::base::parallel;
use crate::base::simd::vectorised;
use crate::memory::Head;
use crate::types::element::Real;

/// A sum that carries its own rounding error (Neumaier's method).
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Accumulator {
    sum: f64,
    lost: f64,
}

impl Accumulator {
    pub fn add(&mut self, value: f64) {
        let sum = self.sum + value;
        self.lost += if self.sum.abs() >= value.abs() {
            (self.sum - sum) + value
        } else {
            (value - sum) + self.sum
        };
        self.sum = sum;
    }

    /// Adds `term` of each value. Plain sums in many lanes are fast, and blocks keep them short.
    pub fn add_all<T: Copy>(&mut self, values: &[T], term: impl Fn(T) -> f64) {
        const LANES: usize = 32;
        vectorised(
            #[inline(always)]
            || {
                for block in values.chunks(LANES * 64) {
                    let mut lanes = [0.0; LANES];
                    let (rows, rest) = block.as_chunks::<LANES>();
                    for row in rows {
                        for lane in 0..LANES {
                            lanes[lane] += term(row[lane]);
                        }
                    }
                    self.add(lanes.iter().sum());
                    rest.iter().for_each(|&value| self.add(term(value)));
                }
            },
        );
    }

    pub fn total(self) -> f64 {
        // After an infinity, the carried error is NaN.
        if self.sum.is_finite() { self.sum + self.lost } else { self.sum }
    }
}

/// # Sums
///
/// These add in `f64`, with compensation, and give the same bits on any number of threads.
/// Values that are only on a GPU are summed there, in another order, and only the sum is fetched.
impl<T: Real> Blob<T> {
    /// The sum of the values.
    pub fn sum(&self) -> Result<f64> {
        self.sum_of(false, |value| value.as_f64())
    }

    /// The sum of the absolute values, which Caffe calls `asum_data`.
    pub fn abs_sum(&self) -> Result<f64> {
        self.sum_of(true, |value| value.as_f64().abs())
    }

    /// The mean of the values, or 0 if there are none. SINGA calls this `sum_data`.
    #[doc(alias = "sum_data")]
    pub fn mean(&self) -> Result<f64> {
        Ok(self.sum()? / self.count().max(1) as f64)
    }

    /// The mean of the absolute values, or 0 if there are none. SINGA calls this `asum_data`.
    #[doc(alias = "asum_data")]
    pub fn abs_mean(&self) -> Result<f64> {
        Ok(self.abs_sum()? / self.count().max(1) as f64)
    }

    fn sum_of(&self, absolute: bool, term: impl Fn(T) -> f64 + Sync + Copy) -> Result<f64> {
        if self.head() == Head::AtGpu {
            let view = self.gpu_data()?;
            // SAFETY: the view is the right to read these elements on its stream.
            return unsafe { view.stream().sum(self.elements(view.as_ptr() as u64), absolute) };
        }
        let values = self.cpu_data()?;
        let spans = values.chunks(1 << 18);
        let mut partial = vec![Accumulator::default(); spans.len()];
        parallel::for_all(
            parallel::threads_for(0, self.size()),
            spans.zip(&mut partial),
            |(span, sum)| sum.add_all(span, term),
        );
        let mut sum = Accumulator::default();
        partial.iter().for_each(|part| sum.add(part.total()));
        Ok(sum.total())
    }
}
