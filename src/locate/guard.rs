//! The one check before an output takes the place of a file: it may not destroy an input.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use crate::backend::{self, Upload};
use crate::base::error::{Result, err};
use crate::checkpoint::Checkpoint;
use crate::interop::Format;
use crate::state::State;
use crate::store::Store;

/// The files that one source of an output reads.
#[derive(Clone, Debug)]
pub(crate) struct Spared {
    files: Vec<PathBuf>,
    /// What an output must hold if it is to replace these files. `None` if no output may replace
    /// them.
    contents: Option<Required>,
}

#[derive(Clone, Debug)]
struct Required {
    storages: Vec<[usize; 4]>,
    plain_values: usize,
}

impl Spared {
    /// Files that no output may replace.
    pub fn files(files: Vec<PathBuf>) -> Self {
        Self { files, contents: None }
    }

    pub fn checkpoint(source: &Checkpoint) -> Self {
        use Format::*;
        // Only a file of these formats, read with no warning, is wholly in its state. The others
        // may also hold code, classes or layers, which an output would lose.
        let is_read_whole = matches!(source.format(), Pblob | Safetensors | Npy | Npz | Mxnet)
            && source.warnings().is_empty();
        let contents = is_read_whole.then(|| Required {
            storages: source.blobs().iter().map(|(_, blob)| blob.identity()).collect(),
            plain_values: source.plain_values().len(),
        });
        Self { files: source.files().to_vec(), contents }
    }

    fn is_all_in(&self, output: &State) -> bool {
        let Some(Required { storages, plain_values }) = &self.contents else { return false };
        let written: HashSet<_> = output.blobs().iter().map(|(_, blob)| blob.identity()).collect();
        storages.iter().all(|storage| written.contains(storage))
            && output.plain_values().len() >= *plain_values
    }
}

/// The names by which the system knows a file, whatever links and dots the path has. A symbolic
/// link is one name, and what it points to is another.
fn real_names(path: &Path, follows_link: bool) -> Vec<PathBuf> {
    if backend::is_remote(path) {
        return vec![path.into()];
    }
    let in_real_folder = path.parent().zip(path.file_name()).and_then(|(folder, name)| {
        Some(Path::new(".").join(folder).canonicalize().ok()?.join(name))
    });
    let target = (follows_link || !path.is_symlink()).then(|| path.canonicalize().ok());
    in_real_folder.into_iter().chain(target.flatten()).collect()
}

/// What one output must leave alone.
#[derive(Default)]
pub(crate) struct Guard<'a> {
    inputs: &'a [Spared],
    /// What is written, if the output is a checkpoint. Its blobs' own files are inputs too.
    state: Option<&'a State>,
    /// Whether the format leaves part of that state out.
    is_partial: bool,
    /// The real names of all the inputs' files.
    read: HashSet<PathBuf>,
}

impl<'a> Guard<'a> {
    /// For an output that is no checkpoint.
    pub fn new(inputs: &'a [Spared]) -> Self {
        let files = inputs.iter().flat_map(|input| &input.files);
        let read = files.flat_map(|file| real_names(file, true)).collect();
        Self { inputs, read, ..Self::default() }
    }

    /// For writing a state that is within the limits.
    pub fn of_state(inputs: &'a [Spared], state: &'a State, is_partial: bool) -> Self {
        let mut guard = Self { state: Some(state), is_partial, ..Self::new(inputs) };
        let blobs = state.blobs();
        let origins = blobs.iter().filter_map(|(_, blob)| blob.origin()?.path.as_deref());
        let origins = HashSet::<_>::from_iter(origins);
        guard.read.extend(origins.into_iter().flat_map(|file| real_names(file, true)));
        guard
    }

    /// Whether replacing or removing this file would take it from a source.
    pub fn is_read(&self, path: &Path) -> bool {
        !self.read.is_empty() && real_names(path, false).iter().any(|name| self.read.contains(name))
    }

    /// Whether the output holds all of every named input, and so may replace them. With no named
    /// input, it is enough that the format leaves nothing out: a program that edits a state and
    /// saves it over its source wants that state kept.
    fn keeps_everything(&self) -> bool {
        !self.is_partial
            && self.state.is_some_and(|state| self.inputs.iter().all(|each| each.is_all_in(state)))
    }

    /// Fails unless the output may replace or remove this file.
    pub fn expect_dispensable(&self, path: &Path) -> Result<()> {
        if is_file_of_a_store(path)? {
            let error = err!(
                InvalidInput,
                "this is a store's own file, which other steps may need; write the output under another name"
            );
            return Err(error.in_file(path));
        }
        if self.is_read(path) && !self.keeps_everything() {
            let error = err!(
                InvalidInput,
                "the source reads this file, and the output would not keep all that it holds; write it to another file"
            );
            return Err(error.in_file(path));
        }
        Ok(())
    }

    /// Starts the atomic replacement of a file. Every output outside a store is opened here.
    pub fn create(&self, path: &Path, durable: bool) -> Result<Box<dyn Upload>> {
        self.expect_dispensable(path)?;
        super::background::wait_for_earlier(path);
        backend::create(path, durable)
    }
}

fn is_file_of_a_store(path: &Path) -> Result<bool> {
    let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    if !Store::is_among(std::slice::from_ref(&name)) {
        return Ok(false);
    }
    Ok(backend::resolve(path)?.0.modified(&name)?.is_some())
}
