//! A store of training steps. docs/store.md has the layout, and says why a commit is safe.
//!
//! A *root* is a file that lists the store's steps, and a *commit* publishes the next root. A step
//! *leans on* an earlier step's file if it refers to chunks there instead of holding them itself. A
//! *stray* is a whole step that no root lists.
//!
//! A save goes through `save.rs`, which writes the file, `commit.rs`, which lists it, `change.rs`,
//! which applies the retention rules, and `collect.rs`, which decides what is deleted.

mod background;
mod branch;
mod change;
mod collect;
mod commit;
mod copy;
mod doubt;
mod edit;
mod engine;
mod entry;
mod finite;
mod follow;
mod label;
mod leaning;
mod listed;
mod log;
mod mirror;
mod names;
mod needs;
mod options;
mod parts;
mod read;
mod repair;
mod resume;
mod retention;
mod root;
mod root_file;
mod save;
mod step;
mod step_name;
mod survey;
#[cfg(test)]
mod tests;
mod turns;

use std::borrow::Borrow;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

pub(crate) use background::Background;
pub use background::PendingSave;
pub use copy::CopyReport;
pub use edit::PruneReport;
pub(crate) use finite::{Counts, before_divergence};
pub use follow::Follower;
pub(crate) use listed::ListedStep;
pub use options::StoreOptions;
pub use read::StoreVerification;
pub use repair::{Repair, RepairReport};
pub use resume::Resumed;
pub use retention::{Goal, Retention};
pub use step::{NewStep, Saved, Step};
pub use step_name::StepName;

use crate::backend;
use crate::base::error::Result;
use crate::base::progress::Progress;
use crate::saving::InFlight;
use crate::state::State;
use engine::Engine;

/// A folder of training steps that survives any crash, and stores what did not change once.
///
/// Any number of threads and processes may save, read and prune at once. Clones share
/// their background saves and [what they have loaded](Self#going-back). Dropping the last waits for
/// those saves.
///
/// ```
/// use parablob::{Blob, NewStep, State, Store};
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("run");
///
/// let store = Store::open(path)?;
/// let mut weight = Blob::<f32>::zeros([256, 256])?;
/// let mut state = State::new();
/// state.insert("weight", &weight)?;
///
/// let pending = store.save_async(NewStep::new(100).metric("loss", 0.7), &state)?;
/// weight.mutable_cpu_data()?.fill(1.0); // the save keeps the old values
/// pending.wait()?;
///
/// let resumed = store.resume()?.expect("there is a step");
/// resumed.state.load_into([("weight", &mut weight)])?;
/// assert_eq!((resumed.step.step, weight.sum()?), (100, 0.0));
/// # Ok::<(), parablob::Error>(())
/// ```
#[derive(Clone)]
pub struct Store {
    engine: Arc<Engine>,
    background: Arc<Background>,
    /// Counts the user's clones, so that dropping the last one waits for the saves. The count of
    /// `background` cannot tell, since the saving thread and each pending save hold that too.
    clones: Option<Arc<()>>,
}

impl Store {
    /// Opens the store in a folder. If there is none, it reads as empty, and the first save makes it.
    /// [`StoreOptions`] has the choices.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        StoreOptions::new().open(path)
    }

    /// Makes the store now if there is none, as the first save would. A place that cannot hold one
    /// is then found before any training is done.
    ///
    /// # Errors
    /// Those of [writing](crate::ErrorKind#writing).
    pub fn create(&self) -> Result<()> {
        self.engine.log.view_or_create().map(drop)
    }

    /// A clone whose reads report to `progress`, and are cancelled by it. A save has
    /// [a progress of its own](NewStep::progress).
    #[must_use]
    pub fn watched(&self, progress: &Progress) -> Self {
        let mut watched = self.clone();
        watched.engine = Arc::new(self.engine.watched(progress));
        watched
    }

    /// Whether `path` is a folder that holds a store, whole or damaged.
    pub fn exists(path: impl AsRef<Path>) -> bool {
        let names = backend::directory(path.as_ref())
            .and_then(|directory| directory.list())
            .unwrap_or_default();
        Self::is_among(&names)
    }

    /// Whether a folder whose files have these names is a store.
    pub(crate) fn is_among(names: &[String]) -> bool {
        names.iter().any(|name| names::kind(name).is_some())
    }

    pub(crate) fn writing(&self) -> &crate::format::WriteSettings {
        &self.engine.options.writing
    }

    /// The store's folder.
    pub fn path(&self) -> &Path {
        &self.engine.log.path
    }

    /// Saves a step, and applies the retention rules. Once this returns, the step survives a
    /// power cut. After an error or a crash it is absent or whole, and the others are unharmed.
    ///
    /// A number that a good step has is refused, unless the step may [replace](NewStep::replace), or
    /// the run has [gone back](Self#going-back) to before it.
    ///
    /// # Errors
    /// [`AlreadyExists`](crate::ErrorKind::AlreadyExists) for such a number, and those of
    /// [writing](crate::ErrorKind#writing). If an earlier background save failed and nobody has
    /// been told, that failure is returned after this step is saved, and its message says so.
    pub fn save(&self, step: impl Into<NewStep>, state: &State) -> Result<Saved> {
        let _in_flight = InFlight::begin();
        self.background.wait();
        let saved = self.engine.save(&step.into(), state, self.engine.options.writing.threads)?;
        self.background.after(saved)
    }

    /// Takes a snapshot, and saves it on another thread.
    ///
    /// Host memory is not copied now: a blob that you write while the save still holds it moves
    /// to another buffer, and those buffers are reused. Values on a GPU, or in memory that another
    /// library owns, are copied before this returns. Past the
    /// [memory budget](StoreOptions::memory_budget), this first waits for earlier saves.
    ///
    /// # Errors
    /// [`Limit`](crate::ErrorKind::Limit), and those of [a view](crate::ErrorKind#views). If an
    /// earlier save failed and nobody has been told, that failure is returned once this save is
    /// under way.
    pub fn save_async(
        &self,
        step: impl Into<NewStep>,
        state: impl Borrow<State>,
    ) -> Result<PendingSave> {
        self.background.save(&self.engine, step.into(), state.borrow())
    }

    /// Waits for all of this handle's background saves, and returns the failures of those whose
    /// [`PendingSave`] was dropped, as every call that waits does. Their warnings are printed on
    /// standard error.
    ///
    /// End a run with this call. A failure that no later call can return is only printed.
    pub fn wait(&self) -> Result<()> {
        self.background.wait();
        self.background.take_failure()
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        if self.clones.take().and_then(Arc::into_inner).is_some() {
            self.background.wait();
            self.background.print_failures();
        }
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").field("path", &self.path()).finish_non_exhaustive()
    }
}
