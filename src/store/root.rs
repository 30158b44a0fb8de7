//! A root: the steps that are live, the files that they need, and the files that may go.

use std::collections::{BTreeSet, HashSet};

use super::entry::Entry;
use super::needs::Needs;
use super::turns::{Turns, UNKNOWN};
use crate::base::hash::random_id;

/// How many ids a root remembers, by which it is known to follow another.
const LINEAGE: usize = 64;

#[derive(Clone, Debug, Default)]
pub(super) struct Root {
    pub number: u64,
    pub store_id: u64,
    /// Its own random id, then those of the roots before it. An id that is not known is 0.
    pub lineage: Vec<u64>,
    /// In ascending order of their numbers.
    pub steps: Vec<Entry>,
    pub needs: Needs,
    /// Never collected.
    pub spared: BTreeSet<String>,
    /// Files of steps that this line of roots has dropped.
    pub dropped: BTreeSet<String>,
    /// Files that may never be committed.
    pub abandoned: BTreeSet<String>,
    /// Whether `copy_to` brought it from another folder.
    pub is_copy: bool,
    /// Tells a mirror that went its own way from its source, however long ago that was.
    pub branch: u64,
    /// Empty in the first root, and in those of releases before 1.2.
    pub turns: Turns,
    /// Each step that has left the list since the root of this number was dropped by the retention
    /// rules or by the user, and not lost.
    pub accounted_from: u64,
}

/// What a root can tell of another with a number no higher than its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Descent {
    /// It is that root, or follows from it.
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

    /// The same contents, as the root of a later number. `is_own` says that whoever is to publish
    /// it has published this one too.
    pub fn followed_by(&self, number: u64, is_own: bool) -> Self {
        // A damaged root's id is unknown, but its place in the line has to be kept.
        let unknown = (self.number + 1..number).map(|_| UNKNOWN);
        let lineage = [random_id()].into_iter().chain(unknown).chain(self.lineage.iter().copied());
        let mut next = Self { number, lineage: lineage.take(LINEAGE).collect(), ..self.clone() };
        if self.is_copy {
            next.is_copy = false;
            next.branch = random_id();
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
            // An earlier release leaves the turns out when it copies a root.
            _ if older.turns.0.is_empty() => {}
            _ => return Descent::Forked,
        }
        let is_of_another_branch = older.branch != self.branch && !older.steps.is_empty();
        if is_of_another_branch { Descent::Forked } else { Descent::Unknown }
    }

    /// The id of the root of this number that this one follows, if it remembers.
    pub fn ancestor(&self, number: u64) -> Option<u64> {
        self.lineage.get(self.number.checked_sub(number)? as usize).copied()
    }

    /// Whether an older root belongs to the same run as this one, and not to another or to a copy
    /// that went its own way. The root of a writer that lost a race is one commit off the line.
    pub fn continues(&self, older: &Self) -> bool {
        let agreement = |number: u64| {
            let ids = [self.ancestor(number)?, older.ancestor(number)?];
            (!ids.contains(&0)).then_some(ids[0] == ids[1])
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

    /// Whether it has this very step, and not only one of its number.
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

    /// Lists a step, and returns the one whose place it takes.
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

    pub fn live_files(&self) -> HashSet<&str> {
        let own = self.steps.iter().flat_map(Entry::own_files);
        own.chain(self.needs.files()).map(String::as_str).collect()
    }

    /// Whether a collector may be deleting the file.
    pub fn condemns(&self, name: &str) -> bool {
        self.dropped.contains(name) || self.abandoned.contains(name)
    }
}
