//! Long work with the GIL released, which Ctrl-C can still stop.

use std::sync::{Mutex, mpsc};
use std::time::Duration;

use parablob::Progress;
use pyo3::prelude::*;

use crate::errors::Raise;

/// Python handles signals only on its main thread and with the GIL, so the work runs on another
/// thread while this one looks up now and then.
pub fn interruptible<T: Send>(
    py: Python<'_>,
    progress: &Progress,
    work: impl FnOnce() -> parablob::Result<T> + Send,
) -> PyResult<T> {
    let (running, finished) = mpsc::channel::<()>();
    let finished = Mutex::new(finished);
    std::thread::scope(|scope| {
        let worker = std::thread::Builder::new().spawn_scoped(scope, move || {
            let _running = running;
            work()
        })?;
        let is_running = || {
            finished.lock().is_ok_and(|finished| {
                finished.recv_timeout(Duration::from_millis(10))
                    == Err(mpsc::RecvTimeoutError::Timeout)
            })
        };
        let mut interruption = Ok(());
        while py.detach(is_running) {
            interruption =
                interruption.and_then(|()| py.check_signals().inspect_err(|_| progress.cancel()));
        }
        let outcome = worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        interruption.and_then(|()| outcome.raise())
    })
}
