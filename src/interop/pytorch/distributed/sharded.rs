//! What `HuggingFaceStorageWriter` leaves before it consolidates: safetensors files for each rank,
//! whose metadata says where in the whole tensor each of theirs starts.

use std::collections::{BTreeSet, HashMap};

use indexmap::IndexMap;
use serde::Deserialize;

use super::region;
use crate::base::error::{Result, ensure, err};
use crate::flow::LazyBlob;
use crate::interop::import::Importer;
use crate::interop::readers::Data;
use crate::interop::{Imported, Opening, safetensors};
use crate::state::Map;

#[derive(Deserialize)]
struct Sharding {
    saved_offsets: Vec<usize>,
}

/// From `shard-00002-model-00001-of-00003.safetensors`: the rank's number, from 1.
pub(in crate::interop) fn shard_number(name: &str) -> Option<usize> {
    let (shard, rest) = name.strip_prefix("shard-")?.split_once("-model-")?;
    shard.parse().ok().filter(|_| rest.ends_with(".safetensors"))
}

fn assemble(
    importer: &mut Importer<'_>,
    name: &str,
    mut chunks: Vec<(Vec<usize>, LazyBlob)>,
) -> Result<LazyBlob> {
    let first = chunks[0].1.clone();
    let mut dims = vec![0; first.shape().len()];
    for (origin, blob) in &chunks {
        ensure!(blob.dtype() == first.dtype(), Damaged, "its chunks are of different types");
        for ((dim, start), len) in dims.iter_mut().zip(origin).zip(blob.shape()) {
            *dim = start.saturating_add(*len).max(*dim);
        }
    }
    let form = importer.form(first.dtype(), &dims)?;
    chunks.retain(|(_, blob)| blob.count() > 0);
    chunks.sort_by(|a, b| a.0.cmp(&b.0));
    chunks.dedup_by(|a, b| a.0 == b.0);
    let tiles = chunks
        .iter()
        .map(|(origin, blob)| Ok((region(&form, origin, blob.shape())?, Data::of(blob)?)));
    let data = Data::tiled(&form, tiles.collect::<Result<_>>()?)?;
    importer.blob(name, form, data)
}

pub(super) fn read(opening: &Opening<'_>) -> Result<Imported> {
    let mut importer = Importer::new(opening);
    let files: BTreeSet<_> = opening
        .siblings()?
        .into_iter()
        .filter_map(|name| Some((shard_number(&name)?, name)))
        .collect();
    let last = files
        .last()
        .ok_or_else(|| err!(Foreign, "its folder has no shards of a distributed checkpoint"))?
        .0;
    let mut tensors = IndexMap::<String, Vec<_>>::new();
    for (_, file) in &files {
        let input = opening.open_sibling(file)?;
        let state = safetensors::read_file(&opening.of(&input))
            .map_err(|error| input.add_location(error))?
            .state;
        let table = state.metadata().get("DCP_SHARDING_INFO").map_or("{}", |table| table);
        let mut table: HashMap<String, Sharding> =
            serde_json::from_str(table).map_err(|cause| {
                input.add_location(err!(Damaged, "its table of offsets is not valid: {cause}"))
            })?;
        for (name, blob) in state.blobs() {
            let missing = || {
                input
                    .add_location(err!(Damaged, "the file does not say where its chunk starts"))
                    .in_blob(&name)
            };
            let origin = table.remove(&name).ok_or_else(missing)?.saved_offsets;
            tensors.entry(name).or_default().push((origin, blob.clone()));
        }
    }
    // A rank with nothing to write leaves no file, so a gap is a fault only if a tensor has one.
    let gap = (1..last).find(|&shard| files.iter().all(|(found, _)| *found != shard));
    let mut root = Map::new();
    for (name, chunks) in tensors {
        let blob = assemble(&mut importer, &name, chunks).map_err(|error| match gap {
            Some(shard) => error.context(format!("there is no file shard-{shard:05}-*")),
            None => error,
        });
        root.insert(&name, blob.map_err(|error| error.in_blob(&name))?)?;
    }
    importer.warn(format!(
        "these files record no whole shapes, so a lost rank may go unnoticed; the last one found is shard-{last:05}"
    ));
    Ok(importer.finish(root))
}
