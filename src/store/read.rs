//! Opening, verifying and resuming from steps.

use std::path::Path;

use super::log::{MOST_TRIES, View, root_number};
use super::save::Engine;
use super::{Step, Store};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, ErrorKind, Result, err};
use crate::format::{Encoder, GoodChunks};
use crate::state::ReadSettings;
use crate::storage;
use crate::wire::pb;

/// The step that a run goes on from.
#[derive(Debug)]
#[non_exhaustive]
pub struct Resumed<T = Checkpoint> {
    /// Which step it is.
    pub step: Step,
    /// What it holds.
    pub state: T,
    /// Why each higher step, or newer root, was passed over. Those steps may be saved again.
    pub skipped: Vec<Error>,
}

/// What [`Store::verify`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StoreVerification {
    /// Every step, with an error for each of its damaged blobs. A chunk that several steps share
    /// is reported under each.
    pub steps: Vec<(Step, Vec<Error>)>,
    /// An error for each damaged root.
    pub roots: Vec<Error>,
}

impl StoreVerification {
    /// Whether nothing is damaged.
    pub fn is_whole(&self) -> bool {
        self.roots.is_empty() && self.steps.iter().all(|(_, damage)| damage.is_empty())
    }
}

impl Engine {
    fn open(&self, entry: &pb::Step, reading: &ReadSettings) -> Result<Checkpoint> {
        let (file, state) =
            self.log.open_file(&entry.file, reading).map_err(|error| match error.kind() {
                ErrorKind::NotFound => error.context(format!("step {} is gone", entry.step)),
                _ => error,
            })?;
        Ok(Checkpoint::from_pblob(file, state, entry.parts.clone()))
    }

    pub fn verify_step(
        &self,
        entry: &pb::Step,
        reading: &ReadSettings,
        good: Option<&GoodChunks>,
    ) -> Result<Vec<Error>> {
        match self.open(entry, reading) {
            Ok(checkpoint) => Ok(checkpoint.verify_unless(good)?.damage),
            Err(error) => Error::losses(Err(error)),
        }
    }

    /// Whether a step that failed to read has been pruned or replaced, and so was not damaged.
    fn has_gone(&self, entry: &pb::Step) -> Result<bool> {
        Ok(self.log.view()?.step(entry.step).is_none_or(|now| now.file != entry.file))
    }
}

/// # Reading
///
/// All but [`steps`](Self::steps) first wait for this handle's background saves.
impl Store {
    /// The committed steps, in ascending order. If the newest root is damaged, they are those of
    /// the one before: [`warnings`](Self::warnings) says so.
    pub fn steps(&self) -> Result<Vec<Step>> {
        Ok(self.engine.log.view()?.root.steps.iter().map(Step::from_entry).collect())
    }

    /// An error for each damaged root that is being passed over.
    pub fn warnings(&self) -> Result<Vec<Error>> {
        Ok(self.engine.log.view()?.warnings())
    }

    /// Opens a step, reading only its index. If it is pruned while you read, each read either
    /// succeeds or fails with [`NotFound`](ErrorKind::NotFound).
    pub fn open_step(&self, step: u64) -> Result<Checkpoint> {
        self.open_listed(Some(step))
    }

    /// `None` is the highest step, whether it verifies or not.
    pub(crate) fn open_listed(&self, step: Option<u64>) -> Result<Checkpoint> {
        self.wait()?;
        let engine = &self.engine;
        let log = &self.engine.log;
        for _ in 0..MOST_TRIES {
            let view = log.view()?;
            let entry =
                match step {
                    Some(step) => engine.expect_step(&view, step)?,
                    None => view.root.steps.last().ok_or_else(|| {
                        err!(Missing, "the store has no steps").in_file(&log.path)
                    })?,
                };
            let mut checkpoint = match engine.open(entry, &log.reading) {
                Err(error) if error.kind() == ErrorKind::NotFound && engine.has_gone(entry)? => {
                    continue;
                }
                other => other?,
            };
            view.warnings().iter().for_each(|warning| checkpoint.warn(warning.to_string()));
            return Ok(checkpoint);
        }
        Err(log.contended())
    }

    /// Opens the highest step that verifies, which takes one pass over its bytes.
    ///
    /// An empty store gives `None`. A store in which no step verifies is an error, and so is a
    /// failure to read that says nothing about the stored bytes.
    pub fn resume(&self) -> Result<Option<Resumed>> {
        self.resume_with(|checkpoint| match checkpoint.verify()?.damage.into_iter().next() {
            Some(error) => Err(error),
            None => Ok(checkpoint),
        })
    }

    /// As [`resume`](Self::resume), with your own load as the check, so that the bytes are read
    /// once. `load` is tried on each step from the highest down, for as long as it meets damage.
    ///
    /// ```
    /// # use parablob::{Blob, State, Store};
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let store = Store::open(folder.path())?;
    /// # store.save(7, &{ let mut state = State::new(); state.insert("w", Blob::from(vec![1f32]))?; state })?;
    /// let mut weight = Blob::<f32>::zeros([1])?;
    /// let resumed = store.resume_with(|step| step.load_into([("w", &mut weight)]))?;
    /// assert_eq!(resumed.map(|resumed| resumed.step.step), Some(7));
    /// # Ok::<(), parablob::Error>(())
    /// ```
    pub fn resume_with<T>(
        &self,
        mut load: impl FnMut(Checkpoint) -> Result<T>,
    ) -> Result<Option<Resumed<T>>> {
        self.wait()?;
        let engine = &self.engine;
        let log = &self.engine.log;
        'view: for _ in 0..MOST_TRIES {
            let view = log.view()?;
            let mut skipped = view.warnings();
            for entry in view.root.steps.iter().rev() {
                match engine.open(entry, &log.reading).and_then(&mut load) {
                    Ok(state) => {
                        return Ok(Some(Resumed { step: Step::from_entry(entry), state, skipped }));
                    }
                    Err(error) if !error.is_loss() => return Err(error),
                    Err(_) if engine.has_gone(entry)? => continue 'view,
                    Err(error) => {
                        skipped.push(error.context(format!("step {} was skipped", entry.step)))
                    }
                }
            }
            return skipped.first().map_or(Ok(None), |first| {
                Err(err!(Damaged, "no step of the store verifies; {first}").in_file(&log.path))
            });
        }
        Err(log.contended())
    }

    /// Reads and checks every root and every step. A chunk that steps share is read once.
    pub fn verify(&self) -> Result<StoreVerification> {
        self.wait()?;
        let engine = &self.engine;
        let log = &self.engine.log;
        let View { root, names, .. } = log.view()?;
        let mut found = StoreVerification { steps: Vec::new(), roots: Vec::new() };
        // A root that is spared was passed over by a later commit, which reported it.
        for number in names
            .iter()
            .filter(|name| !root.spared.contains(name))
            .filter_map(|name| root_number(name))
        {
            found.roots.extend(
                Error::losses(log.read_root(number).map(drop))?
                    .into_iter()
                    .filter(Error::is_damage),
            );
        }
        let good = GoodChunks::default();
        for entry in &root.steps {
            let damage = engine.verify_step(entry, &log.reading, Some(&good))?;
            if damage.is_empty() || !engine.has_gone(entry)? {
                found.steps.push((Step::from_entry(entry), damage));
            }
        }
        Ok(found)
    }

    /// Writes a step as a `.pblob` file that stands alone, compressed if this store compresses.
    pub fn export(&self, step: u64, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let checkpoint = self.open_step(step)?;
        let encoder = Encoder::new(storage::create(path, true)?, &self.engine.options.writing);
        let written = encoder.and_then(|encoder| encoder.write_state(&checkpoint, None));
        written.and_then(|mut written| written.sink.commit()).map_err(|error| error.in_file(path))
    }
}
