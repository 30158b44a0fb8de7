//! Spreading work over threads.
//!
//! Threads live for one call. With no pool there is nothing to configure, to fight a trainer's
//! own pool, or to be left dead in the child of a `fork`.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError, mpsc};
use std::thread;

use crate::base::error::{Error, Result};
use crate::base::progress;
use crate::base::sync::{OnDrop, lock, wait_while};

/// Starting a thread costs about as much as handling a tenth of this.
pub(super) const BYTES_PER_THREAD: usize = 2 << 20;
/// Memory and disks are saturated by then, and each thread holds buffers.
const MOST_DEFAULT_THREADS: usize = 16;

/// The threads worth using on `bytes`. `requested` is 0 for the default.
pub(crate) fn threads_for(requested: usize, bytes: usize) -> usize {
    static CORES: OnceLock<usize> = OnceLock::new();
    let most = match requested {
        0 => {
            let cores = *CORES.get_or_init(|| {
                thread::available_parallelism().map_or(1, usize::from).min(MOST_DEFAULT_THREADS)
            });
            if SHARES_THE_CORES.get() { cores.div_ceil(2) } else { cores }
        }
        requested => requested,
    };
    (bytes / BYTES_PER_THREAD).clamp(1, most)
}

/// As [`threads_for`], for threads that also wait for a disk, which needs several requests at once.
pub(crate) fn threads_for_reading(requested: usize, bytes: usize) -> usize {
    threads_for(if requested == 0 { threads_for(0, usize::MAX).max(4) } else { requested }, bytes)
}

/// What each thread of one operation keeps between its jobs.
pub(crate) trait PerThread {
    /// What all the threads of the operation share.
    type Common: Default + Sync;

    fn new(common: &Self::Common) -> Self;
}

impl PerThread for () {
    type Common = ();

    fn new((): &()) {}
}

/// Starts threads whose waits are cancelled with this one's. Dropping the result waits for them,
/// and goes on calling the watch: only this thread may be able to hear a signal.
fn start_helpers<'scope>(
    scope: &'scope thread::Scope<'scope, '_>,
    count: usize,
    help: &'scope (impl Fn() + Sync),
) -> OnDrop<impl FnMut()> {
    let (running, all_ended) = mpsc::channel::<()>();
    for _ in 0..count {
        let running = running.clone();
        let of_waits = progress::of_waits();
        // If the system has no thread to give, those that we have do its share.
        drop(thread::Builder::new().spawn_scoped(scope, move || {
            progress::with_waits_of(of_waits, help);
            drop(running);
        }));
    }
    OnDrop(move || drop(progress::receive(&all_ended)))
}

/// Runs `work` on each job, with one `S` for each thread. Returns the earliest job's
/// error.
pub(crate) fn for_each<J, S: PerThread>(
    threads: usize,
    mut jobs: impl Iterator<Item = J> + Send,
    work: impl Fn(J, &mut S) -> Result<()> + Sync,
) -> Result<()> {
    let common = S::Common::default();
    if threads <= 1 {
        let mut scratch = S::new(&common);
        return jobs.try_for_each(|job| work(job, &mut scratch));
    }
    let queue = Mutex::new((jobs.fuse().enumerate(), None::<(usize, Error)>));
    let next = || match &mut *lock(&queue) {
        (jobs, None) => jobs.next(),
        _ => None,
    };
    let run = || {
        let mut scratch = S::new(&common);
        while let Some((number, job)) = next() {
            if let Err(error) = work(job, &mut scratch) {
                let failure = &mut lock(&queue).1;
                if failure.as_ref().is_none_or(|(earliest, _)| number < *earliest) {
                    *failure = Some((number, error));
                }
            }
        }
    };
    thread::scope(|scope| {
        let _helpers = start_helpers(scope, threads - 1, &run);
        run();
    });
    lock(&queue).1.take().map_or(Ok(()), |(_, error)| Err(error))
}

/// Runs `work` on each job, where nothing can fail.
pub(crate) fn for_all<J>(
    threads: usize,
    jobs: impl Iterator<Item = J> + Send,
    work: impl Fn(J) + Sync,
) {
    let done = for_each(threads, jobs, |job, _: &mut ()| {
        work(job);
        Ok(())
    });
    debug_assert!(done.is_ok());
}

thread_local! {
    static SHARES_THE_CORES: Cell<bool> = const { Cell::new(false) };
}

/// The threads for a trainer, while a background save runs on the others.
pub(crate) fn half_the_cores() -> usize {
    threads_for(0, usize::MAX).div_ceil(2)
}

/// Halves the default threads of the work that this thread starts, which runs beside a trainer.
pub(crate) fn leave_half_the_cores() {
    SHARES_THE_CORES.set(true);
}

struct Window<I, B, R> {
    jobs: I,
    idle_buffers: Vec<B>,
    /// One slot for each job that is started and not consumed.
    slots: VecDeque<Option<(Result<R>, B)>>,
    consumed: usize,
    exhausted: bool,
    stopped: bool,
}

/// Runs `prepare` on several threads, and `consume` on this one in the jobs' order.
///
/// A job has one `B` from its start until it is consumed, and there are three for two
/// threads, so memory does not grow when the consumer is slow.
pub(crate) fn ordered<J, S: PerThread, B: Default + Send, R: Send>(
    threads: usize,
    jobs: impl Iterator<Item = J> + Send,
    prepare: impl Fn(J, &mut B, &mut S) -> Result<R> + Sync,
    mut consume: impl FnMut(R, &mut B) -> Result<()>,
) -> Result<()> {
    let window = Mutex::new(Window {
        jobs: jobs.fuse(),
        idle_buffers: (0..threads + threads.div_ceil(2)).map(|_| B::default()).collect(),
        slots: VecDeque::new(),
        consumed: 0,
        exhausted: false,
        stopped: false,
    });
    let changed = Condvar::new();
    let common = S::Common::default();
    let stop = || {
        lock(&window).stopped = true;
        changed.notify_all();
    };
    // Prepares the next job, if there are a job and a buffer.
    let prepare_next = |mut shared: MutexGuard<'_, Window<_, B, R>>, scratch: &mut S| {
        let Some(mut buffer) = shared.idle_buffers.pop() else { return };
        let Some(job) = Iterator::next(&mut shared.jobs) else {
            shared.exhausted = true;
            return changed.notify_all();
        };
        let number = shared.consumed + shared.slots.len();
        shared.slots.push_back(None);
        drop(shared);
        let prepared = prepare(job, &mut buffer, scratch);
        let mut shared = lock(&window);
        let slot = number - shared.consumed;
        shared.slots[slot] = Some((prepared, buffer));
        changed.notify_all();
    };
    let help = || {
        // Without this, a panic here would leave the consumer waiting for ever.
        let _stop_on_panic = OnDrop(|| {
            if thread::panicking() {
                stop()
            }
        });
        let mut scratch = S::new(&common);
        loop {
            let shared = wait_while(&changed, lock(&window), |w| {
                w.idle_buffers.is_empty() && !w.stopped && !w.exhausted
            });
            if shared.stopped || shared.exhausted {
                return;
            }
            prepare_next(shared, &mut scratch);
        }
    };
    thread::scope(|scope| {
        let _helpers = start_helpers(scope, threads.saturating_sub(1), &help);
        let _stop = OnDrop(stop);
        let mut scratch = S::new(&common);
        loop {
            let is_held_up = |w: &mut Window<_, B, R>| {
                matches!(w.slots.front(), Some(None))
                    && (w.exhausted || w.idle_buffers.is_empty())
                    && !w.stopped
            };
            let (mut shared, wait) = changed
                .wait_timeout_while(lock(&window), progress::BETWEEN_LOOKS, is_held_up)
                .unwrap_or_else(PoisonError::into_inner);
            if wait.timed_out() {
                drop(shared);
                progress::advance(progress::of_waits().as_ref(), 0)?;
                continue;
            }
            if let Some((prepared, mut buffer)) = shared.slots.front_mut().and_then(Option::take) {
                shared.slots.pop_front();
                shared.consumed += 1;
                drop(shared);
                consume(prepared?, &mut buffer)?;
                lock(&window).idle_buffers.push(buffer);
                changed.notify_all();
            } else if shared.stopped || shared.exhausted {
                // If a helper panicked, the scope passes that on.
                return Ok(());
            } else {
                prepare_next(shared, &mut scratch);
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::error::ensure;

    #[test]
    fn results_arrive_in_order_and_stop_at_the_first_error() {
        for threads in [1, 2, 7] {
            let mut seen = Vec::new();
            let prepare = |job: usize, buffer: &mut usize, _: &mut ()| {
                ensure!(job < 900, Io, "job {job}");
                *buffer = job * 2;
                Ok(job)
            };
            let error = ordered(threads, 0..1000, prepare, |job, buffer| {
                seen.push((job, *buffer));
                Ok(())
            });
            assert_eq!(error.unwrap_err().to_string(), "job 900");
            assert_eq!(seen, (0..900).map(|job| (job, job * 2)).collect::<Vec<_>>());
        }
    }

    #[test]
    #[should_panic(expected = "panicked")]
    fn a_panic_in_a_job_is_passed_on() {
        let prepare = |job: usize, _: &mut (), _: &mut ()| {
            if job == 50 { panic!("the job panicked") } else { Ok(()) }
        };
        drop(ordered(4, 0..1000, prepare, |(), ()| Ok(())));
    }
}
