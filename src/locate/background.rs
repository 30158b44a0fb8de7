//! Saving one file while the caller goes on.

use std::fmt;
use std::path::Path;
use std::pin::Pin;
use std::sync::Once;
use std::task::{Context, Poll, ready};

use super::SaveOptions;
use crate::backend;
use crate::base::cores;
use crate::base::error::{IoContext, Result, print_unheard};
use crate::base::warning::print_warnings;
use crate::format::check_limits;
use crate::interop::Format;
use crate::saving::{DEFAULT_BUDGET, Lane, QueuedSave};
use crate::state::State;

/// A background save of a file. It can be awaited on any runtime.
///
/// Dropping it waits for the save, and prints a failure on standard error.
#[must_use = "dropping this waits for the save"]
pub struct PendingFile {
    save: QueuedSave<()>,
    /// Whether the caller has been given the result, which then need not be printed.
    is_heard: bool,
}

/// The path as it is now, since the process may change its folder before a save's turn comes.
fn absolute(path: &Path) -> Result<std::path::PathBuf> {
    if backend::is_address(path) {
        return Ok(path.to_owned());
    }
    std::path::absolute(path).cannot("find the path").map_err(|error| error.in_file(path))
}

/// Waits for the background saves of a path, so that none of them lands on top of a later save.
pub(super) fn wait_for_earlier(path: &Path) {
    // A path that cannot be resolved has no saves, and fails when it is created.
    if let Ok(path) = absolute(path) {
        Lane::Path(path).wait();
    }
}

impl SaveOptions {
    /// Takes a [snapshot](State::snapshot), and [saves](Self::save) it on another thread. Saves to
    /// one path land in the order in which they were started. This first waits for earlier saves if
    /// the process's snapshots would hold more than 1 GiB.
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
        Format::for_output(&path)?;
        check_limits(state, &self.settings.limits)?;
        let (options, path) = (self.clone(), absolute(path.as_ref())?);
        let lane = Lane::Path(path.clone());
        let save = move |snapshot: &State| options.save(snapshot, path);
        let snapshot = || lane.snapshot(state, DEFAULT_BUDGET, None);
        let snapshot = cores::within(self.settings.threads, snapshot)?;
        if let Some(warning) = snapshot.warning() {
            static TOLD: Once = Once::new();
            TOLD.call_once(|| print_warnings([warning]));
        }
        Ok(PendingFile { save: snapshot.save(save, |saved| saved)?, is_heard: false })
    }
}

impl PendingFile {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        self.save.is_finished()
    }

    /// Waits until the file is saved, or the save has failed.
    pub fn wait(mut self) -> Result<()> {
        self.is_heard = true;
        self.save.wait()
    }
}

impl Future for PendingFile {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let result = ready!(Pin::new(&mut self.save).poll(context));
        self.is_heard = true;
        Poll::Ready(result)
    }
}

impl Drop for PendingFile {
    fn drop(&mut self) {
        if !self.is_heard
            && let Err(failure) = self.save.wait()
        {
            print_unheard(failure);
        }
    }
}

impl fmt::Debug for PendingFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PendingFile").field("is_finished", &self.is_finished()).finish()
    }
}
