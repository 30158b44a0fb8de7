//! Casting floats as they are read.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::losses::{Caveat, Counts, Overflows};
use super::rounding::Rounding;
use crate::base::error::{Result, ensure};
use crate::base::simd::vectorised;
use crate::flow::{LazyBlob, Named, Reader, Scratch};
use crate::state::State;
use crate::types::dtype::DType;
use crate::types::numbers::{BLOCK_BYTES, widen};
use crate::types::shape::Form;

impl State {
    /// The same tree, in which each float blob is cast as it is read. Other blobs stay as they are,
    /// except that those which GGUF quantized are dequantized first.
    ///
    /// Rounding is to the nearest, with ties to even, in one step. A value that is too large
    /// becomes infinite or, in a type with no infinity, its largest value. A scalar named `step`
    /// is not narrowed, since it is an optimizer's count. [`Overflows::warnings`] tells what else
    /// was lost.
    ///
    /// ```
    /// # use parablob::{Blob, DType, State, f16};
    /// let (halves, overflows) = State::from_root(Blob::from(vec![0.1f32, 1e9])).cast(DType::F16)?;
    /// assert_eq!(halves.get::<Blob<f16>>("blob")?.to_vec()?[1], f16::INFINITY);
    /// assert_eq!(overflows.counts()["blob"], 1);
    /// # Ok::<(), parablob::Error>(())
    /// ```
    pub fn cast(&self, dtype: DType) -> Result<(State, Overflows)> {
        let is_target = dtype == DType::F64 || Rounding::of(dtype).is_some();
        ensure!(
            is_target,
            Unsupported,
            "a cast gives f64, f32, f16, bf16 or a signed 8-bit float, not {dtype}"
        );
        let overflows = Overflows::default();
        let mut storages = HashMap::<_, LazyBlob>::new();
        let plain = self.dequantized()?;
        let blobs = plain.blobs();
        let scales = Scales::among(&blobs);
        let cast = |(name, blob): (String, &LazyBlob)| {
            let narrows = dtype.bits() <= blob.dtype().bits();
            if !blob.dtype().is_float() || blob.dtype() == dtype || is_count(&name, blob) && narrows
            {
                return Ok(blob.clone());
            }
            let form = Form::new(dtype, blob.shape())?;
            let storage = storages.entry(blob.identity()).or_insert_with(|| {
                let from = blob.dtype();
                let is_scalar = blob.count() == 1;
                let caveat = scales.caveat(&name, from, narrows);
                let overflows = overflows.clone();
                blob.derive(form.clone(), move |source| {
                    Arc::new(Cast {
                        name: name.clone(),
                        source,
                        from,
                        dtype,
                        is_scalar,
                        caveat,
                        overflows: overflows.clone(),
                    })
                })
            });
            Ok(blob.derive_like(storage, form))
        };
        let blobs = blobs.into_iter().map(cast).collect::<Result<Vec<_>>>()?;
        Ok((plain.with_blobs(blobs), overflows))
    }
}

/// Whether it is an optimizer's count, which torch keeps as a float.
pub(super) fn is_count(name: &str, blob: &LazyBlob) -> bool {
    blob.count() == 1 && split(name).1 == "step"
}

/// A flat name's parent and its last part.
fn split(name: &str) -> (&str, &str) {
    name.rsplit_once('.').unwrap_or(("", name))
}

/// The parents that have both a quantized blob and a scale. Only names tell a scale, as in
/// `weight_scale`, `weight_scale_inv` and `scale_weight`.
pub(super) struct Scales(HashSet<String>);

impl Scales {
    pub fn among(blobs: &[Named<'_>]) -> Self {
        let (scales, others): (Vec<_>, Vec<_>) =
            blobs.iter().partition(|(name, _)| Self::is_scale(name));
        let scaled: HashSet<_> = scales.iter().map(|(name, _)| split(name).0).collect();
        let quantized = others.iter().filter(|(_, blob)| Self::may_hold_codes(blob.dtype()));
        // bitsandbytes puts the scales of 4-bit weights under the weight's own name.
        let parents = quantized.flat_map(|(name, _)| [split(name).0, name]);
        Self(parents.filter(|parent| scaled.contains(parent)).map(str::to_owned).collect())
    }

    fn may_hold_codes(dtype: DType) -> bool {
        dtype.bits() <= 8 && dtype != DType::Bool || dtype == DType::I32
    }

    /// Whether it is a matrix that means nothing without a scale beside it.
    pub fn is_quantized(&self, name: &str, blob: &LazyBlob) -> bool {
        let (parent, own) = split(name);
        (self.0.contains(parent) || self.0.contains(name))
            && Self::may_hold_codes(blob.dtype())
            && (blob.dtype() != DType::I32 || own.contains("weight") || own.contains("zeros"))
            && blob.shape().len() > 1
    }

    fn is_scale(name: &str) -> bool {
        ["scale", "absmax", "SCB"].iter().any(|word| split(name).1.contains(word))
    }

    fn caveat(&self, name: &str, from: DType, narrows: bool) -> Option<Caveat> {
        if !self.0.contains(split(name).0) {
            None
        } else if Self::is_scale(name) {
            narrows.then_some(Caveat::ScaleNarrowed)
        } else {
            (from.bits() <= 8).then_some(Caveat::ScaleNotApplied)
        }
    }
}

struct Cast {
    name: String,
    source: Arc<dyn Reader>,
    from: DType,
    dtype: DType,
    is_scalar: bool,
    caveat: Option<Caveat>,
    overflows: Overflows,
}

impl Reader for Cast {
    fn read_at(&self, offset: usize, to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        let from = self.from;
        let source = &self.source;
        let [start, len] =
            [offset, to.len()].map(|bytes| from.bytes_for(self.dtype.count_in(bytes)));
        let mut caveat = self.caveat;
        let counts = scratch.with_buffer(len?, |values, scratch| {
            source.read_at(start?, values, scratch)?;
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
                    caveat = caveat.or(Some(Caveat::RoundedWholeNumber));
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
