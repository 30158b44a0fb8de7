//! Saves that run while the caller goes on: one thread, in order, within a memory budget.

use std::collections::VecDeque;
use std::fmt;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::{Arc, Condvar, Mutex};
use std::task::{Context, Poll, Waker};

use super::engine::Engine;
use super::{NewStep, Saved};
use crate::base::error::{Error, IoContext, Result, err, print_unheard};
use crate::base::outcome::Outcome;
use crate::base::parallel;
use crate::base::sync::{OnDrop, lock, wait_while};
use crate::base::warning::Warning;
use crate::flow;
use crate::format::check_limits;
use crate::memory::BufferPool;
use crate::state::State;

/// However small the states, a disk that cannot keep up must slow the caller down.
const MOST_IN_FLIGHT: usize = 4;

#[derive(Default)]
pub(super) struct Background {
    queue: Mutex<Queue>,
    changed: Condvar,
    pool: Arc<BufferPool>,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Job>,
    /// Saves that are being snapshotted, are waiting or are running, and the bytes that they hold.
    in_flight: usize,
    bytes: usize,
    queued: u64,
    finished: u64,
    has_worker: bool,
    /// Failures whose handles were dropped.
    unclaimed: Vec<Error>,
    /// The warnings that were printed last, so that each save does not repeat them.
    printed: Vec<String>,
}

impl Queue {
    /// Takes the outcome of a save whose handle was dropped.
    fn inherit(&mut self, outcome: Result<Saved>) {
        match outcome {
            Ok(saved) => self.print(&saved.warnings),
            Err(error) => self.unclaimed.push(error),
        }
    }

    fn print(&mut self, warnings: &[Warning]) {
        let texts: Vec<_> = warnings.iter().map(Warning::to_string).collect();
        for text in texts.iter().filter(|text| !self.printed.contains(text)) {
            print_unheard(format_args!("warning: {text}"));
        }
        self.printed = texts;
    }
}

struct Job {
    step: NewStep,
    state: State,
    bytes: usize,
    slot: Arc<Outcome<Result<Saved>>>,
}

/// A background save. If it is dropped unread, the store's next call returns its failure.
///
/// It can be awaited on any runtime, and is then the same as [`wait`](Self::wait).
pub struct PendingSave {
    background: Arc<Background>,
    slot: Arc<Outcome<Result<Saved>>>,
}

impl Background {
    pub fn save(
        self: &Arc<Self>,
        engine: &Arc<Engine>,
        step: NewStep,
        state: &State,
    ) -> Result<PendingSave> {
        check_limits(state, &engine.options.writing.limits)?;
        let blobs = state.blobs();
        let sizes = flow::memory_sizes(&blobs);
        let bytes = sizes.iter().copied().fold(0, usize::saturating_add);
        let mut queue = wait_while(&self.changed, lock(&self.queue), |queue| {
            let fits = queue.bytes.saturating_add(bytes) <= engine.options.memory_budget;
            queue.in_flight > 0 && (!fits || queue.in_flight >= MOST_IN_FLIGHT)
        });

        queue.in_flight += 1;
        queue.bytes += bytes;
        drop(queue);
        let give_back = OnDrop(|| self.release(&mut lock(&self.queue), bytes));

        self.pool.plan_for(sizes.into_iter());
        let state = state.with_blobs(flow::snapshot_all(&blobs, &self.pool)?);

        let slot = Arc::new(Outcome::new());
        let mut queue = lock(&self.queue);
        if !queue.has_worker {
            let background = self.clone();
            let engine = engine.clone();
            let thread = std::thread::Builder::new().name("parablob-save".into());
            thread.spawn(move || background.work(&engine)).cannot("start a thread")?;
            queue.has_worker = true;
        }
        let earlier = joined(&mut queue.unclaimed)
            .map_err(|error| error.context(format!("step {} is being saved, but", step.step)));
        queue.waiting.push_back(Job { step, state, bytes, slot: slot.clone() });
        queue.queued += 1;
        std::mem::forget(give_back);
        drop(queue);
        let pending = PendingSave { background: self.clone(), slot };
        earlier.map(|()| pending)
    }

    fn release(&self, queue: &mut Queue, bytes: usize) {
        queue.in_flight -= 1;
        queue.bytes -= bytes;
        self.changed.notify_all();
    }

    fn work(&self, engine: &Engine) {
        let threads = match engine.options.writing.threads {
            0 => parallel::half_the_cores(),
            chosen => chosen,
        };
        let mut queue = lock(&self.queue);
        while let Some(Job { step, state, bytes, slot }) = queue.waiting.pop_front() {
            drop(queue);
            let outcome = catch_unwind(AssertUnwindSafe(|| engine.save(&step, &state, threads)))
                .unwrap_or_else(|_| Err(err!(Io, "it panicked")))
                .map_err(|error| {
                    error.context(format!("the background save of step {} failed", step.step))
                });
            drop(state);
            queue = lock(&self.queue);
            let waker = slot.give(outcome).unwrap_or_else(|unwanted| {
                queue.inherit(unwanted);
                None
            });
            queue.finished += 1;
            self.release(&mut queue, bytes);
            // A waker may run the task at once, and the task may use the store.
            drop(queue);
            waker.into_iter().for_each(Waker::wake);
            queue = lock(&self.queue);
        }
        queue.has_worker = false;
    }

    /// Waits for the saves that have been started so far.
    pub fn wait(&self) {
        let queue = lock(&self.queue);
        let queued = queue.queued;
        drop(wait_while(&self.changed, queue, |queue| queue.finished < queued));
    }

    pub fn take_failure(&self) -> Result<()> {
        joined(&mut lock(&self.queue).unclaimed)
    }

    /// What a blocking save returns once it has succeeded.
    pub fn after(&self, saved: Saved) -> Result<Saved> {
        let Err(earlier) = self.take_failure() else { return Ok(saved) };
        lock(&self.queue).print(&saved.warnings);
        Err(earlier.context(format!("step {} is saved, but", saved.step.step)))
    }

    /// For when there is no later call to return the failures from.
    pub fn print_failures(&self) {
        self.take_failure().unwrap_or_else(print_unheard);
    }
}

/// Takes the failures, as one error of the first one's kind.
fn joined(failures: &mut Vec<Error>) -> Result<()> {
    let mut failures = failures.drain(..);
    let Some(first) = failures.next() else { return Ok(()) };
    let later: Vec<_> = failures.map(|error| error.to_string()).collect();
    Err(if later.is_empty() {
        first
    } else {
        first.context(format!("{}; and before that", later.join("; ")))
    })
}

impl Drop for Background {
    fn drop(&mut self) {
        self.print_failures();
    }
}

impl PendingSave {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        self.slot.is_ready()
    }

    /// Waits until the step is committed and durable, or the save has failed.
    pub fn wait(self) -> Result<Saved> {
        self.slot.wait()
    }
}

impl Future for PendingSave {
    type Output = Result<Saved>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.slot.poll(context.waker())
    }
}

impl Drop for PendingSave {
    fn drop(&mut self) {
        let mut queue = lock(&self.background.queue);
        self.slot.close().into_iter().for_each(|outcome| queue.inherit(outcome));
    }
}

impl fmt::Debug for PendingSave {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PendingSave").field("is_finished", &self.is_finished()).finish()
    }
}
