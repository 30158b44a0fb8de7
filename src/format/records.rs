//! Writing a file's records, front to back.

use std::io::{self, Write};

use super::footer::{MAGIC, footer};
use super::layout::{BlockLayout, put_padding};
use super::{index, record};
use crate::backend::Block;
use crate::base::error::{IoContext, Result};
use crate::base::hash::{Hasher, hash};
use crate::base::limits::Limits;
use crate::base::wire;

/// Writes a block, and may leave another in its place.
pub(crate) type WriteBlock<W> = fn(&mut W, &mut Block) -> io::Result<()>;

pub(super) struct Records<W> {
    out: W,
    pub write_block: WriteBlock<W>,
    position: usize,
    /// Hashes all that is neither a raw chunk nor a chunk table.
    framing: Box<Hasher>,
}

impl<W: Write> Records<W> {
    pub fn new(out: W) -> Result<Self> {
        let write_block: WriteBlock<W> = |out, block| out.write_all(block.bytes());
        let mut records = Self { out, write_block, position: 0, framing: Box::new(Hasher::new()) };
        records.write_framing(MAGIC)?;
        Ok(records)
    }

    pub fn position(&self) -> usize {
        self.position
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.position += bytes.len();
        self.out.write_all(bytes).cannot("write")
    }

    fn write_framing(&mut self, bytes: &[u8]) -> Result<()> {
        self.framing.write(bytes);
        self.write(bytes)
    }

    /// Returns the block's offset.
    pub fn put_block(&mut self, layout: &mut BlockLayout) -> Result<usize> {
        let mut padding = Vec::new();
        put_padding(&mut padding, self.position, layout.alignment());
        self.write_framing(&padding)?;
        for range in layout.framing.drain(..) {
            self.framing.write(&layout.block.bytes()[range]);
        }
        let offset = self.position;
        self.position += layout.block.len();
        (self.write_block)(&mut self.out, &mut layout.block).cannot("write").map(|()| offset)
    }

    /// Returns the offset of the record's contents.
    pub fn put_table(&mut self, table: &[u8]) -> Result<usize> {
        let mut header = Vec::new();
        wire::put_header(&mut header, record::TABLE, table.len());
        self.write_framing(&header)?;
        self.write(table).map(|()| self.position - table.len())
    }

    /// Writes the index, of which `parts` are all fields but the last, and the footer.
    /// Returns the sink, the file's size and the index's record.
    pub fn finish(mut self, parts: &[&[u8]], limits: &Limits) -> Result<(W, usize, Vec<u8>)> {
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
