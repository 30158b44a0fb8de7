//! Applying the retention rules to a run's folders.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use super::{contents, folder_of, moves, numbered};
use crate::base::error::Result;
use crate::base::warning::{Warning, warning};
use crate::store::{Retention, before_divergence};

/// Removes the steps up to `newest` that no rule keeps. The new step is safe by now, so a failure
/// here is only a warning.
pub(super) fn prune(run: &Path, newest: u64, rules: &Retention) -> Vec<Warning> {
    let warnings = try_to_prune(run, newest, rules).unwrap_or_else(|error| {
        vec![warning!(NotPruned, "older steps could not be removed: {error}")]
    });
    warnings.into_iter().map(|each| each.context(run.display())).collect()
}

fn try_to_prune(run: &Path, newest: u64, rules: &Retention) -> Result<Vec<Warning>> {
    if rules.keeps_all() {
        return Ok(Vec::new());
    }
    let mut steps = Vec::new();
    for step in numbered(run)?.into_iter().filter(|&step| step <= newest) {
        let is_damaged = match contents::check_names(&folder_of(run, step)) {
            Err(error) if error.is_loss() => true,
            checked => checked.map(|_| false)?,
        };
        steps.push((step, is_damaged));
    }
    let mut dropped = rules.dropped(&steps)?;
    // People delete the optimizers of older steps to save room, which makes those steps count as
    // damaged. Such a step still goes when the rules would drop it if it were whole.
    let as_if_whole =
        rules.dropped(&Vec::from_iter(steps.iter().map(|&(step, _)| (step, false))))?;
    dropped.extend(as_if_whole.into_iter().filter(|&step| steps.contains(&(step, true))));
    dropped.sort_unstable();
    dropped.dedup();
    let mut finite = BTreeMap::new();
    if rules.keeps_finite() && !dropped.is_empty() {
        finite = last_finite(run, newest, &steps)?;
    }
    let mut warnings = Vec::new();
    for step in dropped {
        match finite.remove(&step) {
            Some(reason) => warnings.push(reason),
            None => moves::remove_step(run, step)?,
        }
    }
    Ok(warnings)
}

fn last_finite(run: &Path, newest: u64, steps: &[(u64, bool)]) -> Result<BTreeMap<u64, Warning>> {
    let suspects = contents::non_finite(&folder_of(run, newest))?;
    if suspects.is_empty() {
        return Ok(BTreeMap::new());
    }
    let mut counted = Vec::new();
    for &(step, _) in steps.iter().filter(|(_, is_damaged)| !is_damaged) {
        let mut counts = match contents::non_finite(&folder_of(run, step)) {
            Err(error) if error.is_loss() => continue,
            counts => counts?,
        };
        for name in suspects.keys() {
            counts.entry(name.clone()).or_default();
        }
        counted.push((step, Arc::new(counts)));
    }
    Ok(before_divergence(&counted))
}
