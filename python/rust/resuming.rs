//! Resuming and following, with a Python function as the load.

use std::time::Duration;

use parablob::{Error, ErrorKind, Resumed};
use pyo3::prelude::*;

use crate::file::File;
use crate::store::texts;
use crate::waiting::interruptible;

#[derive(IntoPyObject)]
pub struct ResumedFields<T> {
    step: u64,
    state: T,
    skipped: Vec<String>,
    warnings: Vec<String>,
}

impl<T> ResumedFields<T> {
    pub fn new<S>(resumed: &Resumed<S>, state: T) -> Self {
        Self {
            step: resumed.step.step,
            state,
            skipped: texts(&resumed.skipped),
            warnings: texts(&resumed.warnings),
        }
    }
}

/// Why a step did not load.
#[derive(FromPyObject)]
struct Loss {
    message: String,
    /// A file is missing or ends early, as in a store that was copied in part.
    is_cut_short: bool,
}

/// A function that returns `None` if a step has loaded, or else what is damaged or gone. An
/// exception ends the search.
pub struct Attempts {
    function: Py<PyAny>,
    raised: Option<PyErr>,
}

impl Attempts {
    pub fn new(function: Py<PyAny>) -> Self {
        Self { function, raised: None }
    }

    pub fn load(&mut self, step: impl for<'py> IntoPyObject<'py>) -> parablob::Result<()> {
        match Python::attach(|py| self.function.call1(py, (step,))?.extract::<Option<Loss>>(py)) {
            Ok(None) => Ok(()),
            Ok(Some(Loss { message, is_cut_short: true })) => {
                Err(Error::new(ErrorKind::Truncated, message))
            }
            Ok(Some(Loss { message, .. })) => Err(Error::new(ErrorKind::Damaged, message)),
            Err(exception) => {
                self.raised = Some(exception);
                Err(Error::new(ErrorKind::Cancelled, "the load raised an exception"))
            }
        }
    }

    pub fn outcome(
        self,
        found: PyResult<Option<Resumed<()>>>,
    ) -> PyResult<Option<ResumedFields<()>>> {
        Ok(self.raised.map_or(found, Err)?.map(|resumed| ResumedFields::new(&resumed, ())))
    }
}

#[pyclass(module = "parablob._native")]
pub struct Follower(parablob::Follower);

impl From<parablob::Follower> for Follower {
    fn from(follower: parablob::Follower) -> Self {
        Self(follower)
    }
}

#[pymethods]
impl Follower {
    /// `load` is given the step, open.
    fn next_with(
        &mut self,
        py: Python<'_>,
        seconds: f64,
        load: Py<PyAny>,
    ) -> PyResult<Option<ResumedFields<()>>> {
        let timeout = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
        let mut attempts = Attempts::new(load);
        let found = interruptible(py, || {
            self.0.next_with(timeout, |step| attempts.load(File::from_checkpoint(step)))
        });
        attempts.outcome(found)
    }
}
