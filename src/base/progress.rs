//! Watching and stopping long work.

use std::cell::RefCell;
use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use crate::base::error::{Result, ensure};
use crate::base::sync::OnDrop;

/// How often a thread that waits looks whether it has been cancelled.
pub(super) const BETWEEN_LOOKS: Duration = Duration::from_millis(50);

thread_local! {
    /// What cancels this thread's waits.
    static OF_WAITS: RefCell<Option<Progress>> = const { RefCell::new(None) };
}

/// A shared count of the bytes of values read or saved so far, and a way to stop the work.
///
/// Give a clone to the options of an open or a save, and poll yours from another thread.
#[derive(Clone, Debug, Default)]
pub struct Progress(Arc<Shared>);

#[derive(Default)]
struct Shared {
    bytes: AtomicU64,
    cancelled: AtomicBool,
    watch: Option<Box<Watch>>,
}

type Watch = dyn Fn(&Progress) + Send + Sync + RefUnwindSafe + UnwindSafe;

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} bytes, cancelled: {:?}", self.bytes, self.cancelled)
    }
}

impl Progress {
    /// Starts at zero.
    pub fn new() -> Self {
        Self::default()
    }

    /// Starts at zero, and calls `watch` after each chunk, on the thread that handled it. The thread
    /// that started the work handles its share, so this needs no second thread to poll.
    pub fn watched(
        watch: impl Fn(&Self) + Send + Sync + RefUnwindSafe + UnwindSafe + 'static,
    ) -> Self {
        Self(Arc::new(Shared { watch: Some(Box::new(watch)), ..Shared::default() }))
    }

    /// The bytes handled so far, counted uncompressed.
    pub fn bytes(&self) -> u64 {
        self.0.bytes.load(Relaxed)
    }

    /// Makes the work fail soon with [`Cancelled`](crate::ErrorKind::Cancelled).
    /// A save that is cancelled leaves its destination as it was.
    pub fn cancel(&self) {
        self.0.cancelled.store(true, Relaxed);
    }

    /// Runs `work`, whose waits for a server end soon after this is [cancelled](Self::cancel).
    /// A [watch](Self::watched) is called during those waits too.
    pub fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        with_waits_of(Some(self.clone()), work)
    }
}

/// What cancels this thread's waits, for the threads that it starts.
pub(super) fn of_waits() -> Option<Progress> {
    OF_WAITS.with_borrow(Clone::clone)
}

pub(super) fn with_waits_of<T>(progress: Option<Progress>, work: impl FnOnce() -> T) -> T {
    let mut outer = OF_WAITS.replace(progress);
    let _restore = OnDrop(|| OF_WAITS.set(outer.take()));
    work()
}

/// Waits for a message, or until the thread's waits are cancelled. `None` means that none can come.
pub(crate) fn receive<T>(receiver: &Receiver<T>) -> Result<Option<T>> {
    let Some(progress) = of_waits() else { return Ok(receiver.recv().ok()) };
    loop {
        match receiver.recv_timeout(BETWEEN_LOOKS) {
            Err(RecvTimeoutError::Timeout) => advance(Some(&progress), 0)?,
            outcome => return Ok(outcome.ok()),
        }
    }
}

pub(crate) fn advance(progress: Option<&Progress>, bytes: usize) -> Result<()> {
    if let Some(progress @ Progress(shared)) = progress {
        shared.bytes.fetch_add(bytes as u64, Relaxed);
        shared.watch.iter().for_each(|watch| watch(progress));
        ensure!(!shared.cancelled.load(Relaxed), Cancelled, "cancelled");
    }
    Ok(())
}
