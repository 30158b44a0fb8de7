//! A background save. The package keeps each until it has told somebody how it ended.

use parablob::{Error, ErrorKind, PendingSave, Saved};
use pyo3::prelude::*;

use crate::errors::Raise;
use crate::process::OfProcess;
use crate::store::SavedFields;

#[pyclass(module = "parablob._native")]
pub struct Pending {
    save: OfProcess<PendingSave>,
    outcome: Option<parablob::Result<Saved>>,
}

impl From<PendingSave> for Pending {
    fn from(save: PendingSave) -> Self {
        Self { save: OfProcess::new(save), outcome: None }
    }
}

#[pymethods]
impl Pending {
    fn done(&mut self) -> bool {
        self.save.get().as_ref().is_none_or(PendingSave::is_finished)
    }

    /// For a save that is done.
    fn outcome(&mut self) -> PyResult<SavedFields> {
        if let Some(save) = self.save.get().take() {
            self.outcome = Some(save.wait());
        }
        let inherited =
            || Err(Error::new(ErrorKind::InvalidInput, "this save is the parent process's"));
        self.outcome.clone().unwrap_or_else(inherited).map(Saved::into).raise()
    }
}
