//! A trainer's output folder as a run. It holds either a store or a folder for each step.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::{OpenOptions, weights};
use crate::backend;
use crate::base::error::{Result, err};
use crate::checkpoint::Checkpoint;
use crate::interop::json;
use crate::state::{Key, State, Value};
use crate::store::{StepName, Store, StoreOptions};

/// Where our Trainer keeps a store, under its output folder.
const STORE: &str = "checkpoints";
pub(crate) const TRAINER_STATE: &str = "trainer_state.json";

type Metrics = BTreeMap<String, f64>;

/// One `checkpoint-N` folder.
#[derive(Clone, Debug)]
pub(crate) struct FolderStep {
    pub step: u64,
    pub path: PathBuf,
    /// What the Trainer logged at this step.
    pub metrics: Metrics,
    /// Whether it has `trainer_state.json`, which the stock Trainer writes last. In a run that has
    /// no such files, every step counts as finished.
    pub is_finished: bool,
}

impl FolderStep {
    pub fn open(&self, options: &OpenOptions) -> Result<Checkpoint> {
        Ok(options.open(&self.path)?.into_step(self.step, Vec::new()))
    }

    /// The step as a store would list it. Only the indexes of its files are read.
    #[cfg(feature = "cli")]
    pub fn describe(&self, options: &OpenOptions) -> Result<crate::store::Step> {
        let checkpoint = self.open(options)?;
        let mut added_bytes = 0;
        for file in checkpoint.files() {
            let (directory, name) = backend::resolve(file)?;
            added_bytes += directory.open(&name)?.len() as u64;
        }
        let names = names_in(&self.path);
        Ok(crate::store::Step {
            step: self.step,
            time: time_of(checkpoint.path()).unwrap_or(SystemTime::UNIX_EPOCH),
            metrics: self.metrics.clone(),
            bytes: crate::flow::total_bytes(&crate::flow::distinct(checkpoint.blobs()).0) as u64,
            added_bytes,
            pinned: false,
            ranks: names.iter().filter(|name| name.starts_with("rng_state")).count().max(1),
            set_aside: false,
        })
    }

    /// Whether the Trainer has removed it since it was listed.
    pub fn has_gone(&self) -> bool {
        names_in(&self.path).is_empty()
    }
}

/// The number in `checkpoint-N`.
pub(crate) fn step_number(name: &str) -> Option<u64> {
    let digits = name.strip_prefix("checkpoint-")?;
    digits.parse().ok().filter(|_| !digits.starts_with('+'))
}

/// The names in a folder. A folder that cannot be listed counts as empty here; the error comes when
/// it is opened.
fn names_in(path: &Path) -> Vec<String> {
    backend::directory(path).and_then(|directory| directory.list()).unwrap_or_default()
}

/// When a file was last written, if it is there.
fn time_of(path: &Path) -> Option<SystemTime> {
    let (directory, name) = backend::resolve(path).ok()?;
    directory.modified(name.to_str()?).ok()?
}

/// The metrics in a step's `log_history`, by the step at which they were logged.
fn logged_metrics(step: &Path, options: &OpenOptions) -> Result<BTreeMap<u64, Metrics>> {
    let input = backend::directory(step)?.open(TRAINER_STATE.as_ref())?;
    options.settings.limits.check_index_bytes(input.len())?;
    let state = State::from_root(json::parse(&input.read_vec(0, input.len())?)?);
    let mut metrics = BTreeMap::<u64, Metrics>::new();
    let Value::List(history) = state.value("log_history")? else { return Ok(metrics) };
    for entry in history {
        let Value::Map(entry) = entry else { continue };
        let Some(Value::Int(step)) = entry.get("step") else { continue };
        let Some(step) = step.to() else { continue };
        let figures = entry.iter().filter_map(|entry| match entry {
            (Key::Str(name), _) if name == "step" || name == "epoch" => None,
            (Key::Str(name), Value::Float(figure)) => Some((name.clone(), *figure)),
            (Key::Str(name), Value::Int(int)) => Some((name.clone(), int.to::<i64>()? as f64)),
            _ => None,
        });
        metrics.entry(step).or_default().extend(figures);
    }
    Ok(metrics)
}

/// Where the steps of a run are.
pub(crate) enum Run {
    Store(PathBuf),
    /// In ascending order. At least one is finished.
    Folders(Vec<FolderStep>),
}

impl Run {
    /// The run that a folder is or holds. If it has both a store and `checkpoint-N` folders, the
    /// store is the run, since that is where our Trainer goes on saving.
    pub fn find(path: &Path, options: &OpenOptions) -> Option<Self> {
        let names = if backend::is_on_the_web(path) { Vec::new() } else { names_in(path) };
        if Store::is_among(&names) {
            return Some(Self::Store(path.into()));
        }
        let store = backend::join(path, STORE);
        if names.iter().any(|name| name == STORE) && Store::exists(&store) {
            return Some(Self::Store(store));
        }
        let step = |name: &String| {
            let step = step_number(name)?;
            let path = backend::join(path, name);
            let is_finished = time_of(&backend::join(&path, TRAINER_STATE)).is_some();
            Some(FolderStep { step, path, metrics: Metrics::new(), is_finished })
        };
        let mut steps = Vec::from_iter(names.iter().filter_map(step));
        steps.sort_by_key(|each| each.step);
        // Each step has the whole history so far, so the newest that can be read is enough.
        let logged = steps.iter().rev().find_map(|each| logged_metrics(&each.path, options).ok());
        let mut logged = logged.unwrap_or_default();
        let is_of_a_trainer = steps.iter().any(|each| each.is_finished);
        for each in &mut steps {
            each.is_finished |= !is_of_a_trainer;
            each.metrics = logged.remove(&each.step).unwrap_or_default();
        }
        (!steps.is_empty()).then_some(Self::Folders(steps))
    }

    /// Whether a folder has a model of its own, as an output folder has once training has ended.
    pub fn has_final_model(path: &Path) -> bool {
        weights::usual(&names_in(path)).is_some()
    }
}

fn choose<'a>(steps: &'a [FolderStep], name: StepName<'_>) -> Result<&'a FolderStep> {
    let mut finished = steps.iter().filter(|each| each.is_finished);
    let rule = match name {
        StepName::Number(step) => {
            let found = steps.iter().find(|each| each.step == step);
            return found.ok_or_else(|| err!(Missing, "the run has no checkpoint-{step}"));
        }
        StepName::Latest => return Ok(finished.next_back().expect("a run has a step")),
        StepName::Best(rule) => rule,
    };
    let (metric, sign) = match rule.rsplit_once(':') {
        Some((metric, "min")) => (metric, 1.0),
        Some((metric, "max")) => (metric, -1.0),
        _ => return Err(err!(InvalidInput, "write best:METRIC:min or best:METRIC:max")),
    };
    let scored = finished.filter_map(|each| Some((sign * each.metrics.get(metric)?, each)));
    // Of equals, `min_by` gives the earliest.
    let best = scored.filter(|(score, _)| !score.is_nan()).min_by(|a, b| a.0.total_cmp(&b.0));
    best.map(|(_, step)| step).ok_or_else(|| err!(Missing, "no step has the metric \"{metric}\""))
}

impl OpenOptions {
    /// Opens `RUN@STEP` and the like. A file that really has such a name comes first.
    pub(super) fn open_step(&self, path: &Path) -> Result<Option<Checkpoint>> {
        let Some((run, name)) = StepName::split(path) else { return Ok(None) };
        let run = Path::new(run);
        let store = match Run::find(run, self) {
            Some(Run::Folders(steps)) => {
                let step = choose(&steps, name).map_err(|error| error.in_file(run))?;
                return step.open(self).map(Some);
            }
            Some(Run::Store(store)) => store,
            None => {
                self.expect_no_folders_beside(run)?;
                run.into()
            }
        };
        name.open(&StoreOptions::reading(&self.settings).open(store)?).map(Some)
    }

    /// Gives a helpful error for `OUTPUT_DIR/checkpoints@STEP` when that run has folders and no
    /// store. The name is right for a run with a store, so it is an easy mistake.
    fn expect_no_folders_beside(&self, run: &Path) -> Result<()> {
        let Some(output) = run.parent().filter(|_| run.ends_with(STORE)) else { return Ok(()) };
        if Run::find(output, self).is_none() {
            return Ok(());
        }
        let output = if output.as_os_str().is_empty() { Path::new(".") } else { output };
        let error = err!(
            NotFound,
            "there is no store here, since this run's steps are checkpoint-N folders; write {}@STEP, which names a step of either kind",
            output.display()
        );
        Err(error.in_file(run))
    }
}
