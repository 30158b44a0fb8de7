//! Deciding which files may go, and deleting them. docs/store.md has the argument.
//!
//! A step's or a part's file is deleted only once a root condemns it, and a commit refuses a file
//! that the root before it condemns. So a wrong guess that a writer is dead costs that writer a
//! second try, and never a step.

use std::collections::HashSet;
use std::sync::Arc;

use super::engine::Engine;
use super::entry::Entry;
use super::log::{Published, View};
use super::root::Root;
use super::survey::{StepFile, Unlisted};
use super::{Retention, names};
use crate::backend::WriterLock;
use crate::base::error::{Error, Result};
use crate::base::sync::lock;
use crate::base::warning::{Warning, warning};
use crate::format::check_footer;

/// Older roots are there to fall back on if the newest is damaged.
pub(super) const ROOTS_KEPT: u64 = 3;

/// How closely the steps that stay are checked before others go in their favour.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Care {
    /// Their indexes and the ends of their files: a save cannot read every step again.
    Glance,
    EveryByte,
}

/// A root that is being prepared.
pub(super) struct Change<'a> {
    pub engine: &'a Engine,
    pub view: &'a View,
    pub next: Root,
    /// The steps taken out of the list.
    pub taken: Vec<Entry>,
    /// The damage that was found on the way.
    pub warnings: Vec<Warning>,
    /// Until `condemn` has run, nothing at all is deleted.
    may_delete: bool,
    /// Files that an earlier root abandoned. They stay condemned, and are not deleted this time.
    withheld: HashSet<String>,
}

impl<'a> Change<'a> {
    pub fn new(engine: &'a Engine, view: &'a View) -> Self {
        let mut next = engine.log.successor(view);
        // These stay dropped only if `condemn` finds that the steps in whose favour they went are here.
        next.dropped.clear();
        // A file that is missing may yet arrive.
        for entry in next.steps.iter_mut().filter(|entry| view.names.contains(&entry.file)) {
            entry.is_damaged = engine.is_damaged(entry);
        }
        lock(&engine.seen_whole).retain(|name| view.names.contains(name));
        Self {
            engine,
            view,
            next,
            taken: Vec::new(),
            warnings: Vec::new(),
            may_delete: false,
            withheld: HashSet::new(),
        }
    }

    /// What a damaged root listed is unknown, so all that it might have listed is kept for good.
    pub fn spare_what_damaged_roots_may_list(&mut self, own: Option<&Entry>) {
        let View { root, damaged, names } = self.view;
        if damaged.is_empty() {
            return;
        }
        let mut known = root.live_files();
        known.extend(own.into_iter().flat_map(Entry::own_files).map(String::as_str));
        self.next.spared.extend(damaged.iter().map(|(number, _)| names::root(*number)));
        for name in names.iter().filter(|name| names::is_data(name) && !known.contains(&name[..])) {
            self.next.spared.insert(name.clone());
            if let Ok(file) = self.engine.step_file(name) {
                self.next.spared.extend(file.files().cloned());
            }
        }
    }

    /// Takes out the steps that the rules drop, counting only good ones.
    pub fn retain(&mut self, rules: &Retention, care: Care) -> Result<()> {
        let verdict = rules.judge(&self.next.steps)?;
        if !self.next.steps.iter().all(|entry| verdict.keeps(entry)) {
            self.check_counted(rules, care)?;
            let verdict = rules.judge(&self.next.steps)?;
            let finite = match rules.keeps_finite() {
                true => self.engine.last_finite(&self.next, |entry| verdict.keeps(entry))?,
                false => Default::default(),
            };
            let stays =
                |entry: &Entry| verdict.keeps(entry) || finite.contains_key(&entry.number());
            let (kept, taken): (Vec<_>, Vec<_>) = self.next.steps.iter().cloned().partition(stays);
            self.warnings.extend(finite.into_values());
            self.next.steps = kept;
            self.taken.extend(taken);
        }
        Ok(())
    }

    /// Checks the steps that the rules count, and those that take the places of damaged ones.
    fn check_counted(&mut self, rules: &Retention, care: Care) -> Result<()> {
        let reading = Engine::remembering(self.engine.log.checking());
        let mut checked = HashSet::new();
        loop {
            let mut counted = rules.judge(&self.next.steps)?.counted;
            counted.retain(|&step| checked.insert(step));
            if counted.is_empty() {
                return Ok(());
            }
            for step in counted {
                let at = self.next.position(step).expect("it is listed");
                let entry = &self.next.steps[at];
                let faults = match care {
                    Care::Glance => Error::faults(self.engine.glance_at(&self.next, entry))?,
                    Care::EveryByte => self.engine.verify_step(entry, &reading)?,
                };
                if let Some(fault) = faults.into_iter().next() {
                    self.next.steps[at].is_damaged = true;
                    let fault = fault.context(format!("step {step} does not count as a good one"));
                    self.warnings.push(warning!(Damage, "{fault}"));
                }
            }
        }
    }

    /// Condemns the files of the steps that were taken out, the strays that the rules would drop,
    /// and what dead writers left. `own` is the step that is being committed.
    ///
    /// The caller has checked [`Engine::doubt`], so deleting is allowed.
    pub fn condemn(&mut self, rules: &Retention, own: Option<&Entry>) -> Result<()> {
        let Unlisted { strays, in_flight, others } = self.engine.unlisted(self.view, own)?;
        let inherited =
            self.view.root.dropped.iter().filter(|name| self.view.names.contains(*name));
        let has_candidates = !strays.is_empty() && !rules.keeps_all();
        let has_candidates = has_candidates || !self.next.abandoned.is_empty();
        if has_candidates || !self.taken.is_empty() || inherited.clone().next().is_some() {
            self.check_counted(rules, Care::Glance)?;
        }
        let is_whole = |entry: &Entry| self.engine.glance_at(&self.view.root, entry).is_ok();
        let is_sound = self.next.on_branch().chain(&self.taken).all(|entry| !entry.is_damaged)
            && self.taken.iter().all(is_whole);

        // With a bad step in the list, this may be half a copy, whose good steps are the very
        // files that its source had dropped, or that its newer steps lean on.
        self.next.trim_needs();
        let mut dropped: Vec<&str> =
            self.taken.iter().flat_map(Entry::own_files).map(String::as_str).collect();
        if is_sound {
            dropped.extend(self.view.root.needs.files().chain(inherited).map(String::as_str));
        }
        let verdict = rules.judge(&self.next.steps)?;
        let stays = |stray: &&Arc<StepFile>| {
            // Its label has the number of the root that it hoped for. A step that got that came later.
            let entry =
                Entry { commit: stray.entry.commit.saturating_sub(1), ..stray.entry.clone() };
            !is_sound || stray.store_id != Some(self.next.store_id) || verdict.keeps(&entry)
        };
        let (mut staying, going): (Vec<_>, Vec<_>) = strays.iter().partition(stays);
        // An earlier root may have been written in another folder, where such a step was cut short,
        // or lacked a file that it has here.
        let whole_here = self.engine.steps_among(&self.view.root.abandoned, self.view)?;
        let spared = self.engine.steps_among(&self.view.root.spared, self.view)?;
        staying.extend(whole_here.iter().filter(stays).chain(&spared).chain(&in_flight));
        let mut kept = self.next.live_files();
        kept.extend(self.next.spared.iter().map(String::as_str));
        kept.extend(staying.into_iter().flat_map(|file| file.files()).map(String::as_str));
        let mut abandoned: Vec<_> =
            going.iter().flat_map(|stray| stray.entry.own_files()).collect();
        for name in others.iter().filter(|name| !kept.contains(&name[..])) {
            if self.is_dead_writers(name)? {
                abandoned.push(name);
            }
        }
        let dropped: Vec<_> =
            dropped.into_iter().filter(|name| !kept.contains(name)).map(String::from).collect();
        let abandoned: Vec<_> =
            abandoned.into_iter().filter(|name| !kept.contains(&name[..])).cloned().collect();
        // Nothing may have needed them in that folder.
        let is_needed = |name: &&String| !is_sound || kept.contains(&name[..]);
        self.withheld = self.view.root.abandoned.iter().filter(is_needed).cloned().collect();
        self.next.dropped.extend(dropped);
        self.next.abandoned.extend(abandoned);
        self.may_delete = true;
        Ok(())
    }

    /// For a part, or a step that did not open.
    fn is_dead_writers(&self, name: &str) -> Result<bool> {
        let directory = &self.engine.log.directory;
        // In this order, since a writer makes its file whole before it lets go of it.
        let lock = self.engine.writer_lock(name);
        let is_stale = lock != WriterLock::Held && directory.is_stale(name)?;
        if lock != WriterLock::Released && !is_stale {
            return Ok(false);
        }
        let is_part = matches!(names::kind(name), Some(names::Kind::Part { .. }));
        match directory.open(name.as_ref()).and_then(|input| check_footer(&input)) {
            // A whole part waits for its commit unlocked.
            Ok(()) => Ok(is_part && is_stale),
            Err(error) => Ok(error.foreign_as_damage().is_damage()),
        }
    }

    /// The files that `collect` deletes, but for old roots and temporary files.
    pub fn condemned(&self) -> impl Iterator<Item = &String> {
        let abandoned = self.next.abandoned.iter().filter(|name| !self.withheld.contains(*name));
        self.next.dropped.iter().chain(abandoned).filter(|_| self.may_delete)
    }

    /// Publishes the root. On a full disk it first makes room, in the ways that risk least.
    pub fn publish(&mut self) -> Result<Published> {
        self.next.trim_needs();
        let log = &self.engine.log;
        let old_roots = self.view.older_roots().filter(|_| self.may_delete).map(names::root);
        // Deleting these before the root that drops them can leave it listing a missing file, if we
        // are killed now. That loses no step that was to stay.
        let mut room = old_roots.chain(self.condemned().cloned());
        loop {
            match log.publish(&self.next) {
                Err(error) if error.is_disk_full() => {
                    let Some(name) = room.next() else { return Err(error) };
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

    /// Deletes what may go, once the root `newest` is durable.
    pub fn collect(&self, newest: u64) -> Result<()> {
        let directory = &self.engine.log.directory;
        if self.may_delete {
            let mut old_roots =
                self.view.older_roots().filter(|number| newest - number >= ROOTS_KEPT);
            old_roots.try_for_each(|number| directory.remove(&names::root(number)))?;
            self.condemned().try_for_each(|name| directory.remove(name))?;
        }
        Ok(())
    }

    pub fn sweep_temporaries(&self) {
        let temporaries = self.view.names.iter().filter(|name| name.starts_with('.'));
        self.engine.log.directory.sweep_temporaries(&Vec::from_iter(temporaries.cloned()));
    }
}
