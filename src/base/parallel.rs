//! Spreading work over threads.
//!
//! Threads live for one call. With no pool there is nothing to configure, to fight a trainer's
//! own pool, or to be left dead in the child of a `fork`.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;

use crate::base::cores::Allowance;
pub(crate) use crate::base::cores::{threads_for, threads_for_computing, threads_for_waiting};
use crate::base::error::{Error, Result};
use crate::base::progress;
use crate::base::sync::{OnDrop, lock, wait_while};

/// With more threads than this, the one that takes their results in order does nothing else. While
/// it ran a job of its own, all the others would be waiting for it.
const MOST_WITH_A_WORKING_CONSUMER: usize = 4;

/// What each thread of one operation keeps between its jobs.
pub(crate) trait PerThread {
    /// What all the threads of the operation share.
    type Common: Default + Sync;

    fn new(common: &Self::Common) -> Self;

    /// Whether one of this thread's jobs has had to wait for a disk.
    fn has_waited(&self) -> bool {
        false
    }
}

impl PerThread for () {
    type Common = ();

    fn new((): &()) {}
}

/// Threads that help this one. They inherit its allowance, and their waits are cancelled with its own.
struct Helpers<'scope, 'env, F> {
    scope: &'scope thread::Scope<'scope, 'env>,
    help: &'scope F,
    started: usize,
    /// Each helper holds a clone, so the channel closes when all have ended.
    running: Option<mpsc::Sender<()>>,
    all_ended: mpsc::Receiver<()>,
}

impl<'scope, 'env, F: Fn() + Sync> Helpers<'scope, 'env, F> {
    fn new(scope: &'scope thread::Scope<'scope, 'env>, help: &'scope F) -> Self {
        let (running, all_ended) = mpsc::channel();
        Self { scope, help, started: 0, running: Some(running), all_ended }
    }

    /// If the system has no more threads to give, those that we have do all the work.
    fn grow_to(&mut self, count: usize) {
        while self.started < count {
            let (running, help) = (self.running.clone(), self.help);
            let (of_waits, allowance) = (progress::of_waits(), Allowance::current());
            let spawned = thread::Builder::new().spawn_scoped(self.scope, move || {
                allowance.during(|| progress::with_waits_of(of_waits, help));
                drop(running);
            });
            if spawned.is_err() {
                return;
            }
            self.started += 1;
        }
    }
}

impl<F> Drop for Helpers<'_, '_, F> {
    /// Goes on calling the progress's watch while it waits, since this thread may be the only one
    /// that can hear a signal.
    fn drop(&mut self) {
        self.running = None;
        drop(progress::receive(&self.all_ended));
    }
}

/// Runs `work` on each job, with one `S` for each thread. Returns the earliest job's error.
pub(crate) fn for_each<J, S: PerThread>(
    threads: usize,
    jobs: impl Iterator<Item = J> + Send,
    work: impl Fn(J, &mut S) -> Result<()> + Sync,
) -> Result<()> {
    for_each_on(threads, threads, jobs, work)
}

/// As [`for_each`], for jobs that read `bytes` in all. They start on the cores, and get more threads
/// once one has [waited](PerThread::has_waited). `requested` is the user's choice, or 0.
pub(crate) fn for_each_read<J, S: PerThread>(
    requested: usize,
    bytes: usize,
    jobs: impl Iterator<Item = J> + Send,
    work: impl Fn(J, &mut S) -> Result<()> + Sync,
) -> Result<()> {
    let at_first = threads_for_computing(requested, bytes);
    for_each_on(at_first, threads_for_waiting(requested, bytes), jobs, work)
}

fn for_each_on<J, S: PerThread>(
    at_first: usize,
    after_a_wait: usize,
    mut jobs: impl Iterator<Item = J> + Send,
    work: impl Fn(J, &mut S) -> Result<()> + Sync,
) -> Result<()> {
    let common = S::Common::default();
    if at_first <= 1 && after_a_wait <= 1 {
        let mut scratch = S::new(&common);
        return jobs.try_for_each(|job| work(job, &mut scratch));
    }
    let queue = Mutex::new((jobs.fuse().enumerate(), None::<(usize, Error)>));
    // Returns false once the jobs have run out, or one has failed.
    let run_next = |scratch: &mut S| {
        let next = match &mut *lock(&queue) {
            (jobs, None) => jobs.next(),
            _ => None,
        };
        let Some((number, job)) = next else { return false };
        if let Err(error) = work(job, scratch) {
            let failure = &mut lock(&queue).1;
            if failure.as_ref().is_none_or(|(earliest, _)| number < *earliest) {
                *failure = Some((number, error));
            }
        }
        true
    };
    let help = || {
        let mut scratch = S::new(&common);
        while run_next(&mut scratch) {}
    };
    thread::scope(|scope| {
        let mut helpers = Helpers::new(scope, &help);
        helpers.grow_to(at_first.saturating_sub(1));
        let mut scratch = S::new(&common);
        while run_next(&mut scratch) {
            if scratch.has_waited() {
                helpers.grow_to(after_a_wait.saturating_sub(1));
            }
        }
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
    // Each wakes only a thread that can go on: one helper for a buffer, and the consumer for the
    // result that is next in order.
    let (buffer_is_idle, next_is_ready) = (Condvar::new(), Condvar::new());
    let wake_all = || {
        buffer_is_idle.notify_all();
        next_is_ready.notify_all();
    };
    let common = S::Common::default();
    let stop = || {
        lock(&window).stopped = true;
        wake_all();
    };
    // Prepares the next job, if there are a job and a buffer.
    let prepare_next = |mut shared: MutexGuard<'_, Window<_, B, R>>, scratch: &mut S| {
        let Some(mut buffer) = shared.idle_buffers.pop() else { return };
        let Some(job) = Iterator::next(&mut shared.jobs) else {
            shared.exhausted = true;
            return wake_all();
        };
        let number = shared.consumed + shared.slots.len();
        shared.slots.push_back(None);
        drop(shared);
        let prepared = prepare(job, &mut buffer, scratch);
        let mut shared = lock(&window);
        let slot = number - shared.consumed;
        shared.slots[slot] = Some((prepared, buffer));
        drop(shared);
        if slot == 0 {
            next_is_ready.notify_one();
        }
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
            let shared = wait_while(&buffer_is_idle, lock(&window), |w| {
                w.idle_buffers.is_empty() && !w.stopped && !w.exhausted
            });
            if shared.stopped || shared.exhausted {
                return;
            }
            prepare_next(shared, &mut scratch);
        }
    };
    thread::scope(|scope| {
        let mut helpers = Helpers::new(scope, &help);
        helpers.grow_to(threads.saturating_sub(1));
        let also_prepares = helpers.started < MOST_WITH_A_WORKING_CONSUMER;
        let _stop = OnDrop(stop);
        let mut scratch = S::new(&common);
        let has_nothing_to_do = |w: &mut Window<_, B, R>| {
            let can_prepare = also_prepares && !w.exhausted && !w.idle_buffers.is_empty();
            let has_finished = w.stopped || w.exhausted && w.slots.is_empty();
            !(matches!(w.slots.front(), Some(Some(_))) || can_prepare || has_finished)
        };
        loop {
            let (mut shared, wait) = next_is_ready
                .wait_timeout_while(lock(&window), progress::BETWEEN_LOOKS, has_nothing_to_do)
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
                buffer_is_idle.notify_one();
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
        for threads in [1, 2, 7, 64] {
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
    fn reads_get_more_threads_only_once_one_has_waited() {
        struct Reading(bool);

        impl PerThread for Reading {
            type Common = ();

            fn new((): &()) -> Self {
                Self(false)
            }

            fn has_waited(&self) -> bool {
                self.0
            }
        }

        let seen = Mutex::new(std::collections::HashSet::new());
        // The first job runs alone. The barrier holds each of the others until all five have a thread.
        let together = std::sync::Barrier::new(5);
        let read = |job: usize, reading: &mut Reading| {
            reading.0 = true;
            if job > 0 {
                together.wait();
            }
            lock(&seen).insert(thread::current().id());
            Ok(())
        };
        for_each_on(1, 5, 0..6, read).unwrap();
        assert_eq!(lock(&seen).drain().count(), 5);

        let hit = |_, _: &mut Reading| {
            lock(&seen).insert(thread::current().id());
            Ok(())
        };
        for_each_on(1, 5, 0..1000, hit).unwrap();
        assert_eq!(lock(&seen).len(), 1);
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
