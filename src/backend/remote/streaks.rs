//! Telling from a file's reads so far which bytes will be wanted next.
//!
//! A *streak* is a series of reads that moves forward through the file and skips little. Many
//! threads make those reads, so they come only roughly in order.

use std::ops::Range;

/// How far from a streak's end a read may lie and still belong to it. A load has this much in flight.
const REACH: usize = 32 << 20;
/// A load may go to and fro between a few places, when its targets are in another order than the file.
const MOST_STREAKS: usize = 4;

struct Streak {
    id: usize,
    start: usize,
    /// The end of the furthest read.
    end: usize,
    /// The sum of the reads' lengths.
    asked: usize,
    /// Where the bytes that have been fetched ahead end.
    fetched_to: usize,
}

#[derive(Default)]
pub(super) struct Streaks {
    /// The streak that had the latest read is last.
    recent: Vec<Streak>,
    begun: usize,
    asked: usize,
    wasted: usize,
}

impl Streaks {
    pub fn note_read(&mut self, read: &Range<usize>) {
        let distance = |streak: &Streak| streak.end.abs_diff(read.start);
        let nearest = (0..self.recent.len()).min_by_key(|&at| distance(&self.recent[at]));
        let mut streak = match nearest.filter(|&at| distance(&self.recent[at]) <= REACH) {
            Some(at) => self.recent.remove(at),
            None => {
                self.begun += 1;
                Streak { id: self.begun, start: read.start, end: read.end, asked: 0, fetched_to: 0 }
            }
        };
        streak.start = streak.start.min(read.start);
        streak.end = streak.end.max(read.end);
        streak.asked += read.len();
        self.asked += read.len();
        if self.recent.len() == MOST_STREAKS {
            self.recent.remove(0);
        }
        self.recent.push(streak);
    }

    /// Records bytes that were fetched ahead and never read.
    pub fn note_waste(&mut self, bytes: usize) {
        self.wasted += bytes;
    }

    /// Takes the next `len` bytes of the latest streak, if they are worth fetching, and gives the
    /// streak's id with them. `unread` is how much has been fetched ahead and not read yet.
    pub fn next_ahead(
        &mut self,
        len: usize,
        file_len: usize,
        unread: usize,
    ) -> Option<(usize, Range<usize>)> {
        let (streak, others) = self.recent.split_last_mut()?;
        let start = streak.fetched_to.max(streak.end);
        let later_starts = others.iter().map(|other| other.start).filter(|&at| at >= streak.end);
        let end = later_starts.fold(file_len.min(start + len), usize::min);

        let skipped = (streak.end - streak.start).saturating_sub(streak.asked);
        let is_dense = skipped <= streak.asked / 4;
        let is_near = start + len - streak.end <= streak.asked;
        // Every wasted byte counts four times, so a reader that keeps stopping short, as one rank
        // of many does, soon gets only what it asks for.
        let is_affordable = unread + len + 4 * self.wasted <= self.asked / 2;
        if start >= end || !is_dense || !is_near || !is_affordable {
            return None;
        }
        streak.fetched_to = end;
        Some((streak.id, start..end))
    }

    /// Whether bytes that were fetched for this streak, and that end here, may still be read.
    pub fn may_want(&self, id: usize, end: usize) -> bool {
        self.recent.iter().any(|streak| streak.id == id && streak.end <= end + REACH)
    }
}
