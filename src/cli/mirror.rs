//! `store copy` and `store follow`, which keep a mirror or a file up to date with a store.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::{
    Checkpoint, Error, ErrorKind, Format, Progress, Result, SaveOptions, Step, StoreOptions,
};
use serde_json::json;

use super::bar::with_bar;
use super::convert::{named_format, note_left_out};
use super::store::{existing, warn};
use super::text;

/// Mirror a store, which may be in use, in another folder or a bucket
///
/// Only missing files are copied, and new steps are verified. Steps that the source has dropped go from the
/// mirror too. Those that it may have lost are held, until you remove them there.
#[derive(clap::Args)]
pub struct Copy {
    /// The store
    from: PathBuf,
    /// The mirror, which is made if need be
    to: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Copy {
    pub fn run(self) -> Result<String> {
        let progress = Progress::new();
        let options = StoreOptions::new().limits(super::limits::chosen()).create(false);
        let store = options.progress(&progress).open(&self.from)?;
        let there = existing(&self.to).and_then(|mirror| mirror.steps()).unwrap_or_default();
        let is_new = |step: &Step| there.binary_search_by_key(&step.step, |old| old.step).is_err();
        let new = store.steps()?.into_iter().filter(is_new);
        let bytes = new.fold(0u64, |total, step| total.saturating_add(step.added_bytes));
        let report = with_bar(&progress, bytes, || store.copy_to(&self.to))?;
        warn(&store.warnings()?);
        if !report.held.is_empty() {
            let steps: Vec<_> = report.held.iter().map(u64::to_string).collect();
            text::note(format_args!(
                "warning: only the mirror has {} ({}), and there is no proof that the source dropped such a step; `parablob store remove` on the mirror lets one go",
                text::counted(steps.len(), "step"),
                steps.join(", ")
            ));
        }
        Ok(match self.json {
            true => text::json(&json!({
                "steps": report.steps, "added": report.added, "dropped": report.dropped,
                "held": report.held, "files": report.files, "bytes": report.bytes,
            })),
            false => format!(
                "copied {} in {}: {} added, {} dropped, {} in the mirror\n",
                text::size(report.bytes),
                text::counted(report.files, "file"),
                text::counted(report.added.len(), "step"),
                report.dropped.len(),
                report.steps.len()
            ),
        })
    }
}

/// Print a line for the newest step, and for each later one as it comes
#[derive(clap::Args)]
pub struct Follow {
    /// The store's folder
    store: PathBuf,
    /// First replace this file with the step, atomically. Its extension picks the format
    #[arg(long, short, value_name = "DST")]
    output: Option<PathBuf>,
    /// Write only this part, such as model
    #[arg(long, value_name = "NAME", requires = "output")]
    key: Option<String>,
    /// Stop when no step has come for this long
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    /// Print JSON, one object on each line
    #[arg(long)]
    json: bool,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.ok_or("write it as in 60")
}

impl Follow {
    fn write(&self, step: Checkpoint, path: &Path, format: Format) -> Result<Vec<String>> {
        let state = self.key.iter().try_fold(step.into_state(), |state, key| state.subtree(key))?;
        let options = SaveOptions::new().limits(super::limits::chosen());
        Ok(options.export(&state, path, format)?.left_out)
    }

    pub fn run(self) -> Result<String> {
        let format = self.output.as_deref().map(named_format).transpose()?;
        let mut noted = Vec::new();
        let mut write = |step| {
            if let Some((path, format)) = self.output.as_deref().zip(format) {
                let left_out = self.write(step, path, format)?;
                if left_out != noted {
                    note_left_out(format, &left_out);
                    noted = left_out;
                }
            }
            Ok(())
        };
        let store = StoreOptions::new().limits(super::limits::chosen()).open(&self.store)?;
        if !crate::Store::exists(&self.store) {
            text::note(format_args!("{} is not a store yet; waiting", text::path(&self.store)));
        }
        let mut follower = store.follow();
        let timeout = self.timeout.unwrap_or(Duration::MAX);
        while let Some(now) = follower.next_with(timeout, &mut write)? {
            warn(&now.skipped);
            warn(&now.warnings);
            let line = match self.json {
                true => text::json(&super::store::step_as_json(&now.step)),
                false => format!("{}\n", now.step.step),
            };
            match io::stdout().write_all(line.as_bytes()) {
                Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => break,
                other => other.map_err(|cause| {
                    Error::new(ErrorKind::Io, format!("cannot write the output: {cause}"))
                })?,
            }
        }
        Ok(String::new())
    }
}
