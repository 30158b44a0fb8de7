//! Host tensors in and out through DLPack, without a copy.

use std::ffi::{CStr, c_void};
use std::ptr::{NonNull, null_mut};

use parablob::{AnyBlob, DType, DType::*, Error, ErrorKind};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};

use crate::errors::Raise;

const LEGACY: &CStr = c"dltensor";
const VERSIONED: &CStr = c"dltensor_versioned";
const CPU: i32 = 1;
const PINNED: i32 = 3;
const READ_ONLY: u64 = 1;

/// DLPack's code for each type. The bits come from the type itself.
const CODES: [(u8, &[DType]); 12] = [
    (0, &[I8, I16, I32, I64]),
    (1, &[U8, U16, U32, U64]),
    (2, &[F16, F32, F64]),
    (4, &[BF16]),
    (5, &[C64, C128]),
    (6, &[Bool]),
    (10, &[F8E4M3]),
    (11, &[F8E4M3Fnuz]),
    (12, &[F8E5M2]),
    (13, &[F8E5M2Fnuz]),
    (14, &[F8E8M0]),
    (17, &[F4]),
];

#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device: [i32; 2],
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *mut usize,
    strides: *mut usize,
    byte_offset: usize,
}

#[repr(C)]
struct Legacy {
    tensor: Tensor,
    context: *mut Exported,
    deleter: Option<unsafe extern "C" fn(*mut Legacy)>,
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut Exported,
    deleter: Option<unsafe extern "C" fn(*mut Versioned)>,
    flags: u64,
    tensor: Tensor,
}

fn unsupported(message: &str) -> Error {
    Error::new(ErrorKind::Unsupported, message)
}

/// Values that a capsule describes.
pub struct Borrowed {
    pub start: *mut c_void,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub is_writable: bool,
}

impl Borrowed {
    pub fn from_capsule(capsule: &Bound<'_, PyCapsule>) -> parablob::Result<Self> {
        // SAFETY: a capsule of either name holds that structure, which lives as long as it does.
        let (tensor, flags) = unsafe {
            match (
                capsule.is_valid_checked(Some(LEGACY)),
                capsule.is_valid_checked(Some(VERSIONED)),
            ) {
                (true, _) => (&(*pointer::<Legacy>(capsule.as_ptr(), LEGACY)).tensor, 0),
                (_, true) => {
                    let managed = &*pointer::<Versioned>(capsule.as_ptr(), VERSIONED);
                    (&managed.tensor, managed.flags)
                }
                _ => return Err(unsupported("a capsule cannot be saved")),
            }
        };
        let same_code =
            CODES.iter().filter(|(code, _)| *code == tensor.code).flat_map(|(_, dtypes)| *dtypes);
        let dtype = same_code.copied().find(|&dtype| {
            dtype.bits() == usize::from(tensor.bits) && tensor.lanes == lanes(dtype)
        });
        let dtype =
            dtype.ok_or_else(|| unsupported("the tensor's element type cannot be saved"))?;
        // SAFETY: each of the two is null, or has a number for each axis.
        let [shape, strides] = [tensor.shape, tensor.strides].map(|numbers| unsafe {
            NonNull::new(numbers).map_or(&[][..], |numbers| {
                std::slice::from_raw_parts(numbers.as_ptr(), tensor.rank as usize)
            })
        });
        let mut axes = shape.iter().zip(strides).rev();
        let is_dense = axes
            .try_fold(1, |expected, (&dim, &stride)| {
                (dim == 1 || stride == expected).then(|| expected * dim)
            })
            .is_some();
        if !matches!(tensor.device[0], CPU | PINNED) || !(is_dense || shape.contains(&0)) {
            return Err(unsupported("the tensor is not contiguous in host memory"));
        }
        let mut shape = shape.to_vec();
        if dtype == F4 {
            let pairs = shape.pop().unwrap_or(1);
            shape.push(2 * pairs);
        }
        Ok(Self {
            start: tensor.data.wrapping_byte_add(tensor.byte_offset),
            dtype,
            shape,
            is_writable: flags & READ_ONLY == 0,
        })
    }

    /// The capsule stays unconsumed, and so frees the tensor when the blob lets go of it.
    pub fn into_blob(self, capsule: &Bound<'_, PyCapsule>) -> parablob::Result<AnyBlob> {
        // SAFETY: the capsule keeps the memory alive, and only a writable tensor is loaded into.
        // Python cannot keep other threads from the tensor; docs/python.md asks users to.
        unsafe {
            AnyBlob::from_cpu_pointer(self.dtype, &self.shape, self.start, capsule.clone().unbind())
        }
    }
}

fn lanes(dtype: DType) -> u16 {
    if dtype == F4 { 2 } else { 1 }
}

/// # Safety
/// `capsule` must be a live capsule of this name.
unsafe fn pointer<T>(capsule: *mut pyo3::ffi::PyObject, name: &CStr) -> *mut T {
    // SAFETY: the caller's promise.
    unsafe { pyo3::ffi::PyCapsule_GetPointer(capsule, name.as_ptr()).cast() }
}

/// What an exported tensor keeps alive. The blob is never viewed again, so it never moves.
struct Exported {
    _blob: AnyBlob,
    shape_and_strides: Vec<usize>,
}

/// Loaded values, which a framework takes over through DLPack.
#[pyclass(frozen, module = "parablob._native")]
pub struct Buffer(pub AnyBlob);

#[pymethods]
impl Buffer {
    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.dtype().name()
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        (CPU, 0)
    }

    #[pyo3(signature = (*, max_version = None, **_others))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        max_version: Option<(u32, u32)>,
        _others: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let dtype = self.0.dtype();
        let mut numbers = self.0.shape().to_vec();
        let code = CODES
            .iter()
            .find(|(_, dtypes)| dtypes.contains(&dtype))
            .filter(|_| dtype != F4 || numbers.last().is_some_and(|last| last % 2 == 0));
        let (code, _) = code
            .ok_or_else(|| unsupported(&format!("no tensor can hold {dtype}{numbers:?}")))
            .raise()?;
        numbers.last_mut().into_iter().for_each(|last| *last /= usize::from(lanes(dtype)));
        let rank = numbers.len();
        (0..rank).for_each(|axis| numbers.push(numbers[axis + 1..rank].iter().product()));
        // The memory is the blob's own, or a private mapping, so its new owner may write it.
        let data = self.0.cpu_data().raise()?.as_ptr().cast_mut().cast();
        let mut exported = Box::new(Exported { _blob: self.0.alias(), shape_and_strides: numbers });
        let shape = exported.shape_and_strides.as_mut_ptr();
        let bits = dtype.bits() as u8;
        let strides = shape.wrapping_add(rank);
        let tensor = Tensor {
            data: if self.0.size() == 0 { null_mut() } else { data },
            device: [CPU, 0],
            rank: rank as i32,
            code: *code,
            bits,
            lanes: lanes(dtype),
            shape,
            strides,
            byte_offset: 0,
        };
        let context = Box::into_raw(exported);
        macro_rules! capsule {
            ($kind:ident, $name:expr, { $($fields:tt)* }) => {{
                unsafe extern "C" fn delete(managed: *mut $kind) {
                    // SAFETY: both are the boxes that were made here, and DLPack deletes once.
                    drop(unsafe { Box::from_raw(Box::from_raw(managed).context) });
                }
                unsafe extern "C" fn destroy(capsule: *mut pyo3::ffi::PyObject) {
                    // SAFETY: whoever takes the tensor renames the capsule, so it is still ours.
                    unsafe {
                        if pyo3::ffi::PyCapsule_IsValid(capsule, $name.as_ptr()) == 1 {
                            delete(pointer(capsule, $name));
                        }
                    }
                }
                let managed = Box::into_raw(Box::new($kind { tensor, context, deleter: Some(delete), $($fields)* }));
                // SAFETY: the name is static, and the call returns a new reference or an error.
                unsafe { Bound::from_owned_ptr_or_err(py, pyo3::ffi::PyCapsule_New(managed.cast(), $name.as_ptr(), Some(destroy))) }
            }};
        }
        match max_version {
            Some((1.., _)) => capsule!(Versioned, VERSIONED, { version: [1, 0], flags: 0 }),
            _ => capsule!(Legacy, LEGACY, {}),
        }
    }
}
