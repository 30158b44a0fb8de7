//! The warnings of background saves, kept until the user's thread can give them.
//!
//! A warning that was given on the saving thread would escape the user's filters and
//! `catch_warnings` blocks, and could not be raised as an error.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use parablob::Warning;
use pyo3::prelude::*;

use crate::errors::warn;

/// Clones share one list.
#[derive(Clone, Default)]
pub struct Unheard(Arc<Mutex<Vec<Warning>>>);

impl Unheard {
    fn list(&self) -> MutexGuard<'_, Vec<Warning>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add(&self, warnings: impl IntoIterator<Item = Warning>) {
        self.list().extend(warnings);
    }

    /// A function for the library's `on_warning`, which adds to this list.
    pub fn listener(&self) -> impl Fn(Warning) + Send + Sync + 'static {
        let unheard = self.clone();
        move |warning| unheard.add([warning])
    }

    /// Gives the warnings to Python, and empties the list.
    pub fn warn(&self, py: Python<'_>) -> PyResult<()> {
        let warnings = std::mem::take(&mut *self.list());
        warn(py, &warnings)
    }
}
