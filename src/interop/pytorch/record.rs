//! The one entry of ours in an archive that we wrote. It holds the state's exact tree, with the
//! types that torch's reader has no names for. docs/formats.md describes it.

use std::sync::Arc;

use super::zipped::Archive;
use crate::base::error::{Result, ensure, err};
use crate::base::hash::hash;
use crate::base::wire::{self, Field, pb};
use crate::flow::{LazyBlob, distinct};
use crate::interop::import::Importer;
use crate::interop::readers::Data;
use crate::interop::tree_record;
use crate::state::{State, Value};
use crate::types::dtype::DType;
use crate::types::shape::Form;

pub(super) const NAME: &str = "parablob.tree";
const THIS_VERSION: u64 = 1;

// The record's fields. Number 4 is the tree's nodes.
const VERSION: u64 = 1;
const PICKLE_HASH: u64 = 2;
const METADATA: u64 = 3;
const STORAGE: u64 = 5;

// A storage's fields.
const DTYPE: u64 = 1;
const LENGTH: u64 = 2;
const STRIDE: u64 = 3;

/// Each storage comes with the strides by which it lies in the file, unless it is row-major.
pub(super) fn encode<'a>(
    state: &State,
    pickle: &[u8],
    storages: impl Iterator<Item = (&'a Form, Option<&'a [usize]>)>,
    mut tree: Vec<u8>,
) -> Vec<u8> {
    let mut record = Vec::new();
    wire::put_varint_field(&mut record, VERSION, THIS_VERSION);
    wire::put_bytes(&mut record, PICKLE_HASH, &hash(pickle).to_le_bytes());
    for (key, value) in state.metadata() {
        let entry = pb::MetadataEntry { key: key.clone(), value: value.clone() };
        wire::put_message(&mut record, METADATA, &entry);
    }
    record.append(&mut tree);
    for (form, strides) in storages {
        let mut storage = Vec::new();
        wire::put_varint_field(&mut storage, DTYPE, form.dtype as u64);
        for &length in &form.dims {
            wire::put_varint_field(&mut storage, LENGTH, length as u64);
        }
        for &stride in strides.unwrap_or_default() {
            wire::put_varint_field(&mut storage, STRIDE, stride as u64);
        }
        wire::put_bytes(&mut record, STORAGE, &storage);
    }
    record
}

/// A storage's type, shape and strides.
fn describe(importer: &Importer<'_>, mut message: &[u8]) -> Result<(Form, Vec<usize>)> {
    let (mut dtype, mut dims, mut strides) = (DType::F32, Vec::new(), Vec::new());
    while let Some(field) = wire::take_field(&mut message)? {
        match field {
            (DTYPE, Field::Varint(code)) => dtype = DType::from_code(code)?,
            (LENGTH, Field::Varint(length)) => dims.push(length as usize),
            (STRIDE, Field::Varint(stride)) => strides.push(stride as usize),
            _ => {}
        }
        importer.limits.check_rank(dims.len().max(strides.len()))?;
    }
    Ok((importer.form(dtype, &dims)?, strides))
}

fn storage(
    importer: &Importer<'_>,
    archive: &Archive,
    key: usize,
    message: &[u8],
) -> Result<(Form, Data)> {
    let (form, strides) = describe(importer, message)?;
    let values = archive.entry(&format!("data/{key}"))?.data(0);
    ensure!(
        values.len == form.bytes,
        Damaged,
        "storage {key} is {form}, and its entry has {} bytes",
        values.len
    );
    if strides.is_empty() {
        return Ok((form, values));
    }
    ensure!(form.dtype.bits() >= 8, Damaged, "storage {key} is {form}, which cannot have strides");
    let values = values.strided(form.dtype.bits() / 8, 0, &form.dims, &strides)?;
    Ok((form, values))
}

/// A blob names itself in its errors, and only the tree has the names. So that is built twice.
fn tree(importer: &mut Importer<'_>, record: &[u8], storages: Vec<(Form, Data)>) -> Result<Value> {
    let origin = Arc::default();
    let nameless = |(form, values): &(Form, Data)| {
        LazyBlob::from_reader(form.clone(), &origin, "", values.reader.clone())
    };
    let nameless = Vec::from_iter(storages.iter().map(nameless));
    let draft = State::from_root(tree_record::decode(record, &nameless, &importer.limits)?);
    let named = distinct(draft.blobs()).0.into_iter().zip(storages);
    let named = named.map(|((name, _), (form, values))| importer.blob(&name, form, values));
    tree_record::decode(record, &named.collect::<Result<Vec<_>>>()?, &importer.limits)
}

/// The state that was saved, if the archive has our record and is as we wrote it.
pub(super) fn read(importer: &mut Importer<'_>, archive: &Archive) -> Result<Option<State>> {
    if !archive.entries.contains_key(NAME) {
        return Ok(None);
    }
    let record = archive.read(NAME, &importer.limits)?;
    let pickle_hash = hash(&archive.read("data.pkl", &importer.limits)?).to_le_bytes();
    let mut is_current = false;
    let mut state = State::new();
    let mut described = Vec::new();
    let mut fields = &record[..];
    while let Some(field) = wire::take_field(&mut fields).map_err(|error| error.context(NAME))? {
        match field {
            (VERSION, Field::Varint(version)) if version > THIS_VERSION => {
                return Err(err!(
                    TooNew,
                    "{NAME} has version {version}, and this release reads {THIS_VERSION}"
                ));
            }
            (PICKLE_HASH, Field::Delimited(found)) => is_current = found == pickle_hash,
            (METADATA, Field::Delimited(entry)) => {
                let pb::MetadataEntry { key, value } = wire::decode(entry)?;
                state.metadata_mut().insert(key, value);
            }
            (STORAGE, Field::Delimited(storage)) => described.push(storage),
            _ => {}
        }
        importer.limits.check_entries(described.len().max(state.metadata().len()))?;
    }
    if !is_current {
        importer.warn(
            "another tool has changed this file since parablob wrote it, so it is read as torch reads it"
                .into(),
        );
        return Ok(None);
    }

    let storages = described.into_iter().enumerate();
    let storages = storages.map(|(key, message)| storage(importer, archive, key, message));
    *state.root_mut() = storages
        .collect::<Result<_>>()
        .and_then(|storages| tree(importer, &record, storages))
        .map_err(|error| error.context(NAME))?;
    Ok(Some(state))
}
