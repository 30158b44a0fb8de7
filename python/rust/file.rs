//! Saving a file, and reading an open checkpoint.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::PathBuf;

use parablob::{
    Change, Checkpoint, Error, ErrorKind, Format, LazyBlob, OpenOptions, SaveOptions, State, Value,
};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::buffer::{Bounds, slice};
use crate::errors::{Raise, WarningFields, fields_of, warn};
use crate::from_python::to_state;
use crate::placing;
use crate::settings::{self, Arguments};
use crate::stream::PathOrFile;
use crate::waiting::{interruptible, progress};

/// The tags that a part of a blob keeps, since they choose its framework.
const ARRAYS: [&str; 3] = ["numpy.ndarray", "numpy.ml_dtypes", "parablob.jax.array"];

#[pyfunction]
#[pyo3(signature = (object, hook, place, **named))]
pub fn save(
    object: &Bound<'_, PyAny>,
    hook: &Bound<'_, PyAny>,
    place: &Bound<'_, PyAny>,
    named: Option<Bound<'_, PyDict>>,
) -> PyResult<()> {
    let named = named.unwrap_or_else(|| PyDict::new(object.py()));
    let (named, place) = (Arguments(&named), PathOrFile::new(place, "write")?);
    let format = named.any("format")?.extract::<Option<String>>()?;
    let format = format.as_deref().map(str::parse::<Format>).transpose().raise()?;
    let mut state = to_state(object, hook, named.limits()?)?;
    *state.metadata_mut() = settings::metadata(&named.any("metadata")?)?;
    let options = SaveOptions::new()
        .compress(named.flag("compress")?)
        .durable(named.flag("durable")?)
        .limits(named.limits()?)
        .threads(named.threads()?)
        .progress(&progress());
    let warnings = interruptible(object.py(), || match (place, format) {
        (PathOrFile::Path(path), None) => options.save_with_warnings(&state, path),
        (PathOrFile::Path(path), Some(format)) => {
            Ok(options.export(&state, path, format)?.warnings)
        }
        (PathOrFile::File(file, _), Some(format)) => {
            Ok(options.export_to(&state, file, format)?.warnings)
        }
        (PathOrFile::File(file, name), None) => options.save_to(&state, file, &name),
    })?;
    warn(object.py(), &warnings)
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
            // `subtree` alone would also take a prefix of flat names, which is no key here.
            self.checkpoint.value(name)?;
            return Ok(self.checkpoint.subtree(name)?.into());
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
    #[pyo3(signature = (place, *, format = None, verify = true, mmap = false, limits = None, threads = None))]
    fn new(
        place: &Bound<'_, PyAny>,
        format: Option<&str>,
        verify: bool,
        mmap: bool,
        limits: Option<Bound<'_, PyAny>>,
        threads: Option<Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let (py, place) = (place.py(), PathOrFile::new(place, "read")?);
        let mut options = OpenOptions::new().verify(verify).progress(&progress());
        if let Some(limits) = limits {
            options = options.limits(settings::limits(&limits)?);
        }
        if let Some(threads) = threads {
            options = options.threads(settings::whole_number(&threads, "threads")? as usize);
        }
        if let Some(format) = format {
            options = options.format(format.parse().raise()?);
        }
        let needs_a_copy = matches!(&place, PathOrFile::File(file, _) if !file.seeks_quickly(py)?);
        let checkpoint = interruptible(py, || match place {
            // SAFETY: `load` passes on to its caller the rule that a mapped file must not change.
            PathOrFile::Path(path) if mmap => unsafe { options.open_mapped(path) },
            PathOrFile::Path(path) => options.open(path),
            PathOrFile::File(file, name) if needs_a_copy => {
                let failed = |cause| Error::new(ErrorKind::Io, format!("cannot copy it: {cause}"));
                let copy = file.spooled().map_err(|cause| failed(cause).in_file(&name))?;
                options.open_reader(copy, name)
            }
            PathOrFile::File(file, name) => options.open_reader(file, name),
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

    /// Writes a Trainer's step as a model's folder, or only its small files.
    #[pyo3(signature = (folder, *, with_weights))]
    fn write_model(&self, py: Python<'_>, folder: PathBuf, with_weights: bool) -> PyResult<()> {
        let options = SaveOptions::new().durable(false).progress(&progress());
        let warnings = interruptible(py, || {
            if with_weights {
                return self.checkpoint.write_model_folder(folder, None, None, &options);
            }
            self.checkpoint.write_model_files(folder, &options).map(|()| Vec::new())
        })?;
        warn(py, &warnings)
    }

    /// Verifies every `shares`th blob, from the one at `share` on.
    fn check(&self, py: Python<'_>, share: usize, shares: usize) -> PyResult<()> {
        let blobs = self.checkpoint.blobs().into_iter().skip(share).step_by(shares);
        interruptible(py, || {
            State::from_root(Vec::from_iter(blobs.map(|(_, blob)| blob.clone()))).check()
        })
    }

    fn companion_names(&self) -> Vec<String> {
        self.checkpoint.companion_names()
    }

    /// After an interruption, this file can read nothing more.
    fn load<'py>(&self, hook: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        placing::load(&self.checkpoint, None, hook)
    }

    fn load_without_companions<'py>(
        &self,
        hook: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        placing::load(&self.checkpoint.without_companions(), None, hook)
    }

    /// The part that `key` picks, as it does for a load into targets.
    fn load_part<'py>(&self, hook: &Bound<'py, PyAny>, key: &str) -> PyResult<Bound<'py, PyAny>> {
        placing::load(&self.checkpoint.subtree(key).raise()?, Some(key), hook)
    }

    fn read<'py>(
        &self,
        hook: &Bound<'py, PyAny>,
        name: &str,
        bounds: Option<Bounds>,
    ) -> PyResult<Bound<'py, PyAny>> {
        placing::load(&State::from_root(self.sliced(name, bounds).raise()?), Some(name), hook)
    }
}
