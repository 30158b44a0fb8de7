//! A run of `checkpoint-N` folders.

use std::ffi::OsString;
use std::path::PathBuf;

use parablob::{FolderRun, Limits, State};
use pyo3::prelude::*;

use crate::errors::{Raise, warn};
use crate::from_python::to_state;
use crate::settings::{limited, metadata};
use crate::unheard::Unheard;
use crate::waiting::interruptible;

/// The contents of a file that is yet to be written. It borrows the object's tensors.
#[pyclass(frozen, module = "parablob._native")]
pub struct Contents(State);

#[pymethods]
impl Contents {
    #[new]
    fn new(
        object: &Bound<'_, PyAny>,
        hook: &Bound<'_, PyAny>,
        notes: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let mut state = to_state(object, hook, Limits::default())?;
        *state.metadata_mut() = metadata(notes)?;
        Ok(Self(state))
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        // No sync is needed here, since every file of the step is synced before its folder is
        // renamed.
        let options = parablob::SaveOptions::new().durable(false);
        warn(py, &interruptible(py, || options.save_with_warnings(&self.0, path))?)
    }
}

#[pyclass(frozen, module = "parablob._native")]
pub struct Folders {
    #[pyo3(get)]
    location: OsString,
    run: FolderRun,
    unheard: Unheard,
}

impl Folders {
    /// Calls the run, and then gives the warnings of the saves that have ended.
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&FolderRun) -> parablob::Result<T> + Send,
    ) -> PyResult<T> {
        let outcome = interruptible(py, || work(&self.run));
        self.unheard.warn(py).and(outcome)
    }
}

#[pymethods]
impl Folders {
    #[classattr]
    const RESUME_FILE: &str = FolderRun::RESUME_FILE;

    #[new]
    fn new(path: PathBuf) -> PyResult<Self> {
        let location = std::path::absolute(&path)?.into();
        let (run, unheard) = (FolderRun::new(path).raise()?, Unheard::default());
        run.on_warning(unheard.listener());
        Ok(Self { location, run, unheard })
    }

    #[staticmethod]
    fn check(py: Python<'_>, folder: PathBuf, read_later: Vec<String>) -> PyResult<()> {
        interruptible(py, || FolderRun::check(folder, &read_later))
    }

    fn staging(&self, py: Python<'_>) -> PyResult<OsString> {
        Ok(self.with(py, FolderRun::staging)?.into())
    }

    fn steps(&self, py: Python<'_>) -> PyResult<Vec<u64>> {
        self.with(py, FolderRun::steps)
    }

    fn recover(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, FolderRun::recover)
    }

    /// `limit` is how many steps stay, and the number of the best step, which is among them.
    fn save_async(
        &self,
        py: Python<'_>,
        staged: PathBuf,
        files: Vec<(String, PyRef<'_, Contents>)>,
        limit: Option<(usize, Option<u64>)>,
    ) -> PyResult<()> {
        let files = Vec::from_iter(files.into_iter().map(|(name, file)| (name, file.0.clone())));
        self.with(py, |run| run.save_async(&staged, &files, limited(limit)))
    }

    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, FolderRun::wait)
    }

    fn set_aside_after(&self, py: Python<'_>, step: Option<u64>) -> PyResult<Option<OsString>> {
        Ok(self.with(py, |run| run.set_aside_after(step))?.map(Into::into))
    }

    fn finish(&self, py: Python<'_>, step: u64) -> PyResult<()> {
        self.with(py, |run| run.finish(step))
    }

    fn is_finished(&self, step: u64) -> bool {
        self.run.is_finished(step)
    }
}
