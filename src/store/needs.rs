//! Which listed steps lean on which files.
//!
//! A list of files under each step would grow as the steps times the files. Instead, each step is
//! put in a *lane*, chosen so that the steps of one lane that lean on a file follow one another in
//! that lane. One range of commits for each file and lane then names those steps exactly.
//!
//! A run without deltas usually has two lanes, since each step leans on the one two before it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::RangeInclusive;

use super::entry::Entry;

/// A new step tries the lanes of this many steps, whose commits are the nearest to its own.
const LANES_TRIED: usize = 4;

/// For each file and lane, the commits of the steps that lean on the file.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Needs(BTreeMap<(String, u64), RangeInclusive<u64>>);

impl Needs {
    pub fn add(&mut self, file: String, lane: u64, commit: u64) {
        let commits = self.0.entry((file, lane)).or_insert(commit..=commit);
        *commits = commit.min(*commits.start())..=commit.max(*commits.end());
    }

    /// Each file with a lane, and the commits of that lane's steps that lean on it.
    pub fn ranges(&self) -> impl Iterator<Item = (&String, u64, &RangeInclusive<u64>)> {
        self.0.iter().map(|((file, lane), commits)| (file, *lane, commits))
    }

    /// Every file that a step leans on. A file is given once for each lane that needs it.
    pub fn files(&self) -> impl Iterator<Item = &String> {
        self.0.keys().map(|(file, _)| file)
    }

    /// The files that a listed step leans on.
    pub fn of<'a>(&'a self, entry: &'a Entry) -> impl Iterator<Item = &'a String> {
        self.ranges()
            .filter(|(_, lane, commits)| *lane == entry.lane && commits.contains(&entry.commit))
            .map(|(file, ..)| file)
    }

    pub fn retain_files(&mut self, keeps: impl Fn(&String) -> bool) {
        self.0.retain(|(file, _), _| keeps(file));
    }

    /// Forgets each range that none of these steps falls in.
    pub fn trim(&mut self, steps: &[Entry]) {
        let listed: BTreeSet<_> = steps.iter().map(|entry| (entry.lane, entry.commit)).collect();
        self.0.retain(|&(_, lane), commits| {
            listed.range((lane, *commits.start())..=(lane, *commits.end())).next().is_some()
        });
    }

    /// Chooses the lane for a new step that leans on `files`. In that lane, no step may come to
    /// fall in the range of a file that it does not lean on. Of the lanes that fit, the one in
    /// which the step shares the most ranges wins; if none fits, the step starts a new lane.
    pub fn lane_for(&self, commit: u64, files: &[String], steps: &[Entry]) -> u64 {
        let files: HashSet<_> = files.iter().collect();
        let mut nearest: Vec<_> =
            steps.iter().map(|entry| (entry.commit.abs_diff(commit), entry.lane)).collect();
        if nearest.len() > LANES_TRIED {
            nearest.select_nth_unstable(LANES_TRIED);
            nearest.truncate(LANES_TRIED);
        }
        let fitting = nearest.into_iter().filter_map(|(_, lane)| {
            let shared = self.ranges_shared(lane, commit, &files, steps)?;
            Some((shared, Reverse(lane)))
        });
        if let Some((_, Reverse(lane))) = fitting.max() {
            return lane;
        }
        let of_ranges = self.ranges().map(|(_, lane, _)| lane);
        let taken: HashSet<_> = steps.iter().map(|entry| entry.lane).chain(of_ranges).collect();
        (0..).find(|lane| !taken.contains(lane)).expect("only so many are taken")
    }

    /// How many of a lane's ranges a new step would join, or `None` if it does not fit the lane.
    fn ranges_shared(
        &self,
        lane: u64,
        commit: u64,
        files: &HashSet<&String>,
        steps: &[Entry],
    ) -> Option<usize> {
        let commits = || steps.iter().filter(|entry| entry.lane == lane).map(|entry| entry.commit);
        if commits().any(|other| other == commit) {
            return None;
        }
        let before = commits().filter(|&other| other < commit).max();
        let after = commits().filter(|&other| other > commit).min();
        let mut shared = 0;
        for (file, _, range) in self.ranges().filter(|(_, own, _)| *own == lane) {
            // To reach the new step, the range would have to grow over a step that lies between.
            let would_take_in_another = before.is_some_and(|before| before > *range.end())
                || after.is_some_and(|after| after < *range.start());
            match files.contains(file) {
                true if would_take_in_another => return None,
                true => shared += 1,
                false if range.contains(&commit) => return None,
                false => {}
            }
        }
        Some(shared)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use rand::prelude::*;

    use crate::NewStep;
    use crate::store::root::Root;

    fn put(root: &mut Root, commit: u64, needs: &[String]) {
        root.put(NewStep::new(commit).entry(String::new(), Vec::new(), commit), needs);
    }

    #[test]
    fn each_step_needs_exactly_what_it_was_listed_with() {
        let mut random = StdRng::seed_from_u64(1);
        for is_in_order in [true, false] {
            let mut commits: Vec<u64> = (0..150).collect();
            if !is_in_order {
                commits.shuffle(&mut random);
            }
            let mut root = Root::first();
            let mut expected = BTreeMap::new();
            for commit in commits {
                let files = (0..4).filter(|_| random.random()).map(|file: u8| file.to_string());
                let files: Vec<_> = files.collect();
                put(&mut root, commit, &files);
                expected.insert(commit, BTreeSet::from_iter(files));
                if random.random_ratio(1, 3) {
                    root.steps.remove(random.random_range(0..root.steps.len()));
                    root.trim_needs();
                }
                for entry in &root.steps {
                    let found: BTreeSet<_> = root.needs.of(entry).cloned().collect();
                    assert_eq!(found, expected[&entry.commit]);
                }
            }
        }
    }

    #[test]
    fn steps_that_lean_on_every_other_earlier_one_take_about_a_range_for_each_file() {
        let mut root = Root::first();
        for commit in 0..100 {
            let earlier = (commit % 2..commit).step_by(2).map(|file: u64| file.to_string());
            put(&mut root, commit, &earlier.collect::<Vec<_>>());
        }
        assert!(root.needs.ranges().count() < 105);
    }
}
