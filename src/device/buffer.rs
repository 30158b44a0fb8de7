//! Device memory that knows which work may still be using it.

use std::any::Any;

use super::transfer::Staged;
use super::{Event, Stream};
use crate::base::error::Result;

pub(crate) struct DeviceBuffer {
    /// The stream that it was allocated for.
    stream: Stream,
    address: u64,
    bytes: usize,
    last_write: Option<Event>,
    /// Whether work that `stream` had when the memory was wrapped may be writing it. An event for
    /// that is recorded only if another stream needs one, since a model has thousands of tensors.
    follows_its_stream: bool,
    /// The latest read on each stream since then.
    reads: Vec<Event>,
    /// The copies of a prefetch, whose success is not yet known.
    prefetching: Vec<Staged>,
    /// What keeps the memory alive, if it is another library's.
    owner: Option<Box<dyn Any + Send + Sync>>,
}

impl DeviceBuffer {
    fn new(
        stream: &Stream,
        address: u64,
        bytes: usize,
        owner: Option<Box<dyn Any + Send + Sync>>,
    ) -> Self {
        Self {
            stream: stream.clone(),
            address,
            bytes,
            last_write: None,
            follows_its_stream: owner.is_some(),
            reads: Vec::new(),
            prefetching: Vec::new(),
            owner,
        }
    }

    /// # Safety
    /// The range must be valid on the stream's GPU while `owner` lives, and be written only by
    /// the work that the stream has now, or through this buffer.
    pub unsafe fn foreign(
        stream: &Stream,
        address: u64,
        bytes: usize,
        owner: Box<dyn Any + Send + Sync>,
    ) -> Self {
        Self::new(stream, address, bytes, Some(owner))
    }

    pub fn is_foreign(&self) -> bool {
        self.owner.is_some()
    }

    pub fn len(&self) -> usize {
        self.bytes
    }

    pub fn zeroed(stream: &Stream, bytes: usize) -> Result<Self> {
        let address = if bytes == 0 { 0 } else { stream.device().allocate(bytes)? };
        let mut buffer = Self::new(stream, address, bytes, None);
        if bytes > 0 {
            // SAFETY: the range is new, and is not freed before the event recorded below.
            unsafe { stream.device().zero(address, bytes, stream.handle())? };
            buffer.end_use(stream, true);
        }
        Ok(buffer)
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Puts `stream` behind all the work that a read, or a write, would conflict with.
    pub fn begin_use(&self, stream: &Stream, writes: bool) -> Result<()> {
        if self.follows_its_stream {
            stream.wait_for(&self.stream)?;
        }
        let reads = if writes { &self.reads[..] } else { &[] };
        self.last_write.iter().chain(reads).try_for_each(|event| stream.wait(event))
    }

    /// Notes that the work now on `stream` may use the buffer.
    pub fn end_use(&mut self, stream: &Stream, wrote: bool) {
        match stream.record() {
            Ok(event) if wrote => {
                // The write was put behind the reads, so waiting for it covers them.
                self.reads.clear();
                self.follows_its_stream = false;
                self.last_write = Some(event);
            }
            Ok(event) => {
                self.reads.retain(|earlier| earlier.stream != *stream);
                self.reads.push(event);
            }
            // With nothing to wait for later, wait now. If that fails too, the device has
            // stopped, and its next use will say so.
            Err(_) => drop(stream.synchronize()),
        }
    }

    pub fn upload(&mut self, stream: &Stream, from: &[u8]) -> Result<()> {
        assert!(from.len() <= self.bytes);
        self.begin_use(stream, true)?;
        // SAFETY: the range is inside the buffer, and the stream is behind all other use.
        unsafe { stream.upload(self.address, from) }
    }

    /// As [`DeviceBuffer::upload`], without waiting. [`DeviceBuffer::confirm`] gives the outcome.
    pub fn start_upload(&mut self, stream: &Stream, from: &[u8]) -> Result<()> {
        assert!(from.len() <= self.bytes);
        self.begin_use(stream, true)?;
        // SAFETY: as for `upload`; and the event recorded below covers the copies.
        self.prefetching = unsafe { stream.start_upload(self.address, from) }?;
        self.end_use(stream, true);
        Ok(())
    }

    pub fn confirm(&mut self) -> Result<()> {
        self.prefetching.drain(..).try_for_each(|mut staged| staged.wait())
    }

    pub fn download(&self, stream: &Stream, to: &mut [u8]) -> Result<()> {
        assert!(to.len() <= self.bytes);
        self.begin_use(stream, false)?;
        // SAFETY: the range is inside the buffer, and the stream is behind the last write.
        unsafe { stream.download(to, self.address) }
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        if self.follows_its_stream && self.reads.is_empty() {
            // The owner may be freed only after the work that was to fill it.
            drop(self.stream.synchronize());
        }
        for event in self.last_write.iter().chain(&self.reads) {
            // An error means that the work has ended too.
            drop(event.synchronize());
        }
        if self.bytes > 0 && !self.is_foreign() {
            // SAFETY: the address is our own allocation, and all work on it has ended.
            unsafe { self.stream.device().free(self.address) };
        }
    }
}
