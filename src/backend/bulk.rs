//! Large reads of a local file: from the page cache if the bytes are there, and past it if not.
//!
//! Bringing a file into the cache costs a new page and a copy for every page of it, which on a fast
//! disk takes longer than the disk does. No road maps the file, so one that is cut short under us
//! gives an error and not a signal.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::block::PAGE;
use super::{descriptors, family, system};
use crate::base::copy::copy_past_cache;
use crate::base::hash::random_id;
use crate::base::sync::PerProcess;
use crate::flow::Scratch;
use crate::memory::{HostBuffer, resize_buffer};

/// A slice of this size stays in a core's second cache between its read and its hash.
const SLICE: usize = 128 << 10;
/// The size of a buffer for direct reads. It holds a chunk and the pages around it.
const DIRECT_BYTES: usize = 2 << 20;
/// A disk that takes longer for each byte is slower than filling the cache, so the cache is free.
const SLOW_NANOSECONDS_PER_BYTE: f64 = 1.5;
/// How many direct reads may be slow, with none that is fast, before the disk counts as slow.
const TRIALS: usize = 16;
/// A read from the cache takes far less than this.
const A_WAIT: Duration = Duration::from_millis(1);

static IDLE_BUFFERS: PerProcess<Vec<HostBuffer>> = PerProcess::new();
const MOST_IDLE: usize = 16;

/// Sees the bytes of a read in order, each part while it is in the processor's cache.
pub(crate) type Inspect<'a> = &'a mut dyn FnMut(&[u8]);

/// What one open file has learnt of its disk.
#[derive(Default)]
pub(super) struct BulkReads {
    /// Whether the file system refuses direct reads, or cannot say what is cached.
    is_refused: AtomicBool,
    is_fast: AtomicBool,
    slow_reads: AtomicUsize,
}

impl BulkReads {
    pub fn read(
        &self,
        file: &File,
        offset: usize,
        to: &mut [u8],
        scratch: &mut Scratch,
        mut inspect: Option<Inspect<'_>>,
    ) -> io::Result<()> {
        const STEP: usize = DIRECT_BYTES - 2 * PAGE;
        for (offset, to) in (offset..).step_by(STEP).zip(to.chunks_mut(STEP)) {
            let inspect = inspect.as_mut().map(|inspect| &mut **inspect as Inspect<'_>);
            let fetched = if scratch.reads_once && self.should_bypass(file, offset, to.len()) {
                self.read_directly(file, offset, to.len())
            } else {
                None
            };
            if let Some(fetched) = fetched {
                scratch.has_waited = true;
                deliver(&fetched.bytes()[offset % PAGE..][..to.len()], to, scratch, inspect);
                let mut idle = IDLE_BUFFERS.lock();
                if idle.len() < MOST_IDLE.max(crate::base::cores::threads_for(0, usize::MAX)) {
                    idle.push(fetched);
                }
            } else {
                let began = Instant::now();
                read_through_the_cache(file, offset, to, scratch, inspect)?;
                scratch.has_waited |= began.elapsed() > A_WAIT && !self.is_cached_now(file, offset);
            }
        }
        Ok(())
    }

    fn should_bypass(&self, file: &File, offset: usize, len: usize) -> bool {
        let is_slow = !self.is_fast.load(Relaxed) && self.slow_reads.load(Relaxed) >= TRIALS;
        if is_slow || self.is_refused.load(Relaxed) {
            return false;
        }
        // Asking brings the page in. A fixed page would make the next load take the range for cached.
        match system::is_cached(file, offset + random_id() as usize % len) {
            Ok(is_cached) => !is_cached,
            Err(_) => {
                self.is_refused.store(true, Relaxed);
                false
            }
        }
    }

    /// Whether a slow read was the scheduler's doing, and not the disk's. The read has brought in its
    /// own bytes and some after them, so this asks about a place further on.
    fn is_cached_now(&self, file: &File, offset: usize) -> bool {
        const PAST_THE_READ_AHEAD: usize = 32 << 20;
        system::is_cached(file, offset + PAST_THE_READ_AHEAD).unwrap_or(false)
    }

    /// A buffer that starts with the pages under a range. After any failure the caller reads through
    /// the cache, which gives the error if there is one.
    fn read_directly(&self, file: &File, offset: usize, len: usize) -> Option<HostBuffer> {
        let idle = IDLE_BUFFERS.lock().pop();
        let mut buffer = idle.or_else(|| HostBuffer::for_a_device(DIRECT_BYTES).ok())?;
        let needed = offset % PAGE + len;
        let pages = &mut buffer.bytes_mut()[..needed.next_multiple_of(PAGE)];
        let began = Instant::now();
        // The flag belongs to the descriptor, and a checkpoint may have too many files to keep two each.
        let read = system::reopen_direct(file).and_then(|direct| {
            descriptors::keep_from_children(&direct, true);
            let read = system::read_some(&direct, offset - offset % PAGE, pages);
            descriptors::keep_from_children(&direct, false);
            read
        });
        if !read.is_ok_and(|count| count >= needed) {
            self.is_refused.store(true, Relaxed);
            return None;
        }
        if (began.elapsed().as_nanos() as f64) < SLOW_NANOSECONDS_PER_BYTE * len as f64 {
            self.is_fast.store(true, Relaxed);
        } else if len >= DIRECT_BYTES / 4 {
            // A small read's time is its latency, which says nothing of the disk's speed.
            self.slow_reads.fetch_add(1, Relaxed);
        }
        Some(buffer)
    }
}

/// Copies bytes to their place, and inspects each slice of them on the way.
fn deliver(from: &[u8], to: &mut [u8], scratch: &Scratch, mut inspect: Option<Inspect<'_>>) {
    let is_cold = scratch.is_cold(to);
    for (from, to) in from.chunks(SLICE).zip(to.chunks_mut(SLICE)) {
        if let Some(inspect) = &mut inspect {
            inspect(from);
        }
        if is_cold {
            copy_past_cache(to, from);
        } else {
            to.copy_from_slice(from);
        }
    }
}

fn read_through_the_cache(
    file: &File,
    offset: usize,
    to: &mut [u8],
    scratch: &mut Scratch,
    inspect: Option<Inspect<'_>>,
) -> io::Result<()> {
    let Some(inspect) = inspect else { return family::read_at(file, offset, to) };
    let is_cold = scratch.is_cold(to);
    let mut slices = (offset..).step_by(SLICE).zip(to.chunks_mut(SLICE));
    if !is_cold {
        return slices
            .try_for_each(|(offset, to)| family::read_at(file, offset, to).map(|()| inspect(to)));
    }
    // The kernel's copy would first fetch the memory that it is about to replace. Our own does not.
    let mut buffer = scratch.take_buffer();
    let bounce = resize_buffer(&mut buffer, SLICE).map_err(io::Error::other)?;
    let outcome = slices.try_for_each(|(offset, to)| {
        let slice = &mut bounce[..to.len()];
        family::read_at(file, offset, slice)?;
        inspect(slice);
        copy_past_cache(to, slice);
        Ok(())
    });
    scratch.give_back(buffer);
    outcome
}
