//! Tensors in and out through DLPack, without a copy. Those that come in may be on a CUDA GPU.

use std::ffi::c_void;
use std::ptr::null_mut;

use dlpark::ffi::{
    DLDataType, DLDataTypeCode, DLDevice, DLDeviceType, DLManagedTensor, DLManagedTensorVersioned,
};
use dlpark::metadata::Dynamic;
use dlpark::tensor::TensorRef;
use dlpark::{DlpackFlags, Managed, ManagedTensorBase};
use parablob::{AnyBlob, DType, DType::*, Error, ErrorKind, Stream};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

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

fn unsupported(message: &str) -> Error {
    Error::new(ErrorKind::Unsupported, message)
}

/// Values that a capsule describes.
pub struct Borrowed {
    pub start: *mut c_void,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub is_writable: bool,
    /// The ordinal of the GPU, unless the values are in host memory.
    gpu: Option<u32>,
}

impl Borrowed {
    pub fn from_capsule(capsule: &Bound<'_, PyCapsule>) -> parablob::Result<Self> {
        let named = |name| {
            let is_so_named = capsule.is_valid_checked(Some(name));
            is_so_named.then(|| capsule.pointer_checked(Some(name)).ok()).flatten()
        };
        // dlpark's own import consumes the capsule, and tied tensors come with the same one.
        // SAFETY: a capsule of either name holds that structure, which lives as long as it does.
        let (tensor, flags) = unsafe {
            match (named(c"dltensor"), named(c"dltensor_versioned")) {
                (Some(legacy), _) => {
                    let tensor = &legacy.cast::<DLManagedTensor>().as_ref().dl_tensor;
                    (TensorRef::from_raw(tensor), DlpackFlags::empty())
                }
                (_, Some(versioned)) => {
                    let managed = versioned.cast::<DLManagedTensorVersioned>().as_ref();
                    (TensorRef::from_raw(&managed.dl_tensor), managed.flags)
                }
                _ => return Err(unsupported("a capsule cannot be saved")),
            }
        };
        let tensor = tensor.map_err(|error| unsupported(&error.to_string()))?;
        let mut dtypes = CODES.iter().flat_map(|(_, dtypes)| dtypes.iter().copied());
        let dtype = dtypes.find(|&dtype| described(dtype) == Some(tensor.dtype()));
        let dtype =
            dtype.ok_or_else(|| unsupported("the tensor's element type cannot be saved"))?;
        let mut shape: Vec<_> = tensor.shape().iter().map(|&dim| dim as usize).collect();
        let mut axes = tensor.shape().iter().zip(tensor.strides().unwrap_or_default()).rev();
        let is_dense = axes
            .try_fold(1, |expected, (&dim, &stride)| {
                (dim == 1 || stride == expected).then(|| expected * dim)
            })
            .is_some();
        let gpu = match tensor.device().device_type {
            DLDeviceType::CPU | DLDeviceType::CUDAHOST => None,
            DLDeviceType::CUDA => Some(tensor.device().device_id as u32),
            _ => return Err(unsupported("the tensor is neither in host memory nor on a CUDA GPU")),
        };
        if !(is_dense || shape.contains(&0)) {
            return Err(unsupported("the tensor is not contiguous"));
        }
        if dtype == F4 {
            let pairs = shape.pop().unwrap_or(1);
            shape.push(2 * pairs);
        }
        Ok(Self {
            start: tensor.data_ptr().cast_mut().wrapping_byte_add(tensor.byte_offset() as usize),
            dtype,
            shape,
            is_writable: !flags.contains(DlpackFlags::READ_ONLY),
            gpu,
        })
    }

    /// The same bytes as another type of their width.
    pub fn retyped(self, dtype: Option<DType>) -> parablob::Result<Self> {
        match dtype.unwrap_or(self.dtype) {
            dtype if dtype.bits() == self.dtype.bits() => Ok(Self { dtype, ..self }),
            dtype => Err(unsupported(&format!("{dtype} is not as wide as {}", self.dtype))),
        }
    }

    /// The capsule stays unconsumed, and so frees the tensor when the blob lets go of it.
    pub fn into_blob(self, capsule: &Bound<'_, PyCapsule>) -> parablob::Result<AnyBlob> {
        let Self { dtype, shape, start, .. } = self;
        let owner = capsule.clone().unbind();
        // SAFETY: the capsule keeps the memory alive, and only a writable tensor is loaded into.
        // Python cannot keep other threads from the tensor; docs/python.md asks users to. On a GPU,
        // `_values/cards.py` puts the stream behind the framework's work before the blob is used.
        unsafe {
            match self.gpu {
                None => AnyBlob::from_cpu_pointer(dtype, shape, start, owner),
                Some(gpu) => AnyBlob::from_gpu_pointer(
                    dtype,
                    shape,
                    start,
                    &Stream::for_transfers(gpu)?,
                    owner,
                ),
            }
        }
    }
}

/// Whether a blob can be laid over what a capsule describes.
#[pyfunction]
pub fn can_borrow(capsule: &Bound<'_, PyCapsule>) -> bool {
    Borrowed::from_capsule(capsule).is_ok_and(|tensor| {
        tensor.start.addr().is_multiple_of(tensor.dtype.bits().div_ceil(8).min(8))
    })
}

fn described(dtype: DType) -> Option<DLDataType> {
    let (code, _) = CODES.iter().find(|(_, dtypes)| dtypes.contains(&dtype))?;
    let lanes = if dtype == F4 { 2 } else { 1 };
    Some(DLDataType { code: DLDataTypeCode(*code), bits: dtype.bits() as u8, lanes })
}

/// Hands loaded values over to a framework, as `dtype`, which has their type's width.
pub fn export<M: ManagedTensorBase>(values: AnyBlob, dtype: DType) -> parablob::Result<Managed<M>> {
    let mut shape = values.shape().to_vec();
    let refusal = unsupported(&format!("no tensor can hold {}{shape:?}", values.dtype()));
    let is_whole = dtype != F4 || shape.last().is_some_and(|last| last % 2 == 0);
    let fits = is_whole && dtype.bits() == values.dtype().bits();
    let described = described(dtype).filter(|_| fits).ok_or_else(|| refusal.clone())?;
    if let Some(last) = shape.last_mut() {
        *last /= usize::from(described.lanes);
    }
    let data = values.cpu_data()?.as_ptr().cast_mut().cast();
    let data = if values.size() == 0 { null_mut() } else { data };
    let prepared = Dynamic::compact(shape).prepare_as::<M>().map_err(|_| refusal)?;
    let mut tensor = prepared.initialize(Box::new(values));
    tensor.set_data(data);
    tensor.set_dtype(described).set_device(DLDevice::CPU);
    // SAFETY: the tensor keeps the blob alive, which is never viewed, so the values never move. They
    // are the blob's own, or a private mapping, so their new owner may write them.
    Ok(unsafe { tensor.finish() })
}
