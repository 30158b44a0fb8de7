//! Reaching a blob's values, on each side.

use std::sync::Arc;

use super::Blob;
use crate::base::error::{Result, ensure};
use crate::device::Stream;
use crate::memory::{CpuView, CpuViewMut, GpuView, GpuViewMut, Intent, Layout};
use crate::types::element::Contents;

/// # Views
///
/// A view first brings its side up to date, if that side is stale. A mutable view makes the
/// other sides stale. A write-only view does too, but fetches nothing: it starts with arbitrary
/// values, and you must write them all.
///
/// A view that conflicts with one held through an alias fails with
/// [`Busy`](crate::ErrorKind::Busy). If an allocation or a copy fails, the blob keeps its values.
impl<T: Contents> Blob<T> {
    /// Reads on the host.
    pub fn cpu_data(&self) -> Result<CpuView<'_, T::Item>> {
        self.raw.memory.read_host(self.size())
    }

    /// Reads and writes on the host.
    pub fn mutable_cpu_data(&mut self) -> Result<CpuViewMut<'_, T::Item>> {
        self.raw.memory.lend().write_host(self.size(), Intent::Modify)
    }

    /// Replaces the values on the host.
    #[doc(alias = "disable_prv_2_cpu")]
    pub fn write_only_cpu_data(&mut self) -> Result<CpuViewMut<'_, T::Item>> {
        self.raw.memory.lend().write_host(self.size(), Intent::Overwrite)
    }

    /// Reads on the blob's own GPU and stream: see [`set_stream`](Self::set_stream).
    pub fn gpu_data(&self) -> Result<GpuView<'_, T::Item>> {
        self.raw.memory.read_device(self.size(), None)
    }

    /// Reads and writes on the blob's own GPU and stream.
    pub fn mutable_gpu_data(&mut self) -> Result<GpuViewMut<'_, T::Item>> {
        self.raw.memory.lend().write_device(self.size(), None, Intent::Modify)
    }

    /// Replaces the values on the blob's own GPU and stream.
    pub fn write_only_gpu_data(&mut self) -> Result<GpuViewMut<'_, T::Item>> {
        self.raw.memory.lend().write_device(self.size(), None, Intent::Overwrite)
    }

    /// Reads on `stream`. A blob is on one GPU at a time, and moves if the stream is on another.
    pub fn gpu_data_on(&self, stream: &Stream) -> Result<GpuView<'_, T::Item>> {
        self.raw.memory.read_device(self.size(), Some(stream))
    }

    /// Reads and writes on `stream`.
    pub fn mutable_gpu_data_on(&mut self, stream: &Stream) -> Result<GpuViewMut<'_, T::Item>> {
        self.raw.memory.lend().write_device(self.size(), Some(stream), Intent::Modify)
    }

    /// Replaces the values on `stream`.
    pub fn write_only_gpu_data_on(&mut self, stream: &Stream) -> Result<GpuViewMut<'_, T::Item>> {
        self.raw.memory.lend().write_device(self.size(), Some(stream), Intent::Overwrite)
    }

    /// Starts to copy the values to the GPU of `stream`, if they are stale there, and returns once
    /// the last of them is staged. The next GPU view waits for the copy, and reports its failure.
    /// Until then it holds pinned buffers. Once 256 MiB are held, a prefetch waits for its own copy.
    pub fn prefetch_gpu_data(&self, stream: &Stream) -> Result<()> {
        self.raw.memory.prefetch(stream)
    }

    /// Reads in a private layout, on the host. A blob holds one such layout at a time.
    #[doc(alias = "prv_data")]
    pub fn private_data(&self, layout: &Arc<dyn Layout>) -> Result<CpuView<'_, T::Item>> {
        self.raw.memory.read_private(self.fitting(layout)?)
    }

    /// Reads and writes in a private layout.
    pub fn mutable_private_data(
        &mut self,
        layout: &Arc<dyn Layout>,
    ) -> Result<CpuViewMut<'_, T::Item>> {
        self.raw.memory.lend().write_private(self.fitting(layout)?, Intent::Modify)
    }

    /// Replaces the values in a private layout.
    #[doc(alias = "set_prv_descriptor")]
    pub fn write_only_private_data(
        &mut self,
        layout: &Arc<dyn Layout>,
    ) -> Result<CpuViewMut<'_, T::Item>> {
        self.raw.memory.lend().write_private(self.fitting(layout)?, Intent::Overwrite)
    }

    /// The private layout that was last asked for. [`head`](Self::head) says if it is current.
    #[doc(alias = "get_prv_descriptor")]
    pub fn private_layout(&self) -> Option<Arc<dyn Layout>> {
        self.raw.memory.layout()
    }

    /// Chooses the blob's own GPU and stream, for its aliases too. Nothing moves yet.
    ///
    /// The default is the stream on which the blob first went to a GPU, or else GPU 0's shared one.
    pub fn set_stream(&mut self, stream: &Stream) {
        self.raw.memory.set_stream(stream);
    }

    /// Frees the host's copy, after moving the values to the GPU if need be.
    pub fn release_cpu_data(&mut self) -> Result<()> {
        self.raw.memory.release_host()
    }

    /// Frees the GPU's copy, after moving the values to the host if need be.
    pub fn release_gpu_data(&mut self) -> Result<()> {
        self.raw.memory.release_device()
    }

    fn fitting<'l>(&self, layout: &'l Arc<dyn Layout>) -> Result<&'l Arc<dyn Layout>> {
        ensure!(
            layout.plain_size() == self.size() && layout.fits(self.dtype(), self.shape()),
            Mismatch,
            "the layout {layout:?} does not fit {}",
            self.raw.form
        );
        Ok(layout)
    }
}
