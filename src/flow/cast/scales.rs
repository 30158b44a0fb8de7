//! Telling quantized weights, which mean nothing without the scales beside them.

use std::collections::HashSet;

use super::Caveat;
use crate::flow::{LazyBlob, Named};
use crate::types::dtype::DType;

/// A flat name's parent and its last part.
pub(crate) fn split_name(name: &str) -> (&str, &str) {
    name.rsplit_once('.').unwrap_or(("", name))
}

/// The parents that have both a quantized blob and a scale. Only names tell a scale, as in
/// `weight_scale`, `weight_scale_inv` and `scale_weight`.
pub(crate) struct Scales(HashSet<String>);

impl Scales {
    pub fn among(blobs: &[Named<'_>]) -> Self {
        let (scales, others): (Vec<_>, Vec<_>) =
            blobs.iter().partition(|(name, _)| Self::is_scale(name));
        let scaled: HashSet<_> = scales.iter().map(|(name, _)| split_name(name).0).collect();
        let quantized = others.iter().filter(|(_, blob)| Self::may_hold_codes(blob.dtype()));
        // bitsandbytes puts the scales of 4-bit weights under the weight's own name.
        let parents = quantized.flat_map(|(name, _)| [split_name(name).0, name]);
        Self(parents.filter(|parent| scaled.contains(parent)).map(str::to_owned).collect())
    }

    fn may_hold_codes(dtype: DType) -> bool {
        dtype.bits() <= 8 && dtype != DType::Bool || dtype == DType::I32
    }

    /// Whether it is a matrix that means nothing without a scale beside it.
    pub fn is_quantized(&self, name: &str, blob: &LazyBlob) -> bool {
        let (parent, own) = split_name(name);
        (self.0.contains(parent) || self.0.contains(name))
            && Self::may_hold_codes(blob.dtype())
            && (blob.dtype() != DType::I32 || own.contains("weight") || own.contains("zeros"))
            && blob.shape().len() > 1
    }

    fn is_scale(name: &str) -> bool {
        ["scale", "absmax", "SCB"].iter().any(|word| split_name(name).1.contains(word))
    }

    pub fn caveat(&self, name: &str, from: DType, narrows: bool) -> Option<Caveat> {
        if !self.0.contains(split_name(name).0) {
            None
        } else if Self::is_scale(name) {
            narrows.then_some(Caveat::ScaleNarrowed)
        } else {
            (from.bits() <= 8).then_some(Caveat::ScaleNotApplied)
        }
    }
}
