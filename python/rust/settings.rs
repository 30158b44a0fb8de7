//! The user's arguments, checked and made into the library's options.

use std::collections::BTreeMap;

use parablob::{ErrorKind, Goal, Limits, NewStep, Retention, StoreOptions};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyMapping, PyString};

use crate::errors::{Raise, exception};

type Any<'py> = Bound<'py, PyAny>;

pub fn invalid(message: impl Into<String>) -> PyErr {
    exception(ErrorKind::InvalidInput, message)
}

/// The number in a tensor or an array of one element, and any other object as it is.
fn unwrapped<'py>(value: &Any<'py>) -> Any<'py> {
    value.call_method0("item").unwrap_or_else(|_| value.clone())
}

/// Takes a tensor or a float too, if it holds a whole number.
#[pyfunction]
pub fn whole_number(value: &Any<'_>, what: &str) -> PyResult<u64> {
    let mut number = unwrapped(value);
    if number.cast::<PyFloat>().is_ok_and(|float| float.value().fract() == 0.0) {
        number = number.call_method0("__int__")?;
    }
    match number.call_method0("__index__") {
        Err(_) => Err(invalid(format!("{what} is a whole number, not {value:?}"))),
        Ok(whole) => whole.extract().map_err(|_| {
            invalid(format!("{what} cannot be negative or past 64 bits, as {whole} is"))
        }),
    }
}

/// The items of a mapping, or none of `None`, with their keys as they print.
fn items<'py>(mapping: &Any<'py>, complaint: &str) -> PyResult<Vec<(String, Any<'py>)>> {
    if mapping.is_none() {
        return Ok(Vec::new());
    }
    let pairs = mapping.cast::<PyMapping>().map_err(|_| invalid(complaint))?.items()?;
    let pairs: Vec<(Any<'py>, Any<'py>)> = pairs.extract()?;
    pairs.into_iter().map(|(key, value)| Ok((key.str()?.extract()?, value))).collect()
}

/// Metadata is text. A number or a path is stored as it prints.
pub fn metadata(mapping: &Any<'_>) -> PyResult<BTreeMap<String, String>> {
    let number = mapping.py().import("numbers")?.getattr("Number")?;
    let mut texts = BTreeMap::new();
    for (name, value) in items(mapping, "metadata is a dict of strings")? {
        let prints =
            value.is_none() || value.is_instance(&number)? || value.hasattr("__fspath__")?;
        let text = match value.extract() {
            Ok(text) => text,
            Err(_) if prints => value.str()?.extract()?,
            Err(_) => {
                let remedy = "put it in the state, or use json.dumps";
                return Err(invalid(format!("the metadata {name:?} is not text; {remedy}")));
            }
        };
        texts.insert(name, text);
    }
    Ok(texts)
}

pub fn metrics(mapping: &Any<'_>) -> PyResult<BTreeMap<String, f64>> {
    let float = mapping.py().get_type::<PyFloat>();
    let mut figures = BTreeMap::new();
    for (name, value) in items(mapping, "metrics are a dict of numbers, as in {'loss': 0.3}")? {
        let Ok(figure) = float.call1((unwrapped(&value),)).and_then(|each| each.extract()) else {
            return Err(invalid(format!("the metric {name:?} is not one number, but {value:?}")));
        };
        figures.insert(name, figure);
    }
    Ok(figures)
}

/// From a dict of the limits that differ from the defaults, or `None`.
pub fn limits(chosen: &Any<'_>) -> PyResult<Limits> {
    let mut limits = Limits::default();
    for (name, value) in items(chosen, "limits are a dict of numbers")? {
        limits.set(&name, whole_number(&value, "a limit")? as usize).raise()?;
    }
    Ok(limits)
}

pub fn goal(end: &str) -> PyResult<Goal> {
    match end {
        "min" => Ok(Goal::Min),
        "max" => Ok(Goal::Max),
        _ => Err(invalid(format!("the best is 'min' or 'max', not {end:?}"))),
    }
}

/// A call's keyword arguments. One that is absent counts as `None`.
pub struct Arguments<'a, 'py>(pub &'a Bound<'py, PyDict>);

impl<'py> Arguments<'_, 'py> {
    pub fn any(&self, name: &str) -> PyResult<Any<'py>> {
        Ok(self.0.get_item(name)?.unwrap_or_else(|| self.0.py().None().into_bound(self.0.py())))
    }

    pub fn flag(&self, name: &str) -> PyResult<bool> {
        self.any(name)?.is_truthy()
    }

    pub fn number(&self, name: &str) -> PyResult<Option<usize>> {
        let value = self.any(name)?;
        if value.is_none() { Ok(None) } else { Ok(Some(whole_number(&value, name)? as usize)) }
    }

    /// 0 stands for the default.
    pub fn threads(&self) -> PyResult<usize> {
        Ok(self.number("threads")?.unwrap_or(0))
    }

    pub fn limits(&self) -> PyResult<Limits> {
        limits(&self.any("limits")?)
    }

    pub fn retention(&self) -> PyResult<Retention> {
        let mut rules = Retention::new().keep_finite(self.flag("keep_finite")?);
        if let Some(count) = self.number("keep_last")? {
            rules = rules.last(count);
        }
        if let Some(interval) = self.number("keep_every")? {
            rules = rules.every(interval as u64);
        }
        let malformed = |_| invalid("a rule for keep_best is as in ('loss', 'min', 3)");
        let best = self.any("keep_best")?;
        let mut several: Vec<Any<'py>> =
            if best.is_none() { Vec::new() } else { best.extract().map_err(malformed)? };
        if several.first().is_some_and(|first| first.is_instance_of::<PyString>()) {
            several = vec![best];
        }
        for rule in several {
            let [metric, end, count]: [Any<'py>; 3] = rule.extract().map_err(malformed)?;
            let goal = goal(&end.to_string()).map_err(malformed)?;
            rules = rules.best(metric.to_string(), goal, whole_number(&count, "a count")? as usize);
        }
        Ok(rules)
    }

    pub fn store_options(&self) -> PyResult<StoreOptions> {
        let mut options = StoreOptions::new()
            .create(self.flag("create")?)
            .compress(self.flag("compress")?)
            .delta(self.flag("delta")?)
            .reuse(self.flag("reuse")?)
            .limits(self.limits()?)
            .threads(self.threads()?)
            .retention(self.retention()?);
        if let Some(bytes) = self.number("memory_budget")? {
            options = options.memory_budget(bytes);
        }
        if let Some(count) = self.number("max_deltas")? {
            options = options.max_deltas(count);
        }
        if let Some(verify) = self.any("verify_reused")?.extract()? {
            options = options.verify_reused(verify);
        }
        Ok(options)
    }
}

/// What is said of a new step. It crosses Python as a dict of plain values, which can be pickled.
#[derive(FromPyObject, IntoPyObject)]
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

/// Checks the arguments of a save, and reads the metrics as they are now.
#[pyfunction]
#[pyo3(signature = (step, **named))]
pub fn label(step: &Any<'_>, named: Option<Bound<'_, PyDict>>) -> PyResult<Label> {
    let named = named.unwrap_or_else(|| PyDict::new(step.py()));
    let named = Arguments(&named);
    Ok(Label {
        step: whole_number(step, "a step")?,
        metrics: metrics(&named.any("metrics")?)?,
        metadata: metadata(&named.any("metadata")?)?,
        replace: named.flag("replace")?,
        pin: named.flag("pin")?,
        limit: named.any("limit")?.extract()?,
    })
}

impl From<Label> for NewStep {
    fn from(label: Label) -> Self {
        let mut step = Self::new(label.step).replace(label.replace).pinned(label.pin);
        for (name, value) in label.metrics {
            step = step.metric(name, value);
        }
        step.retention(limited(label.limit))
    }
}

/// The rules for a trainer's limit on its steps, and the step that it holds to be its best.
pub fn limited(limit: Option<(usize, Option<u64>)>) -> Retention {
    match limit {
        Some((count, Some(best))) => Retention::new().limit(count).keep(best),
        Some((count, None)) => Retention::new().limit(count),
        None => Retention::new(),
    }
}
