//! Sharded models: an `index.json` that says which file holds each tensor.

use crate::interop::json::without_bom;
use indexmap::IndexMap;
use serde::Deserialize;

use super::{LARGEST_HEADER, is_file, read_file};
use crate::base::error::{Result, ensure, err};
use crate::interop::Imported;
use crate::interop::detect::Probe;
use crate::interop::{self, Format, Opening};
use crate::state::{Key, Map, State};

#[derive(Deserialize)]
struct Index {
    weight_map: IndexMap<String, String>,
}

pub(super) fn is_index(Probe { input, head, .. }: &Probe<'_>) -> Result<bool> {
    const KEY: &[u8] = b"\"weight_map\"";
    if !without_bom(head).trim_ascii_start().starts_with(b"{") || input.len() > LARGEST_HEADER {
        return Ok(false);
    }
    Ok(input.read_vec(0, input.len())?.windows(KEY.len()).any(|window| window == KEY))
}

pub(super) fn read(opening: &Opening<'_>) -> Result<Imported> {
    let json = opening.input.read_vec(0, opening.input.len())?;
    let Index { weight_map } =
        serde_json::from_slice(without_bom(&json)).map_err(|cause| match cause.is_eof() {
            true => err!(Truncated, "the index of shards is cut short"),
            false => err!(Damaged, "the index of shards is not valid: {cause}"),
        })?;
    let mut state = State::new();
    let mut warnings = Vec::new();
    let mut has_checksums = !weight_map.is_empty();
    let mut shards = IndexMap::<&str, Map>::new();
    for (name, file) in &weight_map {
        if !shards.contains_key(file.as_str()) {
            let input = opening.open_sibling(file).map_err(|error| error.in_blob(name))?;
            let Imported { state: mut shard, warnings: of_shard, has_checksums: is_checked } =
                read_shard(&opening.of(&input)).map_err(|error| input.add_location(error))?;
            warnings.extend(of_shard.iter().map(|warning| warning.context(file)));
            has_checksums &= is_checked;
            state.metadata_mut().append(shard.metadata_mut());
            let mut tensors = Map::new();
            shard
                .blobs()
                .into_iter()
                .try_for_each(|(name, blob)| tensors.insert(name, blob.clone()))?;
            shards.insert(file, tensors);
        }
        let blob = shards[file.as_str()].get(name).ok_or_else(|| {
            err!(Damaged, "the index puts it in \"{file}\", which does not hold it").in_blob(name)
        })?;
        state.insert(name, blob.clone())?;
    }
    // Other loaders take all that a shard holds, listed or not.
    for (key, blob) in shards.into_values().flat_map(Map::into_entries) {
        if !matches!(&key, Key::Str(name) if weight_map.contains_key(name)) {
            state.insert(key, blob)?;
        }
    }
    Ok(Imported { state, warnings, has_checksums })
}

/// Models that are older than safetensors have the same index, over PyTorch's files.
fn read_shard(opening: &Opening<'_>) -> Result<Imported> {
    if is_file(&Probe::new(opening.input)?.head) {
        return read_file(opening);
    }
    let format = interop::detect(opening)?;
    ensure!(
        format == Format::Pytorch,
        Foreign,
        "this shard is neither a safetensors file nor PyTorch's"
    );
    interop::read(format, opening)
}
