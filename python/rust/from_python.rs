//! Python objects to a state tree. Built-in types are handled here, and all others by a hook.

use std::collections::HashMap;

use parablob::{
    AnyBlob, DType, Error, ErrorKind, Int, Key, LazyBlob, Limits, Map, State, Value, escape,
};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyCapsule, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};

use crate::buffer::{Buffer, with_strides};
use crate::dlpack::Borrowed;
use crate::errors::{Raise, exception_saying, to_error};
use crate::tagged::Tagged;

pub const TUPLE: &str = "tuple";
/// These two are kinds of value in a file, and tags only on their way to and from Python.
pub const PER_RANK: &str = "parablob.per_rank";
const OWN: &str = "parablob.own";

/// One rank's boxes of a tensor: the whole shape, and each box's origin and values.
#[pyclass(frozen, module = "parablob._native")]
pub struct Boxes {
    shape: Vec<usize>,
    boxes: Vec<(Vec<usize>, Py<PyAny>)>,
}

#[pymethods]
impl Boxes {
    #[new]
    fn new(shape: Vec<usize>, boxes: Vec<(Vec<usize>, Py<PyAny>)>) -> Self {
        Self { shape, boxes }
    }
}

/// Row-major values that a framework lends. `strides` are those that their owner has for them, and
/// `dtype` is their type where DLPack was told another of its width. `is_steady` is the promise of a
/// save with `overlap`.
#[pyclass(frozen, module = "parablob._native")]
pub struct Memory {
    values: Py<PyCapsule>,
    strides: Option<Vec<usize>>,
    dtype: Option<DType>,
    is_steady: bool,
}

#[pymethods]
impl Memory {
    #[new]
    #[pyo3(signature = (values, strides = None, dtype = None, *, is_steady = false))]
    fn new(
        values: Py<PyCapsule>,
        strides: Option<Vec<usize>>,
        dtype: Option<&str>,
        is_steady: bool,
    ) -> PyResult<Self> {
        Ok(Self { values, strides, dtype: dtype.map(str::parse).transpose().raise()?, is_steady })
    }
}

/// A failure, and the path to it from the inside out.
struct Failure {
    cause: Result<Error, PyErr>,
    path: Vec<String>,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { cause: Ok(error), path: Vec::new() }
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self { cause: Err(error), path: Vec::new() }
    }
}

impl Failure {
    fn under(mut self, part: impl ToString) -> Self {
        self.path.push(part.to_string());
        self
    }

    fn into_exception(mut self, py: Python<'_>) -> PyErr {
        self.path.reverse();
        let name = self.path.join(".");
        let place =
            if name.is_empty() { "the root".into() } else { format!("\"{}\"", escape(&name)) };
        let located = |error: Error| {
            exception_saying(&error.clone().in_blob(&name), format!("{place}: {error}"))
        };
        match self.cause {
            Ok(error) => located(error),
            Err(cause) if cause.is_instance_of::<PyException>(py) => {
                let kind = to_error(py, &cause).kind();
                // Our own exceptions keep their kinds, and any other says that it cannot be saved.
                let kind = if kind == ErrorKind::Io { ErrorKind::Unsupported } else { kind };
                let raised = located(Error::new(kind, cause.value(py).to_string()));
                raised.set_cause(py, Some(cause));
                raised
            }
            Err(interruption) => interruption,
        }
    }
}

/// Tensors over the same bytes are tied. Each blob keeps its tensor, and so its address, alive.
#[derive(Default)]
pub struct Storages(HashMap<(usize, DType, usize), AnyBlob>);

impl Storages {
    /// A blob over a capsule, or over a [`Memory`].
    pub fn blob(
        &mut self,
        object: &Bound<'_, PyAny>,
        must_be_writable: bool,
    ) -> parablob::Result<AnyBlob> {
        let (capsule, dtype) = match (object.cast_exact::<Memory>(), object.cast_exact()) {
            (Ok(memory), _) => (memory.get().values.bind(object.py()), memory.get().dtype),
            (_, Ok(capsule)) => (capsule, None),
            _ => return Err(Error::new(ErrorKind::InvalidInput, "this is not lent memory")),
        };
        let tensor = Borrowed::from_capsule(capsule)?.retyped(dtype)?;
        if must_be_writable && !tensor.is_writable {
            return Err(Error::new(ErrorKind::InvalidInput, "the array is read-only"));
        }
        let key = (tensor.start.addr(), tensor.dtype, tensor.shape.iter().product());
        if let Some(first) = self.0.get(&key).filter(|first| first.size() > 0) {
            let mut tied = first.alias();
            return tied.reshape(&tensor.shape).map(|()| tied);
        }
        tensor.into_blob(capsule).inspect(|blob| drop(self.0.insert(key, blob.alias())))
    }
}

struct Converter<'a, 'py> {
    hook: &'a Bound<'py, PyAny>,
    /// The objects that are being converted, by address.
    open: Vec<usize>,
    storages: Storages,
    limits: Limits,
    /// Counted before anything is copied, since running out of memory would end the process.
    entries: usize,
    index_bytes: usize,
}

pub fn to_state(
    object: &Bound<'_, PyAny>,
    hook: &Bound<'_, PyAny>,
    limits: Limits,
) -> PyResult<State> {
    let root = Converter::new(hook, limits).value(object);
    let root = root.map_err(|failure| failure.into_exception(object.py()))?;
    // A `state_dict` may itself have queued work on a GPU, so this comes after all of them.
    hook.call_method0("finish")?;
    Ok(State::from_root(root))
}

impl<'a, 'py> Converter<'a, 'py> {
    fn new(hook: &'a Bound<'py, PyAny>, limits: Limits) -> Self {
        Self {
            hook,
            open: Vec::new(),
            storages: Storages::default(),
            limits,
            entries: 0,
            index_bytes: 0,
        }
    }

    /// Counts the items of a container, or the length of a string, that is about to be converted.
    fn count(&mut self, entries: usize, bytes: usize) -> parablob::Result<()> {
        self.entries += entries;
        self.index_bytes += bytes;
        let Limits { entries, index_bytes, .. } = self.limits;
        let message = if self.entries > entries {
            format!(
                "the number of values is past the entries limit of {entries}; an array holds any number"
            )
        } else if self.index_bytes > index_bytes {
            format!(
                "the strings and bytes are past the index_bytes limit of {index_bytes}; an array holds any amount"
            )
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Limit, message))
    }

    fn value(&mut self, object: &Bound<'py, PyAny>) -> Result<Value, Failure> {
        self.count(0, text_length(object)?)?;
        if let Some(scalar) = scalar(object)? {
            return Ok(scalar.into());
        } else if self.open.contains(&object.as_ptr().addr()) {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "there is a cycle: this object contains itself",
            )
            .into());
        } else if self.open.len() > self.limits.nesting.saturating_mul(2) {
            return Err(
                Error::new(ErrorKind::Limit, "the tree is deeper than the nesting limit").into()
            );
        }
        self.open.push(object.as_ptr().addr());
        let value = self.container(object);
        self.open.pop();
        value
    }

    fn container(&mut self, object: &Bound<'py, PyAny>) -> Result<Value, Failure> {
        Ok(if object.is_exact_instance_of::<PyCapsule>() {
            self.storages.blob(object, false)?.into()
        } else if let Ok(dict) = object.cast_exact::<PyDict>() {
            self.map(dict)?
        } else if let Ok(list) = object.cast_exact::<PyList>() {
            Value::List(self.items(list.iter())?)
        } else if let Ok(tuple) = object.cast_exact::<PyTuple>() {
            Value::tagged(TUPLE, self.items(tuple.iter())?)
        } else if let Ok(tagged) = object.cast_exact::<Tagged>() {
            match (&tagged.get().tag[..], self.value(tagged.get().value.bind(object.py()))?) {
                (PER_RANK, Value::List(items)) => Value::PerRank(items),
                (OWN, value) => Value::of_this_rank(value),
                (tag, value) => Value::tagged(tag, value),
            }
        } else if let Ok(memory) = object.cast_exact::<Memory>() {
            let blob = LazyBlob::from(&self.storages.blob(object, false)?);
            let blob = if memory.get().is_steady { blob.steady() } else { blob };
            with_strides(blob, &memory.get().strides).into()
        } else if let Ok(buffer) = object.cast_exact::<Buffer>() {
            buffer.get().blob.clone().into()
        } else if let Ok(boxes) = object.cast_exact::<Boxes>() {
            let mut blobs = Vec::<(_, LazyBlob)>::new();
            for (origin, tensor) in &boxes.get().boxes {
                blobs.push((
                    origin,
                    parablob::FromValue::from_value(&self.value(tensor.bind(object.py()))?)?,
                ));
            }
            Value::boxes(&boxes.get().shape, blobs)?
        } else {
            self.value(&self.hook.call1((object,))?)?
        })
    }

    fn map(&mut self, dict: &Bound<'py, PyDict>) -> Result<Value, Failure> {
        self.count(dict.len(), 0)?;
        // A copy, since a hook may let another thread change the dict.
        let entries = dict.copy()?;
        let mut keys = Vec::with_capacity(entries.len());
        for (key, _) in entries.iter() {
            self.count(0, text_length(&key)?)?;
            match key_of(&key, 0)? {
                Some(key) => keys.push(key),
                // The hook has a form for dicts with other keys.
                None => return self.value(&self.hook.call1((entries,))?),
            }
        }
        let mut map = Map::new();
        for (key, (_, item)) in keys.into_iter().zip(entries.iter()) {
            let value = self.value(&item).map_err(|failure| failure.under(&key))?;
            map.insert(key, value)?;
        }
        Ok(map.into())
    }

    fn items(
        &mut self,
        items: impl ExactSizeIterator<Item = Bound<'py, PyAny>>,
    ) -> Result<Vec<Value>, Failure> {
        self.count(items.len(), 0)?;
        let mut values = Vec::new();
        values
            .try_reserve_exact(items.len())
            .map_err(|cause| Error::new(ErrorKind::OutOfMemory, cause.to_string()))?;
        for (at, item) in items.enumerate() {
            values.push(self.value(&item).map_err(|failure| failure.under(at))?);
        }
        Ok(values)
    }
}

/// The least that a string or bytes add to the index.
fn text_length(object: &Bound<'_, PyAny>) -> PyResult<usize> {
    let is_text =
        object.is_exact_instance_of::<PyString>() || object.is_exact_instance_of::<PyBytes>();
    if is_text { object.len() } else { Ok(0) }
}

/// Only the exact types, since a subclass would come back as its base.
fn scalar(object: &Bound<'_, PyAny>) -> PyResult<Option<Key>> {
    Ok(Some(if let Ok(text) = object.cast_exact::<PyString>() {
        // A lone surrogate is not UTF-8.
        let Ok(text) = text.to_str() else { return Ok(None) };
        Key::Str(text.into())
    } else if object.is_none() {
        Key::Null
    } else if let Ok(flag) = object.cast_exact::<PyBool>() {
        Key::Bool(flag.is_true())
    } else if let Ok(float) = object.cast_exact::<PyFloat>() {
        Key::Float(float.value())
    } else if let Ok(bytes) = object.cast_exact::<PyBytes>() {
        Key::Bytes(bytes.as_bytes().into())
    } else if !object.is_exact_instance_of::<PyInt>() {
        return Ok(None);
    } else if let Ok(small) = object.extract::<i64>() {
        small.into()
    } else {
        let length = object.call_method0("bit_length")?.extract::<usize>()? / 8 + 1;
        let bytes =
            object.call_method("to_bytes", (length, "little"), Some(&signed(object.py())?))?;
        Key::Int(Int::from_le_bytes(bytes.extract()?))
    }))
}

pub fn signed(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    pyo3::types::IntoPyDict::into_py_dict([("signed", true)], py)
}

fn is_numpy_scalar(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    Ok(object.is_instance(&object.py().import("numpy")?.getattr("generic")?)?
        && "biufSU".contains(&object.getattr("dtype")?.getattr("kind")?.extract::<String>()?))
}

/// `None` for an object that a map cannot have as a key.
fn key_of(object: &Bound<'_, PyAny>, depth: usize) -> PyResult<Option<Key>> {
    match (scalar(object)?, object.cast_exact::<PyTuple>()) {
        (Some(key), _) => Ok(Some(key)),
        _ if depth >= Limits::default().nesting => Ok(None),
        (_, Ok(tuple)) => {
            let keys = tuple.iter().map(|item| key_of(&item, depth + 1));
            Ok(keys.collect::<PyResult<Option<_>>>()?.map(Key::List))
        }
        // NumPy's scalars are the same keys as the Python values that they equal.
        _ if is_numpy_scalar(object)? => key_of(&object.call_method0("item")?, depth + 1),
        _ => Ok(None),
    }
}

/// A key as it appears in a flat name.
#[pyfunction]
pub fn flat_part(key: &Bound<'_, PyAny>) -> PyResult<String> {
    let found = key_of(key, 0)?.map(|key| key.to_string());
    let message = || format!("the key {key:?} cannot be part of a flat name");
    found.ok_or_else(|| Error::new(ErrorKind::Unsupported, message())).raise()
}
