//! What a root says of one step.

use std::time::{Duration, SystemTime};

use prost::Message;

use super::Step;
use crate::base::error::Result;
use crate::base::limits::Limits;
use crate::base::wire::{self, pb};

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub info: Step,
    pub file: String,
    /// For a step of many writers, the file of each.
    pub parts: Vec<String>,
    /// The number of the root that added it.
    pub commit: u64,
    pub is_damaged: bool,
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
        };
        Self {
            info,
            file: step.file,
            parts: step.parts,
            commit: step.commit,
            is_damaged: step.damaged,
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
        }
    }

    /// The copy that the step's own file carries.
    pub fn to_label(&self, store_id: u64) -> Vec<u8> {
        pb::StepLabel { store_id, step: Some(self.to_message()) }.encode_to_vec()
    }

    /// The store's id and the entry, unless the file has no label.
    pub fn from_label(label: &[u8], limits: &Limits) -> Result<Option<(u64, Self)>> {
        const STEP: u64 = 2;
        super::root_file::count_entries(label, STEP, limits)?;
        let pb::StepLabel { store_id, step } = wire::decode(label)?;
        Ok(step.map(|step| (store_id, Self::from_message(step))))
    }
}
