//! The outputs that users keep, which must never freeze.
//!
//! Such a blob is an alias of the executor's own memory, until a new plan or a swap parts them.
//! From then on each run copies into it or, if the output's shape has changed, marks it as stale.

use std::sync::Arc;

use crate::base::error::Result;
use crate::blob::{AnyBlob, Link};
use crate::types::shape::Form;

const RESHAPED: &str =
    "this output of a graph has another shape now; ask the executor for it again";
pub(super) const NOT_COMPUTED: &str = "the last run of the graph did not compute this output";

struct Output {
    entry: usize,
    /// As it was handed out.
    form: Form,
    link: Arc<Link>,
}

#[derive(Default)]
pub(super) struct Kept(Vec<Output>);

impl Kept {
    pub fn add(&mut self, entry: usize, link: Arc<Link>) {
        let form = link.now().form.clone();
        self.0.push(Output { entry, form, link });
    }

    pub fn holds(&self, blob: &AnyBlob) -> bool {
        self.0
            .iter()
            .any(|output| output.link.now().memory.identity() == blob.raw.memory.identity())
    }

    /// Forgets the blobs that are gone, unless an alias of one may still need copying into.
    pub fn tidy(&mut self, values: &[AnyBlob]) {
        let mut seen = Vec::new();
        self.0.retain(|output| {
            let memory = &output.link.now().memory;
            let is_parted = memory.identity() != values[output.entry].raw.memory.identity();
            let is_first = !seen.contains(&memory.identity());
            seen.push(memory.identity());
            !output.link.blob_is_gone() || is_parted && is_first && memory.has_aliases()
        });
    }

    /// Before a run, which may read one of them through a variable.
    pub fn clear_marks(&self) {
        self.0.iter().for_each(|output| output.link.now().memory.set_stale(None));
    }

    pub fn bring_up_to_date(
        &self,
        values: &[AnyBlob],
        is_computed: impl Fn(usize) -> bool,
    ) -> Result<()> {
        for Output { entry, form, link } in &self.0 {
            let mut blob = AnyBlob::from_raw(link.now().alias());
            let value = &values[*entry];
            if blob.shares_data_with(value) || blob.size() != form.bytes {
                // It is the value itself, or its owner has made something else of it.
            } else if !is_computed(*entry) {
                blob.raw.memory.set_stale(Some(NOT_COMPUTED));
            } else if value.raw.form != *form {
                blob.raw.memory.set_stale(Some(RESHAPED));
            } else {
                blob.reshape_and_copy_from(value)?;
            }
        }
        Ok(())
    }
}
