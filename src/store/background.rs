//! Saves that run while the caller goes on: one thread, in order, within a memory budget.

use std::collections::VecDeque;
use std::fmt;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex};

use super::save::Engine;
use super::{NewStep, Saved};
use crate::error::{Error, IoContext, Result, err};
use crate::format::check_limits;
use crate::memory::BufferPool;
use crate::parallel::{self, OnDrop, lock, wait_while};
use crate::state::{State, distinct};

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
    unclaimed: VecDeque<Error>,
}

struct Job {
    step: NewStep,
    state: State,
    bytes: usize,
    slot: Arc<Mutex<Slot>>,
}

enum Slot {
    Running,
    Abandoned,
    Done(Box<Result<Saved>>),
}

/// A background save. If it is dropped unread, the store's next call returns its failure.
pub struct PendingSave {
    background: Arc<Background>,
    slot: Arc<Mutex<Slot>>,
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
        let references: Vec<_> = blobs.iter().map(|(_, blob)| *blob).collect();
        let (storages, ties) = distinct(blobs);
        let sizes = || storages.iter().filter_map(|(_, blob)| blob.memory_size());
        let bytes = sizes().fold(0, usize::saturating_add);
        let mut queue = wait_while(&self.changed, lock(&self.queue), |queue| {
            let fits = queue.bytes.saturating_add(bytes) <= engine.options.memory_budget;
            queue.in_flight > 0 && (!fits || queue.in_flight >= MOST_IN_FLIGHT)
        });
        queue.unclaimed.pop_front().map_or(Ok(()), Err)?;
        queue.in_flight += 1;
        queue.bytes += bytes;
        drop(queue);
        let give_back = OnDrop(|| self.release(&mut lock(&self.queue), bytes));

        self.pool.plan_for(sizes());
        let snapshots = storages
            .iter()
            .map(|(name, blob)| blob.snapshot(&self.pool).map_err(|error| error.in_blob(name)));
        let snapshots = snapshots.collect::<Result<Vec<_>>>()?;
        let state = state
            .with_blobs(references.iter().zip(ties).map(|(blob, at)| blob.over(&snapshots[at])));
        drop(snapshots);

        let slot = Arc::new(Mutex::new(Slot::Running));
        let mut queue = lock(&self.queue);
        if !queue.has_worker {
            let background = self.clone();
            let engine = engine.clone();
            let thread = std::thread::Builder::new().name("parablob-save".into());
            thread.spawn(move || background.work(&engine)).cannot("start a thread")?;
            queue.has_worker = true;
        }
        queue.waiting.push_back(Job { step, state, bytes, slot: slot.clone() });
        queue.queued += 1;
        std::mem::forget(give_back);
        Ok(PendingSave { background: self.clone(), slot })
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
            match (&mut *lock(&slot), outcome) {
                (Slot::Abandoned, outcome) => queue.unclaimed.extend(outcome.err()),
                (slot, outcome) => *slot = Slot::Done(outcome.into()),
            }
            queue.finished += 1;
            self.release(&mut queue, bytes);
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
        lock(&self.queue).unclaimed.pop_front().map_or(Ok(()), Err)
    }

    /// For when there is no later call to return the failures from.
    pub fn print_failures(&self) {
        while let Err(error) = self.take_failure() {
            drop(writeln!(std::io::stderr(), "parablob: {error}"));
        }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.print_failures();
    }
}

impl PendingSave {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        matches!(*lock(&self.slot), Slot::Done(_))
    }

    /// Waits until the step is committed and durable, or the save has failed.
    pub fn wait(self) -> Result<Saved> {
        let Background { queue, changed, .. } = &*self.background;
        drop(wait_while(changed, lock(queue), |_| !self.is_finished()));
        match std::mem::replace(&mut *lock(&self.slot), Slot::Abandoned) {
            Slot::Done(outcome) => *outcome,
            _ => unreachable!("it has finished"),
        }
    }
}

impl Drop for PendingSave {
    fn drop(&mut self) {
        let mut queue = lock(&self.background.queue);
        if let Slot::Done(outcome) = std::mem::replace(&mut *lock(&self.slot), Slot::Abandoned) {
            queue.unclaimed.extend(outcome.err());
        }
    }
}

impl fmt::Debug for PendingSave {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PendingSave").field("is_finished", &self.is_finished()).finish()
    }
}
