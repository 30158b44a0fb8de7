//! Saving a file, and reading an open checkpoint.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;

use parablob::{Checkpoint, Format, LazyBlob, Limits, OpenOptions, SaveOptions, State, Value};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::errors::Raise;
use crate::from_python::{ChosenLimits, Encoder, to_state};
use crate::to_python::to_object;
use crate::waiting::{interruptible, progress};

#[derive(FromPyObject)]
pub struct SaveSettings {
    format: Option<String>,
    metadata: BTreeMap<String, String>,
    compress: bool,
    durable: bool,
    limits: ChosenLimits,
}

/// Returns the warnings.
#[pyfunction]
pub fn save(
    object: &Bound<'_, PyAny>,
    hook: &Bound<'_, PyAny>,
    path: PathBuf,
    settings: SaveSettings,
) -> PyResult<Vec<String>> {
    let SaveSettings { format, metadata, compress, durable, limits } = settings;
    let format = format.as_deref().map(str::parse::<Format>).transpose().raise()?;
    let mut state = to_state(object, hook, limits.0)?;
    *state.metadata_mut() = metadata;
    let progress = progress();
    let options =
        SaveOptions::new().compress(compress).durable(durable).limits(limits.0).progress(&progress);
    interruptible(object.py(), || {
        let Some(format) = format else { return options.save_with_warnings(&state, path) };
        let left_out = options.export(&state, path, format)?.left_out;
        let warning = || format!("{format} cannot hold these, so they are left out: {left_out:?}");
        Ok(Vec::from_iter((!left_out.is_empty()).then(warning)))
    })
}

/// A box, as a start and an end on each of the first axes.
type Bounds = Vec<(usize, usize)>;

#[pyclass(frozen, module = "parablob._native")]
pub struct File {
    checkpoint: Checkpoint,
}

impl File {
    pub fn from_checkpoint(checkpoint: Checkpoint) -> Self {
        Self { checkpoint }
    }

    fn sliced(&self, name: &str, bounds: Option<Bounds>) -> parablob::Result<Value> {
        let Some(bounds) = bounds else { return self.checkpoint.value(name).cloned() };
        let ranges: Vec<Range<_>> = bounds.into_iter().map(|(start, end)| start..end).collect();
        let slice = self.checkpoint.get::<LazyBlob>(name)?.slice(&ranges)?;
        Ok(match self.checkpoint.value(name)? {
            Value::Tagged(tag, _) if tag == "numpy.ndarray" => Value::tagged(tag, slice),
            _ => slice.into(),
        })
    }
}

#[pymethods]
impl File {
    #[new]
    #[pyo3(signature = (path, *, format, verify, mmap, limits))]
    fn new(
        py: Python<'_>,
        path: PathBuf,
        format: Option<&str>,
        verify: bool,
        mmap: bool,
        limits: ChosenLimits,
    ) -> PyResult<Self> {
        let format = format.map(str::parse).transpose().raise()?;
        let progress = progress();
        let options = format.into_iter().fold(
            OpenOptions::new().verify(verify).limits(limits.0).progress(&progress),
            OpenOptions::format,
        );
        let opened = py.detach(|| {
            if mmap {
                // SAFETY: `load` passes on to its caller the rule that a mapped file must not change.
                unsafe { options.open_mapped(path) }
            } else {
                options.open(path)
            }
        });
        Ok(Self { checkpoint: opened.raise()? })
    }

    #[getter]
    fn format(&self) -> &'static str {
        self.checkpoint.format().name()
    }

    #[getter]
    fn metadata(&self) -> &BTreeMap<String, String> {
        self.checkpoint.metadata()
    }

    #[getter]
    fn warnings(&self) -> Vec<String> {
        self.checkpoint
            .warnings()
            .iter()
            .map(|warning| parablob::escape(warning).to_string())
            .collect()
    }

    /// The flat names of the tensors, then those of the plain values.
    fn names(&self) -> Vec<String> {
        let blobs = self.checkpoint.blobs().into_iter().map(|(name, _)| name);
        blobs.chain(self.checkpoint.plain_values().into_iter().map(|(name, _)| name)).collect()
    }

    fn __contains__(&self, name: &str) -> bool {
        self.checkpoint.value(name).is_ok()
    }

    fn describe(&self, name: &str) -> PyResult<(&'static str, Vec<usize>)> {
        self.checkpoint
            .get::<LazyBlob>(name)
            .map(|blob| (blob.dtype().name(), blob.shape().to_vec()))
            .raise()
    }

    /// The number of ranks, if this is a value per rank.
    fn ranks(&self, name: &str) -> PyResult<Option<usize>> {
        Ok(if let Value::PerRank(values) = self.checkpoint.value(name).raise()? {
            Some(values.len())
        } else {
            None
        })
    }

    /// After an interruption, this file can read nothing more.
    fn load<'py>(&self, hook: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        to_object(interruptible(hook.py(), || self.checkpoint.load())?.root(), hook)
    }

    fn read<'py>(
        &self,
        hook: &Bound<'py, PyAny>,
        name: &str,
        bounds: Option<Bounds>,
    ) -> PyResult<Bound<'py, PyAny>> {
        to_object(
            hook.py()
                .detach(|| State::from_root(self.sliced(name, bounds)?).load())
                .raise()?
                .root(),
            hook,
        )
    }

    /// Fills tensors by name. Returns the names that are missing, and those that are unused.
    #[pyo3(signature = (targets, *, strict))]
    fn load_into<'py>(
        &self,
        py: Python<'py>,
        targets: Vec<(String, Bound<'py, PyCapsule>)>,
        strict: bool,
    ) -> PyResult<(Vec<String>, Vec<String>)> {
        let none = py.None().into_bound(py);
        let mut encoder = Encoder::new(&none, Limits::default());
        let blobs =
            targets.into_iter().map(|(name, capsule)| Ok((name, encoder.blob(&capsule, true)?)));
        let mut blobs = blobs.collect::<parablob::Result<Vec<_>>>().raise()?;
        let targets = blobs.iter_mut().map(|(name, blob)| (&*name, blob));
        let report = interruptible(py, || {
            if strict {
                self.checkpoint.load_into(targets).map(|()| Default::default())
            } else {
                self.checkpoint.load_matching(targets)
            }
        });
        report.map(|report| (report.missing, report.unused))
    }

    /// Fills each tensor with a box of a saved one, all in one parallel pass.
    fn load_boxes<'py>(
        &self,
        py: Python<'py>,
        targets: Vec<(String, Bounds, Bound<'py, PyCapsule>)>,
    ) -> PyResult<()> {
        let none = py.None().into_bound(py);
        let mut encoder = Encoder::new(&none, Limits::default());
        let mut boxes = State::new();
        let mut blobs = Vec::new();
        for (name, bounds, capsule) in targets {
            let label = if boxes.value(&name).is_ok() {
                format!("{name}#{}", blobs.len())
            } else {
                name.clone()
            };
            self.sliced(&name, Some(bounds))
                .and_then(|slice| boxes.insert(&label, slice))
                .raise()?;
            blobs.push((label, encoder.blob(&capsule, true).raise()?));
        }
        interruptible(py, || boxes.load_into(blobs.iter_mut().map(|(name, blob)| (&*name, blob))))
    }
}
