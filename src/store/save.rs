//! Saving a step: its file first, then the root that lists it.

use std::collections::HashSet;
use std::sync::Mutex;

use super::collect::Collector;
use super::log::{Log, MOST_TRIES, Published, View};
use super::{NewStep, Retention, Saved, Step, StoreOptions, names, root};
use crate::error::{Error, Result, ensure, err};
use crate::format::{Encoder, History, Sharing, WriteSettings, Written, check_index};
use crate::parallel::lock;
use crate::state::{ReadSettings, State, distinct, total_bytes};
use crate::storage::Upload;
use crate::wire::pb;

/// What a store's handle and its background thread share.
pub(super) struct Engine {
    pub log: Log,
    pub options: StoreOptions,
    /// The files of kept steps that have been seen whole, so that each save need not look again.
    pub seen_whole: Mutex<HashSet<String>>,
}

impl Engine {
    pub fn save(&self, step: &NewStep, state: &State, threads: usize) -> Result<Saved> {
        let settings = WriteSettings {
            threads,
            progress: step.progress.clone(),
            ..self.options.writing.clone()
        };
        for attempt in 0..MOST_TRIES {
            let view = self.log.view()?;
            let damaged = self.check_vacant(step, &view)?;
            // A base that was pruned under us once could be again, so the second try has none.
            let base = root::newest_commit(&view.root.steps).filter(|_| attempt == 0);
            let name = names::new_step(step.step);
            let written =
                self.write(&name, state, &settings, &view, base.map(|base| &base.file[..]))?;
            let entry = pb::Step {
                needs: written.needs,
                bytes: total_bytes(&distinct(state.blobs()).0) as u64,
                added_bytes: written.bytes as u64,
                ..step.entry(name)
            };
            if let Some(saved) = self.commit(step, entry, damaged.as_deref(), written.sink)? {
                return Ok(saved);
            }
        }
        Err(self.log.contended())
    }

    /// Settings for our own reading, which is always verified and is not the user's progress.
    pub fn checking(&self) -> ReadSettings {
        ReadSettings { verify: true, progress: None, ..self.log.reading.clone() }
    }

    /// Refuses a number that a good step has. Returns the file of a damaged one, which may go.
    pub fn check_vacant(&self, step: &NewStep, view: &View) -> Result<Option<String>> {
        let Some(existing) = view.step(step.step).filter(|_| !step.replace) else {
            return Ok(None);
        };
        match self.verify_step(existing, &self.checking(), None)?.is_empty() {
            true => Err(self.taken(step.step)),
            false => Ok(Some(existing.file.clone())),
        }
    }

    fn taken(&self, step: u64) -> Error {
        err!(AlreadyExists, "step {step} is there already; replace it, or rewind the store")
            .in_file(&self.log.path)
    }

    /// Writes a durable file that leans on the file `base`. It stays locked while its sink lives.
    pub fn write(
        &self,
        name: &str,
        state: &State,
        settings: &WriteSettings,
        view: &View,
        base: Option<&str>,
    ) -> Result<Written<Box<dyn Upload>>> {
        let history = base.and_then(|base| self.history(view, base));
        let write = || {
            let mut written = Encoder::new(self.log.storage.create(name)?, settings)?
                .write_state(state, history.as_ref())?;
            written.sink.commit().map(|()| written)
        };
        write().map_err(|error| error.in_file(self.log.storage.locate(name.as_ref())))
    }

    fn history(&self, view: &View, base: &str) -> Option<History> {
        let options = &self.options;
        // An older root may list files that a damaged one has dropped.
        if !(options.reuse || options.delta) || !view.damaged.is_empty() {
            return None;
        }
        let sharing = Sharing {
            reuse: options.reuse,
            read_back: options.verify_reused.unwrap_or(self.log.storage.is_local()),
            deltas: if options.delta { options.max_deltas } else { 0 },
        };
        let (file, state) = self.log.open_file(base, &self.checking()).ok()?;
        let is_live = |name: &str| {
            view.root
                .steps
                .iter()
                .rev()
                .any(|step| step.file == name || step.parts.iter().any(|part| part == name))
        };
        Some(History::new(file, &state, sharing, is_live))
    }

    /// Lists a written step. Returns `None` if it has to be written again.
    pub fn commit(
        &self,
        step: &NewStep,
        mut entry: pb::Step,
        damaged: Option<&str>,
        lock: Box<dyn Upload>,
    ) -> Result<Option<Saved>> {
        for _ in 0..MOST_TRIES {
            let view = self.log.view()?;
            if let Some(ours) = view.step(step.step).filter(|found| found.file == entry.file) {
                // A try that seemed to fail has landed after all.
                self.log.storage.sync()?;
                return Ok(Some(Saved {
                    step: Step::from_entry(ours),
                    pruned: Vec::new(),
                    warnings: view.warnings(),
                }));
            }
            let mut steps = view.root.steps.clone();
            let live = root::live_files(&view.root.steps);
            let is_taken = view
                .step(step.step)
                .is_some_and(|existing| !step.replace && Some(&existing.file[..]) != damaged);
            if is_taken || !entry.needs.iter().all(|name| live.contains(&name[..])) {
                drop(self.log.storage.remove(&entry.file));
                return if is_taken { Err(self.taken(step.step)) } else { Ok(None) };
            }
            entry.commit = view.next_number();
            let mut dropped = Vec::new();
            match root::find(&steps, step.step) {
                Ok(at) => {
                    entry.pinned |= steps[at].pinned;
                    dropped.push(std::mem::replace(&mut steps[at], entry.clone()));
                }
                Err(at) => steps.insert(at, entry.clone()),
            }
            let mut saved = Saved {
                step: Step::from_entry(&entry),
                pruned: Vec::new(),
                warnings: view.warnings(),
            };
            match self.retain(&self.options.retention, &mut steps, Some(&entry.file)) {
                Ok(pruned) => {
                    saved.pruned = pruned.iter().map(|entry| entry.step).collect();
                    dropped.extend(pruned);
                }
                Err(error) => saved.warnings.push(error),
            }
            // From here on the file is never removed on failure, since a root may list it.
            match self.log.publish(&view, steps)? {
                Published::No => {}
                Published::Unknown => {
                    let is_listed = self
                        .log
                        .view()?
                        .step(step.step)
                        .is_some_and(|found| found.file == entry.file);
                    return Ok(is_listed.then_some(saved));
                }
                Published::Yes(now) => {
                    drop(lock);
                    let collected = Collector { log: &self.log, dry_run: false, measures: false }
                        .run(&now, &dropped);
                    saved
                        .warnings
                        .extend(collected.err().map(|error| error.context("old files remain")));
                    return Ok(Some(saved));
                }
            }
        }
        Err(self.log.contended())
    }

    /// Takes out of `steps` those that the rules drop, unless one that they keep cannot be opened.
    /// `just_written` is the file of a step that is being committed, when earlier checks count.
    pub fn retain(
        &self,
        rules: &Retention,
        steps: &mut Vec<pb::Step>,
        just_written: Option<&str>,
    ) -> Result<Vec<pb::Step>> {
        let refused = |error: Error| error.context("nothing was pruned").in_file(&self.log.path);
        let keeps = rules.keeps(steps).map_err(refused)?;
        if keeps.contains(&false) || just_written.is_none() {
            let mut seen_whole = lock(&self.seen_whole);
            let mut whole = HashSet::new();
            for (entry, _) in steps.iter().zip(&keeps).filter(|(_, keeps)| **keeps) {
                if just_written
                    .is_none_or(|own| own != entry.file && !seen_whole.contains(&entry.file))
                {
                    let opened = self.log.storage.open(entry.file.as_ref());
                    opened
                        .and_then(|input| check_index(&input, &self.log.reading.limits))
                        .map_err(|error| {
                            refused(error.context(format!("step {} cannot be read", entry.step)))
                        })?;
                }
                whole.insert(entry.file.clone());
            }
            *seen_whole = whole;
        }
        let mut keeps = keeps.into_iter();
        Ok(steps.extract_if(.., |_| keeps.next() == Some(false)).collect())
    }

    pub fn expect_step<'a>(&self, view: &'a View, step: u64) -> Result<&'a pb::Step> {
        let find = || {
            ensure!(
                !view.root.steps.is_empty(),
                Missing,
                "there is no step {step}: the store is empty"
            );
            let first = &view.root.steps[0];
            let last = &view.root.steps[view.root.steps.len() - 1];
            view.step(step).ok_or_else(|| {
                err!(
                    Missing,
                    "there is no step {step}; the steps run from {} to {}",
                    first.step,
                    last.step
                )
            })
        };
        find().map_err(|error| error.in_file(&self.log.path))
    }
}
