//! Text and tables in a page.

use std::fmt::{self, Display, Write};

use crate::base::error::escape;

/// Text from a file, which stays text in an element or in an attribute.
pub(super) struct Text<'a>(pub &'a str);

impl Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        escape(self.0).to_string().chars().try_for_each(|c| match c {
            '&' => f.write_str("&amp;"),
            '<' => f.write_str("&lt;"),
            '>' => f.write_str("&gt;"),
            '"' => f.write_str("&quot;"),
            '\'' => f.write_str("&#39;"),
            _ => f.write_char(c),
        })
    }
}

pub(super) fn code(name: &str) -> String {
    format!("<code>{}</code>", Text(name))
}

/// The end of a name, which is where long names differ.
pub(super) fn tail(name: &str, most: usize) -> String {
    match name.char_indices().rev().nth(most) {
        Some((at, _)) => format!("…{}", name[at..].chars().skip(2).collect::<String>()),
        None => name.into(),
    }
}

/// The cells are HTML already.
pub(super) fn table(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let rows = rows.into_iter().map(|row| format!("<tr><td>{}</td></tr>", row.join("</td><td>")));
    format!(
        "<table><tr><th>{}</th></tr>{}</table>",
        headings.join("</th><th>"),
        rows.collect::<String>()
    )
}

/// A table that is closed at first, or nothing if it has no rows.
pub(super) fn folded(summary: &str, headings: &[&str], rows: Vec<Vec<String>>) -> String {
    const MOST_ROWS: usize = 5000;
    let count = rows.len();
    if count == 0 {
        return String::new();
    }
    let cut = if count > MOST_ROWS {
        format!(", of which the first {MOST_ROWS} are shown")
    } else {
        String::new()
    };
    let table = table(headings, rows.into_iter().take(MOST_ROWS));
    format!("<details><summary>{summary}: {count}{cut}</summary>{table}</details>")
}
