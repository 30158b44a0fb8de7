//! Fetching a remote file's bytes before they are asked for.
//!
//! A load asks for a chunk at a time, and each request waits a round trip. Once the reads are seen
//! to move through the file (`streaks.rs`), the bytes ahead of them are fetched in large *segments*,
//! many at once. The reads are then served from memory, however few threads make them.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use super::streaks::Streaks;
use crate::backend::{Input, ReadFile};
use crate::base::error::{IoContext, Result};
use crate::base::progress::{self, Progress};
use crate::base::sync::{OnDrop, PerProcess, lock};

const SEGMENT_BYTES: usize = 16 << 20;
/// For all the files of the process together.
const MOST_SEGMENTS: usize = 16;
/// A file that nobody has read for this long gives its segments up.
const IDLE: Duration = Duration::from_secs(3);

pub(super) trait RemoteFile: ReadFile + 'static {
    /// Replaces the contents of `buffer` with this range of the file.
    fn read_into_buffer(&self, range: Range<usize>, mut buffer: Vec<u8>) -> io::Result<Vec<u8>> {
        buffer.resize(range.len(), 0);
        self.read_at(range.start, &mut buffer).map(|()| buffer)
    }
}

pub(super) fn open(file: impl RemoteFile, len: usize, shown: PathBuf) -> Input {
    static NEXT_ID: AtomicUsize = AtomicUsize::new(0);
    let file = ReadingAhead {
        file: Arc::new(file),
        len,
        id: NEXT_ID.fetch_add(1, Relaxed),
        has_given_up: AtomicBool::new(false),
    };
    Input::new(Box::new(file), len, shown)
}

/// Buffers are used again, since the system takes longer to supply new pages than we to fill them.
static SPARE_BUFFERS: PerProcess<Vec<Vec<u8>>> = PerProcess::new();

struct Buffer(Vec<u8>);

impl Drop for Buffer {
    fn drop(&mut self) {
        SPARE_BUFFERS.lock().push(std::mem::take(&mut self.0));
    }
}

type Outcome = Result<Arc<Buffer>>;

enum Arrival {
    /// With a way to reach each read that waits for it.
    Awaited(Vec<mpsc::Sender<Outcome>>),
    Done(Arc<Buffer>),
    /// The reads make their own requests.
    Failed,
}

/// A segment that is on its way or in memory. Its request is cancelled when the last holder lets go.
struct Segment {
    range: Range<usize>,
    arrival: Arc<Mutex<Arrival>>,
    request: Progress,
}

impl Segment {
    /// `None` if the system has no thread to give.
    fn start(file: Arc<dyn RemoteFile>, range: Range<usize>) -> Option<Self> {
        let arrival = Arc::new(Mutex::new(Arrival::Awaited(Vec::new())));
        let request = Progress::new();
        let segment =
            Self { range: range.clone(), arrival: arrival.clone(), request: request.clone() };
        let fetch = move || {
            // After a panic, this wakes the reads that wait.
            let _unless_done = OnDrop(|| {
                let mut arrival = lock(&arrival);
                if matches!(*arrival, Arrival::Awaited(_)) {
                    *arrival = Arrival::Failed;
                }
            });
            let buffer = SPARE_BUFFERS.lock().pop().unwrap_or_default();
            let filled = request.during(|| file.read_into_buffer(range, buffer)).cannot("read");
            let outcome = filled.map(|bytes| Arc::new(Buffer(bytes)));
            let ended = outcome.clone().map_or(Arrival::Failed, Arrival::Done);
            if let Arrival::Awaited(readers) = std::mem::replace(&mut *lock(&arrival), ended) {
                readers.iter().for_each(|reader| drop(reader.send(outcome.clone())));
            }
        };
        thread::Builder::new().name("parablob-ahead".into()).spawn(fetch).ok().map(|_| segment)
    }

    /// `None` if the request has failed. A link that cuts long replies may still carry short ones,
    /// and if it does not, the read's own request gives the error.
    fn wait(&self) -> Result<Option<Arc<Buffer>>> {
        let (sender, outcome) = mpsc::channel();
        match &mut *lock(&self.arrival) {
            Arrival::Awaited(readers) => readers.push(sender),
            Arrival::Done(buffer) => return Ok(Some(buffer.clone())),
            Arrival::Failed => return Ok(None),
        }
        Ok(progress::receive(&outcome)?.and_then(Result::ok))
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        self.request.cancel();
    }
}

/// A segment that reads may still come for.
struct Kept {
    segment: Arc<Segment>,
    streak: usize,
    unread: usize,
}

#[derive(Default)]
struct FileState {
    streaks: Streaks,
    kept: Vec<Kept>,
    reads_under_way: usize,
    last_read_ended: Option<Instant>,
}

impl FileState {
    /// Returns the segments that hold parts of `read`, in order, and lets go of those that are done with.
    fn claim(&mut self, read: &Range<usize>) -> Vec<Arc<Segment>> {
        self.streaks.note_read(read);
        let mut found = Vec::new();
        self.kept.retain_mut(|kept| {
            let shared = overlap(&kept.segment.range, read).len();
            if shared > 0 {
                found.push(kept.segment.clone());
                kept.unread = kept.unread.saturating_sub(shared);
            }
            let is_wanted = self.streaks.may_want(kept.streak, kept.segment.range.end);
            if !is_wanted {
                self.streaks.note_waste(kept.unread);
            }
            is_wanted && kept.unread > 0
        });
        found.sort_by_key(|segment| segment.range.start);
        found
    }

    fn is_idle(&self) -> bool {
        self.reads_under_way == 0 && self.last_read_ended.is_none_or(|at| at.elapsed() > IDLE)
    }
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

#[derive(Default)]
struct OpenFiles {
    by_id: HashMap<usize, FileState>,
    has_a_sweeper: bool,
}

impl OpenFiles {
    fn segments(&self) -> usize {
        self.by_id.values().map(|state| state.kept.len()).sum()
    }
}

/// The files' state is here and not in the files, so that a forked child, which has none of the
/// threads that fetch, starts with no segments.
static OPEN_FILES: PerProcess<OpenFiles> = PerProcess::new();

/// Frees the memory of files that stay open and unread. It returns when nothing is being read.
fn sweep() {
    loop {
        thread::sleep(IDLE / 3);
        let mut files = OPEN_FILES.lock();
        files.by_id.retain(|_, state| !state.is_idle());
        if files.by_id.is_empty() {
            files.has_a_sweeper = false;
            return SPARE_BUFFERS.lock().clear();
        }
    }
}

struct ReadingAhead {
    file: Arc<dyn RemoteFile>,
    len: usize,
    id: usize,
    /// Whether a segment has failed, after which no more are fetched.
    has_given_up: AtomicBool,
}

impl ReadingAhead {
    /// Returns the segments that hold parts of `read`, and starts those that should follow it.
    fn begin_read(&self, read: &Range<usize>) -> Vec<Arc<Segment>> {
        let files = &mut *OPEN_FILES.lock();
        let others = files.segments();
        let state = files.by_id.entry(self.id).or_default();
        let others = others - state.kept.len();
        state.reads_under_way += 1;
        let found = state.claim(read);
        while others + state.kept.len() < MOST_SEGMENTS && !self.has_given_up.load(Relaxed) {
            let unread = state.kept.iter().map(|kept| kept.unread).sum();
            let next = state.streaks.next_ahead(SEGMENT_BYTES, self.len, unread);
            let Some((streak, range)) = next else { break };
            let Some(segment) = Segment::start(self.file.clone(), range) else { break };
            state.kept.push(Kept { unread: segment.range.len(), segment: segment.into(), streak });
            if !files.has_a_sweeper {
                files.has_a_sweeper = thread::Builder::new().spawn(sweep).is_ok();
            }
        }
        found
    }

    fn end_read(&self) {
        if let Some(state) = OPEN_FILES.lock().by_id.get_mut(&self.id) {
            state.reads_under_way -= 1;
            state.last_read_ended = Some(Instant::now());
        }
    }
}

impl ReadFile for ReadingAhead {
    fn read_at(&self, offset: usize, to: &mut [u8]) -> io::Result<()> {
        let end = offset + to.len();
        let segments = self.begin_read(&(offset..end));
        let _ending = OnDrop(|| self.end_read());
        let mut filled_to = offset;
        for segment in segments {
            let part = overlap(&segment.range, &(filled_to..end));
            if part.is_empty() {
                continue;
            }
            if filled_to < part.start {
                self.file.read_at(filled_to, &mut to[filled_to - offset..part.start - offset])?;
                filled_to = part.start;
            }
            if let Some(buffer) = segment.wait().map_err(io::Error::other)? {
                let bytes = &buffer.0[part.start - segment.range.start..][..part.len()];
                to[part.start - offset..part.end - offset].copy_from_slice(bytes);
                filled_to = part.end;
            } else {
                self.has_given_up.store(true, Relaxed);
            }
        }
        if filled_to < end {
            self.file.read_at(filled_to, &mut to[filled_to - offset..])?;
        }
        Ok(())
    }

    fn read_ahead(&self) -> usize {
        self.file.read_ahead()
    }
}

impl Drop for ReadingAhead {
    fn drop(&mut self) {
        let mut files = OPEN_FILES.lock();
        files.by_id.remove(&self.id);
        if files.segments() == 0 {
            SPARE_BUFFERS.lock().clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    /// A file in which every page is filled with a byte that depends on its place.
    #[derive(Clone, Default)]
    struct Server {
        requests: Arc<Mutex<Vec<Range<usize>>>>,
        fails_segments: bool,
    }

    fn byte_at(offset: usize) -> u8 {
        (offset / 4096 % 251) as u8
    }

    impl ReadFile for Server {
        fn read_at(&self, offset: usize, to: &mut [u8]) -> io::Result<()> {
            lock(&self.requests).push(offset..offset + to.len());
            if self.fails_segments && to.len() == SEGMENT_BYTES {
                return Err(io::Error::other("the server is out"));
            }
            for (at, page) in to.chunks_mut(4096).enumerate() {
                page.fill(byte_at(offset + at * 4096));
            }
            Ok(())
        }
    }

    impl RemoteFile for Server {}

    impl Server {
        fn bytes_sent(&self) -> usize {
            lock(&self.requests).iter().map(Range::len).sum()
        }
    }

    fn read(input: &Input, offset: usize, len: usize) -> Result<()> {
        let bytes = input.read_vec(offset, len)?;
        assert!((0..len).step_by(4096).all(|at| bytes[at] == byte_at(offset + at)), "{offset}");
        Ok(())
    }

    /// The tests share the process's segments, so they take turns.
    static TURN: Mutex<()> = Mutex::new(());

    #[test]
    fn a_pass_over_a_file_fetches_each_byte_once_in_few_requests() {
        let _turn = lock(&TURN);
        // This length does not divide a segment, so some reads lie in two.
        let len = 3 << 18;
        let server = Server::default();
        let input = open(server.clone(), 200 * len, "file".into());
        (0..200).for_each(|at| read(&input, at * len, len).unwrap());
        assert_eq!(server.bytes_sent(), input.len());
        assert!(lock(&server.requests).len() < 60);
    }

    #[test]
    fn a_reader_that_skips_is_sent_little_that_it_does_not_want() {
        let _turn = lock(&TURN);
        for (wanted, stride) in [(1, 2), (16, 32), (24, 200)] {
            let server = Server::default();
            let input = open(server.clone(), 1 << 40, "file".into());
            for at in 0..144 {
                read(&input, (at / wanted * stride + at % wanted) * MIB, MIB).unwrap();
            }
            assert!(server.bytes_sent() <= 144 * MIB * 3 / 2, "{wanted} of {stride}");
        }
    }

    #[test]
    fn threads_that_read_out_of_order_get_the_right_bytes() {
        let _turn = lock(&TURN);
        let input = open(Server::default(), 128 * MIB, "file".into());
        let next = AtomicUsize::new(0);
        let work = || {
            while let at @ ..128 = next.fetch_add(1, Relaxed) {
                read(&input, (at ^ 5) * MIB, MIB).unwrap();
            }
        };
        thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(work))));
    }

    #[test]
    fn a_link_that_fails_segments_still_carries_the_reads() {
        let _turn = lock(&TURN);
        let input =
            open(Server { fails_segments: true, ..Server::default() }, 80 * MIB, "f".into());
        for at in 0..80 {
            read(&input, at * MIB, MIB).unwrap();
        }
    }

    #[test]
    #[ignore = "it waits for several seconds"]
    fn a_file_that_stays_open_gives_its_memory_back() {
        let _turn = lock(&TURN);
        let input = open(Server::default(), 1 << 30, "file".into());
        (0..64).for_each(|at| read(&input, at * MIB, MIB).unwrap());
        assert!(OPEN_FILES.lock().segments() > 0);
        thread::sleep(2 * IDLE);
        assert_eq!((OPEN_FILES.lock().segments(), SPARE_BUFFERS.lock().len()), (0, 0));
        read(&input, 64 * MIB, MIB).unwrap();
    }
}
