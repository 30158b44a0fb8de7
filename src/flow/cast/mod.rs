//! Giving a blob's values another type as they are read. Every cast is made here.

mod kinds;
mod losses;
mod rounding;
mod scales;

use std::sync::Arc;

use half::f16;
use half::slice::HalfFloatSliceExt;

pub use losses::Overflows;
pub(crate) use rounding::Rounding;
pub(crate) use scales::{Scales, split_name};

use super::{LazyBlob, Reader, Scratch};
use crate::base::error::{Result, ensure};
use crate::base::simd::vectorised;
use crate::types::dtype::DType;
use crate::types::numbers::{BLOCK_BYTES, widen};
use crate::types::shape::Form;
use kinds::{across_kinds, can_cast};
use losses::{Caveat, Counts};

impl LazyBlob {
    /// The same values in another type. A float is rounded to the nearest, and `overflows` counts
    /// what that loses under `name`. A value that an integer type cannot hold fails the read.
    pub(crate) fn cast(&self, name: &str, dtype: DType, overflows: &Overflows) -> Result<Self> {
        let from = self.dtype();
        ensure!(can_cast(from, dtype), Mismatch, "no cast turns {from} into {dtype}");
        let (name, overflows) = (name.to_owned(), overflows.clone());
        let is_scalar = self.count() == 1;
        Ok(self.derive(Form::new(dtype, self.shape())?, move |source| {
            let (name, overflows) = (name.clone(), overflows.clone());
            Arc::new(Cast { name, source, from, dtype, is_scalar, overflows })
        }))
    }
}

struct Cast {
    name: String,
    source: Arc<dyn Reader>,
    from: DType,
    dtype: DType,
    is_scalar: bool,
    overflows: Overflows,
}

impl Reader for Cast {
    fn read_at(&self, offset: usize, to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        let from = self.from;
        let source = &self.source;
        let [start, len] =
            [offset, to.len()].map(|bytes| from.bytes_for(self.dtype.count_in(bytes)));
        let mut caveat = None;
        let counts = scratch.with_buffer(len?, |values, scratch| {
            source.read_at(start?, values, scratch)?;
            if !(from.is_float() && self.dtype.is_float()) {
                return across_kinds(from, values, self.dtype, to);
            }
            let blocks = values
                .chunks(BLOCK_BYTES)
                .zip(to.chunks_mut(from.count_in(BLOCK_BYTES) * self.dtype.word_bytes()));
            let mut numbers = Vec::new();
            let counts: Counts = blocks
                .map(|(values, to)| cast_block(from, values, self.dtype, to, &mut numbers))
                .sum();
            if self.is_scalar && counts.overflows == 0 {
                let mut after = Vec::new();
                widen(from, values, &mut numbers);
                widen(self.dtype, to, &mut after);
                if numbers != after && numbers.iter().all(|number| number.fract() == 0.0) {
                    caveat = Some(Caveat::RoundedWholeNumber);
                }
            }
            Ok(counts)
        })?;
        self.overflows.note(&self.name, offset, counts, caveat);
        Ok(())
    }

    fn check_whole(&self) -> Result<()> {
        self.source.check_whole()
    }
}

fn cast_block(
    from: DType,
    values: &[u8],
    dtype: DType,
    to: &mut [u8],
    numbers: &mut Vec<f64>,
) -> Counts {
    if from == DType::F32 && dtype.bits() == 16 {
        return vectorised(
            #[inline(always)]
            || halve(values.as_chunks().0, dtype, to.as_chunks_mut().0),
        );
    }
    widen(from, values, numbers);
    let target = Rounding::of(dtype);
    let width = dtype.word_bytes();
    let mut counts = Counts::default();
    for (element, &number) in to.chunks_mut(width).zip(&*numbers) {
        let (bits, overflowed) =
            target.as_ref().map_or((number.to_bits(), false), |target| target.round(number));
        element.copy_from_slice(&bits.to_le_bytes()[..width]);
        // Where the negative zero's pattern is NaN, only a NaN gives it.
        let is_zero = bits & !(1 << (dtype.bits() - 1)) == 0 && !number.is_nan();
        counts.overflows += u64::from(overflowed);
        counts.nonzero += u64::from(number != 0.0);
        counts.vanished += u64::from(number != 0.0 && is_zero);
    }
    counts
}

/// The casts that nearly everybody wants, in vector instructions.
#[inline(always)]
fn halve(values: &[[u8; 4]], dtype: DType, to: &mut [[u8; 2]]) -> Counts {
    let infinity = if dtype == DType::F16 { 0x7c00 } else { 0x7f80 };
    if dtype == DType::F16 {
        let mut wide = [0.0; BLOCK_BYTES / 4];
        let mut narrow = [f16::ZERO; BLOCK_BYTES / 4];
        wide.iter_mut().zip(values).for_each(|(wide, value)| *wide = f32::from_le_bytes(*value));
        narrow.convert_from_f32_slice(&wide);
        to.iter_mut().zip(&narrow).for_each(|(to, half)| *to = half.to_le_bytes());
    } else {
        for (to, value) in to.iter_mut().zip(values) {
            let bits = u32::from_le_bytes(*value);
            let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16;
            *to = (if f32::from_bits(bits).is_nan() { bits >> 16 | 0x40 } else { rounded } as u16)
                .to_le_bytes();
        }
    }
    let mut overflows = 0u32;
    let mut nonzero = 0u32;
    let mut vanished = 0u32;
    for (value, to) in values.iter().zip(&*to) {
        let value = f32::from_le_bytes(*value);
        let magnitude = u16::from_le_bytes(*to) & 0x7fff;
        // No sum can pass a block's length, and a checked one would not be vectorised.
        overflows = overflows.wrapping_add(u32::from(value.is_finite() & (magnitude == infinity)));
        nonzero = nonzero.wrapping_add(u32::from(value != 0.0));
        vanished = vanished.wrapping_add(u32::from((value != 0.0) & (magnitude == 0)));
    }
    Counts { overflows: overflows.into(), nonzero: nonzero.into(), vanished: vanished.into() }
}
