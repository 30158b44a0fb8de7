//! The seal's keys, and the marks by which a header is known to be as we wrote it.
//!
//! Tools copy the metadata when they rewrite a file, so the keys alone prove nothing. But a JSON
//! writer never puts two spaces before a colon, and we do, twice, at fixed offsets. A header with
//! either mark must match its hash. One with neither has been laid out anew by another tool.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use super::METADATA;
use crate::base::error::{Result, ensure, err};
use crate::base::hash::{HASH_BYTES, Hasher, hash};
use crate::flow::Named;

pub(super) const VERSION: &str = "parablob.seal";
const HEADER_HASH: &str = "parablob.header";
/// The hashes of each storage's values, in the header's order.
pub(super) const HASHES: &str = "parablob.hashes";
/// How many chunks one hash covers, if that is more than one.
pub(super) const CHUNKS_PER_HASH: &str = "parablob.chunks_per_hash";
/// Pairs of positions in the header: a tensor, and the earlier one that it is a copy of.
pub(super) const TIES: &str = "parablob.ties";
/// The positions of the `F64` tensors whose last axis is the two parts of a `c128`.
pub(super) const COMPLEX: &str = "parablob.complex";
/// The encoded tree, unless the state is a flat map of tensors.
pub(super) const TREE: &str = "parablob.tree";
/// The value of [`TREE`] when the tree is too large for the header, and is the last tensor.
pub(super) const TREE_IN_TENSOR: &str = "tensor";
const KEYS: [&str; 7] = [VERSION, HEADER_HASH, HASHES, CHUNKS_PER_HASH, TIES, COMPLEX, TREE];

pub(super) const THIS_VERSION: &str = "1";
pub(super) const HASH_DIGITS: usize = 2 * HASH_BYTES;

/// How every sealed header starts. The header's own hash follows.
pub(super) const OPENING: &str = r#"{"__metadata__":{"parablob.seal"  :"1","parablob.header"  :""#;
/// Where in `OPENING` the two marks are. The version lies between them.
const MARKS: [Range<usize>; 2] = [17..35, 39..59];
const HEADER_HASH_AT: Range<usize> = 8 + OPENING.len()..8 + OPENING.len() + HASH_DIGITS;
/// The bytes at the start of a file that hold the marks and the header's hash.
pub(super) const MARKED_BYTES: usize = HEADER_HASH_AT.end;

/// `start` is the start of a file.
pub(super) fn is_marked(start: &[u8]) -> bool {
    let header = start.get(8..).unwrap_or_default();
    MARKS.iter().any(|mark| header.get(mark.clone()) == Some(OPENING[mark.clone()].as_bytes()))
}

/// The hash of the length and the header, but for the digits that will hold it.
fn header_hash(header: &[u8]) -> String {
    let mut hasher = Hasher::new();
    hasher.write(&header[..HEADER_HASH_AT.start]);
    hasher.write(&header[HEADER_HASH_AT.end..]);
    to_hex(&hasher.finish_128().to_le_bytes())
}

pub(super) fn put_header_hash(header: &mut [u8]) {
    let digits = header_hash(header);
    header[HEADER_HASH_AT].copy_from_slice(digits.as_bytes());
}

pub(super) fn check_header(header: &[u8]) -> Result<()> {
    let holds = header[HEADER_HASH_AT] == *header_hash(header).as_bytes();
    ensure!(holds, Damaged, "the header fails its checksum");
    Ok(())
}

/// Takes a seal's keys out of the metadata, and says whether there were any.
pub(super) fn remove_from(metadata: &mut BTreeMap<String, String>) -> bool {
    let before = metadata.len();
    metadata.retain(|key, _| !KEYS.contains(&key.as_str()));
    metadata.len() < before
}

/// The hash that stands for these neighbouring chunks, given the hash of each.
pub(super) fn joined(chunk_hashes: &[u128]) -> u128 {
    match chunk_hashes {
        [only] => *only,
        several => hash(bytemuck::cast_slice(several)),
    }
}

/// Gives each blob a name that the header can hold: its flat name, or else that with `#2`, `#3`
/// and so on.
pub(super) fn make_names_unique(blobs: &mut [Named<'_>]) {
    let mut taken = HashSet::with_capacity(blobs.len() + 1);
    taken.insert(METADATA);
    let repeated: Vec<_> = (0..blobs.len()).filter(|&at| !taken.insert(&blobs[at].0)).collect();
    if repeated.is_empty() {
        return;
    }
    let mut taken: HashSet<_> = taken.into_iter().map(str::to_owned).collect();
    let mut last_numbers = BTreeMap::new();
    for at in repeated {
        let name = &mut blobs[at].0;
        let number = last_numbers.entry(name.clone()).or_insert(1usize);
        *name = loop {
            *number += 1;
            let numbered = format!("{name}#{number}");
            if taken.insert(numbered.clone()) {
                break numbered;
            }
        };
    }
}

pub(super) fn to_hex(bytes: &[u8]) -> String {
    let digit = |value: u8| char::from(b"0123456789abcdef"[usize::from(value)]);
    bytes.iter().flat_map(|byte| [digit(byte >> 4), digit(byte & 15)]).collect()
}

pub(super) fn from_hex(key: &str, text: &str) -> Result<Vec<u8>> {
    let digit = |digit: u8| char::from(digit).to_digit(16);
    let (pairs, odd) = text.as_bytes().as_chunks();
    let bytes = pairs.iter().map(|&[high, low]| Some((digit(high)? << 4 | digit(low)?) as u8));
    let bytes = bytes.collect::<Option<_>>().filter(|_| odd.is_empty());
    bytes.ok_or_else(|| err!(Damaged, "the seal's {key} is not hexadecimal"))
}

#[cfg(test)]
#[test]
fn the_marks_are_the_two_keys_with_their_spaces() {
    let marks = MARKS.map(|mark| &OPENING[mark]);
    assert_eq!(marks, [format!("\"{VERSION}\"  :"), format!("\"{HEADER_HASH}\"  :")]);
    assert!(OPENING.contains(&format!(":\"{THIS_VERSION}\",")));
}
