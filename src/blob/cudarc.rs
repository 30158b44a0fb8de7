//! Blobs and their GPU views to and from the slices of cudarc 0.19.

use std::marker::PhantomData;
use std::ops::Deref;

use cudarc::driver::{CudaSlice, CudaViewMut, DevicePtrMut};

use super::{AnyBlob, Blob};
use crate::base::error::{Error, Result};
use crate::device::Stream;
use crate::memory::{GpuView, GpuViewMut};
use crate::types::element::Element;

impl<T: Element> TryFrom<CudaSlice<T>> for Blob<T> {
    type Error = Error;

    /// Takes over the slice's memory as a vector, with no copy. The slice's stream becomes the blob's.
    fn try_from(mut slice: CudaSlice<T>) -> Result<Self> {
        let theirs = slice.stream().clone();
        let stream = Stream::try_from(&theirs)?;
        // This puts the stream behind whatever cudarc knows to be using the slice.
        let address = slice.device_ptr_mut(&theirs).0;
        // SAFETY: the slice owns this memory on the stream's GPU, and nobody else can reach it now.
        unsafe { AnyBlob::from_gpu_pointer(T::DTYPE, [slice.len()], address as _, &stream, slice) }?
            .into_typed()
    }
}

/// A [`GpuView`] as cudarc's slice, which this dereferences to. It frees nothing.
#[derive(Debug)]
pub struct CudaSliceRef<'a, T> {
    /// `None` only while this is being dropped.
    slice: Option<CudaSlice<T>>,
    _view: PhantomData<&'a [T]>,
}

/// A [`GpuViewMut`] as cudarc's slice. It frees nothing.
#[derive(Debug)]
pub struct CudaSliceMut<'a, T>(CudaSliceRef<'a, T>);

impl<T> GpuView<'_, T> {
    /// The values as cudarc's kernels, copies and libraries take them, on the view's stream.
    pub fn as_cuda_slice(&self) -> Result<CudaSliceRef<'_, T>> {
        let stream = self.stream().to_cudarc()?;
        // SAFETY: the view keeps these elements valid, and the slice is leaked and never freed.
        let mut slice = unsafe { stream.upgrade_device_ptr(self.as_ptr() as u64, self.len()) };
        // cudarc then makes its other streams wait for the work that this one has now.
        drop(slice.device_ptr_mut(&stream));
        Ok(CudaSliceRef { slice: Some(slice), _view: PhantomData })
    }
}

impl<T> GpuViewMut<'_, T> {
    /// As [`as_cuda_slice`](GpuView::as_cuda_slice), for work that writes.
    pub fn as_cuda_slice_mut(&mut self) -> Result<CudaSliceMut<'_, T>> {
        self.as_cuda_slice().map(CudaSliceMut)
    }
}

impl<T> CudaSliceMut<'_, T> {
    /// What cudarc writes to. The slice itself is not given out, since it could be moved and freed.
    pub fn as_view_mut(&mut self) -> CudaViewMut<'_, T> {
        self.0.slice.as_mut().expect("it is not dropped").as_view_mut()
    }
}

impl<T> Deref for CudaSliceRef<'_, T> {
    type Target = CudaSlice<T>;

    fn deref(&self) -> &CudaSlice<T> {
        self.slice.as_ref().expect("it is not dropped")
    }
}

impl<T> Drop for CudaSliceRef<'_, T> {
    fn drop(&mut self) {
        // Leaking puts the view's stream behind the work that cudarc gave to any other.
        self.slice.take().map(CudaSlice::leak);
    }
}
