//! A store, and its background saves.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant, UNIX_EPOCH};

use parablob::{Goal, NewStep, PendingSave, Progress, Retention, Saved, Step, StoreOptions};
use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;

use crate::errors::Raise;
use crate::file::{File, state_of};
use crate::to_python::to_object;
use crate::waiting::interruptible;

/// A forked child has none of its parent's threads, so it must neither wait for them nor take
/// their locks: it lets go of what it inherited without dropping it.
struct OfProcess<T> {
    process: u32,
    value: Option<T>,
}

impl<T> OfProcess<T> {
    fn new(value: T) -> Self {
        Self { process: std::process::id(), value: Some(value) }
    }

    fn get(&mut self) -> &mut Option<T> {
        if std::mem::replace(&mut self.process, std::process::id()) != std::process::id() {
            std::mem::forget(self.value.take());
        }
        &mut self.value
    }
}

impl<T> Drop for OfProcess<T> {
    fn drop(&mut self) {
        self.get();
    }
}

/// The last steps, every so many, and the best by metrics, each with whether higher is better.
type Rules = (Option<usize>, Option<u64>, Vec<(String, bool, usize)>);

fn retention((last, every, best): Rules) -> Retention {
    let rules = every
        .into_iter()
        .fold(last.into_iter().fold(Retention::new(), Retention::last), Retention::every);
    best.into_iter().fold(rules, |rules, (name, higher, count)| {
        rules.best(name, if higher { Goal::Max } else { Goal::Min }, count)
    })
}

/// A number, metrics, whether to replace, and whether to pin.
type Label = (u64, BTreeMap<String, f64>, bool, bool);

fn new_step((step, metrics, replace, pinned): Label) -> NewStep {
    metrics
        .into_iter()
        .fold(NewStep::new(step).replace(replace).pinned(pinned), |step, (name, value)| {
            step.metric(name, value)
        })
}

type StepFields = (u64, f64, BTreeMap<String, f64>, u64, u64, bool, usize);

fn fields(step: Step) -> StepFields {
    let time = step.time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    (step.step, time, step.metrics, step.bytes, step.added_bytes, step.pinned, step.ranks)
}

fn texts(errors: &[parablob::Error]) -> Vec<String> {
    errors.iter().map(ToString::to_string).collect()
}

/// The step, and the warnings.
type Outcome = (StepFields, Vec<String>);

fn outcome(saved: Saved) -> Outcome {
    (fields(saved.step), texts(&saved.warnings))
}

#[pyclass(frozen, module = "parablob._native")]
pub struct Store {
    path: PathBuf,
    options: StoreOptions,
    store: Mutex<OfProcess<Arc<parablob::Store>>>,
}

impl Store {
    fn handle(&self) -> parablob::Result<Arc<parablob::Store>> {
        match self.store.lock().unwrap_or_else(PoisonError::into_inner).get() {
            Some(store) => Ok(store.clone()),
            empty => Ok(empty.insert(Arc::new(self.options.open(&self.path)?)).clone()),
        }
    }

    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&parablob::Store) -> parablob::Result<T> + Send,
    ) -> PyResult<T> {
        // The lock is taken only with the GIL, so a fork never finds it held.
        let store = self.handle().raise()?;
        py.detach(|| work(&store)).raise()
    }
}

#[pymethods]
impl Store {
    #[new]
    fn new(
        py: Python<'_>,
        path: PathBuf,
        rules: Rules,
        switches: (bool, bool, bool, bool),
        memory_budget: Option<usize>,
    ) -> PyResult<Self> {
        let (create, compress, delta, reuse) = switches;
        let options = StoreOptions::new()
            .create(create)
            .compress(compress)
            .delta(delta)
            .reuse(reuse)
            .retention(retention(rules));
        let options = memory_budget.into_iter().fold(options, StoreOptions::memory_budget);
        let store = py.detach(|| options.open(&path)).raise()?;
        Ok(Self { path, options, store: Mutex::new(OfProcess::new(Arc::new(store))) })
    }

    fn save(
        &self,
        object: &Bound<'_, PyAny>,
        hook: &Bound<'_, PyAny>,
        label: Label,
    ) -> PyResult<Outcome> {
        let state = state_of(object, hook, BTreeMap::new())?;
        let store = self.handle().raise()?;
        let progress = Progress::new();
        interruptible(object.py(), &progress, || {
            store.save(new_step(label).progress(&progress), &state)
        })
        .map(outcome)
    }

    fn save_async(
        &self,
        object: &Bound<'_, PyAny>,
        hook: &Bound<'_, PyAny>,
        label: Label,
    ) -> PyResult<Pending> {
        let state = state_of(object, hook, BTreeMap::new())?;
        let pending = self.with(object.py(), |store| store.save_async(new_step(label), &state))?;
        Ok(Pending { save: OfProcess::new(pending), outcome: None })
    }

    fn save_part<'py>(
        &self,
        object: &Bound<'py, PyAny>,
        hook: &Bound<'py, PyAny>,
        step: u64,
        rank: usize,
        ranks: usize,
    ) -> PyResult<Bound<'py, PyBytes>> {
        let state = state_of(object, hook, BTreeMap::new())?;
        let store = self.handle().raise()?;
        let progress = Progress::new();
        let receipt = interruptible(object.py(), &progress, || {
            store.save_part(NewStep::new(step).progress(&progress), rank, ranks, &state)
        })?;
        Ok(PyBytes::new(object.py(), &receipt))
    }

    fn commit_parts(
        &self,
        py: Python<'_>,
        label: Label,
        receipts: Vec<PyBackedBytes>,
    ) -> PyResult<Outcome> {
        self.with(py, |store| store.commit_parts(new_step(label), &receipts)).map(outcome)
    }

    fn steps(&self, py: Python<'_>) -> PyResult<(Vec<StepFields>, Vec<String>)> {
        self.with(py, |store| {
            Ok((store.steps()?.into_iter().map(fields).collect(), texts(&store.warnings()?)))
        })
    }

    fn open(&self, py: Python<'_>, step: u64) -> PyResult<File> {
        self.with(py, |store| store.open_step(step)).map(File::from)
    }

    /// The step, why others were skipped, and what it holds.
    fn resume<'py>(
        &self,
        hook: &Bound<'py, PyAny>,
    ) -> PyResult<Option<(Outcome, Bound<'py, PyAny>)>> {
        let resumed = self.with(hook.py(), |store| store.resume_with(|step| step.load()))?;
        resumed
            .map(|resumed| {
                Ok((
                    (fields(resumed.step), texts(&resumed.skipped)),
                    to_object(resumed.state.root(), hook)?,
                ))
            })
            .transpose()
    }

    fn prune(&self, py: Python<'_>, rules: Rules) -> PyResult<Vec<u64>> {
        self.with(py, |store| Ok(store.prune(&retention(rules))?.pruned))
    }

    fn rewind(&self, py: Python<'_>, step: u64) -> PyResult<Vec<u64>> {
        self.with(py, |store| Ok(store.rewind(step)?.pruned))
    }

    fn remove(&self, py: Python<'_>, step: u64) -> PyResult<()> {
        self.with(py, |store| store.remove(step).map(drop))
    }

    fn pin(&self, py: Python<'_>, step: u64, pinned: bool) -> PyResult<()> {
        self.with(py, |store| store.pin(step, pinned))
    }

    fn export(&self, py: Python<'_>, step: u64, path: PathBuf) -> PyResult<()> {
        self.with(py, |store| store.export(step, path))
    }

    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, parablob::Store::wait)
    }
}

#[pyclass(module = "parablob._native")]
pub struct Pending {
    save: OfProcess<PendingSave>,
    outcome: Option<parablob::Result<Saved>>,
}

#[pymethods]
impl Pending {
    fn done(&mut self) -> bool {
        self.save.get().as_ref().is_none_or(PendingSave::is_finished)
    }

    fn result(this: &Bound<'_, Self>, timeout: Option<f64>) -> PyResult<Outcome> {
        let start = Instant::now();
        while !this.borrow_mut().done() {
            if timeout.is_some_and(|seconds| start.elapsed().as_secs_f64() >= seconds) {
                return Err(PyTimeoutError::new_err("the save is still running"));
            }
            this.py().detach(|| std::thread::sleep(Duration::from_millis(1)));
            this.py().check_signals()?;
        }
        let mut pending = this.borrow_mut();
        if let Some(save) = pending.save.get().take() {
            pending.outcome = Some(save.wait());
        }
        let inherited = || {
            Err(parablob::Error::new(
                parablob::ErrorKind::InvalidInput,
                "this save is the parent process's",
            ))
        };
        pending.outcome.clone().unwrap_or_else(inherited).map(outcome).raise()
    }
}
