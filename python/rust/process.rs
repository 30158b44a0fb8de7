//! The process as a whole: forks, its end, and being the command.

use std::io::Write;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use pyo3::prelude::*;

/// A forked child has none of its parent's threads, so it must neither wait for them nor take
/// their locks: it lets go of what it inherited without dropping it.
pub struct NotInherited<T> {
    process: u32,
    value: Option<T>,
}

impl<T> NotInherited<T> {
    pub fn new(value: T) -> Self {
        Self { process: std::process::id(), value: Some(value) }
    }

    pub fn peek(&self) -> Option<&T> {
        self.value.as_ref().filter(|_| self.process == std::process::id())
    }

    pub fn get(&mut self) -> &mut Option<T> {
        if std::mem::replace(&mut self.process, std::process::id()) != std::process::id() {
            std::mem::forget(self.value.take());
        }
        &mut self.value
    }
}

impl<T> Drop for NotInherited<T> {
    fn drop(&mut self) {
        self.get();
    }
}

/// The process in which a background save has failed with nobody left to hear of it.
static LOSER: AtomicU32 = AtomicU32::new(0);

/// Prints the failure, and makes the process end with status 1 once the interpreter has finished
/// all else. A scheduler must not take a job whose last checkpoint was lost for a success.
#[pyfunction]
pub fn lose_a_save(failure: &str) {
    extern "C" fn fail() {
        if has_lost_a_save() {
            std::process::exit(1);
        }
    }
    drop(writeln!(std::io::stderr(), "parablob: {failure}"));
    if LOSER.swap(std::process::id(), Relaxed) == 0 {
        // SAFETY: both callers hold the GIL. The function calls nothing of Python's, which is gone
        // by then.
        unsafe { pyo3::ffi::Py_AtExit(Some(fail)) };
    }
}

#[pyfunction]
pub fn has_lost_a_save() -> bool {
    LOSER.load(Relaxed) == std::process::id()
}

#[pyfunction]
pub fn run_command(py: Python<'_>, arguments: Vec<std::ffi::OsString>) -> u8 {
    py.detach(|| parablob::cli::run(arguments))
}
