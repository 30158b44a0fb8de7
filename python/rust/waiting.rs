//! Long work with the GIL released, which Ctrl-C can still stop.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use parablob::{Error, ErrorKind, Progress};
use pyo3::prelude::*;

use crate::errors::Raise;

/// Each look takes the GIL, for which it may have to wait.
const BETWEEN_LOOKS: Duration = Duration::from_millis(30);

enum Watch {
    Idle,
    LookedAt(Instant),
    Raised(PyErr),
}

thread_local! {
    static WATCH: RefCell<Watch> = const { RefCell::new(Watch::Idle) };
}

/// Python handles signals only on its main thread, so that thread looks up between its chunks.
/// Handing the work to another would also hand it another heap, with none of the memory that the
/// program has freed.
pub fn progress() -> Progress {
    Progress::watched(|progress| {
        if WATCH.with_borrow(
            |watch| matches!(watch, Watch::LookedAt(time) if time.elapsed() > BETWEEN_LOOKS),
        ) {
            let outcome = Python::attach(|py| py.check_signals());
            WATCH.set(outcome.map_or_else(Watch::Raised, |()| Watch::LookedAt(Instant::now())));
        }
        // Another progress of the same call may have been the one to hear the signal.
        if WATCH.with_borrow(|watch| matches!(watch, Watch::Raised(_))) {
            progress.cancel();
        }
    })
}

/// For work that reports to a [`progress`].
pub fn interruptible<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> parablob::Result<T> + Send,
) -> PyResult<T> {
    // A signal's handler may itself save.
    let outer = WATCH.replace(Watch::LookedAt(Instant::now()));
    let outcome = py.detach(|| progress().during(work));
    match WATCH.replace(outer) {
        Watch::Raised(interruption) => Err(interruption),
        _ => outcome.raise(),
    }
}

/// Runs Python in the midst of [`interruptible`] work, on any of its threads. An exception fails
/// the work; on the calling thread, where Ctrl-C lands, it is raised as it is.
pub fn call_back<T>(call: impl FnOnce(Python<'_>) -> PyResult<T>) -> parablob::Result<T> {
    Python::attach(|py| {
        call(py).map_err(|exception| {
            let error = Error::new(ErrorKind::Io, exception.to_string());
            if WATCH.with_borrow(|watch| matches!(watch, Watch::LookedAt(_))) {
                WATCH.set(Watch::Raised(exception));
            }
            error
        })
    })
}
