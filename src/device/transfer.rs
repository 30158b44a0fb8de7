//! Copies between the host and a GPU.
//!
//! The bus reaches its speed only with pinned memory. Memory that we have pinned is copied as it
//! lies. Any other goes through a pool of pinned buffers, which several threads fill, since one core
//! cannot keep up with the bus.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use super::pinned::{Pinnable, pinned_prefix};
use super::{Event, Stream};
use crate::base::error::Result;
use crate::base::parallel;
use crate::base::sync::lock;

pub(crate) const STAGING_BYTES: usize = 2 << 20;
/// The most buffers that a GPU's pool keeps, and that its prefetches hold together.
const MOST_BUFFERS: usize = 128;
/// The uploads that one load has in flight, besides the buffers that its threads are filling.
const MOST_UPLOADS: usize = 32;
/// The trainer's own small copies wait for at most one piece of a large download.
const LARGEST_COPY: usize = 8 << 20;
/// A direct read from a disk needs memory that starts on a page.
const PAGE: usize = 4096;

/// A buffer on loan from the pool, and the copies that may be using it.
pub(crate) struct Staged {
    stream: Stream,
    /// `None` only while this is being dropped.
    memory: Option<Pinnable>,
    /// The bytes that copies have been queued for. The rest is free.
    used: usize,
    /// The end of those copies, once it has been recorded.
    copied: Option<Event>,
}

impl Staged {
    fn new(stream: &Stream) -> Result<Self> {
        let idle = lock(&stream.gpu().idle_staging).pop();
        let memory = idle.map_or_else(|| Pinnable::new(STAGING_BYTES), Ok)?;
        memory.pin(STAGING_BYTES, stream);
        stream.gpu().staging_on_loan.fetch_add(1, Relaxed);
        Ok(Self { stream: stream.clone(), memory: Some(memory), used: 0, copied: None })
    }

    /// Where `len` more bytes would go, if they fit.
    fn room_for(&self, len: usize) -> Option<usize> {
        let start = self.used.next_multiple_of(if len >= PAGE { PAGE } else { 16 });
        (start + len <= STAGING_BYTES).then_some(start)
    }

    fn at(&self, offset: usize) -> *mut u8 {
        self.memory.as_ref().expect("it is not dropped").start().as_ptr().wrapping_add(offset)
    }

    /// Starts to upload the `len` bytes that `fill` writes. There must be room for them.
    ///
    /// # Safety
    /// As for [`Stream::upload`].
    unsafe fn send(
        &mut self,
        to: u64,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        assert!(self.copied.is_none());
        let start = self.room_for(len).expect("the caller has looked");
        // SAFETY: the bytes are ours and initialised, and no copy uses those past `used`.
        fill(unsafe { std::slice::from_raw_parts_mut(self.at(start), len) })?;
        self.used = start + len;
        // SAFETY: the buffer is kept until the copy ends; the caller vouches for `to`.
        unsafe { self.stream.device().upload(to, self.at(start), len, self.stream.handle()) }
    }

    /// Marks the end of the copies, so that waiting for them does not wait for later work too.
    fn close(&mut self) -> Result<()> {
        if self.used > 0 && self.copied.is_none() {
            self.copied = Some(self.stream.mark_end_of(Ok(())).inspect_err(|_| self.used = 0)?);
        }
        Ok(())
    }

    pub fn wait(&mut self) -> Result<()> {
        self.close()?;
        self.used = 0;
        self.copied.take().map_or(Ok(()), |event| event.synchronize())
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        // An error means that the copies have ended too.
        drop(self.wait());
        let gpu = self.stream.gpu();
        gpu.staging_on_loan.fetch_sub(1, Relaxed);
        let mut idle = lock(&gpu.idle_staging);
        if idle.len() < MOST_BUFFERS {
            idle.extend(self.memory.take());
        }
    }
}

/// The uploads of one load. Its threads go on reading while the bus takes what they have read.
#[derive(Default)]
pub(crate) struct Uploads(Mutex<VecDeque<Staged>>);

impl Uploads {
    pub fn batch(&self) -> UploadBatch<'_> {
        UploadBatch { uploads: self, open: None }
    }

    /// Waits until all that was sent has arrived.
    pub fn finish(&self) -> Result<()> {
        lock(&self.0).drain(..).try_for_each(|mut staged| staged.wait())
    }
}

/// One thread's uploads. Small ones share a buffer.
pub(crate) struct UploadBatch<'a> {
    uploads: &'a Uploads,
    open: Option<Staged>,
}

impl UploadBatch<'_> {
    /// Starts to upload the `len` bytes, at most `STAGING_BYTES`, that `fill` writes.
    ///
    /// # Safety
    /// As for [`Stream::upload`], until the stream has run the copy.
    pub unsafe fn send(
        &mut self,
        stream: &Stream,
        to: u64,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let suits = |open: &Staged| open.stream == *stream && open.room_for(len).is_some();
        if !self.open.as_ref().is_some_and(suits) {
            self.hand_over()?;
            self.open = Some(Staged::new(stream)?);
        }
        // SAFETY: the caller's promise.
        unsafe { self.open.as_mut().expect("it was just opened").send(to, len, fill) }
    }

    /// Leaves the copies to the load, which reports their outcome. It waits if too many are in flight.
    pub fn hand_over(&mut self) -> Result<()> {
        let Some(mut staged) = self.open.take() else { return Ok(()) };
        staged.close()?;
        let mut in_flight = lock(&self.uploads.0);
        in_flight.push_back(staged);
        let oldest = if in_flight.len() > MOST_UPLOADS { in_flight.pop_front() } else { None };
        drop(in_flight);
        oldest.map_or(Ok(()), |mut oldest| oldest.wait())
    }
}

/// Bytes that a download may still be writing.
pub(crate) struct Arriving<'a> {
    bytes: NonNull<[u8]>,
    copied: Option<Event>,
    _borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Arriving<'a> {
    pub fn wait(mut self) -> Result<&'a mut [u8]> {
        self.copied.take().map_or(Ok(()), |event| event.synchronize())?;
        // SAFETY: the bytes are borrowed for `'a`, and the copy has ended.
        Ok(unsafe { self.bytes.as_mut() })
    }
}

impl Drop for Arriving<'_> {
    fn drop(&mut self) {
        if let Some(event) = &self.copied {
            // An error means that the copy has ended too.
            drop(event.synchronize());
        }
    }
}

/// Whether a download to these bytes needs no buffer between.
pub(crate) fn is_pinned(start: *const u8, len: usize) -> bool {
    let mut checked = 0;
    while checked < len {
        match pinned_prefix(start.wrapping_add(checked), len - checked) {
            0 => return false,
            pinned => checked += pinned,
        }
    }
    true
}

/// # Safety
/// For each of these, the device range must be valid, with no conflicting work that the stream
/// is not behind, until the copy has been waited for.
impl Stream {
    unsafe fn send_slice(&self, to: u64, from: &[u8]) -> Result<Staged> {
        let copy = |pinned: &mut [u8]| {
            pinned.copy_from_slice(from);
            Ok(())
        };
        let mut staged = Staged::new(self)?;
        // SAFETY: the caller's promise.
        unsafe { staged.send(to, from.len(), copy) }?;
        staged.close().map(|()| staged)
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
        let running = Mutex::new(Vec::new());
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

    /// Queues a download into memory that [is pinned](is_pinned). The caller must also keep `to`
    /// valid and unused until the stream has run the copy, even if this fails.
    pub(crate) unsafe fn queue_download(&self, to: *mut u8, from: u64, len: usize) -> Result<()> {
        let mut queued = 0;
        while queued < len {
            let start = to.wrapping_add(queued);
            let piece = pinned_prefix(start, (len - queued).min(LARGEST_COPY));
            assert!(piece > 0, "the memory is pinned");
            // SAFETY: the caller's promise.
            unsafe { self.device().download(start, from + queued as u64, piece, self.handle()) }?;
            queued += piece;
        }
        Ok(())
    }

    /// Starts a download. One to memory that is not pinned has ended when this returns.
    pub(crate) unsafe fn start_download<'a>(
        &self,
        to: &'a mut [u8],
        from: u64,
    ) -> Result<Arriving<'a>> {
        let (len, bytes) = (to.len(), NonNull::from(&mut *to));
        if len > 0 && is_pinned(bytes.cast().as_ptr(), len) {
            // SAFETY: `Arriving` keeps `to` until the event, and `mark_end_of` waits after a failure.
            let queued = unsafe { self.queue_download(bytes.cast().as_ptr(), from, len) };
            let copied = Some(self.mark_end_of(queued)?);
            return Ok(Arriving { bytes, copied, _borrow: PhantomData });
        }
        let parts = to.chunks_mut(STAGING_BYTES).zip((from..).step_by(STAGING_BYTES));
        parallel::for_each(parallel::threads_for(0, len), parts, |(part, from), _: &mut ()| {
            let mut staged = Staged::new(self)?;
            staged.used = part.len();
            // SAFETY: the buffer is kept until the copy ends, and is read only after that. The
            // caller vouches for `from`.
            unsafe {
                self.device().download(staged.at(0), from, part.len(), self.handle())?;
                staged.wait()?;
                part.copy_from_slice(std::slice::from_raw_parts(staged.at(0), part.len()));
            }
            Ok(())
        })?;
        Ok(Arriving { bytes: to.into(), copied: None, _borrow: PhantomData })
    }

    pub(crate) unsafe fn download(&self, to: &mut [u8], from: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.start_download(to, from) }?.wait().map(drop)
    }
}
