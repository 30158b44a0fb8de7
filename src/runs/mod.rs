//! A run that is a folder of `checkpoint-N` folders, as Hugging Face's Trainer keeps them.
//!
//! | A name in the run's folder | Is |
//! |---|---|
//! | `checkpoint-N` | a step, which came there whole in one rename |
//! | `_saving-*` | where a step is being written |
//! | `_replaced-N` | what was at `checkpoint-N` before it was saved again |
//! | `_removing-N` | a step that the rules have dropped |
//! | `_set-aside.K` | steps that the run has left, which only their user deletes |
//!
//! A push to the Hub skips names that start with `_`.

mod contents;
mod moves;
mod rotation;

use std::collections::HashMap;
use std::fmt;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use crate::base::error::{IoContext, Result, err};
use crate::base::limits::Limits;
use crate::base::sync::lock;
use crate::base::warning::Warning;
use crate::format::check_limits;
use crate::locate::{TRAINER_STATE, step_number};
use crate::saving::DEFAULT_BUDGET;
use crate::state::{State, Value};
use crate::store::{Background, Retention};

/// An empty file in the last step of a run that came to its end.
const FINISHED: &str = "parablob_finished";

/// Saves, checks and prunes the `checkpoint-N` folders of a trainer.
///
/// The trainer writes a step's small files into a [staging folder](Self::staging), and hands over
/// its large ones as states. One handle may write to a run at a time.
///
/// ```
/// # use parablob::{Blob, FolderRun, Retention, State};
/// # let output = tempfile::tempdir().unwrap();
/// let run = FolderRun::new(&output)?;
/// let staged = run.staging()?.join("checkpoint-5");
/// std::fs::create_dir_all(&staged).unwrap();
/// std::fs::write(staged.join("trainer_state.json"), r#"{"global_step": 5}"#).unwrap();
///
/// let weights = State::from_iter([("w", &Blob::from(vec![1f32; 9]))]);
/// let files = [("model.safetensors".into(), weights)];
/// run.save_async(&staged, &files, Retention::new().limit(2))?;
/// run.wait()?;
/// assert_eq!(run.steps()?, [5]);
/// FolderRun::check(run.folder(5), &[])?;
/// # Ok::<(), parablob::Error>(())
/// ```
pub struct FolderRun {
    path: PathBuf,
    background: Arc<Background>,
    /// The locks of the staging folders that have not been handed over yet.
    claims: Mutex<HashMap<PathBuf, File>>,
}

fn folder_of(run: &Path, step: u64) -> PathBuf {
    run.join(format!("checkpoint-{step}"))
}

/// The numbers of all the folders that are named as steps, in ascending order.
fn numbered(run: &Path) -> Result<Vec<u64>> {
    let mut steps =
        Vec::from_iter(moves::names_in(run)?.iter().filter_map(|name| step_number(name)));
    steps.sort_unstable();
    steps.dedup();
    steps.retain(|&step| folder_of(run, step).is_dir());
    Ok(steps)
}

impl FolderRun {
    /// The file of a step that lists the others. A state that is [saved](Self::save_async) under
    /// this name must be a map, and gains the keys `files` and `non_finite`.
    pub const RESUME_FILE: &str = "parablob_resume.pblob";

    /// A handle on the run in `path`, which need not exist. Nothing is read or written yet.
    pub fn new(path: impl AsRef<Path>) -> Result<Self> {
        let absolute = std::path::absolute(&path).cannot("find the path");
        Ok(Self {
            path: absolute.map_err(|error| error.in_file(path))?,
            background: Arc::default(),
            claims: Mutex::default(),
        })
    }

    /// Where a step is, or would be.
    pub fn folder(&self, step: u64) -> PathBuf {
        folder_of(&self.path, step)
    }

    /// Makes a folder in the run's, in which to make one `checkpoint-N`. It is locked until that is
    /// saved, so that another process's [`recover`](Self::recover) leaves it alone.
    pub fn staging(&self) -> Result<PathBuf> {
        let (folder, claim) = moves::new_staging(&self.path)?;
        lock(&self.claims).insert(folder.clone(), claim);
        Ok(folder)
    }

    /// The steps, in ascending order. A folder with no `trainer_state.json` is none, since the
    /// stock Trainer writes that last.
    pub fn steps(&self) -> Result<Vec<u64>> {
        let mut steps = numbered(&self.path)?;
        steps.retain(|&step| self.folder(step).join(TRAINER_STATE).is_file());
        Ok(steps)
    }

    /// Completes or clears away what a process that was killed had begun. Call it only on a run
    /// that you are about to write to.
    pub fn recover(&self) -> Result<()> {
        self.wait()?;
        lock(&self.claims).clear();
        moves::recover(&self.path)
    }

    /// Takes one snapshot of `files`, whose names are relative to `staged`. Another thread then
    /// writes them there, syncs the folder, puts it in its place and applies `rules`.
    ///
    /// Whatever else is already in that place stays in the step. A failure is returned by the next
    /// call of this or of [`wait`](Self::wait).
    pub fn save_async(
        &self,
        staged: &Path,
        files: &[(String, State)],
        rules: Retention,
    ) -> Result<()> {
        let step = staged.file_name().and_then(|name| step_number(name.to_str()?));
        let claim = staged.parent().and_then(|parent| lock(&self.claims).remove(parent));
        let (Some(step), Some(claim)) = (step, claim) else {
            let error =
                err!(InvalidInput, "this is no checkpoint-N in a staging folder of the run");
            return Err(error.in_file(staged));
        };
        // The files' trees are joined into one list, so that one snapshot takes them all and counts
        // once against the budget. The saving thread parts them again.
        let mut roots = Vec::new();
        let mut emptied = Vec::new();
        for (name, state) in files {
            let path = contents::inside(staged, name)?;
            check_limits(state, &Limits::default()).map_err(|error| error.in_file(path))?;
            roots.push(state.root().clone());
            emptied.push((name.clone(), state.with_root(Value::List(Vec::new()))));
        }
        let all = State::from_root(Value::List(roots));
        let snapshot = self.background.snapshot_within(DEFAULT_BUDGET, &all)?;

        let (run, staged) = (self.path.clone(), staged.to_owned());
        let save = move |all: &State| {
            let Value::List(roots) = all.root() else { unreachable!("a snapshot keeps the tree") };
            let files = emptied.into_iter().zip(roots);
            let files = files.map(|((name, state), root)| (name, state.with_root(root.clone())));
            let mut warnings = contents::complete(&staged, files.collect())?;
            moves::put_in_place(&run, &staged, step, claim)?;
            warnings.extend(rotation::prune(&run, step, &rules));
            Ok(warnings)
        };
        self.background.start(step, snapshot, save, Vec::clone).map(drop)
    }

    /// Waits until the steps that were started are durable and in place.
    pub fn wait(&self) -> Result<()> {
        self.background.wait();
        self.background.take_failure()
    }

    /// Has the warnings of saves given to `listener`, on any thread, in place of standard error.
    pub fn on_warning(&self, listener: impl Fn(Warning) + Send + Sync + 'static) {
        self.background.listen(listener);
    }

    /// Fails as a damaged file does unless a `checkpoint-N` is whole, and every checksum in it holds.
    /// The values of the files in `read_later` are left for the caller's own load to verify.
    ///
    /// A folder of the stock Trainer's has no list of its files, and is judged by their names.
    pub fn check(folder: impl AsRef<Path>, read_later: &[String]) -> Result<()> {
        contents::check(folder.as_ref(), &|name| !read_later.iter().any(|later| later == name))
    }

    /// Moves the folders after `step`, or all of them, into a new folder, and returns its path.
    pub fn set_aside_after(&self, step: Option<u64>) -> Result<Option<PathBuf>> {
        self.wait()?;
        let mut later = numbered(&self.path)?;
        later.retain(|&each| Some(each) > step);
        moves::set_aside(&self.path, &later)
    }

    /// Notes that the run came to its end with this step, or after it.
    pub fn finish(&self, step: u64) -> Result<()> {
        let mark = self.folder(step).join(FINISHED);
        std::fs::write(&mark, "").cannot("write").map_err(|error| error.in_file(mark))
    }

    /// Whether the run ended with this step: [`finish`](Self::finish) was called for it, or it has
    /// reached the trainer's `max_steps`.
    pub fn is_finished(&self, step: u64) -> bool {
        let folder = self.folder(step);
        let last = contents::trainer_state(&folder).map(|state| state.max_steps);
        folder.join(FINISHED).exists() || last.is_ok_and(|last| (1..=step).contains(&last))
    }
}

impl Drop for FolderRun {
    fn drop(&mut self) {
        self.background.wait();
    }
}

impl fmt::Debug for FolderRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FolderRun").field("path", &self.path).finish()
    }
}
