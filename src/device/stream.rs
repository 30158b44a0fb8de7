//! Streams and events.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

#[cfg(feature = "cudarc")]
use cudarc::driver::{CudaContext, CudaStream};

use super::{Context, Device, Gpu, Handle};
use crate::base::error::{Result, ensure};

/// A queue of work on one GPU. Clones are the same queue.
///
/// Our streams do not wait for CUDA's default stream. To follow work that is queued there, borrow it
/// with [`from_raw`](Self::from_raw), or synchronise it first.
#[derive(Clone)]
pub struct Stream(Arc<Queue>);

struct Queue {
    gpu: &'static Gpu,
    handle: Handle,
    is_owned: bool,
    /// The same queue as cudarc has it. Once cudarc has one of ours, that is never destroyed.
    #[cfg(feature = "cudarc")]
    of_cudarc: std::sync::OnceLock<Arc<CudaStream>>,
}

impl Stream {
    /// The stream that blobs and resources on this GPU use unless they are given another.
    pub fn shared(ordinal: u32) -> Result<Self> {
        Gpu::get(ordinal).map(|gpu| Self::over(gpu, gpu.shared_stream, false))
    }

    /// The stream on which saves hash and download. Wrap a framework's tensors on it, after
    /// [`wait_for`](Self::wait_for), and a load into them will not queue behind unrelated work.
    ///
    /// The first call sends a known pattern through the bus and the hashing kernel. If that comes
    /// back wrong, this fails with [`Device`](crate::ErrorKind::Device).
    pub fn for_transfers(ordinal: u32) -> Result<Self> {
        let side = Self::shared(ordinal)?.side();
        side.expect_checked().map(|()| side)
    }

    /// A new stream, whose work may overlap that of the others.
    pub fn new(ordinal: u32) -> Result<Self> {
        let gpu = Gpu::get(ordinal)?;
        Ok(Self::over(gpu, gpu.device.create_stream()?, true))
    }

    /// Borrows another library's stream. Null is CUDA's default stream.
    ///
    /// # Safety
    /// `handle` must be a `CUstream` of this GPU's primary context, and must outlive the result,
    /// its clones, and every blob that has used it.
    pub unsafe fn from_raw(ordinal: u32, handle: *mut c_void) -> Result<Self> {
        const PER_THREAD: Handle = 2;
        ensure!(
            handle as Handle != PER_THREAD,
            Unsupported,
            "the per-thread default stream cannot be used, since several threads share a transfer"
        );
        Ok(Self::over(Gpu::get(ordinal)?, handle as Handle, false))
    }

    fn over(gpu: &'static Gpu, handle: Handle, is_owned: bool) -> Self {
        Self(Arc::new(Queue {
            gpu,
            handle,
            is_owned,
            #[cfg(feature = "cudarc")]
            of_cudarc: Default::default(),
        }))
    }

    /// The same GPU's stream for saves.
    pub(crate) fn side(&self) -> Self {
        Self::over(self.0.gpu, self.0.gpu.side_stream, false)
    }

    pub(super) fn gpu(&self) -> &'static Gpu {
        self.0.gpu
    }

    /// The GPU that this stream runs on.
    pub fn context(&self) -> Context {
        Context::Gpu(self.device().ordinal())
    }

    /// The driver's handle (a `CUstream`), valid while this stream lives.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.handle as *mut c_void
    }

    /// Waits for all the work that the stream has been given.
    pub fn synchronize(&self) -> Result<()> {
        self.device().synchronize_stream(self.0.handle)
    }

    /// Makes the later work of this stream wait for the work that `other` has now. The caller does
    /// not wait.
    pub fn wait_for(&self, other: &Self) -> Result<()> {
        if other == self { Ok(()) } else { self.wait(&other.record()?) }
    }

    /// An event after work that was just queued. Work may have been queued even if that seemed to
    /// fail, so after a failure this waits for the stream.
    pub(crate) fn mark_end_of(&self, queued: Result<()>) -> Result<Event> {
        queued.and_then(|()| self.record()).inspect_err(|_| drop(self.synchronize()))
    }

    pub(crate) fn device(&self) -> &dyn Device {
        self.0.gpu.device
    }

    pub(crate) fn handle(&self) -> Handle {
        self.0.handle
    }

    pub(crate) fn record(&self) -> Result<Event> {
        Ok(Event { handle: self.device().record_event(self.0.handle)?, stream: self.clone() })
    }

    /// Makes later work on this stream wait for the event.
    pub(crate) fn wait(&self, event: &Event) -> Result<()> {
        if event.stream == *self {
            Ok(())
        } else {
            self.device().wait_event(self.0.handle, event.handle)
        }
    }
}

#[cfg(feature = "cudarc")]
impl Stream {
    /// The same queue for cudarc. A stream from [`new`](Self::new) then lasts as long as the process.
    pub fn to_cudarc(&self) -> Result<Arc<CudaStream>> {
        if let Some(known) = self.0.of_cudarc.get() {
            return Ok(known.clone());
        }
        ensure!(self.device().is_cuda(), Unsupported, "cudarc cannot use a simulated GPU");
        let context = CudaContext::new(self.device().ordinal() as usize).map_err(|cause| {
            crate::base::error::err!(Device, "cudarc cannot use the GPU: {cause}")
        })?;
        // SAFETY: the handle is of this primary context. Our own are not destroyed from here on, and
        // whoever lent us another has promised to keep it.
        let borrowed = unsafe { context.wrap_borrowed_stream(self.as_raw().cast()) };
        Ok(self.0.of_cudarc.get_or_init(|| borrowed).clone())
    }
}

#[cfg(feature = "cudarc")]
impl TryFrom<&Arc<CudaStream>> for Stream {
    type Error = crate::Error;

    /// The same queue, which this keeps alive. It must be of its GPU's primary context.
    fn try_from(theirs: &Arc<CudaStream>) -> Result<Self> {
        let context = theirs.context();
        ensure!(
            context.is_primary(),
            Unsupported,
            "the stream is not of its GPU's primary context"
        );
        // SAFETY: the context is the primary one, and the result holds the stream.
        let stream =
            unsafe { Self::from_raw(context.ordinal() as u32, theirs.cu_stream().cast()) }?;
        stream.0.of_cudarc.get_or_init(|| theirs.clone());
        Ok(stream)
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        self.handle() == other.handle() && self.context() == other.context()
    }
}

impl Eq for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({}, {:p})", self.context(), self.as_raw())
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        #[cfg(feature = "cudarc")]
        if self.of_cudarc.get().is_some() {
            return;
        }
        if self.is_owned {
            self.gpu.device.destroy_stream(self.handle);
        }
    }
}

/// A point in a stream's work.
pub(crate) struct Event {
    handle: Handle,
    pub stream: Stream,
}

impl Event {
    pub fn synchronize(&self) -> Result<()> {
        self.stream.device().synchronize_event(self.handle)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        self.stream.device().destroy_event(self.handle);
    }
}
