//! Small reads, served from a few large ones.
//!
//! A job first says which bytes of which files it will want. Those that lie close together are
//! then fetched at once, with little waste. Reads that nobody announced are read ahead of only
//! while they follow each other.

use std::collections::HashMap;
use std::ops::Range;

/// The small ranges that a job is about to read, by the id of their file.
#[derive(Default)]
pub(crate) struct Wanted(Vec<(usize, Range<usize>, usize)>);

impl Wanted {
    /// `worth` is how much is worth reading from this file for a small request.
    pub fn add(&mut self, file: usize, range: Range<usize>, worth: usize) {
        match self.0.last_mut() {
            _ if range.len() > worth / 2 => {}
            Some((last_file, last, _)) if *last_file == file && last.end == range.start => {
                last.end = range.end
            }
            _ => self.0.push((file, range, worth)),
        }
    }

    /// Joins the ranges over their smallest gaps, until half as much again would be read.
    fn joined(mut self) -> Vec<(usize, Range<usize>)> {
        self.0.sort_unstable_by_key(|(file, range, _)| (*file, range.start));
        let gap_before = |at: usize| {
            let [(file, before, _), (next_file, range, worth)] = [&self.0[at - 1], &self.0[at]];
            let gap = range.start.saturating_sub(before.end);
            (file == next_file && gap <= *worth).then_some((gap, at))
        };
        let mut gaps: Vec<_> = (1..self.0.len()).filter_map(gap_before).collect();
        gaps.sort_unstable();
        // Record headers and padding lie between neighbours, and may be larger than tiny blobs.
        let mut spare = self.0.iter().map(|(_, range, _)| range.len() / 2 + 16).sum::<usize>();
        let mut joins = vec![false; self.0.len()];
        for (gap, at) in gaps {
            let Some(rest) = spare.checked_sub(gap) else { break };
            (spare, joins[at]) = (rest, true);
        }
        let mut joined = Vec::<(usize, Range<usize>)>::new();
        for ((file, range, _), joins) in self.0.into_iter().zip(joins) {
            match joined.last_mut() {
                Some((_, last)) if joins => last.end = last.end.max(range.end),
                _ => joined.push((file, range)),
            }
        }
        joined
    }
}

#[derive(Default)]
struct Block {
    start: usize,
    bytes: Vec<u8>,
    /// Where the last read of this file ended, and how much has been read in a row up to there.
    next: usize,
    streak: usize,
}

/// Holds one block for each file.
#[derive(Default)]
pub(crate) struct Gatherer {
    /// In order.
    planned: Vec<(usize, Range<usize>)>,
    blocks: HashMap<usize, Block>,
}

impl Gatherer {
    pub fn plan(&mut self, wanted: Wanted) {
        self.planned = wanted.joined();
        if self.blocks.len() > 16 {
            self.blocks.clear();
        }
    }

    /// The bytes of `range`, from a block that `fetch` fills, or `None` if they are best read alone.
    /// `ahead` is as far as a read ahead may go.
    pub fn serve(
        &mut self,
        file: usize,
        range: Range<usize>,
        ahead: usize,
        fetch: impl FnOnce(usize, &mut [u8]) -> bool,
    ) -> Option<&[u8]> {
        let block = self.blocks.entry(file).or_default();
        let follows =
            range.start.checked_sub(block.next).is_some_and(|gap| gap <= range.len() + 64);
        block.streak = if follows { block.streak + range.len() } else { 0 };
        block.next = range.end;
        if range.start < block.start || range.end > block.start + block.bytes.len() {
            let after =
                self.planned.partition_point(|(id, plan)| (*id, plan.start) <= (file, range.start));
            let wider = match self.planned[..after].last() {
                Some((id, plan)) if *id == file && range.end <= plan.end => plan.clone(),
                _ => range.start..(range.end + block.streak / 2).min(ahead),
            };
            if wider.len() <= range.len() {
                return None;
            }
            block.start = wider.start;
            block.bytes.resize(wider.len(), 0);
            // A fault may lie outside what was asked for.
            if !fetch(wider.start, &mut block.bytes) {
                block.bytes.clear();
                return None;
            }
        }
        Some(&block.bytes[range.start - block.start..][..range.len()])
    }
}
