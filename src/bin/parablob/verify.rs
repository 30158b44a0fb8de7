use std::path::PathBuf;

use parablob::{Error, Progress, Result};

use crate::bar::with_bar;
use crate::source::{Reading, total_bytes};
use crate::{Outcome, text};

/// Check every byte of a checkpoint; exit with 1 if it is damaged
#[derive(clap::Args)]
pub struct Verify {
    /// The checkpoint to check
    src: PathBuf,
    #[command(flatten)]
    reading: Reading,
}

impl Verify {
    pub fn run(self) -> Result<Outcome> {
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
