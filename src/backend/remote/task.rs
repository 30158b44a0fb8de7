//! Waiting for asynchronous work from a blocking call, on any thread, runtime or forked child.

use std::sync::mpsc;

use tokio::runtime::Runtime;
use tokio::task::AbortHandle;

use crate::base::error::{IoContext, Result, err};
use crate::base::progress;
use crate::base::sync::PerProcess;

/// Work that is under way. Dropping this stops it.
pub(super) struct Task<T> {
    outcome: mpsc::Receiver<T>,
    stopper: Option<AbortHandle>,
}

impl<T: Send + 'static> Task<T> {
    pub fn start(work: impl Future<Output = T> + Send + 'static) -> Result<Self> {
        let (sender, outcome) = mpsc::channel();
        let handle = runtime()?.spawn(async move { drop(sender.send(work.await)) });
        Ok(Self { outcome, stopper: Some(handle.abort_handle()) })
    }

    /// Lets the work go on even if nobody waits for it to the end.
    pub fn detached(mut self) -> Self {
        self.stopper = None;
        self
    }

    pub fn wait(self) -> Result<T> {
        progress::receive(&self.outcome)?.ok_or_else(|| err!(Io, "the request could not be made"))
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        if let Some(stopper) = &self.stopper {
            stopper.abort();
        }
    }
}

/// The runtime is our own, so blocking on it is harmless inside the caller's. A forked child has
/// none of its parent's threads, so it makes another.
fn runtime() -> Result<&'static Runtime> {
    static RUNTIME: PerProcess<Option<&'static Runtime>> = PerProcess::new();
    let mut started = RUNTIME.lock();
    if let Some(runtime) = *started {
        return Ok(runtime);
    }
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(crate::base::parallel::threads_for(0, usize::MAX).min(8))
        .thread_name("parablob-net")
        .enable_all()
        .build()
        .cannot("start threads")?;
    Ok(started.insert(Box::leak(runtime.into())))
}
