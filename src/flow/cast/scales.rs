//! Telling quantized weights, which mean nothing without the scales beside them.

use std::collections::{HashMap, HashSet};

use crate::flow::{LazyBlob, Named};
use crate::types::dtype::DType;

/// A flat name's parent and its last part.
pub(crate) fn split_name(name: &str) -> (&str, &str) {
    name.rsplit_once('.').unwrap_or(("", name))
}

/// The names of the scales under each parent that also has a quantized blob. Only names tell a
/// scale, as in `weight_scale`, `weight_scale_inv` and `scale_weight`.
pub(crate) struct Scales(HashMap<String, Vec<String>>);

impl Scales {
    pub fn among(blobs: &[Named<'_>]) -> Self {
        let (scales, others): (Vec<_>, Vec<_>) =
            blobs.iter().partition(|(name, _)| Self::is_scale(name));
        let quantized = others.iter().filter(|(_, blob)| Self::may_hold_codes(blob.dtype()));
        // bitsandbytes puts the scales of 4-bit weights under the weight's own name.
        let parents: HashSet<_> =
            quantized.flat_map(|(name, _)| [split_name(name).0, name]).collect();
        let mut by_parent = HashMap::<_, Vec<_>>::new();
        for (name, _) in scales.iter().filter(|(name, _)| parents.contains(split_name(name).0)) {
            by_parent.entry(split_name(name).0.to_owned()).or_default().push(name.clone());
        }
        Self(by_parent)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The scales that a blob of this name has, if its type can hold codes.
    pub fn beside(&self, name: &str) -> &[String] {
        self.0.get(name).or(self.0.get(split_name(name).0)).map_or(&[], Vec::as_slice)
    }

    /// Whether it is the scale of a quantized blob.
    pub fn includes(&self, name: &str) -> bool {
        Self::is_scale(name) && self.0.contains_key(split_name(name).0)
    }

    fn may_hold_codes(dtype: DType) -> bool {
        dtype.bits() <= 8 && dtype != DType::Bool || dtype == DType::I32
    }

    /// Whether it is a matrix that means nothing without a scale beside it.
    pub fn is_quantized(&self, name: &str, blob: &LazyBlob) -> bool {
        let own = split_name(name).1;
        !self.beside(name).is_empty()
            && Self::may_hold_codes(blob.dtype())
            && (blob.dtype() != DType::I32 || own.contains("weight") || own.contains("zeros"))
            && blob.shape().len() > 1
    }

    fn is_scale(name: &str) -> bool {
        ["scale", "absmax", "SCB"].iter().any(|word| split_name(name).1.contains(word))
    }
}
