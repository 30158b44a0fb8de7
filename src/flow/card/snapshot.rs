//! A background save's copy of the blobs that are on GPUs.
//!
//! The copy lies in one [`Landing`], and takes no room on the card. Blobs that were promised to stay
//! [steady](LazyBlob::steady) are downloaded by the save's own thread, and all others at once.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use super::{Sums, sum_views, view_on_a_checked_card};
use crate::base::error::{Result, err};
use crate::base::parallel;
use crate::device::{self, ChunkSum, Event, Overlap, STAGING_BYTES, Stream, is_pinned};
use crate::flow::lazy::Backing;
use crate::flow::{LazyBlob, Named, Reader, Scratch};
use crate::memory::{BufferPool, GpuView, Landing, SyncedMemory};

/// The host has too little memory free for a copy.
pub(crate) struct NoRoom {
    pub needed: usize,
    pub room: usize,
}

/// The landing, for as long as a blob of the snapshot lives.
struct Landed {
    /// `None` only while this is being dropped.
    landing: Option<Landing>,
    pool: Weak<BufferPool>,
    /// The outcome of the downloads. Nothing reads the memory before it is set.
    arrived: OnceLock<Result<()>>,
    is_spoilt: AtomicBool,
}

impl Landed {
    fn landing(&self) -> &Landing {
        self.landing.as_ref().expect("it is not dropped")
    }

    fn at(&self, offset: usize) -> *mut u8 {
        self.landing().memory.start().as_ptr().wrapping_add(offset)
    }
}

impl Drop for Landed {
    fn drop(&mut self) {
        let (Some(mut landing), Some(pool)) = (self.landing.take(), self.pool.upgrade()) else {
            return;
        };
        if *self.is_spoilt.get_mut() || !matches!(self.arrived.get(), Some(Ok(()))) {
            landing.chunks.clear();
        }
        pool.put_landing(landing);
    }
}

/// One blob of the snapshot.
struct LandedBlob {
    landed: Arc<Landed>,
    offset: usize,
    sums: Sums,
    are_checked: Vec<AtomicBool>,
}

impl LandedBlob {
    /// The bytes of a range, once the chunks under it have been checked against the card's hashes.
    fn checked(&self, range: Range<usize>) -> Result<&[u8]> {
        let unfinished = || Err(err!(Device, "the download from the GPU did not finish"));
        self.landed.arrived.get().cloned().unwrap_or_else(unfinished)?;
        // SAFETY: the blob lies inside the landing, and every copy into that has ended.
        let values =
            unsafe { std::slice::from_raw_parts(self.landed.at(self.offset), self.sums.size) };
        for chunk in self.sums.under(&range).filter(|&at| !self.are_checked[at].load(Relaxed)) {
            let checked = self.sums.check_chunk(chunk, &values[self.sums.range_of(chunk)]);
            checked.inspect_err(|_| self.landed.is_spoilt.store(true, Relaxed))?;
            self.are_checked[chunk].store(true, Relaxed);
        }
        Ok(&values[range])
    }
}

impl Reader for LandedBlob {
    fn read_at(&self, offset: usize, to: &mut [u8], _: &mut Scratch) -> Result<()> {
        self.checked(offset..offset + to.len()).map(|values| to.copy_from_slice(values))
    }

    fn known_sum(&self, range: &Range<usize>) -> Option<ChunkSum> {
        self.sums.of(range)
    }
}

/// The parts of one blob that have to cross the bus.
struct Download {
    view: GpuView<'static, u8>,
    /// Where the blob starts in the landing.
    offset: usize,
    ranges: Vec<Range<usize>>,
}

/// Starts the downloads, and gives their end on each GPU. To memory that is not pinned yet they go
/// through buffers, and have ended on return. After a failure none is running.
fn start(downloads: &[Download], landed: &Landed, landed_bytes: usize) -> Result<Vec<Event>> {
    let parts = downloads.iter().flat_map(|it| it.ranges.iter().map(move |range| (it, range)));
    if !is_pinned(landed.at(0), landed_bytes) {
        let threads = parallel::threads_for(0, parts.clone().map(|(_, range)| range.len()).sum());
        let pieces = parts.flat_map(|(download, range)| {
            let starts = range.clone().step_by(STAGING_BYTES);
            starts.map(move |start| (download, start, STAGING_BYTES.min(range.end - start)))
        });
        parallel::for_each(threads, pieces, |(download, start, len), (): &mut ()| {
            // SAFETY: the pieces lie inside the landing and apart, and nothing reads it yet.
            let to =
                unsafe { std::slice::from_raw_parts_mut(landed.at(download.offset + start), len) };
            download.view.download(start, to)
        })?;
        return Ok(Vec::new());
    }
    let streams: BTreeMap<_, _> =
        downloads.iter().map(|it| (it.view.stream().context(), it.view.stream())).collect();
    let queue = || {
        for (Download { view, offset, .. }, range) in parts {
            let from = view.as_ptr() as u64 + range.start as u64;
            // SAFETY: the range is inside the view, whose stream is behind the last write. The
            // caller keeps the landing until the events, and nothing reads it before them.
            unsafe {
                view.stream().queue_download(landed.at(offset + range.start), from, range.len())
            }?;
        }
        streams.values().map(|stream| stream.record()).collect::<Result<_>>()
    };
    queue().inspect_err(|_| streams.values().for_each(|stream| drop(stream.synchronize())))
}

/// Waits for every event, even after one has failed.
fn wait_for_all(ends: &[Event]) -> Result<()> {
    Vec::from_iter(ends.iter().map(Event::synchronize)).into_iter().collect()
}

/// What the save's own thread has yet to do for a snapshot.
pub(crate) struct CardSnapshot {
    landed: Arc<Landed>,
    landed_bytes: usize,
    stream: Stream,
    steady: Vec<Download>,
    /// The copies that those downloads fill, in the same order.
    steady_copies: Vec<Arc<LandedBlob>>,
    /// The last owner of a blob's memory waits for its copies, which the views alone must not do.
    _steady_memories: Vec<SyncedMemory>,
    overlap: Option<Overlap>,
}

/// What stands for each blob of a snapshot, by the blob's identity.
pub(in crate::flow) type Copies = HashMap<[usize; 4], Backing>;

impl CardSnapshot {
    /// Hashes the blobs that are on GPUs, and downloads those that cannot wait. `room` tells how much
    /// more memory the host can give.
    pub(in crate::flow) fn take(
        blobs: &[Named<'_>],
        pool: Option<&Arc<BufferPool>>,
        room: impl FnOnce() -> Option<usize>,
    ) -> Result<Result<(Option<Self>, Copies), NoRoom>> {
        let mut seen = HashSet::new();
        let mut on_cards = Vec::new();
        let mut changing = HashSet::new();
        for (_, blob) in blobs.iter().filter(|_| device::is_any_in_use()) {
            let blob = blob.underlying();
            if !blob.is_steady {
                changing.insert(blob.identity());
            }
            if seen.insert(blob.identity()) {
                on_cards.extend(view_on_a_checked_card(blob).map(|view| (blob, view)));
            }
        }
        let Some(stream) = on_cards.first().map(|(_, view)| view.stream().clone()) else {
            return Ok(Ok((None, Copies::new())));
        };
        let place_for = |blob: &LazyBlob| blob.size().next_multiple_of(64);
        let needed = on_cards.iter().map(|(blob, _)| place_for(blob)).sum();
        let mut landing = match pool.and_then(|pool| pool.take_landing(needed)) {
            Some(landing) => landing,
            None => match room() {
                Some(room) if room < needed => return Ok(Err(NoRoom { needed, room })),
                _ => Landing::new(needed)?,
            },
        };
        let sums = sum_views(&Vec::from_iter(on_cards.iter().map(|(blob, view)| (*blob, view))))?;

        let held = std::mem::take(&mut landing.chunks);
        let (mut at_once, mut steady, mut steady_memories) = (Vec::new(), Vec::new(), Vec::new());
        let mut places = Vec::new();
        let mut offset = 0;
        for ((blob, view), sums) in on_cards.into_iter().zip(sums) {
            let ranges = changed_ranges(&sums, offset, &held, &mut landing.chunks);
            if !ranges.is_empty() && changing.contains(&blob.identity()) {
                at_once.push(Download { view, offset, ranges });
            } else if !ranges.is_empty() {
                steady_memories.push(blob.memory()?);
                steady.push(Download { view, offset, ranges });
            }
            places.push((blob.identity(), offset, sums));
            offset += place_for(blob);
        }
        let landed = Arc::new(Landed {
            landing: Some(landing),
            pool: pool.map_or_else(Weak::new, Arc::downgrade),
            arrived: OnceLock::new(),
            is_spoilt: AtomicBool::new(false),
        });
        wait_for_all(&start(&at_once, &landed, needed)?)?;

        let (mut copies, mut steady_copies) = (Copies::new(), Vec::new());
        for (identity, offset, sums) in places {
            let are_checked = sums.chunks.iter().map(|_| AtomicBool::new(false)).collect();
            let copy = Arc::new(LandedBlob { landed: landed.clone(), offset, sums, are_checked });
            if steady.get(steady_copies.len()).is_some_and(|next| next.offset == offset) {
                steady_copies.push(copy.clone());
            }
            copies.insert(identity, Backing::Computed(copy));
        }
        let overlap = (!steady.is_empty()).then(Overlap::begin);
        let rest = Self {
            landed,
            landed_bytes: needed,
            stream,
            steady,
            steady_copies,
            _steady_memories: steady_memories,
            overlap,
        };
        Ok(Ok((Some(rest), copies)))
    }

    /// Downloads the steady blobs. A failure shows when the snapshot is read.
    pub fn finish(mut self) {
        // Pinning is slow, so a landing is pinned here, off the trainer's path, for the next save.
        if self.landed.pool.strong_count() > 0 || !self.steady.is_empty() {
            self.landed.landing().memory.pin(self.landed_bytes, &self.stream);
        }
        let started = start(&self.steady, &self.landed, self.landed_bytes);
        // Whoever waits for the saves may write the blobs next, and so must find no view on them.
        let ranges = Vec::from_iter(self.steady.drain(..).map(|download| download.ranges));
        let arrived = started.map(Arc::<[Event]>::from).and_then(|ends| {
            if let Some(overlap) = &self.overlap {
                overlap.set_queued(ends.clone());
            }
            wait_for_all(&ends)
        });
        self.landed.arrived.get_or_init(|| arrived);
        self.overlap = None;

        // The save may find a torn chunk's hash in an earlier step, and never read it. Checking here
        // keeps the next save from counting on it.
        let chunks = self.steady_copies.iter().zip(&ranges).flat_map(|(copy, ranges)| {
            ranges.iter().flat_map(|range| copy.sums.under(range)).map(move |chunk| (copy, chunk))
        });
        let threads = parallel::threads_for(0, ranges.iter().flatten().map(Range::len).sum());
        parallel::for_all(threads, chunks, |(copy, chunk)| {
            drop(copy.checked(copy.sums.range_of(chunk)));
        });
    }
}

/// The ranges of a blob at `offset` that the landing does not hold yet. Notes what it will hold.
fn changed_ranges(
    sums: &Sums,
    offset: usize,
    held: &HashMap<usize, (usize, u128)>,
    will_hold: &mut HashMap<usize, (usize, u128)>,
) -> Vec<Range<usize>> {
    let mut ranges = Vec::<Range<usize>>::new();
    for (chunk, sum) in sums.chunks.iter().enumerate() {
        let range = sums.range_of(chunk);
        let (place, contents) = (offset + range.start, (range.len(), sum.hash));
        will_hold.insert(place, contents);
        if held.get(&place) == Some(&contents) {
            continue;
        }
        match ranges.last_mut() {
            Some(last) if last.end == range.start => last.end = range.end,
            _ => ranges.push(range),
        }
    }
    ranges
}
