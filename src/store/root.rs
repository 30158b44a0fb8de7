//! The root: the list of live steps, as a file.

use std::collections::HashSet;

use prost::Message;

use super::names;
use crate::error::{Result, ensure, err};
use crate::hash::hash;
use crate::limits::Limits;
use crate::storage::Input;
use crate::wire::{self, Field, pb};

const MAGIC: &[u8] = b"\x89parablob root\r\n";
const FORMAT_VERSION: u32 = 1;

pub(super) fn encode(root: &mut pb::Root) -> Vec<u8> {
    root.format_version = FORMAT_VERSION;
    wrap(root.encode_to_vec())
}

pub(super) fn wrap(root: Vec<u8>) -> Vec<u8> {
    let hash = hash(&root).to_le_bytes().to_vec().into();
    pb::RootFile { magic: MAGIC.into(), root: root.into(), hash }.encode_to_vec()
}

pub(super) fn read(input: &Input, number: u64, limits: &Limits) -> Result<pb::Root> {
    let read = || {
        limits.check_index_bytes(input.len())?;
        let bytes = input.read_vec(0, input.len())?;
        let body =
            wire::decode::<pb::RootFile>(&bytes[..]).map(|file| file.root).unwrap_or_default();
        ensure!(
            bytes == wrap(body.to_vec()),
            Damaged,
            "the root is cut short or fails its checksum"
        );
        count_entries(&body, limits)?;
        let root: pb::Root = wire::decode(body)?;
        check(&root, number).map(|()| root)
    };
    read().map_err(|error| input.locate(error))
}

/// Decoding makes an empty entry a hundred times larger, so they are counted first.
fn count_entries(mut root: &[u8], limits: &Limits) -> Result<()> {
    const STEPS: u64 = 5;
    /// The name of its file alone is longer.
    const SHORTEST_STEP: usize = 32;
    let mut entries = 0;
    while let Some(field) = wire::take_field(&mut root)? {
        if let (STEPS, Field::Delimited(mut step)) = field {
            ensure!(step.len() >= SHORTEST_STEP, Damaged, "a step in the root has no file");
            while wire::take_field(&mut step)?.is_some() {
                entries += 1;
            }
        }
        entries += 1;
        limits.check_entries(entries)?;
    }
    Ok(())
}

fn check(root: &pb::Root, number: u64) -> Result<()> {
    ensure!(
        root.format_version <= FORMAT_VERSION,
        TooNew,
        "the store has format version {}, and this release reads up to {FORMAT_VERSION}",
        root.format_version
    );
    if let Some(feature) = root.required_features.first() {
        return Err(err!(
            TooNew,
            "the store needs the feature \"{feature}\", which this release lacks"
        ));
    }
    ensure!(
        root.number == number && !root.lineage.is_empty(),
        Damaged,
        "the root is under another's name"
    );
    ensure!(
        root.steps.is_sorted_by(|a, b| a.step < b.step),
        Damaged,
        "the root's steps are out of order"
    );
    match root.steps.iter().flat_map(files_of).find(|name| !names::is_data(name)) {
        Some(name) => {
            Err(err!(Damaged, "the root refers to \"{name}\", which is no file of a store"))
        }
        None => Ok(()),
    }
}

/// Every file that must stay for as long as the step does.
pub(super) fn files_of(step: &pb::Step) -> impl Iterator<Item = &String> {
    [&step.file].into_iter().chain(&step.parts).chain(&step.needs)
}

pub(super) fn live_files(steps: &[pb::Step]) -> HashSet<&str> {
    steps.iter().flat_map(files_of).map(String::as_str).collect()
}

pub(super) fn find(steps: &[pb::Step], step: u64) -> Result<usize, usize> {
    steps.binary_search_by_key(&step, |entry| entry.step)
}

pub(super) fn newest_commit(steps: &[pb::Step]) -> Option<&pb::Step> {
    steps.iter().max_by_key(|entry| entry.commit)
}
