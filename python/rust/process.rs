//! The process as a whole: forks, its end, and being the command.

use pyo3::prelude::*;

/// A forked child has none of its parent's threads, so it must neither wait for them nor take
/// their locks: it lets go of what it inherited without dropping it.
pub struct OfProcess<T> {
    process: u32,
    value: Option<T>,
}

impl<T> OfProcess<T> {
    pub fn new(value: T) -> Self {
        Self { process: std::process::id(), value: Some(value) }
    }

    pub fn get(&mut self) -> &mut Option<T> {
        if std::mem::replace(&mut self.process, std::process::id()) != std::process::id() {
            std::mem::forget(self.value.take());
        }
        &mut self.value
    }
}

impl<T> Drop for OfProcess<T> {
    fn drop(&mut self) {
        self.get();
    }
}

/// Makes the process end with status 1, once the interpreter has finished all else.
#[pyfunction]
pub fn fail_at_exit() {
    extern "C" fn fail() {
        std::process::exit(1);
    }
    // SAFETY: the function calls nothing of Python's, which is gone by then.
    unsafe { pyo3::ffi::Py_AtExit(Some(fail)) };
}

#[pyfunction]
pub fn run_command(py: Python<'_>, arguments: Vec<std::ffi::OsString>) -> u8 {
    py.detach(|| parablob::cli::run(arguments))
}
