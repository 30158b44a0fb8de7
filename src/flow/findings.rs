//! What is known of stored chunks, so that one that many steps share is checked once.

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;

use crate::base::error::{Error, Result};
use crate::base::sync::lock;

/// Chunks are known by a digest of their hash and their places.
#[derive(Debug, Default)]
pub(crate) struct Findings {
    good: Mutex<HashSet<u128>>,
    lost: Mutex<HashMap<u128, Error>>,
}

impl Findings {
    /// Runs `check` unless its outcome is known.
    pub fn check_once(&self, chunk: u128, check: impl FnOnce() -> Result<()>) -> Result<()> {
        if !lock(&self.good).contains(&chunk) {
            self.expect_no_loss(chunk)?;
            check()?;
            lock(&self.good).insert(chunk);
        }
        Ok(())
    }

    pub fn note_loss(&self, chunk: u128, error: &Error) {
        lock(&self.lost).insert(chunk, error.clone());
    }

    pub fn has_losses(&self) -> bool {
        !lock(&self.lost).is_empty()
    }

    pub fn expect_no_loss(&self, chunk: u128) -> Result<()> {
        lock(&self.lost).get(&chunk).cloned().map_or(Ok(()), Err)
    }

    /// For when the chunks may have changed since.
    pub fn forget(&self) {
        lock(&self.good).clear();
        lock(&self.lost).clear();
    }
}
