//! A store.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::UNIX_EPOCH;

use parablob::{
    CopyReport, Goal, Limits, NewStep, Repair, Retention, Saved, State, Step, StoreOptions,
};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;

use crate::errors::Raise;
use crate::file::File;
use crate::from_python::{ChosenLimits, to_state};
use crate::pending::Pending;
use crate::process::OfProcess;
use crate::resuming::{Attempts, Follower, ResumedFields};
use crate::to_python::to_object;
use crate::waiting::{interruptible, progress};

#[derive(FromPyObject)]
struct Rules {
    last: Option<usize>,
    every: Option<u64>,
    best: Vec<Best>,
    finite: bool,
}

#[derive(FromPyObject)]
struct Best {
    metric: String,
    higher_is_better: bool,
    count: usize,
}

fn goal(higher_is_better: bool) -> Goal {
    if higher_is_better { Goal::Max } else { Goal::Min }
}

impl From<Rules> for Retention {
    fn from(Rules { last, every, best, finite }: Rules) -> Self {
        let rules = last.into_iter().fold(Self::new(), Self::last);
        let rules = every.into_iter().fold(rules, Self::every);
        let rules = if finite { rules.last_finite() } else { rules };
        best.into_iter().fold(rules, |rules, Best { metric, higher_is_better, count }| {
            rules.best(metric, goal(higher_is_better), count)
        })
    }
}

#[derive(FromPyObject)]
struct Settings {
    location: PathBuf,
    rules: Rules,
    create: bool,
    compress: bool,
    delta: bool,
    max_deltas: Option<usize>,
    reuse: bool,
    verify_reused: Option<bool>,
    memory_budget: Option<usize>,
    limits: ChosenLimits,
}

#[derive(FromPyObject)]
struct Label {
    step: u64,
    metrics: BTreeMap<String, f64>,
    metadata: BTreeMap<String, String>,
    replace: bool,
    pin: bool,
}

impl From<Label> for NewStep {
    fn from(label: Label) -> Self {
        let step = Self::new(label.step).replace(label.replace).pinned(label.pin);
        label.metrics.into_iter().fold(step, |step, (name, value)| step.metric(name, value))
    }
}

/// The arguments of Python's `Step`.
#[derive(IntoPyObject)]
struct StepFields {
    step: u64,
    time: f64,
    metrics: BTreeMap<String, f64>,
    bytes: u64,
    added_bytes: u64,
    pinned: bool,
    ranks: usize,
}

impl From<Step> for StepFields {
    fn from(Step { step, time, metrics, bytes, added_bytes, pinned, ranks, .. }: Step) -> Self {
        let time = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        Self { step, time, metrics, bytes, added_bytes, pinned, ranks }
    }
}

pub fn texts(errors: &[impl ToString]) -> Vec<String> {
    errors.iter().map(ToString::to_string).collect()
}

#[derive(IntoPyObject)]
pub struct SavedFields {
    step: StepFields,
    warnings: Vec<String>,
}

impl From<Saved> for SavedFields {
    fn from(saved: Saved) -> Self {
        Self { step: saved.step.into(), warnings: texts(&saved.warnings) }
    }
}

/// The arguments of Python's `CopyReport`.
#[derive(IntoPyObject)]
struct CopyFields {
    steps: Vec<u64>,
    added: Vec<u64>,
    dropped: Vec<u64>,
    files: usize,
    bytes: u64,
}

/// The arguments of Python's `Verification`.
#[derive(IntoPyObject)]
struct VerificationFields {
    steps: BTreeMap<u64, Vec<String>>,
    roots: Vec<String>,
    strays: Vec<String>,
}

#[pyclass(frozen, module = "parablob._native")]
pub struct Store {
    path: PathBuf,
    options: StoreOptions,
    limits: Limits,
    store: Mutex<OfProcess<Arc<parablob::Store>>>,
}

impl Store {
    fn handle(&self) -> PyResult<Arc<parablob::Store>> {
        // The lock is taken only with the GIL, so a fork never finds it held.
        match self.store.lock().unwrap_or_else(PoisonError::into_inner).get() {
            Some(store) => Ok(store.clone()),
            empty => Ok(empty.insert(Arc::new(self.options.open(&self.path).raise()?)).clone()),
        }
    }

    fn labelled(
        &self,
        object: &Bound<'_, PyAny>,
        hook: &Bound<'_, PyAny>,
        label: &Label,
    ) -> PyResult<State> {
        let mut state = to_state(object, hook, self.limits)?;
        state.metadata_mut().clone_from(&label.metadata);
        Ok(state)
    }

    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&parablob::Store) -> parablob::Result<T> + Send,
    ) -> PyResult<T> {
        let store = self.handle()?;
        py.detach(|| work(&store)).raise()
    }

    /// Reads through a handle of its own, so that Ctrl-C cancels this call and no later one.
    /// Python has waited for the background saves.
    fn reading<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&parablob::Store) -> parablob::Result<T> + Send,
    ) -> PyResult<T> {
        let options = self.options.clone().create(false).progress(&progress());
        interruptible(py, || work(&options.open(&self.path)?))
    }
}

#[pymethods]
impl Store {
    #[new]
    fn new(py: Python<'_>, settings: Settings) -> PyResult<Self> {
        let options = StoreOptions::new()
            .create(settings.create)
            .compress(settings.compress)
            .delta(settings.delta)
            .reuse(settings.reuse)
            .limits(settings.limits.0)
            .retention(settings.rules.into());
        let options = settings.memory_budget.into_iter().fold(options, StoreOptions::memory_budget);
        let options = settings.max_deltas.into_iter().fold(options, StoreOptions::max_deltas);
        let options = settings.verify_reused.into_iter().fold(options, StoreOptions::verify_reused);
        let store = py.detach(|| options.open(&settings.location)).raise()?;
        let store = Mutex::new(OfProcess::new(Arc::new(store)));
        Ok(Self { path: settings.location, options, limits: settings.limits.0, store })
    }

    fn save(
        &self,
        object: &Bound<'_, PyAny>,
        hook: &Bound<'_, PyAny>,
        label: Label,
    ) -> PyResult<SavedFields> {
        let state = self.labelled(object, hook, &label)?;
        let store = self.handle()?;
        let progress = progress();
        let step = NewStep::from(label).progress(&progress);
        interruptible(object.py(), || store.save(step, &state)).map(Saved::into)
    }

    fn save_async(
        &self,
        object: &Bound<'_, PyAny>,
        hook: &Bound<'_, PyAny>,
        label: Label,
    ) -> PyResult<Pending> {
        let state = self.labelled(object, hook, &label)?;
        let store = self.handle()?;
        Ok(interruptible(object.py(), || store.save_async(label, &state))?.into())
    }

    #[pyo3(signature = (object, hook, *, step, rank, ranks))]
    fn save_part<'py>(
        &self,
        object: &Bound<'py, PyAny>,
        hook: &Bound<'py, PyAny>,
        step: u64,
        rank: usize,
        ranks: usize,
    ) -> PyResult<Bound<'py, PyBytes>> {
        let state = to_state(object, hook, self.limits)?;
        let store = self.handle()?;
        let progress = progress();
        let receipt = interruptible(object.py(), || {
            store.save_part(NewStep::new(step).progress(&progress), rank, ranks, &state)
        })?;
        Ok(PyBytes::new(object.py(), &receipt))
    }

    fn commit_parts(
        &self,
        py: Python<'_>,
        label: Label,
        receipts: Vec<PyBackedBytes>,
    ) -> PyResult<SavedFields> {
        self.with(py, |store| store.commit_parts(label, &receipts)).map(Saved::into)
    }

    fn discard_parts(&self, py: Python<'_>, receipts: Vec<PyBackedBytes>) -> PyResult<()> {
        self.with(py, |store| store.discard_parts(&receipts))
    }

    fn steps(&self, py: Python<'_>) -> PyResult<Vec<StepFields>> {
        self.with(py, |store| Ok(store.steps()?.into_iter().map(Step::into).collect()))
    }

    fn warnings(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        self.with(py, |store| Ok(texts(&store.warnings()?)))
    }

    fn open(&self, py: Python<'_>, step: u64) -> PyResult<File> {
        let checkpoint = self.reading(py, |store| store.open_step(step))?;
        Ok(File::from_checkpoint(checkpoint))
    }

    fn resume<'py>(
        &self,
        hook: &Bound<'py, PyAny>,
    ) -> PyResult<Option<ResumedFields<Bound<'py, PyAny>>>> {
        let resumed = self.reading(hook.py(), |store| store.resume_with(|step| step.load()))?;
        resumed
            .map(|resumed| Ok(ResumedFields::new(&resumed, to_object(resumed.state.root(), hook)?)))
            .transpose()
    }

    /// Resumes with `load` as the check. It is given a step's number, and returns `None` if that
    /// has loaded, or else what is damaged or gone. An exception ends the search.
    fn resume_with(&self, py: Python<'_>, load: Py<PyAny>) -> PyResult<Option<ResumedFields<()>>> {
        let mut attempts = Attempts::new(load);
        let resumed = self.with(py, |store| store.resume_with(|step| attempts.load(step.step())));
        attempts.outcome(resumed)
    }

    /// It has a handle of its own, which Ctrl-C cancels.
    fn follow(&self, py: Python<'_>) -> PyResult<Follower> {
        self.reading(py, |store| Ok(store.follow().into()))
    }

    fn copy_to(&self, py: Python<'_>, path: PathBuf) -> PyResult<CopyFields> {
        let CopyReport { steps, added, dropped, files, bytes, .. } =
            self.reading(py, |store| store.copy_to(path))?;
        Ok(CopyFields { steps, added, dropped, files, bytes })
    }

    fn prune(&self, py: Python<'_>, rules: Rules) -> PyResult<Vec<u64>> {
        self.with(py, |store| Ok(store.prune(&rules.into())?.pruned))
    }

    fn rewind(&self, py: Python<'_>, step: u64) -> PyResult<Vec<u64>> {
        self.with(py, |store| Ok(store.rewind(step)?.pruned))
    }

    fn remove(&self, py: Python<'_>, step: u64) -> PyResult<()> {
        self.with(py, |store| store.remove(step).map(drop))
    }

    #[pyo3(signature = (step, *, pinned))]
    fn pin(&self, py: Python<'_>, step: u64, pinned: bool) -> PyResult<()> {
        self.with(py, |store| store.pin(step, pinned))
    }

    fn set_metrics(
        &self,
        py: Python<'_>,
        step: u64,
        metrics: BTreeMap<String, f64>,
    ) -> PyResult<()> {
        self.with(py, |store| store.set_metrics(step, metrics))
    }

    #[pyo3(signature = (metric, *, higher_is_better))]
    fn best(
        &self,
        py: Python<'_>,
        metric: &str,
        higher_is_better: bool,
    ) -> PyResult<Option<StepFields>> {
        self.with(py, |store| Ok(store.best(metric, goal(higher_is_better))?.map(Step::into)))
    }

    fn verify(&self, py: Python<'_>) -> PyResult<VerificationFields> {
        let found = self.reading(py, parablob::Store::verify)?;
        let steps = found.steps.iter().map(|(step, damage)| (step.step, texts(damage))).collect();
        Ok(VerificationFields { steps, roots: texts(&found.roots), strays: texts(&found.strays) })
    }

    fn export(&self, py: Python<'_>, step: u64, path: PathBuf) -> PyResult<Vec<String>> {
        self.reading(py, |store| store.export_with_warnings(step, path)).map(|found| texts(&found))
    }
}

/// The arguments of Python's `RepairReport`.
#[derive(IntoPyObject)]
pub struct RepairFields {
    root: Option<u64>,
    other_roots: Vec<u64>,
    adopted: Vec<u64>,
    forgotten: Vec<u64>,
    damaged: Vec<u64>,
    set_aside: BTreeMap<String, String>,
}

#[pyfunction]
#[pyo3(signature = (path, *, root, dry_run, limits))]
pub fn repair(
    py: Python<'_>,
    path: PathBuf,
    root: Option<u64>,
    dry_run: bool,
    limits: ChosenLimits,
) -> PyResult<RepairFields> {
    let progress = progress();
    let repair = Repair::new().dry_run(dry_run).limits(limits.0).progress(&progress);
    let repair = root.into_iter().fold(repair, Repair::root);
    let report = interruptible(py, || repair.run(path))?;
    Ok(RepairFields {
        root: report.root,
        other_roots: report.other_roots,
        adopted: report.adopted.iter().map(|step| step.step).collect(),
        forgotten: report.forgotten,
        damaged: report.damaged,
        set_aside: report
            .set_aside
            .into_iter()
            .map(|(file, reason)| (file.display().to_string(), reason))
            .collect(),
    })
}
