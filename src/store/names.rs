//! The names of a store's files. Any other name is not ours, and is left alone.

use crate::hash::random_id;
use crate::storage::is_temporary;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Root(u64),
    /// Locked by its writer until it is committed.
    Step,
    /// One of many writers' data. It waits for its commit unlocked.
    Part,
    Temporary,
}

pub(super) fn root(number: u64) -> String {
    format!("root-{number:010}.pbroot")
}

pub(super) fn new_step(step: u64) -> String {
    format!("step-{step:010}-{:016x}.pblob", random_id())
}

pub(super) fn new_part(step: u64, rank: usize) -> String {
    format!("part-{step:010}-{rank}-{:016x}.pblob", random_id())
}

pub(super) fn kind(name: &str) -> Option<Kind> {
    if is_temporary(name) {
        return Some(Kind::Temporary);
    }
    let (stem, extension) = name.split_once('.')?;
    let is_number =
        |text: &str| !text.is_empty() && text.bytes().all(|digit| digit.is_ascii_digit());
    let is_id =
        |text: &str| text.len() == 16 && text.bytes().all(|digit| digit.is_ascii_hexdigit());
    match (&stem.split('-').collect::<Vec<_>>()[..], extension) {
        (["root", number], "pbroot") => number
            .parse()
            .ok()
            .filter(|&number| number < u64::MAX && root(number) == name)
            .map(Kind::Root),
        (["step", step, id], "pblob") if is_number(step) && is_id(id) => Some(Kind::Step),
        (["part", step, rank, id], "pblob") if is_number(step) && is_number(rank) && is_id(id) => {
            Some(Kind::Part)
        }
        _ => None,
    }
}

pub(super) fn is_data(name: &str) -> bool {
    matches!(kind(name), Some(Kind::Step | Kind::Part))
}
