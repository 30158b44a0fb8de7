//! Tools for a whole run.

use std::path::PathBuf;

use parablob::{
    Averaging, Format, Gain, Health, Jump, Limits, OpenOptions, SaveOptions, Series, State,
};
use pyo3::prelude::*;

use crate::errors::warn;
use crate::from_python::ChosenLimits;
use crate::store::texts;
use crate::to_python::to_object;
use crate::waiting::{interruptible, progress};

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Sources {
    paths: Vec<PathBuf>,
    last: Option<usize>,
    key: Option<String>,
    limits: ChosenLimits,
}

impl Sources {
    fn open(&self) -> parablob::Result<Series> {
        let options = OpenOptions::new().limits(self.limits.0).progress(&progress());
        let series = self.key.iter().fold(options.open_series(&self.paths)?, Series::key);
        self.last.into_iter().try_fold(series, Series::last)
    }
}

#[pyfunction]
#[pyo3(signature = (sources, *, weights, ema))]
pub fn average(
    py: Python<'_>,
    sources: Sources,
    weights: Option<Vec<f64>>,
    ema: Option<f64>,
) -> PyResult<Averaged> {
    let averaging = ema.map(Averaging::Ema).or(weights.map(Averaging::Weighted));
    let averaging = averaging.unwrap_or(Averaging::Mean);
    let (state, warnings) =
        interruptible(py, || sources.open()?.average_with_warnings(&averaging))?;
    warn(py, &warnings)?;
    Ok(Averaged { state, limits: sources.limits.0 })
}

/// An average that has not been read yet.
#[pyclass(frozen, module = "parablob._native")]
pub struct Averaged {
    state: State,
    limits: Limits,
}

#[pymethods]
impl Averaged {
    fn load<'py>(&self, hook: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        to_object(interruptible(hook.py(), || self.state.load())?.root(), hook)
    }

    #[pyo3(signature = (path, *, compress))]
    fn export(&self, py: Python<'_>, path: PathBuf, compress: bool) -> PyResult<()> {
        let format = Format::from_extension(&path).unwrap_or(Format::Pblob);
        let options = SaveOptions::new().limits(self.limits).compress(compress);
        let report = interruptible(py, || options.export(&self.state, path, format))?;
        warn(py, &crate::file::warning_of(&report.left_out))
    }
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
pub fn health(py: Python<'_>, sources: Sources, page: Option<PathBuf>) -> PyResult<HealthFields> {
    let health: Health = interruptible(py, || match page {
        Some(page) => sources.open()?.report(page),
        None => sources.open()?.health(),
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
        unchanged: health.unchanged,
        damage: texts(&health.damage),
    })
}
