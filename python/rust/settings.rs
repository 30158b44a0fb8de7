//! The dicts of choices that `_settings.py` has checked.

use std::collections::BTreeMap;

use parablob::{ErrorKind, Goal, NewStep, Retention, StoreOptions};
use pyo3::prelude::*;

use crate::errors::exception;
use crate::from_python::ChosenLimits;

pub fn goal(end: &str) -> PyResult<Goal> {
    match end {
        "min" => Ok(Goal::Min),
        "max" => Ok(Goal::Max),
        _ => Err(exception(
            ErrorKind::InvalidInput,
            format!("the best is 'min' or 'max', not {end:?}"),
        )),
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Rules {
    last: Option<usize>,
    every: Option<u64>,
    /// A metric, whether higher is better, and a count.
    best: Vec<(String, bool, usize)>,
    finite: bool,
}

impl From<Rules> for Retention {
    fn from(Rules { last, every, best, finite }: Rules) -> Self {
        let mut rules = Self::new().keep_finite(finite);
        if let Some(count) = last {
            rules = rules.last(count);
        }
        if let Some(interval) = every {
            rules = rules.every(interval);
        }
        for (metric, is_higher_better, count) in best {
            rules = rules.best(metric, if is_higher_better { Goal::Max } else { Goal::Min }, count);
        }
        rules
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct StoreSettings {
    rules: Rules,
    create: bool,
    compress: bool,
    delta: bool,
    max_deltas: Option<usize>,
    reuse: bool,
    verify_reused: Option<bool>,
    memory_budget: Option<usize>,
    pub limits: ChosenLimits,
}

impl From<StoreSettings> for StoreOptions {
    fn from(settings: StoreSettings) -> Self {
        let mut options = Self::new()
            .create(settings.create)
            .compress(settings.compress)
            .delta(settings.delta)
            .reuse(settings.reuse)
            .limits(settings.limits.0)
            .retention(settings.rules.into());
        if let Some(bytes) = settings.memory_budget {
            options = options.memory_budget(bytes);
        }
        if let Some(count) = settings.max_deltas {
            options = options.max_deltas(count);
        }
        if let Some(verify) = settings.verify_reused {
            options = options.verify_reused(verify);
        }
        options
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Label {
    step: u64,
    metrics: BTreeMap<String, f64>,
    pub metadata: BTreeMap<String, String>,
    replace: bool,
    pin: bool,
    /// A trainer's limit on its steps, and the step that it holds to be its best.
    limit: Option<(usize, Option<u64>)>,
}

impl From<Label> for NewStep {
    fn from(label: Label) -> Self {
        let mut step = Self::new(label.step).replace(label.replace).pinned(label.pin);
        for (name, value) in label.metrics {
            step = step.metric(name, value);
        }
        match label.limit {
            Some((count, Some(best))) => step.retention(Retention::new().limit(count).keep(best)),
            Some((count, None)) => step.retention(Retention::new().limit(count)),
            None => step,
        }
    }
}
