//! What a folder holds beyond its newest root, and whether that root can be trusted.
//!
//! People copy a store in any order, stop half way, and merge two runs into one folder.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::NewStep;
use super::engine::Engine;
use super::entry::Entry;
use super::log::{REPAIR, View};
use super::names::{self, Kind};
use crate::backend::WriterLock;
use crate::base::error::{Error, ErrorKind, Result, err};
use crate::base::sync::lock;
use crate::base::warning::{Warning, warning};
use crate::flow::{distinct, total_bytes};

/// A step's file that opens, as it describes itself.
pub(super) struct StepFile {
    pub entry: Entry,
    /// The files that it leans on, without its own parts.
    pub needs: Vec<String>,
    /// `None` for a file of the first release, which has no label.
    pub store_id: Option<u64>,
}

impl StepFile {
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
    /// Whole steps.
    pub strays: Vec<Arc<StepFile>>,
    /// Whole steps whose writers are about to commit them.
    pub in_flight: Vec<Arc<StepFile>>,
    /// Parts, and steps that do not open.
    pub others: Vec<String>,
}

impl Engine {
    pub fn step_file(&self, name: &str) -> Result<Arc<StepFile>> {
        if let Some(known) = lock(&self.step_files).get(name) {
            return Ok(known.clone());
        }
        let Some(Kind::Step { step, .. }) = names::kind(name) else {
            return Err(err!(InvalidInput, "\"{name}\" is not the file of a step"));
        };
        let (file, state) = self.log.open_file(name)?;
        let locate = |error| file.own().locate(error);
        let label = Entry::from_label(&file.label, &self.log.reading.limits).map_err(locate)?;
        let (store_id, mut entry) = match label.filter(|(_, entry)| entry.file == name) {
            Some((store_id, entry)) => (Some(store_id), entry),
            None => {
                let mut entry = NewStep::new(step).entry(name.into(), Vec::new(), 0);
                entry.info.time = self.log.directory.modified(name)?.unwrap_or(entry.info.time);
                entry.info.bytes = total_bytes(&distinct(state.blobs()).0) as u64;
                (None, entry)
            }
        };
        entry.info.added_bytes = entry.info.added_bytes.saturating_add(file.own().len() as u64);
        let parts: HashSet<_> = entry.parts.iter().collect();
        let needs = file.needs().filter(|name| !parts.contains(name)).cloned().collect();
        let found = Arc::new(StepFile { entry, needs, store_id });
        if let Some(other) = found.files().find(|name| !names::is_data(name)) {
            return Err(locate(err!(
                Damaged,
                "it refers to \"{other}\", which is no file of a store"
            )));
        }
        lock(&self.step_files).insert(name.into(), found.clone());
        Ok(found)
    }

    pub fn writer_lock(&self, name: &str) -> WriterLock {
        match names::kind(name) {
            Some(Kind::Step { id, .. } | Kind::Part { id, .. }) => {
                self.log.directory.writer_lock(name, id)
            }
            _ => WriterLock::Unknown,
        }
    }

    /// Looks at the files that the root neither keeps nor condemns, except those of `own`.
    pub fn unlisted(&self, view: &View, own: Option<&Entry>) -> Result<Unlisted> {
        lock(&self.step_files).retain(|name, _| view.names.contains(name));
        let mut known = view.root.live_files();
        known.extend(own.into_iter().flat_map(Entry::own_files).map(String::as_str));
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
                    Err(error) if error.is_loss() => unlisted.others.push(name.clone()),
                    Err(error) => {
                        return Err(error.context("no root lists this file, and it cannot be read"));
                    }
                },
                Some(Kind::Part { .. }) => unlisted.others.push(name.clone()),
                _ => {}
            }
        }
        Ok(unlisted)
    }

    /// Those of the files that are here, and open as steps.
    pub fn steps_among(&self, files: &BTreeSet<String>, view: &View) -> Result<Vec<Arc<StepFile>>> {
        let is_step = |name: &&String| matches!(names::kind(name), Some(Kind::Step { .. }));
        let steps =
            files.intersection(&view.names).filter(is_step).map(|name| self.step_file(name));
        steps.filter(|step| !step.as_ref().is_err_and(Error::is_loss)).collect()
    }

    /// Says so if the root lists a file that is not there.
    pub fn missing_file(&self, view: &View) -> Result<Option<Error>> {
        let mut unseen: Vec<_> =
            view.root.live_files().into_iter().filter(|name| !view.names.contains(*name)).collect();
        unseen.sort_unstable();
        for name in unseen {
            // A listing can miss a file that is made meanwhile.
            if self.log.directory.modified(name)?.is_none() {
                let error = err!(
                    NotFound,
                    "the store lists this file, and it is missing; finish copying the store, or {REPAIR}"
                );
                return Ok(Some(error.in_file(self.log.directory.locate(name.as_ref()))));
            }
        }
        Ok(None)
    }

    /// Says so if the folder has the roots of another run too.
    pub fn other_run(&self, view: &View) -> Result<Option<Error>> {
        for number in view.older_roots() {
            match self.log.read_root(number) {
                Ok(older) if !view.root.continues(&older) => {
                    let error = err!(
                        Damaged,
                        "the folder holds two runs: {} does not follow from {}; to choose one, {REPAIR}",
                        names::root(view.root.number),
                        names::root(number)
                    );
                    return Ok(Some(error.in_file(&self.log.path)));
                }
                Err(error) if !error.is_loss() => return Err(error),
                _ => {}
            }
        }
        Ok(None)
    }

    /// A reason not to delete anything, if there is one.
    pub fn doubt(&self, view: &View) -> Result<Option<Error>> {
        if let Some((_, error)) = view.damaged.first() {
            return Ok(Some(
                error.clone().context("leave this root in place, and the next save gets past it"),
            ));
        }
        self.missing_file(view)?.map_or_else(|| self.other_run(view), |error| Ok(Some(error)))
    }

    pub fn mention(&self, stray: &StepFile, view: &View) -> Warning {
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
        warning.context(self.log.directory.locate(stray.entry.file.as_ref()).display())
    }

    /// Every step's file that opens and is not listed as a step, even if it was dropped. One that
    /// has no label is described by an older root of this run, if one names it.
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
                    }));
                }
                (Ok(file), None) => found.push(file),
                (Err(error), _) if error.is_loss() => {}
                (Err(error), _) => return Err(error),
            }
        }
        Ok(found)
    }

    /// Whether a listed step fails as it would in an interrupted copy.
    pub fn is_partial(&self, view: &View, entry: &Entry) -> bool {
        self.glance_at(&view.root, entry).is_err_and(|error| suggests_partial_copy(&error))
    }

    /// The steps of this run to fall back on when a copy of the store is incomplete. One above the
    /// latest may have been rewound past, so it is taken only if no listed step is all there.
    pub fn fallbacks(&self, view: &View) -> Result<Vec<Entry>> {
        let has_a_step = !view.root.on_branch().rev().all(|entry| self.is_partial(view, entry));
        let highest = view.root.latest().filter(|_| has_a_step).map_or(u64::MAX, Entry::number);
        let mut files = self.unlisted_steps(view)?;
        files.retain(|file| {
            file.store_id == Some(view.root.store_id) && file.entry.number() <= highest
        });
        files.sort_by_key(|file| (file.entry.number(), file.entry.commit));
        Ok(files.iter().map(|file| file.entry.clone()).collect())
    }
}

/// Whether a failure to read a listed step is what an interrupted copy would cause.
pub(super) fn suggests_partial_copy(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Truncated)
}
