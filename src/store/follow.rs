//! Keeping a model at a store's newest step.

use std::collections::{BTreeSet, HashSet};
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::entry::Entry;
use super::root::Root;
use super::{Resumed, Store, names};
use crate::base::error::{Result, print_unheard};
use crate::base::progress;
use crate::checkpoint::Checkpoint;

/// The time between two listings of a folder.
const FOLDER_PAUSE: Duration = Duration::from_millis(20);
/// The time between two listings of a bucket, where each is a paid request.
const BUCKET_PAUSE: Duration = Duration::from_millis(500);

/// Brings a model to each new step of a store. [`Store::follow`] makes one.
pub struct Follower {
    store: Store,
    /// The file of the step that the targets hold, unless a load has failed since.
    step: Option<String>,
    /// The files of the last step that loaded. They are the guess at which deltas the targets have
    /// had.
    files_in_targets: Option<Arc<HashSet<String>>>,
    /// The store's files at the last look. A damaged step is not tried again until they change.
    files: Option<BTreeSet<String>>,
}

impl Store {
    /// Starts to follow the store, which another process may be writing, or may not have made yet.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use parablob::{Blob, State, Store};
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let store = Store::open(folder.path())?;
    /// # store.save(7, &State::from_iter([("w", Blob::from(vec![1f32]))]))?;
    /// # let patience = Duration::ZERO;
    /// let mut weight = Blob::<f32>::zeros([1])?;
    /// let mut follower = store.follow();
    /// while let Some(now) = follower.next_with(patience, |step| step.load_into([("w", &mut weight)]))? {
    ///     println!("serving step {}", now.step.step);
    /// }
    /// # assert_eq!(weight.to_vec()?, [1.0]);
    /// # Ok::<(), parablob::Error>(())
    /// ```
    pub fn follow(&self) -> Follower {
        Follower { store: self.clone(), step: None, files_in_targets: None, files: None }
    }
}

impl Follower {
    /// Waits until a [resume](Store::resume_with) would give another step than the last call did,
    /// and calls `load` as that does. `None` means that `timeout` has passed; `Duration::MAX` never does.
    ///
    /// What `load` fills in place is read only as far as it has changed: an unchanged chunk not at
    /// all, and of a chain of deltas only the new ones. Every chunk is then checked against the step's
    /// hash, and read whole if it fails. So the result is right whatever the targets held.
    ///
    /// # Errors
    /// Those of [`Store::resume_with`]. The targets may then hold a mixture, until a call succeeds.
    pub fn next_with<T>(
        &mut self,
        timeout: Duration,
        mut load: impl FnMut(Checkpoint) -> Result<T>,
    ) -> Result<Option<Resumed<T>>> {
        let start = Instant::now();
        loop {
            if let Some(resumed) = self.look(&mut load)? {
                return Ok(Some(resumed));
            }
            let log = &self.store.engine.log;
            let Some(left) = timeout.checked_sub(start.elapsed()) else { return Ok(None) };
            let pause = if log.directory.is_local() { FOLDER_PAUSE } else { BUCKET_PAUSE };
            std::thread::sleep(left.min(pause));
            // Reporting no bytes only checks whether the caller has cancelled.
            progress::advance(log.reading.progress.as_ref(), 0)?;
        }
    }

    fn look<T>(
        &mut self,
        load: &mut impl FnMut(Checkpoint) -> Result<T>,
    ) -> Result<Option<Resumed<T>>> {
        let engine = &self.store.engine;
        let mut files = engine.log.list()?;
        files.retain(|name| names::kind(name).is_some());
        if self.files.as_ref() == Some(&files) {
            return Ok(None);
        }
        self.files = None;
        let before = self.step.clone();
        let mut reading = engine.log.reading.clone();
        reading.known.files_in_targets = self.files_in_targets.clone();
        let bring = |_: &Root, entry: &Entry, step: Checkpoint| {
            if self.step.as_ref() == Some(&entry.file) {
                return Ok(None);
            }
            self.step = None;
            let files = step.needs().chain([&entry.file]).cloned().collect();
            let loaded = load(step)?;
            self.step = Some(entry.file.clone());
            self.files_in_targets = Some(Arc::new(files));
            Ok(Some(loaded))
        };
        let found = engine.resume(&reading, bring)?;
        self.files = Some(files);
        if self.step == before {
            // The newer steps are all damaged, so this call has no result to report them in. They
            // are printed, since the caller would otherwise stay on an old step unawares.
            found.iter().flat_map(|found| &found.skipped).for_each(print_unheard);
            return Ok(None);
        }
        Ok(found.and_then(|Resumed { step, state, skipped, warnings }| {
            Some(Resumed { step, state: state?, skipped, warnings })
        }))
    }
}

impl fmt::Debug for Follower {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Follower").field("store", &self.store).finish_non_exhaustive()
    }
}
