//! A result that another thread will give, to be waited for or awaited.

use std::sync::{Condvar, Mutex};
use std::task::{Poll, Waker};

use super::sync::{lock, wait_while};

pub(crate) struct Outcome<T> {
    stage: Mutex<Stage<T>>,
    given: Condvar,
}

enum Stage<T> {
    Awaited(Option<Waker>),
    Given(T),
    /// It has been taken, or nobody wants it.
    Closed,
}

impl<T> Outcome<T> {
    pub fn new() -> Self {
        Self { stage: Mutex::new(Stage::Awaited(None)), given: Condvar::new() }
    }

    /// Returns the value if nobody wants it, and otherwise whoever is to be woken.
    pub fn give(&self, value: T) -> Result<Option<Waker>, T> {
        let mut stage = lock(&self.stage);
        let Stage::Awaited(waker) = &mut *stage else { return Err(value) };
        let waker = waker.take();
        *stage = Stage::Given(value);
        self.given.notify_all();
        Ok(waker)
    }

    pub fn is_ready(&self) -> bool {
        !matches!(*lock(&self.stage), Stage::Awaited(_))
    }

    pub fn wait_until_ready(&self) {
        drop(wait_while(&self.given, lock(&self.stage), |stage| {
            matches!(stage, Stage::Awaited(_))
        }));
    }

    /// Takes the value if it is there. One that comes later is not wanted.
    pub fn close(&self) -> Option<T> {
        match std::mem::replace(&mut *lock(&self.stage), Stage::Closed) {
            Stage::Given(value) => Some(value),
            _ => None,
        }
    }

    pub fn wait(&self) -> T {
        self.wait_until_ready();
        self.close().expect("the outcome was taken before")
    }

    pub fn poll(&self, waker: &Waker) -> Poll<T> {
        if let Stage::Awaited(known) = &mut *lock(&self.stage) {
            *known = Some(waker.clone());
            return Poll::Pending;
        }
        Poll::Ready(self.wait())
    }
}
