//! Listing a step whose files are written.

use super::collect::{Care, Change};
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
    /// The file of a damaged step of this number, which may go.
    pub replaces: Option<String>,
    pub _lock: Box<dyn Upload>,
}

pub(super) enum Commit {
    Done(Saved),
    /// One of its files, or of those that it leans on, has been collected.
    WriteAgain,
}

impl Engine {
    /// Refuses a number that a good step has. Returns the file of a damaged one, which may go.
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
            None => Err(self.taken(existing, view)),
        }
    }

    fn taken(&self, existing: &Entry, view: &View) -> Error {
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
                // A try that seemed to fail has landed after all.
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
                return Err(self.taken(found, &view));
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
                    let failure = change.collect(change.next.number).err();
                    let failure = failure.map(|error| error.context("old files remain"));
                    saved.warnings.extend(failure.map(|error| warning!(NotPruned, "{error}")));
                    return Ok(Commit::Done(saved));
                }
                Err(error) => {
                    // After any other failure the root may yet turn out to be there, so the file stays.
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

    /// Whether no collector has taken, or may take, a file of the step.
    fn has_its_files(&self, draft: &Draft, view: &View) -> Result<bool> {
        // Listed after the root was read, which forgets a condemned file once that is gone.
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

    /// The root that lists the step. Whatever goes wrong with the pruning is only a warning.
    fn prepare<'a>(&'a self, view: &'a View, step: &NewStep, draft: &Draft) -> (Change<'a>, Saved) {
        let mut entry = draft.entry.clone();
        entry.info.pinned |= view.root.step(entry.number()).is_some_and(|old| old.info.pinned);
        let with_step = || {
            let mut change = Change::new(self, view);
            change.spare_what_damaged_roots_may_list(Some(&entry));
            change.warnings.extend(self.begin_branch(entry.number(), &mut change.next));
            change.taken.extend(change.next.put(entry.clone(), &draft.needs));
            lock(&self.seen_whole).extend(entry.own_files().cloned());
            change
        };
        let rules = &self.rules_for(step);
        let prune = || {
            self.doubt(view)?.map_or(Ok(()), Err)?;
            let mut change = with_step();
            change.retain(rules, Care::Glance)?;
            change.condemn(rules, Some(&entry)).map(|()| change)
        };
        let mut warnings = view.warnings();
        let mut change = prune().unwrap_or_else(|error| {
            let is_only_a_rule = error.kind() == ErrorKind::Missing;
            if warnings.is_empty() {
                let error = error.context("nothing was pruned").in_file(&self.log.path);
                warnings.push(warning!(NotPruned, "{error}"));
            }
            let mut change = with_step();
            if is_only_a_rule && change.condemn(&Default::default(), Some(&entry)).is_err() {
                return with_step();
            }
            change
        });
        warnings.append(&mut change.warnings);
        let is_good = |other: &&Entry| !other.is_damaged && view.names.contains(&other.file);
        if let Some(higher) =
            change.next.on_branch().rfind(is_good).filter(|other| other.number() > entry.number())
        {
            warnings.push(self.left_behind(entry.number(), higher.number()));
        }
        let pruned =
            change.taken.iter().map(Entry::number).filter(|&step| step != entry.number()).collect();
        (change, Saved { step: entry.info, pruned, warnings })
    }
}
