//! Writing a model as several safetensors files and their index.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use indexmap::IndexMap;
use serde_json::json;

use super::{ExportReport, Guard, SaveOptions};
use crate::backend::{self, Directory};
use crate::base::error::{IoContext, Result, ensure, err};
use crate::base::warning::{Warning, warning};
use crate::flow::total_bytes;
use crate::interop::{self, Format, Output};
use crate::state::{Map, State};

#[derive(serde::Serialize)]
struct Index {
    metadata: serde_json::Value,
    /// In the state's order, which is the order in which we read a sharded model back.
    weight_map: IndexMap<String, String>,
}

/// The files that a model may have under one name, such as `model.safetensors`.
struct ModelFiles {
    directory: Arc<dyn Directory>,
    stem: String,
}

impl ModelFiles {
    fn single(&self) -> String {
        format!("{}.safetensors", self.stem)
    }

    fn index(&self) -> String {
        format!("{}.safetensors.index.json", self.stem)
    }

    fn path_of(&self, name: &str) -> PathBuf {
        self.directory.path_of(name.as_ref())
    }

    fn is_shard(&self, name: &str) -> bool {
        let is_number = |text: &str| text.len() >= 5 && text.bytes().all(|c| c.is_ascii_digit());
        let numbers = name.strip_prefix(&self.stem).and_then(|rest| {
            rest.strip_prefix('-')?.strip_suffix(".safetensors")?.split_once("-of-")
        });
        numbers.is_some_and(|(number, count)| is_number(number) && is_number(count))
    }

    /// The model's index file, if that exists, and its shards that exist.
    fn sharded_form(&self) -> (Option<String>, Vec<String>) {
        let index = self.index();
        // The right to write to a bucket does not bring the right to list it.
        let Ok(mut names) = self.directory.list() else {
            return (self.directory.modified(&index).ok().flatten().map(|_| index), Vec::new());
        };
        let index = names.contains(&index).then_some(index);
        names.retain(|name| self.is_shard(name));
        (index, names)
    }

    fn remove(&self, names: &[String]) -> Result<()> {
        names.iter().try_for_each(|name| self.directory.remove(name))?;
        if names.is_empty() { Ok(()) } else { self.directory.sync() }
    }

    /// Fails unless a sharded output may take the place of all that is under this name.
    fn expect_dispensable(&self, shards: &[String], guard: &Guard<'_>) -> Result<()> {
        for name in [self.single(), self.index()].iter().chain(shards) {
            guard.expect_dispensable(&self.path_of(name))?;
        }
        let (read, unread): (Vec<_>, Vec<_>) =
            shards.iter().partition(|name| guard.is_read(&self.path_of(name)));
        if let ([read, ..], [unread, ..]) = (&read[..], &unread[..]) {
            return Err(err!(
                InvalidInput,
                "the source reads {read}, and the output would also remove {unread}, which it does not hold; write it to another file"
            ));
        }
        Ok(())
    }
}

/// Fills shards in the state's order. A blob that is larger than a shard gets one of its own.
fn split(flat: &State, shard_bytes: usize) -> Result<Vec<State>> {
    let empty = || flat.with_root(Map::new());
    let mut shards = vec![empty()];
    let mut filled = 0usize;
    for (name, blob) in flat.blobs() {
        if filled > 0 && filled.saturating_add(blob.size()) > shard_bytes {
            shards.push(empty());
            filled = 0;
        }
        filled += blob.size();
        shards.last_mut().expect("there is one").insert(name, blob.clone())?;
    }
    Ok(shards)
}

impl SaveOptions {
    /// Writes safetensors shards of at most `shard_bytes` of values each, as Hugging Face does:
    /// for `model.safetensors`, the files `model-00001-of-00003.safetensors` and so on, and
    /// `model.safetensors.index.json`. A blob that is larger gets a shard of its own.
    ///
    /// Nothing is replaced until every shard is written, and the index comes last. If new shards
    /// take the names of old ones, the old index is removed first, so a crash in between leaves
    /// no index, never a mixed model. An old `model.safetensors` is removed at the end, since
    /// readers would prefer it, and so are the old shards that the new index does not name.
    pub fn export_shards(
        &self,
        state: &State,
        path: impl AsRef<Path>,
        shard_bytes: usize,
    ) -> Result<ExportReport> {
        let path = path.as_ref();
        self.write_shards(state, path, shard_bytes).map_err(|error| error.in_file(path))
    }

    fn write_shards(&self, state: &State, path: &Path, shard_bytes: usize) -> Result<ExportReport> {
        ensure!(shard_bytes > 0, InvalidInput, "a shard needs a size");
        ensure!(!path.is_dir(), InvalidInput, "this is a folder; name a file in it");
        let (directory, name) = backend::resolve(path)?;
        let name = name.to_str();
        let name = name.ok_or_else(|| err!(InvalidInput, "the name of a shard must be UTF-8"))?;
        let stem = name.trim_end_matches(".index.json").trim_end_matches(".safetensors").into();
        let model = ModelFiles { directory, stem };
        let (flat, left_out) = interop::for_export(Format::Safetensors, state, &self.settings)?;
        super::background::wait_for_earlier(path);
        let (_, old_shards) = model.sharded_form();
        let guard = Guard::of_state(&self.inputs, state, !left_out.is_empty());
        model.expect_dispensable(&old_shards, &guard)?;

        let shards = split(&flat, shard_bytes)?;
        let name_of =
            |number| format!("{}-{number:05}-of-{:05}.safetensors", model.stem, shards.len());
        let names = Vec::from_iter((1..=shards.len()).map(name_of));
        let mut weight_map = IndexMap::new();
        let mut uploads = Vec::new();
        for (shard, file) in shards.iter().zip(&names) {
            weight_map.extend(shard.blobs().into_iter().map(|(name, _)| (name, file.clone())));
            let mut upload = model.directory.replace(file.as_ref(), self.settings.durable)?;
            upload.expect(&|| total_bytes(&shard.blobs()));
            self.write(shard, &mut Output::File(&mut *upload), Format::Safetensors)?;
            upload.finish()?;
            uploads.push(upload);
        }
        let metadata = json!({"total_size": total_bytes(&flat.blobs())});
        let index = serde_json::to_string_pretty(&Index { metadata, weight_map });
        let mut upload = model.directory.replace(model.index().as_ref(), self.settings.durable)?;
        writeln!(upload, "{}", index.expect("its keys are text")).cannot("write")?;
        upload.finish()?;
        uploads.push(upload);

        let (replaced, stale): (Vec<_>, Vec<_>) =
            old_shards.iter().cloned().partition(|name| names.contains(name));
        // The old index is removed before any shard that it names is replaced, so that it never
        // describes a mixture. If no old shard was seen at all, the folder may be one that cannot
        // be listed, so the index is removed then too.
        if !replaced.is_empty() || stale.is_empty() {
            model.remove(&[model.index()])?;
        }
        uploads.iter_mut().try_for_each(|upload| upload.commit())?;
        model.remove(&[model.single()])?;
        model.remove(&stale)?;
        Ok(ExportReport::new(Format::Safetensors, left_out, Vec::new()))
    }
}

/// Removes the sharded form of a single file that has just been written, unless a source reads it.
/// The index goes first, so a crash leaves the old shards whole or out of use.
pub(super) fn remove_those_of(single: &Path, guard: &Guard<'_>) -> Result<Option<Warning>> {
    let (directory, name) = backend::resolve(single)?;
    let Some(stem) = name.to_str().and_then(|name| name.strip_suffix(".safetensors")) else {
        return Ok(None);
    };
    let model = ModelFiles { directory, stem: stem.into() };
    let (index, shards) = model.sharded_form();
    if index.iter().chain(&shards).any(|name| guard.is_read(&model.path_of(name))) {
        return Ok(Some(warning!(
            NotPruned,
            "the source's shards are kept, and readers of the folder prefer {}",
            single.display()
        )));
    }
    model.remove(index.as_slice())?;
    model.remove(&shards).map(|()| None)
}
