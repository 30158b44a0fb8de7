//! Streams and events.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use super::{Context, Device, Handle};
use crate::error::Result;

/// A queue of work on one GPU. Clones are the same queue.
#[derive(Clone)]
pub struct Stream(Arc<Queue>);

struct Queue {
    device: Arc<dyn Device>,
    handle: Handle,
}

impl Stream {
    /// The stream that blobs and resources on this GPU use unless they are given another.
    pub fn shared(ordinal: u32) -> Result<Self> {
        super::shared_stream(ordinal)
    }

    /// A new stream, whose work may overlap that of the others.
    pub fn new(ordinal: u32) -> Result<Self> {
        Self::create(Self::shared(ordinal)?.0.device.clone())
    }

    pub(crate) fn create(device: Arc<dyn Device>) -> Result<Self> {
        let handle = device.create_stream()?;
        Ok(Self(Arc::new(Queue { device, handle })))
    }

    /// The GPU that this stream runs on.
    pub fn context(&self) -> Context {
        Context::Gpu(self.0.device.ordinal())
    }

    /// The driver's handle (a `CUstream`), valid while this stream lives.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.handle as *mut c_void
    }

    /// Waits for all the work that the stream has been given.
    pub fn synchronize(&self) -> Result<()> {
        self.0.device.synchronize_stream(self.0.handle)
    }

    pub(crate) fn device(&self) -> &dyn Device {
        &*self.0.device
    }

    pub(crate) fn handle(&self) -> Handle {
        self.0.handle
    }

    pub(crate) fn record(&self) -> Result<Event> {
        Ok(Event { handle: self.0.device.record_event(self.0.handle)?, stream: self.clone() })
    }

    /// Makes later work on this stream wait for the event.
    pub(crate) fn wait(&self, event: &Event) -> Result<()> {
        if event.stream == *self {
            Ok(())
        } else {
            self.0.device.wait_event(self.0.handle, event.handle)
        }
    }

    /// Copies to the device, and waits until that is done.
    ///
    /// # Safety
    /// The device range must be valid, with no conflicting work that this stream is not behind.
    pub(crate) unsafe fn upload(&self, to: u64, from: &[u8]) -> Result<()> {
        // SAFETY: `from` stays borrowed until the stream is idle; the caller vouches for `to`.
        let queued = unsafe { self.device().upload(to, from.as_ptr(), from.len(), self.handle()) };
        queued.and(self.synchronize())
    }

    /// Copies from the device, and waits until that is done.
    ///
    /// # Safety
    /// As for [`Stream::upload`].
    pub(crate) unsafe fn download(&self, to: &mut [u8], from: u64) -> Result<()> {
        // SAFETY: `to` stays borrowed until the stream is idle; the caller vouches for `from`.
        let queued =
            unsafe { self.device().download(to.as_mut_ptr(), from, to.len(), self.handle()) };
        queued.and(self.synchronize())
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
        self.device.destroy_stream(self.handle);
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
