//! Keeping the last step from before a run diverged.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::engine::Engine;
use super::entry::Entry;
use super::root::Root;
use crate::base::error::Result;
use crate::base::sync::lock;
use crate::base::warning::{Warning, warning};
use crate::flow::{NonFinite, StepMeasurer, distinct, is_inexact};

/// How many steps are kept for this reason. Blobs may go bad at different steps, and a harmless
/// infinity in one blob must not cost the step from before another blob diverged.
const MOST_KEPT: usize = 3;

/// For each float blob of one step: its numbers of NaNs and infinities, and of elements.
pub(crate) type Counts = BTreeMap<String, (NonFinite, usize)>;

/// The counts of each step that a handle has looked at, so that each save need not read them again.
#[derive(Default)]
pub(super) struct CountsCache {
    /// Counts the values of steps from releases that did not count them as they saved.
    measurer: StepMeasurer,
    by_file: HashMap<String, Arc<Counts>>,
}

/// The position of the last step in which the blob has no more NaNs or infinities than it had at
/// first. Returns `None` if that is the newest step, since then nothing has gone wrong.
///
/// A blob that first appears in a later step may have been born bad, so any NaN in it is a gain.
/// Its first infinities are not, since masks hold those.
fn last_clean(name: &str, steps: &[(u64, Arc<Counts>)]) -> Option<usize> {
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

/// Among steps in ascending order, those from just before a blob gained NaN or infinity for good,
/// each with a warning that says so.
pub(crate) fn before_divergence(steps: &[(u64, Arc<Counts>)]) -> BTreeMap<u64, Warning> {
    let mut kept = BTreeMap::new();
    let newest = steps.last().into_iter().flat_map(|(_, counts)| counts.iter());
    for (name, _) in newest.filter(|(_, (counts, _))| counts.any()) {
        let Some(at) = last_clean(name, steps) else { continue };
        let [step, bad] = [at, at + 1].map(|at| steps[at].0);
        kept.entry(step).or_insert_with(|| {
            warning!(
                NotPruned,
                "blob \"{name}\": step {bad} gained NaN or infinity, so step {step} is kept"
            )
        });
    }
    kept.into_iter().take(MOST_KEPT).collect()
}

impl Engine {
    /// A step's counts, or `None` if the step is damaged.
    fn counts(&self, counts_cache: &mut CountsCache, entry: &Entry) -> Result<Option<Arc<Counts>>> {
        if !counts_cache.by_file.contains_key(&entry.file) {
            match self.read_counts(&mut counts_cache.measurer, entry) {
                Err(error) if error.is_loss() => self.note_damage(entry, true),
                counts => {
                    counts_cache.by_file.insert(entry.file.clone(), Arc::new(counts?));
                }
            }
        }
        Ok(counts_cache.by_file.get(&entry.file).cloned())
    }

    /// The counts are in the step's index. Only if that has none are the values read.
    fn read_counts(&self, measurer: &mut StepMeasurer, entry: &Entry) -> Result<Counts> {
        let (file, state) = self.log.open_file(&entry.file)?;
        let mut blobs = distinct(state.blobs()).0;
        blobs.retain(|(_, blob)| is_inexact(blob.dtype()));
        let counts: Vec<_> = if file.has_counts {
            let slots = blobs.iter().map(|(_, blob)| blob.slot().expect("it comes from an index"));
            slots.map(|slot| file.non_finite(slot)).collect::<Result<_>>()?
        } else {
            measurer.measure(&blobs, |_| None)?.iter().map(|measure| measure.non_finite).collect()
        };
        let named = blobs.into_iter().zip(counts);
        Ok(named.map(|((name, blob), counts)| (name, (counts, blob.count()))).collect())
    }

    /// The steps that `keeps` would drop and that have to stay, because in all the later steps some
    /// blob has gained NaN or infinity. Each comes with a warning that says so.
    pub fn last_finite(
        &self,
        root: &Root,
        keeps: impl Fn(&Entry) -> bool,
    ) -> Result<BTreeMap<u64, Warning>> {
        let counts_cache = &mut *lock(&self.counts_cache);
        let live = root.live_files();
        counts_cache.by_file.retain(|file, _| live.contains(&file[..]));
        let good: Vec<_> = root.on_branch().filter(|entry| !entry.is_damaged).collect();
        let Some(first_at_risk) = good.iter().position(|entry| !keeps(entry)) else {
            return Ok(BTreeMap::new());
        };
        let highest = good[good.len() - 1];
        let is_finite = |counts: Arc<Counts>| !counts.values().any(|(counts, _)| counts.any());
        if highest.is_all_finite || self.counts(counts_cache, highest)?.is_some_and(is_finite) {
            return Ok(BTreeMap::new());
        }
        let mut read = Vec::new();
        for &entry in &good[first_at_risk.saturating_sub(1)..] {
            read.extend(self.counts(counts_cache, entry)?.map(|counts| (entry.number(), counts)));
        }
        let Some(&(step, _)) = read.last() else { return Ok(BTreeMap::new()) };
        let mut kept = before_divergence(&read);
        kept.entry(step).or_insert_with(|| {
            warning!(NotPruned, "the later steps cannot be read, so step {step} is kept")
        });
        let is_at_risk = |step: u64| root.step(step).is_some_and(|entry| !keeps(entry));
        let kept = kept.into_iter().filter(|(step, _)| is_at_risk(*step));
        Ok(kept.map(|(step, reason)| (step, reason.context(self.log.path.display()))).collect())
    }
}
