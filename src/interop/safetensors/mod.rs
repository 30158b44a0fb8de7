//! safetensors: a length, a JSON header, and the values with no gaps.

mod shards;

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::Write;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::detect::Probe;
use super::flat::{Flat, write_values};
use super::import::Importer;
use super::readers::Data;
use super::{Imported, Opening};
use crate::base::error::{IoContext, Result, ensure, err};
use crate::format::WriteSettings;
use crate::interop::handler::{Handler, KnownBy, Writing};
use crate::state::Map;
use crate::types::dtype::DType;

pub(super) const HANDLER: Handler = Handler {
    holds_metadata: true,
    ..Handler::new(
        KnownBy::Contents(|probe| Ok(is_file(&probe.head) || shards::is_index(probe)?)),
        read,
        Writing::Plain(write),
    )
};

const LARGEST_HEADER: usize = 100_000_000;
const METADATA: &str = "__metadata__";
/// A key of the metadata that says that every tensor was a NumPy array. The reader takes it off.
pub(super) const ARRAYS: &str = "parablob.arrays";

#[derive(Deserialize, Serialize)]
struct Entry<'a> {
    #[serde(borrow)]
    dtype: Cow<'a, str>,
    shape: Cow<'a, [usize]>,
    data_offsets: (usize, usize),
}

pub(super) fn is_file(head: &[u8]) -> bool {
    head.split_first_chunk().is_some_and(|(length, header)| {
        u64::from_le_bytes(*length) < 1 << 40 && header.trim_ascii_start().starts_with(b"{")
    })
}

fn read(opening: &Opening<'_>) -> Result<Imported> {
    let probe = Probe::new(opening.input)?;
    if !is_file(&probe.head) {
        ensure!(shards::is_index(&probe)?, Foreign, "this is not a safetensors file");
        return shards::read(opening);
    }
    let mut imported = read_file(opening)?;
    let name = opening.input.path().file_name().unwrap_or_default().to_string_lossy();
    if super::pytorch::distributed::shard_number(&name).is_some() {
        imported.warnings.push(crate::base::warning::warning!(
            NotRead,
            "this file is one rank's share of a distributed checkpoint; open its folder for the whole tensors"
        ));
    }
    Ok(imported)
}

pub(super) fn read_file(opening: &Opening<'_>) -> Result<Imported> {
    let input = opening.input;
    let mut importer = Importer::new(opening);
    let mut length = [0; 8];
    input.read_at(0, &mut length)?;
    let length = usize::from_le_bytes(length);
    ensure!(
        length <= LARGEST_HEADER,
        Limit,
        "the header has {length} bytes, and safetensors allows {LARGEST_HEADER}"
    );
    importer.limits.check_index_bytes(length)?;
    let header = input.read_vec(8, length)?;
    let invalid = |cause: serde_json::Error| err!(Damaged, "the header is not valid: {cause}");
    let entries: IndexMap<String, &RawValue> = serde_json::from_slice(&header).map_err(invalid)?;
    importer.limits.check_entries(entries.len())?;

    let data = 8 + length;
    let mut root = Map::new();
    let mut metadata = BTreeMap::new();
    let mut ranges = Vec::with_capacity(entries.len());
    for (name, entry) in &entries {
        if name == METADATA {
            metadata = serde_json::from_str::<Option<_>>(entry.get())
                .map_err(invalid)?
                .unwrap_or_default();
            continue;
        }
        let mut blob = || {
            let Entry { dtype, shape, data_offsets: (start, end) } =
                serde_json::from_str(entry.get()).map_err(invalid)?;
            let form = importer.form(
                dtype
                    .parse()
                    .map_err(|_| err!(Unsupported, "the element type {dtype} is unknown"))?,
                &shape,
            )?;
            ensure!(
                end.checked_sub(start) == Some(form.bytes),
                Damaged,
                "{form} needs {} bytes, and its offsets are {start} and {end}",
                form.bytes
            );
            ranges.push((start, end, name));
            let values = Data::raw(input, data.saturating_add(start), form.bytes)?;
            importer.blob(name, form, values)
        };
        root.insert(name, blob().map_err(|error: crate::Error| error.in_blob(name))?)?;
    }
    ranges.sort_unstable();
    let mut position = 0;
    for (start, end, name) in ranges {
        if start != position {
            return Err(err!(
                Damaged,
                "its data starts at {start}, and the data before it ends at {position}"
            )
            .in_blob(name));
        }
        position = end;
    }
    ensure!(
        data + position == input.len(),
        Damaged,
        "{} bytes follow the last tensor",
        input.len() - data - position
    );
    if metadata.remove(ARRAYS).is_some() {
        let mut arrays = Map::with_capacity(root.len());
        for (name, blob) in root.into_entries() {
            arrays.insert(name, crate::state::Value::tagged(super::tags::NDARRAY, blob))?;
        }
        root = arrays;
    }
    let mut imported = importer.finish(root);
    *imported.state.metadata_mut() = metadata;
    Ok(imported)
}

fn write(flat: &Flat<'_>, out: &mut dyn Write, settings: &WriteSettings) -> Result<()> {
    let blobs = &flat.blobs;
    let mut metadata = flat.state.metadata().clone();
    // Hugging Face's loaders refuse a file whose metadata names no framework.
    metadata.entry("format".into()).or_insert_with(|| "pt".into());
    // The format allows no padding, so wide types go first and every blob ends up aligned.
    let mut order: Vec<_> = (0..blobs.len()).collect();
    order.sort_by_key(|&at| Reverse(blobs[at].1.dtype().bits()));
    let mut offsets = vec![(0, 0); blobs.len()];
    let mut end = 0usize;
    for &at in &order {
        let start = end;
        end = end
            .checked_add(blobs[at].1.size())
            .ok_or_else(|| err!(Limit, "the blobs overflow a 64-bit size"))?;
        offsets[at] = (start, end);
    }
    #[derive(Serialize)]
    #[serde(untagged)]
    enum Item<'a> {
        Metadata(&'a BTreeMap<String, String>),
        Tensor(Entry<'a>),
    }
    let mut items = IndexMap::with_capacity(blobs.len() + 1);
    items.insert(METADATA, Item::Metadata(&metadata));
    for ((name, blob), data_offsets) in blobs.iter().zip(offsets) {
        if name == METADATA || blob.dtype() == DType::C128 {
            return Err(err!(
                Unsupported,
                "safetensors cannot hold {}",
                if name == METADATA { "a tensor of this name" } else { "c128" }
            )
            .in_blob(name));
        }
        items.insert(
            name,
            Item::Tensor(Entry {
                dtype: blob.dtype().name().to_uppercase().into(),
                shape: blob.shape().into(),
                data_offsets,
            }),
        );
    }
    let mut header = serde_json::to_vec(&items).expect("the keys are strings");
    header.resize(header.len().next_multiple_of(8), b' ');
    ensure!(
        header.len() <= LARGEST_HEADER,
        Limit,
        "the header would have {} bytes, and safetensors allows {LARGEST_HEADER}",
        header.len()
    );
    out.write_all(&header.len().to_le_bytes())
        .and_then(|()| out.write_all(&header))
        .cannot("write")?;
    let ordered: Vec<_> = order.iter().map(|&at| blobs[at].clone()).collect();
    write_values(&ordered, out, settings, |_, _| Ok(()))
}
