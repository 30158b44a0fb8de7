//! What a root says of one step.

use std::time::{Duration, SystemTime};

use super::Step;
use super::label::Label;
use crate::base::error::{Result, ensure};
use crate::base::limits::Limits;
use crate::base::wire::pb;
use crate::format::Identity;

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub info: Step,
    pub file: String,
    /// For a step of many writers, the file of each.
    pub parts: Vec<String>,
    /// The number of the root that first listed the step. It gives the order in which steps were
    /// saved, which their own numbers do not.
    pub commit: u64,
    /// Whether the step was found not to verify. The retention rules do not count such a step.
    pub is_damaged: bool,
    /// The step's lane in the root's [`Needs`](super::needs::Needs).
    pub lane: u64,
    /// Whether the step's save counted no NaN and no infinity. It is false for the steps of
    /// releases that did not count.
    pub is_all_finite: bool,
    /// Whether this is a mirror's step that the source no longer lists.
    pub is_held: bool,
}

impl Entry {
    pub fn number(&self) -> u64 {
        self.info.step
    }

    /// The files that the step's own save wrote, without those that it leans on.
    pub fn own_files(&self) -> impl Iterator<Item = &String> {
        [&self.file].into_iter().chain(&self.parts)
    }

    pub fn from_message(step: pb::Step) -> Self {
        let since_epoch = Duration::from_millis(step.unix_milliseconds);
        let info = Step {
            step: step.step,
            time: SystemTime::UNIX_EPOCH.checked_add(since_epoch).unwrap_or(SystemTime::UNIX_EPOCH),
            metrics: step.metrics.into_iter().map(|metric| (metric.name, metric.value)).collect(),
            bytes: step.bytes,
            added_bytes: step.added_bytes,
            pinned: step.pinned,
            ranks: step.parts.len().max(1),
            set_aside: step.set_aside,
        };
        Self {
            info,
            file: step.file,
            parts: step.parts,
            commit: step.commit,
            is_damaged: step.damaged,
            lane: step.lane,
            is_all_finite: step.all_finite,
            is_held: step.held,
        }
    }

    pub fn to_message(&self) -> pb::Step {
        let metric = |(name, &value): (&String, _)| pb::Metric { name: name.clone(), value };
        let since_epoch = self.info.time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        pb::Step {
            step: self.info.step,
            file: self.file.clone(),
            needs: Vec::new(),
            parts: self.parts.clone(),
            commit: self.commit,
            unix_milliseconds: since_epoch.as_millis() as u64,
            metrics: self.info.metrics.iter().map(metric).collect(),
            bytes: self.info.bytes,
            added_bytes: self.info.added_bytes,
            pinned: self.info.pinned,
            damaged: self.is_damaged,
            set_aside: self.info.set_aside,
            lane: self.lane,
            all_finite: self.is_all_finite,
            held: self.is_held,
        }
    }

    /// Fails if the file under this step's name is not the one that its save wrote. Such a file
    /// may well pass all its own checksums.
    pub fn expect_own(&self, file: &Identity, limits: &Limits) -> Result<()> {
        let step = self.number();
        if let Some(Label { entry: labelled, .. }) = Label::decode(&file.label, limits)? {
            ensure!(
                labelled.file == self.file,
                Damaged,
                "the file of step {step} has been replaced by one that was saved as step {}",
                labelled.number()
            );
            return Ok(());
        }
        // Release 1.0 wrote no labels, so its files are known only by their sizes or their parts.
        let is_own = match self.parts.is_empty() {
            true => file.bytes as u64 == self.info.added_bytes,
            false => file.needs.contains(&self.parts[0]),
        };
        ensure!(is_own, Damaged, "the file of step {step} has been replaced by another");
        Ok(())
    }
}
