//! Resuming and following, with a Python function as the load.

use std::time::Duration;

use parablob::{Checkpoint, Error, ErrorKind, Resumed, Warning, WarningKind};
use pyo3::prelude::*;

use crate::errors::{WarningFields, fields_of, to_error};
use crate::file::File;
use crate::waiting::interruptible;

#[derive(IntoPyObject)]
pub struct ResumedFields {
    step: u64,
    state: Py<PyAny>,
    skipped: Vec<String>,
    warnings: Vec<WarningFields>,
}

impl From<Resumed<Py<PyAny>>> for ResumedFields {
    fn from(resumed: Resumed<Py<PyAny>>) -> Self {
        let skipped = resumed.skipped.iter().map(|error| Warning::new(WarningKind::Damage, error));
        Self {
            step: resumed.step.step,
            skipped: resumed.skipped.iter().map(Error::to_string).collect(),
            warnings: skipped.chain(resumed.warnings).map(|each| fields_of(&each)).collect(),
            state: resumed.state,
        }
    }
}

/// Tries a function on one step after another. The store judges, from the exception, whether a
/// step is lost; any other exception ends the search, and is raised as it is.
pub struct Attempts<'a> {
    store: &'a parablob::Store,
    function: Py<PyAny>,
    last_failure: Option<(Error, PyErr)>,
}

impl<'a> Attempts<'a> {
    pub fn new(store: &'a parablob::Store, function: Py<PyAny>) -> Self {
        Self { store, function, last_failure: None }
    }

    pub fn load(&mut self, checkpoint: Checkpoint) -> parablob::Result<Py<PyAny>> {
        let step = checkpoint.step();
        let exception = match Python::attach(|py| self.function.call1(py, (File { checkpoint },))) {
            Ok(loaded) => return Ok(loaded),
            Err(exception) => exception,
        };
        let (error, is_of_a_rank) = Python::attach(|py| {
            (to_error(py, &exception), exception.value(py).hasattr("rank").unwrap_or(false))
        });
        let is_pruned = error.kind() == ErrorKind::Missing
            && self.store.steps()?.iter().all(|listed| Some(listed.step) != step);
        let error = match error.file().and_then(|file| file.file_name()) {
            // The step was pruned before another rank could open it. This is passed on as a loss,
            // so that the store looks again and finds it gone.
            _ if is_pruned => Error::new(ErrorKind::Truncated, error.message()),
            // The damage is another rank's, which may know the store by another path. The store
            // skips a step only for damage in its own files, so the path is made ours.
            Some(name) if is_of_a_rank => {
                let here = Error::new(error.kind(), error.message());
                here.in_file(self.store.path().join(name)).in_blob(error.blob().unwrap_or_default())
            }
            Some(_) => error,
            // A failure with no file is a value that Python cannot rebuild. The step is not lost,
            // so the error gets a kind that ends the search.
            None => Error::new(ErrorKind::Cancelled, error.message()),
        };
        self.last_failure = Some((error.clone(), exception));
        Err(error)
    }

    /// The search's result. If the function's last exception ended it, that very exception is
    /// raised.
    pub fn outcome(
        self,
        found: PyResult<parablob::Result<Option<Resumed<Py<PyAny>>>>>,
    ) -> PyResult<Option<ResumedFields>> {
        match (found?, self.last_failure) {
            (Ok(resumed), _) => Ok(resumed.map(Into::into)),
            (Err(error), Some((last, exception)))
                if (error.kind(), error.message()) == (last.kind(), last.message()) =>
            {
                Err(exception)
            }
            (Err(error), _) => Err(crate::errors::to_exception(error)),
        }
    }
}

#[pyclass(module = "parablob._native")]
pub struct Follower {
    store: parablob::Store,
    follower: parablob::Follower,
}

impl From<&parablob::Store> for Follower {
    fn from(store: &parablob::Store) -> Self {
        Self { store: store.clone(), follower: store.follow() }
    }
}

#[pymethods]
impl Follower {
    /// Waits up to `seconds` for another step, and calls `load` with it as an open file.
    fn next_with(
        &mut self,
        py: Python<'_>,
        seconds: f64,
        load: Py<PyAny>,
    ) -> PyResult<Option<ResumedFields>> {
        let timeout = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
        let mut attempts = Attempts::new(&self.store, load);
        let follower = &mut self.follower;
        let found =
            interruptible(py, || Ok(follower.next_with(timeout, |step| attempts.load(step))));
        attempts.outcome(found)
    }
}
