//! The one queue of background saves: of files, of steps, and of one writer's part of a step.
//!
//! Saves to one destination form a *lane*, and run in the order in which they were started. Lanes
//! run side by side, so a slow bucket does not hold up a local file. The snapshots of all the lanes
//! count against one memory budget.

#[cfg(unix)]
mod sigterm;

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::{Arc, Condvar, Mutex};
use std::task::{Context, Poll};

use futures_channel::oneshot;

use crate::base::cores::Allowance;
use crate::base::error::{IoContext, Result, err};
use crate::base::sync::{PerProcess, lock, wait_while};
use crate::base::warning::{Warning, WarningKind};
use crate::flow::{self, CardSnapshot, NoRoom};
use crate::memory::{BufferPool, host_room};
use crate::state::State;
#[cfg(unix)]
pub(crate) use sigterm::InFlight;

/// Windows sends no SIGTERM for a save to hold back.
#[cfg(not(unix))]
pub(crate) struct InFlight;

#[cfg(not(unix))]
impl InFlight {
    pub fn begin() -> Self {
        Self
    }
}

/// The bytes that snapshots may hold, unless a store is given another budget.
pub(crate) const DEFAULT_BUDGET: usize = 1 << 30;

/// However small the states, a disk that cannot keep up must slow the caller down.
const MOST_IN_A_LANE: usize = 4;

static QUEUE: PerProcess<Arc<Queue>> = PerProcess::new();

thread_local! {
    /// The lane whose save this thread is running.
    static OWN_LANE: RefCell<Option<Lane>> = const { RefCell::new(None) };
}

#[derive(Clone, PartialEq)]
pub(crate) enum Lane {
    /// An absolute path, or an address.
    Path(PathBuf),
    /// A store's handle and its clones, told apart by the memory address of the state that they
    /// share.
    Store(usize),
}

#[derive(Default)]
struct Queue {
    jobs: Mutex<Jobs>,
    changed: Condvar,
}

#[derive(Default)]
struct Jobs {
    /// Saves that are being snapshotted, are waiting or are running.
    unfinished: Vec<Job>,
    next_id: u64,
}

struct Job {
    id: u64,
    lane: Lane,
    bytes: usize,
    /// The job's turn in its lane, which it gets only once it has its snapshot. Nobody may wait for
    /// it before then: a signal's handler may start another save on the very thread that is taking
    /// this snapshot, and would wait for ever.
    turn: Option<u64>,
}

impl Jobs {
    fn new_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }

    fn has(&self, id: u64) -> bool {
        self.unfinished.iter().any(|job| job.id == id)
    }

    fn has_room(&self, lane: &Lane, bytes: usize, budget: usize) -> bool {
        let held = self.unfinished.iter().fold(bytes, |sum, job| sum.saturating_add(job.bytes));
        let in_lane = self.unfinished.iter().filter(|job| job.lane == *lane).count();
        // One save is always let in, however large.
        self.unfinished.is_empty() || held <= budget && in_lane < MOST_IN_A_LANE
    }

    fn has_turn_before(&self, lane: &Lane, turn: u64) -> bool {
        let mut in_lane = self.unfinished.iter().filter(|job| job.lane == *lane);
        in_lane.any(|job| job.turn.is_some_and(|other| other < turn))
    }
}

/// A job's place in the queue, which it gives up when this is dropped.
struct Admission {
    queue: Arc<Queue>,
    id: u64,
}

impl Drop for Admission {
    fn drop(&mut self) {
        lock(&self.queue.jobs).unfinished.retain(|job| job.id != self.id);
        self.queue.changed.notify_all();
    }
}

/// A snapshot that has its place in the queue.
pub(crate) struct Snapshot {
    state: State,
    /// What is left to do for the blobs that are on GPUs.
    card: Option<CardSnapshot>,
    /// Why the state is the caller's own and no copy. The caller then waits for the save.
    no_room: Option<NoRoom>,
    allowance: Allowance,
    lane: Lane,
    admission: Admission,
    in_flight: InFlight,
}

impl Snapshot {
    /// Why this save will not be in the background, if it will not.
    pub fn warning(&self) -> Option<Warning> {
        let NoRoom { needed, room } = self.no_room.as_ref()?;
        let text = format!(
            "a background save needs {} MiB of host memory for what is on the GPU, and this \
             process's share of what is free is {} MiB; it is written before the call returns",
            needed.div_ceil(1 << 20),
            room >> 20
        );
        Some(Warning::new(WarningKind::Wait, text))
    }

    /// Gives the state to `save` on another thread, when its turn comes. `note` sees the result, and
    /// may change it, before anyone who waits for this save goes on.
    pub fn save<T: Send + 'static>(
        self,
        save: impl FnOnce(&State) -> Result<T> + Send + 'static,
        note: impl FnOnce(Result<T>) -> Result<T> + Send + 'static,
    ) -> Result<QueuedSave<T>> {
        let Self { state, card, no_room, allowance, lane, admission, in_flight } = self;
        let turn = admission.take_turn();
        let (sender, result) = oneshot::channel();
        let queued = QueuedSave { queue: admission.queue.clone(), id: admission.id, result };
        let run = move || {
            // The trainer's next step waits for these downloads, so they do not wait for their turn.
            if let Some(card) = card {
                drop(catch_unwind(AssertUnwindSafe(|| allowance.during(|| card.finish()))));
            }
            lane.wait_for_turn(&admission.queue, turn);
            OWN_LANE.set(Some(lane));
            // The closure owns the snapshot, so its memory is free before the job leaves the queue
            // and the budget lets the next one in.
            let saved = catch_unwind(AssertUnwindSafe(move || allowance.during(|| save(&state))));
            let saved = saved.unwrap_or_else(|_| Err(err!(Io, "the background save panicked")));
            #[cfg_attr(not(unix), allow(clippy::drop_non_drop))]
            drop(in_flight);
            let saved = note(saved);
            // The job leaves the queue before its result is sent. Sending may run the awaiting task
            // on this very thread, and that task may wait for this lane.
            drop(admission);
            OWN_LANE.set(None);
            // If the handle has been dropped, nobody wants the result.
            drop(sender.send(saved));
        };
        let thread = std::thread::Builder::new().name("parablob-save".into());
        thread.spawn(run).cannot("start a thread")?;
        if no_room.is_some() {
            queued.wait_until_finished();
        }
        Ok(queued)
    }
}

/// A save that has been started. Its result can be awaited or waited for, once.
pub(crate) struct QueuedSave<T> {
    queue: Arc<Queue>,
    id: u64,
    result: oneshot::Receiver<Result<T>>,
}

impl<T> QueuedSave<T> {
    pub fn is_finished(&self) -> bool {
        !lock(&self.queue.jobs).has(self.id)
    }

    /// Waits until the save has ended, and leaves its result to be taken.
    pub fn wait_until_finished(&self) {
        drop(wait_while(&self.queue.changed, lock(&self.queue.jobs), |jobs| jobs.has(self.id)));
    }

    pub fn wait(&mut self) -> Result<T> {
        pollster::block_on(self)
    }
}

impl<T> Future for QueuedSave<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let no_result = |_| Err(err!(Io, "the background save has no result to give"));
        Pin::new(&mut self.result).poll(context).map(|sent| sent.unwrap_or_else(no_result))
    }
}

impl Lane {
    /// Takes a snapshot of `state`, once the budget has room for it.
    pub fn snapshot(
        self,
        state: &State,
        budget: usize,
        pool: Option<&Arc<BufferPool>>,
    ) -> Result<Snapshot> {
        let in_flight = InFlight::begin();
        let blobs = state.blobs();
        let sizes = flow::memory_sizes(&blobs);
        let admission = self.admit(sizes.iter().copied().fold(0, usize::saturating_add), budget);
        if let Some(pool) = pool {
            pool.plan_for(sizes.into_iter());
        }
        let (state, card, no_room) = match flow::snapshot_for_a_save(&blobs, pool, host_room)? {
            Ok((copies, card)) => (state.with_blobs(copies), card, None),
            Err(no_room) => (state.clone(), None, Some(no_room)),
        };
        let allowance = Allowance::current().beside_a_trainer();
        Ok(Snapshot { state, card, no_room, allowance, lane: self, admission, in_flight })
    }

    /// Waits for the saves that have been started in this lane. If the caller is itself one of
    /// those saves, it returns at once, since it would otherwise wait for itself.
    pub fn wait(&self) {
        if !self.is_own() {
            let queue = QUEUE.lock().clone();
            let turn = lock(&queue.jobs).new_id();
            self.wait_for_turn(&queue, turn);
        }
    }

    /// Whether this thread is running a save of this lane.
    pub fn is_own(&self) -> bool {
        OWN_LANE.with_borrow(|own| own.as_ref() == Some(self))
    }

    fn admit(&self, bytes: usize, budget: usize) -> Admission {
        let queue = QUEUE.lock().clone();
        let mut jobs = wait_while(&queue.changed, lock(&queue.jobs), |jobs| {
            !jobs.has_room(self, bytes, budget)
        });
        let id = jobs.new_id();
        jobs.unfinished.push(Job { id, lane: self.clone(), bytes, turn: None });
        drop(jobs);
        Admission { queue, id }
    }

    fn wait_for_turn(&self, queue: &Queue, turn: u64) {
        drop(wait_while(&queue.changed, lock(&queue.jobs), |jobs| {
            jobs.has_turn_before(self, turn)
        }));
    }
}

impl Admission {
    fn take_turn(&self) -> u64 {
        let mut jobs = lock(&self.queue.jobs);
        let turn = jobs.new_id();
        let own = jobs.unfinished.iter_mut().find(|job| job.id == self.id);
        own.expect("it stays until this is dropped").turn = Some(turn);
        turn
    }
}
