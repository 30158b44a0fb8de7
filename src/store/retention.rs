//! Which steps to keep.

use super::root;
use crate::error::{Result, ensure};
use crate::wire::pb;

/// Which end of a metric is the good one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Goal {
    /// Lower is better, as for a loss.
    Min,
    /// Higher is better, as for an accuracy.
    Max,
}

/// Rules for keeping steps. A step stays if any rule keeps it; with no rules, all stay.
///
/// Pinned steps, the highest step and the one saved last always stay.
///
/// ```
/// use parablob::{Goal, Retention};
///
/// let rules = Retention::new().last(3).every(1000).best("loss", Goal::Min, 1);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Retention(Vec<Rule>);

#[derive(Clone, Debug)]
enum Rule {
    Last(usize),
    Every(u64),
    Best(String, Goal, usize),
}

impl Retention {
    /// No rules.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps the `count` highest steps.
    pub fn last(self, count: usize) -> Self {
        self.with(Rule::Last(count))
    }

    /// Keeps the steps whose number is a multiple of `interval`.
    pub fn every(self, interval: u64) -> Self {
        self.with(Rule::Every(interval))
    }

    /// Keeps the `count` best steps by a metric. The higher step wins a tie, and NaN never wins.
    /// While no step has the metric, nothing is pruned: the name may be misspelt.
    pub fn best(self, metric: impl Into<String>, goal: Goal, count: usize) -> Self {
        self.with(Rule::Best(metric.into(), goal, count))
    }

    fn with(mut self, rule: Rule) -> Self {
        self.0.push(rule);
        self
    }

    /// For each step, whether it stays.
    pub(super) fn keeps(&self, steps: &[pb::Step]) -> Result<Vec<bool>> {
        let newest = root::newest_commit(steps).map(|entry| entry.step);
        let always =
            |entry: &pb::Step| self.0.is_empty() || entry.pinned || Some(entry.step) == newest;
        let mut keeps: Vec<_> = steps.iter().map(always).collect();
        for rule in self.0.iter().chain([&Rule::Last(1)]) {
            let all = (0..steps.len()).rev();
            let chosen: Vec<_> = match rule {
                Rule::Last(count) => all.take(*count).collect(),
                Rule::Every(interval) => {
                    all.filter(|&at| steps[at].step.is_multiple_of(*interval)).collect()
                }
                Rule::Best(name, goal, count) => {
                    let metric =
                        |at: usize| steps[at].metrics.iter().find(|metric| metric.name == *name);
                    let mut scored: Vec<_> =
                        all.filter_map(|at| Some((at, metric(at)?.value))).collect();
                    ensure!(
                        steps.is_empty() || !scored.is_empty(),
                        Missing,
                        "no step has the metric \"{name}\""
                    );
                    scored.retain(|(_, value)| !value.is_nan());
                    scored.sort_by(|a, b| {
                        if *goal == Goal::Min { a.1.total_cmp(&b.1) } else { b.1.total_cmp(&a.1) }
                    });
                    scored.into_iter().take(*count).map(|(at, _)| at).collect()
                }
            };
            chosen.into_iter().for_each(|at| keeps[at] = true);
        }
        Ok(keeps)
    }
}
