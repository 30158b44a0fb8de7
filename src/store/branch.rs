//! Going back to an earlier step, which deletes nothing. docs/store.md has the rule.

use super::engine::Engine;
use super::entry::Entry;
use super::label::Label;
use super::root::Root;
use super::{NewStep, Store, names};
use crate::base::error::{Error, Result, err};
use crate::base::sync::lock;
use crate::base::warning::{Warning, warning};

/// The step that a handle has loaded since it last saved.
#[derive(Clone, Copy)]
pub(super) struct Loaded {
    step: u64,
    /// The number of the newest root at the time.
    root: u64,
    /// Whether the store had a later step at the time. Only then can the load begin a branch.
    is_earlier: bool,
    /// Whether the user named the step with `go_on_from`. Later loads then do not replace this one.
    is_declared: bool,
}

impl Loaded {
    fn new(step: u64, root: &Root, is_declared: bool) -> Self {
        let is_earlier = root.latest().is_some_and(|latest| step < latest.number());
        Self { step, root: root.number, is_earlier, is_declared }
    }

    /// Whether a branch from this load, which begins by saving `step`, sets `other` aside.
    fn sets_aside(&self, other: &Entry, step: u64) -> bool {
        other.number() != step && other.number() > self.step.min(step)
    }
}

/// # Going back
///
/// A *branch* begins when a handle loads an earlier step than the [latest](Self::latest), and its
/// next save is at or below the latest. That save [sets aside](super::Step::set_aside) the later
/// steps, with a warning. They still open by number, and no retention rule removes them. When the
/// branch saves one of their numbers again, the old step is replaced, unless it is pinned.
///
/// ```
/// use parablob::{State, Store};
/// # let folder = tempfile::tempdir().unwrap();
/// # let store = Store::open(folder.path())?;
/// # for step in [10, 20, 30] { store.save(step, &State::new())?; }
///
/// store.go_on_from(10)?;
/// let state = store.open_step(10)?.load()?;
/// store.save(15, &state)?;
/// assert_eq!(store.latest()?.map(|latest| latest.step), Some(15));
/// assert!(store.steps()?.iter().all(|step| step.set_aside == (step.step > 15)));
/// # Ok::<(), parablob::Error>(())
/// ```
impl Store {
    /// Says that the run goes on from this step, and checks that nothing will be in its way.
    /// It holds for this handle and its clones until their next save, whatever other step they
    /// open meanwhile. The store is not changed.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if a later step is pinned, since the run
    /// could come to its number and not be able to save. Otherwise those of
    /// [reading](crate::ErrorKind#reading).
    pub fn go_on_from(&self, step: u64) -> Result<()> {
        self.wait()?;
        let engine = &self.engine;
        let root = engine.log.view()?.root;
        let is_in_the_way = |entry: &&Entry| {
            entry.number() > step && entry.info.pinned && !engine.is_damaged(entry)
        };
        if let Some(pinned) = root.steps.iter().find(is_in_the_way) {
            return Err(engine
                .pinned_in_the_way(pinned)
                .context(format!("cannot go on from step {step}")));
        }
        *lock(&engine.loaded) = Some(Loaded::new(step, &root, true));
        Ok(())
    }

    /// Notes that this step has been loaded, as [`open_step`](Self::open_step) does. Call it if the
    /// values came some other way, such as through [`peek_step`](Self::peek_step).
    pub fn note_load(&self, step: u64) {
        self.background.wait();
        // If the store cannot be read, no branch begins: a save then refuses a number that is taken.
        if let Ok(view) = self.engine.log.view() {
            self.engine.note_load(step, &view.root);
        }
    }
}

impl Engine {
    pub fn note_load(&self, step: u64, root: &Root) {
        let mut loaded = lock(&self.loaded);
        if !loaded.is_some_and(|loaded| loaded.is_declared) {
            *loaded = Some(Loaded::new(step, root, false));
        }
    }

    pub fn forget_load(&self) {
        *lock(&self.loaded) = None;
    }

    /// The handle's last load, if a save of `step` would begin a branch from it.
    fn branching_load(&self, step: u64, root: &Root) -> Option<Loaded> {
        let is_within_the_run = root.latest().is_some_and(|latest| step <= latest.number());
        lock(&self.loaded).filter(|loaded| loaded.is_earlier && is_within_the_run)
    }

    /// Whether `existing` belongs to a part of the run that has been left: it is set aside above
    /// the latest step, or this handle has loaded an earlier step and now saves its number again.
    pub fn has_left(&self, existing: &Entry, root: &Root) -> bool {
        let step = existing.number();
        let is_ahead_of_the_branch = root.latest().is_none_or(|latest| latest.number() < step);
        // A step that another writer has committed since the load is not this handle's to replace.
        let leaves_it = |loaded: Loaded| loaded.step < step && existing.commit <= loaded.root;
        is_ahead_of_the_branch || self.branching_load(step, root).is_some_and(leaves_it)
    }

    /// Whether a save may replace the step that has its number, even if that step verifies.
    pub fn may_replace(&self, step: &NewStep, existing: &Entry, root: &Root) -> bool {
        match self.has_left(existing, root) {
            true => !existing.info.pinned,
            false => step.replace,
        }
    }

    /// If a save of `step` begins a branch, marks the steps that it sets aside in the root that is
    /// to list it, and returns the one warning.
    pub fn begin_branch(&self, step: u64, next: &mut Root) -> Option<Warning> {
        let loaded = self.branching_load(step, next)?;
        let mut set_aside = Vec::new();
        let mut replaces = false;
        for entry in next.steps.iter_mut().filter(|entry| !entry.info.set_aside) {
            if entry.number() == step {
                replaces = step > loaded.step && !entry.is_damaged;
            } else if loaded.sets_aside(entry, step) {
                entry.info.set_aside = true;
                set_aside.push(entry.number());
            }
        }
        let replaced = if replaces { ", which replaces the old one" } else { "" };
        let steps = match set_aside[..] {
            [] if !replaces => return None,
            [] => "no other step is".into(),
            [only] => format!("step {only} is"),
            [first, .., last] => {
                format!("the {} steps from {first} to {last} are", set_aside.len())
            }
        };
        let warning = warning!(
            Branch,
            "the run has gone back to step {}, and goes on with step {step}{replaced}; {steps} set aside; such a step loads by number until that number is saved again, or `rewind` deletes it",
            loaded.step
        );
        Some(warning.context(self.log.path.display()))
    }

    /// The label for the file of a new step, which is to be committed on top of `root`.
    pub fn label(&self, entry: &Entry, root: &Root) -> Label {
        let step = entry.number();
        let load = self.branching_load(step, root);
        let is_set_aside = |other: &&Entry| {
            other.info.set_aside || load.is_some_and(|loaded| loaded.sets_aside(other, step))
        };
        let set_aside = root.steps.iter().filter(is_set_aside);
        let set_aside_ids = set_aside.filter_map(|other| names::id(&other.file)).collect();
        Label { store_id: root.store_id, entry: entry.clone(), set_aside_ids }
    }

    pub fn pinned_in_the_way(&self, pinned: &Entry) -> Error {
        let error = err!(
            InvalidInput,
            "step {} is pinned, so a run that has gone back cannot save that number again; unpin it, after an export if you want to keep it",
            pinned.number()
        );
        error.in_file(&self.log.path)
    }

    /// The warning for a lower step that was saved after a higher one, by a handle that had loaded
    /// no earlier step. No branch began, so a resume still takes the higher.
    pub fn out_of_order_warning(&self, saved: u64, higher: u64) -> Warning {
        let warning = warning!(
            Branch,
            "step {saved} was saved after step {higher}, and a resume takes the higher; if the run has gone back, rewind the store to step {saved}"
        );
        warning.context(self.log.path.display())
    }
}
