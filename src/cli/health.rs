use std::path::PathBuf;

use crate::{Gain, Jump, Progress, Result, Series, escape};
use serde_json::json;

use super::bar::with_bar;
use super::source::Sources;
use super::{Outcome, text};

/// Find the first step whose weights exploded or gained NaN or infinity; exit with 1 if there is one, or damage
///
/// It also lists jumps in norm, and blobs that never change.
#[derive(clap::Args)]
pub struct Health {
    #[command(flatten)]
    sources: Sources,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// Write one HTML page about a run, or about one checkpoint
#[derive(clap::Args)]
pub struct Report {
    #[command(flatten)]
    sources: Sources,
    /// The page to write
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    /// Print the run's health as JSON
    #[arg(long)]
    json: bool,
}

fn examine(
    sources: &Sources,
    work: impl FnOnce(&Series) -> Result<crate::Health>,
) -> Result<crate::Health> {
    let progress = Progress::new();
    let series = sources.open(&progress)?;
    let health = with_bar(&progress, series.listed_bytes(), || work(&series))?;
    health.warnings.iter().for_each(|warning| text::note(format_args!("warning: {warning}")));
    Ok(health)
}

impl Health {
    pub fn run(self) -> Result<Outcome> {
        let mut can_rewind = false;
        let health = examine(&self.sources, |series| {
            can_rewind = series.is_of_a_store();
            series.health()
        })?;
        Ok(Outcome {
            text: if self.json { as_json(&health) } else { as_text(&health, can_rewind) },
            is_negative: health.has_diverged() || !health.damage.is_empty(),
        })
    }
}

impl Report {
    pub fn run(self) -> Result<Outcome> {
        let health = examine(&self.sources, |series| series.report(&self.output))?;
        health.damage.iter().for_each(|error| text::note(format_args!("warning: {error}")));
        Ok(if self.json { as_json(&health) } else { String::new() }.into())
    }
}

fn as_json(health: &crate::Health) -> String {
    let gains = |gains: &[Gain]| -> Vec<_> {
        let entry = |gain: &Gain| json!({"step": gain.step, "name": gain.name, "nans": gain.nans, "infinities": gain.infinities});
        gains.iter().map(entry).collect()
    };
    let jump = |jump: &Jump| {
        let [before, after] = [jump.before, jump.after].map(text::json_number);
        json!({"step": jump.step, "name": jump.name, "before": before, "after": after})
    };
    text::json(&json!({
        "steps": health.steps,
        "first_bad": health.first_bad().map(|gain| json!({"step": gain.step, "name": gain.name})),
        "explosion": health.explosion.as_ref().map(jump),
        "last_good": health.last_good,
        "gains": gains(&health.gains),
        "from_the_start": gains(&health.from_the_start),
        "jumps": health.jumps.iter().map(jump).collect::<Vec<_>>(),
        "unchanged": health.unchanged,
        "damage": health.damage.iter().map(ToString::to_string).collect::<Vec<_>>(),
    }))
}

fn section(heading: &str, lines: impl ExactSizeIterator<Item = String>) -> String {
    const SHOWN: usize = 8;
    let count = lines.len();
    let more = (count > SHOWN).then(|| format!("and {} more, which --json lists", count - SHOWN));
    let lines: String = lines.take(SHOWN).chain(more).map(|line| format!("  {line}\n")).collect();
    if count == 0 { lines } else { format!("{heading}:\n{lines}") }
}

fn as_text(health: &crate::Health, can_rewind: bool) -> String {
    let gain = |gain: &Gain| {
        let counts = format!(
            "{} NaN, {} infinite",
            text::grouped(gain.nans),
            text::grouped(gain.infinities)
        );
        format!("step {}: {} ({counts})", gain.step, escape(&gain.name))
    };
    let jump = |jump: &Jump| {
        let [before, after] = [jump.before, jump.after].map(text::number);
        format!("step {}: {}, from {before} to {after}", jump.step, escape(&jump.name))
    };
    let steps = text::counted(health.steps.len(), "step");
    let cause = match (&health.explosion, health.first_bad()) {
        (Some(Jump { step, name, .. }), _) => {
            Some(format!("step {step}, where the weights exploded, {} most of all", escape(name)))
        }
        (_, Some(Gain { step, name, .. })) => {
            Some(format!("step {step}, where {} gained NaN or infinity", escape(name)))
        }
        _ => None,
    };
    let verdict = match (cause, health.last_good) {
        (Some(cause), Some(good)) => {
            let remedy = match can_rewind {
                true => format!("; `parablob store rewind STORE --step {good}` goes back to it"),
                false => String::new(),
            };
            format!("bad from {cause}; the last good step is {good}{remedy}\n")
        }
        _ if health.from_the_start.iter().any(|found| found.nans > 0) => {
            format!(
                "nothing new in {steps}, but there are NaNs from the start; a clean step may have been pruned\n"
            )
        }
        _ => format!("no new NaN or infinity in {steps}\n"),
    };
    [
        section("damaged", health.damage.iter().map(ToString::to_string)),
        section("not finite from the start", health.from_the_start.iter().map(gain)),
        section("never changed", health.unchanged.iter().map(|name| escape(name).to_string())),
        section("jumps in norm", health.jumps.iter().map(jump)),
        section("gained NaN or infinity", health.gains.iter().map(gain)),
        verdict,
    ]
    .concat()
}
