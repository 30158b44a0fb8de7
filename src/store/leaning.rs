//! Choosing the earlier step that a save leans on.
//!
//! One bad file must not take both of the two newest steps. So a save avoids the files of the step
//! that will be its neighbour in the list, and leans on the step before that one.

use std::cmp::Reverse;
use std::collections::HashSet;

use super::NewStep;
use super::engine::Engine;
use super::entry::Entry;
use super::log::View;
use crate::format::{History, ReadBack, Sharing};

/// The *base* is the step that a save compares its chunks with. It is one of this many steps that
/// were saved last.
const BASES_TRIED: usize = 4;

impl Engine {
    /// The files that `step` must not lean on: those of the highest step, and of the one saved
    /// last, among the good steps that its save leaves on the run's branch.
    ///
    /// With deltas there are none, since the user has asked for each step to lean on the last.
    pub fn files_to_avoid<'v>(&self, view: &'v View, step: &NewStep) -> HashSet<&'v str> {
        let mut avoided = HashSet::new();
        if self.options.makes_deltas() {
            return avoided;
        }
        let rules = self.rules_for(step);
        let mut next = view.root.clone();
        for entry in &mut next.steps {
            entry.is_damaged = self.is_damaged(entry);
        }
        self.begin_branch(step.step, &mut next);
        let as_given = step.entry(String::new(), Vec::new(), view.next_number());
        // Which steps stay depends on the new step's metrics, and those may be given only with the
        // commit or after it. So both cases are tried: the metrics as they are, and a new best.
        let mut as_the_best = as_given.clone();
        for (metric, value) in rules.unbeatable_metrics() {
            as_the_best.info.metrics.entry(metric.into()).or_insert(value);
        }
        for entry in [as_given, as_the_best] {
            next.put(entry, &[]);
            // Rules that cannot be applied, as when no step has their metric, keep every step.
            let selection = rules.select(&next.steps).ok();
            let mut staying: Vec<_> = next.on_branch().collect();
            staying.retain(|other| {
                other.number() != step.step
                    && !other.is_damaged
                    && selection.as_ref().is_none_or(|selection| selection.keeps(other))
            });
            let saved_last = staying.iter().max_by_key(|other| other.commit);
            for neighbour in staying.last().into_iter().chain(saved_last) {
                let listed = view.root.step(neighbour.number()).expect("it was there before");
                avoided.extend(view.root.files_of(listed).map(String::as_str));
            }
        }
        avoided
    }

    /// The chunks of an earlier step that a save of `step` may reuse or take deltas from. `file_of`
    /// picks the file of that step whose index is read.
    pub fn history(
        &self,
        view: &View,
        step: &NewStep,
        file_of: impl Fn(&Entry) -> String,
    ) -> Option<History> {
        let options = &self.options;
        // If the newest root is damaged, the view's older root may list files that are being
        // deleted.
        if !(options.reuse || options.makes_deltas()) || !view.damaged.is_empty() {
            return None;
        }
        let avoided = self.files_to_avoid(view, step);
        let base = self.base(view, &avoided)?;
        let rules = self.rules_for(step);
        let entry = step.entry(String::new(), Vec::new(), view.next_number());
        let read_back = match options.verify_reused {
            _ if self.must_read_back(view, base, step.step) => ReadBack::All,
            Some(true) => ReadBack::All,
            Some(false) => ReadBack::Nothing,
            None if !self.log.directory.is_local() => ReadBack::Nothing,
            // With no neighbour in other files, a fault that is met late could take the whole run.
            None if avoided.is_empty() => ReadBack::All,
            // Such a step outlives its neighbours, and nothing later would heal it.
            None if entry.info.pinned || rules.singles_out(&entry, &view.root.steps) => {
                ReadBack::All
            }
            None => ReadBack::InTurns(self.patrol.clone()),
        };
        let sharing = Sharing {
            reuse: options.reuse,
            read_back,
            deltas: if options.delta { options.max_deltas } else { 0 },
            kept_steps: rules.most_kept(),
        };
        let (file, state) = self.log.open_file(&file_of(base)).ok()?;
        let listed: HashSet<_> =
            view.root.steps.iter().flat_map(Entry::own_files).map(String::as_str).collect();
        let is_live = |name: &str| listed.contains(name);
        let is_avoided = |name: &str| avoided.contains(name);
        Some(History::new(file, &state, sharing, self.recent.clone(), is_live, is_avoided))
    }

    /// Chooses the base: the last good step that needs none of the avoided files, or failing that,
    /// the last that has at least one other file.
    fn base<'v>(&self, view: &'v View, avoided: &HashSet<&str>) -> Option<&'v Entry> {
        let mut good: Vec<_> =
            view.root.steps.iter().filter(|entry| !self.is_damaged(entry)).collect();
        good.sort_by_key(|entry| Reverse(entry.commit));
        good.truncate(BASES_TRIED);
        let is_usable = |name: &String| !avoided.contains(&name[..]);
        let wholly = good.iter().find(|entry| view.root.files_of(entry).all(is_usable));
        wholly
            .or_else(|| good.iter().find(|entry| view.root.files_of(entry).any(is_usable)))
            .copied()
    }

    /// Whether there is reason to fear damage in `base`, so that its chunks are read back before
    /// they are reused, whatever the options say.
    fn must_read_back(&self, view: &View, base: &Entry, step: u64) -> bool {
        let root = &view.root;
        let base_files: HashSet<_> = root.files_of(base).collect();
        let shares_a_file = |entry| root.files_of(entry).any(|name| base_files.contains(name));
        // A run that goes back may well have found something wrong with what it left.
        let has_gone_back =
            base.info.set_aside || root.latest().is_some_and(|latest| step <= latest.number());
        has_gone_back || root.steps.iter().filter(|entry| self.is_damaged(entry)).any(shares_a_file)
    }
}
