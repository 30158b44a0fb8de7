//! GPUs: where work runs, and the narrow seam under which a driver or a simulation sits.

mod buffer;
#[cfg(test)]
mod simulated;
mod stream;
#[cfg(test)]
pub(crate) mod testing;

use std::fmt;

pub(crate) use buffer::DeviceBuffer;
pub(crate) use stream::Event;
pub use stream::Stream;

use crate::error::{Result, err};

/// Where memory lives and work runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Context {
    /// The host.
    #[default]
    Cpu,
    /// The GPU with this ordinal.
    Gpu(u32),
}

impl fmt::Display for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Gpu(ordinal) => write!(f, "gpu:{ordinal}"),
        }
    }
}

/// A driver's handle to a stream or an event.
pub(crate) type Handle = usize;

/// One GPU. Work given to a stream may run at any time until an event recorded after it is
/// synchronised, and its failure may show only then.
///
/// # Safety
/// The `unsafe` methods need each range to be valid, and free of conflicting use, until then.
pub(crate) trait Device: Send + Sync {
    fn ordinal(&self) -> u32;
    fn allocate(&self, bytes: usize) -> Result<u64>;
    unsafe fn free(&self, address: u64);
    unsafe fn zero(&self, address: u64, bytes: usize, stream: Handle) -> Result<()>;
    unsafe fn upload(&self, to: u64, from: *const u8, bytes: usize, stream: Handle) -> Result<()>;
    unsafe fn download(&self, to: *mut u8, from: u64, bytes: usize, stream: Handle) -> Result<()>;
    fn create_stream(&self) -> Result<Handle>;
    fn destroy_stream(&self, stream: Handle);
    fn synchronize_stream(&self, stream: Handle) -> Result<()>;
    fn record_event(&self, stream: Handle) -> Result<Handle>;
    fn destroy_event(&self, event: Handle);
    /// Makes the stream's later work wait for the event. The host does not wait.
    fn wait_event(&self, stream: Handle, event: Handle) -> Result<()>;
    fn synchronize_event(&self, event: Handle) -> Result<()>;
}

/// The stream that everything on a GPU uses unless it is given another.
fn shared_stream(ordinal: u32) -> Result<Stream> {
    #[cfg(test)]
    if let Some(stream) = testing::shared_stream(ordinal) {
        return Ok(stream);
    }
    Err(err!(Device, "cannot use gpu:{ordinal}: this build has no GPU support"))
}
