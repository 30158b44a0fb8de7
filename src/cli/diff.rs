use std::collections::HashSet;
use std::path::PathBuf;

use crate::{Change, Checkpoint, Difference, Progress, Result, State, Value, escape};
use serde_json::json;

use super::bar::with_bar;
use super::source::{Reading, total_bytes};
use super::{Outcome, text};

/// Compare two checkpoints to the bit; exit with 1 if they differ
///
/// Plain values and versions are compared only if both formats can hold them. Metadata is not compared.
#[derive(clap::Args)]
pub struct Diff {
    /// The first checkpoint
    a: PathBuf,
    /// The second checkpoint
    b: PathBuf,
    /// Compare only this part, such as model. A checkpoint that has no such part is taken whole
    #[arg(long, value_name = "NAME")]
    key: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    reading: Reading,
}

impl Diff {
    fn parts(&self, a: &Checkpoint, b: &Checkpoint) -> Result<(State, State)> {
        let Some(key) = &self.key else { return Ok((State::clone(a), State::clone(b))) };
        let part = |side: &Checkpoint| side.subtree(key).map_err(|e| e.in_file(side.path()));
        let has_key = |side: &Checkpoint| side.step().is_some() || side.value(key).is_ok();
        Ok(match (has_key(a), has_key(b)) {
            (true, false) => part(a).map(|own| (own.clone(), counterpart(&own, b, key)))?,
            (false, true) => part(b).map(|own| (counterpart(&own, a, key), own))?,
            _ => (part(a)?, part(b)?),
        })
    }

    pub fn run(self) -> Result<Outcome> {
        let progress = Progress::new();
        let a = self.reading.open(&self.a, &progress)?;
        let b = self.reading.open(&self.b, &Progress::new())?;
        // A sealed safetensors file may hold plain values, though its format has none.
        let is_flat = |side: &&Checkpoint| {
            !side.format().holds_plain_values() && side.plain_values().is_empty()
        };
        let flat = [&a, &b].into_iter().find(is_flat).map(Checkpoint::format);
        let flat = flat.filter(|_| a.format() != b.format());
        let (a, b) = self.parts(&a, &b)?;
        let mut differences = with_bar(&progress, total_bytes(&a, false), || crate::diff(&a, &b))?;
        if let Some(flat) = flat {
            let all = differences.len();
            let is_blob = |side: &Option<Value>| matches!(side, Some(Value::Blob(_)));
            differences.retain(|found| {
                found.change != Change::Version && (is_blob(&found.a) || is_blob(&found.b))
            });
            if differences.len() < all {
                text::note(format_args!(
                    "warning: only blobs were compared, since {flat} cannot hold {}",
                    text::counted(all - differences.len(), "other value")
                ));
            }
        }
        let text = if self.json {
            text::json(
                &json!({"identical": differences.is_empty(), "differences": differences.iter().map(as_json).collect::<Vec<_>>()}),
            )
        } else if differences.is_empty() {
            format!("identical: {}\n", text::counted(a.blobs().len(), "blob"))
        } else {
            let rows = differences
                .iter()
                .map(|found| vec![escape(&found.name).to_string(), describe(found)]);
            format!(
                "{}\n{}\n",
                text::table(&["NAME", "DIFFERENCE"], rows.collect()),
                text::counted(differences.len(), "difference")
            )
        };
        Ok(Outcome { text, is_negative: !differences.is_empty() })
    }
}

/// The blobs of a flat file to compare with `part`, which is the other side's `--key`. The flat
/// file may hold that part under the key as a prefix. It may also hold nothing but the part, whose
/// own names can start with the key too, as LLaMA's do with `model`.
fn counterpart(part: &State, flat: &Checkpoint, key: &str) -> State {
    let names: HashSet<_> = part.blobs().into_iter().map(|(name, _)| name).collect();
    let shared =
        |state: &State| state.blobs().iter().filter(|(name, _)| names.contains(name)).count();
    if let Some(under_key) = flat.subtree(key).ok().filter(|found| shared(found) >= shared(flat)) {
        return under_key;
    }
    let path = text::path(flat.path());
    text::note(format_args!("warning: {path} has no such key, so all of it is compared"));
    State::clone(flat)
}

fn describe(found: &Difference) -> String {
    match (&found.change, &found.a, &found.b) {
        (_, Some(only), None) => format!("only in A: {}", text::value(only)),
        (_, None, Some(only)) => format!("only in B: {}", text::value(only)),
        (Change::Elements { count, max, mean, .. }, Some(Value::Blob(blob)), _) => {
            format!(
                "{} of {}, by at most {} (mean {})",
                text::grouped(*count),
                text::counted(blob.count(), "element"),
                text::number(*max),
                text::number(*mean)
            )
        }
        (Change::Version, Some(Value::Blob(a)), Some(Value::Blob(b))) => {
            format!(
                "version {} in A, {} in B",
                text::value(&a.version().into()),
                text::value(&b.version().into())
            )
        }
        (_, Some(a), Some(b)) => format!("{} in A, {} in B", text::value(a), text::value(b)),
        (_, None, None) => unreachable!("one side has the name"),
    }
}

fn as_json(found: &Difference) -> serde_json::Value {
    let change = match found.change {
        Change::Presence if found.b.is_none() => "only_in_a",
        Change::Presence => "only_in_b",
        Change::Form => "form",
        Change::Elements { .. } => "elements",
        Change::Version => "version",
        _ => "value",
    };
    let mut entry = json!({"name": found.name, "change": change, "a": found.a.as_ref().map(text::json_value), "b": found.b.as_ref().map(text::json_value)});
    if let Change::Elements { count, max, mean, .. } = found.change {
        entry["count"] = json!(count);
        entry["max"] = text::json_number(max);
        entry["mean"] = text::json_number(mean);
    }
    entry
}
