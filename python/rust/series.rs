//! Tools for a whole run.

use std::path::PathBuf;

use parablob::{Averaging, Gain, Health, Jump, OpenOptions, SaveOptions, Series};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::errors::warn;
use crate::settings::{Arguments, invalid};
use crate::store::messages;
use crate::to_python::to_object;
use crate::waiting::{interruptible, progress};

fn open(paths: Vec<PathBuf>, named: &Arguments<'_, '_>) -> PyResult<Series> {
    let options = OpenOptions::new().limits(named.limits()?).progress(&progress());
    let (key, last) = (named.any("key")?.extract::<Option<String>>()?, named.number("last")?);
    interruptible(named.0.py(), || {
        let mut series = options.open_series(&paths)?;
        if let Some(key) = key {
            series = series.key(key);
        }
        match last {
            Some(count) => series.last(count),
            None => Ok(series),
        }
    })
}

/// Writes the average to `output`, or with none returns it as `hook` decodes it.
#[pyfunction]
pub fn average<'py>(
    paths: Vec<PathBuf>,
    output: Option<PathBuf>,
    hook: &Bound<'py, PyAny>,
    named: &Bound<'py, PyDict>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let (py, named) = (hook.py(), Arguments(named));
    let averaging = match (named.any("weights")?.extract()?, named.any("ema")?.extract()?) {
        (Some(_), Some(_)) => return Err(invalid("give weights or ema, not both")),
        (Some(weights), None) => Averaging::Weighted(weights),
        (None, Some(decay)) => Averaging::Ema(decay),
        (None, None) => Averaging::Mean,
    };
    let series = open(paths, &named)?;
    if let Some(path) = output {
        let options = SaveOptions::new().limits(named.limits()?).compress(named.flag("compress")?);
        let report = interruptible(py, || series.export_average(&averaging, path, &options))?;
        return warn(py, &report.warnings).map(|()| None);
    }
    let (state, warnings) = interruptible(py, || series.average_with_warnings(&averaging))?;
    warn(py, &warnings)?;
    to_object(interruptible(py, || state.load())?.root(), hook).map(Some)
}

/// The arguments of Python's `Health`.
#[derive(IntoPyObject)]
pub struct HealthFields {
    steps: Vec<u64>,
    gains: Vec<GainFields>,
    last_good: Option<u64>,
    from_the_start: Vec<GainFields>,
    jumps: Vec<JumpFields>,
    unchanged: Vec<String>,
    damage: Vec<String>,
    explosion: Option<JumpFields>,
}

#[derive(IntoPyObject)]
struct GainFields {
    step: u64,
    name: String,
    nans: u64,
    infinities: u64,
}

#[derive(IntoPyObject)]
struct JumpFields {
    step: u64,
    name: String,
    before: f64,
    after: f64,
}

/// Also writes a report, if there is a `page` for it.
#[pyfunction]
pub fn health(
    paths: Vec<PathBuf>,
    page: Option<PathBuf>,
    named: &Bound<'_, PyDict>,
) -> PyResult<HealthFields> {
    let (py, series) = (named.py(), open(paths, &Arguments(named))?);
    let health: Health = interruptible(py, || match page {
        Some(page) => series.report(page),
        None => series.health(),
    })?;
    warn(py, &health.warnings)?;
    let gains = |gains: Vec<Gain>| {
        let fields =
            |Gain { step, name, nans, infinities, .. }| GainFields { step, name, nans, infinities };
        gains.into_iter().map(fields).collect()
    };
    let jump = |Jump { step, name, before, after, .. }| JumpFields { step, name, before, after };
    Ok(HealthFields {
        steps: health.steps,
        gains: gains(health.gains),
        last_good: health.last_good,
        from_the_start: gains(health.from_the_start),
        jumps: health.jumps.into_iter().map(jump).collect(),
        explosion: health.explosion.map(jump),
        unchanged: health.unchanged,
        damage: messages(&health.damage),
    })
}
