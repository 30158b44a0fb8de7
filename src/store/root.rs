//! A root: the steps that are live, the files that they need, and the files that may go.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::entry::Entry;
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
    /// For each file that a step leans on, the first and the last commit of such steps. A save
    /// leans on the one before it, so nearly all the steps in between do too.
    pub needs: BTreeMap<String, (u64, u64)>,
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
}

impl Root {
    /// The root of a new store.
    pub fn first() -> Self {
        let id = random_id();
        Self { store_id: id, lineage: vec![id], ..Self::default() }
    }

    /// The same contents, as the root of a later number.
    pub fn followed_by(&self, number: u64) -> Self {
        // A damaged root's id is unknown, but its place in the line has to be kept.
        let unknown = (self.number + 1..number).map(|_| 0);
        let lineage = [random_id()].into_iter().chain(unknown).chain(self.lineage.iter().copied());
        let branch = if self.is_copy { random_id() } else { self.branch };
        Self {
            number,
            lineage: lineage.take(LINEAGE).collect(),
            is_copy: false,
            branch,
            ..self.clone()
        }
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

    /// Lists a step, and returns the one whose place it takes.
    pub fn put(&mut self, entry: Entry, needs: &[String]) -> Option<Entry> {
        needs.iter().for_each(|file| self.need(file.clone(), entry.commit));
        match self.position(entry.number()) {
            Ok(at) => Some(std::mem::replace(&mut self.steps[at], entry)),
            Err(at) => {
                self.steps.insert(at, entry);
                None
            }
        }
    }

    pub fn need(&mut self, file: String, commit: u64) {
        let (first, last) = self.needs.entry(file).or_insert((commit, commit));
        *first = commit.min(*first);
        *last = commit.max(*last);
    }

    /// Forgets the needs of steps that are no longer listed.
    pub fn trim_needs(&mut self) {
        let commits: BTreeSet<_> = self.steps.iter().map(|entry| entry.commit).collect();
        self.needs.retain(|_, (first, last)| commits.range(*first..=*last).next().is_some());
    }

    /// Every file that must stay for as long as the step does.
    pub fn files_of<'a>(&'a self, entry: &'a Entry) -> impl Iterator<Item = &'a String> {
        let needs =
            self.needs.iter().filter(|(_, (first, last))| (*first..=*last).contains(&entry.commit));
        entry.own_files().chain(needs.map(|(file, _)| file))
    }

    pub fn live_files(&self) -> HashSet<&str> {
        let own = self.steps.iter().flat_map(Entry::own_files);
        own.chain(self.needs.keys()).map(String::as_str).collect()
    }

    /// Whether a collector may be deleting the file.
    pub fn condemns(&self, name: &str) -> bool {
        self.dropped.contains(name) || self.abandoned.contains(name)
    }
}
