//! A blob as Python holds it: loaded, or computed as it is saved.

use std::ops::Range;

use dlpark::ffi::{DLDeviceType, DLManagedTensor, DLManagedTensorVersioned};
use parablob::{DType, Error, ErrorKind, LazyBlob};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};

use crate::dlpack::{Borrowed, export};
use crate::errors::Raise;
use crate::waiting::call_back;

/// A box, as a start and an end on each of the first axes.
pub type Bounds = Vec<(usize, usize)>;

pub fn slice(blob: &LazyBlob, bounds: Bounds) -> parablob::Result<LazyBlob> {
    blob.slice(&Vec::<Range<_>>::from_iter(bounds.into_iter().map(|(start, end)| start..end)))
}

/// The few boxes that make up a range of row-major positions, in order.
#[pyfunction]
pub fn boxes(shape: Vec<usize>, start: usize, stop: usize) -> Vec<Bounds> {
    let mut found = Vec::new();
    let mut at = start;
    while at < stop {
        // A box is whole rows of the outermost axis on which a row starts here and fits.
        let mut bounds = Bounds::new();
        let mut row: usize = shape.iter().product();
        let mut count = row;
        for &length in shape.iter().filter(|_| stop - start < shape.iter().product()) {
            row /= length;
            let index = at / row % length;
            let rows =
                if at.is_multiple_of(row) { (length - index).min((stop - at) / row) } else { 0 };
            bounds.push((index, index + rows.max(1)));
            count = rows * row;
            if rows > 0 {
                break;
            }
        }
        found.push(bounds);
        at += count;
    }
    found
}

pub fn with_strides(mut blob: LazyBlob, strides: &Option<Vec<usize>>) -> LazyBlob {
    if let Some(strides) = strides {
        // A view with gaps or repeats comes back row-major.
        drop(blob.set_strides(strides));
    }
    blob
}

/// Row-major values, which a framework takes over through DLPack.
#[pyclass(frozen, module = "parablob._native")]
pub struct Buffer {
    pub blob: LazyBlob,
    /// The type that DLPack exports.
    exported_as: DType,
    /// A tensor on an accelerator that holds the values already.
    #[pyo3(get)]
    tensor: Option<Py<PyAny>>,
}

impl Buffer {
    pub fn placed(blob: LazyBlob, tensor: Py<PyAny>) -> Self {
        Self { tensor: Some(tensor), ..blob.into() }
    }
}

impl From<LazyBlob> for Buffer {
    fn from(blob: LazyBlob) -> Self {
        Self { exported_as: blob.dtype(), blob, tensor: None }
    }
}

fn copy_from(capsule: &Bound<'_, PyCapsule>, to: &mut [u8]) -> parablob::Result<()> {
    let part = Borrowed::from_capsule(capsule)?.into_blob(capsule)?;
    if part.size() != to.len() {
        return Err(Error::new(ErrorKind::Mismatch, "the tensor changed size during the save"));
    }
    capsule.py().detach(|| part.cpu_data().map(|bytes| to.copy_from_slice(&bytes)))
}

#[pymethods]
impl Buffer {
    /// Values that `read` gives as a capsule, for a range of bytes, on any thread.
    #[staticmethod]
    fn computed(
        dtype: &str,
        shape: Vec<usize>,
        strides: Option<Vec<usize>>,
        read: Py<PyAny>,
    ) -> PyResult<Self> {
        let fill = move |start: usize, to: &mut [u8]| {
            call_back(|py| {
                let part = read.bind(py).call1((start, start + to.len()))?;
                copy_from(part.cast::<PyCapsule>()?, to).raise()
            })
        };
        let blob = LazyBlob::from_bytes_fn(dtype.parse().raise()?, shape, fill).raise()?;
        Ok(with_strides(blob, &strides).into())
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        self.blob.dtype().name()
    }

    #[getter]
    fn shape(&self) -> &[usize] {
        self.blob.shape()
    }

    /// The same for buffers that are tied.
    #[getter]
    fn storage_id(&self) -> u128 {
        self.blob.storage_id()
    }

    /// Those that the framework should give the values.
    #[getter]
    fn strides(&self) -> Option<&[usize]> {
        self.blob.strides()
    }

    /// The same values, which DLPack exports as a type that the framework can take.
    fn viewed_as(&self, dtype: &str) -> PyResult<Self> {
        Ok(Self { exported_as: dtype.parse().raise()?, ..self.blob.clone().into() })
    }

    fn __dlpack_device__(&self) -> (u32, u32) {
        (DLDeviceType::CPU.0, 0)
    }

    #[pyo3(signature = (*, max_version = None, **_others))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        max_version: Option<(u32, u32)>,
        _others: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let values = self.blob.read().raise()?;
        match max_version {
            Some((1.., _)) => export::<DLManagedTensorVersioned>(values, self.exported_as)
                .raise()?
                .into_bound_py_any(py),
            _ => export::<DLManagedTensor>(values, self.exported_as).raise()?.into_bound_py_any(py),
        }
    }
}
