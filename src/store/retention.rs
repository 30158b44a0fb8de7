//! Which steps to keep.

use std::collections::HashSet;

use super::entry::Entry;
use crate::base::error::{Result, ensure};
use crate::base::wire::pb;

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
/// Pinned steps, steps that are [set aside](crate::Step::set_aside), the highest step and the one
/// saved last always stay. So does [the last finite one](Self::keep_finite). A damaged step takes
/// no good one's place. Where a lower step was saved after a higher one that was not set aside,
/// the rules also keep what they would if the higher were not there.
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
    /// `None` if the user has not said. The rules that these are joined to then decide, or the
    /// default.
    keeps_finite: Option<bool>,
}

#[derive(Clone, Debug)]
enum Rule {
    Last(usize),
    Limit(usize),
    Every(u64),
    Step(u64),
    Best(String, Goal, Tie, usize),
}

/// Which of two steps with one score is the better.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Tie {
    Higher,
    Lower,
}

/// The best step on the run's branch that is not known to be damaged, and of equals the earliest.
pub(super) fn best_of<'a>(steps: &'a [Entry], metric: &str, goal: Goal) -> Option<&'a Entry> {
    let rule = Rule::Best(metric.into(), goal, Tie::Lower, 1);
    let good = steps.iter().filter(|entry| !entry.is_damaged && !entry.info.set_aside);
    good.filter(|entry| rule.rank(entry).is_some()).max_by_key(|entry| rule.rank(entry))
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

    /// Keeps the highest steps until there are `count`, together with those that [`keep`](Self::keep)
    /// and [`best`](Self::best) rules keep. This is Hugging Face's `save_total_limit`.
    ///
    /// The highest step stays even if that makes one more. Pinned steps, steps that are set aside
    /// and the last finite one are not counted.
    pub fn limit(self, count: usize) -> Self {
        self.with(Rule::Limit(count))
    }

    /// Also keeps the step with this number. Alone, this drops nothing.
    pub fn keep(self, step: u64) -> Self {
        self.with(Rule::Step(step))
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

    /// Whether the last step from before a blob gained NaN or infinity stays, so that a run which
    /// has diverged cannot push it out. Default: true.
    ///
    /// Values that were not finite from the first step on, as in a mask, are no gain. Where blobs
    /// gain them at different steps, the first three such steps stay. A save counts as it hashes,
    /// so no value is read back, except from steps that release 1.1 or earlier saved.
    pub fn keep_finite(mut self, keep: bool) -> Self {
        self.keeps_finite = Some(keep);
        self
    }

    pub(crate) fn keeps_finite(&self) -> bool {
        self.keeps_finite.unwrap_or(true)
    }

    pub(crate) fn keeps_all(&self) -> bool {
        self.rules.iter().all(|rule| matches!(rule, Rule::Step(_)))
    }

    /// These rules and `other` together. On keeping the last finite step, `other` has the last word.
    pub(super) fn joined(mut self, other: &Self) -> Self {
        self.rules.extend(other.rules.iter().cloned());
        self.keeps_finite = other.keeps_finite.or(self.keeps_finite);
        self
    }

    /// About how many steps stay in a long run, which is `usize::MAX` if there is no bound.
    pub(super) fn most_kept(&self) -> usize {
        if self.keeps_all() {
            return usize::MAX;
        }
        let mut highest = 1;
        let mut best = 0usize;
        let mut limit = 0;
        for rule in &self.rules {
            match *rule {
                Rule::Every(_) => return usize::MAX,
                Rule::Last(count) => highest = highest.max(count),
                Rule::Limit(count) => limit = limit.max(count),
                Rule::Best(_, _, Tie::Lower, count) => best = best.saturating_add(count),
                Rule::Best(..) | Rule::Step(_) => {}
            }
        }
        best.saturating_add(highest).max(limit)
    }

    /// For each metric that a rule goes by, a value that no other beats.
    pub(super) fn unbeatable_metrics(&self) -> impl Iterator<Item = (&str, f64)> {
        self.rules.iter().filter_map(|rule| match rule {
            Rule::Best(name, Goal::Min, ..) => Some((name.as_str(), f64::NEG_INFINITY)),
            Rule::Best(name, Goal::Max, ..) => Some((name.as_str(), f64::INFINITY)),
            _ => None,
        })
    }

    /// Whether a rule picks this new step out from among its neighbours, and so may keep it for long.
    pub(super) fn singles_out(&self, new: &Entry, steps: &[Entry]) -> bool {
        self.rules.iter().any(|rule| match *rule {
            Rule::Last(_) | Rule::Limit(_) => false,
            Rule::Every(interval) => new.number().is_multiple_of(interval),
            Rule::Step(step) => new.number() == step,
            Rule::Best(.., count) => {
                let rivals =
                    steps.iter().filter(|entry| !entry.is_damaged && !entry.info.set_aside);
                let better = rivals.filter(|entry| rule.rank(entry) > rule.rank(new));
                rule.rank(new).is_some() && better.count() < count
            }
        })
    }

    fn with(mut self, rule: Rule) -> Self {
        self.rules.push(rule);
        self
    }

    /// The steps that no rule keeps, among those of a run that is no store. Each is given as its
    /// number and whether it is damaged, in ascending order.
    pub(crate) fn dropped(&self, steps: &[(u64, bool)]) -> Result<Vec<u64>> {
        let entry = |&(step, damaged): &(u64, bool)| {
            Entry::from_message(pb::Step { step, commit: step, damaged, ..Default::default() })
        };
        let entries = Vec::from_iter(steps.iter().map(entry));
        let selection = self.select(&entries)?;
        Ok(entries.iter().filter(|entry| !selection.keeps(entry)).map(Entry::number).collect())
    }

    /// Applies the rules to the listed steps, which are in ascending order.
    pub(super) fn select<'a>(&'a self, steps: &'a [Entry]) -> Result<Selection<'a>> {
        for rule in &self.rules {
            if let Rule::Best(name, ..) = rule {
                let is_known = steps.iter().any(|entry| entry.info.metrics.contains_key(name));
                ensure!(steps.is_empty() || is_known, Missing, "no step has the metric \"{name}\"");
            }
        }
        let steps: Vec<_> = steps.iter().filter(|entry| !entry.info.set_aside).collect();
        let mut commits: Vec<_> =
            steps.iter().map(|entry| (entry.commit, entry.number())).collect();
        commits.sort_unstable();
        // Going backwards, each commit's step becomes the lowest that it or a later commit saved.
        // `is_overtaken` then needs only one lookup.
        let mut lowest_since = u64::MAX;
        for (_, step) in commits.iter_mut().rev() {
            lowest_since = lowest_since.min(*step);
            *step = lowest_since;
        }
        let mut selection =
            Selection { retention: self, commits, thresholds: Vec::new(), counted: Vec::new() };
        // Nobody can tell whether the run still wants its overtaken steps. So the rules are applied
        // both with and without them, and a step stays if either keeps it.
        for without_overtaken in [false, true] {
            let mut good = steps.clone();
            good.retain(|entry| !entry.is_damaged);
            good.retain(|entry| !(without_overtaken && selection.is_overtaken(entry)));
            selection.set_thresholds(&good, without_overtaken);
        }
        selection.counted.sort_unstable();
        selection.counted.dedup();
        Ok(selection)
    }
}

/// How much a rule wants a step: a score, and then the step's number to break ties. The step with
/// the greater rank is the one to keep.
type Rank = (i64, u64);

impl Rule {
    /// Returns `None` for a step that the rule cannot keep, since its metric is missing or NaN.
    fn rank(&self, entry: &Entry) -> Option<Rank> {
        let Self::Best(name, goal, tie, _) = self else { return Some((0, entry.number())) };
        let value = *entry.info.metrics.get(name).filter(|value| !value.is_nan())?;
        // Adding 0.0 turns -0.0 into 0.0, so that the two tie.
        let bits = (if *goal == Goal::Min { -value } else { value } + 0.0).to_bits() as i64;
        // Flipping a negative number's other bits makes integers sort as the floats do.
        let score = if bits < 0 { bits ^ i64::MAX } else { bits };
        Some((score, if *tie == Tie::Higher { entry.number() } else { !entry.number() }))
    }
}

/// The rank that a step must reach for one rule to keep it.
struct Threshold<'a> {
    rule: &'a Rule,
    /// Whether the [overtaken](Selection::is_overtaken) steps were left out when this threshold was
    /// set. If so, it keeps none of them.
    without_overtaken: bool,
    /// `None` while there are fewer good steps than the rule keeps.
    lowest: Option<Rank>,
}

/// The rules, applied to one list of steps. It holds thresholds and not a set of steps, so it can
/// also say whether a stray would stay if it were listed.
pub(super) struct Selection<'a> {
    retention: &'a Retention,
    /// Each commit in order, with the lowest step that it or a later one saved.
    commits: Vec<(u64, u64)>,
    thresholds: Vec<Threshold<'a>>,
    /// The steps that the rules rely on being good. They are checked before other steps are dropped
    /// in their favour.
    pub counted: Vec<u64>,
}

impl<'a> Selection<'a> {
    fn set_thresholds(&mut self, good: &[&Entry], without_overtaken: bool) {
        let rules = &self.retention.rules;
        // The steps that count toward a limit before the highest ones do.
        let mut reserved = HashSet::new();
        // The highest good step stays whatever the rules are.
        for rule in rules.iter().chain([&Rule::Last(1)]) {
            match *rule {
                Rule::Last(count) => {
                    self.set_threshold(rule, count, good, without_overtaken);
                }
                Rule::Best(.., count) => {
                    reserved.extend(self.set_threshold(rule, count, good, without_overtaken));
                }
                Rule::Step(step) => {
                    reserved.insert(step);
                }
                Rule::Limit(_) | Rule::Every(_) => {}
            }
        }
        let unpinned = good.iter().copied().filter(|entry| !entry.info.pinned);
        let (reserved, others): (Vec<_>, Vec<_>) =
            unpinned.partition(|entry| reserved.contains(&entry.number()));
        for rule in rules {
            if let Rule::Limit(count) = *rule {
                self.counted.extend(reserved.iter().map(|entry| entry.number()));
                self.set_threshold(
                    rule,
                    count.saturating_sub(reserved.len()),
                    &others,
                    without_overtaken,
                );
            }
        }
    }

    /// Lets a rule keep the `count` steps that it ranks highest, and returns their numbers.
    fn set_threshold(
        &mut self,
        rule: &'a Rule,
        count: usize,
        steps: &[&Entry],
        without_overtaken: bool,
    ) -> Vec<u64> {
        let mut ranked: Vec<_> =
            steps.iter().filter_map(|entry| Some((rule.rank(entry)?, entry.number()))).collect();
        ranked.sort_unstable_by_key(|(rank, _)| std::cmp::Reverse(*rank));
        ranked.truncate(count);
        if count > 0 {
            let lowest = ranked.get(count - 1).map(|(rank, _)| *rank);
            self.thresholds.push(Threshold { rule, without_overtaken, lowest });
        }
        let numbers: Vec<_> = ranked.into_iter().map(|(_, step)| step).collect();
        self.counted.extend(&numbers);
        numbers
    }

    /// The lowest step that was saved after this one, or `None` if this one was saved last.
    fn lowest_saved_after(&self, entry: &Entry) -> Option<u64> {
        let next = self.commits.partition_point(|(commit, _)| *commit <= entry.commit);
        self.commits.get(next).map(|(_, lowest)| *lowest)
    }

    /// Whether a lower step has been saved since. The run may then have gone back without a load
    /// that the store saw, or may only have filled in an old step.
    fn is_overtaken(&self, entry: &Entry) -> bool {
        self.lowest_saved_after(entry).is_some_and(|lowest| lowest < entry.number())
    }

    pub fn keeps(&self, entry: &Entry) -> bool {
        let names_it = |rule: &Rule| match *rule {
            Rule::Every(interval) => entry.number().is_multiple_of(interval),
            Rule::Step(step) => entry.number() == step,
            _ => false,
        };
        let clears = |threshold: &Threshold<'_>| {
            threshold.rule.rank(entry).is_some_and(|rank| Some(rank) >= threshold.lowest)
                && !(threshold.without_overtaken && self.is_overtaken(entry))
        };
        self.retention.keeps_all()
            || entry.info.pinned
            || entry.info.set_aside
            || self.lowest_saved_after(entry).is_none()
            || self.retention.rules.iter().any(names_it)
            || self.thresholds.iter().any(clears)
    }
}
