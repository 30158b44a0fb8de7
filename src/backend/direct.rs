//! Writing past the page cache, with several requests in flight.
//!
//! A durable save has to wait for the disk anyway. Going there at once overlaps that wait with
//! hashing, spares the kernel a copy, and leaves the trainer's cached data set alone.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};

use super::block::{Block, PAGE};
use super::disk::DiskFile;
use super::extent::Extent;

const IN_FLIGHT: usize = 3;

pub(super) struct DirectWriter {
    extent: Extent,
    /// Holds the file's first bytes, so that a small file needs no block.
    head: Vec<u8>,
    /// The file's end, which is yet to be sent.
    last: Block,
    /// Each has a write in flight, the oldest first.
    lanes: VecDeque<Lane>,
}

/// A thread that writes one block at a time, and gives it back.
struct Lane {
    blocks: Sender<(usize, Block)>,
    written: Receiver<io::Result<Block>>,
    thread: JoinHandle<()>,
}

impl Lane {
    fn start(file: Arc<dyn DiskFile>) -> io::Result<Self> {
        let (blocks, to_write) = mpsc::channel::<(usize, Block)>();
        let (done, written) = mpsc::channel();
        let thread = thread::Builder::new().spawn(move || {
            for (offset, block) in to_write {
                drop(done.send(write_directly(&*file, block.bytes(), offset).map(|()| block)));
            }
        })?;
        Ok(Self { blocks, written, thread })
    }

    fn stop(self) {
        drop(self.blocks);
        drop(self.thread.join());
    }
}

fn write_directly(file: &dyn DiskFile, bytes: &[u8], offset: usize) -> io::Result<()> {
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
            extent: Extent::new(file),
            head: Vec::new(),
            last: Block::default(),
            lanes: VecDeque::new(),
        }
    }

    /// Sends the last block, which is whole pages, and puts an empty one in its place.
    fn send(&mut self) -> io::Result<()> {
        let offset = self.extent.grow(self.last.len());
        if offset == 0 {
            // A file system that refuses gets ordinary writes.
            drop(self.extent.file.set_direct(true));
        }
        let mut spare = Block::default();
        if self.lanes.len() < IN_FLIGHT {
            self.lanes.push_back(Lane::start(self.extent.file.clone())?);
        } else {
            spare = self.lanes[0].written.recv().map_err(io::Error::other)??;
            spare.truncate(0);
            self.lanes.rotate_left(1);
        }
        let block = std::mem::replace(&mut self.last, spare);
        let lane = self.lanes.back().expect("there is one by now");
        lane.blocks.send((offset, block)).map_err(|_| io::Error::other("a writing thread died"))
    }

    /// Takes the block if it starts on a page, and leaves another with any contents.
    pub fn write_block(&mut self, block: &mut Block) -> io::Result<()> {
        let fits = block.len() >= Block::WORTH_A_WRITE
            && block.capacity() == Block::FULL
            && self.last.len() > 0
            && self.last.len().is_multiple_of(PAGE);
        if !fits {
            return self.write_all(block.bytes());
        }
        self.send()?;
        std::mem::swap(&mut self.last, block);
        Ok(())
    }
}

impl Write for DirectWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.last.len() == 0 && self.head.len() + bytes.len() < Block::WORTH_A_WRITE / 2 {
            return self.head.write(bytes);
        }
        if self.last.len() == Block::FULL && !bytes.is_empty() {
            self.send()?;
        }
        if self.last.len() == 0 {
            self.last.reset(Block::FULL).map_err(io::Error::other)?;
            self.last.grow(self.head.len()).copy_from_slice(&std::mem::take(&mut self.head));
        }
        let taken = bytes.len().min(Block::FULL - self.last.len());
        self.last.grow(taken).copy_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    /// Ends the file. Its last part of a page goes through the page cache.
    fn flush(&mut self) -> io::Result<()> {
        let mut rest = std::mem::take(&mut self.head);
        let pages = self.last.len() / PAGE * PAGE;
        rest.extend_from_slice(&self.last.bytes()[pages..]);
        if pages > 0 {
            self.last.truncate(pages);
            self.send()?;
        }
        for lane in &self.lanes {
            lane.written.recv().map_err(io::Error::other)??;
        }
        if !self.lanes.is_empty() {
            self.extent.file.set_direct(false)?;
        }
        self.extent.write_all(&rest)?;
        self.extent.flush()
    }
}

impl Drop for DirectWriter {
    fn drop(&mut self) {
        self.lanes.drain(..).for_each(Lane::stop);
    }
}
