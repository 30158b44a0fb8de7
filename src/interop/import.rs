//! What every reader of a foreign format is given, and what it gives back.

use crate::base::listing::some_of;
use crate::base::warning::{Warning, warning};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use super::readers::Data;
use crate::backend::{self, Directory, Input};
use crate::base::error::{Result, ensure, err};
use crate::base::limits::Limits;
use crate::base::sync::lock;
use crate::flow::{LazyBlob, Origin, ReadSettings};
use crate::state::{State, Value};
use crate::types::dtype::DType;
use crate::types::shape::Form;

/// The files that have been opened for one checkpoint. Clones share the list.
#[derive(Clone, Debug, Default)]
pub(crate) struct FilesRead(Arc<Mutex<Vec<PathBuf>>>);

impl FilesRead {
    pub fn add(&self, input: &Input) {
        lock(&self.0).push(input.path().into());
    }

    pub fn take(&self) -> Vec<PathBuf> {
        std::mem::take(&mut lock(&self.0))
    }
}

pub(crate) struct Opening<'a> {
    pub input: &'a Input,
    pub settings: &'a ReadSettings,
    /// The folder that the file is in, if it is in one, and the list of what is opened there.
    pub directory: Option<(&'a Arc<dyn Directory>, &'a FilesRead)>,
}

impl Opening<'_> {
    /// The names in this file's folder.
    pub(super) fn siblings(&self) -> Result<Vec<String>> {
        let missing = || err!(NotFound, "it needs the folder that it lies in");
        self.directory.ok_or_else(missing)?.0.list()
    }

    /// Another file, to be read with the same settings.
    pub(crate) fn of<'b>(&'b self, input: &'b Input) -> Opening<'b> {
        Opening { input, ..*self }
    }

    /// Opens a file that this one names, if the name stays inside this one's folder.
    pub(super) fn open_sibling(&self, name: &str) -> Result<Input> {
        let path = backend::confined(name)?;
        let missing = || err!(NotFound, "it needs the file \"{name}\" beside it");
        let (directory, files_read) = self.directory.ok_or_else(missing)?;
        let input = directory.open_one_of_many(path)?;
        files_read.add(&input);
        input.mapped_if(self.settings.map)
    }
}

#[derive(Clone, Default)]
pub(crate) struct Imported {
    pub state: State,
    /// Things that the user should know, which did not stop the reading.
    pub warnings: Vec<Warning>,
    pub has_checksums: bool,
}

/// One file's blobs and warnings as they are found, within the limits.
pub(super) struct Importer<'a> {
    pub input: &'a Input,
    pub limits: Limits,
    origin: Arc<Origin>,
    pub warnings: indexmap::IndexSet<Warning>,
    blobs: usize,
    name_bytes: usize,
    expanded: usize,
}

impl<'a> Importer<'a> {
    pub fn new(opening: &Opening<'a>) -> Self {
        Self {
            input: opening.input,
            limits: opening.settings.limits,
            origin: Origin::new(opening.input.path(), opening.settings),
            warnings: Default::default(),
            blobs: 0,
            name_bytes: 0,
            expanded: 0,
        }
    }

    pub fn form(&self, dtype: DType, dims: &[usize]) -> Result<Form> {
        self.limits.check_rank(dims.len())?;
        ensure!(
            dims.iter().all(|&dim| dim as isize >= 0),
            Damaged,
            "the shape has a negative length"
        );
        Form::stored(dtype, dims)
    }

    pub fn blob(&mut self, name: &str, form: Form, data: Data) -> Result<LazyBlob> {
        ensure!(
            data.len == form.bytes,
            Damaged,
            "{form} needs {} bytes of data, found {}",
            form.bytes,
            data.len
        );
        (self.blobs, self.name_bytes) = (self.blobs + 1, self.name_bytes + name.len());
        self.limits.check_entries(self.blobs)?;
        self.limits.check_index_bytes(self.name_bytes)?;
        Ok(LazyBlob::from_reader(form, &self.origin, name, data.reader))
    }

    /// Counts bytes of values that the file describes and does not hold.
    pub fn expand(&mut self, bytes: usize) -> Result<()> {
        self.expanded = self.expanded.saturating_add(bytes);
        // An excess of up to the file's own size is free. A flat buffer that is saved together with
        // its views describes its bytes twice, and that is ordinary at any size.
        self.limits.check_expansion(self.expanded.saturating_sub(self.input.len()))
    }

    /// Tells of something that the file holds and the state will not.
    pub fn warn(&mut self, text: String) {
        self.add_warning(warning!(NotRead, "{text}"));
    }

    pub fn add_warning(&mut self, warning: Warning) {
        const MOST: usize = 100;
        if self.warnings.len() < MOST {
            self.warnings.insert(warning);
        }
    }

    /// Names tensors that the file holds and the state does not list.
    pub fn warn_of_unlisted(&mut self, why: &str, names: &[String]) {
        if !names.is_empty() {
            self.warn(format!("these tensors are {why}, and are not listed: {}", some_of(names)));
        }
    }

    /// Takes over what a file inside or beside this one gave.
    pub fn adopt(&mut self, file: &str, imported: Imported) -> State {
        imported.warnings.iter().for_each(|warning| self.add_warning(warning.context(file)));
        imported.state
    }

    /// Stands for something that is no blob of ours, so that an export lists it as left out.
    pub fn unreadable(&mut self, name: &str, what: impl std::fmt::Display) -> Value {
        self.warn(format!("\"{name}\" is not read: {what}"));
        Value::tagged("unreadable", what.to_string())
    }

    pub fn finish(self, root: impl Into<Value>) -> Imported {
        self.finish_with(State::from_root(root))
    }

    pub fn finish_with(self, state: State) -> Imported {
        Imported { state, warnings: self.warnings.into_iter().collect(), has_checksums: false }
    }

    /// Protobuf messages parse as each other, so one with no blobs is most likely another format.
    pub fn finish_nonempty(self, root: impl Into<Value>, format: &str) -> Result<Imported> {
        ensure!(self.blobs > 0, Foreign, "read as {format}, the file holds no blobs");
        Ok(self.finish(root))
    }
}

/// The blob with the strides that its file gives it. A view with gaps or repeats gets none.
pub(super) fn laid_out(mut blob: LazyBlob, strides: &[usize]) -> LazyBlob {
    drop(blob.set_strides(strides));
    blob
}
