//! Laying records out in a file, front to back.

use std::io::Write;

use super::footer::{MAGIC, footer};
use super::{index, record};
use crate::base::error::{IoContext, Result};
use crate::base::hash::{Hasher, hash};
use crate::base::limits::Limits;
use crate::base::wire;

/// Pieces under this size share records, and are never compressed or referred to by later steps.
pub(super) const SMALL_PIECE: usize = 1024;
/// The alignment of raw pieces of 256 bytes or more.
pub(super) const ALIGNMENT: usize = 64;
const GROUP_BYTES: usize = 1 << 20;
/// A group's length is not known when it starts, so its varint is padded to three bytes.
const GROUP_HEADER: usize = 4;
const ZEROS: [u8; 128] = [0; 128];

fn alignment_for(bytes: usize) -> usize {
    match bytes {
        ..256 => 8,
        256..0x1_0000 => ALIGNMENT,
        0x1_0000..0x10_0000 => 256,
        _ => 4096,
    }
}

pub(super) struct Records<W> {
    out: W,
    position: usize,
    /// Hashes all that is neither a raw chunk nor a chunk table.
    framing: Box<Hasher>,
    /// The contents of an unwritten record of small pieces, and how much of it is padding.
    group: Vec<u8>,
    group_padding: usize,
}

impl<W: Write> Records<W> {
    pub fn new(out: W) -> Result<Self> {
        let mut records = Self {
            out,
            position: 0,
            framing: Box::new(Hasher::new()),
            group: Vec::new(),
            group_padding: 0,
        };
        records.write_framing(MAGIC)?;
        Ok(records)
    }

    /// Writes the next bytes of the current record.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.position += bytes.len();
        self.out.write_all(bytes).cannot("write")
    }

    fn write_framing(&mut self, bytes: &[u8]) -> Result<()> {
        self.framing.write(bytes);
        self.write(bytes)
    }

    /// Starts a record of `length` bytes, and returns the offset that they will have.
    fn begin(&mut self, number: u64, length: usize, alignment: usize) -> Result<usize> {
        self.end_group()?;
        let mut header = Vec::new();
        wire::put_header(&mut header, number, length);
        let mut gap = (self.position + header.len()).wrapping_neg() % alignment;
        if gap == 1 {
            // No record is shorter than two bytes.
            gap += alignment;
        }
        while gap > 0 {
            let size = if gap > 129 { 128 } else { gap };
            self.write_framing(&[(record::PADDING << 3 | wire::DELIMITED) as u8, size as u8 - 2])?;
            self.write_framing(&ZEROS[..size - 2])?;
            gap -= size;
        }
        self.write_framing(&header)?;
        Ok(self.position)
    }

    pub fn begin_raw_piece(&mut self, length: usize) -> Result<usize> {
        self.begin(record::PAYLOAD, length, alignment_for(length))
    }

    /// Writes a chunk as a record of its own, unaligned, and returns the offset of its contents.
    pub fn put_chunk(&mut self, stored: &[u8], is_coded: bool) -> Result<usize> {
        let offset = self.begin(record::PAYLOAD, stored.len(), 1)?;
        if is_coded { self.write_framing(stored) } else { self.write(stored) }.map(|()| offset)
    }

    pub fn put_table(&mut self, table: &[u8]) -> Result<usize> {
        let offset = self.begin(record::TABLE, table.len(), 1)?;
        self.write(table).map(|()| offset)
    }

    pub fn put_small_piece(&mut self, piece: &[u8]) -> Result<usize> {
        if self.group.len() >= GROUP_BYTES {
            self.end_group()?;
        }
        let end = self.position + GROUP_HEADER + self.group.len();
        let offset = end.next_multiple_of(alignment_for(piece.len()));
        self.group_padding += offset - end;
        self.group.extend_from_slice(&ZEROS[..offset - end]);
        self.group.extend_from_slice(piece);
        Ok(offset)
    }

    fn end_group(&mut self) -> Result<()> {
        if self.group.is_empty() {
            return Ok(());
        }
        let mut group = std::mem::take(&mut self.group);
        let length = group.len();
        self.write_framing(&[
            (record::PAYLOAD << 3 | wire::DELIMITED) as u8,
            length as u8 | 0x80,
            (length >> 7) as u8 | 0x80,
            (length >> 14) as u8,
        ])?;
        self.write(&group)?;
        group.clear();
        group.resize(std::mem::take(&mut self.group_padding), 0);
        self.framing.write(&group);
        group.clear();
        self.group = group;
        Ok(())
    }

    /// Writes the index, of which `parts` are all fields but the last, and the footer.
    /// Returns the sink, the file's size and the index's record.
    pub fn finish(mut self, parts: &[&[u8]], limits: &Limits) -> Result<(W, usize, Vec<u8>)> {
        self.end_group()?;
        let mut last = Vec::new();
        wire::put_bytes(&mut last, index::FRAMING_HASH, &self.framing.finish_128().to_le_bytes());
        let length = parts.iter().map(|part| part.len()).sum::<usize>() + last.len();
        let mut index = Vec::with_capacity(length + 16);
        wire::put_header(&mut index, record::INDEX, length);
        limits.check_index_bytes(index.len() + length)?;
        parts.iter().chain([&&last[..]]).for_each(|part| index.extend_from_slice(part));
        let footer = footer(self.position, index.len(), hash(&index));
        self.write(&index)?;
        self.write(&footer)?;
        self.out.flush().cannot("write")?;
        Ok((self.out, self.position, index))
    }
}
