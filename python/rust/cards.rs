//! Order between a framework's streams and the library's. A stream crosses Python as its handle.

use parablob::Stream;
use pyo3::prelude::*;

use crate::errors::Raise;

fn framework_stream(ordinal: u32, handle: usize) -> parablob::Result<Stream> {
    // SAFETY: `_values/cards.py` passes a framework's current stream on this GPU, and the result
    // is dropped before that code goes on. The frameworks use the primary context.
    unsafe { Stream::from_raw(ordinal, handle as _) }
}

/// The stream that lent tensors are used on. It raises if the GPU fails its first-use check.
#[pyfunction]
pub fn transfer_stream(py: Python<'_>, ordinal: u32) -> PyResult<usize> {
    py.detach(|| Stream::for_transfers(ordinal).map(|stream| stream.as_raw().addr())).raise()
}

/// Makes the library's stream wait for the work that the framework's has now.
#[pyfunction]
pub fn follow_stream(ordinal: u32, handle: usize) -> PyResult<()> {
    let follow = || Stream::for_transfers(ordinal)?.wait_for(&framework_stream(ordinal, handle)?);
    follow().raise()
}

/// Makes the framework's stream wait for the downloads of saves with `overlap`. With no stream, the
/// caller waits.
#[pyfunction]
pub fn wait_for_saves(py: Python<'_>, ordinal: u32, handle: Option<usize>) -> PyResult<()> {
    let wait = || match handle {
        Some(handle) => framework_stream(ordinal, handle)?.wait_for_saves(),
        None => {
            let ours = Stream::for_transfers(ordinal)?;
            ours.wait_for_saves().and_then(|()| ours.synchronize())
        }
    };
    py.detach(wait).raise()
}
