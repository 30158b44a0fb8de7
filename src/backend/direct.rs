//! Writing past the page cache, with several requests in flight.
//!
//! A durable save has to wait for the disk anyway. Going there at once overlaps that wait with
//! hashing, spares the kernel a copy, and leaves the trainer's cached data set alone.

use std::collections::VecDeque;

use std::io::{self, Write};

use std::sync::Arc;
use std::thread::{self, JoinHandle};

use super::disk::DiskFile;

use crate::memory::HostBuffer;

const BLOCK: usize = 4 << 20;
const IN_FLIGHT: usize = 4;

pub(super) struct DirectWriter {
    file: Arc<dyn DiskFile>,
    /// Holds the file's first bytes, so that a small file needs no block.
    head: Vec<u8>,
    block: Option<HostBuffer>,
    filled: usize,
    /// Where the block belongs in the file.
    offset: usize,
    in_flight: VecDeque<JoinHandle<io::Result<HostBuffer>>>,
}

fn write_block(file: &dyn DiskFile, bytes: &[u8], offset: usize) -> io::Result<()> {
    match file.write_at(offset, bytes) {
        // The device wants another alignment, or a short write has spoilt ours.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
            file.set_direct(false).and_then(|()| file.write_at(offset, bytes))
        }
        outcome => outcome,
    }
}

impl DirectWriter {
    pub fn new(file: Arc<dyn DiskFile>) -> Self {
        Self {
            file,
            head: Vec::new(),
            block: None,
            filled: 0,
            offset: 0,
            in_flight: VecDeque::new(),
        }
    }

    fn wait_for_oldest(&mut self) -> io::Result<Option<HostBuffer>> {
        self.in_flight
            .pop_front()
            .map(|write| write.join().expect("writing does not panic"))
            .transpose()
    }

    fn next_block(&mut self) -> io::Result<HostBuffer> {
        let reusable = self.in_flight.len() >= IN_FLIGHT
            || self.in_flight.front().is_some_and(JoinHandle::is_finished);
        let written = if reusable { self.wait_for_oldest()? } else { None };
        written.map_or_else(|| HostBuffer::zeroed(BLOCK).map_err(io::Error::other), Ok)
    }

    fn send(&mut self, block: HostBuffer) -> io::Result<()> {
        if self.offset == 0 {
            // A file system that refuses gets ordinary writes.
            drop(self.file.set_direct(true));
        }
        let file = self.file.clone();
        let offset = self.offset;
        let write = move || write_block(&*file, block.bytes(), offset).map(|()| block);
        self.in_flight.push_back(thread::Builder::new().spawn(write)?);
        self.offset += BLOCK;
        self.filled = 0;
        Ok(())
    }
}

impl Write for DirectWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.offset == 0 && self.block.is_none() && self.head.len() + bytes.len() < BLOCK / 8 {
            return self.head.write(bytes);
        }
        let mut block = self.block.take().map_or_else(|| self.next_block(), Ok)?;
        let head = std::mem::take(&mut self.head);
        let taken = bytes.len().min(BLOCK - self.filled - head.len());
        for part in [&head, &bytes[..taken]] {
            block.bytes_mut()[self.filled..][..part.len()].copy_from_slice(part);
            self.filled += part.len();
        }
        if self.filled == BLOCK {
            self.send(block)?;
        } else {
            self.block = Some(block);
        }
        Ok(taken)
    }

    /// Writes what is left, which may end anywhere and so goes through the page cache.
    fn flush(&mut self) -> io::Result<()> {
        while self.wait_for_oldest()?.is_some() {}
        if self.offset > 0 {
            self.file.set_direct(false)?;
        }
        let rest =
            self.block.as_ref().map_or(&self.head[..], |block| &block.bytes()[..self.filled]);
        self.file.write_at(self.offset, rest)
    }
}

impl Drop for DirectWriter {
    fn drop(&mut self) {
        self.in_flight.drain(..).for_each(|write| drop(write.join()));
    }
}
