use std::path::{Path, PathBuf};

use crate::{Error, Progress, Result, Store, StoreOptions};

use super::bar::with_bar;
use super::source::{Reading, total_bytes};
use super::{Outcome, text};

/// Check every byte of a checkpoint or a store; exit with 1 if it is damaged
#[derive(clap::Args)]
pub struct Verify {
    /// The checkpoint or the store to check
    src: PathBuf,
    #[command(flatten)]
    reading: Reading,
}

impl Verify {
    pub fn run(self) -> Result<Outcome> {
        if Store::exists(&self.src) {
            return verify_store(&self.src).or_else(|error| {
                if error.is_damage() { Ok(damaged(&[error])) } else { Err(error) }
            });
        }
        let progress = Progress::new();
        let source = match self.reading.open(&self.src, &progress) {
            Err(error) if error.is_damage() => return Ok(damaged(&[error])),
            other => other?,
        };
        let found = with_bar(&progress, total_bytes(&source, true), || source.verify())?;
        if !found.damage.is_empty() {
            return Ok(damaged(&found.damage));
        }
        let caveat = if found.has_checksums {
            String::new()
        } else {
            format!(" (structure only: this {} file has no checksums)", source.format())
        };
        Ok(format!(
            "ok: {}, {}{caveat}\n",
            text::counted(found.blobs, "blob"),
            text::size(found.bytes)
        )
        .into())
    }
}

fn damaged(damage: &[Error]) -> Outcome {
    Outcome {
        text: damage.iter().map(|error| format!("damaged: {error}\n")).collect(),
        is_negative: true,
    }
}

fn verify_store(path: &Path) -> Result<Outcome> {
    let progress = Progress::new();
    let store = StoreOptions::new()
        .limits(super::limits::chosen())
        .create(false)
        .progress(&progress)
        .open(path)?;
    let bytes = store.steps()?.iter().fold(0u64, |total, step| total.saturating_add(step.bytes));
    let found = with_bar(&progress, bytes, || store.audit())?;
    found.strays.iter().for_each(|stray| text::note(format_args!("warning: {stray}")));
    if found.is_whole() {
        return Ok(format!(
            "ok: {}, {}\n",
            text::counted(found.steps.len(), "step"),
            text::size(bytes)
        )
        .into());
    }
    let mut outcome = damaged(&found.roots);
    for (step, damage) in &found.steps {
        damage
            .iter()
            .for_each(|error| outcome.text += &format!("damaged: step {}: {error}\n", step.step));
    }
    let good = found.steps.iter().filter(|(_, damage)| damage.is_empty()).count();
    outcome.text += &format!("{good} of {} verified\n", text::counted(found.steps.len(), "step"));
    Ok(outcome)
}
