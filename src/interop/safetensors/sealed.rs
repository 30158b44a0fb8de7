//! A sealed file as the state that was saved. The seal is input like any other, so all that it
//! says is checked against the tensors that other tools see.

use std::collections::BTreeMap;

use smallvec::SmallVec;

use super::checked::{Checked, SealedFile};
use super::header::{Header, Tensor};
use super::seal;
use crate::base::error::{Error, Result, ensure, err};
use crate::base::hash::HASH_BYTES;
use crate::flow::{LazyBlob, chunk_bytes};
use crate::interop::import::Importer;
use crate::interop::readers::Data;
use crate::interop::{Imported, tree_record};
use crate::state::{Map, State};
use crate::types::dtype::DType;

type Metadata = BTreeMap<String, String>;

fn numbers(metadata: &Metadata, key: &str) -> Result<Vec<usize>> {
    let words = metadata.get(key).map_or("", String::as_str).split_ascii_whitespace();
    let numbers = words.map(|word| word.parse().ok()).collect::<Option<_>>();
    numbers.ok_or_else(|| err!(Damaged, "the seal's {key} is not a list of numbers"))
}

fn restore_complex(importer: &Importer<'_>, header: &mut Header) -> Result<()> {
    for position in numbers(&header.metadata, seal::COMPLEX)? {
        let tensor = header.tensors.get_mut(position);
        let tensor = tensor.ok_or_else(|| {
            err!(Damaged, "the seal calls tensor {position} complex; there is none")
        })?;
        let (DType::F64, [dims @ .., 2]) = (tensor.form.dtype, &tensor.form.dims[..]) else {
            let error = err!(Damaged, "the seal calls it complex, and it is {}", tensor.form);
            return Err(error.in_blob(&tensor.name));
        };
        tensor.form = importer.form(DType::C128, dims)?;
    }
    Ok(())
}

/// For each tensor, the position of the first one with the same storage.
fn originals(header: &Header) -> Result<Vec<usize>> {
    let tensors = &header.tensors;
    let mut originals = Vec::from_iter(0..tensors.len());
    let ties = numbers(&header.metadata, seal::TIES)?;
    let (pairs, odd) = ties.as_chunks();
    ensure!(odd.is_empty(), Damaged, "the seal's ties are not pairs");
    let mut last_copy = 0;
    for &[copy, original] in pairs {
        let is_in_turn = last_copy < copy && copy < tensors.len();
        ensure!(
            is_in_turn && original < copy && originals[original] == original,
            Damaged,
            "the seal ties tensor {copy} to tensor {original} out of turn"
        );
        let [own, other] = [copy, original].map(|at| &tensors[at].form);
        if (own.dtype, own.bytes) != (other.dtype, other.bytes) {
            let name = &tensors[original].name;
            let error = err!(Damaged, "it is {own}, and the seal ties it to \"{name}\", {other}");
            return Err(error.in_blob(&tensors[copy].name));
        }
        originals[copy] = original;
        last_copy = copy;
    }
    Ok(originals)
}

/// The values of each tensor that is no copy, by its position.
fn storages(
    importer: &Importer<'_>,
    header: &Header,
    originals: &[usize],
    verify: bool,
) -> Result<Vec<(usize, Data)>> {
    let chunks_per_hash = match numbers(&header.metadata, seal::CHUNKS_PER_HASH)?[..] {
        [] => 1,
        [count @ 1..=0xffff_ffff] => count,
        _ => return Err(err!(Damaged, "the seal's {} is out of range", seal::CHUNKS_PER_HASH)),
    };
    let digits = header.metadata.get(seal::HASHES).map_or("", String::as_str);
    let hash_bytes = seal::from_hex(seal::HASHES, digits)?;
    let hashes = hash_bytes.as_chunks().0.iter().map(|&bytes| u128::from_le_bytes(bytes));
    let file = SealedFile::new(importer.input, hashes.collect(), chunks_per_hash);

    let mut copies = vec![SmallVec::<[usize; 1]>::new(); originals.len()];
    for (tensor, &original) in header.tensors.iter().zip(originals) {
        copies[original].push(tensor.offset);
    }
    let mut storages = Vec::new();
    let mut hash_count = 0;
    for (position, copies) in copies.into_iter().enumerate().filter(|(_, all)| !all.is_empty()) {
        let Tensor { form, offset, .. } = &header.tensors[position];
        let (len, chunk_bytes) = (form.bytes, chunk_bytes(form.dtype));
        let first_hash = hash_count;
        hash_count += len.div_ceil(chunk_bytes).div_ceil(chunks_per_hash);
        let values = match verify {
            true => {
                Data::new(Checked { file: file.clone(), copies, len, chunk_bytes, first_hash }, len)
            }
            false => Data::raw(importer.input, *offset, len)?,
        };
        storages.push((position, values));
    }
    ensure!(
        hash_bytes.len() == hash_count * HASH_BYTES,
        Damaged,
        "the tensors need {hash_count} hashes, and the seal has {} bytes of them",
        hash_bytes.len()
    );
    Ok(storages)
}

/// Checks that the tree's blobs are the header's tensors: the same names, shapes and ties.
fn expect_agreement(state: &State, tensors: &[(String, LazyBlob)]) -> Result<()> {
    let mut blobs = state.blobs();
    ensure!(
        blobs.len() == tensors.len(),
        Damaged,
        "it has {} blobs, and the header {} tensors",
        blobs.len(),
        tensors.len()
    );
    seal::make_names_unique(&mut blobs);
    for ((name, blob), (listed_name, listed)) in blobs.iter().zip(tensors) {
        let error = if name != listed_name {
            err!(Damaged, "it calls this tensor \"{name}\"")
        } else if blob.form != listed.form {
            err!(Damaged, "it says {}, and the header {}", blob.form, listed.form)
        } else if !blob.is_tied_to(listed) {
            err!(Damaged, "it gives this tensor another's values")
        } else {
            continue;
        };
        return Err(error.in_blob(listed_name));
    }
    Ok(())
}

pub(super) fn read(
    mut importer: Importer<'_>,
    mut header: Header,
    verify: bool,
) -> Result<Imported> {
    let version = header.metadata.get(seal::VERSION).map_or("", String::as_str);
    ensure!(
        version == seal::THIS_VERSION,
        TooNew,
        "the seal has version {version}, and this release reads {}",
        seal::THIS_VERSION
    );
    restore_complex(&importer, &mut header)?;
    let originals = originals(&header)?;
    let mut storages = storages(&importer, &header, &originals, verify)?;
    let tree = match header.metadata.get(seal::TREE).map(String::as_str) {
        None => None,
        Some(seal::TREE_IN_TENSOR) => {
            let last = header.tensors.len().checked_sub(1);
            let own = storages.pop().filter(|(position, _)| Some(*position) == last);
            let (_, tree) = own.ok_or_else(|| err!(Damaged, "no tensor holds the seal's tree"))?;
            let name = header.tensors.pop().expect("it has a storage").name;
            importer.limits.check_index_bytes(tree.len)?;
            Some(tree.read(0..tree.len).map_err(|error| error.in_blob(&name))?)
        }
        Some(digits) => Some(seal::from_hex(seal::TREE, digits)?),
    };

    let mut storages = storages.into_iter();
    let mut distinct = Vec::new();
    let mut tensors = Vec::<(String, LazyBlob)>::with_capacity(header.tensors.len());
    for (Tensor { name, form, .. }, original) in header.tensors.into_iter().zip(originals) {
        let blob = if let Some((_, first)) = tensors.get(original) {
            let mut tied = first.clone();
            tied.form = form;
            tied
        } else {
            let (_, values) = storages.next().expect("each original has a storage");
            let blob = importer.blob(&name, form, values)?;
            distinct.push(blob.clone());
            blob
        };
        tensors.push((name, blob));
    }
    let mut state = match tree {
        None => State::from_root(Map::from_iter(tensors)),
        Some(tree) => {
            let in_tree = |error: Error| error.context("the seal's tree");
            let root = tree_record::decode(&tree, &distinct, &importer.limits).map_err(in_tree)?;
            let state = State::from_root(root);
            expect_agreement(&state, &tensors).map_err(in_tree)?;
            state
        }
    };
    seal::remove_from(&mut header.metadata);
    *state.metadata_mut() = header.metadata;
    Ok(Imported { has_checksums: true, ..importer.finish_with(state) })
}
