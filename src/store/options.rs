//! How a store is opened, and how it saves.

use std::path::Path;
use std::sync::Arc;

use super::engine::Engine;
use super::log::Log;
use super::{Retention, Store};
use crate::backend::{self, Directory};
use crate::base::error::{Result, ensure};
use crate::base::limits::Limits;
use crate::base::progress::Progress;
use crate::flow::ReadSettings;
use crate::format::{LONGEST_CHAIN, WriteSettings};

/// How to open a [`Store`]. The options hold for one handle, and none is recorded in the store.
///
/// ```
/// use parablob::{Retention, StoreOptions};
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("run");
///
/// let store = StoreOptions::new().compress(true).retention(Retention::new().last(3)).open(path)?;
/// # Ok::<(), parablob::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct StoreOptions {
    pub(super) reading: ReadSettings,
    pub(super) writing: WriteSettings,
    create: bool,
    pub(super) retention: Retention,
    pub(super) reuse: bool,
    pub(super) verify_reused: Option<bool>,
    pub(super) delta: bool,
    pub(super) max_deltas: usize,
    pub(super) memory_budget: usize,
}

impl Default for StoreOptions {
    fn default() -> Self {
        Self::reading(&ReadSettings::DEFAULT).create(true)
    }
}

impl StoreOptions {
    /// The defaults: let the first save make the store, keep every step, reuse unchanged chunks.
    pub fn new() -> Self {
        Self::default()
    }

    /// The options for a store that must exist already, and is read with these settings.
    pub(crate) fn reading(reading: &ReadSettings) -> Self {
        Self {
            reading: reading.clone(),
            writing: WriteSettings::default(),
            create: false,
            retention: Retention::new(),
            reuse: true,
            verify_reused: None,
            delta: false,
            max_deltas: 10,
            memory_budget: 1 << 30,
        }
    }

    /// Whether a folder that is missing, or holds no store, reads as an empty store and becomes one
    /// at the first save. Opening never writes. Default: true.
    pub fn create(mut self, create: bool) -> Self {
        self.create = create;
        self
    }

    /// The rules that each save applies as it commits.
    pub fn retention(mut self, retention: Retention) -> Self {
        self.retention = retention;
        self
    }

    /// Whether to compress, without loss. Default: false.
    pub fn compress(mut self, compress: bool) -> Self {
        self.writing.compress = compress;
        self
    }

    /// Whether a changed chunk is stored as its difference from the previous step's, when that
    /// saves a tenth. Default: false. A delta keeps the files under it alive, so this pays when
    /// history is kept, and not with a rule such as "the last 3".
    pub fn delta(mut self, delta: bool) -> Self {
        self.delta = delta;
        self
    }

    /// The most deltas that reading one chunk has to apply, up to 255. Default: 10.
    pub fn max_deltas(mut self, max_deltas: usize) -> Self {
        self.max_deltas = max_deltas;
        self
    }

    /// Whether a chunk that an earlier step holds is referred to, not written. Default: true.
    ///
    /// The two newest steps share no file, unless there are [deltas](Self::delta) or the rules keep
    /// only one step. So values that never change lie on the disk twice.
    pub fn reuse(mut self, reuse: bool) -> Self {
        self.reuse = reuse;
        self
    }

    /// Whether a chunk is read back before it is reused, and written afresh if it is damaged.
    ///
    /// By default nothing is read back from a bucket. On a file system a handle reads a file back
    /// whole when it first leans on it. If the step before shares no file with the new one, later
    /// saves read 128 MiB of it or a 32nd, in turns. Near a step that is known to be damaged, and
    /// when a run goes back to an earlier step, every chunk is read back.
    pub fn verify_reused(mut self, verify: bool) -> Self {
        self.verify_reused = Some(verify);
        self
    }

    /// The bytes that snapshots of background saves may hold, past which
    /// [`Store::save_async`] waits. One save is always let in. Default: 1 GiB.
    ///
    /// A store with [deltas](Self::delta) keeps as much again of the last step's values, so that the
    /// next save need not decode their chains.
    pub fn memory_budget(mut self, bytes: usize) -> Self {
        self.memory_budget = bytes;
        self
    }

    /// The most threads that one save or read uses. The default, 0, is this process's share of the
    /// cores, and half of that for a background save.
    pub fn threads(mut self, threads: usize) -> Self {
        (self.reading.threads, self.writing.threads) = (threads, threads);
        self
    }

    /// Replaces the default limits.
    pub fn limits(mut self, limits: Limits) -> Self {
        (self.reading.limits, self.writing.limits) = (limits, limits);
        self
    }

    /// Counts the bytes of values read from the store's steps, and lets reads be cancelled.
    pub fn progress(mut self, progress: &Progress) -> Self {
        self.reading.progress = Some(progress.clone());
        self
    }

    /// Opens the store in a folder. Other files there, such as a log, are left alone.
    ///
    /// # Errors
    /// With [`create`](Self::create) off, [`NotFound`](crate::ErrorKind::NotFound) or
    /// [`Foreign`](crate::ErrorKind::Foreign) if there is no store. [`Damaged`](crate::ErrorKind::Damaged)
    /// if there are steps and no root that can be read, which a [`Repair`](crate::Repair) mends.
    /// Otherwise those of [reading](crate::ErrorKind#reading).
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Store> {
        let path = path.as_ref();
        ensure!(!path.as_os_str().is_empty(), InvalidInput, "a store's path is empty");
        self.open_on(backend::directory(path)?, path)
    }

    pub(crate) fn open_on(&self, directory: Arc<dyn Directory>, path: &Path) -> Result<Store> {
        let engine = self.engine(directory, path)?;
        engine.log.view()?;
        Ok(Store {
            engine: Arc::new(engine),
            background: Arc::default(),
            clones: Some(Arc::default()),
        })
    }

    pub(super) fn makes_deltas(&self) -> bool {
        self.delta && self.max_deltas > 0
    }

    pub(super) fn engine(&self, directory: Arc<dyn Directory>, path: &Path) -> Result<Engine> {
        ensure!(
            self.max_deltas < LONGEST_CHAIN,
            InvalidInput,
            "max_deltas must be under {LONGEST_CHAIN}"
        );
        let reading = ReadSettings {
            threads: backend::reading_threads(path, self.reading.threads),
            ..self.reading.clone()
        };
        Ok(Engine::new(Log::new(directory, path, reading, self.create), self.clone()))
    }
}
