//! Keeping the last step from before a run diverged.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::engine::Engine;
use super::entry::Entry;
use crate::base::error::{Error, Result, err};
use crate::base::sync::lock;
use crate::flow::{Gauge, NonFinite, distinct, is_inexact};

/// The float blobs of one step.
type Counts = BTreeMap<String, NonFinite>;

/// What a store's handle has learnt of its steps' values.
#[derive(Default)]
pub(super) struct Census {
    gauge: Gauge,
    by_file: HashMap<String, Arc<Counts>>,
}

/// A blob that the earlier step lacks counts only for its NaNs, since masks hold infinities.
fn first_gain<'a>(later: &'a Counts, earlier: &Counts) -> Option<&'a String> {
    let has_gained = |(name, counts): &(&String, &NonFinite)| {
        earlier.get(*name).map_or(counts.nans > 0, |earlier| counts.exceeds(*earlier))
    };
    later.iter().find(has_gained).map(|(name, _)| name)
}

impl Engine {
    /// `None` if the step is damaged.
    fn counts(&self, census: &mut Census, entry: &Entry) -> Result<Option<Arc<Counts>>> {
        if !census.by_file.contains_key(&entry.file) {
            let count = self.log.open_step(entry, &self.log.checking()).and_then(|step| {
                let mut blobs = distinct(step.blobs()).0;
                blobs.retain(|(_, blob)| is_inexact(blob.dtype()));
                let measures = census.gauge.measure(&blobs, |_| None)?;
                let counts = measures.iter().map(|measure| measure.non_finite);
                Ok(blobs.into_iter().map(|(name, _)| name).zip(counts).collect())
            });
            match count {
                Err(error) if error.is_loss() => self.note_damage(entry, true),
                counts => drop(census.by_file.insert(entry.file.clone(), Arc::new(counts?))),
            }
        }
        Ok(census.by_file.get(&entry.file).cloned())
    }

    /// The step that has to stay though `keeps` refuses it, and why: all later ones have values
    /// that are not finite and that it lacks.
    pub fn last_finite(
        &self,
        steps: &[Entry],
        keeps: impl Fn(&Entry) -> bool,
    ) -> Result<Option<(u64, Error)>> {
        let census = &mut *lock(&self.census);
        census.by_file.retain(|file, _| steps.iter().any(|entry| entry.file == *file));
        let good: Vec<_> = steps.iter().filter(|entry| !entry.is_damaged).collect();
        let Some(first) = good.iter().position(|entry| !keeps(entry)) else { return Ok(None) };
        let newest = self.counts(census, good[good.len() - 1])?;
        if newest.is_some_and(|counts| !counts.values().any(|counts| counts.any())) {
            return Ok(None);
        }
        let mut clean = None::<(&Entry, Arc<Counts>)>;
        let mut cause = None;
        for &entry in &good[first..] {
            let Some(counts) = self.counts(census, entry)? else { continue };
            match clean.as_ref().and_then(|(_, clean)| first_gain(&counts, clean)) {
                Some(name) => drop(cause.get_or_insert((entry.number(), name.clone()))),
                None => (clean, cause) = (Some((entry, counts)), None),
            }
        }
        Ok(clean.filter(|(entry, _)| !keeps(entry)).map(|(entry, _)| {
            let step = entry.number();
            let reason = match cause {
                Some((bad, name)) => {
                    err!(InvalidInput, "step {bad} gained NaN or infinity, so step {step} is kept")
                        .in_blob(&name)
                }
                None => err!(Damaged, "the later steps cannot be read, so step {step} is kept"),
            };
            (step, reason.in_file(&self.log.path))
        }))
    }
}
