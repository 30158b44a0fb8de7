//! Locks and guards.

use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

/// Locks, even after a panic elsewhere: our critical sections leave their data valid at each step.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn wait_while<'a, T>(
    changed: &Condvar,
    guard: MutexGuard<'a, T>,
    condition: impl FnMut(&mut T) -> bool,
) -> MutexGuard<'a, T> {
    changed.wait_while(guard, condition).unwrap_or_else(PoisonError::into_inner)
}

pub(crate) struct OnDrop<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

/// A global that a forked child starts afresh, since a thread of its parent may have held the lock.
pub(crate) struct PerProcess<T>(AtomicPtr<(u32, Mutex<T>)>);

impl<T: Default + Send> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        loop {
            let current = self.0.load(SeqCst);
            // SAFETY: the pointer is null, or to a box that is never freed.
            match unsafe { current.as_ref() } {
                Some((process, value)) if *process == std::process::id() => return lock(value),
                _ => {
                    let fresh = Box::into_raw(Box::new((std::process::id(), Mutex::default())));
                    // A thread that loses this race leaks a few bytes.
                    let _ = self.0.compare_exchange(current, fresh, SeqCst, SeqCst);
                }
            }
        }
    }
}
