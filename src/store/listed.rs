//! All the steps of a run, for tools that open one after another.

use super::entry::Entry;
use super::{Step, Store};
use crate::base::error::Result;
use crate::base::warning::Warning;
use crate::checkpoint::Checkpoint;

/// A step as one reading of the root had it. Opening it reads no root again.
#[derive(Clone, Debug)]
pub(crate) struct ListedStep {
    store: Store,
    entry: Entry,
    /// A warning for each damaged root that was passed over.
    warnings: Vec<Warning>,
}

impl Store {
    /// The steps of the run's branch, in ascending order. A store with none, or with the roots of
    /// two runs, is an error, since a tool's answer would mislead.
    pub(crate) fn open_steps(&self) -> Result<Vec<ListedStep>> {
        self.wait()?;
        let view = self.engine.log.view()?;
        self.engine.expect_one_run(&view)?;
        self.engine.log.expect_latest(&view.root)?;
        let listed = |entry: &Entry| ListedStep {
            store: self.clone(),
            entry: entry.clone(),
            warnings: view.warnings(),
        };
        Ok(view.root.on_branch().map(listed).collect())
    }
}

impl ListedStep {
    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn step(&self) -> &Step {
        &self.entry.info
    }

    /// Reads the step's index. If it has been pruned since the listing, that is `NotFound`.
    pub fn open(&self) -> Result<Checkpoint> {
        let log = &self.store.engine.log;
        let mut checkpoint = log.open_step(&self.entry, &log.reading)?;
        self.warnings.iter().for_each(|warning| checkpoint.warn(warning.clone()));
        Ok(checkpoint)
    }

    /// Whether it has been pruned or replaced, so that a failure to read it is no damage.
    pub fn has_gone(&self) -> Result<bool> {
        Ok(!self.store.engine.log.view()?.root.lists(&self.entry))
    }
}
