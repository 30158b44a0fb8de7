//! Between one tensor and one blob.

use std::cell::RefCell;

use bytemuck::cast_slice;
use candle_core::{CpuStorage, DType as Theirs, Device, InplaceOp1, Layout, Storage, Tensor, Var};
use parablob::{DType, Error, ErrorKind, LazyBlob, Result, State, Target};

const TYPES: [(Theirs, DType); 10] = [
    (Theirs::U8, DType::U8),
    (Theirs::U32, DType::U32),
    (Theirs::I16, DType::I16),
    (Theirs::I32, DType::I32),
    (Theirs::I64, DType::I64),
    (Theirs::BF16, DType::BF16),
    (Theirs::F16, DType::F16),
    (Theirs::F32, DType::F32),
    (Theirs::F64, DType::F64),
    (Theirs::F8E4M3, DType::F8E4M3),
];

pub(crate) fn from_candle(error: candle_core::Error) -> Error {
    Error::new(ErrorKind::Device, format!("candle: {error}"))
}

fn unsupported(dtype: impl std::fmt::Debug) -> Error {
    Error::new(ErrorKind::Unsupported, format!("candle cannot compute with elements of {dtype:?}"))
}

pub(crate) fn dtype_of(tensor: &Tensor) -> Result<DType> {
    let pair = TYPES.iter().find(|(theirs, _)| *theirs == tensor.dtype());
    pair.map(|(_, ours)| *ours).ok_or_else(|| unsupported(tensor.dtype()))
}

/// A blob that reads the tensor when it is saved, about a mebibyte at a time. A tensor that is not
/// contiguous is copied now.
///
/// # Errors
/// [`Unsupported`](ErrorKind::Unsupported) for the MX types, which candle only names.
pub fn blob_of(tensor: &Tensor) -> Result<LazyBlob> {
    let dtype = dtype_of(tensor)?;
    let flat = tensor.detach().flatten_all().map_err(from_candle)?;
    let flat = flat.contiguous().map_err(from_candle)?;
    let width = flat.dtype().size_in_bytes();
    LazyBlob::from_bytes_fn(dtype, tensor.dims(), move |offset, to| {
        let piece = flat.narrow(0, offset / width, to.len() / width).and_then(on_host);
        copy_out(&piece.map_err(from_candle)?, to)
    })
}

fn on_host(piece: Tensor) -> candle_core::Result<Tensor> {
    // Moving a view would move all of its storage.
    if piece.device().is_cpu() {
        Ok(piece)
    } else {
        piece.force_contiguous()?.to_device(&Device::Cpu)
    }
}

fn copy_out(piece: &Tensor, to: &mut [u8]) -> Result<()> {
    let (storage, layout) = piece.storage_and_layout();
    let span = layout.start_offset()..layout.start_offset() + piece.elem_count();
    let Storage::Cpu(storage) = &*storage else { unreachable!("the piece is on the host") };
    match storage {
        CpuStorage::U8(values) => to.copy_from_slice(&values[span]),
        CpuStorage::U32(values) => to.copy_from_slice(cast_slice(&values[span])),
        CpuStorage::I16(values) => to.copy_from_slice(cast_slice(&values[span])),
        CpuStorage::I32(values) => to.copy_from_slice(cast_slice(&values[span])),
        CpuStorage::I64(values) => to.copy_from_slice(cast_slice(&values[span])),
        CpuStorage::BF16(values) => to.copy_from_slice(cast_slice(&values[span])),
        CpuStorage::F16(values) => to.copy_from_slice(cast_slice(&values[span])),
        CpuStorage::F32(values) => to.copy_from_slice(cast_slice(&values[span])),
        CpuStorage::F64(values) => to.copy_from_slice(cast_slice(&values[span])),
        CpuStorage::F8E4M3(values) => {
            to.iter_mut().zip(&values[span]).for_each(|(byte, value)| *byte = value.to_bits())
        }
        _ => return Err(unsupported(piece.dtype())),
    }
    Ok(())
}

/// Reads a blob into a new tensor of its own type.
///
/// # Errors
/// [`Unsupported`](ErrorKind::Unsupported) for a type that candle lacks, and those of
/// [reading](ErrorKind#reading).
pub fn tensor_of(blob: &LazyBlob, device: &Device) -> Result<Tensor> {
    let pair = TYPES.iter().find(|(_, ours)| *ours == blob.dtype());
    let (dtype, _) = *pair.ok_or_else(|| unsupported(blob.dtype()))?;
    let tensor = match dtype {
        Theirs::F8E4M3 => {
            Tensor::from_raw_buffer(&blob.read()?.cpu_data()?, dtype, blob.shape(), &Device::Cpu)
        }
        _ => {
            let tensor = Tensor::zeros(blob.shape(), dtype, &Device::Cpu).map_err(from_candle)?;
            fill_on_host(&tensor, blob)?;
            Ok(tensor)
        }
    };
    tensor.and_then(|tensor| tensor.to_device(device)).map_err(from_candle)
}

/// Gives a variable the values of a blob of its type and shape.
pub(crate) fn fill(variable: &Var, blob: &LazyBlob) -> Result<()> {
    if variable.device().is_cpu() && variable.is_contiguous() && blob.dtype() != DType::F8E4M3 {
        return fill_on_host(variable, blob);
    }
    variable.set(&tensor_of(blob, variable.device())?).map_err(from_candle)
}

fn fill_on_host(tensor: &Tensor, blob: &LazyBlob) -> Result<()> {
    let fill = Fill {
        source: State::from_iter([("tensor", blob.clone())]),
        outcome: RefCell::new(Ok(())),
    };
    tensor.inplace_op1(&fill).map_err(from_candle)?;
    fill.outcome.into_inner()
}

/// An operation is candle's one safe way to a tensor's own memory.
struct Fill {
    source: State,
    /// Kept apart from candle's errors, so that a store can still tell damage by its kind.
    outcome: RefCell<Result<()>>,
}

impl InplaceOp1 for Fill {
    fn name(&self) -> &'static str {
        "parablob-load"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> candle_core::Result<()> {
        let span = layout.start_offset()..layout.start_offset() + layout.shape().elem_count();
        let target: Target = match storage {
            CpuStorage::U8(values) => (&mut values[span]).into(),
            CpuStorage::U32(values) => (&mut values[span]).into(),
            CpuStorage::I16(values) => (&mut values[span]).into(),
            CpuStorage::I32(values) => (&mut values[span]).into(),
            CpuStorage::I64(values) => (&mut values[span]).into(),
            CpuStorage::BF16(values) => (&mut values[span]).into(),
            CpuStorage::F16(values) => (&mut values[span]).into(),
            CpuStorage::F32(values) => (&mut values[span]).into(),
            CpuStorage::F64(values) => (&mut values[span]).into(),
            _ => candle_core::bail!("these elements cannot be loaded in place"),
        };
        *self.outcome.borrow_mut() = self.source.load_into([("tensor", target)]);
        Ok(())
    }
}
