//! Targets of one load that share memory: tied blobs, and views of another library's buffer.

use std::collections::HashMap;
use std::ops::Range;

use super::Named;
use super::fill::Pair;
use super::stream::differ;
use crate::base::error::{Error, Result, err};

/// Sorts pairs into rounds, in each of which no two targets share a byte. It fails, before
/// anything is written, if two targets would need different values in one place.
pub(super) fn into_rounds(pairs: Vec<Pair<'_>>) -> Result<Vec<Vec<Pair<'_>>>> {
    let mut rounds = vec![Vec::new()];
    let mut foreign = Vec::new();
    for pair in without_ties(pairs)? {
        match pair.1.memory.foreign_address().filter(|_| pair.1.form.bytes > 0) {
            Some(start) => foreign.push((start..start + pair.1.form.bytes, pair)),
            None => rounds[0].push(pair),
        }
    }
    let mut order: Vec<_> = (0..foreign.len()).collect();
    order.sort_by_key(|&at| foreign[at].0.start);
    let mut round_of = vec![0; foreign.len()];
    // Where each round's last target ends, and the target that reaches furthest of all.
    let mut ends = vec![0];
    let mut furthest = None::<&(Range<usize>, Pair<'_>)>;
    for at in order {
        let (range, (source, _)) = &foreign[at];
        if let Some((earlier, (first, _))) = furthest.filter(|(other, _)| other.end > range.start) {
            let shared = range.end.min(earlier.end) - range.start;
            if differ(source, first, range.start - earlier.start, shared)? {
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
    // In the order given, which is most likely that of the file.
    foreign.into_iter().zip(round_of).for_each(|((_, pair), round)| rounds[round].push(pair));
    Ok(rounds)
}

/// Leaves one pair for each target's memory, and none for a target that is its own source.
fn without_ties(pairs: Vec<Pair<'_>>) -> Result<Vec<Pair<'_>>> {
    let mut kept = Vec::<Pair<'_>>::with_capacity(pairs.len());
    let mut first_of_memory = HashMap::with_capacity(pairs.len());
    for (source, target) in pairs {
        let memory = target.memory.identity();
        if source.1.is_in_memory() && source.1.memory().is_ok_and(|own| own.identity() == memory) {
            continue;
        }
        let at = *first_of_memory.entry(memory).or_insert(kept.len());
        let Some((first, _)) = kept.get(at) else {
            kept.push((source, target));
            continue;
        };
        // Flat formats hold tied weights once for each name. Unequal ones cannot both be loaded.
        let size = source.1.size();
        if !source.1.is_tied_to(first.1)
            && (size != first.1.size() || differ(&source, first, 0, size)?)
        {
            return Err(conflict(&source, first, "is tied to"));
        }
    }
    Ok(kept)
}

fn conflict((name, blob): &Named<'_>, (first, _): &Named<'_>, relation: &str) -> Error {
    let error =
        err!(Mismatch, "its target {relation} that of \"{first}\", whose saved values differ");
    blob.locate(error).in_blob(name)
}
