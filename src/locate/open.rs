//! Opening a checkpoint of any format.

use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::folder::Folder;
use crate::backend::{self, Directory, Input};
use crate::base::error::{ErrorKind, Result};
use crate::base::limits::Limits;
use crate::base::progress::Progress;
use crate::checkpoint::Checkpoint;
use crate::flow::MayMap;
use crate::flow::ReadSettings;
use crate::format::PblobFile;
use crate::interop::{self, FilesRead, Format, Opening};
use crate::state::State;

/// Opens a checkpoint, whose format is told from its contents. Only its index is read.
///
/// `path` may also be the folder of a model or of a distributed checkpoint, or a step of a
/// [`Store`](crate::Store), written `STORE@STEP`, `STORE@latest` or `STORE@best:METRIC:min` (or `max`).
/// A Trainer's output folder may stand in the store's place, whether it holds a store or
/// `checkpoint-N` folders.
/// With the feature `remote` it may start with `s3://`, `gs://`, `az://`, `hf://` or `https://`.
///
/// ```
/// # use parablob::{Blob, State};
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("model.pblob");
/// # let mut state = State::new();
/// # state.insert("fc.weight", Blob::from(vec![1.0f32, 2.0]))?;
/// # parablob::save(&state, &path)?;
/// let file = parablob::open(&path)?;
/// let weight: Blob<f32> = file.get("fc.weight")?; // read and verified now
/// # assert_eq!(weight.to_vec()?, [1.0, 2.0]);
/// # Ok::<(), parablob::Error>(())
/// ```
pub fn open(path: impl AsRef<Path>) -> Result<Checkpoint> {
    OpenOptions::new().open(path)
}

/// Opens a checkpoint and reads all of it into memory: see [`State::load`].
pub fn load(path: impl AsRef<Path>) -> Result<State> {
    open(path)?.load()
}

/// As [`open`], but blobs use the file's own pages. See [`OpenOptions::open_mapped`].
///
/// # Safety
/// As for [`OpenOptions::open_mapped`].
pub unsafe fn open_mapped(path: impl AsRef<Path>) -> Result<Checkpoint> {
    // SAFETY: the caller's promise.
    unsafe { OpenOptions::new().open_mapped(path) }
}

/// How to open and read a checkpoint.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct OpenOptions {
    pub(crate) settings: ReadSettings,
    pub(super) format: Option<Format>,
    /// Each call of `open` has a list of its own.
    pub(super) files_read: FilesRead,
}

impl OpenOptions {
    /// The defaults: verified, on this process's share of the cores, and in the format that the
    /// contents show.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether values are checked against their checksums before they are seen. Default: true.
    pub fn verify(mut self, verify: bool) -> Self {
        self.settings.verify = verify;
        self
    }

    /// Reads the file as this format.
    pub fn format(mut self, format: Format) -> Self {
        self.format = Some(format);
        self
    }

    /// The most threads that one read uses. The default, 0, is this process's share of the cores,
    /// and at least 16 for a file that is not in the page cache.
    pub fn threads(mut self, threads: usize) -> Self {
        self.settings.threads = threads;
        self
    }

    /// Replaces the default limits.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.settings.limits = limits;
        self
    }

    /// Counts the bytes of values read from the checkpoint, and lets reads be cancelled.
    pub fn progress(mut self, progress: &Progress) -> Self {
        self.settings.progress = Some(progress.clone());
        self
    }

    /// Opens a file. A file that is changed or cut short afterwards gives errors, never a crash.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Checkpoint> {
        let path = path.as_ref();
        if let Some(step) = self.open_step(path)? {
            return Ok(step);
        }
        let mut options =
            self.clone().threads(backend::reading_threads(path, self.settings.threads));
        options.files_read = FilesRead::default();
        Ok(options.open_file_or_folder(path)?.read_from(options.files_read.take()))
    }

    fn open_file_or_folder(&self, path: &Path) -> Result<Checkpoint> {
        if backend::is_folder(path) {
            let directory = backend::directory(path)?;
            return Folder::new(self, directory.list()?, directory).open();
        }
        let (directory, name) = backend::resolve(path)?;
        let opened = directory.open(&name);
        // An address does not say whether it names a file or a folder. A folder opens as a missing
        // file, or as an empty one on Azure's accounts that have real folders.
        let may_be_a_folder = match &opened {
            Ok(input) => input.len() == 0,
            Err(error) => error.kind() == ErrorKind::NotFound,
        };
        if may_be_a_folder && backend::is_remote(path) {
            let folder = backend::directory(path)?;
            if let Some(names) = folder.list().ok().filter(|names| !names.is_empty()) {
                return Folder::new(self, names, folder).open();
            }
        }
        self.open_file(opened?, &directory)
    }

    pub(super) fn open_file(
        &self,
        input: Input,
        directory: &Arc<dyn Directory>,
    ) -> Result<Checkpoint> {
        self.files_read.add(&input);
        self.open_input(input.mapped_if(self.settings.map)?, Some(directory.clone()))
    }

    /// Opens a file so that its uncompressed blobs are the file's own pages, with no copy.
    /// They are verified when they are fetched, and copied when they are first written.
    /// The mapping is private, so nothing that is done to its pages reaches the file.
    ///
    /// # Safety
    /// The file must not be changed in place or truncated while the checkpoint or any blob from
    /// it lives. Replacing it with [`save`](crate::save), or deleting it, is fine.
    pub unsafe fn open_mapped(&self, path: impl AsRef<Path>) -> Result<Checkpoint> {
        let mut options = self.clone();
        // SAFETY: the caller's promise.
        options.settings.map = Some(unsafe { MayMap::new() });
        options.open(path)
    }

    /// Opens a file that is in memory, such as one received over a network.
    pub fn open_bytes(&self, bytes: impl AsRef<[u8]> + Send + 'static) -> Result<Checkpoint> {
        self.open_input(Input::from_bytes(bytes::Bytes::from_owner(bytes), "(memory)"), None)
    }

    /// Opens the file that starts at a reader's position and ends at its end. `name` is for
    /// messages, and for the formats that are known by their extension.
    pub fn open_reader(
        &self,
        reader: impl Read + Seek + Send + 'static,
        name: impl Into<PathBuf>,
    ) -> Result<Checkpoint> {
        self.open_input(Input::from_reader(reader, name.into())?, None)
    }

    fn open_input(
        &self,
        input: Input,
        directory: Option<Arc<dyn Directory>>,
    ) -> Result<Checkpoint> {
        let folder = directory.as_ref().map(|directory| (directory, &self.files_read));
        let opening = Opening { input: &input, settings: &self.settings, directory: folder };
        let format = self
            .format
            .map_or_else(|| interop::detect(&opening), Ok)
            .map_err(|error| input.add_location(error))?;
        if format == Format::Pblob {
            let (file, state) = PblobFile::open(input, directory, &self.settings)?;
            return Ok(Checkpoint::from_pblob(file, state));
        }
        let imported =
            interop::read(format, &opening).map_err(|error| input.add_location(error))?;
        Ok(Checkpoint::from_import(imported, format, input.path(), &self.settings))
    }
}
