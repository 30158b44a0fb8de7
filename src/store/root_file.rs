//! The bytes of a root.

use std::collections::BTreeMap;

use prost::Message;

use super::entry::Entry;
use super::names;
use super::root::Root;
use crate::backend::Input;
use crate::base::error::{Result, ensure, err};
use crate::base::hash::hash;
use crate::base::limits::Limits;
use crate::base::wire::{self, Field, pb};

const MAGIC: &[u8] = b"\x89parablob root\r\n";
const FORMAT_VERSION: u32 = 1;
const STEPS: u64 = 5;
/// A reader that lacks it would think that no step needs another's file.
const NEED_RANGES: &str = "need-ranges";

/// Fails if a reader with these limits would refuse the root.
pub(super) fn encode(root: &Root, limits: &Limits) -> Result<Vec<u8>> {
    let mut message = pb::Root {
        format_version: FORMAT_VERSION,
        number: root.number,
        lineage: root.lineage.clone(),
        steps: root.steps.iter().map(Entry::to_message).collect(),
        spared: root.spared.iter().cloned().collect(),
        store_id: root.store_id,
        dropped: root.dropped.iter().cloned().collect(),
        abandoned: root.abandoned.iter().cloned().collect(),
        is_copy: root.is_copy,
        branch: root.branch,
        ..Default::default()
    };
    put_needs(root, &mut message);
    let body = message.encode_to_vec();
    count_entries(&body, STEPS, limits)?;
    let file = wrap(body);
    limits.check_index_bytes(file.len()).map(|()| file)
}

/// Lists each step's needs, as every release can read them, unless that would be many times
/// longer than naming each file once.
fn put_needs(root: &Root, message: &mut pb::Root) {
    let mut by_commit: Vec<_> = root.steps.iter().map(|entry| entry.commit).zip(0..).collect();
    by_commit.sort_unstable();
    let users = |&(first, last): &(u64, u64)| {
        let from = by_commit.partition_point(|(commit, _)| *commit < first);
        &by_commit[from..by_commit.partition_point(|(commit, _)| *commit <= last)]
    };
    let listed: usize = root.needs.values().map(|range| users(range).len()).sum();
    let files = root.needs.len() + root.steps.iter().flat_map(Entry::own_files).count();
    if listed <= 12 * files {
        for (file, range) in &root.needs {
            users(range)
                .iter()
                .for_each(|&(_, at): &(_, usize)| message.steps[at].needs.push(file.clone()));
        }
    } else {
        message.required_features.push(NEED_RANGES.into());
        let need = |(file, &(first_commit, last_commit)): (&String, _)| pb::Need {
            file: file.clone(),
            first_commit,
            last_commit,
        };
        message.needs = root.needs.iter().map(need).collect();
    }
}

fn wrap(root: Vec<u8>) -> Vec<u8> {
    let hash = hash(&root).to_le_bytes().to_vec().into();
    pb::RootFile { magic: MAGIC.into(), root: root.into(), hash }.encode_to_vec()
}

pub(super) fn read(input: &Input, number: u64, limits: &Limits) -> Result<Root> {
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
        count_entries(&body, STEPS, limits)?;
        let message = wire::decode(body)?;
        check(&message, number).map(|()| from_message(message))
    };
    read().map_err(|error| input.locate(error))
}

fn from_message(message: pb::Root) -> Root {
    let oldest_id = *message.lineage.last().expect("checked");
    let mut root = Root {
        number: message.number,
        store_id: if message.store_id == 0 { oldest_id } else { message.store_id },
        lineage: message.lineage,
        steps: Vec::with_capacity(message.steps.len()),
        needs: BTreeMap::new(),
        spared: message.spared.into_iter().collect(),
        dropped: message.dropped.into_iter().collect(),
        abandoned: message.abandoned.into_iter().collect(),
        is_copy: message.is_copy,
        branch: message.branch,
    };
    for need in message.needs {
        root.need(need.file.clone(), need.first_commit);
        root.need(need.file, need.last_commit);
    }
    for mut step in message.steps {
        step.needs.drain(..).for_each(|file| root.need(file, step.commit));
        root.steps.push(Entry::from_message(step));
    }
    root
}

/// Decoding makes an empty entry a hundred times larger, so they are counted first.
/// `steps` is the number of the message's field of steps.
pub(super) fn count_entries(mut message: &[u8], steps: u64, limits: &Limits) -> Result<()> {
    /// The name of its file alone is longer.
    const SHORTEST_STEP: usize = 32;
    let mut entries = 0;
    while let Some((number, field)) = wire::take_field(&mut message)? {
        if let (true, Field::Delimited(mut step)) = (number == steps, field) {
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
    if let Some(feature) = root.required_features.iter().find(|name| *name != NEED_RANGES) {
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
    let of_steps = root
        .steps
        .iter()
        .flat_map(|step| [&step.file].into_iter().chain(&step.parts).chain(&step.needs));
    let others =
        root.needs.iter().map(|need| &need.file).chain(&root.dropped).chain(&root.abandoned);
    match of_steps.chain(others).find(|name| !names::is_data(name)) {
        Some(name) => {
            Err(err!(Damaged, "the root refers to \"{name}\", which is no file of a store"))
        }
        None => Ok(()),
    }
}
