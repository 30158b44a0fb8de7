//! Telling a file's format from its contents.

use std::cell::OnceCell;

use super::handler::KnownBy;
use super::{Format, Opening, archive, protobuf};
use crate::backend::Input;
use crate::base::error::{Result, ensure, err};

/// Formats that we know and do not read: where their magic is, the magic, and what to call them.
const UNREAD: [(usize, &[u8], &str); 8] = [
    (0, b"\x89HDF\r\n\x1a\n", "HDF5, as Keras and h5py write it"),
    (0, b"lmgg", "GGML, which GGUF has replaced"),
    (4, b"TFL3", "TensorFlow Lite"),
    (257, b"ustar", "a tar archive"),
    (0, b"\x1f\x8b\x08", "gzip (unpack it first)"),
    (0, b"\x28\xb5\x2f\xfd", "zstd (unpack it first)"),
    (0, b"\xfd7zXZ", "xz (unpack it first)"),
    (2, b"\x89parablob root", "the root of a store (open its folder)"),
];

/// What a format may look at to know its own files.
pub(super) struct Probe<'a> {
    pub input: &'a Input,
    /// The first 4 KiB.
    pub head: Vec<u8>,
    zip_names: OnceCell<Result<Vec<String>>>,
}

impl<'a> Probe<'a> {
    pub fn new(input: &'a Input) -> Result<Self> {
        let head = input.read_vec(0, input.len().min(4096))?;
        Ok(Self { input, head, zip_names: OnceCell::new() })
    }

    /// The names of the entries, if this is a zip archive.
    pub fn zip_names(&self) -> Result<Option<&[String]>> {
        if !matches!(self.head[..], [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..]) {
            return Ok(None);
        }
        let names = self.zip_names.get_or_init(|| archive::names(self.input));
        names.as_deref().map(Some).map_err(Clone::clone)
    }
}

pub(crate) fn detect(opening: &Opening<'_>) -> Result<Format> {
    ensure!(opening.input.len() > 0, Truncated, "the file is empty");
    let probe = Probe::new(opening.input)?;
    // The order of the table matters. A safetensors file starts with a length, which can look like
    // any short magic, so that format comes before those that have one.
    for &format in Format::ALL {
        if let KnownBy::Contents(is_own) = format.handler().known_by
            && is_own(&probe)?
        {
            return Ok(format);
        }
    }
    let head = &probe.head;
    let unread =
        |what: &str| Err(err!(Unsupported, "this is {what}, which parablob does not read"));
    if probe.zip_names()?.is_some_and(|names| names.iter().any(|name| name.ends_with(".h5"))) {
        unread("a Keras archive, whose weights are HDF5")
    } else if let Some([first, ..]) = probe.zip_names()? {
        unread(&format!("a zip archive that holds \"{first}\" (unpack it first)"))
    } else if let Some((.., what)) = UNREAD
        .iter()
        .find(|(at, magic, _)| head.get(*at..).is_some_and(|rest| rest.starts_with(magic)))
    {
        unread(what)
    } else if let Some(description) = describe_text(head) {
        Err(err!(Foreign, "{description}"))
    } else {
        protobuf::detect(opening)?
            .ok_or_else(|| err!(Foreign, "this is in no format that parablob knows"))
    }
}

/// Describes a file that is text, such as the error page or the pointer that a failed download
/// leaves under a model's name.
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
