use std::path::PathBuf;

use crate::{Averaging, Progress, Result, SaveOptions};
use serde_json::json;

use super::bar::with_bar;
use super::convert::named_format;
use super::source::{Sources, written_bytes};
use super::{Outcome, text};

/// Write the mean of several checkpoints, or of a store's steps
///
/// Floats are summed in f64 and rounded once. Integers and other values are those of the newest.
#[derive(clap::Args)]
pub struct Average {
    #[command(flatten)]
    sources: Sources,
    /// The file to write. Its extension picks the format
    #[arg(long, short, value_name = "DST")]
    output: PathBuf,
    /// An exponential moving average with this decay, such as 0.9
    #[arg(long, value_name = "DECAY")]
    ema: Option<f64>,
    /// One weight for each checkpoint, as in 1,2,3. They are divided by their sum
    #[arg(
        long,
        value_name = "W,...",
        value_delimiter = ',',
        allow_hyphen_values = true,
        conflicts_with = "ema"
    )]
    weights: Option<Vec<f64>>,
    /// Compress without loss
    #[arg(long)]
    compress: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Average {
    pub fn run(self) -> Result<Outcome> {
        let format = named_format(&self.output)?;
        let averaging = self.ema.map(Averaging::Ema).or(self.weights.map(Averaging::Weighted));
        let series = self.sources.open(&Progress::new())?;
        let averaged = series.averaged(&averaging.unwrap_or(Averaging::Mean))?;
        let progress = Progress::new();
        let options = SaveOptions::new()
            .limits(super::limits::chosen())
            .compress(self.compress)
            .progress(&progress);
        let bytes = written_bytes(&averaged.state, format);
        let report =
            with_bar(&progress, bytes, || averaged.export(&self.output, format, &options))?;
        text::warn(&report.warnings);
        let sources: Vec<_> =
            series.names().iter().map(|name| name.display().to_string()).collect();
        let text = match self.json {
            true => text::json(
                &json!({"sources": sources, "bytes": bytes, "left_out": report.left_out}),
            ),
            false => format!("averaged {}\n", text::counted(sources.len(), "checkpoint")),
        };
        Ok(text.into())
    }
}
