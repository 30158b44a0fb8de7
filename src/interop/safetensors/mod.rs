//! safetensors: a length, a JSON header, and the values with no gaps.
//!
//! The files that we write are *sealed*: their metadata holds the state's tree, its ties and a hash
//! of every chunk. docs/formats.md describes the seal.

mod checked;
mod header;
mod seal;
mod sealed;
mod shards;
mod write;

use super::detect::Probe;
use super::import::Importer;
use super::readers::Data;
use super::{Imported, Opening, tags};
use crate::base::error::{Result, ensure};
use crate::base::warning::warning;
use crate::interop::handler::{Handler, KnownBy, Writing};
use crate::state::{Map, Value};
use header::Header;

pub(super) use write::flattened;

pub(super) const HANDLER: Handler = Handler {
    holds_metadata: true,
    ..Handler::new(
        KnownBy::Contents(|probe| Ok(is_file(&probe.head) || shards::is_index(probe)?)),
        read,
        Writing::AnyState(write::write),
    )
};

const LARGEST_HEADER: usize = 100_000_000;
const METADATA: &str = "__metadata__";
/// Before files were sealed, this key of the metadata said that every tensor was a NumPy array.
const ARRAYS: &str = "parablob.arrays";

pub(super) fn is_file(head: &[u8]) -> bool {
    seal::is_marked(head)
        || head.split_first_chunk().is_some_and(|(length, header)| {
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
        imported.warnings.push(warning!(
            NotRead,
            "this file is one rank's share of a distributed checkpoint; open its folder for the whole tensors"
        ));
    }
    Ok(imported)
}

pub(super) fn read_file(opening: &Opening<'_>) -> Result<Imported> {
    let mut importer = Importer::new(opening);
    let mut header = Header::read(&importer)?;
    if header.is_sealed {
        return sealed::read(importer, header, opening.settings.verify);
    }
    if seal::remove_from(&mut header.metadata) {
        importer.add_warning(warning!(
            Unverified,
            "another tool has rewritten this file since parablob sealed it, so it is read as flat tensors and is not verified"
        ));
    }
    let are_arrays = header.metadata.remove(ARRAYS).is_some();
    let mut root = Map::with_capacity(header.tensors.len());
    for tensor in header.tensors {
        let values = Data::raw(opening.input, tensor.offset, tensor.form.bytes)?;
        let blob = Value::from(importer.blob(&tensor.name, tensor.form, values)?);
        root.insert(
            tensor.name,
            if are_arrays { Value::tagged(tags::NDARRAY, blob) } else { blob },
        )?;
    }
    let mut imported = importer.finish(root);
    *imported.state.metadata_mut() = header.metadata;
    Ok(imported)
}
