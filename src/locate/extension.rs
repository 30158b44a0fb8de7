//! What a file's extension promises, and the warnings when that is not kept.

use std::fmt::Display;
use std::path::Path;

use crate::base::warning::{Warning, warning};
use crate::interop::Format;

pub(super) fn other_format(path: &Path) -> Option<Format> {
    Format::from_extension(path).filter(|&format| format != Format::Pblob)
}

pub(super) fn misnamed(path: &Path, format: Format, reason: impl Display) -> Warning {
    warning!(
        Misnamed,
        "{} is written as a .pblob file, which only parablob reads, and not as {format}: {reason}",
        path.display()
    )
}
