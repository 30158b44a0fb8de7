//! Writing a model as several safetensors files and their index.

use std::io::Write;
use std::path::Path;

use serde_json::json;

use super::{ExportReport, SaveOptions};
use crate::backend;
use crate::base::error::{IoContext, Result, ensure, err};
use crate::flow::total_bytes;
use crate::interop::{Flat, Format};
use crate::state::State;

impl SaveOptions {
    /// Writes safetensors shards of at most `shard_bytes` of values each, as Hugging Face does:
    /// for `model.safetensors`, the files `model-00001-of-00003.safetensors` and so on, and
    /// `model.safetensors.index.json`. A blob that is larger gets a shard of its own.
    ///
    /// Nothing is replaced until every shard is written. An old index is then removed first and
    /// the new one comes last, so a crash in between leaves no index, never a mixed model.
    /// An old `model.safetensors` is removed after that, since readers would prefer it.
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
            let mut files = serde_json::Map::new();
            let mut uploads = Vec::new();
            for (mut shard, number) in shards.into_iter().zip(1..) {
                let file = format!("{stem}-{number:05}-of-{count:05}.safetensors");
                *shard.metadata_mut() = state.metadata().clone();
                files.extend(shard.blobs().into_iter().map(|(name, _)| (name, json!(file))));
                let mut upload = directory.replace(file.as_ref(), durable)?;
                self.export_to(&shard, &mut upload, Format::Safetensors)?;
                upload.finish()?;
                uploads.push(upload);
            }
            let index_name = format!("{stem}.safetensors.index.json");
            let index =
                json!({"metadata": {"total_size": total_bytes(&flat.blobs)}, "weight_map": files});
            let mut upload = directory.replace(index_name.as_ref(), durable)?;
            writeln!(upload, "{index:#}").cannot("write")?;
            upload.finish()?;
            directory.remove(&index_name).and_then(|()| directory.sync())?;
            uploads.iter_mut().chain([&mut upload]).try_for_each(|upload| upload.commit())?;
            if name.ends_with(".safetensors") {
                directory.remove(name).and_then(|()| directory.sync())?;
            }
            Ok(ExportReport { left_out: flat.left_out(Format::Safetensors), ..Default::default() })
        };
        export().map_err(|error| error.in_file(path))
    }
}
