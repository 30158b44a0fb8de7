//! Blobs over memory that another library owns.

use std::any::Any;
use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Arc;

use super::AnyBlob;
use crate::base::error::{Result, ensure};
use crate::device::{DeviceBuffer, Stream};
use crate::memory::{HostBuffer, SyncedMemory};
use crate::types::dtype::DType;
use crate::types::shape::Form;

fn form_at(dtype: DType, shape: &[usize], address: usize, alignment: usize) -> Result<Form> {
    let form = Form::new(dtype, shape)?;
    let usable = address != 0 && address.is_multiple_of(alignment);
    ensure!(usable || form.bytes == 0, InvalidInput, "the address {address:#x} cannot hold {form}");
    Ok(form)
}

/// # Another library's memory
///
/// Such memory is never moved or freed by the blob. `owner` is dropped once the blob, its aliases
/// and all the work that they started are done with it. A save hashes and writes a copy of each
/// chunk, so its file is valid even if the other library breaks the rule below.
///
/// Fills, copies, adds and loads end in that memory. After your own mutable view of another side,
/// it is stale until you take a view of its side. Its owner's writes are seen on the other sides
/// only if they are made under a mutable view.
impl AnyBlob {
    /// Wraps row-major values in host memory.
    ///
    /// # Safety
    /// The memory must be initialised, and valid for as long as `owner` lives. It must be
    /// writable if anything changes the blob. Others may not write it while a view is held, nor
    /// read it under a mutable one.
    pub unsafe fn from_cpu_pointer(
        dtype: DType,
        shape: impl AsRef<[usize]>,
        start: *mut c_void,
        owner: impl Any + Send + Sync,
    ) -> Result<Self> {
        let form = form_at(dtype, shape.as_ref(), start.addr(), dtype.word_bytes())?;
        let start = NonNull::new(start.cast()).unwrap_or(NonNull::dangling());
        // SAFETY: the caller's promise.
        let buffer = unsafe { HostBuffer::foreign(start, form.bytes, Arc::new(owner)) };
        Ok(Self::from_parts(form, None, SyncedMemory::from_host(buffer)))
    }

    /// Wraps row-major values on a GPU, which are ready after the work that `stream` has now.
    /// The stream becomes the blob's own.
    ///
    /// # Safety
    /// The memory must be on the stream's GPU, and valid for as long as `owner` lives. Others
    /// may use it only as a kernel of yours would: under a view of this blob, on its stream.
    pub unsafe fn from_gpu_pointer(
        dtype: DType,
        shape: impl AsRef<[usize]>,
        start: *mut c_void,
        stream: &Stream,
        owner: impl Any + Send + Sync,
    ) -> Result<Self> {
        // The kernels store up to 8 bytes of an element at once.
        let form = form_at(dtype, shape.as_ref(), start.addr(), dtype.bits().div_ceil(8).min(8))?;
        // SAFETY: the caller's promise.
        let buffer =
            unsafe { DeviceBuffer::foreign(stream, start as u64, form.bytes, Box::new(owner)) };
        Ok(Self::from_parts(form, None, SyncedMemory::from_device(buffer)))
    }
}
