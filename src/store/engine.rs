//! What a store's handle and its background thread share, and what they know of each step's health.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use super::branch::Loaded;
use super::entry::Entry;
use super::finite::CountsCache;
use super::log::Log;
use super::root::Root;
use super::survey::StepFile;
use super::{NewStep, Retention, StoreOptions};
use crate::base::error::{Error, Result};
use crate::base::parallel;
use crate::base::progress::Progress;
use crate::base::sync::{PerProcess, lock};
use crate::flow::ReadSettings;
use crate::format::{Identity, Patrol, Recent, check_footer};

/// The steps that this process has found damaged, by the paths of their files. The next commit
/// records them in the root. This is shared by all handles, since a program often resumes through
/// one and saves through another, and a resume must not write.
static DAMAGED: PerProcess<HashSet<PathBuf>> = PerProcess::new();

/// The store behind a handle. Its methods are spread over this module's files, one file for each
/// job. Clones share all the caches.
#[derive(Clone)]
pub(super) struct Engine {
    pub log: Log,
    pub options: StoreOptions,
    /// The files that have passed [`check_structure`](Self::check_structure), so that each save
    /// need not open them again.
    pub seen_whole: Arc<Mutex<HashSet<String>>>,
    /// The unlisted steps that have been opened, so that each save need not open them again.
    pub step_files: Arc<Mutex<HashMap<String, Arc<StepFile>>>>,
    /// The last step's values, which the next delta is taken from.
    pub recent: Arc<Recent>,
    pub patrol: Arc<Patrol>,
    pub counts_cache: Arc<Mutex<CountsCache>>,
    /// The step that this handle loaded since its last save, from which a branch may begin.
    pub loaded: Arc<Mutex<Option<Loaded>>>,
}

impl Engine {
    pub fn new(log: Log, options: StoreOptions) -> Self {
        let recent = Arc::new(Recent::new(options.memory_budget));
        Self {
            log,
            options,
            recent,
            seen_whole: Arc::default(),
            step_files: Arc::default(),
            patrol: Arc::default(),
            counts_cache: Arc::default(),
            loaded: Arc::default(),
        }
    }

    pub fn watched(&self, progress: &Progress) -> Self {
        let mut watched = self.clone();
        watched.log.reading.progress = Some(progress.clone());
        watched
    }

    /// The retention rules that the save of this step applies.
    pub fn rules_for(&self, step: &NewStep) -> Retention {
        self.options.retention.clone().joined(&step.retention)
    }

    pub fn is_damaged(&self, entry: &Entry) -> bool {
        let damaged = DAMAGED.lock();
        entry.is_damaged
            || !damaged.is_empty()
                && damaged.contains(&self.log.directory.path_of(entry.file.as_ref()))
    }

    pub fn note_damage(&self, entry: &Entry, is_damaged: bool) {
        let path = self.log.directory.path_of(entry.file.as_ref());
        if is_damaged {
            DAMAGED.lock().insert(path)
        } else {
            DAMAGED.lock().remove(&path)
        };
    }

    /// Settings under which a chunk that several steps share is read once.
    pub fn reading_each_chunk_once(mut settings: ReadSettings) -> ReadSettings {
        settings.known.findings = Some(Arc::default());
        settings
    }

    /// Reads all of a step. Returns an error for each blob that is damaged or cannot be read.
    pub fn verify_step(&self, entry: &Entry, reading: &ReadSettings) -> Result<Vec<Error>> {
        let faults = match self.log.open_step(entry, reading) {
            Ok(checkpoint) => checkpoint.verify()?.damage,
            Err(error) => Error::faults(Err(error))?,
        };
        self.note_damage(entry, !faults.is_empty());
        Ok(faults)
    }

    /// A cheap check that reads no values: the step's index is intact, its file is the one that its
    /// save wrote, and none of its other files is missing or cut short.
    pub fn check_structure(&self, root: &Root, entry: &Entry) -> Result<()> {
        let unseen: Vec<_> = {
            let seen = lock(&self.seen_whole);
            root.files_of(entry).filter(|name| !seen.contains(*name)).collect()
        };
        // Opening a file counts as much work as reading 256 KiB.
        let threads = parallel::threads_for(self.log.reading.threads, unseen.len() << 18);
        parallel::for_each(threads, unseen.into_iter(), |name, (): &mut ()| {
            let input = self.log.directory.open(name.as_ref())?;
            if *name == entry.file {
                Identity::read(&input, &self.log.reading)
                    .and_then(|file| entry.expect_own(&file, &self.log.reading.limits))
                    .map_err(|error| input.add_location(error))
            } else {
                check_footer(&input)
            }
            .map_err(Error::foreign_as_damage)?;
            lock(&self.seen_whole).insert(name.clone());
            Ok(())
        })
    }
}
