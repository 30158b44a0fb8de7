//! The load plan, as the package's walker drives it.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use parablob::{AnyBlob, Error, ErrorKind, LoadPlan, Staging, State, Target, Value};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::errors::{Raise, exception, exception_saying, warn};
use crate::file::File;
use crate::from_python::{Memory, Storages};
use crate::to_python::{key_object, to_object};
use crate::waiting::{call_back, interruptible};

/// `torch.compile` puts this part into a module's names. It counts on neither side of a load.
const COMPILED: &str = "_orig_mod";

/// A module's extra state, and a value under one of these tags, mean nothing in parts.
fn is_one_value(name: &str, mut value: &Value) -> bool {
    const TAGS: [&str; 4] = ["torch.", "numpy.", "parablob.pairs", "pickle:torch._"];
    while let Value::Tagged(tag, inner) = value {
        if tag != "torch.nn.Parameter" && TAGS.iter().any(|start| tag.starts_with(start)) {
            return true;
        }
        value = inner;
    }
    name.ends_with("_extra_state")
}

#[pyfunction]
pub fn uncompiled(name: &str) -> String {
    if !name.contains(COMPILED) {
        return name.to_owned();
    }
    Vec::from_iter(name.split('.').filter(|part| *part != COMPILED)).join(".")
}

#[derive(FromPyObject)]
enum Rename {
    /// The longest key that is a name, or whole parts of its start, is replaced.
    Prefixes(HashMap<String, Option<String>>),
    Function(Py<PyAny>),
}

impl Rename {
    fn apply(&self, name: &str) -> parablob::Result<Option<String>> {
        let table = match self {
            Self::Function(function) => {
                return call_back(|py| function.call1(py, (name,))?.extract(py));
            }
            Self::Prefixes(table) => table,
        };
        let matching = table.iter().filter_map(|(old, new)| {
            let old = old.strip_suffix('.').unwrap_or(old);
            let rest = name.strip_prefix(old)?;
            let is_between_parts = old.is_empty() || rest.is_empty();
            Some((new, if is_between_parts { rest } else { rest.strip_prefix('.')? }))
        });
        let Some((new, rest)) = matching.min_by_key(|(_, rest)| rest.len()) else {
            return Ok(Some(name.to_owned()));
        };
        Ok(new.as_ref().map(|new| {
            let parts = [new.strip_suffix('.').unwrap_or(new), rest];
            Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join(".")
        }))
    }
}

/// A target that Python writes itself, as `_objects/targets.py` describes it.
struct Staged(Py<PyAny>);

impl Staging for Staged {
    fn stage(&mut self, bytes: Range<usize>, with_values: bool) -> parablob::Result<AnyBlob> {
        call_back(|py| {
            let window = self.0.call_method1(py, "stage", (bytes.start, bytes.end, with_values))?;
            Storages::default().blob(window.bind(py), true).raise()
        })
    }

    fn transfer(&mut self) -> parablob::Result<()> {
        call_back(|py| self.0.call_method0(py, "transfer").map(drop))
    }
}

struct Inner {
    plan: LoadPlan<'static>,
    storages: Storages,
}

impl Storages {
    /// The target that `_objects/targets.py` has described.
    pub fn target(&mut self, target: &Bound<'_, PyAny>, name: &str) -> PyResult<Target<'static>> {
        if target.is_exact_instance_of::<PyCapsule>() || target.is_exact_instance_of::<Memory>() {
            let blob = self.blob(target, true).map_err(|error| error.in_blob(name));
            return blob.map(Target::from).raise();
        }
        let dtype = target.getattr("dtype")?.extract::<&str>()?.parse().raise()?;
        let shape: Vec<usize> = target.getattr("shape")?.extract()?;
        let identity = target.getattr("identity")?.extract()?;
        let address = target.getattr("address")?.extract()?;
        Target::staged(dtype, &shape, identity, address, Staged(target.clone().unbind())).raise()
    }
}

#[pyclass(frozen, module = "parablob._native")]
pub struct Plan(Mutex<Inner>);

impl Plan {
    fn inner(&self) -> MutexGuard<'_, Inner> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn look<T>(
        &self,
        name: Option<&str>,
        at: impl FnOnce(&Value) -> Option<T>,
    ) -> PyResult<Option<T>> {
        Ok(self.inner().plan.saved(name.map(uncompiled).as_deref()).raise()?.and_then(at))
    }
}

/// The walker's own messages quote a name as Python does, so the plan's do too.
fn quoting(error: Error) -> PyErr {
    let name = parablob::escape(error.blob().unwrap_or_default()).to_string();
    let text = error.to_string().replacen(&format!("\"{name}\""), &format!("'{name}'"), 1);
    exception_saying(&error, text)
}

#[pymethods]
impl Plan {
    #[new]
    #[pyo3(signature = (file, *, key, rename, cast))]
    fn new(
        file: &Bound<'_, File>,
        key: Option<&str>,
        rename: Option<Rename>,
        cast: bool,
    ) -> PyResult<Self> {
        let state = &file.get().checkpoint;
        let plan = interruptible(file.py(), || {
            let mut plan = LoadPlan::with_whole_values(state, is_one_value);
            plan.allow_casts(cast);
            if let Some(key) = key {
                plan.key(key)?;
            }
            if let Some(rename) = rename {
                plan.rename(|name| rename.apply(name))?;
            }
            if plan.names_left("").iter().any(|name| name.contains(COMPILED)) {
                plan.rename(|name| Ok(Some(uncompiled(name))))?;
            }
            Ok(plan)
        })?;
        Ok(Self(Mutex::new(Inner { plan, storages: Storages::default() })))
    }

    /// What is saved under a name: `map`, `list`, `ranks`, `blob`, `value`, or with `None` nothing.
    fn kind(&self, name: Option<&str>) -> PyResult<Option<&'static str>> {
        self.look(name, |value| {
            Some(match value.untagged() {
                Value::Blob(_) => "blob",
                _ if is_one_value(name.unwrap_or_default(), value) => "value",
                Value::Map(_) => "map",
                Value::List(_) => "list",
                Value::PerRank(_) => "ranks",
                _ => "value",
            })
        })
    }

    /// The type and the shape of a blob whose elements are its tensor's.
    fn form(&self, name: &str) -> PyResult<Option<(&'static str, Vec<usize>)>> {
        self.look(Some(name), |mut value| {
            while let Value::Tagged(tag, inner) = value {
                value = Some(&**inner).filter(|_| !tag.starts_with("torch.view:"))?;
            }
            let Value::Blob(blob) = value else { return None };
            Some((blob.dtype().name(), blob.shape().to_vec()))
        })
    }

    /// The keys of a map, or the positions of a list.
    fn keys<'py>(&self, py: Python<'py>, name: Option<&str>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let keys = self.look(name, |value| match value.untagged() {
            Value::Map(map) => Some(Vec::from_iter(map.iter().map(|(key, _)| key.clone()))),
            Value::List(items) | Value::PerRank(items) => {
                Some((0..items.len()).map(Into::into).collect())
            }
            _ => None,
        })?;
        keys.iter().flatten().map(|key| key_object(py, key)).collect()
    }

    fn has_blobs(&self, name: Option<&str>) -> PyResult<bool> {
        let has_any = |value: &Value| Some(!State::from_root(value.clone()).blobs().is_empty());
        Ok(self.look(name, has_any)?.unwrap_or(false))
    }

    fn are_equal(&self, name: Option<&str>, other: Option<&str>) -> PyResult<bool> {
        let first = self.look(name, |value| Some(value.clone()))?;
        Ok(self.look(other, |value| Some(Some(value) == first.as_ref()))?.unwrap_or(false))
    }

    /// With `part`, which is a whole shape and an origin, the target is that box of the blob.
    #[pyo3(signature = (name, target, part = None))]
    fn fill(
        &self,
        name: &str,
        target: &Bound<'_, PyAny>,
        part: Option<(Vec<usize>, Vec<usize>)>,
    ) -> PyResult<()> {
        let (name, inner) = (uncompiled(name), &mut *self.inner());
        let filled = inner.storages.target(target, &name)?;
        let plan = &mut inner.plan;
        // Tied targets may have their saved values compared, which can read through Python.
        let planned = target.py().detach(|| match part {
            Some((whole, origin)) => plan.fill_box(&name, &whole, &origin, filled),
            None => plan.fill(&name, filled),
        });
        planned.map_err(quoting)
    }

    fn fits(&self, name: &str, target: &Bound<'_, PyAny>) -> PyResult<bool> {
        let (name, inner) = (uncompiled(name), &mut *self.inner());
        let target = inner.storages.target(target, &name)?;
        Ok(inner.plan.fits(&name, &target))
    }

    /// Counts a value as loaded, or its name as missing. Returns whether it is there.
    fn claim(&self, name: Option<&str>) -> PyResult<bool> {
        Ok(self.inner().plan.take(name.map(uncompiled).as_deref()).raise()?.is_some())
    }

    /// Reads and decodes a value that is there.
    fn read<'py>(
        &self,
        name: Option<&str>,
        hook: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let value = self.look(name, |value| Some(value.clone()))?;
        let value = value.ok_or_else(|| exception(ErrorKind::Missing, "there is no such name"))?;
        let state = State::from_root(value);
        let loaded = interruptible(hook.py(), || {
            state.load().map_err(|error| error.in_blob(name.unwrap_or_default()))
        })?;
        to_object(loaded.root(), hook)
    }

    fn pass_over(&self, name: Option<&str>) -> PyResult<()> {
        self.inner().plan.pass_over(name.map(uncompiled).as_deref()).raise()
    }

    fn names_left(&self, prefix: &str) -> Vec<String> {
        self.inner().plan.names_left(&uncompiled(prefix)).into_iter().map(String::from).collect()
    }

    fn module_note<'py>(
        &self,
        module: &str,
        hook: &Bound<'py, PyAny>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let note = self.inner().plan.module_note(&uncompiled(module)).cloned();
        note.map(|note| to_object(&note, hook)).transpose()
    }

    /// The missing names, the unused blobs and the unused plain values.
    fn report(&self) -> PyResult<(Vec<String>, Vec<String>, Vec<String>)> {
        let plan = &self.inner().plan;
        let report = plan.report().map_err(quoting)?;
        Ok((report.missing, report.unused, plan.unused_values()))
    }

    fn run(&self, py: Python<'_>) -> PyResult<()> {
        interruptible(py, || self.inner().plan.run())
    }

    /// Tells of what the casts have lost.
    fn warn(&self, py: Python<'_>) -> PyResult<()> {
        let warnings = self.inner().plan.warnings();
        warn(py, &warnings)
    }
}
