//! What a step's file says of itself, so that the step can be judged or adopted without a root.

use prost::Message;

use super::entry::Entry;
use crate::base::error::Result;
use crate::base::limits::Limits;
use crate::base::wire::{self, pb};

/// A label is written before the step's commit, so it knows nothing of later pins or metrics.
pub(super) struct Label {
    pub store_id: u64,
    pub entry: Entry,
    /// The ids in the names of the steps that are set aside once this step is committed. Only the
    /// roots record that otherwise, and a repair may have none to go by.
    pub set_aside_ids: Vec<u64>,
}

impl Label {
    pub fn encode(self) -> Vec<u8> {
        let Self { store_id, entry, set_aside_ids } = self;
        pb::StepLabel { store_id, step: Some(entry.to_message()), set_aside_ids }.encode_to_vec()
    }

    /// Returns `None` for the files of release 1.0, which have no label.
    pub fn decode(bytes: &[u8], limits: &Limits) -> Result<Option<Self>> {
        const STEP_FIELD: u64 = 2;
        super::root_file::count_entries(bytes, STEP_FIELD, limits)?;
        let pb::StepLabel { store_id, step, set_aside_ids } = wire::decode(bytes)?;
        Ok(step.map(|step| Self { store_id, entry: Entry::from_message(step), set_aside_ids }))
    }
}
