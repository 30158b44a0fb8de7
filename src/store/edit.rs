//! Changes to the list of steps that write no step.

use super::collect::Collector;
use super::log::{MOST_TRIES, Published, View};
use super::{Retention, Store, root};
use crate::error::{ErrorKind, Result, ensure};
use crate::wire::pb;

/// What [`Store::prune`] did, or what [`Store::plan_prune`] found that it would do.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PruneReport {
    /// The steps dropped.
    pub pruned: Vec<u64>,
    /// The steps left.
    pub kept: Vec<u64>,
    /// The number of files deleted, counting those that dead writers left.
    pub files: usize,
    /// Their size.
    pub bytes: u64,
}

/// # Changing the list of steps
///
/// Each of these waits for this handle's background saves, and is one atomic, durable commit.
impl Store {
    /// Drops the steps that the rules do not keep, and deletes the files that no step needs.
    ///
    /// It refuses if the newest root is damaged, if a step that would stay cannot be opened, or
    /// if the highest one does not verify: the steps to be dropped may be the only good ones.
    pub fn prune(&self, rules: &Retention) -> Result<PruneReport> {
        self.edit(false, |view, steps| self.apply(rules, view, steps))
    }

    /// As [`prune`](Self::prune), changing nothing.
    pub fn plan_prune(&self, rules: &Retention) -> Result<PruneReport> {
        self.edit(true, |view, steps| self.apply(rules, view, steps))
    }

    fn apply(
        &self,
        rules: &Retention,
        view: &View,
        steps: &mut Vec<pb::Step>,
    ) -> Result<Vec<pb::Step>> {
        if let Some((_, error)) = view.damaged.first() {
            return Err(error.clone().context(
                "nothing was pruned; leave this root in place, and the next save gets past it",
            ));
        }
        let dropped = self.engine.retain(rules, steps, None)?;
        if let Some(highest) = steps.last().filter(|_| !dropped.is_empty())
            && let Some(error) =
                self.engine.verify_step(highest, &self.engine.checking(), None)?.pop()
        {
            return Err(
                error.context(format!("nothing was pruned: step {} does not verify", highest.step))
            );
        }
        Ok(dropped)
    }

    /// Drops every step above `step`, so that training can go on from there.
    /// It refuses if `step` does not verify, or if a later step is pinned.
    pub fn rewind(&self, step: u64) -> Result<PruneReport> {
        self.edit(false, |view, steps| {
            let target = self.engine.expect_step(view, step)?;
            if let Some(error) =
                self.engine.verify_step(target, &self.engine.checking(), None)?.pop()
            {
                return Err(error.context(format!("cannot rewind to step {step}")));
            }
            unpinned(steps.split_off(steps.partition_point(|entry| entry.step <= step)))
        })
    }

    /// Drops one step, damaged or not, unless it is pinned.
    pub fn remove(&self, step: u64) -> Result<PruneReport> {
        self.edit(false, |view, steps| {
            self.engine.expect_step(view, step)?;
            unpinned(steps.extract_if(.., |entry| entry.step == step).collect())
        })
    }

    /// Sets whether a step is kept whatever the retention rules say.
    pub fn pin(&self, step: u64, pinned: bool) -> Result<()> {
        let pin = |view: &View, steps: &mut Vec<pb::Step>| {
            self.engine.expect_step(view, step)?;
            root::find(steps, step).into_iter().for_each(|at| steps[at].pinned = pinned);
            Ok(Vec::new())
        };
        self.edit(false, pin).map(drop)
    }

    /// `change` edits the list of steps, and returns those that it took out.
    fn edit(
        &self,
        dry_run: bool,
        change: impl Fn(&View, &mut Vec<pb::Step>) -> Result<Vec<pb::Step>>,
    ) -> Result<PruneReport> {
        self.wait()?;
        let log = &self.engine.log;
        for _ in 0..MOST_TRIES {
            let mut view = log.view()?;
            let mut steps = view.root.steps.clone();
            let dropped = match change(&view, &mut steps) {
                // The file may be missing because another process has just pruned its step.
                Err(error)
                    if error.kind() == ErrorKind::NotFound
                        && log.view()?.root.number != view.root.number =>
                {
                    continue;
                }
                other => other.map_err(|error| error.in_file(&log.path))?,
            };
            let numbers = |steps: &[pb::Step]| steps.iter().map(|entry| entry.step).collect();
            let pruned = numbers(&dropped);
            let kept = numbers(&steps);
            let is_same = |(a, b): (&pb::Step, &pb::Step)| a.pinned == b.pinned;
            if dry_run || dropped.is_empty() && steps.iter().zip(&view.root.steps).all(is_same) {
                view.root.steps = steps;
            } else if let Published::Yes(now) = log.publish(&view, steps)? {
                view = now;
            } else {
                continue;
            }
            let collected = Collector { log, dry_run, measures: true }.run(&view, &dropped)?;
            return Ok(PruneReport {
                pruned,
                kept,
                files: collected.files,
                bytes: collected.bytes,
            });
        }
        Err(log.contended())
    }
}

fn unpinned(dropped: Vec<pb::Step>) -> Result<Vec<pb::Step>> {
    for entry in &dropped {
        ensure!(!entry.pinned, InvalidInput, "step {} is pinned; unpin it first", entry.step);
    }
    Ok(dropped)
}
