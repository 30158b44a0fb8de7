//! A store's background saves, and who hears how each of them ended.
//!
//! | A save's failure and warnings go to | if |
//! |---|---|
//! | its handle | the handle is waited on |
//! | the store's next call, and its warnings at once to the listener | the handle is dropped unread |
//! | [`Store::settle`] | the handle is still held, and has not been asked |

use std::fmt;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use super::engine::Engine;
use super::{NewStep, Saved, Store};
use crate::base::cores;
use crate::base::error::{Error, Result, print_unheard};
use crate::base::sync::{OnDrop, lock};
use crate::base::warning::{Warning, print_warnings};
use crate::format::check_limits;
use crate::memory::BufferPool;
use crate::saving::{Lane, QueuedSave, Snapshot};
use crate::state::State;

#[derive(Default)]
pub(crate) struct Background {
    ledger: Mutex<Ledger>,
    pool: Arc<BufferPool>,
    has_told_of_no_room: AtomicBool,
}

type Listener = Arc<dyn Fn(Warning) + Send + Sync>;

#[derive(Default)]
struct Ledger {
    /// The saves whose outcome nobody has been told, oldest first.
    saves: Vec<Record>,
    next_id: u64,
    listener: Option<Listener>,
    /// The warnings that were printed last, so that each save does not repeat them.
    printed: Vec<Warning>,
}

struct Record {
    id: u64,
    /// Whether the user still has the save's `PendingSave`.
    is_held: bool,
    /// The save's warnings or its failure, once it has ended.
    end: Option<Result<Vec<Warning>>>,
}

/// A background save. If it is dropped unread, the store's next call returns its failure.
///
/// It can be awaited on any runtime, and is then the same as [`wait`](Self::wait).
pub struct PendingSave<T = Saved> {
    background: Arc<Background>,
    id: u64,
    save: QueuedSave<T>,
}

impl Background {
    fn lane(&self) -> Lane {
        Lane::Store(std::ptr::from_ref(self).addr())
    }

    pub(super) fn save(
        self: &Arc<Self>,
        engine: &Arc<Engine>,
        step: NewStep,
        state: &State,
    ) -> Result<PendingSave> {
        let (number, saver) = (step.step, engine.clone());
        let save = move |state: &State| saver.save(&step, state, saver.options.writing.threads);
        self.start(number, self.snapshot(engine, state)?, save, |saved| saved.warnings.clone())
    }

    fn snapshot(&self, engine: &Engine, state: &State) -> Result<Snapshot> {
        check_limits(state, &engine.options.writing.limits)?;
        let options = &engine.options;
        cores::within(options.writing.threads, || {
            self.snapshot_within(options.memory_budget, state)
        })
    }

    pub fn snapshot_within(&self, budget: usize, state: &State) -> Result<Snapshot> {
        let snapshot = self.lane().snapshot(state, budget, Some(&self.pool))?;
        if let Some(warning) = snapshot.warning()
            && !self.has_told_of_no_room.swap(true, Relaxed)
        {
            self.warn(vec![warning]);
        }
        Ok(snapshot)
    }

    pub fn listen(&self, listener: impl Fn(Warning) + Send + Sync + 'static) {
        lock(&self.ledger).listener = Some(Arc::new(listener));
    }

    pub fn start<T: Send + 'static>(
        self: &Arc<Self>,
        step: u64,
        snapshot: Snapshot,
        save: impl FnOnce(&State) -> Result<T> + Send + 'static,
        warnings_of: fn(&T) -> Vec<Warning>,
    ) -> Result<PendingSave<T>> {
        let id = {
            let mut ledger = lock(&self.ledger);
            ledger.next_id += 1;
            let id = ledger.next_id;
            ledger.saves.push(Record { id, is_held: true, end: None });
            id
        };
        let background = self.clone();
        let note = move |saved: Result<T>| {
            let saved = saved.map_err(|error| {
                error.context(format!("the background save of step {step} failed"))
            });
            let end = saved.as_ref().map(warnings_of).map_err(Error::clone);
            background.update(id, |record| record.end = Some(end));
            saved
        };
        let never_started = OnDrop(|| self.forget(id));
        let save = snapshot.save(save, note)?;
        std::mem::forget(never_started);

        let pending = PendingSave { background: self.clone(), id, save };
        match self.take_failure() {
            Ok(()) => Ok(pending),
            Err(earlier) => Err(earlier.context(format!("step {step} is being saved, but"))),
        }
    }

    fn forget(&self, id: u64) {
        lock(&self.ledger).saves.retain(|record| record.id != id);
    }

    /// Changes a save's record. If the save has now succeeded and has no handle, nobody will ask
    /// for its warnings, so they go to the listener at once.
    fn update(&self, id: u64, change: impl FnOnce(&mut Record)) {
        if let Some(record) = lock(&self.ledger).saves.iter_mut().find(|record| record.id == id) {
            change(record);
        }
        let succeeded = |record: &Record| !record.is_held && matches!(record.end, Some(Ok(_)));
        self.hear(succeeded).expect("none of those has failed");
    }

    /// Reports the chosen saves that have ended, and forgets them. Their warnings go to the
    /// listener, and their failures are returned as one error, which has the kind of the first.
    fn hear(&self, is_chosen: impl Fn(&Record) -> bool) -> Result<()> {
        let is_taken = |record: &mut Record| record.end.is_some() && is_chosen(record);
        let taken = Vec::from_iter(lock(&self.ledger).saves.extract_if(.., is_taken));
        let mut failures = Vec::new();
        for end in taken.into_iter().filter_map(|record| record.end) {
            match end {
                Ok(warnings) => self.warn(warnings),
                Err(failure) => failures.push(failure),
            }
        }
        let Some(last) = failures.pop() else { return Ok(()) };
        let Some(kind) = failures.first().map(Error::kind) else { return Err(last) };
        let earlier = Vec::from_iter(failures.iter().map(Error::to_string));
        Err(last.context(format!("{}; and then", earlier.join("; and then: "))).with_kind(kind))
    }

    fn warn(&self, warnings: Vec<Warning>) {
        let mut ledger = lock(&self.ledger);
        if let Some(listener) = ledger.listener.clone() {
            drop(ledger);
            warnings.into_iter().for_each(&*listener);
            return;
        }
        print_warnings(warnings.iter().filter(|new| !ledger.printed.contains(new)).cloned());
        ledger.printed = warnings;
    }

    /// Waits for the saves that have been started so far.
    pub fn wait(&self) {
        self.lane().wait();
    }

    /// Returns the failures of the saves whose handles were dropped.
    pub fn take_failure(&self) -> Result<()> {
        // A background save that calls the store must not fail for an earlier one.
        if self.lane().is_own() { Ok(()) } else { self.hear(|record| !record.is_held) }
    }

    /// The result of a blocking save that has succeeded. An earlier background failure that nobody
    /// has been told is returned in its place.
    pub fn after(&self, saved: Saved) -> Result<Saved> {
        let Err(earlier) = self.take_failure() else { return Ok(saved) };
        self.warn(saved.warnings);
        Err(earlier.context(format!("step {} is saved, but", saved.step.step)))
    }

    /// Prints the failures, for when no later call is left to return them.
    pub fn print_failures(&self) {
        self.take_failure().unwrap_or_else(print_unheard);
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.hear(|_| true).unwrap_or_else(print_unheard);
    }
}

/// # More on background saves
impl Store {
    /// As [`save_async`](Self::save_async), with your own way to save the snapshot. A writer among
    /// many calls [`save_part`](Self::save_part) in `save`, and carries its receipt.
    ///
    /// `save` runs in its turn among this handle's saves, and is given a handle that does not wait
    /// for it. If the snapshot cannot be taken, `save` is given that failure, so that this writer can
    /// still tell the others.
    pub fn save_async_with<T: Send + 'static>(
        &self,
        step: u64,
        state: &State,
        save: impl FnOnce(&Store, Result<&State>) -> Result<T> + Send + 'static,
    ) -> Result<PendingSave<T>> {
        // This clone is not counted, so that dropping the user's last one still waits.
        let mut store = self.clone();
        store.clones = None;
        let (snapshot, taken) = match self.background.snapshot(&self.engine, state) {
            Ok(snapshot) => (snapshot, Ok(())),
            Err(failure) => (self.background.snapshot(&self.engine, &State::new())?, Err(failure)),
        };
        let save = move |state: &State| save(&store, taken.map(|()| state));
        self.background.start(step, snapshot, save, |_| Vec::new())
    }

    /// Waits for this handle's background saves, and leaves their failures for a later call.
    pub fn wait_until_idle(&self) {
        self.background.wait();
    }

    /// As [`wait`](Self::wait), and also takes the failures and warnings of the saves whose handles
    /// are still held and have not been asked.
    pub fn settle(&self) -> Result<()> {
        self.background.wait();
        self.background.hear(|_| true)
    }

    /// Has the warnings that no [`PendingSave`] takes given to `listener`, on any thread, in place
    /// of standard error.
    pub fn on_warning(&self, listener: impl Fn(Warning) + Send + Sync + 'static) {
        self.background.listen(listener);
    }
}

impl<T> PendingSave<T> {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        self.save.is_finished()
    }

    /// Waits until the save has ended, and leaves its outcome to be asked for.
    pub fn wait_until_finished(&self) {
        self.save.wait_until_finished();
    }

    /// Waits until the step is committed and durable, or the save has failed.
    pub fn wait(mut self) -> Result<T> {
        let outcome = self.save.wait();
        self.background.forget(self.id);
        outcome
    }
}

impl<T> Future for PendingSave<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let outcome = ready!(Pin::new(&mut self.save).poll(context));
        self.background.forget(self.id);
        Poll::Ready(outcome)
    }
}

impl<T> Drop for PendingSave<T> {
    fn drop(&mut self) {
        self.background.update(self.id, |record| record.is_held = false);
    }
}

impl<T> fmt::Debug for PendingSave<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PendingSave").field("is_finished", &self.is_finished()).finish()
    }
}
