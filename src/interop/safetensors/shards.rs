//! Sharded models: an `index.json` that says which file holds each tensor.

use indexmap::IndexMap;
use serde::Deserialize;

use super::{LARGEST_HEADER, is_file, read_file};
use crate::error::{Result, ensure, err};
use crate::interop::{self, Format, Opening};
use crate::state::{Key, Map, State};
use crate::storage::Input;

#[derive(Deserialize)]
struct Index {
    weight_map: IndexMap<String, String>,
}

fn without_bom(json: &[u8]) -> &[u8] {
    json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json)
}

pub(in crate::interop) fn is_index(input: &Input, head: &[u8]) -> Result<bool> {
    const KEY: &[u8] = b"\"weight_map\"";
    if !without_bom(head).trim_ascii_start().starts_with(b"{") || input.len() > LARGEST_HEADER {
        return Ok(false);
    }
    Ok(input.read_vec(0, input.len())?.windows(KEY.len()).any(|window| window == KEY))
}

pub(super) fn read(opening: &Opening<'_>) -> Result<State> {
    let json = opening.input.read_vec(0, opening.input.len())?;
    let Index { weight_map } =
        serde_json::from_slice(without_bom(&json)).map_err(|cause| match cause.is_eof() {
            true => err!(Truncated, "the index of shards is cut short"),
            false => err!(Damaged, "the index of shards is not valid: {cause}"),
        })?;
    let mut state = State::new();
    let mut shards = IndexMap::<&str, Map>::new();
    for (name, file) in &weight_map {
        if !shards.contains_key(file.as_str()) {
            let input = opening.open_sibling(file).map_err(|error| error.in_blob(name))?;
            let mut shard = read_shard(&Opening { input: &input, ..*opening })
                .map_err(|error| input.locate(error))?;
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
    Ok(state)
}

/// Models that are older than safetensors have the same index, over PyTorch's files.
fn read_shard(opening: &Opening<'_>) -> Result<State> {
    let input = opening.input;
    if is_file(&input.read_vec(0, input.len().min(4096))?) {
        return read_file(input, opening.settings);
    }
    let format = interop::detect(opening)?;
    ensure!(
        format == Format::Pytorch,
        Foreign,
        "this shard is neither a safetensors file nor PyTorch's"
    );
    Ok(interop::read(format, opening)?.state)
}
