//! Finding the step that a run goes on from.

use super::doubt::suggests_partial_copy;
use super::engine::Engine;
use super::entry::Entry;
use super::log::{MOST_TRIES, REPAIR, View};
use super::root::Root;
use super::{Step, Store, names};
use crate::base::error::{Error, Result, err};
use crate::base::warning::{Warning, warning};
use crate::checkpoint::Checkpoint;
use crate::flow::ReadSettings;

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
    /// Why this may not be the step that you want: the newest root does not list it, no root lists
    /// a higher one, or a lower one was saved after it.
    pub warnings: Vec<Warning>,
}

/// # Resuming
///
/// Both calls follow the run's branch, and count as a load for [going back](Self#going-back).
/// They first wait for this handle's background saves. They fail with
/// [`Damaged`](crate::ErrorKind::Damaged) if no step verifies or the folder holds two runs, and
/// otherwise as [reading](crate::ErrorKind#reading) does.
impl Store {
    /// Opens the highest step that verifies, which takes one pass over its bytes.
    ///
    /// An empty store gives `None`. A failure to read that says nothing about the stored bytes is
    /// an error, and skips no step. In a store that was copied only in part, a whole step that the
    /// newest root no longer lists may be given, with a warning.
    pub fn resume(&self) -> Result<Option<Resumed>> {
        self.resume_with(|checkpoint| {
            let damage = checkpoint.verify()?.damage;
            // Proven damage lets the resume try an older step, and a mere failure to read stops it.
            // So if the step has both, the damage is what counts.
            match damage.iter().find(|error| error.is_loss()).or(damage.first()) {
                Some(error) => Err(error.clone()),
                None => Ok(checkpoint),
            }
        })
    }

    /// As [`resume`](Self::resume), with your own load as the check, so that the bytes are read
    /// once. `load` is tried on each step from the highest down, for as long as it meets damage in
    /// the store, or returns a [`Damaged`](crate::ErrorKind::Damaged) error of its own making. Any
    /// other error, such as that of another file that it opens, is returned at once.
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
        engine.resume(&engine.log.reading, |root, entry, checkpoint| {
            let loaded = load(checkpoint)?;
            engine.note_load(entry.number(), root);
            Ok(loaded)
        })
    }
}

impl Engine {
    pub fn resume<T>(
        &self,
        reading: &ReadSettings,
        mut load: impl FnMut(&Root, &Entry, Checkpoint) -> Result<T>,
    ) -> Result<Option<Resumed<T>>> {
        let log = &self.log;
        'view: for _ in 0..MOST_TRIES {
            let view = log.view()?;
            self.expect_one_run(&view)?;
            let reading = Engine::reading_each_chunk_once(reading.clone());
            let mut skipped = view.passed_over();
            let mut candidates = Vec::from_iter(view.root.on_branch().cloned());
            let mut has_fallbacks = view.root.steps.is_empty();
            if has_fallbacks {
                candidates = self.fallbacks(&view)?;
            } else {
                log.expect_latest(&view.root)?;
            }
            while let Some(entry) = candidates.pop() {
                let opened = log.open_step(&entry, &reading);
                let error = match opened.and_then(|step| load(&view.root, &entry, step)) {
                    Ok(state) => {
                        // The caller may read the step much later, and must then check it afresh.
                        if let Some(findings) = &reading.known.findings {
                            findings.forget();
                        }
                        let warnings = self.resume_warnings(&view, &entry);
                        return Ok(Some(Resumed { step: entry.info, state, skipped, warnings }));
                    }
                    Err(error) if !self.is_own_loss(&error) => return Err(error),
                    Err(_) if self.has_gone(&view, &entry)? => continue 'view,
                    Err(error) => error,
                };
                self.note_damage(&entry, true);
                if !has_fallbacks && suggests_partial_copy(&error) {
                    has_fallbacks = true;
                    // The sort is stable, so of two with one number the listed one is tried first.
                    candidates.splice(..0, self.fallbacks(&view)?);
                    candidates.sort_by_key(Entry::number);
                }
                skipped.push(error.context(format!("step {} was skipped", entry.number())));
            }
            return match skipped.first() {
                Some(first) if !(view.root.steps.is_empty() && view.damaged.is_empty()) => {
                    Err(err!(Damaged, "no step of the store verifies; {first}").in_file(&log.path))
                }
                _ => Ok(None),
            };
        }
        Err(log.contended())
    }

    /// Whether an error shows damage in this store. The user's `load` may also fail on some other
    /// file, which must not make a resume skip a good step.
    fn is_own_loss(&self, error: &Error) -> bool {
        let Some(file) = error.file() else { return error.is_damage() };
        let name =
            file.file_name().and_then(|name| name.to_str()).filter(|name| names::is_data(name));
        error.is_loss()
            && name.is_some_and(|name| self.log.directory.path_of(name.as_ref()) == file)
    }

    /// Whether a step that failed to read has been pruned or replaced, and so was not damaged.
    pub fn has_gone(&self, view: &View, entry: &Entry) -> Result<bool> {
        let now = self.log.view()?.root;
        Ok(now.number != view.root.number && !now.lists(entry))
    }

    pub fn fallback_warning(&self, entry: &Entry) -> Warning {
        let warning = warning!(
            Unlisted,
            "step {} is whole and is used, though the newest root does not list it; finish copying the store, or {REPAIR}",
            entry.number()
        );
        warning.context(self.log.path.display())
    }

    fn resume_warnings(&self, view: &View, chosen: &Entry) -> Vec<Warning> {
        if !view.root.lists(chosen) {
            return vec![self.fallback_warning(chosen)];
        }
        let mut warnings = match self.unlisted(view, None) {
            Ok(unlisted) => unlisted
                .strays
                .iter()
                .filter(|stray| {
                    stray.entry.number() > chosen.number()
                        || stray.is_of_another_run(view.root.store_id)
                })
                .rev()
                .take(3)
                .map(|stray| self.stray_warning(stray, view))
                .collect(),
            Err(error) => vec![warning!(Unlisted, "{error}")],
        };
        // The strays may be steps that another writer has committed since the view was taken.
        if !warnings.is_empty() && self.log.has_moved_on(view).unwrap_or(false) {
            warnings.clear();
        }
        let good = view.root.on_branch().filter(|entry| !self.is_damaged(entry));
        if let Some(last) = good.max_by_key(|entry| entry.commit)
            && last.number() < chosen.number()
            && last.commit > chosen.commit
        {
            warnings.push(self.out_of_order_warning(last.number(), chosen.number()));
        }
        warnings
    }
}
