//! A state tree to Python objects. A hook makes the tensors and the tagged values.

use std::collections::HashMap;

use parablob::{ErrorKind, Key, LazyBlob, Value};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyInt, PyList, PyTuple};

use crate::buffer::Buffer;
use crate::errors::{Raise, exception};
use crate::from_python::{PER_RANK, TUPLE, signed};

struct Decoder<'a, 'py> {
    /// Called with a tag, or `None` for a bare blob, and what is under it.
    hook: &'a Bound<'py, PyAny>,
    /// Tied blobs of one shape and type come back as one object.
    tensors: HashMap<u128, Vec<(&'a Value, Bound<'py, PyAny>)>>,
    prepared: Prepared,
}

/// The buffers that stand for some blobs of one tree, by the blobs' addresses in it.
#[derive(Default)]
pub struct Prepared(HashMap<*const LazyBlob, Buffer>);

impl Prepared {
    pub fn insert(&mut self, blob: &LazyBlob, buffer: Buffer) {
        self.0.insert(blob, buffer);
    }

    fn take(&mut self, blob: &LazyBlob) -> Buffer {
        self.0.remove(&std::ptr::from_ref(blob)).unwrap_or_else(|| blob.clone().into())
    }
}

pub fn to_object<'py>(value: &Value, hook: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    to_object_with(value, hook, Prepared::default())
}

pub fn to_object_with<'py>(
    value: &Value,
    hook: &Bound<'py, PyAny>,
    prepared: Prepared,
) -> PyResult<Bound<'py, PyAny>> {
    Decoder { hook, tensors: HashMap::new(), prepared }.object(value)
}

impl<'a, 'py> Decoder<'a, 'py> {
    fn object(&mut self, value: &'a Value) -> PyResult<Bound<'py, PyAny>> {
        let Value::Blob(blob) = value.untagged() else { return self.convert(value) };
        if let Some((_, object)) = self
            .tensors
            .get(&blob.storage_id())
            .and_then(|forms| forms.iter().find(|(first, _)| *first == value))
        {
            return Ok(object.clone());
        }
        let object = self.convert(value)?;
        self.tensors.entry(blob.storage_id()).or_default().push((value, object.clone()));
        Ok(object)
    }

    fn convert(&mut self, value: &'a Value) -> PyResult<Bound<'py, PyAny>> {
        let py = self.hook.py();
        match value {
            Value::Blob(blob) => self.hook.call1((py.None(), self.prepared.take(blob))),
            Value::List(items) => PyList::new(py, self.items(items)?)?.into_bound_py_any(py),
            Value::PerRank(items) => self.hook.call1((PER_RANK, self.items(items)?)),
            Value::Map(map) => {
                let dict = PyDict::new(py);
                map.iter().try_for_each(|(key, item)| {
                    dict.set_item(key_object(py, key)?, self.object(item)?)
                })?;
                if dict.len() < map.len() {
                    return Err(exception(
                        ErrorKind::Unsupported,
                        "a map has keys that Python takes for the same, such as 1 and True",
                    ));
                }
                dict.into_bound_py_any(py)
            }
            Value::Tagged(tag, inner) => match &**inner {
                Value::List(items) if tag == TUPLE => {
                    PyTuple::new(py, self.items(items)?)?.into_bound_py_any(py)
                }
                // The tag may choose the framework.
                Value::Blob(blob) => self.hook.call1((tag, self.prepared.take(blob))),
                inner => self.hook.call1((tag, self.convert(inner)?)),
            },
            scalar => key_object(py, &scalar.clone().try_into().raise()?),
        }
    }

    fn items(&mut self, items: &'a [Value]) -> PyResult<Vec<Bound<'py, PyAny>>> {
        items.iter().map(|item| self.object(item)).collect()
    }
}

pub fn key_object<'py>(py: Python<'py>, key: &Key) -> PyResult<Bound<'py, PyAny>> {
    match key {
        Key::Str(text) => text.into_bound_py_any(py),
        Key::Null => Ok(py.None().into_bound(py)),
        Key::Bool(flag) => flag.into_bound_py_any(py),
        Key::Float(float) => float.into_bound_py_any(py),
        Key::Bytes(bytes) => PyBytes::new(py, bytes).into_bound_py_any(py),
        Key::Int(int) => match int.to::<i64>() {
            Some(small) => small.into_bound_py_any(py),
            None => py.get_type::<PyInt>().call_method(
                "from_bytes",
                (PyBytes::new(py, &int.to_le_bytes()), "little"),
                Some(&signed(py)?),
            ),
        },
        Key::List(keys) => PyTuple::new(
            py,
            keys.iter().map(|key| key_object(py, key)).collect::<PyResult<Vec<_>>>()?,
        )?
        .into_bound_py_any(py),
        _ => Err(exception(ErrorKind::TooNew, "a key's kind needs a later release")),
    }
}
