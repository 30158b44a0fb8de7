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

#[cfg(test)]
mod tests {
    use std::io::{Seek, SeekFrom, Write};

    use rand::prelude::*;

    use crate::{Blob, Retention, State, Store, StoreOptions};

    /// Four stretches of frozen values.
    fn frozen() -> State {
        let mut values = vec![0u8; 7 << 20];
        StdRng::seed_from_u64(0).fill_bytes(&mut values);
        State::from_iter([("base", &Blob::from(values))])
    }

    /// Spoils two chunks of the file that holds the values of the odd steps, in different stretches.
    fn spoil(store: &std::path::Path, keeps_its_time: bool) {
        let mut files =
            Vec::from_iter(store.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        files.retain(|path| path.metadata().unwrap().len() > 1 << 20);
        let mut file =
            std::fs::File::options().write(true).open(files.iter().min().unwrap()).unwrap();
        let time = file.metadata().unwrap().modified().unwrap();
        for offset in [9 << 19, 13 << 19] {
            file.seek(SeekFrom::Start(offset)).and_then(|_| file.write_all(b"rot")).unwrap();
        }
        let later = time + std::time::Duration::from_secs(9);
        file.set_modified(if keeps_its_time { time } else { later }).unwrap();
    }

    /// Saves some steps, spoils a file, and gives whether each of the next eight steps is good.
    fn good_after_damage(options: StoreOptions, keeps_its_time: bool) -> Vec<bool> {
        let (folder, state) = (tempfile::tempdir().unwrap(), frozen());
        let store: Store = options.open(folder.path()).unwrap();
        let save = |step| {
            store.save(step, &state).unwrap();
            // A handle that finds damage tells every other in the process, so this reads a copy.
            let copy = tempfile::tempdir().unwrap();
            for entry in folder.path().read_dir().unwrap().flatten() {
                std::fs::hard_link(entry.path(), copy.path().join(entry.file_name())).unwrap();
            }
            Store::open(copy.path()).unwrap().open_step(step).unwrap().check().is_ok()
        };
        assert!((1..=4).all(save));
        spoil(folder.path(), keeps_its_time);
        (5..=12).map(save).collect()
    }

    #[test]
    fn silent_damage_is_met_within_a_round_and_never_takes_two_steps_in_a_row() {
        let good = good_after_damage(StoreOptions::new(), true);
        // The third stretch has its turn at the third save that leans on the file.
        assert_eq!(good, [false, true, false, true, true, true, true, true]);
    }

    #[test]
    fn all_is_read_back_after_a_write_on_request_with_no_neighbour_and_for_a_kept_step() {
        let keep_one = StoreOptions::new().retention(Retention::new().last(1));
        let on_request = StoreOptions::new().verify_reused(true);
        let every = StoreOptions::new().retention(Retention::new().every(1));
        assert_eq!(good_after_damage(every, true), [true; 8]);
        for (options, keeps_its_time) in
            [(StoreOptions::new(), false), (on_request, true), (keep_one, true)]
        {
            assert_eq!(good_after_damage(options, keeps_its_time), [true; 8]);
        }
    }
}
