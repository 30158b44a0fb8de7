//! Lazy blobs, and moving their values from a source to a sink or a target.
//!
//! Nothing here knows the tree of a state: it works on lists of named blobs.

mod access;
mod card;
mod cast;
mod chunk_cache;
mod computed;
mod fill;
mod findings;
mod gather;
mod lazy;
mod measure;
mod overlap;
mod scratch;
mod slice;
mod snapshot;
mod source;
mod staged;
mod stream;
mod strides;

use std::collections::HashMap;

pub(crate) use crate::types::non_finite::NonFinite;

pub(crate) use access::BlobReader;
pub(crate) use card::{CardSnapshot, NoRoom};
pub use cast::Overflows;
pub(crate) use cast::{Rounding, Scales, split_name};
pub(crate) use chunk_cache::{ChunkCache, ChunkKey, Wait};
pub use computed::{Lender, lend};
pub(crate) use fill::{Sink, fill_targets, read_all};
pub(crate) use findings::Findings;
pub(crate) use gather::Wanted;
pub use lazy::LazyBlob;
pub(crate) use measure::{Measure, StepMeasurer, is_inexact};
pub(crate) use overlap::{Footprint, expect_same_values};
pub(crate) use scratch::Scratch;
pub(crate) use snapshot::{memory_sizes, snapshot_all, snapshot_for_a_save};
pub(crate) use source::{MayMap, Origin, ReadSettings, Reader, Source, chunk_bytes};
pub(crate) use staged::Staged;
pub use staged::Staging;
pub(crate) use stream::{
    Span, batches, read_spans, stream, stream_batches, stream_hashes, visit_unordered,
};

/// A blob and its flat name.
pub(crate) type Named<'a> = (String, &'a LazyBlob);

/// Finds ties: gives the first blob of each storage, and for every blob its storage's position.
pub(crate) fn distinct<'a>(blobs: Vec<Named<'a>>) -> (Vec<Named<'a>>, Vec<usize>) {
    let mut positions = HashMap::with_capacity(blobs.len());
    let mut storages = Vec::with_capacity(blobs.len());
    let place = |(name, blob): Named<'a>| {
        *positions.entry(blob.identity()).or_insert_with(|| {
            storages.push((name, blob));
            storages.len() - 1
        })
    };
    let ties = blobs.into_iter().map(place).collect();
    (storages, ties)
}

pub(crate) fn total_bytes(blobs: &[Named<'_>]) -> usize {
    blobs.iter().fold(0, |total, (_, blob)| total.saturating_add(blob.size()))
}
