//! Telling a file's format from its contents.

use super::{Format, Opening, archive, mxnet, numpy, protobuf, pytorch, safetensors};
use crate::error::{Result, ensure, err};
use crate::format::is_pblob;

/// Formats that we know and do not read: where their magic is, the magic, and what to call them.
const UNREAD: [(usize, &[u8], &str); 8] = [
    (0, b"\x89HDF\r\n\x1a\n", "HDF5"),
    (0, b"GGUF", "GGUF"),
    (4, b"TFL3", "TensorFlow Lite"),
    (257, b"ustar", "a tar archive"),
    (0, b"\x1f\x8b\x08", "gzip (unpack it first)"),
    (0, b"\x28\xb5\x2f\xfd", "zstd (unpack it first)"),
    (0, b"\xfd7zXZ", "xz (unpack it first)"),
    (2, b"\x89parablob root", "the root of a store (open its folder)"),
];

pub(crate) fn detect(opening: &Opening<'_>) -> Result<Format> {
    let input = opening.input;
    ensure!(input.len() > 0, Truncated, "the file is empty");
    let head = input.read_vec(0, input.len().min(4096))?;
    let unread =
        |what: &str| Err(err!(Unsupported, "this is {what}, which parablob does not read"));
    // The first bytes of a safetensors file are a length, which can look like any short magic.
    Ok(if is_pblob(input, &head)? {
        Format::Pblob
    } else if safetensors::is_file(&head) || safetensors::is_index(input, &head)? {
        Format::Safetensors
    } else if head.starts_with(numpy::MAGIC) {
        Format::Npy
    } else if head.starts_with(&mxnet::MAGIC) {
        Format::Mxnet
    } else if head.starts_with(b"PK\x03\x04") || head.starts_with(b"PK\x05\x06") {
        let names = archive::names(input)?;
        match pytorch::top_folder(names.iter()) {
            Some(_) => Format::Pytorch,
            None if names.is_empty() || names.iter().any(|name| name.ends_with(".npy")) => {
                Format::Npz
            }
            None => {
                return unread(&format!(
                    "a zip archive that holds \"{}\" (unpack it first)",
                    names[0]
                ));
            }
        }
    } else if pytorch::is_legacy(&head) {
        Format::Pytorch
    } else if protobuf::singa::is_snapshot(&head) {
        Format::SingaSnapshot
    } else if let Some((.., what)) = UNREAD
        .iter()
        .find(|(at, magic, _)| head.get(*at..).is_some_and(|rest| rest.starts_with(magic)))
    {
        return unread(what);
    } else if matches!(head[..], [0x80, 2..=5, ..]) {
        return unread("a pickle that torch.save did not write");
    } else if let Some(description) = describe_text(&head) {
        return Err(err!(Foreign, "{description}"));
    } else {
        protobuf::detect(opening)?
            .ok_or_else(|| err!(Foreign, "this is in no format that parablob knows"))?
    })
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
