//! The bytes of a root.

use prost::Message;

use super::entry::Entry;
use super::names;
use super::needs::Needs;
use super::root::Root;
use super::turns::{Turn, Turns};
use crate::backend::Input;
use crate::base::error::{Result, ensure, err};
use crate::base::hash::hash;
use crate::base::limits::Limits;
use crate::base::wire::{self, Field, pb};

const MAGIC: &[u8] = b"\x89parablob root\r\n";
const FORMAT_VERSION: u32 = 1;
const STEPS_FIELD: u64 = 5;
/// A required feature, since a reader that skipped `Root.needs` would delete files that steps lean
/// on.
const NEED_RANGES: &str = "need-ranges";
/// A required feature, since a reader that skipped `Step.set_aside` would resume from a step that
/// the run has left, and would prune such steps.
const SET_ASIDE: &str = "set-aside";

/// The bytes of the root's file. Fails if a reader with these limits would refuse them.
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
        branch: root.fork_id,
        turn_ids: root.turns.0.iter().map(|turn| turn.id).collect(),
        turn_ends: root.turns.0.iter().map(|turn| turn.end).collect(),
        accounted_from: Some(root.accounted_from),
        ..Default::default()
    };
    if root.steps.iter().any(|entry| entry.info.set_aside) {
        message.required_features.push(SET_ASIDE.into());
    }
    for (file, lane, commits) in root.needs.ranges() {
        let (first_commit, last_commit) = commits.clone().into_inner();
        message.needs.push(pb::Need { file: file.clone(), first_commit, last_commit, lane });
    }
    if !message.needs.is_empty() {
        message.required_features.push(NEED_RANGES.into());
    }
    let body = message.encode_to_vec();
    count_entries(&body, STEPS_FIELD, limits)?;
    let file = wrap(body);
    limits.check_index_bytes(file.len()).map(|()| file)
}

/// Puts the magic and the checksum around an encoded `Root`.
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
        count_entries(&body, STEPS_FIELD, limits)?;
        let message = wire::decode(body)?;
        check(&message, number).map(|()| from_message(message))
    };
    read().map_err(|error| input.add_location(error))
}

fn from_message(message: pb::Root) -> Root {
    let oldest_id = *message.lineage.last().expect("checked");
    let turns = message.turn_ids.into_iter().zip(message.turn_ends);
    let mut root = Root {
        number: message.number,
        store_id: if message.store_id == 0 { oldest_id } else { message.store_id },
        lineage: message.lineage,
        steps: Vec::with_capacity(message.steps.len()),
        needs: Needs::default(),
        spared: message.spared.into_iter().collect(),
        dropped: message.dropped.into_iter().collect(),
        abandoned: message.abandoned.into_iter().collect(),
        is_copy: message.is_copy,
        fork_id: message.branch,
        turns: Turns(turns.map(|(id, end)| Turn { id, end }).collect()),
        accounted_from: message.accounted_from.unwrap_or(message.number),
    };
    for need in message.needs {
        root.needs.add(need.file.clone(), need.lane, need.first_commit);
        root.needs.add(need.file, need.lane, need.last_commit);
    }
    for mut step in message.steps {
        // Releases 1.0 and 1.1 listed the files under each step that leans on them.
        step.needs.drain(..).for_each(|file| root.needs.add(file, step.lane, step.commit));
        root.steps.push(Entry::from_message(step));
    }
    root
}

/// Checks the number of a message's entries against the limits before the message is decoded, since
/// an empty entry takes a hundred times more memory than it takes bytes. `steps_field` is the
/// number of the message's field that holds steps.
pub(super) fn count_entries(mut message: &[u8], steps_field: u64, limits: &Limits) -> Result<()> {
    /// No real step is shorter than this, since the name of its file alone is longer.
    const SHORTEST_STEP: usize = 32;
    let mut entries = 0;
    while let Some((number, field)) = wire::take_field(&mut message)? {
        if number == steps_field
            && let Field::Delimited(mut step) = field
        {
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
    let is_unknown = |name: &&String| ![NEED_RANGES, SET_ASIDE].contains(&name.as_str());
    if let Some(feature) = root.required_features.iter().find(is_unknown) {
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
