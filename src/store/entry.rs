//! What a root says of one step.

use std::time::{Duration, SystemTime};

use prost::Message;

use super::Step;
use crate::base::error::{Result, ensure, err};
use crate::base::limits::Limits;
use crate::base::wire::{self, pb};
use crate::format::Identity;

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub info: Step,
    pub file: String,
    /// For a step of many writers, the file of each.
    pub parts: Vec<String>,
    /// The number of the root that added it.
    pub commit: u64,
    pub is_damaged: bool,
    /// Which of the root's [`Needs`](super::needs::Needs) can be its own.
    pub lane: u64,
    /// Whether its save counted no NaN and no infinity. A step that was not counted has false.
    pub is_all_finite: bool,
    /// Whether a mirror keeps it though the source no longer lists it.
    pub is_held: bool,
}

impl Entry {
    pub fn number(&self) -> u64 {
        self.info.step
    }

    /// The files that its own save wrote.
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

    /// The copy that the step's own file carries.
    pub fn to_label(&self, store_id: u64) -> Vec<u8> {
        pb::StepLabel { store_id, step: Some(self.to_message()) }.encode_to_vec()
    }

    /// Fails if the file under this step's name is not the one that its save wrote. Such a file
    /// may well pass all its own checksums.
    pub fn expect_own(&self, file: &Identity, limits: &Limits) -> Result<()> {
        let step = self.number();
        if let Some((_, labelled)) = Self::from_label(&file.label, limits)? {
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
        match is_own {
            true => Ok(()),
            false => Err(err!(Damaged, "the file of step {step} has been replaced by another")),
        }
    }

    /// The store's id and the entry, unless the file has no label.
    pub fn from_label(label: &[u8], limits: &Limits) -> Result<Option<(u64, Self)>> {
        const STEP: u64 = 2;
        super::root_file::count_entries(label, STEP, limits)?;
        let pb::StepLabel { store_id, step } = wire::decode(label)?;
        Ok(step.map(|step| (store_id, Self::from_message(step))))
    }
}
