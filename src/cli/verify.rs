use std::path::{Path, PathBuf};

use crate::locate::{FolderStep, Run, TRAINER_STATE, step_number};
use crate::{Checkpoint, Error, FolderRun, Progress, Result, StoreOptions};

use super::bar::with_bar;
use super::source::{Reading, total_bytes};
use super::{Outcome, text};

/// Check every byte of a checkpoint or a run; exit with 1 if it is damaged
#[derive(clap::Args)]
pub struct Verify {
    /// The checkpoint, the store or the Trainer's output folder to check
    src: PathBuf,
    #[command(flatten)]
    reading: Reading,
}

impl Verify {
    pub fn run(self) -> Result<Outcome> {
        let Some(run) = Run::find(&self.src, &self.reading.options(&Progress::new())) else {
            return self.checkpoint(&self.src);
        };
        let mut outcome = match run {
            Run::Store(store) => verify_store(&store).or_else(|error| {
                if error.is_damage() { Ok(damaged(&[error])) } else { Err(error) }
            })?,
            Run::Folders(steps) => self.folders(&steps)?,
        };
        if Run::has_final_model(&self.src) {
            let model = self.checkpoint(&self.src)?;
            outcome.text += &format!("the final model: {}", model.text);
            outcome.is_negative |= model.is_negative;
        }
        Ok(outcome)
    }

    fn folders(&self, steps: &[FolderStep]) -> Result<Outcome> {
        let mut outcome = Outcome::default();
        let mut good = 0;
        for step in steps {
            let found = match self.checkpoint(&step.path).map_err(Error::foreign_as_damage) {
                Err(_) if step.has_gone() => continue,
                Err(error) if error.is_loss() => damaged(&[error]),
                Ok(_) if !step.is_finished => {
                    let text = format!("unfinished: it has no {TRAINER_STATE}");
                    Outcome { text, is_negative: true }
                }
                other => other?,
            };
            outcome
                .text
                .extend(found.text.lines().map(|line| format!("step {}: {line}\n", step.step)));
            outcome.is_negative |= found.is_negative;
            good += usize::from(!found.is_negative);
        }
        outcome.text += &format!("{good} of {} verified\n", text::counted(steps.len(), "step"));
        Ok(outcome)
    }

    fn checkpoint(&self, path: &Path) -> Result<Outcome> {
        let progress = Progress::new();
        let source = match self.reading.open(path, &progress) {
            Err(error) if error.is_damage() => return Ok(damaged(&[error])),
            other => other?,
        };
        let found = with_bar(&progress, total_bytes(&source, true), || source.verify())?;
        if !found.damage.is_empty() {
            return Ok(damaged(&found.damage));
        }
        if let Some(error) = fault_of_the_folder(path, &source)? {
            return Ok(damaged(&[error]));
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

/// If `path` names a Trainer's step in a local folder, checks that the folder has all its files.
/// `source` cannot show that, since it opens only the files that are there.
fn fault_of_the_folder(path: &Path, source: &Checkpoint) -> Result<Option<Error>> {
    let folder = if source.step().is_some() { source.path().parent() } else { Some(path) };
    let Some(folder) = folder else { return Ok(None) };
    let is_numbered = folder.file_name().and_then(|name| step_number(name.to_str()?)).is_some();
    let is_stock = is_numbered && folder.join(TRAINER_STATE).is_file();
    if !is_stock && !folder.join(FolderRun::RESUME_FILE).is_file() {
        return Ok(None);
    }
    let names = source.files().iter().filter_map(|file| file.strip_prefix(folder).ok()?.to_str());
    let verified = Vec::from_iter(names.map(str::to_owned));
    Ok(Error::faults(FolderRun::check(folder, &verified))?.pop())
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
