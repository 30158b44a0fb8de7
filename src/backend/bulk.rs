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
use crate::base::cores;
use crate::base::hash::random_id;
use crate::base::sync::PerProcess;
use crate::device;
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
            let mut inspect = inspect.as_mut().map(|inspect| &mut **inspect as Inspect<'_>);
            if scratch.reads_once
                && self.should_bypass(file, offset, to.len())
                && self.read_past_the_cache(file, offset, to, scratch, &mut inspect).is_some()
            {
                scratch.has_waited = true;
            } else {
                let began = Instant::now();
                read_through_the_cache(file, offset, to, scratch, inspect)?;
                scratch.has_waited |= began.elapsed() > A_WAIT && !self.is_cached_now(file, offset);
            }
        }
        Ok(())
    }

    /// After `None` nothing has been inspected. The caller then reads through the cache, which gives
    /// the error if there is one.
    fn read_past_the_cache(
        &self,
        file: &File,
        offset: usize,
        to: &mut [u8],
        scratch: &Scratch,
        inspect: &mut Option<Inspect<'_>>,
    ) -> Option<()> {
        let len = to.len();
        let is_aligned = [offset, len, to.as_ptr().addr()].iter().all(|it| it.is_multiple_of(PAGE));
        // A direct read into any other memory could be lost if the process forked meanwhile.
        if is_aligned && device::is_pinned(to.as_ptr(), len) {
            self.read_directly(file, offset, to, len)?;
            if let Some(inspect) = inspect {
                inspect(to);
            }
            return Some(());
        }
        let idle = IDLE_BUFFERS.lock().pop();
        let mut buffer = idle.or_else(|| HostBuffer::for_a_device(DIRECT_BYTES).ok())?;
        let (skipped, needed) = (offset % PAGE, offset % PAGE + len);
        let pages = &mut buffer.bytes_mut()[..needed.next_multiple_of(PAGE)];
        self.read_directly(file, offset - skipped, pages, needed)?;
        deliver(&pages[skipped..needed], to, scratch, inspect.take());
        let mut idle = IDLE_BUFFERS.lock();
        if idle.len() < cores::threads_for_waiting(0, usize::MAX) {
            idle.push(buffer);
        }
        Some(())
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

    /// Reads whole pages, of which the file must have the first `len` bytes.
    fn read_directly(
        &self,
        file: &File,
        offset: usize,
        pages: &mut [u8],
        len: usize,
    ) -> Option<()> {
        let began = Instant::now();
        // The flag belongs to the descriptor, and a checkpoint may have too many files to keep two each.
        let read = system::reopen_direct(file).and_then(|direct| {
            descriptors::keep_from_children(&direct, true);
            let read = system::read_some(&direct, offset, pages);
            descriptors::keep_from_children(&direct, false);
            read
        });
        if !read.is_ok_and(|count| count >= len) {
            self.is_refused.store(true, Relaxed);
            return None;
        }
        if (began.elapsed().as_nanos() as f64) < SLOW_NANOSECONDS_PER_BYTE * len as f64 {
            self.is_fast.store(true, Relaxed);
        } else if len >= DIRECT_BYTES / 4 {
            // A small read's time is its latency, which says nothing of the disk's speed.
            self.slow_reads.fetch_add(1, Relaxed);
        }
        Some(())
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

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::io::Write;

    use rand::prelude::*;

    use super::*;

    fn cold_file(bytes: &[u8]) -> File {
        let mut file =
            tempfile::tempfile_in(concat!(env!("CARGO_MANIFEST_DIR"), "/target")).unwrap();
        file.write_all(bytes).and_then(|()| file.sync_all()).unwrap();
        rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
        file
    }

    #[test]
    fn every_road_gives_and_shows_the_files_bytes() {
        let mut random = StdRng::seed_from_u64(0);
        let mut bytes = vec![0; (5 << 20) + 77];
        random.fill_bytes(&mut bytes);
        for case in 0..16 {
            let file = cold_file(&bytes);
            let start = if case % 4 == 0 { PAGE } else { random.random_range(0..1 << 20) };
            let end =
                if case % 3 == 0 { bytes.len() } else { start + random.random_range(1..3 << 20) };
            let (mut to, mut shown) = (vec![0; end - start], Vec::new());
            let mut scratch = Scratch::default();
            scratch.reads_once = case % 2 == 0;
            let mut read = |to: &mut [u8], scratch: &mut Scratch| {
                let inspect: Inspect<'_> = &mut |slice| shown.extend_from_slice(slice);
                BulkReads::default().read(&file, start, to, scratch, Some(inspect)).unwrap();
            };
            if case < 8 {
                scratch.filling_cold(&mut to, read)
            } else {
                read(&mut to, &mut scratch)
            }
            assert!(to == bytes[start..end] && shown == to, "case {case}");
        }
    }

    #[test]
    fn a_cold_read_leaves_the_cache_alone_and_a_cut_file_is_an_error() {
        let file = cold_file(&vec![7; 4 << 20]);
        if system::is_cached(&file, 3 << 20).unwrap_or(true)
            || system::reopen_direct(&file).is_err()
        {
            return eprintln!("SKIPPED: this file system has no direct reads");
        }
        let (reads, mut scratch) = (BulkReads::default(), Scratch::default());
        scratch.reads_once = true;
        let mut to = vec![0; 1 << 20];
        reads.read(&file, 1 << 20, &mut to, &mut scratch, None).unwrap();
        let cached = |at: &usize| system::is_cached(&file, (1 << 20) + (at << 17) + PAGE).unwrap();
        assert!(scratch.has_waited && (0..8).rev().filter(cached).count() < 4);

        file.set_len(5 << 19).unwrap();
        let error = reads.read(&file, 2 << 20, &mut to, &mut scratch, None).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::UnexpectedEof);
    }
}
