use std::path::{Path, PathBuf};

use crate::locate::{FolderStep, Run};
use crate::{
    Goal, NewStep, OpenOptions, Progress, PruneReport, Result, Retention, Step, StoreOptions,
    escape,
};
use clap::{Args, Subcommand};
use serde_json::json;

use super::bar::with_bar;
use super::source::{Reading, total_bytes};
use super::{Outcome, text};

/// Keep the steps of a training run in one folder
#[derive(Subcommand)]
pub enum Store {
    Add(Add),
    /// List the steps
    List {
        /// The store's folder
        store: PathBuf,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    Prune(Prune),
    Repair(super::repair::Repair),
    Health(super::health::Health),
    Copy(super::mirror::Copy),
    Follow(super::mirror::Follow),
    /// Keep a step whatever the pruning rules say
    Pin(OneStep),
    /// Let a step be pruned again
    Unpin(OneStep),
    /// Drop every step above this one
    Rewind(OneStep),
    /// Drop one step
    Remove(OneStep),
}

#[derive(Args)]
pub struct OneStep {
    /// The store's folder
    store: PathBuf,
    /// The step's number
    #[arg(long, value_name = "N")]
    step: u64,
}

/// Save a checkpoint as a step
#[derive(Args)]
pub struct Add {
    /// The store's folder, which is made if need be
    store: PathBuf,
    /// The checkpoint to read
    src: PathBuf,
    /// The step's number
    #[arg(long, value_name = "N")]
    step: u64,
    /// Record a metric with the step; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = metric)]
    metric: Vec<(String, f64)>,
    /// Compress without loss
    #[arg(long)]
    compress: bool,
    /// Store changed chunks as differences from the previous step, where that is smaller
    #[arg(long)]
    delta: bool,
    /// The most deltas in one chain, up to 255
    #[arg(long, value_name = "N", requires = "delta")]
    max_deltas: Option<usize>,
    /// Whether to read a chunk back before reusing it. The default is true on a disk, and false in a bucket
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    verify_reused: Option<bool>,
    /// Take the place of a step with this number
    #[arg(long)]
    replace: bool,
    /// Keep the step whatever the pruning rules say
    #[arg(long)]
    pin: bool,
    #[command(flatten)]
    reading: Reading,
}

/// Drop the steps that no rule keeps, and delete the files that no step needs
///
/// Pinned steps, steps that are set aside, the highest step and the one saved last always stay. With no rule, all stay.
#[derive(Args)]
pub struct Prune {
    /// The store's folder
    store: PathBuf,
    /// Keep the N highest steps
    #[arg(long, value_name = "N")]
    keep_last: Option<usize>,
    /// Keep the steps whose number is a multiple of N
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    keep_every: Option<u64>,
    /// Keep the N best steps by a metric; may be repeated
    #[arg(long, value_name = "NAME:min|max:N", value_parser = best)]
    keep_best: Vec<(String, Goal, usize)>,
    /// Whether to keep the last step from before any blob gained NaN or infinity. The default is true
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    keep_finite: Option<bool>,
    /// Say what would go, and change nothing
    #[arg(long)]
    dry_run: bool,
}

fn metric(text: &str) -> Result<(String, f64), &'static str> {
    let parts = text.rsplit_once('=').filter(|(name, _)| !name.is_empty());
    parts
        .and_then(|(name, value)| Some((name.to_owned(), value.parse().ok()?)))
        .ok_or("write it as in loss=0.25")
}

fn best(text: &str) -> Result<(String, Goal, usize), &'static str> {
    let (name, goal, count) = match text.rsplitn(3, ':').collect::<Vec<_>>()[..] {
        [count, "min", name] => (name, Goal::Min, count.parse().ok()),
        [count, "max", name] => (name, Goal::Max, count.parse().ok()),
        _ => (text, Goal::Min, None),
    };
    count.map(|count| (name.to_owned(), goal, count)).ok_or("write it as in loss:min:3")
}

pub fn existing(path: &Path) -> Result<crate::Store> {
    StoreOptions::new().limits(super::limits::chosen()).create(false).open(path)
}

pub fn warn(warnings: &[impl std::fmt::Display]) {
    warnings.iter().for_each(|warning| text::note(format_args!("warning: {warning}")));
}

impl Store {
    pub fn run(self) -> Result<Outcome> {
        let text = match self {
            Self::Add(add) => add.run()?,
            Self::List { store, json } => {
                let steps = steps_of(&store)?;
                if json { as_json(&steps) } else { as_table(&steps) }
            }
            Self::Prune(prune) => prune.run()?,
            Self::Repair(repair) => repair.run()?,
            Self::Health(health) => return health.run(),
            Self::Copy(copy) => copy.run()?,
            Self::Follow(follow) => follow.run()?,
            Self::Pin(OneStep { store, step }) => {
                existing(&store)?.pin(step, true).map(|()| String::new())?
            }
            Self::Unpin(OneStep { store, step }) => {
                existing(&store)?.pin(step, false).map(|()| String::new())?
            }
            Self::Rewind(OneStep { store, step }) => {
                describe(&existing(&store)?.rewind(step)?, false)
            }
            Self::Remove(OneStep { store, step }) => {
                describe(&existing(&store)?.remove(step)?, false)
            }
        };
        Ok(text.into())
    }
}

impl Add {
    fn run(self) -> Result<String> {
        let source = self.reading.open(&self.src, &Progress::new())?;
        let progress = Progress::new();
        let mut options = StoreOptions::new()
            .limits(super::limits::chosen())
            .compress(self.compress)
            .delta(self.delta);
        if let Some(count) = self.max_deltas {
            options = options.max_deltas(count);
        }
        if let Some(verify) = self.verify_reused {
            options = options.verify_reused(verify);
        }
        let store = options.open(&self.store)?;
        let mut step =
            NewStep::new(self.step).replace(self.replace).pinned(self.pin).progress(&progress);
        for (name, value) in self.metric {
            step = step.metric(name, value);
        }
        let saved = with_bar(&progress, total_bytes(&source, true), || store.save(step, &source))?;
        warn(&saved.warnings);
        Ok(format!(
            "step {}: {}, for which {} were added\n",
            self.step,
            text::size(saved.step.bytes),
            text::size(saved.step.added_bytes)
        ))
    }
}

impl Prune {
    fn run(self) -> Result<String> {
        let mut rules = Retention::new();
        if let Some(count) = self.keep_last {
            rules = rules.last(count);
        }
        if let Some(interval) = self.keep_every {
            rules = rules.every(interval);
        }
        for (metric, goal, count) in self.keep_best {
            rules = rules.best(metric, goal, count);
        }
        if let Some(keep) = self.keep_finite {
            rules = rules.keep_finite(keep);
        }
        let store = existing(&self.store)?;
        let report = if self.dry_run { store.plan_prune(&rules) } else { store.prune(&rules) };
        Ok(describe(&report?, self.dry_run))
    }
}

fn describe(report: &PruneReport, dry_run: bool) -> String {
    let (drop, keep, free) =
        if dry_run { ("would drop", "keep", "free") } else { ("dropped", "kept", "freed") };
    let numbers: Vec<_> = report.pruned.iter().map(u64::to_string).collect();
    let which =
        if numbers.is_empty() { String::new() } else { format!(" ({})", numbers.join(", ")) };
    format!(
        "{drop} {}{which}, {keep} {}, {free} {} in {}\n",
        text::counted(numbers.len(), "step"),
        report.kept.len(),
        text::size(report.bytes),
        text::counted(report.files, "file")
    )
}

/// RFC 3339, in UTC.
fn time(step: &Step) -> String {
    let last_printable = std::time::UNIX_EPOCH + std::time::Duration::from_secs(253_402_300_799);
    humantime::format_rfc3339_seconds(step.time.min(last_printable)).to_string()
}

/// The steps of a store, or of a Trainer's output folder.
fn steps_of(run: &Path) -> Result<Vec<Step>> {
    let options = OpenOptions::new().limits(super::limits::chosen());
    let store = match Run::find(run, &options) {
        Some(Run::Folders(folders)) => {
            let describe = |folder: &FolderStep| {
                let reason = match folder.describe(&options) {
                    Ok(step) if folder.is_finished => return Some(step),
                    Ok(_) => "the Trainer has not finished it".into(),
                    Err(error) => error.to_string(),
                };
                text::note(format_args!(
                    "warning: {} is not listed: {reason}",
                    text::path(&folder.path)
                ));
                None
            };
            return Ok(folders.iter().filter_map(describe).collect());
        }
        Some(Run::Store(store)) => existing(&store)?,
        None => existing(run)?,
    };
    warn(&store.warnings()?);
    store.steps()
}

pub fn step_as_json(step: &Step) -> serde_json::Value {
    let metrics =
        step.metrics.iter().map(|(name, &value)| (name.clone(), text::json_number(value)));
    json!({
        "step": step.step, "time": time(step), "metrics": serde_json::Map::from_iter(metrics),
        "bytes": step.bytes, "added_bytes": step.added_bytes, "pinned": step.pinned, "ranks": step.ranks,
        "set_aside": step.set_aside,
    })
}

fn as_json(steps: &[Step]) -> String {
    text::json(&json!({"steps": steps.iter().map(step_as_json).collect::<Vec<_>>()}))
}

fn as_table(steps: &[Step]) -> String {
    let row = |step: &Step| {
        let metrics = step
            .metrics
            .iter()
            .map(|(name, &value)| format!("{}={}", escape(name), text::number(value)));
        let notes = [
            step.pinned.then(|| "pinned".into()),
            step.set_aside.then(|| "set aside".into()),
            (step.ranks > 1).then(|| text::counted(step.ranks, "rank")),
        ];
        vec![
            step.step.to_string(),
            time(step),
            text::size(step.bytes),
            text::size(step.added_bytes),
            metrics.collect::<Vec<_>>().join(" "),
            notes.into_iter().flatten().collect::<Vec<_>>().join(", "),
        ]
    };
    let table = text::table(
        &[">STEP", "TIME", ">SIZE", ">ADDED", "METRICS", ""],
        steps.iter().map(row).collect(),
    );
    format!(
        "{}{}\n",
        if steps.is_empty() { String::new() } else { table + "\n" },
        text::counted(steps.len(), "step")
    )
}
