//! Changes to the list of steps that write no step.

use prost::Message;

use super::change::{Check, RootChange};
use super::engine::Engine;
use super::entry::Entry;
use super::log::{MOST_TRIES, Published};
use super::{Retention, Store};
use crate::base::error::{Error, Result, ensure};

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
/// They need no room on the disk.
///
/// They fail with [`Missing`](crate::ErrorKind::Missing) for a step that is not listed,
/// [`InvalidInput`](crate::ErrorKind::InvalidInput) for one that is pinned and would go, and as
/// [reading](crate::ErrorKind#reading) and [writing](crate::ErrorKind#writing) do.
impl Store {
    /// Drops the steps that the rules do not keep, and deletes the files that no step needs.
    /// The steps that the rules count are verified first, and damaged ones do not count.
    ///
    /// It refuses if the newest root is damaged, a listed file is missing, the folder holds two
    /// runs, or the highest step does not verify: the steps to be dropped may be the only good ones.
    pub fn prune(&self, rules: &Retention) -> Result<PruneReport> {
        self.prune_or_plan(false, rules)
    }

    /// As [`prune`](Self::prune), changing nothing.
    pub fn plan_prune(&self, rules: &Retention) -> Result<PruneReport> {
        self.prune_or_plan(true, rules)
    }

    fn prune_or_plan(&self, dry_run: bool, rules: &Retention) -> Result<PruneReport> {
        self.wait()?;
        let engine = &self.engine;
        let retain = |change: &mut RootChange<'_>| {
            engine.expect_no_doubt(change.view)?;
            let selection = rules.select(&change.view.root.steps)?;
            let drops_any = !change.view.root.steps.iter().all(|entry| selection.keeps(entry));
            change.apply_rules(rules, Check::EveryByte)?;
            match change.next.latest().filter(|highest| drops_any && highest.is_damaged) {
                Some(highest) => engine.expect_whole(highest).map_err(|error| {
                    error.context(format!("step {} does not verify", highest.number()))
                }),
                None => Ok(()),
            }
        };
        engine.edit(dry_run, rules, |change| {
            retain(change).map_err(|error| error.context("nothing was pruned"))
        })
    }

    /// Drops every step above `step`, set aside or not, and makes `step` the latest.
    /// It refuses if `step` does not verify, or if a later step is pinned.
    pub fn rewind(&self, step: u64) -> Result<PruneReport> {
        self.edit_step(step, |change, at| {
            let target = self.engine.expect_whole(&change.next.steps[at]);
            target.map_err(|error| error.context(format!("cannot rewind to step {step}")))?;
            change.next.steps[at].info.set_aside = false;
            change.removed = change.next.steps.split_off(at + 1);
            Ok(())
        })
    }

    /// Drops one step, damaged or not, unless it is pinned. A mirror can drop a step that it
    /// [holds](super::CopyReport::held), and still take further copies.
    pub fn remove(&self, step: u64) -> Result<PruneReport> {
        self.wait()?;
        let held = self.engine.edit_held(step, |steps, at| expect_unpinned(&steps.remove(at)))?;
        if let Some(report) = held {
            return Ok(report);
        }
        self.edit_step(step, |change, at| {
            change.removed.push(change.next.steps.remove(at));
            Ok(())
        })
    }

    /// Sets whether a step is kept whatever the retention rules say.
    pub fn pin(&self, step: u64, pinned: bool) -> Result<()> {
        self.wait()?;
        let pin = |steps: &mut Vec<Entry>, at: usize| {
            steps[at].info.pinned = pinned;
            Ok(())
        };
        if self.engine.edit_held(step, pin)?.is_none() {
            self.edit_step(step, |change, at| pin(&mut change.next.steps, at))?;
        }
        Ok(())
    }

    /// Adds metrics to a step, or replaces those of the same names. The rules apply at the next
    /// save.
    pub fn set_metrics(
        &self,
        step: u64,
        metrics: impl IntoIterator<Item = (impl Into<String>, f64)>,
    ) -> Result<()> {
        let metrics = Vec::from_iter(metrics.into_iter().map(|(name, value)| (name.into(), value)));
        let set = |change: &mut RootChange<'_>, at: usize| {
            change.next.steps[at].info.metrics.extend(metrics.iter().cloned());
            Ok(())
        };
        self.edit_step(step, set).map(drop)
    }

    /// Commits a change to one listed step. `edit` is given that step's position in the list.
    fn edit_step(
        &self,
        step: u64,
        edit: impl Fn(&mut RootChange<'_>, usize) -> Result<()>,
    ) -> Result<PruneReport> {
        self.wait()?;
        self.engine.edit(false, &Retention::new(), |change| {
            self.engine.log.expect_step(&change.next, step)?;
            edit(change, change.next.position(step).expect("it is listed"))?;
            change.removed.iter().try_for_each(expect_unpinned)
        })
    }
}

fn expect_unpinned(entry: &Entry) -> Result<()> {
    ensure!(!entry.info.pinned, InvalidInput, "step {} is pinned; unpin it first", entry.number());
    Ok(())
}

/// Entries are compared as bytes, since a metric that is NaN does not equal itself. `is_held` is left
/// out: the next root of a mirror clears it, and that alone is no reason to make the mirror a fork.
fn are_the_same(these: &[Entry], those: &[Entry]) -> bool {
    let bytes =
        |entry: &Entry| Entry { is_held: false, ..entry.clone() }.to_message().encode_to_vec();
    these.iter().map(bytes).eq(those.iter().map(bytes))
}

impl Engine {
    fn expect_whole(&self, entry: &Entry) -> Result<()> {
        self.verify_step(entry, &self.log.checking())?.pop().map_or(Ok(()), Err)
    }

    /// Commits what `edit` does to the list of steps, and deletes the files that this frees.
    /// `rules` decide which strays stay. `edit` runs again whenever another writer commits first.
    pub fn edit(
        &self,
        dry_run: bool,
        rules: &Retention,
        edit: impl Fn(&mut RootChange<'_>) -> Result<()>,
    ) -> Result<PruneReport> {
        let log = &self.log;
        for _ in 0..MOST_TRIES {
            let view = log.view()?;
            let mut change = RootChange::new(self, &view);
            change.spare_what_damaged_roots_may_list(None);
            let prepared = edit(&mut change).and_then(|()| match self.doubt(&view)? {
                Some(_) => Ok(()),
                None => change.condemn(rules, None),
            });
            match prepared {
                // A file may be missing because another process has just pruned its step.
                Err(error) if error.is_loss() && log.has_moved_on(&view)? => continue,
                other => other.map_err(|error: Error| error.in_file(&log.path))?,
            }
            let numbers = |steps: &[Entry]| steps.iter().map(Entry::number).collect();
            let report = PruneReport {
                pruned: numbers(&change.removed),
                kept: numbers(&change.next.steps),
                files: change.files_to_delete().count(),
                bytes: change.files_to_delete().map(|name| log.size_of(name)).sum(),
            };
            if dry_run || !view.is_of_a_store() {
                return Ok(report);
            }
            change.sweep_temporaries();
            if report.files == 0 && are_the_same(&change.next.steps, &view.root.steps) {
                // No commit is needed, but old roots may still go. The newest root may be another
                // writer's and not yet durable, so it is synced first.
                log.directory.sync()?;
                change.delete_files(view.root.number)?;
                return Ok(report);
            }
            if change.publish()? == Published::Yes {
                change.delete_files(change.next.number)?;
                return Ok(report);
            }
        }
        Err(log.contended())
    }
}
