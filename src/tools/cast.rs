//! Casting floats as they are read.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use crate::base::error::{Result, ensure};
use crate::flow::{LazyBlob, Overflows, Rounding, Scales, split_name};
use crate::state::State;
use crate::types::dtype::DType;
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
            let storage = match storages.entry(blob.identity()) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(place) => {
                    let caveat = scales.caveat(&name, blob.dtype(), narrows);
                    place.insert(blob.cast(&name, dtype, caveat, &overflows)?)
                }
            };
            Ok(blob.derive_like(storage, form))
        };
        let blobs = blobs.into_iter().map(cast).collect::<Result<Vec<_>>>()?;
        Ok((plain.with_blobs(blobs), overflows))
    }
}

/// Whether it is an optimizer's count, which torch keeps as a float.
pub(super) fn is_count(name: &str, blob: &LazyBlob) -> bool {
    blob.count() == 1 && split_name(name).1 == "step"
}
