//! The formats that are protobuf messages, walked in place: SINGA's, Caffe's and ONNX.

pub(super) mod caffe;
mod fields;
pub(super) mod onnx;
mod repeated;
pub(super) mod singa;

use std::collections::BTreeSet;

use super::cursor::Cursor;
use super::{Format, Opening};
use crate::error::{ErrorKind, Result, ensure, err};
use crate::wire::{DELIMITED as LEN, FIXED32, FIXED64, VARINT};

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

/// The top-level fields that a format's message may have, and those of which it needs one.
fn signature(format: Format) -> (fn(Tag) -> bool, &'static [Tag]) {
    match format {
        Format::SingaBlob => (
            |tag| {
                matches!(
                    tag,
                    (1, VARINT | LEN) | (2, LEN | FIXED32) | (16 | 18, VARINT) | (17, LEN)
                )
            },
            &[(1, VARINT), (2, LEN), (2, FIXED32), (16, VARINT)],
        ),
        Format::SingaCheckpoint => {
            (|tag| matches!(tag, (2 | 3, VARINT | LEN) | (4 | 5, LEN)), &[(4, LEN)])
        }
        Format::CaffeBlob => (
            |tag| {
                matches!(
                    tag,
                    (1..=5 | 10 | 11, VARINT)
                        | (5..=9 | 12 | 13, LEN)
                        | (5 | 6, FIXED32)
                        | (8 | 9, FIXED64)
                )
            },
            &[(5, LEN), (5, FIXED32), (6, LEN), (7, LEN), (8, LEN), (8, FIXED64), (12, LEN)],
        ),
        Format::CaffeModel => (
            |tag| matches!(tag, (1..=4 | 6 | 8, LEN) | (4 | 5 | 7, VARINT) | (9.., _)),
            &[(2, LEN), (100, LEN)],
        ),
        Format::CaffeSolver => (|tag| matches!(tag, (1 | 4, VARINT) | (2 | 3, LEN)), &[(3, LEN)]),
        _ => (|tag| matches!(tag, (1 | 5, VARINT) | (2..=4 | 6.., LEN)), &[(7, LEN)]),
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
    match top_level_tags(opening)?.into_iter().find(|&tag| !signature(format).0(tag)) {
        Some((number, wire_type)) => Err(err!(
            Foreign,
            "this is not {format}: its field {number} has the wire type {wire_type}"
        )),
        None => Ok(()),
    }
}

/// Protobuf has no magic, so the formats are told by their fields, and then by which one reads.
pub(super) fn detect(opening: &Opening<'_>) -> Result<Option<Format>> {
    use Format::*;
    let tags = top_level_tags(opening)?;
    let fits = |format: &Format| {
        let (allows, needs) = signature(*format);
        tags.iter().all(|&tag| allows(tag)) && needs.iter().any(|tag| tags.contains(tag))
    };
    let candidates: Vec<_> = [CaffeModel, CaffeSolver, CaffeBlob, Onnx, SingaCheckpoint, SingaBlob]
        .into_iter()
        .filter(fits)
        .collect();
    let readable: Vec<_> = match &candidates[..] {
        [_, _, ..] => candidates
            .iter()
            .copied()
            .filter(|&format| super::read(format, opening).is_ok())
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
        [] if tells_nothing => Err(err!(
            Foreign,
            "the bytes are ambiguous: several protobuf formats start so; name the format with --from"
        )),
        [] => Ok(candidates.first().copied()),
    }
}
