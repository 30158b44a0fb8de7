//! A background save.

use std::sync::{PoisonError, RwLock};

use parablob::{Error, ErrorKind, PendingSave, Saved};
use pyo3::prelude::*;

use crate::errors::{Raise, warn};
use crate::process::NotInherited;
use crate::store::{StepFields, Store};

pub enum Save {
    Step(PendingSave),
    Part(PendingSave<()>),
}

type Outcome = parablob::Result<Option<Saved>>;

#[pyclass(frozen, module = "parablob._native")]
pub struct Pending {
    /// The save until it is asked for its outcome, and then that.
    stage: RwLock<(NotInherited<Save>, Option<Outcome>)>,
    /// A store that is dropped takes the failures of its saves for unheard.
    _store: Py<Store>,
}

impl Pending {
    pub fn new(save: Save, store: &Bound<'_, Store>) -> Self {
        Self { stage: RwLock::new((NotInherited::new(save), None)), _store: store.clone().unbind() }
    }
}

#[pymethods]
impl Pending {
    /// Waits until the save has ended, and takes nothing.
    fn wait(&self, py: Python<'_>) {
        py.detach(|| match self.stage.read().unwrap_or_else(PoisonError::into_inner).0.peek() {
            Some(Save::Step(save)) => save.wait_until_finished(),
            Some(Save::Part(save)) => save.wait_until_finished(),
            None => {}
        });
    }

    /// For a save that has ended: its step, or its failure. The first call gives its warnings.
    fn claim(&self, py: Python<'_>) -> PyResult<Option<StepFields>> {
        let (outcome, is_first) = {
            let (save, outcome) = &mut *self.stage.write().unwrap_or_else(PoisonError::into_inner);
            let first = save.get().take().map(|save| match save {
                Save::Step(save) => save.wait().map(Some),
                Save::Part(save) => save.wait().map(|()| None),
            });
            let is_first = first.is_some();
            *outcome = first.or(outcome.take());
            (outcome.clone(), is_first)
        };
        let inherited = Error::new(ErrorKind::InvalidInput, "this save is the parent process's");
        let Some(saved) = outcome.unwrap_or(Err(inherited)).raise()? else { return Ok(None) };
        if is_first {
            warn(py, &saved.warnings)?;
        }
        Ok(Some(saved.step.into()))
    }
}
