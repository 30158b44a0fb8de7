//! The public descriptions of a step: one to be saved, one that is stored, and a save's result.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use super::Retention;
use super::entry::Entry;
use crate::base::progress::Progress;
use crate::base::warning::Warning;

/// A step to be saved: its number, and what goes with it. A bare `u64` converts into one.
///
/// ```
/// let step = parablob::NewStep::new(1200).metric("loss", 0.31).pinned(true);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct NewStep {
    pub(super) step: u64,
    metrics: BTreeMap<String, f64>,
    pub(super) replace: bool,
    pinned: bool,
    pub(super) progress: Option<Progress>,
    pub(super) retention: Retention,
}

impl NewStep {
    /// The step with this number, and no metrics.
    pub fn new(step: u64) -> Self {
        Self {
            step,
            metrics: BTreeMap::new(),
            replace: false,
            pinned: false,
            progress: None,
            retention: Retention::new(),
        }
    }

    /// Records a metric, by which [`Retention::best`](crate::Retention::best) can choose.
    pub fn metric(mut self, name: impl Into<String>, value: f64) -> Self {
        self.metrics.insert(name.into(), value);
        self
    }

    /// Whether the save may take the place of a good step with this number. Default: false.
    pub fn replace(mut self, replace: bool) -> Self {
        self.replace = replace;
        self
    }

    /// Whether the step is kept whatever the retention rules say. Default: false.
    pub fn pinned(mut self, pinned: bool) -> Self {
        self.pinned = pinned;
        self
    }

    /// Rules that this save applies together with the [store's own](crate::StoreOptions::retention).
    ///
    /// Give them to each [`save_part`](crate::Store::save_part) as well as to the commit, since
    /// the steps that will stay decide what a part may lean on.
    pub fn retention(mut self, rules: Retention) -> Self {
        self.retention = rules;
        self
    }

    /// Counts the bytes of values saved, and lets the save be cancelled.
    pub fn progress(mut self, progress: &Progress) -> Self {
        self.progress = Some(progress.clone());
        self
    }

    /// The step's entry for a root. Its sizes are zero until the caller has written the step.
    pub(super) fn entry(&self, file: String, parts: Vec<String>, commit: u64) -> Entry {
        // The time is cut to the millisecond, so that it equals what a reader of the root gets.
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        let info = Step {
            step: self.step,
            time: SystemTime::UNIX_EPOCH + Duration::from_millis(now),
            metrics: self.metrics.clone(),
            bytes: 0,
            added_bytes: 0,
            pinned: self.pinned,
            ranks: parts.len().max(1),
            set_aside: false,
        };
        Entry {
            info,
            file,
            parts,
            commit,
            is_damaged: false,
            lane: 0,
            is_all_finite: false,
            is_held: false,
        }
    }
}

impl From<u64> for NewStep {
    fn from(step: u64) -> Self {
        Self::new(step)
    }
}

/// A step that a store holds.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Step {
    /// Its number.
    pub step: u64,
    /// When it was saved.
    pub time: SystemTime,
    /// The metrics that were saved with it, or set later.
    pub metrics: BTreeMap<String, f64>,
    /// The size of its blobs, uncompressed.
    pub bytes: u64,
    /// The size of the files that its save wrote.
    pub added_bytes: u64,
    /// Whether it is kept whatever the retention rules say.
    pub pinned: bool,
    /// The number of writers that saved it.
    pub ranks: usize,
    /// Whether the run has [gone back](crate::Store#going-back) to before it. Such a step opens by
    /// its number, but is never resumed from, and no retention rule counts or removes it.
    pub set_aside: bool,
}

/// A save that is committed and durable.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Saved {
    /// The new step.
    pub step: Step,
    /// The steps that the retention rules dropped.
    pub pruned: Vec<u64>,
    /// What you should know that did not harm the step: a damaged root, pruning that was refused,
    /// steps that it has set aside, or a higher step that a resume would prefer.
    pub warnings: Vec<Warning>,
}
