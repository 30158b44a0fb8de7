//! The two ends of a file, and how they lead to its index.

use bytes::Bytes;

use super::record;
use crate::backend::Input;
use crate::base::error::{Result, ensure, err};
use crate::base::hash::hash;
use crate::base::limits::Limits;
use crate::base::wire::{self, Field};

/// The record of field 1. Its line ends and its high byte show damage by a text-mode transfer.
pub(super) const MAGIC: &[u8; 16] = b"\x0a\x0e\x89parablob\r\n\x1a\n\0";
const END_MAGIC: &[u8; 8] = b"parablob";
const FOOTER_BYTES: usize = 48;

pub(super) fn footer(index_offset: usize, index_length: usize, index_hash: u128) -> Vec<u8> {
    let mut out = Vec::with_capacity(FOOTER_BYTES);
    wire::put_header(&mut out, record::FOOTER, FOOTER_BYTES - 2);
    for (number, value) in [(1, index_offset), (2, index_length)] {
        wire::put_varint(&mut out, number << 3 | wire::FIXED64);
        out.extend_from_slice(&value.to_le_bytes());
    }
    wire::put_bytes(&mut out, 3, &index_hash.to_le_bytes());
    wire::put_bytes(&mut out, 4, END_MAGIC);
    out
}

/// Whether either end is ours, so that damage to the other is reported as damage.
pub(crate) fn is_pblob(input: &Input, head: &[u8]) -> Result<bool> {
    if !head.is_empty() && (head.starts_with(MAGIC) || head.len() > 2 && MAGIC.starts_with(head)) {
        return Ok(true);
    }
    let Some(start) = input.len().checked_sub(FOOTER_BYTES) else { return Ok(false) };
    let tail = input.read_vec(start, FOOTER_BYTES)?;
    Ok(tail.ends_with(END_MAGIC) && tail.starts_with(&footer(0, 0, 0)[..3]))
}

/// The offset, the length and the hash of the index's record.
fn read_footer(input: &Input) -> Result<(usize, usize, u128)> {
    let head = input.read_vec(0, input.len().min(MAGIC.len()))?;
    if !MAGIC.starts_with(&head) {
        ensure!(is_pblob(input, &head)?, Foreign, "this is not a .pblob file");
        return Err(err!(Damaged, "the file's first bytes are damaged"));
    }
    ensure!(
        input.len() >= MAGIC.len() + FOOTER_BYTES,
        Truncated,
        "the file is cut short: it has only {} bytes",
        input.len()
    );
    let footer_offset = input.len() - FOOTER_BYTES;
    let tail = input.read_vec(footer_offset, FOOTER_BYTES)?;
    let number = |at: usize| usize::from_le_bytes(tail[at..at + 8].try_into().expect("8 bytes"));
    let offset = number(3);
    let length = number(12);
    let index_hash = u128::from_le_bytes(tail[22..38].try_into().expect("16 bytes"));
    let adjoins = offset >= MAGIC.len() && offset.checked_add(length) == Some(footer_offset);
    ensure!(
        adjoins || tail.ends_with(END_MAGIC),
        Truncated,
        "the file has no footer: it is cut short, or something was appended"
    );
    ensure!(
        adjoins && tail == footer(offset, length, index_hash),
        Damaged,
        "the footer is damaged, or bytes before it were added or lost"
    );
    Ok((offset, length, index_hash))
}

/// The verified contents of the index, and the offset of its record.
pub(super) fn read_index(input: &Input, limits: &Limits) -> Result<(Bytes, usize)> {
    let (offset, length, index_hash) = read_footer(input)?;
    limits.check_index_bytes(length)?;
    let record = Bytes::from(input.read_vec(offset, length)?);
    Ok((unwrap_index(&record, &index_hash.to_le_bytes())?, offset))
}

/// The verified contents of an index's record.
pub(super) fn unwrap_index(record: &Bytes, expected_hash: &[u8]) -> Result<Bytes> {
    ensure!(hash(record).to_le_bytes() == expected_hash, Damaged, "the index fails its checksum");
    let mut rest = &record[..];
    match wire::take_field(&mut rest) {
        Ok(Some((record::INDEX, Field::Delimited(index)))) if rest.is_empty() => {
            Ok(record.slice_ref(index))
        }
        _ => Err(err!(Damaged, "the footer does not point to an index")),
    }
}

/// Checks that a file is not cut short.
pub(crate) fn check_footer(input: &Input) -> Result<()> {
    read_footer(input).map(drop).map_err(|error| input.add_location(error))
}
