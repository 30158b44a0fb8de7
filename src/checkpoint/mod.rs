//! An open checkpoint, of any format.

mod verify;

use std::fmt;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use verify::Verification;

use crate::base::error::{Error, Result};
use crate::base::warning::Warning;
use crate::flow::ReadSettings;
use crate::format::PblobFile;
use crate::interop::{Format, Imported};
use crate::state::State;

/// An open checkpoint: a [`State`] whose blobs are read on demand, and where it came from.
#[derive(Clone)]
pub struct Checkpoint {
    imported: Imported,
    format: Format,
    path: PathBuf,
    settings: ReadSettings,
    pblob: Option<Arc<PblobFile>>,
    /// For a step of many writers, their files.
    parts: Vec<String>,
    step: Option<u64>,
    /// Every file that was opened to read it, so that no output replaces one. A store's files are
    /// left out, since no output may replace those in any case.
    files: Vec<PathBuf>,
    /// Why each damaged file beside the weights is not in the state.
    damage: Vec<Error>,
}

impl Checkpoint {
    pub(crate) fn from_pblob(file: Arc<PblobFile>, state: State) -> Self {
        let imported = Imported { state, warnings: Vec::new(), has_checksums: true };
        let checkpoint =
            Self::from_import(imported, Format::Pblob, file.own().path(), file.settings());
        Self { pblob: Some(file), ..checkpoint }
    }

    pub(crate) fn into_step(self, step: u64, parts: Vec<String>) -> Self {
        Self { step: Some(step), parts, ..self }
    }

    pub(crate) fn from_import(
        imported: Imported,
        format: Format,
        path: &Path,
        settings: &ReadSettings,
    ) -> Self {
        Self {
            imported,
            format,
            path: path.to_owned(),
            settings: settings.clone(),
            pblob: None,
            parts: Vec::new(),
            step: None,
            files: Vec::new(),
            damage: Vec::new(),
        }
    }

    pub(crate) fn read_from(self, files: Vec<PathBuf>) -> Self {
        Self { files, ..self }
    }

    pub(crate) fn lacking(self, damage: Vec<Error>) -> Self {
        Self { damage, ..self }
    }

    /// Fails if a file beside the weights was too damaged to open.
    pub(crate) fn expect_all_files(&self) -> Result<()> {
        self.damage.first().cloned().map_or(Ok(()), Err)
    }

    pub(crate) fn files(&self) -> &[PathBuf] {
        &self.files
    }

    pub(crate) fn into_imported(self) -> Imported {
        self.imported
    }

    /// The other files of a store that this step leans on.
    pub(crate) fn needs(&self) -> impl Iterator<Item = &String> {
        self.pblob.iter().flat_map(|file| file.needs())
    }

    pub(crate) fn hold_needs(&self) -> Result<()> {
        self.pblob.iter().try_for_each(|file| file.hold_needs())
    }

    pub(crate) fn warn(&mut self, warning: Warning) {
        self.imported.warnings.push(warning);
    }

    /// The file's format.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The file that was opened.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The number of the step, if this was opened as one of a run's.
    pub fn step(&self) -> Option<u64> {
        self.step
    }

    /// What you should know that did not stop the opening, such as an unknown pickled class.
    pub fn warnings(&self) -> &[Warning] {
        &self.imported.warnings
    }

    /// As [`State::subtree`]. In a `checkpoint-N` folder that was opened as a step of its run,
    /// `model` is all the weights, as it is in a step of a store.
    pub fn subtree(&self, name: &str) -> Result<State> {
        self.part_of(self, name)
    }

    /// As [`subtree`](Self::subtree), but of `state`, which is this checkpoint's state with some
    /// values left out.
    pub(crate) fn part_of(&self, state: &State, name: &str) -> Result<State> {
        let is_folder_of_a_step = self.step.is_some() && self.pblob.is_none();
        if is_folder_of_a_step && name == "model" {
            return Ok(state.without_companions().into_owned());
        }
        state.subtree(name)
    }

    /// The state alone. Its blobs keep the file open.
    pub fn into_state(self) -> State {
        self.imported.state
    }
}

impl Deref for Checkpoint {
    type Target = State;

    fn deref(&self) -> &State {
        &self.imported.state
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint")
            .field("path", &self.path)
            .field("format", &self.format)
            .finish_non_exhaustive()
    }
}
