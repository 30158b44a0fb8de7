//! Which of the chunks that a save reuses it first reads back.
//!
//! A run with a frozen base reuses most of a large file at every save. Reading all of that back
//! would cost as much as writing it. So a file that has been read back once, and has not been
//! written to since, is read back one stretch at a time, in turns.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use crate::base::sync::lock;

/// A save reads back this much of a file, or all of a smaller one.
const STRETCH_BYTES: usize = if cfg!(test) { 2 << 20 } else { 128 << 20 };
/// Stretches grow where there would be more, so that a fault is met within so many turns.
const MOST_STRETCHES: usize = 32;
/// A file that so many saves have not leant on is most likely gone.
const FORGOTTEN_AFTER: u64 = 8;

#[derive(Clone)]
pub(crate) enum ReadBack {
    Nothing,
    All,
    /// For a step whose neighbour shares no file with it, and so outlives a fault that is met late.
    InTurns(Arc<Patrol>),
}

/// What one handle of a store has read back so far.
#[derive(Default)]
pub(crate) struct Patrol(Mutex<Visits>);

#[derive(Default)]
struct Visits {
    by_name: HashMap<String, Visit>,
    saves: u64,
}

struct Visit {
    modified: SystemTime,
    turns: usize,
    last_save: u64,
}

/// A file that a save leans on.
pub(super) struct LeantOn<'a> {
    pub name: &'a str,
    pub len: usize,
    pub modified: Option<SystemTime>,
}

impl Patrol {
    /// The offsets at which this file's chunks are due.
    pub(super) fn due(&self, file: &LeantOn<'_>) -> std::ops::Range<usize> {
        let visits = lock(&self.0);
        let known = visits.by_name.get(file.name);
        let Some(visit) = known.filter(|visit| Some(visit.modified) == file.modified) else {
            return 0..usize::MAX;
        };
        let stretches = file.len.div_ceil(STRETCH_BYTES).clamp(1, MOST_STRETCHES);
        let length = file.len.div_ceil(stretches);
        let start = visit.turns % stretches * length;
        start..start + length
    }

    /// Notes the end of a save's reading back. After damage, every file is read back whole again.
    pub(super) fn note(&self, files: &[LeantOn<'_>], were_intact: bool) {
        let Visits { by_name, saves } = &mut *lock(&self.0);
        *saves += 1;
        by_name.retain(|_, visit| were_intact && *saves - visit.last_save < FORGOTTEN_AFTER);
        for file in files.iter().filter(|_| were_intact) {
            if let Some(modified) = file.modified {
                let turns = by_name.get(file.name).map_or(0, |visit| visit.turns + 1);
                by_name.insert(file.name.into(), Visit { modified, turns, last_save: *saves });
            }
        }
    }
}
