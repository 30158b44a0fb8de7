//! The names of a store's files. Any other name is not ours, and is left alone.

use crate::backend::parse_id;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Root(u64),
    /// A step's file, which its writer keeps locked until the commit.
    Step {
        step: u64,
        id: u64,
    },
    /// One writer's share of a step. It is locked while it is written, and then waits for the
    /// commit with no lock.
    Part {
        step: u64,
        id: u64,
    },
}

pub(super) fn root(number: u64) -> String {
    format!("root-{number:010}.pbroot")
}

pub(super) fn step(step: u64, id: u64) -> String {
    format!("step-{step:010}-{id:016x}.pblob")
}

pub(super) fn part(step: u64, rank: usize, id: u64) -> String {
    format!("part-{step:010}-{rank}-{id:016x}.pblob")
}

pub(super) fn kind(name: &str) -> Option<Kind> {
    let (stem, extension) = name.split_once('.')?;
    let number = |text: &str| text.parse::<u64>().ok().filter(|_| !text.starts_with('+'));
    match (&stem.split('-').collect::<Vec<_>>()[..], extension) {
        (["root", text], "pbroot") => {
            number(text).filter(|&number| number < u64::MAX && root(number) == name).map(Kind::Root)
        }
        (["step", step, id], "pblob") => {
            Some(Kind::Step { step: number(step)?, id: parse_id(id)? })
        }
        (["part", step, rank, id], "pblob") => {
            number(rank)?;
            Some(Kind::Part { step: number(step)?, id: parse_id(id)? })
        }
        _ => None,
    }
}

pub(super) fn root_number(name: &str) -> Option<u64> {
    match kind(name)? {
        Kind::Root(number) => Some(number),
        _ => None,
    }
}

/// The id in the name of a step's or a part's file.
pub(super) fn id(name: &str) -> Option<u64> {
    match kind(name)? {
        Kind::Step { id, .. } | Kind::Part { id, .. } => Some(id),
        Kind::Root(_) => None,
    }
}

/// Whether this is the name of a step's or a part's file.
pub(super) fn is_data(name: &str) -> bool {
    matches!(kind(name), Some(Kind::Step { .. } | Kind::Part { .. }))
}
