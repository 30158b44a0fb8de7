//! The collector, which decides which files of steps and parts a commit deletes.
//!
//! Each such file is in one state. Where several rows fit a file, the first one counts.
//!
//! | State | What puts a file there | Deleted |
//! |---|---|---|
//! | live | The newest root lists its step, or a listed step leans on it | no |
//! | spared | A damaged root may have listed it, a repair could not adopt it, or such a step leans on it | no |
//! | in flight | A writer that may still be alive is writing it, is about to commit it, or is about to commit a step that leans on it | no |
//! | stray | It is a whole step that no root lists, or such a step leans on it; and that step is of another run, or the rules would keep it, or a listed step is damaged | no |
//! | in doubt | Its step left the list or was abandoned in an earlier commit, and a listed step is damaged | no |
//! | dropped | The rules, `remove`, `rewind` or a replacement have taken its step out of the list | yes |
//! | abandoned | It is any other whole step that no root lists, or a file that a dead writer left unfinished, or a part that was discarded or has waited a day for its commit | yes |
//!
//! A root *condemns* the dropped and the abandoned files by naming them, and they are deleted only
//! once that root is durable. A commit refuses a step whose file the previous root condemns. So a
//! wrong guess that a writer is dead costs that writer a second try, and never costs a step.
//!
//! The collector does not run at all while `doubt.rs` finds a reason to distrust the folder. A
//! copy into a mirror is no commit: `mirror.rs` deletes what the mirror's new root no longer needs.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::change::{Check, RootChange};
use super::entry::Entry;
use super::log::View;
use super::retention::Selection;
use super::survey::{StepFile, Unlisted};
use super::{Retention, names};
use crate::backend::WriterLock;
use crate::base::error::Result;
use crate::format::check_footer;

/// A row of the module's table.
#[derive(Clone, Copy, Debug, PartialEq)]
enum FileState {
    Live,
    Spared,
    InFlight,
    Stray,
    InDoubt,
    Dropped,
    Abandoned,
}

/// The states, in the order of deletion, whose files are deleted.
const DELETED: [FileState; 2] = [FileState::Dropped, FileState::Abandoned];

/// The state of each file of a step or a part, by the file's name.
#[derive(Default)]
pub(super) struct FileStates(BTreeMap<String, FileState>);

impl FileStates {
    /// Gives `state` to those of the files that no earlier row of the table has claimed.
    fn mark(&mut self, state: FileState, names: impl IntoIterator<Item = impl AsRef<str>>) {
        for name in names {
            if !self.has(name.as_ref()) {
                self.0.insert(name.as_ref().into(), state);
            }
        }
    }

    /// Marks unlisted steps, together with their parts and every file that they lean on.
    fn mark_steps(&mut self, state: FileState, steps: &[Arc<StepFile>]) {
        self.mark(state, steps.iter().flat_map(|step| step.files()));
    }

    fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    fn in_state(&self, wanted: FileState) -> impl Iterator<Item = &String> {
        self.0.iter().filter(move |(_, state)| **state == wanted).map(|(name, _)| name)
    }

    pub fn deletable(&self) -> impl Iterator<Item = &String> {
        DELETED.into_iter().flat_map(|state| self.in_state(state))
    }
}

impl RootChange<'_> {
    /// Gives each file its state, and has the next root condemn those that may be deleted.
    /// `new_step` is the step that is being committed, if there is one.
    ///
    /// The caller must first have found that [`Engine::doubt`](super::engine::Engine::doubt) has
    /// nothing against the folder.
    pub fn condemn(&mut self, rules: &Retention, new_step: Option<&Entry>) -> Result<()> {
        let unlisted = self.engine.unlisted(self.view, new_step)?;
        if self.has_leftovers() {
            // The rules of the commit that condemned those files may have counted on any step.
            self.check_counted_steps(&Retention::new().last(usize::MAX), Check::Structure)?;
        } else if self.has_candidates(rules, &unlisted) {
            self.check_counted_steps(rules, Check::Structure)?;
        }
        self.next.trim_needs();
        let files = self.file_states(rules, unlisted)?;
        self.next.dropped.extend(files.in_state(FileState::Dropped).cloned());
        // A file that an earlier root abandoned stays condemned whatever its state is now, since
        // another process may be deleting it.
        self.next.abandoned.extend(files.in_state(FileState::Abandoned).cloned());
        self.files = Some(files);
        Ok(())
    }

    /// The module's table, row by row.
    fn file_states(&self, rules: &Retention, unlisted: Unlisted) -> Result<FileStates> {
        let Self { engine, view, next, .. } = self;
        let is_list_sound = self.is_list_sound();
        let selection = rules.select(&next.steps)?;
        let stays = |step: &Arc<StepFile>| !is_list_sound || self.keeps_stray(step, &selection);
        let (kept_strays, unwanted_strays): (Vec<_>, Vec<_>) =
            unlisted.strays.into_iter().partition(stays);
        // The root that abandoned a step may have been written in another copy of the store, where
        // that step was cut short. If it is whole here, it is judged as any stray is.
        let mut abandoned_but_whole = engine.steps_among(&view.root.abandoned, view)?;
        abandoned_but_whole.retain(stays);
        let left_by_earlier_roots = || view.root.needs.files().chain(self.dropped_earlier());

        let mut files = FileStates::default();
        files.mark(FileState::Live, next.live_files());

        files.mark(FileState::Spared, &next.spared);
        files.mark_steps(FileState::Spared, &engine.steps_among(&view.root.spared, view)?);

        files.mark_steps(FileState::InFlight, &unlisted.in_flight);

        files.mark_steps(FileState::Stray, &kept_strays);
        files.mark_steps(FileState::Stray, &abandoned_but_whole);

        // A step that this very commit removes is dropped in any case: the rules have just checked
        // the steps that stay in its place, or the user has named it.
        files.mark(FileState::Dropped, self.removed.iter().flat_map(Entry::own_files));
        if !is_list_sound {
            files.mark(FileState::InDoubt, left_by_earlier_roots().chain(&view.root.abandoned));
        }
        files.mark(FileState::Dropped, left_by_earlier_roots());

        files.mark(FileState::Abandoned, &next.abandoned);
        for stray in &unwanted_strays {
            files.mark(FileState::Abandoned, stray.entry.own_files());
        }
        for name in &unlisted.fragments {
            if !files.has(name) {
                let is_given_up = self.has_writer_given_up(name)?;
                let state = if is_given_up { FileState::Abandoned } else { FileState::InFlight };
                files.mark(state, [name]);
            }
        }
        Ok(files)
    }

    /// The files that the previous root dropped and that are still in the folder.
    fn dropped_earlier(&self) -> impl Iterator<Item = &String> {
        self.view.root.dropped.intersection(&self.view.names)
    }

    /// Whether a file that an earlier root condemned is still in the folder. Its deletion failed, or
    /// the root was copied here from another folder.
    fn has_leftovers(&self) -> bool {
        let View { root, names, .. } = self.view;
        self.dropped_earlier().next().is_some() || !root.abandoned.is_disjoint(names)
    }

    /// Whether any file could go in favour of the listed steps. If none could, checking those steps
    /// would only slow the save down.
    fn has_candidates(&self, rules: &Retention, unlisted: &Unlisted) -> bool {
        !self.removed.is_empty()
            || !self.next.abandoned.is_empty()
            || (!unlisted.strays.is_empty() && !rules.keeps_all())
    }

    /// Whether no step on the run's branch is damaged, counting those that this commit removes.
    ///
    /// A damaged step may mean that the folder is half a copy. Its only good steps may then be the
    /// very files that the source had dropped, or that no root here lists.
    fn is_list_sound(&self) -> bool {
        let is_whole = |entry| self.engine.check_structure(&self.view.root, entry).is_ok();
        self.next.on_branch().chain(&self.removed).all(|entry| !entry.is_damaged)
            && self.removed.iter().all(is_whole)
    }

    /// Whether a stray stays even though the listed steps are sound. The rules of this run have no
    /// say over another run's step, or over a step whose file does not say which run it is of.
    fn keeps_stray(&self, stray: &StepFile, selection: &Selection<'_>) -> bool {
        // The stray's label names the commit that its writer hoped to make. If a listed step made
        // that commit instead, the stray counts as saved before that step.
        let commit = stray.entry.commit.saturating_sub(1);
        stray.store_id != Some(self.next.store_id)
            || selection.keeps(&Entry { commit, ..stray.entry.clone() })
    }

    /// Whether nobody will commit this part, or finish this step's file that did not open.
    fn has_writer_given_up(&self, name: &str) -> Result<bool> {
        let directory = &self.engine.log.directory;
        // The lock is looked at before the file's end. A writer finishes its file before it lets
        // the lock go, so a file that is unfinished after that will stay so.
        let lock = self.engine.writer_lock(name);
        let is_stale = lock != WriterLock::Held && directory.is_stale(name)?;
        if lock != WriterLock::Released && !is_stale {
            return Ok(false);
        }
        let is_part = matches!(names::kind(name), Some(names::Kind::Part { .. }));
        match directory.open(name.as_ref()).and_then(|input| check_footer(&input)) {
            // A whole part waits for its commit with no lock, so only its age tells. A whole step
            // was finished after the survey, and the next commit will judge it.
            Ok(()) => Ok(is_part && is_stale),
            Err(error) => Ok(error.foreign_as_damage().is_damage()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::DELETED;

    #[test]
    fn the_manual_and_the_code_have_the_same_table() {
        let rows: Vec<_> = include_str!("collect.rs")
            .lines()
            .filter_map(|line| line.strip_prefix("//! ").filter(|row| row.starts_with('|')))
            .collect();
        let manual: Vec<_> = include_str!("../../docs/store.md").lines().collect();
        assert!(manual.windows(rows.len()).any(|lines| lines == rows));

        let deleted = rows.iter().filter(|row| row.ends_with("| yes |"));
        let deleted: Vec<_> = deleted.map(|row| row.split('|').nth(1).unwrap().trim()).collect();
        assert_eq!(deleted, DELETED.map(|state| format!("{state:?}").to_lowercase()));
    }
}
