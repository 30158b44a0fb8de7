//! Random histories of two folders, with all that people and clusters do to them.
//!
//! After each of our own calls, the folder's bytes are compared with what was acknowledged. A step
//! may be destroyed only if enough better ones are whole, or on the user's word. No single
//! file may take both of the newest steps, and a mirror may drop only what its source has dropped.

mod checks;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rand::prelude::*;

use crate::backend::simulated::{Faults, Locks, Node, Quirks, SimulatedDisk};
use crate::{
    Blob, ErrorKind, NewStep, Repair, Result, Retention, Saved, State, Store, StoreOptions,
    WarningKind,
};

const FOLDERS: [&str; 2] = ["run", "mirror"];
const EVERY: u64 = 7;

type Files = BTreeMap<String, Vec<u8>>;

/// A save that reported success, with the bytes that it consists of.
struct Acknowledged {
    step: u64,
    file: String,
    files: Files,
    pinned: bool,
    run: u64,
    /// The user has rewound past it, or replaced it.
    is_given_up: bool,
}

/// Its values tell its step, and it shares chunks with its neighbours.
fn state(step: u64) -> State {
    let mut state = State::new();
    state.insert("slow", Blob::from(vec![step / 8; 1024])).unwrap();
    state.insert("step", Blob::from(vec![step])).unwrap();
    state
}

struct World {
    random: StdRng,
    disk: SimulatedDisk,
    keep_last: usize,
    acknowledged: Vec<Acknowledged>,
    /// For each folder, the trainer's last step, and the files of its saves since it last went back.
    position: [u64; 2],
    streak: [Vec<String>; 2],
    /// For each folder, whether the trainer has loaded its position, and so may begin a branch.
    has_loaded: [bool; 2],
    /// The files of the steps that the rules or the user have taken out of a list.
    dropped: BTreeSet<String>,
    has_flipped_bits: bool,
    told: Vec<String>,
}

fn options(keep_last: usize) -> StoreOptions {
    StoreOptions::new().retention(rules(keep_last))
}

fn rules(keep_last: usize) -> Retention {
    Retention::new().last(keep_last).every(EVERY)
}

fn open(disk: &SimulatedDisk, options: &StoreOptions, folder: usize) -> Result<Store> {
    options.open_on(disk.folder(FOLDERS[folder]), FOLDERS[folder].as_ref())
}

impl World {
    fn new(seed: u64) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        let kinds = [Quirks::LOCAL, Quirks::NFS, Quirks::FAT, Quirks::MOUNTED_BUCKET];
        let locks = [Locks::Work, Locks::Refused, Locks::LocalToANode, Locks::AlwaysGranted];
        let quirks = Quirks {
            locks: *locks.choose(&mut random).unwrap(),
            ..*kinds.choose(&mut random).unwrap()
        };
        let disk = SimulatedDisk::with(quirks);
        FOLDERS.iter().for_each(|folder| disk.folder(folder).prepare().unwrap());
        Self {
            keep_last: random.random_range(1..4),
            random,
            disk,
            acknowledged: Vec::new(),
            position: [0; 2],
            streak: Default::default(),
            has_loaded: [false; 2],
            dropped: BTreeSet::new(),
            has_flipped_bits: false,
            told: vec![format!("seed {seed}, {quirks:?}")],
        }
    }

    fn files(&self, folder: usize) -> Files {
        self.disk.files(FOLDERS[folder])
    }

    fn store(&self, folder: usize) -> Result<Store> {
        let store = open(&self.disk, &options(self.keep_last), folder)?;
        // No save reads every old step. What a trainer has found, it must not count on.
        if self.has_flipped_bits {
            drop(store.audit()?);
        }
        Ok(store)
    }

    fn save(&mut self, folder: usize) {
        let Ok(store) = self.store(folder) else { return };
        let step = self.position[folder] + self.random.random_range(1..3);
        let pinned = self.random.random_ratio(1, 12);
        let new = NewStep::new(step).pinned(pinned).replace(true);
        let root = store.engine.log.view().unwrap().root;
        let mut goes_back = false;
        if std::mem::take(&mut self.has_loaded[folder]) {
            let is_let = store.go_on_from(self.position[folder]).is_ok();
            goes_back = is_let && root.latest().is_some_and(|latest| step <= latest.number());
        }
        // The store refuses to replace such a step, which is tested elsewhere.
        if root.step(step).is_some_and(|old| old.info.pinned && old.info.set_aside) {
            return self.go_back(folder, step);
        }
        let replaced = root.step(step).map(|entry| entry.file.clone());
        self.acknowledged
            .iter_mut()
            .for_each(|saved| saved.is_given_up |= Some(&saved.file) == replaced.as_ref());
        let kind = self.random.random_range(0..10);
        self.told.push(format!(
            "save {step} in {folder}, kind {kind}, pinned {pinned}, back {goes_back}"
        ));
        let seen = (kind < 3).then(|| self.prune_meanwhile(folder, kind == 0));
        if kind == 3 {
            let failing = (self.random.random_range(0..70), usize::MAX);
            self.disk.set_faults(Faults { failing, ..Default::default() });
        }
        let outcome = match kind {
            4 => store
                .save_part(step, 0, 1, &state(step))
                .and_then(|part| store.commit_parts(new, &[part])),
            _ => store.save(new, &state(step)),
        };
        self.disk.cancel_hook();
        self.disk.set_faults(Faults::default());
        // Only a writer that stalls for days may lose a file, and be refused.
        self.require(outcome.is_ok() || [0, 3].contains(&kind), format_args!("{outcome:?}"));
        let view = store.engine.log.view().unwrap();
        let files = self.files(folder);
        if let Some(taken) = seen.filter(|_| kind > 0) {
            let taken = taken.lock().unwrap();
            self.require(taken.is_empty(), format_args!("a live writer's {taken:?} was deleted"));
        }
        // A save that failed late is as good as one that was acknowledged.
        let listed = view.root.step(step).filter(|entry| Some(&entry.file) != replaced.as_ref());
        self.require(listed.is_some() || outcome.is_err(), "the new step is not listed");
        if let Some(entry) = listed {
            let own = store.engine.step_file(&entry.file);
            self.require(own.is_ok(), "the new step does not open");
            let own = own
                .unwrap()
                .files()
                .map(|name| (name.clone(), files.get(name).cloned().unwrap_or_default()))
                .collect();
            let saved = Acknowledged {
                step,
                file: entry.file.clone(),
                files: own,
                pinned,
                run: view.root.store_id,
                is_given_up: false,
            };
            self.require(self.verifies(folder, &files, &saved), "the new step does not verify");
            self.streak[folder].push(saved.file.clone());
            self.acknowledged.push(saved);
            self.position[folder] = step;
            let latest = view.root.latest().map(|latest| latest.number());
            self.require(!goes_back || latest == Some(step), "the run does not follow its branch");
        }
        // A save that could not prune may leave a step that it was right to lean on.
        let has_pruned =
            |saved: Saved| saved.warnings.iter().all(|it| it.kind() == WarningKind::Branch);
        if outcome.is_ok_and(has_pruned) {
            self.check_redundancy(folder, step);
        }
    }

    /// Has another node, with a clock of its own, prune in the middle of the next save.
    /// Gives the writer's files that it deleted.
    fn prune_meanwhile(&mut self, folder: usize, after_days: bool) -> Arc<Mutex<Vec<String>>> {
        let skew_hours = *[0, 72, -72].choose(&mut self.random).unwrap();
        let other =
            self.disk.seen_from(Node { number: self.random.random_range(0..2), skew_hours });
        let operation =
            *["write", "sync a file", "sync a folder", "link"].choose(&mut self.random).unwrap();
        let before = self.files(folder);
        let taken = Arc::new(Mutex::new(Vec::new()));
        let reported = taken.clone();
        self.told.push(format!("  pruned before {operation}, skew {skew_hours}"));
        self.disk.before(operation, move || {
            other.pass(Duration::from_secs(if after_days { 50 * 3600 } else { 0 }));
            let new = || {
                other.files(FOLDERS[folder]).into_keys().filter(|name| !before.contains_key(name))
            };
            let writers: BTreeSet<_> = new().collect();
            drop(
                open(&other, &StoreOptions::new(), folder)
                    .and_then(|store| store.prune(&Retention::new())),
            );
            reported.lock().unwrap().extend(writers.difference(&new().collect()).cloned());
        });
        taken
    }

    fn resume(&mut self, folder: usize) {
        let resumed = self.store(folder).and_then(|store| store.resume_with(|step| step.load()));
        self.told.push(format!(
            "resume {folder}: {:?}",
            resumed.as_ref().map(|found| found.as_ref().map(|found| found.step.step))
        ));
        match resumed {
            Ok(Some(resumed)) => {
                let differences = crate::diff(&resumed.state, &state(resumed.step.step)).unwrap();
                self.require(differences.is_empty(), "the resumed values are wrong");
                self.go_back(folder, resumed.step.step);
            }
            Ok(None) => {}
            Err(error) => self.require(error.is_damage(), error),
        }
    }

    fn go_back(&mut self, folder: usize, step: u64) {
        self.position[folder] = step;
        self.streak[folder].clear();
    }

    fn repair(&mut self, folder: usize) {
        let before = self.files(folder);
        let engine =
            StoreOptions::new().engine(self.disk.folder(FOLDERS[folder]), FOLDERS[folder].as_ref());
        let report = Repair::new().run_on(&engine.unwrap());
        self.told.push(format!("repair {folder}: {report:?}"));
        self.streak[folder].clear();
        if report.as_ref().is_err_and(|error| error.kind() == ErrorKind::Foreign) {
            return;
        }
        self.require(report.is_ok(), "the repair failed");
        let after = self.files(folder);
        self.require(
            before.keys().all(|name| after.contains_key(name)),
            "the repair deleted a file",
        );
        let store = self.store(folder).unwrap();
        let warnings = store.warnings().unwrap();
        self.require(warnings.is_empty(), format_args!("after a repair: {warnings:?}"));
        // The whole file of a save that failed is a step like any other once it is adopted.
        let root = store.engine.log.view().unwrap().root;
        for step in report.unwrap().adopted {
            let file = &root.step(step.step).unwrap().file;
            if !self.acknowledged.iter().any(|saved| saved.file == *file) {
                let own = store.engine.step_file(file).unwrap();
                self.acknowledged.push(Acknowledged {
                    step: step.step,
                    file: file.clone(),
                    files: own.files().map(|name| (name.clone(), after[name].clone())).collect(),
                    pinned: step.pinned,
                    run: root.store_id,
                    is_given_up: false,
                });
            }
        }
    }

    fn rewind(&mut self, folder: usize) {
        let Ok(store) = self.store(folder) else { return };
        let root = store.engine.log.view().unwrap().root;
        let Some(step) = root.steps.choose(&mut self.random).map(|entry| entry.number()) else {
            return;
        };
        let tells_the_store = self.random.random_ratio(1, 3);
        self.told.push(format!("back to {step} in {folder}, rewinding {tells_the_store}"));
        self.go_back(folder, step);
        self.has_loaded[folder] = !tells_the_store && self.random.random();
        if tells_the_store && store.rewind(step).is_ok() {
            for saved in &mut self.acknowledged {
                saved.is_given_up |=
                    saved.step > step && root.live_files().contains(&saved.file[..]);
            }
        }
    }

    /// Copies some or all of a folder over the other, in any order, perhaps stopping inside a file.
    fn copy(&mut self, to: usize) {
        let mut files: Vec<_> = self.files(1 - to).into_iter().collect();
        let kind = self.random.random_range(0..4);
        if kind < 2 {
            files.shuffle(&mut self.random);
        }
        if kind > 0 {
            files.truncate(self.random.random_range(0..=files.len()));
        }
        if let Some((_, last)) = files.last_mut().filter(|_| kind % 2 == 1) {
            last.truncate(self.random.random_range(0..=last.len()));
        }
        self.told.push(format!(
            "copy to {to}, kind {kind}: {:?}",
            files.iter().map(|(name, _)| name).collect::<Vec<_>>()
        ));
        files.into_iter().for_each(|(name, bytes)| self.disk.put(FOLDERS[to], &name, Some(bytes)));
        self.streak[to].clear();
    }

    fn harm(&mut self, folder: usize) {
        let files = self.files(folder);
        let kind = self.random.random_range(0..6);
        let victims: Vec<_> = match kind {
            0 | 1 => files.keys().rfind(|name| name.starts_with("root")).into_iter().collect(),
            2 => files.keys().collect(),
            _ => files.keys().choose(&mut self.random).into_iter().collect(),
        };
        self.told.push(format!("harm {folder}, kind {kind}: {victims:?}"));
        for name in victims {
            let mut bytes = files[name].clone();
            let at = self.random.random_range(0..bytes.len().max(1));
            match kind {
                4 if at.is_multiple_of(4) => bytes.fill(0),
                4 => bytes.truncate(at),
                5 => bytes.iter_mut().skip(at).take(1).for_each(|byte| *byte ^= 4),
                _ => {}
            }
            self.disk.put(FOLDERS[folder], name, (kind > 3).then_some(bytes));
        }
        self.has_flipped_bits |= kind == 5;
        self.go_back(folder, if kind == 2 { 0 } else { self.position[folder] });
    }

    fn event(&mut self) {
        let folder = usize::from(self.random.random_ratio(1, 3));
        match self.random.random_range(0..27) {
            0..3 => self.copy(1 - folder),
            3..5 => self.harm(folder),
            5..7 => self.ours(folder, |world| world.resume(folder)),
            7 => self.repair(folder),
            8..10 => self.ours(folder, |world| world.rewind(folder)),
            10 => self.ours(folder, |world| {
                let pruned =
                    world.store(folder).and_then(|store| store.prune(&rules(world.keep_last)));
                world.told.push(format!("prune {folder}: {pruned:?}"));
            }),
            11 => self.disk.pass(Duration::from_secs(30 * 3600)),
            12..15 => self.mirror(1 - folder),
            _ => self.ours(folder, |world| world.save(folder)),
        }
    }
}

#[test]
fn a_step_that_was_acknowledged_and_is_to_stay_is_never_deleted() {
    // A count, or a range of seeds such as 6129..6130.
    let seeds = std::env::var("PARABLOB_HISTORIES").unwrap_or("100".into());
    let (first, end) = seeds.split_once("..").unwrap_or(("0", &seeds));
    // These reach rules that few others do.
    for seed in [359, 1871, 8911].into_iter().chain(first.parse().unwrap()..end.parse().unwrap()) {
        let mut world = World::new(seed);
        (0..40).for_each(|_| world.event());
    }
}

/// Random histories hardly ever come to this.
#[test]
fn a_step_that_another_folder_gave_up_as_cut_short_stays_where_it_is_whole() {
    let disk = SimulatedDisk::default();
    let copy_all = |from: usize| {
        for (name, bytes) in disk.files(FOLDERS[from]) {
            disk.put(FOLDERS[1 - from], &name, Some(bytes));
        }
    };
    let [run, fork] = [0, 1].map(|folder| open(&disk, &options(2), folder).unwrap());
    run.save(1, &state(1)).unwrap();
    disk.folder(FOLDERS[1]).prepare().unwrap();
    copy_all(0);
    fork.save(50, &state(50)).unwrap();
    let (name, bytes) = disk.files(FOLDERS[1]).pop_last().unwrap();

    run.save(2, &state(2)).unwrap();
    disk.put(FOLDERS[0], &name, Some(bytes[..100].to_vec()));
    disk.pass(Duration::from_secs(30 * 3600));
    run.save(3, &state(3)).unwrap();
    assert!(!disk.files(FOLDERS[0]).contains_key(&name));

    copy_all(0);
    fork.prune(&rules(2)).unwrap();
    assert_eq!(disk.files(FOLDERS[1]).get(&name), Some(&bytes));
}
