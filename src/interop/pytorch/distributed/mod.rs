//! Folders of `torch.distributed.checkpoint`: a pickled table of chunks, and files that hold each
//! chunk as `torch.save` would write it alone.

mod chunk;
mod metadata;
mod sharded;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use indexmap::IndexMap;

use crate::base::error::{Error, ErrorKind, Result, ensure, err};
use crate::format::check_limits;
use crate::interop::detect::Probe;
use crate::interop::handler::{Handler, KnownBy};
use crate::interop::import::{Importer, laid_out};
use crate::interop::readers::Data;
use crate::interop::{Imported, Opening, safetensors};
use crate::state::{Key, Map, Value};
use crate::types::shape::{Form, Region};
use chunk::DataFile;
use metadata::{ChunkLocation, Item, Kind};
pub(in crate::interop) use sharded::shard_number;

pub(in crate::interop) const HANDLER: Handler =
    Handler { in_folder: first_file, ..Handler::of_trees(KnownBy::Contents(is_metadata), read) };

/// Without collectives, each rank writes a table of its own, such as `__0.metadata`.
fn rank_of_table(name: &str) -> Option<usize> {
    name.strip_prefix("__")?.strip_suffix(".metadata")?.parse().ok()
}

fn first_file(names: &[String]) -> Option<&String> {
    let find = |test: fn(&str) -> bool| names.iter().find(|name| test(name));
    find(|name| name == ".metadata")
        .or_else(|| find(|name| rank_of_table(name).is_some()))
        .or_else(|| find(|name| name.ends_with(".distcp")))
        .or_else(|| find(|name| shard_number(name).is_some()))
}

fn is_metadata(Probe { head, .. }: &Probe<'_>) -> Result<bool> {
    // The module was named `_shard.checkpoint` before torch 2.
    const CLASS: &[u8] = b"checkpoint.metadata";
    Ok(head.first() == Some(&super::opcodes::PROTO)
        && head.windows(CLASS.len()).take(48).any(|window| window == CLASS))
}

fn tables(opening: &Opening<'_>, importer: &mut Importer<'_>) -> Result<Vec<Item>> {
    let name = opening.input.path().file_name().unwrap_or_default().to_string_lossy();
    if rank_of_table(&name).is_none() {
        return metadata::read(opening.input, &importer.limits);
    }
    let names = opening.siblings()?;
    let writers = names.iter().filter_map(|name| {
        rank_of_table(name).or_else(|| name.strip_prefix("__")?.split_once('_')?.0.parse().ok())
    });
    let mut items = IndexMap::<String, Item>::new();
    for rank in 0..=writers.max().unwrap_or(0) {
        let input = opening.open_sibling(&format!("__{rank}.metadata"))?;
        for item in
            metadata::read(&input, &importer.limits).map_err(|error| input.add_location(error))?
        {
            let Some(first) = items.get_mut(&item.name) else {
                items.insert(item.name.clone(), item);
                continue;
            };
            if !first.merge(item)? {
                importer.warn(
                    "several ranks saved a copy of some values; the lowest rank's is read".into(),
                );
            }
        }
    }
    Ok(items.into_values().collect())
}

/// The files of a checkpoint, each opened once.
struct DataFiles<'a> {
    opening: &'a Opening<'a>,
    open: HashMap<String, Arc<DataFile>>,
}

impl DataFiles<'_> {
    fn holding(&mut self, place: &ChunkLocation) -> Result<Arc<DataFile>> {
        if !self.open.contains_key(&place.file) {
            let input = self.opening.open_sibling(&place.file)?;
            self.open.insert(place.file.clone(), DataFile::new(input, self.opening.settings));
        }
        let part = &self.open[&place.file];
        part.input.check_range(place.offset, place.length).map(|()| part.clone())
    }
}

/// The box of a chunk, which a file gives as its origin and its shape.
fn region(form: &Form, origin: &[usize], dims: &[usize]) -> Result<Region> {
    let outside = || err!(Damaged, "a chunk of {dims:?} at {origin:?} lies outside {form}");
    if origin.len() != form.dims.len() || dims.len() != form.dims.len() {
        return Err(outside());
    }
    let ranges: Vec<_> =
        origin.iter().zip(dims).map(|(&start, &len)| start..start.saturating_add(len)).collect();
    Region::new(form, &ranges).map_err(|_| outside())
}

fn value(item: &Item, parts: &mut DataFiles<'_>, importer: &mut Importer<'_>) -> Result<Value> {
    let tensor = match &item.kind {
        Kind::Tensor(tensor) => tensor,
        Kind::Object(place) => {
            let imported = parts.holding(place)?.read(place)?;
            return Ok(importer.adopt(&item.name, imported).into());
        }
    };
    let form = importer.form(tensor.dtype, &tensor.dims)?;
    let mut tiles = Vec::with_capacity(tensor.chunks.len());
    let mut origins = HashSet::new();
    for chunk in tensor.chunks.iter().filter(|chunk| origins.insert(&chunk.origin)) {
        let region = region(&form, &chunk.origin, &chunk.dims)?;
        let expected = Form::new(form.dtype, &chunk.dims)?;
        // Compressed chunks and broadcast ones are larger than what is stored.
        importer.expand(expected.bytes.saturating_sub(chunk.place.length.saturating_mul(4)))?;
        tiles
            .push((region, parts.holding(&chunk.place)?.chunk(&item.name, &chunk.place, expected)));
    }
    let data = Data::tiled(&form, tiles)?;
    let blob = importer.blob(&item.name, form, data)?;
    Ok(tensor.strides.iter().fold(blob, |blob, strides| laid_out(blob, strides)).into())
}

/// Puts a value at its path, as torch does: a number is a position in a list.
fn place(root: &mut Value, path: &[Key], value: Value, room: &mut usize) -> Result<()> {
    let clash = || err!(Damaged, "its path in the state does not fit the others");
    let mut node = root;
    for key in path {
        if *node == Value::Null {
            *node = if matches!(key, Key::Int(_)) {
                Value::List(Vec::new())
            } else {
                Map::new().into()
            };
        }
        node = match (node, key) {
            (Value::List(items), Key::Int(at)) => {
                let len = at.to::<usize>().and_then(|at| at.checked_add(1)).ok_or_else(clash)?;
                *room = room.checked_sub(len.saturating_sub(items.len())).ok_or_else(clash)?;
                items.resize(len.max(items.len()), Value::Null);
                &mut items[len - 1]
            }
            (Value::Map(map), key) => {
                if map.get(key.clone()).is_none() {
                    map.insert(key.clone(), Value::Null)?;
                }
                map.get_mut(key.clone()).expect("it is there")
            }
            _ => return Err(clash()),
        };
    }
    if *node != Value::Null || path.is_empty() {
        return Err(clash());
    }
    *node = value;
    Ok(())
}

fn read(opening: &Opening<'_>) -> Result<Imported> {
    if opening.input.path().extension().is_some_and(|extension| extension == "distcp") {
        let cause = "its folder has no .metadata: the save did not finish, or a copy left out that hidden file";
        return Err(Error::new(ErrorKind::NotFound, cause));
    }
    let probe = Probe::new(opening.input)?;
    if safetensors::is_file(&probe.head) {
        return sharded::read(opening);
    }
    ensure!(is_metadata(&probe)?, Foreign, "this is not the .metadata of a distributed checkpoint");
    let mut importer = Importer::new(opening);
    let mut parts = DataFiles { opening, open: HashMap::new() };
    let mut root = Value::from(Map::new());
    let mut room = importer.limits.entries;
    let mut has_checksums = true;
    for item in tables(opening, &mut importer)? {
        value(&item, &mut parts, &mut importer)
            .and_then(|value| place(&mut root, &item.path, value, &mut room))
            .map_err(|error| error.in_blob(&item.name))?;
        if let Kind::Tensor(tensor) = &item.kind {
            has_checksums &= !tensor.chunks.iter().any(|chunk| chunk.may_be_bare(tensor.dtype));
        }
    }
    let imported = Imported { has_checksums, ..importer.finish(root) };
    check_limits(&imported.state, &opening.settings.limits).map(|()| imported)
}
