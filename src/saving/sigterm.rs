//! Holding SIGTERM back while a save is in flight.
//!
//! The handler exists only while there is such a save, and only where the signal would have ended
//! the process. It cannot wait by itself, since the thread that it interrupts may hold a lock that
//! the save needs. So it wakes a thread, which waits and then raises the signal again.

use std::collections::BTreeSet;
use std::io::{PipeReader, Read};
use std::os::fd::IntoRawFd;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use crate::base::sync::{PerProcess, lock};

/// Kubernetes and Slurm send SIGKILL 30 seconds after SIGTERM, unless they are told otherwise.
const LONGEST_WAIT: Duration = Duration::from_secs(25);

static WATCH: PerProcess<Arc<Watch>> = PerProcess::new();

/// The process that has a waiting thread. A forked child inherits the handler and not the thread.
static WATCHED_PROCESS: AtomicU32 = AtomicU32::new(0);
static WAKING_PIPE: AtomicI32 = AtomicI32::new(-1);
static HAS_COME: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
struct Watch {
    saves: Mutex<Saves>,
    ended: Condvar,
}

#[derive(Default)]
struct Saves {
    in_flight: BTreeSet<u64>,
    started: u64,
}

/// SIGTERM waits until this is dropped.
pub(crate) struct InFlight {
    watch: Arc<Watch>,
    id: u64,
}

impl InFlight {
    pub fn begin() -> Self {
        let watch = WATCH.lock().clone();
        let mut saves = lock(&watch.saves);
        saves.started += 1;
        let id = saves.started;
        saves.in_flight.insert(id);
        if action() == libc::SIG_DFL && watch.start_thread().is_ok() {
            set_action(our_action());
        }
        drop(saves);
        Self { watch, id }
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let mut saves = lock(&self.watch.saves);
        saves.in_flight.remove(&self.id);
        if saves.in_flight.is_empty() {
            if action() == our_action() {
                set_action(libc::SIG_DFL);
            }
            // Whoever waits for this save must not go on to exit as if no signal had come.
            if HAS_COME.load(SeqCst) {
                end_process();
            }
        }
        self.watch.ended.notify_all();
    }
}

impl Watch {
    fn start_thread(self: &Arc<Self>) -> std::io::Result<()> {
        if WATCHED_PROCESS.load(SeqCst) == std::process::id() {
            return Ok(());
        }
        let (reader, writer) = std::io::pipe()?;
        let watch = self.clone();
        let thread = std::thread::Builder::new().name("parablob-sigterm".into());
        thread.spawn(move || watch.answer_signals(reader))?;
        // The pipe is never closed, so the handler cannot write to a descriptor that was reused.
        WAKING_PIPE.store(writer.into_raw_fd(), SeqCst);
        HAS_COME.store(false, SeqCst);
        WATCHED_PROCESS.store(std::process::id(), SeqCst);
        Ok(())
    }

    /// For each signal, waits for the saves that had begun by then, and raises it again. This loops
    /// because a container's first process survives a SIGTERM that has its default action.
    fn answer_signals(&self, mut pipe: PipeReader) {
        while pipe.read_exact(&mut [0]).is_ok() {
            let saves = lock(&self.saves);
            let newest = saves.started;
            let has_earlier =
                |saves: &mut Saves| saves.in_flight.first().is_some_and(|&id| id <= newest);
            let _saves = self.ended.wait_timeout_while(saves, LONGEST_WAIT, has_earlier);
            if HAS_COME.load(SeqCst) {
                end_process();
            }
        }
    }
}

/// The signal's handler. A second signal, or one in a forked child, ends the process at once. Only
/// calls that POSIX allows in a handler are made.
extern "C" fn on_sigterm(_: libc::c_int) {
    if WATCHED_PROCESS.load(SeqCst) != std::process::id() || HAS_COME.swap(true, SeqCst) {
        return end_process();
    }
    // SAFETY: the byte outlives the call, and the pipe stays open for the life of the process.
    // The write finds room in the pipe, so it does not change `errno` under the interrupted code.
    unsafe { libc::write(WAKING_PIPE.load(SeqCst), [0u8].as_ptr().cast(), 1) };
}

fn end_process() {
    HAS_COME.store(false, SeqCst);
    set_action(libc::SIG_DFL);
    // SAFETY: these calls take no pointers.
    unsafe { libc::kill(libc::getpid(), libc::SIGTERM) };
}

fn our_action() -> libc::sighandler_t {
    on_sigterm as extern "C" fn(libc::c_int) as libc::sighandler_t
}

fn action() -> libc::sighandler_t {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGTERM, std::ptr::null(), &mut current);
        current.sa_sigaction
    }
}

fn set_action(handler: libc::sighandler_t) {
    // SAFETY: zeros are a valid `sigaction`, and `handler` is the default or `on_sigterm`.
    unsafe {
        let mut new: libc::sigaction = std::mem::zeroed();
        new.sa_sigaction = handler;
        new.sa_flags = libc::SA_RESTART;
        libc::sigaction(libc::SIGTERM, &new, std::ptr::null_mut());
    }
}
