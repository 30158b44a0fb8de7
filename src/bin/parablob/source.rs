//! Opening what a command reads.

use std::collections::HashSet;
use std::path::Path;

use parablob::{Checkpoint, Format, OpenOptions, Progress, Result, State, escape};

use crate::text;

#[derive(clap::Args)]
pub struct Reading {
    /// Read the source as this format, instead of telling it from the contents
    #[arg(long, value_name = "FORMAT")]
    from: Option<Format>,
}

impl Reading {
    pub fn of(format: Format) -> Self {
        Self { from: Some(format) }
    }

    pub fn open(&self, path: &Path, progress: &Progress) -> Result<Checkpoint> {
        let options = self.from.into_iter().fold(
            OpenOptions::new().limits(crate::limits::chosen()).progress(progress),
            OpenOptions::format,
        );
        let checkpoint = options.open(path)?;
        for warning in checkpoint.warnings() {
            text::note(format_args!(
                "warning: {}: {}",
                text::path(checkpoint.path()),
                escape(warning)
            ));
        }
        Ok(checkpoint)
    }
}

/// The size of the blobs, with tied ones counted once or under each name.
pub fn total_bytes(state: &State, tied_once: bool) -> u64 {
    let mut seen = HashSet::new();
    let counted =
        state.blobs().into_iter().filter(|(_, blob)| !tied_once || seen.insert(blob.storage_id()));
    counted.fold(0, |total, (_, blob)| total.saturating_add(blob.size() as u64))
}
