//! Opening what a command reads.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use crate::{Checkpoint, Format, OpenOptions, Progress, Result, Series, State};

use super::text;

#[derive(clap::Args)]
pub struct Reading {
    /// Read the source as this format, instead of telling it from the contents
    #[arg(long, value_name = "FORMAT")]
    pub from: Option<Format>,
}

impl Reading {
    pub fn options(&self, progress: &Progress) -> OpenOptions {
        let options = OpenOptions::new().limits(super::limits::chosen()).progress(progress);
        match self.from {
            Some(format) => options.format(format),
            None => options,
        }
    }

    pub fn open(&self, path: &Path, progress: &Progress) -> Result<Checkpoint> {
        let checkpoint = self.options(progress).open(path)?;
        for warning in checkpoint.warnings() {
            text::note(format_args!("warning: {}: {warning}", text::path(checkpoint.path())));
        }
        Ok(checkpoint)
    }
}

#[derive(clap::Args)]
pub struct Sources {
    /// The checkpoints, from the oldest. A store, or a Trainer's output folder, stands for all its steps
    #[arg(required = true)]
    src: Vec<PathBuf>,
    /// Take only the last N
    #[arg(long, value_name = "N")]
    last: Option<usize>,
    /// Take only this part of each, such as model
    #[arg(long, value_name = "NAME")]
    key: Option<String>,
    #[command(flatten)]
    reading: Reading,
}

impl Sources {
    pub fn open(&self, progress: &Progress) -> Result<Series> {
        let mut series = self.reading.options(progress).open_series(&self.src)?;
        if let Some(key) = &self.key {
            series = series.key(key);
        }
        if let Some(count) = self.last {
            series = series.last(count)?;
        }
        Ok(series)
    }
}

/// The size of the blobs, with tied ones counted once or under each name.
pub fn total_bytes(state: &State, tied_once: bool) -> u64 {
    let mut seen = HashSet::new();
    let counted =
        state.blobs().into_iter().filter(|(_, blob)| !tied_once || seen.insert(blob.storage_id()));
    counted.fold(0, |total, (_, blob)| total.saturating_add(blob.size() as u64))
}

/// The size of the values that a file of this format gets.
pub fn written_bytes(state: &State, format: Format) -> u64 {
    total_bytes(state, matches!(format, Format::Pblob | Format::Pytorch))
}
