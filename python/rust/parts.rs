//! One rank's part of a step. The package carries the messages between the ranks.

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::errors::Raise;

/// A state, or why its snapshot could not be taken.
#[pyclass(frozen, module = "parablob._native")]
pub struct Part(pub parablob::Result<parablob::State>);

impl Part {
    pub fn get(&self) -> parablob::Result<parablob::Part> {
        self.0.clone().map(Into::into)
    }
}

#[pymethods]
impl Part {
    fn offer(&self) -> PyResult<Vec<u8>> {
        self.get().and_then(|part| part.offer()).raise()
    }

    #[staticmethod]
    fn divide(offers: Vec<PyBackedBytes>) -> PyResult<Vec<Vec<u8>>> {
        parablob::Part::divide(&offers).raise()
    }
}
