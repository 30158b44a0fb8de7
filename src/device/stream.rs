//! Streams and events.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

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
}

impl Stream {
    /// The stream that blobs and resources on this GPU use unless they are given another.
    pub fn shared(ordinal: u32) -> Result<Self> {
        Gpu::get(ordinal).map(|gpu| Self::over(gpu, gpu.shared_stream, false))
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
        Self(Arc::new(Queue { gpu, handle, is_owned }))
    }

    /// The same GPU's stream for snapshots.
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
