//! The commit of a step whose files are written: publishing a root that lists it.

use super::change::{Check, RootChange};
use super::engine::Engine;
use super::entry::Entry;
use super::log::{MOST_TRIES, Published, View};
use super::{NewStep, Saved};
use crate::backend::Upload;
use crate::base::error::{Error, ErrorKind, Result, err};
use crate::base::sync::lock;
use crate::base::warning::warning;

/// A step that is written, and not yet listed.
pub(super) struct Draft {
    pub entry: Entry,
    pub needs: Vec<String>,
    /// The file of a damaged step with the same number, which this step may replace.
    pub replaces: Option<String>,
    /// Keeps the step's file locked, so that collectors take it for in flight.
    pub _lock: Box<dyn Upload>,
}

pub(super) enum Commit {
    Done(Saved),
    /// The step was not listed, and has to be written again: a collector has taken a file that it
    /// needs, or it would share a file with the step before it.
    WriteAgain,
}

impl Engine {
    /// Fails if a good step has this number and may not be replaced. If a damaged step has it,
    /// returns that step's file, which the save may replace.
    pub fn check_vacant(&self, step: &NewStep, view: &View) -> Result<Option<String>> {
        let Some(existing) = view.root.step(step.step) else { return Ok(None) };
        if self.may_replace(step, existing, &view.root) {
            return Ok(None);
        }
        let faults = self.verify_step(existing, &self.log.checking())?;
        match faults.first() {
            _ if faults.iter().any(Error::is_loss) => Ok(Some(existing.file.clone())),
            Some(unreadable) => Err(unreadable.clone().context(format!(
                "step {} is there already, and cannot be read; replace it, or remove it",
                step.step
            ))),
            None => Err(self.number_in_use(existing, view)),
        }
    }

    fn number_in_use(&self, existing: &Entry, view: &View) -> Error {
        if self.has_left(existing, &view.root) {
            return self.pinned_in_the_way(existing).with_kind(ErrorKind::AlreadyExists);
        }
        let step = existing.number();
        let error = err!(
            AlreadyExists,
            "step {step} is there already; replace it, load an earlier step to go on from there, or rewind the store"
        );
        error.in_file(&self.log.path)
    }

    pub fn commit(&self, step: &NewStep, draft: Draft) -> Result<Commit> {
        let outcome = self.list_draft(step, draft)?;
        if matches!(outcome, Commit::Done(_)) {
            self.forget_load();
        }
        Ok(outcome)
    }

    fn list_draft(&self, step: &NewStep, mut draft: Draft) -> Result<Commit> {
        let discard = |draft: &Draft| drop(self.log.directory.remove(&draft.entry.file));
        for _ in 0..MOST_TRIES {
            let view = self.log.view()?;
            let existing = view.root.step(step.step);
            if let Some(ours) = existing.filter(|found| found.file == draft.entry.file) {
                // An earlier try seemed to fail, but its root was published after all.
                self.log.directory.sync()?;
                let saved = Saved {
                    step: ours.info.clone(),
                    pruned: Vec::new(),
                    warnings: view.warnings(),
                };
                return Ok(Commit::Done(saved));
            }
            let is_in_the_way = |found: &&Entry| {
                draft.replaces.as_ref() != Some(&found.file)
                    && !self.may_replace(step, found, &view.root)
            };
            if let Some(found) = existing.filter(is_in_the_way) {
                discard(&draft);
                return Err(self.number_in_use(found, &view));
            }
            if !self.has_its_files(&draft, &view)?
                || self.leans_on_a_new_neighbour(step, &draft, &view)
            {
                discard(&draft);
                return Ok(Commit::WriteAgain);
            }
            draft.entry.commit = view.next_number();
            let (mut change, mut saved) = self.prepare(&view, step, &draft);
            match change.publish() {
                Ok(Published::No) => {}
                Ok(Published::Unknown) => {
                    let now = self.log.view()?;
                    let is_listed = now
                        .root
                        .step(step.step)
                        .is_some_and(|found| found.file == draft.entry.file);
                    return Ok(if is_listed { Commit::Done(saved) } else { Commit::WriteAgain });
                }
                Ok(Published::Yes) => {
                    change.sweep_temporaries();
                    let failure = change.delete_files(change.next.number).err();
                    let failure = failure.map(|error| error.context("old files remain"));
                    saved.warnings.extend(failure.map(|error| warning!(NotPruned, "{error}")));
                    return Ok(Commit::Done(saved));
                }
                Err(error) => {
                    // The step's file is deleted only if the root surely was not published. After
                    // any other failure, such as a lost reply, a root that lists it may yet appear.
                    let was_refused = error.is_disk_full() || error.kind() == ErrorKind::Limit;
                    if was_refused && self.log.has_moved_on(&view).is_ok_and(|moved| !moved) {
                        discard(&draft);
                    }
                    return Err(error);
                }
            }
        }
        Err(self.log.contended())
    }

    /// Whether every file that the step needs is present, and safe from collectors: the root keeps
    /// the files that it leans on, and does not condemn its own.
    fn has_its_files(&self, draft: &Draft, view: &View) -> Result<bool> {
        // The folder is listed again, after the root was read. A root forgets a condemned file once
        // that is deleted, so an older listing could show a file that is neither there nor
        // condemned.
        let present = self.log.list()?;
        let live = view.root.live_files();
        Ok(draft.needs.iter().all(|name| live.contains(&name[..]) && present.contains(name))
            && draft
                .entry
                .own_files()
                .all(|name| !view.root.condemns(name) && present.contains(name)))
    }

    /// Whether another writer has committed meanwhile, so that the two newest steps would share a
    /// file. Parts cannot be written again from here, and are committed as they are.
    fn leans_on_a_new_neighbour(&self, step: &NewStep, draft: &Draft, view: &View) -> bool {
        if draft.entry.commit == view.next_number() || !draft.entry.parts.is_empty() {
            return false;
        }
        let avoided = self.files_to_avoid(view, step);
        draft.needs.iter().any(|name| avoided.contains(&name[..]))
    }

    /// Prepares the root that lists the step. The step is worth more than the pruning, so if the
    /// pruning fails, the root is prepared again without it and the save only warns.
    fn prepare<'a>(
        &'a self,
        view: &'a View,
        step: &NewStep,
        draft: &Draft,
    ) -> (RootChange<'a>, Saved) {
        let mut entry = draft.entry.clone();
        entry.info.pinned |= view.root.step(entry.number()).is_some_and(|old| old.info.pinned);
        let with_step = || {
            let mut change = RootChange::new(self, view);
            change.spare_what_damaged_roots_may_list(Some(&entry));
            change.warnings.extend(self.begin_branch(entry.number(), &mut change.next));
            change.removed.extend(change.next.put(entry.clone(), &draft.needs));
            lock(&self.seen_whole).extend(entry.own_files().cloned());
            change
        };
        let rules = &self.rules_for(step);
        let prune = || {
            self.expect_no_doubt(view)?;
            let mut change = with_step();
            change.apply_rules(rules, Check::Structure)?;
            change.condemn(rules, Some(&entry)).map(|()| change)
        };
        let mut warnings = view.warnings();
        let mut change = prune().unwrap_or_else(|error| {
            let lacks_a_metric = error.kind() == ErrorKind::Missing;
            // A damaged root has been warned of already, and is then the reason.
            if warnings.is_empty() {
                let error = error.context("nothing was pruned").in_file(&self.log.path);
                warnings.push(warning!(NotPruned, "{error}"));
            }
            let mut change = with_step();
            // A rule whose metric no step has casts no doubt on the folder, so the files of a
            // replaced step and of dead writers can still go.
            if lacks_a_metric && change.condemn(&Default::default(), Some(&entry)).is_err() {
                return with_step();
            }
            change
        });
        warnings.append(&mut change.warnings);
        let is_good = |other: &&Entry| !other.is_damaged && view.names.contains(&other.file);
        if let Some(higher) =
            change.next.on_branch().rfind(is_good).filter(|other| other.number() > entry.number())
        {
            warnings.push(self.out_of_order_warning(entry.number(), higher.number()));
        }
        let pruned = change
            .removed
            .iter()
            .map(Entry::number)
            .filter(|&step| step != entry.number())
            .collect();
        (change, Saved { step: entry.info, pruned, warnings })
    }
}
