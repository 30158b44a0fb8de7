//! A root: the steps that are live, the files that they need, and the files that may go.

use std::collections::{BTreeSet, HashSet};

use super::entry::Entry;
use super::needs::Needs;
use super::turns::{Turns, UNKNOWN};
use crate::base::hash::random_id;

/// How many ids a root keeps in its lineage. They prove which earlier roots it follows from.
const LINEAGE: usize = 64;

#[derive(Clone, Debug, Default)]
pub(super) struct Root {
    pub number: u64,
    /// A random id that all the roots of one run have.
    pub store_id: u64,
    /// This root's random id, then those of the roots before it. An id that is not known is
    /// [`UNKNOWN`].
    pub lineage: Vec<u64>,
    /// In ascending order of their numbers.
    pub steps: Vec<Entry>,
    pub needs: Needs,
    /// Files and roots that are never deleted. `collect.rs` has the table of such states.
    pub spared: BTreeSet<String>,
    /// The files of steps that this root or an earlier one took out of the list, until they are
    /// gone.
    pub dropped: BTreeSet<String>,
    /// Files that were never committed and now never can be, until they are gone.
    pub abandoned: BTreeSet<String>,
    /// Whether this is a mirror's root, which `copy_to` brought from the source.
    pub is_copy: bool,
    /// An id that changes when something is committed in a mirror. It tells such a fork from its
    /// source long after the lineage has forgotten where they parted. It has nothing to do with
    /// going back to an earlier step, and is `branch` only in the file.
    pub fork_id: u64,
    /// Who wrote the earlier roots. It is empty in a store's first root, and in those of release
    /// 1.1 and earlier.
    pub turns: Turns,
    /// The number of the root since which no step has been lost: each step that has left the list
    /// after it was dropped by the rules or by the user. A mirror needs this as proof.
    pub accounted_from: u64,
}

/// Whether a root follows from an older one, as far as the two can tell.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Descent {
    /// The two are the same root, or the newer follows from the older.
    Proven,
    Unknown,
    /// The two have gone different ways.
    Forked,
}

impl Root {
    /// The root of a new store.
    pub fn first() -> Self {
        let id = random_id();
        Self { store_id: id, lineage: vec![id], ..Self::default() }
    }

    /// A root with the same contents and a later number. `is_own` says that the handle which will
    /// publish it has published this root too, so that its turn goes on.
    pub fn followed_by(&self, number: u64, is_own: bool) -> Self {
        // The numbers in between belong to damaged roots. Their ids are unknown, but they keep
        // their places, since `ancestor` finds an id by its position.
        let unknown = (self.number + 1..number).map(|_| UNKNOWN);
        let lineage = [random_id()].into_iter().chain(unknown).chain(self.lineage.iter().copied());
        let mut next = Self { number, lineage: lineage.take(LINEAGE).collect(), ..self.clone() };
        if self.is_copy {
            next.is_copy = false;
            next.fork_id = random_id();
            next.steps.iter_mut().for_each(|entry| entry.is_held = false);
        }
        if self.turns.0.is_empty() && self.number > 0 {
            next.turns.extend_to(self.number - 1, UNKNOWN);
        }
        next.turns.extend_to(self.number, self.turn());
        let has_gap = number > self.number + 1;
        if has_gap {
            next.turns.extend_to(number - 1, UNKNOWN);
        }
        let goes_on = is_own && !has_gap && !self.is_copy;
        next.turns.extend_to(number, if goes_on { self.turn() } else { random_id() });
        next
    }

    /// The id of the turn that made this root. One that records no turns is a turn of its own.
    fn turn(&self) -> u64 {
        self.turns.0.last().map_or(self.lineage[0], |turn| turn.id)
    }

    /// Asks the lineage first, then the turns, which reach further back, and last the fork's id.
    pub fn descent_from(&self, older: &Self) -> Descent {
        if older.store_id != self.store_id || older.number > self.number {
            return Descent::Forked;
        }
        let ancestor = self.ancestor(older.number).unwrap_or(UNKNOWN);
        if ancestor != UNKNOWN && older.lineage[0] != UNKNOWN {
            return if ancestor == older.lineage[0] { Descent::Proven } else { Descent::Forked };
        }
        match self.turns.id_at(older.number) {
            UNKNOWN => {}
            turn if turn == older.turn() => return Descent::Proven,
            // Release 1.1 leaves the turns out when it copies a root, so their absence proves
            // nothing.
            _ if older.turns.0.is_empty() => {}
            _ => return Descent::Forked,
        }
        let is_of_another_fork = older.fork_id != self.fork_id && !older.steps.is_empty();
        if is_of_another_fork { Descent::Forked } else { Descent::Unknown }
    }

    /// The id of this root's ancestor with that number, if the lineage reaches back so far.
    pub fn ancestor(&self, number: u64) -> Option<u64> {
        self.lineage.get(self.number.checked_sub(number)? as usize).copied()
    }

    /// Whether an older root belongs to the same run as this one, and not to another run or to a
    /// fork. A writer that lost a race may have left a root that is not this one's ancestor, so it
    /// is enough that the older root's parent is.
    pub fn continues(&self, older: &Self) -> bool {
        let agreement = |number: u64| {
            let ids = [self.ancestor(number)?, older.ancestor(number)?];
            (!ids.contains(&UNKNOWN)).then_some(ids[0] == ids[1])
        };
        let parent = older.number.checked_sub(1).and_then(agreement);
        match (agreement(older.number), parent) {
            (Some(true), _) => true,
            (_, Some(agrees)) => agrees,
            _ => self.store_id == older.store_id,
        }
    }

    pub fn step(&self, step: u64) -> Option<&Entry> {
        self.position(step).ok().map(|at| &self.steps[at])
    }

    pub fn position(&self, step: u64) -> Result<usize, usize> {
        self.steps.binary_search_by_key(&step, Entry::number)
    }

    /// Whether the root lists this very step, and not only another one with its number.
    pub fn lists(&self, entry: &Entry) -> bool {
        self.step(entry.number()).is_some_and(|listed| listed.file == entry.file)
    }

    /// The steps that are not set aside, in ascending order.
    pub fn on_branch(&self) -> impl DoubleEndedIterator<Item = &Entry> {
        self.steps.iter().filter(|entry| !entry.info.set_aside)
    }

    /// The step that the run has reached.
    pub fn latest(&self) -> Option<&Entry> {
        self.on_branch().next_back()
    }

    /// Lists a step that leans on `needs`. Returns the step with the same number that it replaces.
    pub fn put(&mut self, mut entry: Entry, needs: &[String]) -> Option<Entry> {
        entry.lane = self.needs.lane_for(entry.commit, needs, &self.steps);
        needs.iter().for_each(|file| self.needs.add(file.clone(), entry.lane, entry.commit));
        match self.position(entry.number()) {
            Ok(at) => Some(std::mem::replace(&mut self.steps[at], entry)),
            Err(at) => {
                self.steps.insert(at, entry);
                None
            }
        }
    }

    /// Forgets the needs of steps that are no longer listed.
    pub fn trim_needs(&mut self) {
        self.needs.trim(&self.steps);
    }

    /// Every file that must stay for as long as the step does, its own first.
    pub fn files_of<'a>(&'a self, entry: &'a Entry) -> impl Iterator<Item = &'a String> {
        entry.own_files().chain(self.needs.of(entry))
    }

    /// Every file that a listed step needs.
    pub fn live_files(&self) -> HashSet<&str> {
        let own = self.steps.iter().flat_map(Entry::own_files);
        own.chain(self.needs.files()).map(String::as_str).collect()
    }

    /// Whether a collector may be deleting the file.
    pub fn condemns(&self, name: &str) -> bool {
        self.dropped.contains(name) || self.abandoned.contains(name)
    }
}
