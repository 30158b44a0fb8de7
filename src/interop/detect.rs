//! Telling a file's format from its contents.

use super::{Format, safetensors};
use crate::error::{Result, ensure, err};
use crate::format::is_pblob;
use crate::storage::Input;

pub(crate) fn detect(input: &Input) -> Result<Format> {
    ensure!(input.len() > 0, Truncated, "the file is empty");
    let head = input.read_vec(0, input.len().min(4096))?;
    if is_pblob(input, &head)? {
        return Ok(Format::Pblob);
    } else if safetensors::is_file(&head) || safetensors::is_index(input, &head)? {
        return Ok(Format::Safetensors);
    }
    Err(err!(
        Foreign,
        "{}",
        describe_text(&head).unwrap_or_else(|| "this is in no format that parablob knows".into())
    ))
}

/// Names what failed downloads leave under a model's name.
fn describe_text(head: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(head);
    let text = text.trim_start_matches('\u{feff}').trim();
    let mut unprintable = text
        .chars()
        .filter(|&c| c == char::REPLACEMENT_CHARACTER || c.is_control() && !c.is_whitespace());
    // The head may end inside a character.
    if unprintable.nth(usize::from(head.len() == 4096)).is_some() {
        return None;
    }
    let start: String = text.lines().next().unwrap_or("").chars().take(80).collect();
    Some(if text.starts_with("version https://git-lfs") {
        "this is a Git LFS pointer, not the model; fetch the model with `git lfs pull`".into()
    } else if text.starts_with('<') {
        format!("this is a web page or a server's error page, not a model; it starts with: {start}")
    } else {
        format!(
            "this is text, perhaps a server's error message, and not a model; it starts with: {start}"
        )
    })
}
