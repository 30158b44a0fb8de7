//! Checkpoints in order, such as the steps of a run.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::order::{self, Order};
use crate::backend;
use crate::base::error::{Error, Result, ensure};
use crate::base::warning::{Warning, warning};
use crate::locate::{FolderStep, OpenOptions, Run};
use crate::state::State;
use crate::store::{ListedStep, StoreOptions};

/// Checkpoints from the oldest to the newest, to [average](Self::average), to
/// [examine](Self::health) or to [report on](Self::report). Each is opened when it is needed.
///
/// ```
/// use parablob::{Averaging, Blob, Series, State, Store};
/// # let folder = tempfile::tempdir().unwrap();
/// # let run = folder.path();
/// # let store = Store::open(run)?;
/// # for step in 1..=4 { store.save(step, &State::from_iter([("w", Blob::from(vec![step as f32]))]))?; }
///
/// let series = Series::open([run])?;
/// assert!(series.health()?.first_bad().is_none());
/// let mean = series.last(2)?.average(&Averaging::Mean)?;
/// assert_eq!(mean.get::<Blob<f32>>("w")?.to_vec()?, [3.5]);
/// # Ok::<(), parablob::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Series {
    pub(super) members: Vec<Member>,
    /// Where each member was among those given, if that order has been changed.
    pub(super) given_positions: Option<Vec<usize>>,
    /// What is doubtful about the list itself.
    pub(super) warnings: Vec<Warning>,
    options: OpenOptions,
    key: Option<String>,
}

#[derive(Clone, Debug)]
pub(super) enum Member {
    Step(ListedStep),
    Folder(FolderStep),
    File(PathBuf),
}

/// A member that is open.
pub(super) struct Opened {
    pub state: State,
    pub step: Option<u64>,
    pub warnings: Vec<Warning>,
    pub files: Vec<PathBuf>,
}

impl Member {
    /// What to call it in messages.
    pub fn name(&self) -> PathBuf {
        match self {
            Self::Step(listed) => {
                format!("{}@{}", listed.store().path().display(), listed.step().step).into()
            }
            Self::Folder(FolderStep { path, .. }) | Self::File(path) => backend::shown(path),
        }
    }

    pub fn metrics(&self) -> Option<&BTreeMap<String, f64>> {
        match self {
            Self::Step(listed) => Some(&listed.step().metrics),
            Self::Folder(folder) => Some(&folder.metrics),
            Self::File(_) => None,
        }
    }

    /// Whether it has been pruned, and so its failure to read is no damage.
    pub fn has_gone(&self) -> Result<bool> {
        match self {
            Self::Step(listed) => listed.has_gone(),
            Self::Folder(folder) => Ok(folder.has_gone()),
            Self::File(_) => Ok(false),
        }
    }
}

impl OpenOptions {
    /// As [`Series::open`], with these options.
    pub fn open_series(&self, paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Series> {
        let paths = Vec::from_iter(paths.into_iter().map(|path| path.as_ref().to_owned()));
        let mut members = Vec::new();
        for path in &paths {
            // Among several sources, the output folder of a finished run stands for its final model.
            let is_a_model = paths.len() > 1 && Run::has_final_model(path);
            match Run::find(path, self) {
                Some(Run::Store(store)) if store == *path || !is_a_model => {
                    let store = StoreOptions::reading(&self.settings).open(store)?;
                    members.extend(store.open_steps()?.into_iter().map(Member::Step));
                }
                Some(Run::Folders(steps)) if !is_a_model => {
                    let finished = steps.into_iter().filter(|step| step.is_finished);
                    members.extend(finished.map(Member::Folder));
                }
                _ => members.push(Member::File(path.into())),
            }
        }
        ensure!(!members.is_empty(), InvalidInput, "there are no checkpoints to read");
        let mut given_positions = None;
        let mut warnings = Vec::new();
        let are_files = members.iter().all(|member| matches!(member, Member::File(_)));
        match if are_files { order::of(&paths) } else { Order::AsGiven } {
            Order::AsGiven => {}
            Order::OfAShell(positions) => {
                members = positions.iter().map(|&at| members[at].clone()).collect();
                given_positions = Some(positions);
            }
            Order::Unsorted => warnings.push(warning!(
                Unlisted,
                "the checkpoints are not in the order of their numbers; they are taken as given, with {} as the newest",
                members[members.len() - 1].name().display()
            )),
        }
        Ok(Series { members, given_positions, warnings, options: self.clone(), key: None })
    }
}

impl Series {
    /// Each path is whatever [`open`](crate::open) takes, or a run, which stands for all its steps.
    /// A run is a store, or a Trainer's output folder. Among several paths, an output folder that
    /// has a final model stands for that.
    ///
    /// Names that differ only in their numbers, and are sorted as text as a shell gives them, are put
    /// in the order of those numbers. So `checkpoint-500` comes before `checkpoint-1000`.
    ///
    /// # Errors
    /// [`Missing`](crate::ErrorKind::Missing) for a store with no steps, and those of
    /// [reading](crate::ErrorKind#reading) its list.
    pub fn open(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        OpenOptions::new().open_series(paths)
    }

    /// Only the last `count`. None, or more than there are, is [`InvalidInput`](crate::ErrorKind::InvalidInput).
    pub fn last(mut self, count: usize) -> Result<Self> {
        let all = self.members.len();
        ensure!((1..=all).contains(&count), InvalidInput, "cannot take the last {count} of {all}");
        self.members.drain(..all - count);
        if let Some(positions) = &mut self.given_positions {
            positions.drain(..all - count);
        }
        Ok(self)
    }

    /// Only this [subtree](State::subtree) of each.
    pub fn key(mut self, name: impl Into<String>) -> Self {
        self.key = Some(name.into());
        self
    }

    /// The path of each, or `STORE@STEP`.
    pub fn names(&self) -> Vec<PathBuf> {
        self.members.iter().map(Member::name).collect()
    }

    /// The size of all their blobs, uncompressed, as far as stores tell it.
    #[cfg(feature = "cli")]
    pub(crate) fn listed_bytes(&self) -> u64 {
        let bytes = |member: &Member| {
            if let Member::Step(listed) = member { listed.step().bytes } else { 0 }
        };
        self.members.iter().map(bytes).fold(0, u64::saturating_add)
    }

    /// Whether the steps' numbers are a store's, and not positions in a list.
    #[cfg(feature = "cli")]
    pub(crate) fn is_of_a_store(&self) -> bool {
        self.members.iter().all(|member| matches!(member, Member::Step(..)))
    }

    pub(super) fn open_member(&self, member: &Member) -> Result<Opened> {
        let checkpoint = match member {
            Member::Step(listed) => listed.open(),
            Member::Folder(folder) => folder.open(&self.options).map_err(Error::foreign_as_damage),
            Member::File(path) => self.options.open(path),
        }?;
        if matches!(member, Member::Folder(_)) && self.key.is_none() {
            checkpoint.expect_all_files()?;
        }
        // The files that the step leans on are opened now, so that a prune cannot take them in
        // mid-read. One that is gone already is an error only if its chunks are read.
        drop(checkpoint.hold_needs());
        let step = checkpoint.step();
        let warnings = checkpoint.warnings().to_vec();
        let files = checkpoint.files().to_vec();
        let state = match &self.key {
            Some(key) => checkpoint.subtree(key).map_err(|error| error.in_file(member.name()))?,
            None => checkpoint.into_state(),
        };
        Ok(Opened { state, step, warnings, files })
    }

    /// The files that the members read, but for a store's, which no output may replace anyway.
    pub(super) fn files(&self) -> Vec<PathBuf> {
        let mut files = Vec::new();
        for member in &self.members {
            if let Member::Folder(FolderStep { path, .. }) | Member::File(path) = member {
                // A file that does not open is reported later by the tool. It is listed all the
                // same, since the output must not replace it.
                files.push(path.clone());
                files.extend(self.options.open(path).iter().flat_map(|open| open.files().to_vec()));
            }
        }
        files
    }
}
