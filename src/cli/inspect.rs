use std::collections::HashMap;
use std::path::PathBuf;

use crate::{Format, LazyBlob, Progress, Result, State, Stats, Value, escape};
use serde_json::json;

use super::bar::with_bar;
use super::source::{Reading, total_bytes};
use super::{Outcome, text};

/// List a checkpoint's blobs, values and metadata
#[derive(clap::Args)]
pub struct Inspect {
    /// The checkpoint to read
    src: PathBuf,
    /// List only this part, such as model
    #[arg(long, value_name = "NAME")]
    key: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Read the values, and add each blob's range, mean, deviation, NaNs, infinities and histogram
    #[arg(long)]
    stats: bool,
    #[command(flatten)]
    reading: Reading,
}

struct Row<'a> {
    name: String,
    blob: &'a LazyBlob,
    /// The first name of the same storage, if this is a later one.
    tied_to: Option<String>,
    /// GGUF's type, if the blob is the bytes of a quantized tensor.
    quantized: Option<&'a str>,
    stats: Option<Stats>,
}

impl Inspect {
    pub fn run(self) -> Result<Outcome> {
        let progress = Progress::new();
        let file = self.reading.open(&self.src, &progress)?;
        let format = file.format();
        let source = match &self.key {
            Some(key) => file.subtree(key).map_err(|error| error.in_file(file.path()))?,
            None => file.into_state(),
        };
        let mut first_names = HashMap::new();
        let row = |(name, blob): (String, _)| {
            let blob: &LazyBlob = blob;
            let tied_to = first_names.get(&blob.storage_id()).cloned();
            first_names.entry(blob.storage_id()).or_insert_with(|| name.clone());
            let quantized = match source.value(&name) {
                Ok(Value::Tagged(tag, _)) => tag.strip_prefix("gguf."),
                _ => None,
            };
            Ok(Row {
                name,
                blob,
                tied_to,
                quantized,
                stats: self.stats.then(|| blob.stats()).transpose()?,
            })
        };
        let passes = if self.stats { 2 } else { 0 };
        let rows = with_bar(&progress, total_bytes(&source, false).saturating_mul(passes), || {
            source.blobs().into_iter().map(row).collect::<Result<Vec<_>>>()
        })?;
        let text = match self.json {
            true => as_json(&source, format, &rows),
            false => as_table(&source, format, &rows, self.stats),
        };
        Ok(text.into())
    }
}

fn total_elements(rows: &[Row<'_>]) -> u64 {
    rows.iter()
        .filter(|row| row.tied_to.is_none())
        .fold(0, |total, row| total.saturating_add(row.blob.count() as u64))
}

fn as_json(source: &State, format: Format, rows: &[Row<'_>]) -> String {
    let blob = |Row { name, blob, tied_to, quantized, stats }: &Row<'_>| {
        let mut entry = json!({"name": name, "dtype": blob.dtype().name(), "shape": blob.shape(), "bytes": blob.size(), "version": blob.version(), "tied_to": tied_to});
        if let Some(kind) = quantized {
            entry["quantized"] = json!(kind);
        }
        if let Some(stats) = stats {
            entry["stats"] = json!({
                "min": stats.min, "max": stats.max, "mean": stats.mean, "deviation": stats.deviation,
                "nans": stats.nans, "infinities": stats.infinities, "histogram": stats.histogram,
            });
        }
        entry
    };
    let values = source
        .plain_values()
        .into_iter()
        .map(|(name, value)| json!({"name": name, "value": text::json_value(value)}));
    text::json(&json!({
        "format": format.name(),
        "blobs": rows.iter().map(blob).collect::<Vec<_>>(),
        "values": values.collect::<Vec<_>>(),
        "metadata": source.metadata(),
        "elements": total_elements(rows),
        "bytes": total_bytes(source, true),
    }))
}

fn sparkline(histogram: &[u64]) -> String {
    const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let tallest = histogram.iter().copied().max().unwrap_or(0) as f64;
    histogram
        .iter()
        .map(
            |&count| {
                if count == 0 {
                    '·'
                } else {
                    BARS[(count as f64 / tallest * 7.0).round() as usize]
                }
            },
        )
        .collect()
}

fn as_table(source: &State, format: Format, rows: &[Row<'_>], with_stats: bool) -> String {
    const MOST_VALUES: usize = 40;
    let cells = |Row { name, blob, tied_to, quantized, stats }: &Row<'_>| {
        let mut cells = vec![
            escape(name).to_string(),
            blob.dtype().to_string(),
            format!("{:?}", blob.shape()),
            text::size(blob.size() as u64),
        ];
        if let Some(stats) = stats {
            cells.extend(
                [stats.min, stats.max, stats.mean, stats.deviation]
                    .map(|figure| if figure.is_nan() { "-".into() } else { text::number(figure) }),
            );
            cells.extend([
                text::grouped(stats.nans),
                text::grouped(stats.infinities),
                sparkline(&stats.histogram),
            ]);
        }
        let notes = [
            quantized.map(|kind| format!("blocks of {}", escape(kind))),
            tied_to.as_ref().map(|first| format!("tied to {}", escape(first))),
            blob.version().map(|version| format!("version {version}")),
        ];
        cells.push(notes.into_iter().flatten().collect::<Vec<_>>().join(", "));
        cells
    };
    let statistics: &[_] = if with_stats {
        &[">MIN", ">MAX", ">MEAN", ">DEVIATION", ">NAN", ">INF", "HISTOGRAM"]
    } else {
        &[]
    };
    let mut sections = Vec::new();
    if !rows.is_empty() {
        sections.push(text::table(
            &[&["NAME", "TYPE", "SHAPE", ">SIZE"], statistics, &[""]].concat(),
            rows.iter().map(cells).collect(),
        ));
    }
    let mut values = source.plain_values();
    let count = values.len();
    if count > MOST_VALUES {
        // One long list, such as a vocabulary, must not hide all that comes after it, so only the
        // first three items of each list are shown.
        values.retain(|(name, _)| {
            name.rsplit('.')
                .next()
                .and_then(|last| last.parse::<usize>().ok())
                .is_none_or(|at| at < 3)
        });
    }
    values.truncate(MOST_VALUES);
    if !values.is_empty() {
        let shown =
            values.iter().map(|(name, value)| vec![escape(name).to_string(), text::value(value)]);
        let more = if count > values.len() {
            format!("and {} more, which --json lists\n", count - values.len())
        } else {
            String::new()
        };
        sections.push(text::table(&["NAME", "VALUE"], shown.collect()) + &more);
    }
    if !source.metadata().is_empty() {
        let entries = source.metadata().iter().map(|(key, value)| {
            vec![escape(key).to_string(), text::shortened(escape(value).to_string())]
        });
        sections.push(text::table(&["METADATA", "VALUE"], entries.collect()));
    }
    let blobs = text::counted(rows.len(), "blob");
    let elements = text::counted(total_elements(rows) as usize, "element");
    sections.push(format!(
        "{}: {blobs}, {elements}, {}\n",
        format,
        text::size(total_bytes(source, true))
    ));
    sections.join("\n")
}
