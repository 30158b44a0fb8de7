//! Which steps to keep.

use super::entry::Entry;
use crate::base::error::{Result, ensure};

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
/// Pinned steps, the highest step and the one saved last always stay. A damaged step takes no
/// good one's place. After a run has gone back to an earlier step, the rules also keep what they
/// would if the steps that it left were not there.
///
/// ```
/// use parablob::{Goal, Retention};
///
/// let rules = Retention::new().last(3).every(1000).best("loss", Goal::Min, 1);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Retention {
    rules: Vec<Rule>,
    pub(super) keeps_finite: bool,
}

#[derive(Clone, Debug)]
enum Rule {
    Last(usize),
    Every(u64),
    Best(String, Goal, Tie, usize),
}

/// Which of two steps with one score is the better.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Tie {
    Higher,
    Lower,
}

/// The best step that is not known to be damaged, and of equals the earliest.
pub(super) fn best_of<'a>(steps: &'a [Entry], metric: &str, goal: Goal) -> Option<&'a Entry> {
    let rule = Rule::Best(metric.into(), goal, Tie::Lower, 1);
    let good = steps.iter().filter(|entry| !entry.is_damaged && rule.rank(entry).is_some());
    good.max_by_key(|entry| rule.rank(entry))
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

    /// Keeps the `count` best steps by a metric. NaN never wins. Trainers disagree on which step
    /// wins a tie, so both the highest and the lowest steps that would are kept.
    /// While no step has the metric, nothing is pruned: the name may be misspelt.
    pub fn best(self, metric: impl Into<String>, goal: Goal, count: usize) -> Self {
        let metric = metric.into();
        let rule = |tie| Rule::Best(metric.clone(), goal, tie, count);
        self.with(rule(Tie::Higher)).with(rule(Tie::Lower))
    }

    /// Also keeps the last step from before any blob gained NaN or infinity, so that a run which
    /// has diverged cannot push it out. Alone, this drops nothing. Each step is read back once.
    pub fn last_finite(mut self) -> Self {
        self.keeps_finite = true;
        self
    }

    pub(super) fn keeps_all(&self) -> bool {
        self.rules.is_empty()
    }

    fn with(mut self, rule: Rule) -> Self {
        self.rules.push(rule);
        self
    }

    /// What a step must reach to stay, given the listed steps in ascending order.
    pub(super) fn judge<'a>(&'a self, steps: &'a [Entry]) -> Result<Verdict<'a>> {
        for rule in &self.rules {
            if let Rule::Best(name, ..) = rule {
                let is_known = steps.iter().any(|entry| entry.info.metrics.contains_key(name));
                ensure!(steps.is_empty() || is_known, Missing, "no step has the metric \"{name}\"");
            }
        }
        let mut commits: Vec<_> =
            steps.iter().map(|entry| (entry.commit, entry.number())).collect();
        commits.sort_unstable();
        for at in (1..commits.len()).rev() {
            commits[at - 1].1 = commits[at - 1].1.min(commits[at].1);
        }
        let mut verdict =
            Verdict { rules: &self.rules, commits, bars: Vec::new(), counted: Vec::new() };
        for branch_only in [false, true] {
            let counts =
                |entry: &&Entry| !entry.is_damaged && (!branch_only || verdict.is_on_branch(entry));
            let good: Vec<_> = steps.iter().filter(counts).collect();
            for rule in self.rules.iter().chain([&Rule::Last(1)]) {
                let (Rule::Last(count) | Rule::Best(.., count)) = *rule else { continue };
                let mut ranked: Vec<_> =
                    good.iter().filter_map(|&entry| Some((rule.rank(entry)?, entry))).collect();
                ranked.sort_unstable_by_key(|(rank, _)| std::cmp::Reverse(*rank));
                ranked.truncate(count);
                verdict.counted.extend(ranked.iter().map(|(_, entry)| entry.number()));
                if count > 0 {
                    let lowest = ranked.get(count - 1).map(|(rank, _)| *rank);
                    verdict.bars.push(Bar { rule, branch_only, lowest });
                }
            }
        }
        verdict.counted.sort_unstable();
        verdict.counted.dedup();
        Ok(verdict)
    }
}

/// A score and then the step's number. The greater is the one to keep.
type Rank = (i64, u64);

impl Rule {
    fn rank(&self, entry: &Entry) -> Option<Rank> {
        let Self::Best(name, goal, tie, _) = self else { return Some((0, entry.number())) };
        let value = *entry.info.metrics.get(name).filter(|value| !value.is_nan())?;
        // Adding zero makes the two zeros one.
        let bits = (if *goal == Goal::Min { -value } else { value } + 0.0).to_bits() as i64;
        // The order of `f64::total_cmp`.
        let score = if bits < 0 { bits ^ i64::MAX } else { bits };
        Some((score, if *tie == Tie::Higher { entry.number() } else { !entry.number() }))
    }
}

struct Bar<'a> {
    rule: &'a Rule,
    branch_only: bool,
    /// `None` while there are fewer good steps than the rule keeps.
    lowest: Option<Rank>,
}

/// The rules, applied to one list of steps. It can judge a step that is not in the list, too.
pub(super) struct Verdict<'a> {
    rules: &'a [Rule],
    /// Each commit in order, with the lowest step that it or a later one saved.
    commits: Vec<(u64, u64)>,
    bars: Vec<Bar<'a>>,
    /// The steps that are taken to be good, and in whose favour others go.
    pub counted: Vec<u64>,
}

impl Verdict<'_> {
    fn later_commits(&self, entry: &Entry) -> Option<&(u64, u64)> {
        self.commits.get(self.commits.partition_point(|(commit, _)| *commit <= entry.commit))
    }

    /// A run has left a step if it has since saved a lower one.
    fn is_on_branch(&self, entry: &Entry) -> bool {
        self.later_commits(entry).is_none_or(|(_, lowest)| *lowest >= entry.number())
    }

    pub fn keeps(&self, entry: &Entry) -> bool {
        let is_multiple = |rule: &Rule| matches!(rule, Rule::Every(interval) if entry.number().is_multiple_of(*interval));
        let clears = |bar: &Bar<'_>| {
            bar.rule.rank(entry).is_some_and(|rank| Some(rank) >= bar.lowest)
                && (!bar.branch_only || self.is_on_branch(entry))
        };
        self.rules.is_empty()
            || entry.info.pinned
            || self.later_commits(entry).is_none()
            || self.rules.iter().any(is_multiple)
            || self.bars.iter().any(clears)
    }
}
