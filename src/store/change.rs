//! The next root while it is being prepared: taking steps out of its list, and publishing it.
//! `collect.rs` decides which files go with those steps.

use std::collections::HashSet;

use super::collect::FileStates;
use super::engine::Engine;
use super::entry::Entry;
use super::log::{Published, View};
use super::root::Root;
use super::{Retention, names};
use crate::base::error::{Error, Result};
use crate::base::parallel;
use crate::base::sync::lock;
use crate::base::warning::{Warning, warning};

/// How many roots stay in the folder. The older ones are there in case the newest is damaged.
pub(super) const ROOTS_KEPT: u64 = 3;

/// How closely the steps that stay are checked, before other steps are dropped in their favour.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Check {
    /// Each step's index and the ends of its files. A save cannot afford to read every step again.
    Structure,
    EveryByte,
}

/// One commit, before it is made.
pub(super) struct RootChange<'a> {
    pub engine: &'a Engine,
    /// The store as it is before the commit.
    pub view: &'a View,
    /// The root that the commit will publish.
    pub next: Root,
    /// The steps that `view` lists and `next` does not.
    pub removed: Vec<Entry>,
    /// The damage that was found while the commit was prepared.
    pub warnings: Vec<Warning>,
    /// `None` until [`condemn`](Self::condemn) has run. Until then no step, part or root is deleted.
    pub files: Option<FileStates>,
}

impl<'a> RootChange<'a> {
    pub fn new(engine: &'a Engine, view: &'a View) -> Self {
        let mut next = engine.log.successor(view);
        // The earlier root may come from a copy that lacks the steps in whose favour these files
        // were dropped. `condemn` drops them again if it finds those steps whole.
        next.dropped.clear();
        // A step whose file is missing is not marked as damaged, since a copy may yet bring it.
        for entry in next.steps.iter_mut().filter(|entry| view.names.contains(&entry.file)) {
            entry.is_damaged = engine.is_damaged(entry);
        }
        lock(&engine.seen_whole).retain(|name| view.names.contains(name));
        Self { engine, view, next, removed: Vec::new(), warnings: Vec::new(), files: None }
    }

    /// Nobody can tell which files a damaged root listed, so this spares every file that it might
    /// have listed. `new_step` is the step that is being committed, which it cannot have.
    pub fn spare_what_damaged_roots_may_list(&mut self, new_step: Option<&Entry>) {
        let View { root, damaged, names } = self.view;
        if damaged.is_empty() {
            return;
        }
        let mut known = root.live_files();
        known.extend(new_step.into_iter().flat_map(Entry::own_files).map(String::as_str));
        self.next.spared.extend(damaged.iter().map(|(number, _)| names::root(*number)));
        for name in names.iter().filter(|name| names::is_data(name) && !known.contains(&name[..])) {
            self.next.spared.insert(name.clone());
            if let Ok(file) = self.engine.step_file(name) {
                self.next.spared.extend(file.files().cloned());
            }
        }
    }

    /// Removes the steps that the rules do not keep. The steps that stay in their place are checked
    /// first, so that a damaged step never pushes out a good one.
    pub fn apply_rules(&mut self, rules: &Retention, check: Check) -> Result<()> {
        let selection = rules.select(&self.next.steps)?;
        if self.next.steps.iter().all(|entry| selection.keeps(entry)) {
            return Ok(());
        }
        self.check_counted_steps(rules, check)?;
        let selection = rules.select(&self.next.steps)?;
        let last_finite = match rules.keeps_finite() {
            true => self.engine.last_finite(&self.next, |entry| selection.keeps(entry))?,
            false => Default::default(),
        };
        let stays =
            |entry: &Entry| selection.keeps(entry) || last_finite.contains_key(&entry.number());
        let (kept, removed): (Vec<_>, Vec<_>) = self.next.steps.iter().cloned().partition(stays);
        self.warnings.extend(last_finite.into_values());
        self.next.steps = kept;
        self.removed.extend(removed);
        Ok(())
    }

    /// Checks the steps that the rules count as good, and marks those that are not. The rules then
    /// count other steps in their place, so this repeats until every counted step has been checked.
    pub fn check_counted_steps(&mut self, rules: &Retention, check: Check) -> Result<()> {
        let reading = Engine::reading_each_chunk_once(self.engine.log.checking());
        let mut checked = HashSet::new();
        loop {
            let mut unchecked = rules.select(&self.next.steps)?.counted;
            unchecked.retain(|step| !checked.contains(step));
            if unchecked.is_empty() {
                return Ok(());
            }
            for step in unchecked {
                checked.insert(step);
                let at = self.next.position(step).expect("it is listed");
                let entry = &self.next.steps[at];
                let faults = match check {
                    Check::Structure => {
                        Error::faults(self.engine.check_structure(&self.next, entry))?
                    }
                    Check::EveryByte => self.engine.verify_step(entry, &reading)?,
                };
                if let Some(fault) = faults.into_iter().next() {
                    self.next.steps[at].is_damaged = true;
                    let fault = fault.context(format!("step {step} does not count as a good one"));
                    self.warnings.push(warning!(Damage, "{fault}"));
                }
            }
        }
    }

    /// The files of steps and parts that this commit deletes.
    pub fn files_to_delete(&self) -> impl Iterator<Item = &String> {
        self.files.iter().flat_map(FileStates::deletable)
    }

    /// The numbers of the older roots that this commit is allowed to delete, the oldest first.
    fn deletable_roots(&self) -> impl Iterator<Item = u64> {
        self.view.older_roots().filter(|_| self.files.is_some())
    }

    /// Publishes the root. If the disk is full, it makes room one file at a time: first the older
    /// roots, and then the files that the commit would delete anyway.
    pub fn publish(&mut self) -> Result<Published> {
        self.next.trim_needs();
        let log = &self.engine.log;
        // If the process is killed between such a deletion and the commit, the old root lists a
        // file that is missing. That file belongs to no step that was to stay.
        let mut expendable =
            self.deletable_roots().map(names::root).chain(self.files_to_delete().cloned());
        loop {
            match log.publish(&self.next) {
                Err(error) if error.is_disk_full() => {
                    let Some(name) = expendable.next() else { return Err(error) };
                    if log.has_moved_on(self.view)? {
                        return Err(error);
                    }
                    log.directory.sync()?;
                    log.directory.remove(&name)?;
                }
                outcome => return outcome,
            }
        }
    }

    /// Deletes the old roots and the condemned files. The root numbered `newest` must be durable.
    pub fn delete_files(&self, newest: u64) -> Result<()> {
        let directory = &self.engine.log.directory;
        for number in self.deletable_roots().filter(|number| newest - number >= ROOTS_KEPT) {
            directory.remove(&names::root(number))?;
        }
        // Each deletion waits for a disk or a server, and a step of many ranks has many files.
        let names = Vec::from_iter(self.files_to_delete());
        let threads =
            parallel::threads_for_waiting(self.engine.options.writing.threads, names.len() << 19);
        parallel::for_each(threads, names.into_iter(), |name, (): &mut ()| directory.remove(name))
    }

    /// Deletes the temporary files of dead writers. No root has to condemn these, since a writer
    /// that loses one gets an error and commits nothing.
    pub fn sweep_temporaries(&self) {
        let temporaries = self.view.names.iter().filter(|name| name.starts_with('.'));
        self.engine.log.directory.sweep_temporaries(&Vec::from_iter(temporaries.cloned()));
    }
}
