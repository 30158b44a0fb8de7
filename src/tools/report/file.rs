//! What a page says of one checkpoint: its tree, with sizes and histograms.

use indexmap::IndexMap;

use super::html::{Text, code, folded};
use super::{charts, layers};
use crate::base::error::Result;
use crate::base::figures::{number, size};
use crate::flow::LazyBlob;
use crate::state::Value;
use crate::tools::health::Visit;

/// The most levels that the tree has. The rest of a longer name is shown as one label.
const DEEPEST: usize = 8;
/// Among more blobs than this, only a branch that has most of them starts open.
const MOST_OPEN: usize = 60;

type Leaf<'a> = (&'a str, &'a LazyBlob);

pub(super) fn describe(visit: &Visit<'_>) -> Result<String> {
    let blobs = visit.state.blobs();
    let names: Vec<_> = blobs.iter().map(|(name, _)| &name[..]).collect();
    let order = layers::reading_order(&names);
    let leaves: Vec<_> = order.into_iter().map(|at| (names[at], blobs[at].1)).collect();
    let plain =
        visit.state.plain_values().into_iter().map(|(name, value)| vec![code(&name), shown(value)]);
    let metadata =
        visit.state.metadata().iter().map(|(key, text)| vec![code(key), shortened(text)]);
    Ok(format!(
        r#"<h2>Blobs</h2><div class="tree">{}</div><p></p>{}{}"#,
        branches(&leaves, 0, 0)?,
        folded("Plain values", &["name", "value"], plain.collect()),
        folded("Metadata", &["key", "text"], metadata.collect())
    ))
}

fn shortened(text: &str) -> String {
    let start: String = text.chars().take(80).collect();
    format!("{}{}", Text(&start), if start.len() < text.len() { "…" } else { "" })
}

fn shown(value: &Value) -> String {
    match value.untagged() {
        Value::Bool(value) => value.to_string(),
        Value::Int(value) => shortened(&value.to_string()),
        Value::Float(value) => format!("{value:?}"),
        Value::Str(text) => shortened(text),
        other => other.description().into(),
    }
}

/// The names share their first `skipped` bytes.
fn branches(leaves: &[Leaf<'_>], skipped: usize, depth: usize) -> Result<String> {
    let mut children = IndexMap::<_, Vec<Leaf<'_>>>::new();
    for (at, &(name, blob)) in leaves.iter().enumerate() {
        let parent = name[skipped..].split_once('.').filter(|_| depth < DEEPEST);
        children.entry(parent.map(|(parent, _)| parent).ok_or(at)).or_default().push((name, blob));
    }
    let describe = |(parent, under): (&Result<&str, usize>, &Vec<Leaf<'_>>)| match (
        parent,
        &under[..],
    ) {
        (Ok(parent), [_, _, ..]) => {
            let is_open = 2 * under.len() > leaves.len() || leaves.len() <= MOST_OPEN;
            Ok(format!(
                r#"<details{}><summary>{} <span class="quiet">{} blobs, {}</span></summary>{}</details>"#,
                if is_open { " open" } else { "" },
                code(parent),
                under.len(),
                size(under.iter().map(|(_, blob)| blob.size() as u64).sum()),
                branches(under, skipped + parent.len() + 1, depth + 1)?
            ))
        }
        _ => leaf(under[0], skipped),
    };
    children.iter().map(describe).collect()
}

fn leaf((name, blob): Leaf<'_>, skipped: usize) -> Result<String> {
    let stats = blob.stats()?;
    let summary = match (stats.nans, stats.infinities) {
        _ if blob.count() == 0 => String::new(),
        (0, 0) => format!("{} ± {}", number(stats.mean), number(stats.deviation)),
        (nans, infinities) => format!("<b>{nans} NaN, {infinities} infinite</b>"),
    };
    Ok(format!(
        r#"<div class="leaf"><code title="{}">{}</code><span class="wide">{}</span><span>{}</span><span class="wide">{summary}</span>{}</div>"#,
        Text(name),
        Text(&name[skipped..]),
        blob.form,
        size(blob.size() as u64),
        charts::histogram(&stats.histogram, stats.min, stats.max)
    ))
}
