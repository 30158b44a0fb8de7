//! Casting floats as they are read.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use crate::base::error::{Result, ensure};
use crate::base::listing::some_of;
use crate::base::warning::{Warning, warning};
use crate::flow::{LazyBlob, Named, Overflows, Rounding, Scales, split_name};
use crate::state::State;
use crate::types::dtype::DType;
use crate::types::shape::Form;

/// The last parts of the names of tensors that models keep in `f32` whatever their other weights
/// are: the biases that balance a router's experts, the rates of a state-space layer, and rotary
/// frequencies. In 16 bits their small differences vanish.
const KEPT_IN_F32: [&str; 7] = [
    "e_score_correction_bias",
    "expert_bias",
    "A_log",
    "dt_bias",
    "time_decay",
    "time_first",
    "inv_freq",
];

impl State {
    /// The same tree, in which each float blob is cast as it is read. Other blobs stay as they are,
    /// except that those which GGUF quantized are dequantized first.
    ///
    /// Rounding is to the nearest, with ties to even, in one step. A value that is too large
    /// becomes infinite or, in a type with no infinity, its largest value.
    ///
    /// Some floats keep their types: quantized weights that have a scale beside them, those scales,
    /// tensors that models keep in `f32`, such as a router's `e_score_correction_bias`, and a
    /// scalar named `step`, which is an optimizer's count. [`Overflows::warnings`] names all but
    /// the counts, and tells what was lost.
    ///
    /// ```
    /// # use parablob::{Blob, DType, State, f16};
    /// let (halves, overflows) = State::from_root(Blob::from(vec![0.1f32, 1e9])).cast(DType::F16)?;
    /// assert_eq!(halves.get::<Blob<f16>>("blob")?.to_vec()?[1], f16::INFINITY);
    /// assert_eq!(overflows.counts()["blob"], 1);
    /// # Ok::<(), parablob::Error>(())
    /// ```
    pub fn cast(&self, dtype: DType) -> Result<(State, Overflows)> {
        self.cast_keeping(dtype, |_| false)
    }

    /// `stays_f32` tells more tensors, by their names, that are not made narrower than `f32`.
    pub(super) fn cast_keeping(
        &self,
        dtype: DType,
        stays_f32: impl Fn(&str) -> bool,
    ) -> Result<(State, Overflows)> {
        let is_target = dtype == DType::F64 || Rounding::of(dtype).is_some();
        ensure!(
            is_target,
            Unsupported,
            "a cast gives f64, f32, f16, bf16 or a signed 8-bit float, not {dtype}"
        );
        let mut overflows = Overflows::default();
        let mut storages = HashMap::<_, LazyBlob>::new();
        let plain = self.dequantized()?;
        let blobs = plain.blobs();
        let (left_alone, foreseen) = left_alone(&blobs, dtype, stays_f32);
        let cast = |(name, blob): (String, &LazyBlob)| {
            if !is_to_cast(blob, dtype) || left_alone.contains(&blob.identity()) {
                return Ok(blob.clone());
            }
            let form = Form::new(dtype, blob.shape())?;
            let storage = match storages.entry(blob.identity()) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(place) => place.insert(blob.cast(&name, dtype, &overflows)?),
            };
            Ok(blob.derive_like(storage, form))
        };
        let blobs = blobs.into_iter().map(cast).collect::<Result<Vec<_>>>()?;
        overflows.foreseen = foreseen;
        Ok((plain.with_blobs(blobs), overflows))
    }
}

fn is_to_cast(blob: &LazyBlob, dtype: DType) -> bool {
    blob.dtype().is_float() && blob.dtype() != dtype
}

/// The storages that a cast would spoil, and the warnings that name them.
fn left_alone(
    blobs: &[Named<'_>],
    dtype: DType,
    stays_f32: impl Fn(&str) -> bool,
) -> (HashSet<[usize; 4]>, Vec<Warning>) {
    let scales = Scales::among(blobs);
    let mut storages = HashSet::new();
    let [mut quantized, mut of_quantized, mut precise, mut unscaled] = [const { Vec::new() }; 4];
    for (name, blob) in blobs.iter().filter(|(_, blob)| is_to_cast(blob, dtype)) {
        let bits = blob.dtype().bits();
        if scales.includes(name) {
            of_quantized.push(name.clone());
        } else if bits <= 8 && !scales.beside(name).is_empty() {
            quantized.push(format!("{name} (scaled by {})", scales.beside(name).join(" and ")));
        } else if is_count(name, blob) && dtype.bits() <= bits {
            // An optimizer's count keeps its type with no warning, since every optimizer has one.
        } else if bits >= 32
            && dtype.bits() < 32
            && (KEPT_IN_F32.contains(&split_name(name).1) || stays_f32(name))
        {
            precise.push(name.clone());
        } else {
            // This blob is cast. But if the file is one shard of a quantized model, the blob's
            // scale may lie in another shard, so the user is warned.
            if bits <= 8 && blob.shape().len() > 1 && !scales.is_empty() {
                unscaled.push(name.clone());
            }
            continue;
        }
        storages.insert(blob.identity());
    }
    let kinds = [
        (
            "these quantized weights mean nothing without their scales, so they keep their types",
            quantized,
        ),
        ("these scales of quantized weights keep their types", of_quantized),
        ("models keep these in f32, so they are not narrowed", precise),
        (
            "these 8-bit floats are cast as stored, since they have no scale beside them, though others do",
            unscaled,
        ),
    ];
    let found = kinds.iter().filter(|(_, names)| !names.is_empty());
    let warnings = found.map(|(heading, names)| warning!(Cast, "{heading}: {}", some_of(names)));
    (storages, warnings.collect())
}

/// Whether it is an optimizer's count, which torch keeps as a float.
pub(super) fn is_count(name: &str, blob: &LazyBlob) -> bool {
    blob.count() == 1 && split_name(name).1 == "step"
}
