//! A run of a file's bytes, in memory that a disk can take as it lies.

use crate::base::cores;
use crate::base::error::Result;
use crate::base::sync::PerProcess;
use crate::device::{Pinnable, Stream};
use crate::memory::HostBuffer;

/// What direct writes need of addresses, offsets and lengths.
pub(crate) const PAGE: usize = 4096;

/// Full blocks that earlier saves have left. New ones can cost a third of a small model's save.
static SPARE: PerProcess<Vec<HostBuffer>> = PerProcess::new();
/// The same for pinned blocks. All are kept, since freeing one may wait for the whole GPU.
static SPARE_PINNED: PerProcess<Vec<HostBuffer>> = PerProcess::new();

/// As many as one save has in use: three for each two threads, and those that are being written.
fn most_spare() -> usize {
    5 * cores::threads_for(0, usize::MAX) / 2 + 8
}

#[derive(Default)]
pub(crate) struct Block {
    buffer: Option<HostBuffer>,
    len: usize,
}

impl Block {
    /// The capacity of all but small blocks.
    pub const FULL: usize = 4 << 20;
    /// A block with less is copied, which costs less than a write of its own.
    pub const WORTH_A_WRITE: usize = 1 << 20;

    /// Empties the block, and makes room for `bytes`.
    pub fn reset(&mut self, bytes: usize) -> Result<()> {
        self.len = 0;
        if self.capacity() < bytes {
            let capacity = if bytes < Self::WORTH_A_WRITE { bytes } else { bytes.max(Self::FULL) };
            self.buffer = None;
            let spare = if capacity == Self::FULL { SPARE.lock().pop() } else { None };
            self.buffer = Some(spare.map_or_else(|| HostBuffer::zeroed(capacity), Ok)?);
        }
        Ok(())
    }

    /// Makes this a block that a GPU can download into as it lies. It may lose its contents.
    pub fn pin(&mut self, stream: &Stream) -> Result<()> {
        if self.buffer.as_ref().is_none_or(|buffer| buffer.pinnable().is_none()) {
            let spare = SPARE_PINNED.lock().pop();
            let buffer = spare.map_or_else(|| HostBuffer::pinned(Self::FULL, stream), Ok)?;
            *self = Self { buffer: Some(buffer), len: 0 };
        }
        Ok(())
    }

    pub fn capacity(&self) -> usize {
        self.buffer.as_ref().map_or(0, HostBuffer::len)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn bytes(&self) -> &[u8] {
        self.buffer.as_ref().map_or(&[], |buffer| &buffer.bytes()[..self.len])
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.buffer.as_mut().map_or(&mut [], |buffer| &mut buffer.bytes_mut()[..self.len])
    }

    /// Adds `len` bytes, with any contents, for which there is room.
    pub fn grow(&mut self, len: usize) -> &mut [u8] {
        let start = self.len;
        self.len += len;
        &mut self.bytes_mut()[start..]
    }

    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let Some(buffer) = self.buffer.take_if(|buffer| buffer.len() == Self::FULL) else { return };
        match buffer.pinnable().map(Pinnable::is_of_this_process) {
            Some(true) => SPARE_PINNED.lock().push(buffer),
            Some(false) => {}
            None => {
                let mut spare = SPARE.lock();
                if spare.len() < most_spare() {
                    spare.push(buffer);
                }
            }
        }
    }
}
