//! What lies around a zip archive. One may be anywhere in a file, so having read it does not show
//! that the file is read.

use std::collections::HashSet;

use super::cursor::Cursor;
use super::import::Importer;
use crate::backend::Input;
use crate::base::error::{Result, ensure};
use crate::base::hash::hash;

const ENTRY: &[u8] = b"PK\x03\x04";
const END: &[u8] = b"PK\x05\x06";
const END_RECORD_BYTES: usize = 22;
const LOCATOR_BYTES: usize = 20;
/// A ZIP64 end record, its locator and the plain end record.
const LONG_END_BYTES: usize = 56 + LOCATOR_BYTES + END_RECORD_BYTES;

/// The zip library would read one of several archives, or the entries of one by the directory of
/// another.
pub(super) fn expect_one_archive(input: &Input) -> Result<()> {
    let earlier_end = last_start(input)?.and_then(|start| start.checked_sub(END_RECORD_BYTES));
    let magic = earlier_end.map(|at| input.read_vec(at, END.len())).transpose()?;
    ensure!(
        magic.is_none_or(|magic| magic != END),
        Unsupported,
        "this is several zip archives in a row, which parablob does not read; if it is a .distcp part, open its folder"
    );
    Ok(())
}

/// Fails if the zip library has opened a member in the place of the archive. An archive that is cut
/// short has lost its directory, and the library then finds that of a member which is itself an
/// archive. `start` is where the archive that it found starts.
pub(super) fn expect_no_member(input: &Input, start: usize) -> Result<()> {
    ensure!(
        start == 0 || input.read_vec(0, ENTRY.len())? != ENTRY,
        Truncated,
        "the zip archive is cut short: the only directory in it is that of a member, which starts at byte {start}"
    );
    Ok(())
}

/// Where the archive that ends the file starts, since its offsets count from there.
fn last_start(input: &Input) -> Result<Option<usize>> {
    let Some(tail_start) = input.len().checked_sub(LONG_END_BYTES) else { return Ok(None) };
    let tail = input.read_vec(tail_start, LONG_END_BYTES)?;
    let (before, end) = tail.split_at(LONG_END_BYTES - END_RECORD_BYTES);
    let locator = &before[before.len() - LOCATOR_BYTES..];
    Ok(if !end.starts_with(END) {
        None
    } else if locator.starts_with(b"PK\x06\x07") {
        tail_start.checked_sub(number(&locator[8..16]))
    } else {
        (input.len() - END_RECORD_BYTES).checked_sub(number(&end[12..16]) + number(&end[16..20]))
    })
}

fn number(little_endian: &[u8]) -> usize {
    little_endian.iter().rev().fold(0, |high, &byte| high << 8 | usize::from(byte))
}

/// `first` and `directory` are the offsets of the first entry and of the central directory, and
/// `entries` is how many the zip library found.
pub(super) fn check_the_rest(
    importer: &mut Importer<'_>,
    first: usize,
    directory: usize,
    entries: usize,
) -> Result<()> {
    let (end, listed) = walk_directory(importer.input, directory)?;
    // No checksum covers the count at the archive's end, and a lower one would hide entries.
    ensure!(
        listed <= entries,
        Damaged,
        "the zip archive lists {listed} entries, and says that it has {entries}"
    );
    let after = importer.input.len() - end;
    for (bytes, side) in [(first, "precede"), (after, "follow")] {
        if bytes > 0 {
            importer.warn(format!("{bytes} bytes {side} the zip archive, and are not read"));
        }
    }
    Ok(())
}

/// Where the records end that start with the central directory, and how many names they list. If
/// they do not parse, the zip library has made more sense of them than we can, and the file's end
/// stands in.
fn walk_directory(input: &Input, directory: usize) -> Result<(usize, usize)> {
    let mut names = HashSet::new();
    let mut cursor = Cursor::new(input);
    cursor.position = directory;
    while cursor.left() >= END_RECORD_BYTES {
        let record = cursor.peek(46)?;
        let length = |at: usize| record.get(at..at + 2).map_or(0, number);
        let (len, is_last) = match record {
            [b'P', b'K', 1, 2, ..] => (46 + length(28) + length(30) + length(32), false),
            [b'P', b'K', 6, 6, ..] => (12 + length(4), false),
            [b'P', b'K', 6, 7, ..] => (LOCATOR_BYTES, false),
            [b'P', b'K', 5, 6, ..] => (END_RECORD_BYTES + length(20), true),
            _ => break,
        };
        if record.starts_with(b"PK\x01\x02") {
            let name = 46..46 + length(28);
            names.extend(cursor.peek(name.end)?.get(name).map(hash));
        }
        cursor.position += len;
        if is_last {
            return Ok((cursor.position.min(input.len()), names.len()));
        }
    }
    Ok((input.len(), names.len()))
}
