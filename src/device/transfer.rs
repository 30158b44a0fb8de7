//! Copies between the host and a GPU, through a pool of pinned buffers.
//!
//! The bus reaches its speed only from pinned memory, and one core cannot fill such memory that
//! fast. So several threads each stage a buffer's worth at a time.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;

use super::{Event, Gpu, Stream};
use crate::base::error::Result;
use crate::base::parallel;
use crate::base::sync::lock;

pub(crate) const STAGING_BYTES: usize = 2 << 20;
/// The most buffers that a GPU's pool keeps, and that its prefetches hold together.
const MOST_BUFFERS: usize = 128;

/// `STAGING_BYTES` of pinned memory.
pub(super) struct Pinned(NonNull<u8>);

// SAFETY: it is plain memory with one owner.
unsafe impl Send for Pinned {}

/// A buffer on loan from the pool, and the copy that may be using it.
pub(crate) struct Staged {
    gpu: &'static Gpu,
    start: NonNull<u8>,
    copy: Option<Event>,
}

// SAFETY: as for `Pinned`.
unsafe impl Send for Staged {}

impl Staged {
    fn new(gpu: &'static Gpu) -> Result<Self> {
        let idle = lock(&gpu.idle_staging).pop();
        let start = match idle {
            Some(Pinned(start)) => start,
            None => {
                let start = gpu.device.allocate_pinned(STAGING_BYTES)?;
                // SAFETY: the memory is new, and has this size.
                unsafe { start.write_bytes(0, STAGING_BYTES) };
                start
            }
        };
        gpu.staging_on_loan.fetch_add(1, Relaxed);
        Ok(Self { gpu, start, copy: None })
    }

    fn bytes(&mut self) -> &mut [u8] {
        assert!(self.copy.is_none());
        // SAFETY: the memory is ours and initialised, and no copy is using it.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), STAGING_BYTES) }
    }

    /// Notes that a copy on `stream` may be using the buffer, even if queueing it seemed to fail.
    fn track(&mut self, stream: &Stream, queued: Result<()>) -> Result<()> {
        let event =
            queued.and_then(|()| stream.record()).inspect_err(|_| drop(stream.synchronize()))?;
        self.copy = Some(event);
        Ok(())
    }

    pub fn wait(&mut self) -> Result<()> {
        self.copy.take().map_or(Ok(()), |event| event.synchronize())
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        // An error means that the copy has ended too.
        drop(self.wait());
        self.gpu.staging_on_loan.fetch_sub(1, Relaxed);
        let mut idle = lock(&self.gpu.idle_staging);
        if idle.len() < MOST_BUFFERS {
            idle.push(Pinned(self.start));
        } else {
            // SAFETY: it is this device's allocation, and nothing uses it.
            unsafe { self.gpu.device.free_pinned(self.start) };
        }
    }
}

/// # Safety
/// For each of these, the device range must be valid, with no conflicting work that the stream
/// is not behind, until the copy has been waited for.
impl Stream {
    /// Starts to upload the `len` bytes, at most `STAGING_BYTES`, that `fill` writes.
    pub(crate) unsafe fn send(
        &self,
        to: u64,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Staged> {
        let mut staged = Staged::new(self.gpu())?;
        fill(&mut staged.bytes()[..len])?;
        // SAFETY: the buffer is kept until the copy ends; the caller vouches for `to`.
        let queued = unsafe { self.device().upload(to, staged.start.as_ptr(), len, self.handle()) };
        staged.track(self, queued).map(|()| staged)
    }

    unsafe fn send_slice(&self, to: u64, from: &[u8]) -> Result<Staged> {
        let copy = |pinned: &mut [u8]| {
            pinned.copy_from_slice(from);
            Ok(())
        };
        // SAFETY: the caller's promise.
        unsafe { self.send(to, from.len(), copy) }
    }

    pub(crate) unsafe fn upload(&self, to: u64, from: &[u8]) -> Result<()> {
        let parts = from.chunks(STAGING_BYTES).zip((to..).step_by(STAGING_BYTES));
        parallel::for_each(parallel::threads_for(0, from.len()), parts, |(part, to), _: &mut ()| {
            // SAFETY: the caller's promise.
            unsafe { self.send_slice(to, part) }?.wait()
        })
    }

    /// Returns once `from` has been staged, with the copies that may still be running.
    pub(crate) unsafe fn start_upload(&self, to: u64, from: &[u8]) -> Result<Vec<Staged>> {
        let spare = MOST_BUFFERS.saturating_sub(self.gpu().staging_on_loan.load(Relaxed));
        let (now, later) = from.split_at(from.len().saturating_sub(spare * STAGING_BYTES));
        let parts =
            later.chunks(STAGING_BYTES).zip((to + now.len() as u64..).step_by(STAGING_BYTES));
        let running = std::sync::Mutex::new(Vec::new());
        // SAFETY: the caller's promise, here and below.
        unsafe { self.upload(to, now) }?;
        parallel::for_each(
            parallel::threads_for(0, later.len()),
            parts,
            |(part, to), _: &mut ()| {
                // SAFETY: as above.
                unsafe { self.send_slice(to, part) }.map(|staged| lock(&running).push(staged))
            },
        )?;
        Ok(std::mem::take(&mut *lock(&running)))
    }

    pub(crate) unsafe fn download(&self, to: &mut [u8], from: u64) -> Result<()> {
        let threads = parallel::threads_for(0, to.len());
        let parts = to.chunks_mut(STAGING_BYTES).zip((from..).step_by(STAGING_BYTES));
        parallel::for_each(threads, parts, |(part, from), _: &mut ()| {
            let mut staged = Staged::new(self.gpu())?;
            // SAFETY: the buffer is kept until the copy ends; the caller vouches for `from`.
            let queued = unsafe {
                self.device().download(staged.start.as_ptr(), from, part.len(), self.handle())
            };
            staged.track(self, queued)?;
            staged.wait()?;
            part.copy_from_slice(&staged.bytes()[..part.len()]);
            Ok(())
        })
    }
}
