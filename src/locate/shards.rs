//! Writing a model as several safetensors files and their index.

use std::collections::HashSet;
use std::io::Write;
use std::path::Path;

use indexmap::IndexMap;
use serde_json::json;

use super::{ExportReport, SaveOptions};
use crate::backend::{self, Directory};
use crate::base::error::{IoContext, Result, ensure, err};
use crate::flow::total_bytes;
use crate::interop::{Flat, Format};
use crate::state::State;

#[derive(serde::Serialize)]
struct Index {
    metadata: serde_json::Value,
    /// In the state's order, which is the order in which we read a sharded model back.
    weight_map: IndexMap<String, String>,
}

impl SaveOptions {
    /// Writes safetensors shards of at most `shard_bytes` of values each, as Hugging Face does:
    /// for `model.safetensors`, the files `model-00001-of-00003.safetensors` and so on, and
    /// `model.safetensors.index.json`. A blob that is larger gets a shard of its own.
    ///
    /// Nothing is replaced until every shard is written. An old index is then removed first and
    /// the new one comes last, so a crash in between leaves no index, never a mixed model.
    /// An old `model.safetensors` is removed after that, since readers would prefer it, and so
    /// are the old shards that the new index does not name.
    pub fn export_shards(
        &self,
        state: &State,
        path: impl AsRef<Path>,
        shard_bytes: usize,
    ) -> Result<ExportReport> {
        let path = path.as_ref();
        let durable = self.settings.durable;
        let export = || {
            ensure!(shard_bytes > 0, InvalidInput, "a shard needs a size");
            ensure!(!path.is_dir(), InvalidInput, "this is a folder; name a file in it");
            let (directory, name) = backend::resolve(path)?;
            let name = name
                .to_str()
                .ok_or_else(|| err!(InvalidInput, "the name of a shard must be UTF-8"))?;
            let stem = name.trim_end_matches(".index.json").trim_end_matches(".safetensors");
            let flat = Flat::new(state, &self.settings)?;
            let mut shards = vec![State::new()];
            let mut filled = 0usize;
            for (name, blob) in &flat.blobs {
                if filled > 0 && filled.saturating_add(blob.size()) > shard_bytes {
                    shards.push(State::new());
                    filled = 0;
                }
                filled += blob.size();
                shards.last_mut().expect("there is one").insert(name, (*blob).clone())?;
            }
            let count = shards.len();
            let mut files = IndexMap::new();
            let mut uploads = Vec::new();
            let mut written = HashSet::new();
            for (mut shard, number) in shards.into_iter().zip(1..) {
                let file = format!("{stem}-{number:05}-of-{count:05}.safetensors");
                *shard.metadata_mut() = state.metadata().clone();
                files.extend(shard.blobs().into_iter().map(|(name, _)| (name, file.clone())));
                let mut upload = directory.replace(file.as_ref(), durable)?;
                upload.expect(&|| total_bytes(&shard.blobs()));
                self.export_to(&shard, &mut upload, Format::Safetensors)?;
                upload.finish()?;
                uploads.push(upload);
                written.insert(file);
            }
            let index_name = index_of(stem);
            let metadata = json!({"total_size": total_bytes(&flat.blobs)});
            let index = serde_json::to_string_pretty(&Index { metadata, weight_map: files });
            let mut upload = directory.replace(index_name.as_ref(), durable)?;
            writeln!(upload, "{}", index.expect("its keys are text")).cannot("write")?;
            upload.finish()?;
            directory.remove(&index_name).and_then(|()| directory.sync())?;
            uploads.iter_mut().chain([&mut upload]).try_for_each(|upload| upload.commit())?;
            directory.remove(&format!("{stem}.safetensors")).and_then(|()| directory.sync())?;
            // The index no longer names them, so the model is right even if they cannot be listed.
            let mut stale = directory.list().unwrap_or_default();
            stale.retain(|name| is_shard_of(stem, name) && !written.contains(name));
            remove_all(&*directory, &stale)?;
            Ok(ExportReport { left_out: flat.left_out(Format::Safetensors), ..Default::default() })
        };
        export().map_err(|error| error.in_file(path))
    }
}

/// Removes the sharded form of a single file that has just been written. The index goes first, so
/// a crash leaves the old shards whole or out of use.
pub(super) fn remove_those_of(single: &Path) -> Result<()> {
    let (directory, name) = backend::resolve(single)?;
    let Some(stem) = name.to_str().and_then(|name| name.strip_suffix(".safetensors")) else {
        return Ok(());
    };
    let index = index_of(stem);
    // The right to write to a bucket does not bring the right to list it.
    let mut names = directory.list().unwrap_or_else(|_| {
        Vec::from_iter(directory.modified(&index).ok().flatten().map(|_| index.clone()))
    });
    if names.contains(&index) {
        remove_all(&*directory, &[index])?;
    }
    names.retain(|name| is_shard_of(stem, name));
    remove_all(&*directory, &names)
}

/// Whether `source` is, or is a folder that holds, what [`remove_those_of`] would remove.
#[cfg(feature = "cli")]
pub(crate) fn is_sharded_form_of(single: &Path, source: &Path) -> bool {
    let real = |path: &Path| Path::new(".").join(path).canonicalize().unwrap_or(path.into());
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let own_name = name(single);
    let (Some(stem), Some(folder)) = (own_name.strip_suffix(".safetensors"), single.parent())
    else {
        return false;
    };
    if source.is_dir() {
        return real(folder).starts_with(real(source)) && folder.join(index_of(stem)).exists();
    }
    (name(source) == index_of(stem) || is_shard_of(stem, &name(source)))
        && source.parent().map(real) == Some(real(folder))
}

fn remove_all(directory: &dyn Directory, names: &[String]) -> Result<()> {
    names.iter().try_for_each(|name| directory.remove(name))?;
    if names.is_empty() { Ok(()) } else { directory.sync() }
}

fn index_of(stem: &str) -> String {
    format!("{stem}.safetensors.index.json")
}

fn is_shard_of(stem: &str, name: &str) -> bool {
    let is_number = |text: &str| text.len() >= 5 && text.bytes().all(|c| c.is_ascii_digit());
    name.strip_prefix(stem)
        .and_then(|rest| rest.strip_prefix('-')?.strip_suffix(".safetensors")?.split_once("-of-"))
        .is_some_and(|(number, count)| is_number(number) && is_number(count))
}
