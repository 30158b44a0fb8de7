//! Saving a file, and reading an open checkpoint.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::PathBuf;

use parablob::{
    Change, Checkpoint, Format, LazyBlob, OpenOptions, SaveOptions, State, Value, Warning,
    WarningKind,
};
use pyo3::prelude::*;

use crate::buffer::{Bounds, slice};
use crate::errors::{Raise, WarningFields, fields_of, warn};
use crate::from_python::{ChosenLimits, to_state};
use crate::stream::Stream;
use crate::to_python::to_object;
use crate::waiting::{interruptible, progress};

/// The tags that a part of a blob keeps, since they choose its framework.
const ARRAYS: [&str; 3] = ["numpy.ndarray", "numpy.ml_dtypes", "parablob.jax.array"];

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct SaveSettings {
    format: Option<String>,
    metadata: BTreeMap<String, String>,
    compress: bool,
    durable: bool,
    limits: ChosenLimits,
}

#[derive(FromPyObject)]
pub enum Place {
    Path(PathBuf),
    /// A file object, and a name for it.
    Stream(Py<PyAny>, PathBuf),
}

#[pyfunction]
pub fn save(
    object: &Bound<'_, PyAny>,
    hook: &Bound<'_, PyAny>,
    place: Place,
    settings: SaveSettings,
) -> PyResult<()> {
    let SaveSettings { format, metadata, compress, durable, limits } = settings;
    let format = format.as_deref().map(str::parse::<Format>).transpose().raise()?;
    let mut state = to_state(object, hook, limits.0)?;
    *state.metadata_mut() = metadata;
    let progress = progress();
    let options =
        SaveOptions::new().compress(compress).durable(durable).limits(limits.0).progress(&progress);
    let warnings = interruptible(object.py(), || {
        let left_out = match (place, format) {
            (Place::Path(path), None) => return options.save_with_warnings(&state, path),
            (Place::Path(path), Some(format)) => options.export(&state, path, format),
            (Place::Stream(file, _), _) => {
                options.export_to(&state, Stream(file), format.unwrap_or(Format::Pblob))
            }
        }?
        .left_out;
        Ok(warning_of(&left_out))
    })?;
    warn(object.py(), &warnings)
}

pub fn warning_of(left_out: &[String]) -> Vec<Warning> {
    let text = format!("the format cannot hold these, so they are left out: {left_out:?}");
    Vec::from_iter((!left_out.is_empty()).then(|| Warning::new(WarningKind::LeftOut, text)))
}

/// A name, how it differs, and for elements their count, greatest and mean difference.
type Difference = (String, &'static str, (u64, f64, f64));

#[pyfunction]
pub fn diff(a: &Bound<'_, File>, b: &File) -> PyResult<Vec<Difference>> {
    let first = &a.get().checkpoint;
    let found = interruptible(a.py(), || parablob::diff(first, &b.checkpoint))?;
    let described = found.into_iter().map(|difference| {
        let kind = match difference.change {
            Change::Elements { count, max, mean, .. } => {
                return (difference.name, "elements", (count, max, mean));
            }
            Change::Presence if difference.a.is_some() => "removed",
            Change::Presence => "added",
            Change::Form => "form",
            Change::Version => "version",
            _ => "value",
        };
        (difference.name, kind, Default::default())
    });
    Ok(described.collect())
}

#[pyclass(frozen, module = "parablob._native")]
pub struct File {
    pub checkpoint: Checkpoint,
}

impl File {
    fn sliced(&self, name: &str, bounds: Option<Bounds>) -> parablob::Result<Value> {
        let Some(bounds) = bounds else {
            return Ok(match self.checkpoint.value(name)? {
                Value::Tagged(tag, inner) if tag == "parablob.companion" => (**inner).clone(),
                value => value.clone(),
            });
        };
        let slice = slice(&self.checkpoint.get(name)?, bounds)?;
        Ok(match self.checkpoint.value(name)? {
            Value::Tagged(tag, _) if ARRAYS.contains(&&tag[..]) => Value::tagged(tag, slice),
            _ => slice.into(),
        })
    }
}

#[pymethods]
impl File {
    #[new]
    #[pyo3(signature = (place, *, format, verify, mmap, limits))]
    fn new(
        py: Python<'_>,
        place: Place,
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
        let checkpoint = interruptible(py, || match place {
            // SAFETY: `load` passes on to its caller the rule that a mapped file must not change.
            Place::Path(path) if mmap => unsafe { options.open_mapped(path) },
            Place::Path(path) => options.open(path),
            Place::Stream(file, name) => options.open_reader(Stream(file), name),
        })?;
        Ok(Self { checkpoint })
    }

    #[getter]
    fn path(&self) -> &OsStr {
        self.checkpoint.path().as_os_str()
    }

    #[getter]
    fn step(&self) -> Option<u64> {
        self.checkpoint.step()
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
    fn warnings(&self) -> Vec<WarningFields> {
        self.checkpoint.warnings().iter().map(fields_of).collect()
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

    /// Verifies every `shares`th blob, from the one at `share` on.
    fn check(&self, py: Python<'_>, share: usize, shares: usize) -> PyResult<()> {
        let blobs = self.checkpoint.blobs().into_iter().skip(share).step_by(shares);
        interruptible(py, || {
            State::from_root(Vec::from_iter(blobs.map(|(_, blob)| blob.clone()))).check()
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
}
