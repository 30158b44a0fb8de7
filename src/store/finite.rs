//! Keeping the last step from before a run diverged.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::engine::Engine;
use super::entry::Entry;
use crate::base::error::{Error, Result, err};
use crate::base::sync::lock;
use crate::flow::{Gauge, NonFinite, distinct, is_inexact};

/// A harmless gain in one blob must not cost the step from before another's.
const MOST_KEPT: usize = 3;

/// The float blobs of one step, each with its number of elements.
type Counts = BTreeMap<String, (NonFinite, usize)>;

/// What a store's handle has learnt of its steps' values.
#[derive(Default)]
pub(super) struct Census {
    gauge: Gauge,
    by_file: HashMap<String, Arc<Counts>>,
}

/// The position of the last step at which a blob was as clean as it first was, unless that is the
/// newest. One that appears late counts only for its NaNs, since masks hold infinities.
fn last_clean(name: &str, steps: &[(&Entry, Arc<Counts>)]) -> Option<usize> {
    let first = steps.iter().position(|(_, counts)| counts.contains_key(name))?;
    let (mut clean, size) = steps[first].1[name];
    if first > 0 {
        clean.nans = 0;
    }
    let is_clean = |(_, counts): &(_, Arc<Counts>)| {
        counts.get(name).is_none_or(|(now, count)| !now.is_gain_over(clean, *count != size))
    };
    steps.iter().rposition(is_clean).filter(|at| at + 1 < steps.len())
}

impl Engine {
    /// `None` if the step is damaged.
    fn counts(&self, census: &mut Census, entry: &Entry) -> Result<Option<Arc<Counts>>> {
        if !census.by_file.contains_key(&entry.file) {
            let count = self.log.open_step(entry, &self.log.checking()).and_then(|step| {
                let mut blobs = distinct(step.blobs()).0;
                blobs.retain(|(_, blob)| is_inexact(blob.dtype()));
                let measures = census.gauge.measure(&blobs, |_| None)?;
                let blobs = blobs.into_iter().zip(measures);
                Ok(blobs
                    .map(|((name, blob), measure)| (name, (measure.non_finite, blob.count())))
                    .collect())
            });
            match count {
                Err(error) if error.is_loss() => self.note_damage(entry, true),
                counts => drop(census.by_file.insert(entry.file.clone(), Arc::new(counts?))),
            }
        }
        Ok(census.by_file.get(&entry.file).cloned())
    }

    /// The steps that have to stay though `keeps` refuses them, and why: in all later ones, some
    /// blob has values that are not finite and that it lacked.
    pub fn last_finite(
        &self,
        steps: &[Entry],
        keeps: impl Fn(&Entry) -> bool,
    ) -> Result<BTreeMap<u64, Error>> {
        let census = &mut *lock(&self.census);
        census.by_file.retain(|file, _| steps.iter().any(|entry| entry.file == *file));
        let good: Vec<_> = steps.iter().filter(|entry| !entry.is_damaged).collect();
        let mut kept = BTreeMap::new();
        let Some(first) = good.iter().position(|entry| !keeps(entry)) else { return Ok(kept) };
        let newest = self.counts(census, good[good.len() - 1])?;
        if newest.is_some_and(|counts| !counts.values().any(|(counts, _)| counts.any())) {
            return Ok(kept);
        }
        let mut read = Vec::new();
        for &entry in &good[first.saturating_sub(1)..] {
            read.extend(self.counts(census, entry)?.map(|counts| (entry, counts)));
        }
        let Some((last, newest)) = read.last() else { return Ok(kept) };
        let suspects = newest.iter().filter(|(_, (counts, _))| counts.any());
        for (name, at) in suspects.filter_map(|(name, _)| Some((name, last_clean(name, &read)?))) {
            let [step, bad] = [at, at + 1].map(|at| read[at].0.number());
            kept.entry(step).or_insert_with(|| {
                err!(InvalidInput, "step {bad} gained NaN or infinity, so step {step} is kept")
                    .in_blob(name)
            });
        }
        let step = last.number();
        kept.entry(step)
            .or_insert(err!(Damaged, "the later steps cannot be read, so step {step} is kept"));
        let is_at_risk =
            |step: u64| good.iter().any(|entry| entry.number() == step && !keeps(entry));
        let kept = kept.into_iter().take(MOST_KEPT).filter(|(step, _)| is_at_risk(*step));
        Ok(kept.map(|(step, reason)| (step, reason.in_file(&self.log.path))).collect())
    }
}
