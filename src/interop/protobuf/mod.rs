//! The formats that are protobuf messages, walked in place: SINGA's, Caffe's and ONNX.

pub(super) mod caffe;
mod fields;
pub(super) mod onnx;
mod repeated;
pub(super) mod singa;

use std::collections::BTreeSet;

use super::cursor::Cursor;
use super::handler::KnownBy;
use super::{Format, Opening};
use crate::base::error::{ErrorKind, Result, ensure, err};

const LARGEST_MESSAGE: usize = i32::MAX as usize;

fn check_size(bytes: usize) -> Result<()> {
    ensure!(
        bytes <= LARGEST_MESSAGE,
        Limit,
        "{bytes} bytes are past protobuf's 2 GiB limit for one message"
    );
    Ok(())
}

/// A field's number and wire type.
type Tag = (u64, u64);

/// The top-level fields that a format's message may have.
pub(super) struct Signature {
    allows: fn(Tag) -> bool,
    needs_one_of: &'static [Tag],
}

fn signature(format: Format) -> Option<&'static Signature> {
    match &format.handler().known_by {
        KnownBy::Fields(signature) => Some(signature),
        KnownBy::Contents(_) | KnownBy::Folder => None,
    }
}

/// The kinds of field at the top of the file, as far as it parses. One that is cut short counts.
fn top_level_tags(opening: &Opening<'_>) -> Result<BTreeSet<Tag>> {
    let mut cursor = Cursor::new(opening.input);
    let mut tags = BTreeSet::new();
    // Unpacked values are a field each, and tell nothing new after the first few.
    for _ in 0..1 << 20 {
        let start = cursor.position;
        let Ok(tag) = fields::varint(&mut cursor) else { break };
        tags.insert((tag >> 3, tag & 7));
        cursor.position = start;
        match fields::next(&mut cursor, opening.input.len()) {
            Err(error) if error.kind() == ErrorKind::Io => return Err(error),
            Ok(_) if tags.len() < 64 => {}
            _ => break,
        }
    }
    Ok(tags)
}

/// Refuses a message whose fields are another format's, which would otherwise parse as empty.
fn expect_signature(opening: &Opening<'_>, format: Format) -> Result<()> {
    let Signature { allows, .. } = signature(format).expect("it is a protobuf format");
    match top_level_tags(opening)?.into_iter().find(|&tag| !allows(tag)) {
        Some((number, wire_type)) => Err(err!(
            Foreign,
            "this is not {format}: its field {number} has the wire type {wire_type}"
        )),
        None => Ok(()),
    }
}

/// Protobuf has no magic, so the formats are told by their fields, and then by which one reads.
pub(super) fn detect(opening: &Opening<'_>) -> Result<Option<Format>> {
    let tags = top_level_tags(opening)?;
    let fits = |Signature { allows, needs_one_of }: &Signature| {
        tags.iter().all(|&tag| allows(tag)) && needs_one_of.iter().any(|tag| tags.contains(tag))
    };
    let mut candidates: Vec<_> =
        Format::ALL.iter().copied().filter(|&format| signature(format).is_some_and(fits)).collect();
    let looks_like_onnx =
        onnx::is_tensor(&tags) || onnx::is_model(&tags) && candidates.contains(&Format::Onnx);
    if onnx::is_tensor(&tags) {
        // A lone ONNX tensor also parses as an empty Caffe blob with two of its four lengths
        // missing, which no real file is.
        candidates.retain(|&format| format != Format::CaffeBlob);
        candidates.push(Format::Onnx);
    }
    // SINGA's messages have so few fields that most others fit them too, so they are the last guess.
    candidates.sort_by_key(|format| match format {
        Format::CaffeBlob | Format::Onnx => 1,
        Format::SingaCheckpoint => 2,
        Format::SingaBlob => 3,
        _ => 0,
    });
    let readable: Vec<_> = match &candidates[..] {
        [_, _, ..] => candidates
            .iter()
            .copied()
            // A format whose only complaint is a missing external file has parsed the message.
            .filter(|&format| {
                super::read(format, opening)
                    .err()
                    .is_none_or(|error| error.kind() == ErrorKind::NotFound)
            })
            .collect(),
        _ => Vec::new(),
    };
    let tells_nothing = tags.len() == 1 && tags.iter().all(|tag| tag.0 == 1);
    match readable[..] {
        [format] => Ok(Some(format)),
        [first, second, ..] => Err(err!(
            Foreign,
            "the bytes are ambiguous: they read as {first} and as {second}; name the format with --from"
        )),
        [] if looks_like_onnx => Ok(Some(Format::Onnx)),
        [] if tells_nothing => Err(err!(
            Foreign,
            "the bytes are ambiguous: several protobuf formats start so; name the format with --from"
        )),
        [] => Ok(candidates.first().copied()),
    }
}
