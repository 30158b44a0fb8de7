//! Saving one file while the caller goes on.

use std::collections::HashMap;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::SaveOptions;
use crate::backend;
use crate::base::error::{IoContext, Result, err, print_unheard};
use crate::base::outcome::Outcome;
use crate::base::parallel::half_the_cores;
use crate::base::sync::PerProcess;
use crate::format::check_limits;
use crate::state::State;

type Shared = Arc<Outcome<Result<()>>>;

/// The last background save of each path, for the next save of that path to wait for.
static LAST: PerProcess<HashMap<PathBuf, Shared>> = PerProcess::new();

/// A background save of a file. It can be awaited on any runtime.
///
/// Dropping it waits for the save, and prints a failure on standard error.
#[must_use = "dropping this waits for the save"]
pub struct PendingFile(Shared);

fn absolute(path: &Path) -> PathBuf {
    let local = Some(path).filter(|path| !backend::is_remote(path));
    local.and_then(|path| std::path::absolute(path).ok()).unwrap_or_else(|| path.to_owned())
}

/// Waits for the background saves of a path, so that none of them lands on top of a later save.
pub(super) fn wait_for_earlier(path: &Path) {
    let earlier = LAST.lock().get(&absolute(path)).cloned();
    if let Some(earlier) = earlier.filter(|_| !IS_IN_TURN.get()) {
        earlier.wait_until_ready();
    }
}

thread_local! {
    /// Whether this thread is a background save whose turn has come.
    static IS_IN_TURN: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

impl SaveOptions {
    /// Takes a [snapshot](State::snapshot), and [saves](Self::save) it on another thread. Saves to
    /// one path land in the order in which they were started.
    ///
    /// This call fails as a snapshot does, or with [`Limit`](crate::ErrorKind::Limit). The handle
    /// gives the errors of [writing](crate::ErrorKind#writing).
    ///
    /// ```
    /// # use parablob::{Blob, SaveOptions, State};
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path().join("model.pblob");
    /// let mut weight = Blob::from(vec![1f32; 9]);
    /// let pending = SaveOptions::new().save_async(&State::from_iter([("w", &weight)]), &path)?;
    /// weight.fill(2.0)?; // the save keeps the old values
    /// pending.wait()?;
    /// # assert_eq!(parablob::open(&path)?.get::<Vec<f32>>("w")?, [1.0; 9]);
    /// # Ok::<(), parablob::Error>(())
    /// ```
    pub fn save_async(&self, state: &State, path: impl AsRef<Path>) -> Result<PendingFile> {
        check_limits(state, &self.settings.limits)?;
        let state = state.snapshot()?;
        let path = absolute(path.as_ref());
        let threads =
            if self.settings.threads == 0 { half_the_cores() } else { self.settings.threads };
        let options = self.clone().threads(threads);
        let outcome = Arc::new(Outcome::new());
        let mut last = LAST.lock();
        last.retain(|_, outcome| !outcome.is_ready());
        let earlier = last.get(&path).cloned();
        let save = {
            let outcome = outcome.clone();
            let path = path.clone();
            move || {
                earlier.inspect(|earlier| earlier.wait_until_ready());
                IS_IN_TURN.set(true);
                let saved = catch_unwind(AssertUnwindSafe(move || options.save(&state, path)));
                let waker = outcome
                    .give(saved.unwrap_or_else(|_| Err(err!(Io, "the background save panicked"))));
                waker.into_iter().flatten().for_each(Waker::wake);
            }
        };
        std::thread::Builder::new()
            .name("parablob-save".into())
            .spawn(save)
            .cannot("start a thread")?;
        last.insert(path, outcome.clone());
        Ok(PendingFile(outcome))
    }
}

impl PendingFile {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        self.0.is_ready()
    }

    /// Waits until the file is saved, or the save has failed.
    pub fn wait(self) -> Result<()> {
        self.0.wait()
    }
}

impl Future for PendingFile {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.0.poll(context.waker())
    }
}

impl Drop for PendingFile {
    fn drop(&mut self) {
        self.0.wait_until_ready();
        self.0.close().and_then(Result::err).into_iter().for_each(print_unheard);
    }
}

impl fmt::Debug for PendingFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PendingFile").field("is_finished", &self.is_finished()).finish()
    }
}
