//! Reading a file's headers from front to back, and stepping over its payload.

use std::io;
use std::ops::Range;

use crate::backend::Input;
use crate::base::error::{Result, ensure};

pub(super) struct Cursor<'a> {
    pub input: &'a Input,
    pub position: usize,
    buffer: Vec<u8>,
    buffer_start: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(input: &'a Input) -> Self {
        Self { input, position: 0, buffer: Vec::new(), buffer_start: 0 }
    }

    pub fn left(&self) -> usize {
        self.input.len().saturating_sub(self.position)
    }

    /// At least `len` bytes from the position on, if the file has them.
    #[inline]
    pub fn peek(&mut self, len: usize) -> Result<&[u8]> {
        let len = len.min(self.left());
        let end = self.buffer_start + self.buffer.len();
        if self.position < self.buffer_start || self.position + len > end {
            // While headers follow one another, each read is twice as long as the last. After a
            // jump over a payload, the next header is most likely short, so little is read.
            let follows = (self.buffer_start..=end + self.buffer.len()).contains(&self.position);
            let ahead = if follows { 2 * self.buffer.len() } else { 0 };
            let wanted = len.max(ahead.min(self.input.read_ahead()).max(1024)).min(self.left());
            (self.buffer, self.buffer_start) =
                (self.input.read_vec(self.position, wanted)?, self.position);
        }
        Ok(&self.buffer[self.position - self.buffer_start..])
    }

    /// Steps over bytes that the file must have, and says where they are.
    #[inline]
    pub fn skip(&mut self, len: usize) -> Result<Range<usize>> {
        self.input.check_range(self.position, len)?;
        self.position += len;
        Ok(self.position - len..self.position)
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let bytes = self.peek(N)?.first_chunk().copied();
        self.skip(N).map(|_| bytes.expect("the file has them"))
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn usize(&mut self) -> Result<usize> {
        self.array().map(usize::from_le_bytes)
    }

    pub fn bytes(&mut self, len: usize) -> Result<Vec<u8>> {
        self.input.check_range(self.position, len)?;
        let bytes = match len > self.input.read_ahead() {
            true => self.input.read_vec(self.position, len)?,
            false => self.peek(len)?[..len].to_vec(),
        };
        self.skip(len).map(|_| bytes)
    }

    /// A name, which may lie anywhere. The position stays.
    pub fn text(&mut self, range: Range<usize>) -> Result<String> {
        const LONGEST: usize = 1 << 20;
        ensure!(
            range.len() <= LONGEST,
            Limit,
            "a name has {} bytes, and the most is {LONGEST}",
            range.len()
        );
        let position = std::mem::replace(&mut self.position, range.start);
        let bytes = self.bytes(range.len());
        self.position = position;
        Ok(String::from_utf8_lossy(&bytes?).into_owned())
    }
}

impl io::Read for Cursor<'_> {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        let len = to.len().min(self.left());
        if len > 0 {
            to[..len].copy_from_slice(&self.peek(len).map_err(io::Error::other)?[..len]);
            self.position += len;
        }
        Ok(len)
    }
}

impl io::Seek for Cursor<'_> {
    fn seek(&mut self, to: io::SeekFrom) -> io::Result<u64> {
        let position = match to {
            io::SeekFrom::Start(offset) => Some(offset),
            io::SeekFrom::End(offset) => (self.input.len() as u64).checked_add_signed(offset),
            io::SeekFrom::Current(offset) => (self.position as u64).checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)? as usize;
        Ok(self.position as u64)
    }
}
