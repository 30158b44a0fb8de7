//! Numbers, values and tables, for people.

use std::fmt::Display;
use std::io::Write;
use std::path::Path;

use crate::{LazyBlob, Value, Warning, escape};
use serde_json::json;
use unicode_width::UnicodeWidthStr;

pub use crate::base::figures::{number, size};

/// Prints a line on standard error. If that is closed, there is nobody to tell.
pub fn note(line: impl Display) {
    drop(writeln!(std::io::stderr(), "{line}"));
}

pub fn warn(warnings: &[Warning]) {
    warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));
}

pub fn path(path: &Path) -> String {
    escape(&crate::backend::shown(path).to_string_lossy()).to_string()
}

pub fn grouped(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{} {noun}{}", grouped(count as u64), if count == 1 { "" } else { "s" })
}

pub fn form(blob: &LazyBlob) -> String {
    format!("{}{:?}", blob.dtype(), blob.shape())
}

/// A leaf of the tree on one line, shortened if it is long.
pub fn value(leaf: &Value) -> String {
    let text = match leaf {
        Value::Null => "null".into(),
        Value::Bool(value) => value.to_string(),
        Value::Int(value) => value.to_string(),
        Value::Float(value) => format!("{value:?}"),
        Value::Str(text) => format!("\"{}\"", escape(text)),
        Value::Bytes(bytes) => format!("({})", counted(bytes.len(), "byte")),
        Value::Blob(blob) => form(blob),
        Value::Tagged(tag, inner) => format!("{}({})", escape(tag), value(inner)),
        Value::Map(_) => "{}".into(),
        _ => "[]".into(),
    };
    shortened(text)
}

pub fn shortened(text: String) -> String {
    text.char_indices()
        .nth(100)
        .map_or_else(|| text.clone(), |(end, _)| format!("{}...", &text[..end]))
}

/// A leaf as JSON. What JSON has no form for becomes a string.
pub fn json_value(leaf: &Value) -> serde_json::Value {
    match leaf.untagged() {
        Value::Null => json!(null),
        Value::Bool(value) => json!(value),
        Value::Int(int) => int
            .to::<i64>()
            .map(|small| json!(small))
            .or(int.to::<u64>().map(|large| json!(large)))
            .unwrap_or_else(|| json!(int.to_string())),
        Value::Float(value) => json_number(*value),
        Value::Str(text) => json!(text),
        Value::Bytes(bytes) => json!(bytes.escape_ascii().to_string()),
        Value::Blob(blob) => {
            json!({"dtype": blob.dtype().name(), "shape": blob.shape(), "version": blob.version()})
        }
        Value::Map(_) => json!({}),
        _ => json!([]),
    }
}

pub fn json_number(value: f64) -> serde_json::Value {
    if value.is_finite() { json!(value) } else { json!(value.to_string()) }
}

/// JSON that is as safe on a terminal as our other output.
pub fn json(document: &serde_json::Value) -> String {
    let mut text = String::new();
    for c in document.to_string().chars() {
        let is_plain = (' '..='~').contains(&c)
            || escape(c.encode_utf8(&mut [0; 4])).to_string().starts_with(c);
        if is_plain { text.push(c) } else { text += &format!("\\u{:04x}", u32::from(c)) }
    }
    text + "\n"
}

/// Aligns columns. A heading that starts with `>` has its column aligned to the right.
pub fn table(headings: &[&str], rows: Vec<Vec<String>>) -> String {
    // One very long name should not push every other row's columns off the screen.
    const WIDEST: usize = 100;
    let header: Vec<_> =
        headings.iter().map(|heading| heading.trim_start_matches('>').to_owned()).collect();
    let all = || [&header].into_iter().chain(&rows);
    let widths: Vec<_> = (0..headings.len())
        .map(|column| all().map(|row| row[column].width()).max().unwrap_or(0).min(WIDEST))
        .collect();
    let mut text = String::new();
    for row in all() {
        let cells = row.iter().zip(&widths).zip(headings).map(|((cell, width), heading)| {
            let padding = " ".repeat(width.saturating_sub(cell.width()));
            if heading.starts_with('>') { padding + cell } else { format!("{cell}{padding}") }
        });
        text += cells.collect::<Vec<_>>().join("  ").trim_end();
        text.push('\n');
    }
    text
}
