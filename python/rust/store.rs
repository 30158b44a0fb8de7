//! A store.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::UNIX_EPOCH;

use parablob::{
    CopyReport, Limits, NewStep, Repair, Saved, State, Step, StepName, StoreOptions, Warning,
    WarningKind,
};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyDict, PyString};

use crate::errors::{Raise, to_error, warn};
use crate::file::File;
use crate::from_python::to_state;
use crate::parts::Part;
use crate::pending::{Pending, Save};
use crate::process::{NotInherited, lose_a_save};
use crate::resuming::{Attempts, Follower, ResumedFields};
use crate::settings::{self, Arguments, Label, goal, invalid, whole_number};
use crate::stream::path_of;
use crate::unheard::Unheard;
use crate::waiting::{interruptible, progress};

thread_local! {
    /// Whether this thread runs a background save, whose warnings wait for the user's next call.
    static IS_IN_BACKGROUND: Cell<bool> = const { Cell::new(false) };
}

/// The arguments of Python's `Step`.
#[derive(IntoPyObject)]
pub struct StepFields {
    step: u64,
    time: f64,
    metrics: BTreeMap<String, f64>,
    bytes: u64,
    added_bytes: u64,
    pinned: bool,
    ranks: usize,
    set_aside: bool,
}

impl From<Step> for StepFields {
    fn from(step: Step) -> Self {
        let Step { step, time, metrics, bytes, added_bytes, pinned, ranks, set_aside, .. } = step;
        let time = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        Self { step, time, metrics, bytes, added_bytes, pinned, ranks, set_aside }
    }
}

pub fn messages(errors: &[impl ToString]) -> Vec<String> {
    errors.iter().map(ToString::to_string).collect()
}

/// The arguments of Python's `CopyReport`.
#[derive(IntoPyObject)]
struct CopyFields {
    steps: Vec<u64>,
    added: Vec<u64>,
    dropped: Vec<u64>,
    held: Vec<u64>,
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

#[derive(Clone)]
struct Handle {
    store: parablob::Store,
    unheard: Unheard,
}

impl Handle {
    fn new(store: parablob::Store) -> Self {
        let unheard = Unheard::default();
        store.on_warning(unheard.listener());
        Self { store, unheard }
    }

    /// Gives the earlier saves' warnings, and then these. In a background save they are all kept
    /// for the user's next call.
    fn warn(&self, py: Python<'_>, warnings: Vec<Warning>) -> PyResult<()> {
        self.unheard.add(warnings);
        if IS_IN_BACKGROUND.get() { Ok(()) } else { self.unheard.warn(py) }
    }
}

#[pyclass(frozen, weakref, module = "parablob._native")]
pub struct Store {
    #[pyo3(get)]
    location: std::ffi::OsString,
    options: StoreOptions,
    limits: Limits,
    threads: usize,
    handle: Mutex<NotInherited<Handle>>,
}

impl Store {
    /// This process's handle. A forked child opens its own, since it has none of the saving
    /// threads.
    fn handle(&self) -> PyResult<Handle> {
        // The lock is taken only with the GIL, so a fork never finds it held.
        match self.handle.lock().unwrap_or_else(PoisonError::into_inner).get() {
            Some(handle) => Ok(handle.clone()),
            empty => {
                Ok(empty.insert(Handle::new(self.options.open(&self.location).raise()?)).clone())
            }
        }
    }

    /// Calls the store through a handle of its own, so that Ctrl-C cancels this call and no other.
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&parablob::Store) -> parablob::Result<T> + Send,
    ) -> PyResult<T> {
        let handle = self.handle()?;
        let outcome = interruptible(py, || work(&handle.store.watched(&progress())));
        let warned = handle.warn(py, Vec::new());
        outcome.and_then(|value| warned.map(|()| value))
    }

    /// As `with`, for a step that is a number, or is named as after the `@` of `STORE@STEP`.
    fn at<T: Send>(
        &self,
        step: &Bound<'_, PyAny>,
        work: impl FnOnce(&parablob::Store, u64) -> parablob::Result<T> + Send,
    ) -> PyResult<T> {
        let name = match step.cast::<PyString>() {
            Ok(text) => StepName::parse(text.to_str()?).ok_or_else(|| {
                invalid(format!("a step is a number, 'latest' or 'best:METRIC:min', not {step:?}"))
            })?,
            Err(_) => StepName::Number(whole_number(step, "a step")?),
        };
        self.with(step.py(), |store| work(store, name.number(store)?))
    }

    fn saved(&self, py: Python<'_>, saved: Saved) -> PyResult<StepFields> {
        self.handle()?.warn(py, saved.warnings)?;
        Ok(saved.step.into())
    }

    fn state(
        &self,
        object: &Bound<'_, PyAny>,
        hook: &Bound<'_, PyAny>,
        label: &Label,
    ) -> PyResult<State> {
        let mut state = to_state(object, hook, self.limits)?;
        state.metadata_mut().clone_from(&label.metadata);
        Ok(state)
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        // The package holds a store while it has saves in flight, so this does not wait.
        if let Some(handle) = self.handle.get_mut().unwrap_or_else(PoisonError::into_inner).get() {
            handle.store.settle().unwrap_or_else(|failure| lose_a_save(&failure.to_string()));
        }
    }
}

#[pymethods]
impl Store {
    #[new]
    fn new(place: &Bound<'_, PyAny>, named: &Bound<'_, PyDict>) -> PyResult<Self> {
        let (py, named) = (place.py(), Arguments(named));
        let refusal = || invalid(format!("a store is a folder or an address, not {place:?}"));
        let path = path_of(place).ok_or_else(refusal)?;
        let (options, limits) = (named.store_options()?, named.limits()?);
        // A later change of folder must not move the store.
        let is_local = !parablob::is_address(&path) && !path.as_os_str().is_empty();
        let location = if is_local { std::path::absolute(path)? } else { path };
        let store = interruptible(py, || options.open(&location))?;
        let handle = Mutex::new(NotInherited::new(Handle::new(store)));
        Ok(Self { location: location.into(), options, limits, threads: named.threads()?, handle })
    }

    fn save(
        &self,
        object: &Bound<'_, PyAny>,
        hook: &Bound<'_, PyAny>,
        label: Label,
    ) -> PyResult<StepFields> {
        let state = self.state(object, hook, &label)?;
        let step = NewStep::from(label).progress(&progress());
        self.saved(object.py(), self.with(object.py(), |store| store.save(step, &state))?)
    }

    fn save_async(
        this: &Bound<'_, Self>,
        object: &Bound<'_, PyAny>,
        hook: &Bound<'_, PyAny>,
        label: Label,
    ) -> PyResult<Pending> {
        let state = this.get().state(object, hook, &label)?;
        let handle = this.get().handle()?;
        let save = interruptible(this.py(), || handle.store.save_async(label, &state))?;
        handle.warn(this.py(), Vec::new())?;
        Ok(Pending::new(Save::Step(save), this))
    }

    fn part(&self, object: &Bound<'_, PyAny>, hook: &Bound<'_, PyAny>) -> PyResult<Part> {
        Ok(Part(Ok(to_state(object, hook, self.limits)?)))
    }

    /// Takes a snapshot of the part, and gives that to `save` on the queue's thread.
    fn save_part_async(
        this: &Bound<'_, Self>,
        step: u64,
        part: &Part,
        save: Py<PyAny>,
    ) -> PyResult<Pending> {
        let handle = this.get().handle()?;
        let save = move |_: &_, snapshot: parablob::Result<&State>| {
            IS_IN_BACKGROUND.set(true);
            // The function and its exception are dropped while the GIL is held. PyO3 would
            // otherwise put their release off, and with it that of whatever they refer to.
            Python::attach(move |py| {
                let saved = save.into_bound(py).call1((Part(snapshot.cloned()),));
                saved.map(drop).map_err(|exception| to_error(py, &exception))
            })
        };
        let pending = interruptible(this.py(), || {
            handle.store.save_async_with(step, part.0.as_ref().map_err(Clone::clone)?, save)
        })?;
        handle.warn(this.py(), Vec::new())?;
        Ok(Pending::new(Save::Part(pending), this))
    }

    /// Returns the receipt, and the hashes of the replicas.
    fn save_part(
        &self,
        py: Python<'_>,
        part: &Part,
        share: PyBackedBytes,
        label: Label,
        rank: usize,
        ranks: usize,
    ) -> PyResult<(Vec<u8>, Vec<u8>)> {
        self.with(py, |store| {
            let (state, hashes) = part.get()?.threads(self.threads).trim(&share)?;
            let step = NewStep::from(label).progress(&progress());
            Ok((store.save_part(step, rank, ranks, &state)?, hashes))
        })
    }

    fn commit_parts(
        &self,
        py: Python<'_>,
        label: Label,
        parts: Vec<(PyBackedBytes, PyBackedBytes)>,
    ) -> PyResult<StepFields> {
        let (receipts, hashes): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
        let saved = self.with(py, |store| {
            parablob::Part::compare(&hashes).map_err(|error| error.in_file(store.path()))?;
            store.commit_parts(label, &receipts)
        })?;
        self.saved(py, saved)
    }

    fn discard_parts(&self, py: Python<'_>, receipts: Vec<PyBackedBytes>) -> PyResult<()> {
        self.with(py, |store| store.discard_parts(&receipts))
    }

    /// Raises the failures of the saves whose handles are gone, or with `held_too` of all.
    #[pyo3(signature = (*, held_too))]
    fn wait(&self, py: Python<'_>, held_too: bool) -> PyResult<()> {
        self.with(py, |store| if held_too { store.settle() } else { store.wait() })
    }

    fn wait_until_idle(&self, py: Python<'_>) -> PyResult<()> {
        let handle = self.handle()?;
        py.detach(|| handle.store.wait_until_idle());
        Ok(())
    }

    fn steps(&self, py: Python<'_>) -> PyResult<Vec<StepFields>> {
        let (warnings, steps) = self.with(py, |store| Ok((store.warnings()?, store.steps()?)))?;
        warn(py, &warnings)?;
        Ok(steps.into_iter().map(Step::into).collect())
    }

    fn latest(&self, py: Python<'_>) -> PyResult<Option<StepFields>> {
        self.with(py, |store| Ok(store.latest()?.map(Step::into)))
    }

    fn open(&self, step: &Bound<'_, PyAny>) -> PyResult<File> {
        self.at(step, |store, step| store.open_step(step)).map(|checkpoint| File { checkpoint })
    }

    /// As `open`, and does not count as a load from which the run may branch.
    fn peek(&self, step: &Bound<'_, PyAny>) -> PyResult<File> {
        self.at(step, |store, step| store.peek_step(step)).map(|checkpoint| File { checkpoint })
    }

    fn create(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, parablob::Store::create)
    }

    fn go_on_from(&self, py: Python<'_>, step: u64) -> PyResult<()> {
        self.with(py, |store| store.go_on_from(step))
    }

    /// Resumes with `load` as the check. It is given each step, open.
    fn resume_with(&self, py: Python<'_>, load: Py<PyAny>) -> PyResult<Option<ResumedFields>> {
        let handle = self.handle()?;
        let mut attempts = Attempts::new(&handle.store, load);
        let found = self.with(py, |store| Ok(store.resume_with(|step| attempts.load(step))));
        attempts.outcome(found)
    }

    fn follow(&self, py: Python<'_>) -> PyResult<Follower> {
        self.with(py, |store| Ok(store.into()))
    }

    fn copy_to(&self, py: Python<'_>, path: PathBuf) -> PyResult<CopyFields> {
        let CopyReport { steps, added, dropped, held, files, bytes, .. } =
            self.with(py, |store| store.copy_to(path))?;
        if !held.is_empty() {
            let text = format!(
                "only the mirror has the steps {held:?}, which stay until you remove them there"
            );
            warn(py, &[Warning::new(WarningKind::NotPruned, text)])?;
        }
        Ok(CopyFields { steps, added, dropped, held, files, bytes })
    }

    fn prune(&self, named: &Bound<'_, PyDict>) -> PyResult<Vec<u64>> {
        let rules = Arguments(named).retention()?;
        self.with(named.py(), |store| Ok(store.prune(&rules)?.pruned))
    }

    fn rewind(&self, step: &Bound<'_, PyAny>) -> PyResult<Vec<u64>> {
        self.at(step, |store, step| Ok(store.rewind(step)?.pruned))
    }

    fn remove(&self, step: &Bound<'_, PyAny>) -> PyResult<()> {
        self.at(step, |store, step| store.remove(step).map(drop))
    }

    #[pyo3(signature = (step, *, pinned))]
    fn pin(&self, step: &Bound<'_, PyAny>, pinned: bool) -> PyResult<()> {
        self.at(step, |store, step| store.pin(step, pinned))
    }

    fn set_metrics(&self, step: &Bound<'_, PyAny>, metrics: &Bound<'_, PyAny>) -> PyResult<()> {
        let metrics = settings::metrics(metrics)?;
        self.at(step, |store, step| store.set_metrics(step, metrics))
    }

    fn best(&self, py: Python<'_>, metric: &str, end: &str) -> PyResult<Option<StepFields>> {
        let goal = goal(end)?;
        self.with(py, |store| Ok(store.best(metric, goal)?.map(Step::into)))
    }

    fn verify(&self, py: Python<'_>) -> PyResult<VerificationFields> {
        let found = self.with(py, parablob::Store::audit)?;
        let steps =
            found.steps.iter().map(|(step, damage)| (step.step, messages(damage))).collect();
        Ok(VerificationFields {
            steps,
            roots: messages(&found.roots),
            strays: messages(&found.strays),
        })
    }

    fn export(&self, step: &Bound<'_, PyAny>, path: PathBuf) -> PyResult<()> {
        warn(step.py(), &self.at(step, |store, step| store.export_with_warnings(step, path))?)
    }
}

#[pyfunction]
pub fn is_store(py: Python<'_>, path: PathBuf) -> PyResult<bool> {
    interruptible(py, || Ok(parablob::Store::exists(path)))
}

#[pyfunction]
pub fn is_address(path: PathBuf) -> bool {
    parablob::is_address(&path)
}

/// The two sides of `STORE@STEP`, unless the path is no such name.
#[pyfunction]
pub fn split_step(path: PathBuf) -> Option<(String, String)> {
    let (store, _) = StepName::split(&path)?;
    Some((store.to_owned(), path.to_str()?[store.len() + 1..].to_owned()))
}

/// The arguments of Python's `RepairReport`.
#[derive(IntoPyObject)]
pub struct RepairFields {
    root: Option<u64>,
    other_roots: Vec<u64>,
    adopted: Vec<u64>,
    forgotten: Vec<u64>,
    off_branch: Vec<u64>,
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
    limits: &Bound<'_, PyAny>,
) -> PyResult<RepairFields> {
    let progress = progress();
    let mut repair =
        Repair::new().dry_run(dry_run).limits(settings::limits(limits)?).progress(&progress);
    if let Some(number) = root {
        repair = repair.root(number);
    }
    let report = interruptible(py, || repair.run(path))?;
    Ok(RepairFields {
        root: report.root,
        other_roots: report.other_roots,
        adopted: report.adopted.iter().map(|step| step.step).collect(),
        forgotten: report.forgotten,
        off_branch: report.off_branch,
        damaged: report.damaged,
        set_aside: report
            .set_aside
            .into_iter()
            .map(|(file, reason)| (file.display().to_string(), reason))
            .collect(),
    })
}
