//! A tagged value that Python has no type for.

use pyo3::exceptions::PyAttributeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyIterator};

/// A value under a type name. A name that nothing is registered for loads as one of these.
///
/// The value's items can be read through it, and a dict's entries as attributes too.
#[pyclass(frozen, get_all, module = "parablob")]
pub struct Tagged {
    pub tag: String,
    pub value: Py<PyAny>,
}

#[pymethods]
impl Tagged {
    #[new]
    fn new(tag: String, value: Py<PyAny>) -> Self {
        Self { tag, value }
    }

    fn __eq__(&self, other: &Bound<'_, Self>) -> PyResult<bool> {
        Ok(self.tag == other.get().tag && self.value.bind(other.py()).eq(&other.get().value)?)
    }

    fn __hash__(&self, py: Python<'_>) -> PyResult<isize> {
        (&self.tag).into_pyobject(py)?.hash()
    }

    fn __getnewargs__(&self) -> (&str, &Py<PyAny>) {
        (&self.tag, &self.value)
    }

    fn __getattr__<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
        // A file must not answer for a protocol, such as `__deepcopy__`.
        let entries = self.value.bind(py).cast::<PyDict>().ok().filter(|_| !name.starts_with("__"));
        let entry = entries.map(|entries| entries.get_item(name)).transpose()?.flatten();
        entry.ok_or_else(|| {
            PyAttributeError::new_err(format!(
                "the saved {:?} has no {name:?}; parablob.register brings back its class",
                self.tag
            ))
        })
    }

    fn __getitem__<'py>(&self, key: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.value.bind(key.py()).get_item(key)
    }

    fn __iter__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyIterator>> {
        self.value.bind(py).try_iter()
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        Ok(format!("Tagged({:?}, {})", self.tag, self.value.bind(py).repr()?))
    }
}
