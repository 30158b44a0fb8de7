//! Writing a file in blocks, through the page cache or past it.
//!
//! A durable save has to wait for the disk anyway. Going there at once, past the page cache, overlaps
//! that wait with hashing, spares the kernel a copy, and leaves the trainer's cached data set alone.
//! Such writes are made by threads that do nothing but wait for them.
//!
//! Any other save starts in the page cache, and changes to direct writes if those prove faster. The
//! caller makes the cached writes itself, since the kernel lets one thread at a time fill a file's pages.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::block::{Block, PAGE};
use super::disk::DiskFile;
use super::extent::Extent;
use crate::base::cores;

/// The page cache takes a write in pages as large as the write, and huge ones can be dear to get.
const CACHED_WRITE: usize = 256 << 10;
/// The pace of a road is judged over so many bytes.
const TRIAL_BYTES: usize = 24 << 20;
/// A cache that takes longer for a trial is short of pages, or is being held back for the disk.
const SLOW_TRIAL: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq)]
enum Road {
    Direct,
    /// Through the cache, until that is slow.
    CachedOnTrial,
    /// Direct, until it is known whether that beats the cache, which took this long for a trial.
    DirectOnTrial(Duration),
    Cached,
}

impl Road {
    fn is_direct(self) -> bool {
        matches!(self, Self::Direct | Self::DirectOnTrial(_))
    }

    /// The road to go on with, after the writes of a trial have taken `time`.
    fn after_trial(self, time: Duration) -> Self {
        match self {
            Self::CachedOnTrial if time > SLOW_TRIAL => Self::DirectOnTrial(time),
            Self::DirectOnTrial(cached) if time < cached => Self::Direct,
            Self::DirectOnTrial(_) => Self::Cached,
            unchanged => unchanged,
        }
    }
}

pub(super) struct BlockWriter {
    extent: Extent,
    /// Holds the file's first bytes, so that a small file needs no block.
    head: Vec<u8>,
    /// The file's end, which is yet to be sent.
    last: Block,
    road: Road,
    /// Whether the descriptor has been told to write directly.
    is_direct: bool,
    threads: Vec<WritingThread>,
    /// The position in `threads` of each write in flight, the oldest first.
    in_flight: VecDeque<usize>,
    sent: usize,
    trial: Trial,
}

/// The writes that have ended since the road was last judged.
#[derive(Default)]
struct Trial {
    bytes: usize,
    /// How long at least one of them was under way.
    busy: Duration,
    last_end: Option<Instant>,
}

struct Done {
    block: Block,
    began: Instant,
    ended: Instant,
}

/// A thread that writes one block at a time, and gives it back.
struct WritingThread {
    requests: Sender<(usize, Block)>,
    written: Receiver<io::Result<Done>>,
    thread: JoinHandle<()>,
}

impl WritingThread {
    fn start(file: Arc<dyn DiskFile>) -> io::Result<Self> {
        let (requests, to_write) = mpsc::channel::<(usize, Block)>();
        let (done, written) = mpsc::channel();
        let thread = thread::Builder::new().name("parablob-write".into()).spawn(move || {
            for (offset, block) in to_write {
                let began = Instant::now();
                let outcome = write_directly(&*file, block.bytes(), offset);
                drop(done.send(outcome.map(|()| Done { block, began, ended: Instant::now() })));
            }
        })?;
        Ok(Self { requests, written, thread })
    }

    fn stop(self) {
        drop(self.requests);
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

fn write_cached(file: &dyn DiskFile, bytes: &[u8], offset: usize) -> io::Result<()> {
    let mut parts = (offset..).step_by(CACHED_WRITE).zip(bytes.chunks(CACHED_WRITE));
    parts.try_for_each(|(offset, part)| file.write_at(offset, part))
}

/// One write for each thread that fills blocks, since a machine with many cores has disks to match.
fn direct_in_flight() -> usize {
    let wanted = cores::threads_for(0, usize::MAX).max(8);
    wanted.min(cores::threads_for_waiting(0, usize::MAX))
}

impl BlockWriter {
    pub fn new(file: Arc<dyn DiskFile>, durable: bool) -> Self {
        Self {
            extent: Extent::new(file),
            head: Vec::new(),
            last: Block::default(),
            road: if durable { Road::Direct } else { Road::CachedOnTrial },
            is_direct: false,
            threads: Vec::new(),
            in_flight: VecDeque::new(),
            sent: 0,
            trial: Trial::default(),
        }
    }

    /// Waits for the oldest write in flight, and gives its block.
    fn finish_oldest(&mut self) -> io::Result<Option<Block>> {
        let Some(writer) = self.in_flight.pop_front() else { return Ok(None) };
        let Done { mut block, began, ended } =
            self.threads[writer].written.recv().map_err(io::Error::other)??;
        let Trial { bytes, busy, last_end } = &mut self.trial;
        *bytes += block.len();
        *busy += ended.saturating_duration_since(last_end.map_or(began, |last| last.max(began)));
        *last_end = (*last_end).max(Some(ended));
        block.truncate(0);
        Ok(Some(block))
    }

    /// The flag belongs to the descriptor, so it changes only while nothing is in flight.
    fn set_direct(&mut self, is_direct: bool) -> io::Result<()> {
        if is_direct == self.is_direct {
            return Ok(());
        }
        while self.finish_oldest()?.is_some() {}
        self.trial = Trial::default();
        self.is_direct = is_direct;
        match self.extent.file.set_direct(is_direct) {
            // A file system that refuses gets ordinary writes.
            Err(_) if is_direct => Ok(()),
            outcome => outcome,
        }
    }

    /// Sends the last block, which is whole pages, and puts an empty one in its place.
    fn send(&mut self) -> io::Result<()> {
        if self.trial.bytes >= TRIAL_BYTES {
            let Trial { bytes, busy, .. } = std::mem::take(&mut self.trial);
            self.road = self.road.after_trial(busy.mul_f64(TRIAL_BYTES as f64 / bytes as f64));
        }
        let offset = self.extent.grow(self.last.len());
        self.set_direct(self.road.is_direct())?;
        if !self.is_direct {
            let began = Instant::now();
            write_cached(&*self.extent.file, self.last.bytes(), offset)?;
            self.trial.bytes += self.last.len();
            self.trial.busy += began.elapsed();
            self.last.truncate(0);
            return Ok(());
        }
        let most_in_flight = direct_in_flight();
        let mut spare = None;
        while self.in_flight.len() >= most_in_flight {
            spare = self.finish_oldest()?;
        }
        let writer = (self.sent % most_in_flight).min(self.threads.len());
        if writer == self.threads.len() {
            self.threads.push(WritingThread::start(self.extent.file.clone())?);
        }
        let block = std::mem::replace(&mut self.last, spare.unwrap_or_default());
        let died = |_| io::Error::other("a writing thread died");
        self.threads[writer].requests.send((offset, block)).map_err(died)?;
        self.in_flight.push_back(writer);
        self.sent += 1;
        Ok(())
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

impl Write for BlockWriter {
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
        while self.finish_oldest()?.is_some() {}
        self.set_direct(false)?;
        self.extent.write_all(&rest)?;
        self.extent.flush()
    }
}

impl Drop for BlockWriter {
    fn drop(&mut self) {
        self.threads.drain(..).for_each(WritingThread::stop);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_save_that_is_not_synced_ends_on_the_faster_road() {
        let after = |trials: &[u64]| {
            let times = trials.iter().map(|&time| Duration::from_millis(time));
            times.fold(Road::CachedOnTrial, Road::after_trial)
        };
        assert!(after(&[5, 5, 5]) == Road::CachedOnTrial);
        assert!(after(&[5, 60, 8, 900]) == Road::Direct);
        assert!(after(&[60, 200, 900]) == Road::Cached);
        assert!(Road::Direct.after_trial(Duration::from_secs(9)) == Road::Direct);
    }

    #[test]
    fn a_file_is_whole_however_often_its_road_changes() {
        use crate::backend::disk::{Access, Disk};

        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        let file = crate::backend::RealDisk.open(&path, Access::CreateNew).unwrap();
        let mut writer = BlockWriter::new(file.into(), false);
        let mut expected = Vec::new();
        for turn in 0..12 {
            writer.road = if turn % 5 < 2 { Road::Cached } else { Road::Direct };
            let bytes = vec![turn; Block::FULL + 1000];
            writer.write_all(&bytes).unwrap();
            expected.extend(bytes);
        }
        writer.flush().unwrap();
        assert!(std::fs::read(path).unwrap() == expected);
    }
}
