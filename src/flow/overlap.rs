//! Targets of one load that share memory: tied blobs, and views of another library's buffer.

use std::ops::Range;

use super::Named;
use super::fill::Pair;
use super::stream::differ;
use crate::base::error::{Error, Result, err};
use crate::blob::RawBlob;

/// What tells a target's memory from others'.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Footprint {
    /// The same for tied targets.
    pub identity: u128,
    /// For another library's memory, the device in the high half and the start in the low.
    address: Option<u128>,
}

impl Footprint {
    pub fn of(blob: &RawBlob) -> Self {
        let address = blob.memory.foreign_address().map(|start| start as u128);
        Self { identity: blob.memory.identity() as u128, address }
    }

    pub fn of_staged(identity: u64, address: Option<(u32, usize)>) -> Self {
        let address = address.map(|(device, start)| u128::from(device) << 64 | start as u128);
        // The high bit keeps these apart from the identities of blobs.
        Self { identity: 1 << 64 | u128::from(identity), address }
    }
}

/// Sorts pairs into rounds, in each of which no two targets share a byte. It fails, before
/// anything is written, if two targets would need different values in one place.
pub(super) fn into_rounds<'a, 't>(pairs: Vec<Pair<'a, 't>>) -> Result<Vec<Vec<Pair<'a, 't>>>> {
    let mut rounds = vec![Vec::new()];
    let mut foreign = Vec::new();
    for pair in pairs {
        let ((_, source), footprint) = (&pair.0, pair.1.footprint());
        let is_own_source = source.is_in_memory()
            && source.memory().is_ok_and(|own| own.identity() as u128 == footprint.identity);
        match footprint.address.filter(|_| source.size() > 0) {
            _ if is_own_source => {}
            Some(start) => foreign.push((start..start + source.size() as u128, pair)),
            None => rounds[0].push(pair),
        }
    }
    let mut order: Vec<_> = (0..foreign.len()).collect();
    order.sort_by_key(|&at| foreign[at].0.start);

    let mut round_of = vec![0; foreign.len()];
    // Where each round's last target ends, and the target that reaches furthest of all.
    let mut ends = vec![0];
    let mut furthest = None::<&(Range<u128>, Pair<'_, '_>)>;
    for at in order {
        let (range, (source, _)) = &foreign[at];
        if let Some((earlier, (first, _))) = furthest.filter(|(other, _)| other.end > range.start) {
            let shared = range.end.min(earlier.end) - range.start;
            if differ(source, first, (range.start - earlier.start) as usize, shared as usize)? {
                return Err(conflict(source, first, "overlaps"));
            }
        }
        if furthest.is_none_or(|(other, _)| other.end < range.end) {
            furthest = Some(&foreign[at]);
        }
        round_of[at] = ends.iter().position(|&end| end <= range.start).unwrap_or(ends.len());
        ends.resize(ends.len().max(round_of[at] + 1), 0);
        ends[round_of[at]] = range.end;
    }
    rounds.resize_with(ends.len(), Vec::new);
    // Each round keeps the order given, which is most likely that of the file.
    foreign.into_iter().zip(round_of).for_each(|((_, pair), round)| rounds[round].push(pair));
    Ok(rounds)
}

/// Checks that two blobs whose targets are tied can both be loaded.
pub(crate) fn expect_same_values(source: &Named<'_>, first: &Named<'_>) -> Result<()> {
    let size = source.1.size();
    if size != first.1.size() || differ(source, first, 0, size)? {
        return Err(conflict(source, first, "is tied to"));
    }
    Ok(())
}

fn conflict((name, blob): &Named<'_>, (first, _): &Named<'_>, relation: &str) -> Error {
    let error =
        err!(Mismatch, "its target {relation} that of \"{first}\", whose saved values differ");
    blob.add_location(error).in_blob(name)
}
