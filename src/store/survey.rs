//! Looking at the files that the newest root does not list. `collect.rs` decides what becomes of
//! them.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::NewStep;
use super::engine::Engine;
use super::entry::Entry;
use super::label::Label;
use super::log::{REPAIR, View};
use super::names::{self, Kind};
use crate::backend::WriterLock;
use crate::base::error::{Error, Result, err};
use crate::base::sync::lock;
use crate::base::warning::{Warning, warning};
use crate::flow::{distinct, total_bytes};

/// A step's file that opens, as it describes itself.
pub(super) struct StepFile {
    pub entry: Entry,
    /// The files that it leans on, without its own parts.
    pub needs: Vec<String>,
    /// `None` for a file of release 1.0, which has no label.
    pub store_id: Option<u64>,
    /// See [`Label::set_aside_ids`].
    pub set_aside_ids: Vec<u64>,
}

impl StepFile {
    /// Every file that the step needs, its own first.
    pub fn files(&self) -> impl Iterator<Item = &String> {
        self.entry.own_files().chain(&self.needs)
    }

    pub fn is_of_another_run(&self, store_id: u64) -> bool {
        self.store_id.is_some_and(|own| own != store_id)
    }
}

/// The files that the newest root does not mention.
#[derive(Default)]
pub(super) struct Unlisted {
    /// Whole steps that no writer holds a lock on.
    pub strays: Vec<Arc<StepFile>>,
    /// Whole steps whose writers are about to commit them.
    pub in_flight: Vec<Arc<StepFile>>,
    /// Files that are no step by themselves: parts, and steps' files that do not open.
    pub fragments: Vec<String>,
}

impl Engine {
    /// Opens a step's file without going by any root. The result is kept, since files never change.
    pub fn step_file(&self, name: &str) -> Result<Arc<StepFile>> {
        if let Some(known) = lock(&self.step_files).get(name) {
            return Ok(known.clone());
        }
        let Some(Kind::Step { step, .. }) = names::kind(name) else {
            return Err(err!(InvalidInput, "\"{name}\" is not the file of a step"));
        };
        let (file, state) = self.log.open_file(name)?;
        let add_location = |error| file.own().add_location(error);
        let label = Label::decode(&file.label, &self.log.reading.limits).map_err(add_location)?;
        // A label with another name in it says nothing of this file, which someone has renamed.
        let (store_id, mut entry, set_aside_ids) = match label.filter(|it| it.entry.file == name) {
            Some(label) => (Some(label.store_id), label.entry, label.set_aside_ids),
            None => {
                let mut entry = NewStep::new(step).entry(name.into(), Vec::new(), 0);
                entry.info.time = self.log.directory.modified(name)?.unwrap_or(entry.info.time);
                entry.info.bytes = total_bytes(&distinct(state.blobs()).0) as u64;
                (None, entry, Vec::new())
            }
        };
        entry.info.added_bytes = entry.info.added_bytes.saturating_add(file.own().len() as u64);
        let parts: HashSet<_> = entry.parts.iter().collect();
        let needs = file.needs().filter(|name| !parts.contains(name)).cloned().collect();
        let found = Arc::new(StepFile { entry, needs, store_id, set_aside_ids });
        if let Some(other) = found.files().find(|name| !names::is_data(name)) {
            return Err(add_location(err!(
                Damaged,
                "it refers to \"{other}\", which is no file of a store"
            )));
        }
        lock(&self.step_files).insert(name.into(), found.clone());
        Ok(found)
    }

    pub fn writer_lock(&self, name: &str) -> WriterLock {
        match names::id(name) {
            Some(id) => self.log.directory.writer_lock(name, id),
            None => WriterLock::Unknown,
        }
    }

    /// Sorts the files that the root neither keeps nor condemns. The files of `new_step`, which the
    /// caller is about to commit, are left out.
    pub fn unlisted(&self, view: &View, new_step: Option<&Entry>) -> Result<Unlisted> {
        lock(&self.step_files).retain(|name, _| view.names.contains(name));
        let mut known = view.root.live_files();
        known.extend(new_step.into_iter().flat_map(Entry::own_files).map(String::as_str));
        let is_known = |name: &str| {
            known.contains(name) || view.root.spared.contains(name) || view.root.condemns(name)
        };
        let mut unlisted = Unlisted::default();
        for name in view.names.iter().filter(|name| !is_known(name)) {
            match names::kind(name) {
                Some(Kind::Step { .. }) => match self.step_file(name) {
                    Ok(file) if self.writer_lock(name) == WriterLock::Held => {
                        unlisted.in_flight.push(file)
                    }
                    Ok(file) => unlisted.strays.push(file),
                    Err(error) if error.is_loss() => unlisted.fragments.push(name.clone()),
                    Err(error) => {
                        return Err(error.context("no root lists this file, and it cannot be read"));
                    }
                },
                Some(Kind::Part { .. }) => unlisted.fragments.push(name.clone()),
                _ => {}
            }
        }
        Ok(unlisted)
    }

    /// Those of `files` that are in the folder and open as steps.
    pub fn steps_among(&self, files: &BTreeSet<String>, view: &View) -> Result<Vec<Arc<StepFile>>> {
        let is_step = |name: &&String| matches!(names::kind(name), Some(Kind::Step { .. }));
        let steps =
            files.intersection(&view.names).filter(is_step).map(|name| self.step_file(name));
        steps.filter(|step| !step.as_ref().is_err_and(Error::is_loss)).collect()
    }

    /// Tells the user that a stray exists, and what to do about it.
    pub fn stray_warning(&self, stray: &StepFile, view: &View) -> Warning {
        let step = stray.entry.number();
        let warning = match stray.is_of_another_run(view.root.store_id) {
            true => {
                warning!(
                    Unlisted,
                    "this step {step} is of another run, and is left alone; {REPAIR}"
                )
            }
            false => warning!(Unlisted, "no root lists this step {step}; to adopt it, {REPAIR}"),
        };
        warning.context(self.log.directory.path_of(stray.entry.file.as_ref()).display())
    }

    /// The steps that a repair could adopt, or a resume fall back on: each step's file that opens
    /// and that the root does not list as a step, even if the root has dropped it.
    ///
    /// If an older root of this run lists the step, its entry there is used. That entry has the
    /// later pins and metrics, and is the only one for a file with no label.
    pub fn unlisted_steps(&self, view: &View) -> Result<Vec<Arc<StepFile>>> {
        let mut named = HashMap::new();
        for number in view.older_roots() {
            if let Some(older) =
                self.log.read_root(number).ok().filter(|older| view.root.continues(older))
            {
                named.extend(older.steps.into_iter().map(|entry| (entry.file.clone(), entry)));
            }
        }
        let listed: HashSet<_> = view.root.steps.iter().map(|entry| &entry.file).collect();
        let mut found = Vec::new();
        for name in
            view.names.iter().filter(|name| matches!(names::kind(name), Some(Kind::Step { .. })))
        {
            if listed.contains(name)
                || view.root.abandoned.contains(name)
                || self.writer_lock(name) == WriterLock::Held
            {
                continue;
            }
            match (self.step_file(name), named.remove(name)) {
                (Ok(file), Some(entry)) => {
                    let needs = file
                        .needs
                        .iter()
                        .filter(|name| !entry.parts.contains(name))
                        .cloned()
                        .collect();
                    found.push(Arc::new(StepFile {
                        entry,
                        needs,
                        store_id: Some(view.root.store_id),
                        set_aside_ids: file.set_aside_ids.clone(),
                    }));
                }
                (Ok(file), None) => found.push(file),
                (Err(error), _) if error.is_loss() => {}
                (Err(error), _) => return Err(error),
            }
        }
        Ok(found)
    }
}
