//! Writing any state as a sealed file.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::header::Entry;
use super::{LARGEST_HEADER, METADATA, seal};
use crate::backend::PAGE;
use crate::base::error::{Result, ensure, err};
use crate::base::hash::hash;
use crate::base::progress;
use crate::blob::Blob;
use crate::flow::{self, LazyBlob, Named, Span, chunk_bytes};
use crate::format::WriteSettings;
use crate::interop::output::{Frame, Output};
use crate::interop::{Flat, tree_record};
use crate::state::{Key, Map, State, Value};
use crate::types::dtype::DType;

/// The Hugging Face Hub's client reads no larger header.
const USUAL_HEADER: usize = 25_000_000;
const MOST_CHUNKS_PER_HASH: usize = 1024;
const TREE_TENSOR: &str = "__parablob_tree__";

/// The state that an export holds: each blob under its flat name, and nothing else.
pub(in crate::interop) fn flattened(flat: &Flat<'_>) -> Result<State> {
    let mut root = Map::with_capacity(flat.blobs.len());
    for (name, blob) in &flat.blobs {
        if name == METADATA || blob.dtype() == DType::C128 {
            let what = if name == METADATA { "a tensor of this name" } else { "c128" };
            return Err(err!(Unsupported, "safetensors cannot hold {what}").in_blob(name));
        }
        // A blob that is attached to a user's `Blob` takes its version from there, so clearing the
        // field is not enough. Reshaping it to its own shape detaches the version.
        let mut bare = match blob.version() {
            Some(_) => blob.reshaped(blob.shape())?,
            None => (*blob).clone(),
        };
        (bare.version, bare.strides) = (None, None);
        root.insert(name, bare)?;
    }
    Ok(flat.state.with_root(root))
}

/// Whether the header's entries alone say all that there is to say of the tree.
fn is_flat(state: &State) -> bool {
    let Value::Map(map) = state.root() else { return false };
    map.iter().all(|entry| match entry {
        (Key::Str(name), Value::Blob(blob)) => {
            name != METADATA && blob.version().is_none() && blob.strides().is_none()
        }
        _ => false,
    })
}

fn json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("its keys are strings")
}

fn chunk_count(blob: &LazyBlob) -> usize {
    blob.size().div_ceil(chunk_bytes(blob.dtype()))
}

/// The tensors of a file, and its header with room for the hashes.
struct FilePlan<'a> {
    /// In the header's order, which is the tree's.
    tensors: Vec<Named<'a>>,
    /// For each tensor, the position of the first one with the same storage.
    originals: Vec<usize>,
    /// The tensors' positions, in the order in which their values lie.
    data_order: Vec<usize>,
    chunks_per_hash: usize,
    /// The JSON from the end of the hashes to the end of the header.
    rest_of_header: String,
}

impl<'a> FilePlan<'a> {
    fn new(
        mut tensors: Vec<Named<'a>>,
        originals: Vec<usize>,
        mut metadata: BTreeMap<String, String>,
    ) -> Result<Self> {
        seal::make_names_unique(&mut tensors);
        // The format allows no padding, so wide types go first and every tensor ends up aligned.
        let mut data_order = Vec::from_iter(0..tensors.len());
        data_order.sort_by_key(|&at| Reverse(tensors[at].1.dtype().bits()));
        let mut offsets = vec![(0, 0); tensors.len()];
        let mut end = 0usize;
        for &at in &data_order {
            let start = end;
            end = end.saturating_add(tensors[at].1.size());
            ensure!(end < isize::MAX as usize, Limit, "the blobs overflow a 64-bit size");
            offsets[at] = (start, end);
        }

        let mut entries = String::new();
        let mut ties = Vec::new();
        let mut complex = Vec::new();
        for (at, ((name, blob), data_offsets)) in tensors.iter().zip(offsets).enumerate() {
            if originals[at] != at {
                ties.push(format!("{at} {}", originals[at]));
            }
            let (dtype, shape) = if blob.dtype() == DType::C128 {
                complex.push(at.to_string());
                (DType::F64, [blob.shape(), &[2]].concat().into())
            } else {
                (blob.dtype(), blob.shape().into())
            };
            let entry = Entry { dtype: dtype.name().to_uppercase().into(), shape, data_offsets };
            entries.extend([",", &json(name), ":", &json(&entry)]);
        }
        for (key, positions) in [(seal::TIES, ties), (seal::COMPLEX, complex)] {
            if !positions.is_empty() {
                metadata.insert(key.into(), positions.join(" "));
            }
        }
        // Hugging Face's loaders refuse a file whose metadata names no framework.
        metadata.entry("format".into()).or_insert_with(|| "pt".into());
        // The seal's own keys have opened the metadata's brace.
        let rest_of_header = format!("\",{}{entries}}}", &json(&metadata)[1..]);
        Ok(Self { tensors, originals, data_order, chunks_per_hash: 1, rest_of_header })
    }

    /// The positions of the tensors that are no copies.
    fn storages(&self) -> impl Iterator<Item = usize> {
        (0..self.tensors.len()).filter(|&at| self.originals[at] == at)
    }

    /// The header up to its first hash of a chunk.
    fn start_of_header(&self) -> String {
        let grouping = match self.chunks_per_hash {
            1 => String::new(),
            count => format!(r#""{}":"{count}","#, seal::CHUNKS_PER_HASH),
        };
        let room = "0".repeat(seal::HASH_DIGITS);
        format!(r#"{}{room}",{grouping}"{}":""#, seal::OPENING, seal::HASHES)
    }

    /// The bytes before the values, which are whole pages.
    fn header_bytes(&self) -> usize {
        let hash_count = |at: usize| chunk_count(self.tensors[at].1).div_ceil(self.chunks_per_hash);
        let digits = seal::HASH_DIGITS * self.storages().map(hash_count).sum::<usize>();
        let text = self.start_of_header().len() + digits + self.rest_of_header.len();
        (8 + text).next_multiple_of(PAGE)
    }

    /// Lets each hash cover as few chunks as keep the header within `limit`, if any number does.
    fn fit(&mut self, limit: usize) -> bool {
        self.chunks_per_hash = 1;
        while self.header_bytes() > limit && self.chunks_per_hash < MOST_CHUNKS_PER_HASH {
            self.chunks_per_hash *= 2;
        }
        self.header_bytes() <= limit
    }

    /// `hashes` has the hash of each chunk of each tensor.
    fn header(&self, hashes: &[Vec<u128>]) -> Result<Vec<u8>> {
        if let Some(copy) = (0..hashes.len()).find(|&at| hashes[at] != hashes[self.originals[at]]) {
            return Err(changed(&self.tensors[copy].0));
        }
        let total = self.header_bytes();
        let mut header = (total - 8).to_le_bytes().to_vec();
        header.extend(self.start_of_header().bytes());
        for chunks in self.storages().flat_map(|at| hashes[at].chunks(self.chunks_per_hash)) {
            header.extend(seal::to_hex(&seal::joined(chunks).to_le_bytes()).bytes());
        }
        header.extend(self.rest_of_header.bytes());
        header.resize(total, b' ');
        seal::put_header_hash(&mut header);
        Ok(header)
    }

    /// The header comes first, and depends on the values. A local file has it put in afterwards.
    /// Any other output is written front to back, so the values are read once more, beforehand.
    fn write(&self, out: &mut Output<'_>, settings: &WriteSettings) -> Result<()> {
        let blobs = Vec::from_iter(self.data_order.iter().map(|&at| self.tensors[at].clone()));
        let frames = Vec::from_iter(blobs.iter().map(|_| Frame::default()));
        let note = |hashes: &mut [Vec<u128>], span: &Span<'_>, hash| {
            if !span.range.is_empty() {
                hashes[self.data_order[span.blob]].push(hash);
            }
        };
        let write_after = |header: &[u8], out: &mut Output<'_>| {
            let mut hashes = vec![Vec::new(); blobs.len()];
            out.write_framed(header, &blobs, &frames, settings, hash, |span, hash, _| {
                note(&mut hashes, span, hash)
            })
            .map(|()| hashes)
        };
        if let Output::File(file) = out
            && file.can_replace_start()
        {
            let hashes = write_after(&vec![0; self.header_bytes()], &mut Output::File(*file))?;
            file.replace_start(self.header(&hashes)?);
            return Ok(());
        }

        let mut promised = vec![Vec::new(); blobs.len()];
        flow::stream_hashes(&blobs, settings.threads, |span, hash| {
            note(&mut promised, span, hash);
            // This pass writes nothing, so it reports no bytes. The call only checks whether the
            // save has been cancelled.
            progress::advance(settings.progress.as_ref(), 0)
        })?;
        let written = write_after(&self.header(&promised)?, out)?;
        match (0..written.len()).find(|&at| written[at] != promised[at]) {
            Some(at) => Err(changed(&self.tensors[at].0)),
            None => Ok(()),
        }
    }
}

fn changed(name: &str) -> crate::Error {
    err!(Busy, "its values changed during the save, so the file's checksums would not hold")
        .in_blob(name)
}

pub(super) fn write(state: &State, out: &mut Output<'_>, settings: &WriteSettings) -> Result<()> {
    write_within(USUAL_HEADER, state, out, settings)
}

/// To keep the header within `usual_header`, hashes first cover more chunks, and then the tree
/// becomes a tensor. Only if neither is enough does the header grow to what the format allows.
fn write_within(
    usual_header: usize,
    state: &State,
    out: &mut Output<'_>,
    settings: &WriteSettings,
) -> Result<()> {
    let blobs = state.blobs();
    let (storages, ties) = flow::distinct(blobs.clone());
    let mut first_users = vec![None; storages.len()];
    let originals: Vec<_> =
        ties.iter().enumerate().map(|(at, &tie)| *first_users[tie].get_or_insert(at)).collect();
    let tree = (!is_flat(state)).then(|| tree_record::encode(state, &storages, &ties));
    let mut metadata = state.metadata().clone();
    // The caller may have copied the metadata of another sealed file.
    seal::remove_from(&mut metadata);

    let mut write_if_it_fits = |mut layout: FilePlan<'_>, limit: usize| {
        layout.fit(limit).then(|| {
            settings.limits.check_index_bytes(layout.header_bytes())?;
            layout.write(out, settings)
        })
    };
    for limit in [usual_header, LARGEST_HEADER] {
        if tree.as_ref().is_none_or(|tree| 2 * tree.len() < limit) {
            let mut metadata = metadata.clone();
            metadata.extend(tree.as_ref().map(|tree| (seal::TREE.into(), seal::to_hex(tree))));
            let layout = FilePlan::new(blobs.clone(), originals.clone(), metadata)?;
            if let Some(written) = write_if_it_fits(layout, limit) {
                return written;
            }
        }
        if let Some(tree) = &tree {
            settings.limits.check_index_bytes(tree.len())?;
            let tree = LazyBlob::detached(&Blob::from(tree.clone()));
            let mut metadata = metadata.clone();
            metadata.insert(seal::TREE.into(), seal::TREE_IN_TENSOR.into());
            let tensors = [&blobs[..], &[(TREE_TENSOR.into(), &tree)]].concat();
            let layout =
                FilePlan::new(tensors, [&originals[..], &[blobs.len()]].concat(), metadata)?;
            if let Some(written) = write_if_it_fits(layout, limit) {
                return written;
            }
        }
    }
    Err(err!(
        Limit,
        "the names of {} blobs and the metadata need more than the {LARGEST_HEADER} bytes of header that safetensors allows",
        blobs.len()
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ErrorKind, OpenOptions};

    #[test]
    fn a_header_near_its_limit_gets_fewer_hashes_that_still_cover_every_chunk() {
        let values = Vec::from_iter((0..(9 << 18) + 5).map(|at| at as f32));
        let mut state = State::from_iter([("w", Blob::from(values.clone()))]);
        // This leaves room for five hashes, and the tensor has ten chunks.
        state.metadata_mut().insert("note".into(), "x".repeat(PAGE - 440));
        let mut file = Vec::new();
        write_within(PAGE, &state, &mut Output::Stream(&mut file), &WriteSettings::default())
            .unwrap();
        assert_eq!(file.len(), PAGE + 4 * values.len());
        let theirs = ::safetensors::SafeTensors::read_metadata(&file).unwrap().1;
        assert_ne!(theirs.metadata().as_ref().unwrap()[seal::CHUNKS_PER_HASH], "1");

        let read = |file: Vec<u8>| OpenOptions::new().open_bytes(file)?.get::<Vec<f32>>("w");
        assert!(read(file.clone()).unwrap() == values);
        for at in (PAGE + 7..file.len()).step_by(1 << 20) {
            let mut flipped = file.clone();
            flipped[at] ^= 1;
            assert_eq!(read(flipped).unwrap_err().kind(), ErrorKind::Damaged);
        }
    }
}
