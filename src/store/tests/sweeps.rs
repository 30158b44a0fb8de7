//! Stopping at every file operation of a change in turn.

use super::{STORE, contents, data_files, open, state, version_of};
use crate::backend::simulated::{Faults, Quirks, SimulatedDisk};
use crate::flow::ReadSettings;
use crate::format::{Encoder, PblobFile, WriteSettings};
use crate::{ErrorKind, NewStep, Result, Retention, StoreOptions};

const POWER_CUTS: u64 = 12;

type Contents = Vec<(u64, u32)>;

struct Scenario {
    name: &'static str,
    /// Steps that the store has beforehand, each of the version with its number.
    steps: u32,
    change: fn(&SimulatedDisk) -> Result<()>,
    after: &'static [(u64, u32)],
    /// The syncs, by number, without which a power cut breaks the promise. Others may be covered
    /// by a later one.
    needed_syncs: &'static [usize],
}

/// Stands for the lone file among a store's steps.
const FILE: u64 = 999;

fn deltas() -> StoreOptions {
    StoreOptions::new().compress(true).delta(true)
}

fn save_file(disk: &SimulatedDisk, version: u32) -> Result<()> {
    let upload = disk.folder("").replace("model.pblob".as_ref(), true)?;
    let written = Encoder::new(upload, &WriteSettings::default())
        .and_then(|encoder| encoder.write_state(&state(version), None));
    written
        .and_then(|mut written| written.sink.commit())
        .map_err(|error| error.in_file("model.pblob"))
}

fn save(
    disk: &SimulatedDisk,
    options: StoreOptions,
    step: impl Into<NewStep>,
    version: u32,
) -> Result<()> {
    open(disk, &options)?.save(step, &state(version)).map(drop)
}

const SCENARIOS: &[Scenario] = &[
    Scenario {
        name: "file save",
        steps: 0,
        change: |disk| save_file(disk, 1),
        after: &[(FILE, 1)],
        needed_syncs: &[0, 1],
    },
    Scenario {
        name: "first step",
        steps: 0,
        change: |disk| save(disk, StoreOptions::new(), 1, 1),
        after: &[(1, 1), (FILE, 0)],
        needed_syncs: &[0, 1, 2, 3, 4, 5, 6, 7],
    },
    Scenario {
        name: "step save with pruning",
        steps: 3,
        change: |disk| {
            let rules = Retention::new().last(1);
            let store = open(disk, &StoreOptions::new().retention(rules.clone()))?;
            let saved = store.save(4, &state(4))?;
            // A save that cannot check what stays prunes nothing, and says so.
            if saved.pruned.is_empty() {
                assert!(!saved.warnings.is_empty());
                store.prune(&rules)?;
            }
            Ok(())
        },
        after: &[(4, 4), (FILE, 0)],
        needed_syncs: &[0, 1, 2, 3],
    },
    Scenario {
        name: "delta save",
        steps: 1,
        change: |disk| save(disk, deltas(), 2, 2),
        after: &[(1, 1), (2, 2), (FILE, 0)],
        needed_syncs: &[0, 1, 2, 3],
    },
    Scenario {
        name: "replacement",
        steps: 2,
        change: |disk| {
            save(disk, StoreOptions::new().reuse(false), NewStep::new(2).replace(true), 7)
        },
        after: &[(1, 1), (2, 7), (FILE, 0)],
        needed_syncs: &[0, 1, 2, 3],
    },
    Scenario {
        name: "prune",
        steps: 4,
        change: |disk| open(disk, &StoreOptions::new())?.prune(&Retention::new().last(1)).map(drop),
        after: &[(4, 4), (FILE, 0)],
        needed_syncs: &[0, 1],
    },
    Scenario {
        name: "rewind",
        steps: 3,
        change: |disk| open(disk, &StoreOptions::new())?.rewind(1).map(drop),
        after: &[(1, 1), (FILE, 0)],
        needed_syncs: &[0, 1],
    },
    Scenario {
        name: "two writers' step",
        steps: 1,
        change: |disk| {
            let store = open(disk, &StoreOptions::new())?;
            let receipts =
                [store.save_part(2, 0, 2, &state(2))?, store.save_part(2, 1, 2, &state(2))?];
            store.commit_parts(2, &receipts).map(drop)
        },
        after: &[(1, 1), (2, 2), (FILE, 0)],
        // A later sync of the folder covers the parts' names, and only rank 0's values are used.
        needed_syncs: &[0, 2, 4, 5, 6, 7],
    },
];

/// All that the disk holds, read in full. Any damage is an error.
fn observe(disk: &SimulatedDisk) -> Result<Contents> {
    let mut found = match open(disk, &StoreOptions::new().create(false)) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Foreign) => {
            Vec::new()
        }
        store => {
            let store = store?;
            let verified = store.verify()?;
            let mut damage =
                verified.steps.into_iter().flat_map(|(_, damage)| damage).chain(verified.roots);
            damage.next().map_or_else(|| contents(&store), Err)?
        }
    };
    let input = disk.folder("").open("model.pblob".as_ref())?;
    found.push((FILE, version_of(&PblobFile::open(input, None, &ReadSettings::DEFAULT)?.1)?));
    Ok(found)
}

impl Scenario {
    fn before(&self, quirks: Quirks) -> SimulatedDisk {
        let disk = SimulatedDisk::with(quirks);
        save_file(&disk, 0).unwrap();
        for version in 1..=self.steps {
            save(&disk, deltas().max_deltas(1), u64::from(version), version).unwrap();
        }
        disk.after_power_cut(1)
    }

    /// Runs the change with these faults, and returns the disk and whether it reported success.
    fn run(&self, before: &SimulatedDisk, faults: Faults) -> (SimulatedDisk, bool) {
        let disk = before.after_kill();
        disk.set_faults(faults);
        let outcome = (self.change)(&disk);
        (disk, outcome.inspect_err(|error| assert!(error.file().is_some(), "{error}")).is_ok())
    }

    /// Returns the number of places stopped at, or the first that broke the promise.
    fn sweep(
        &self,
        quirks: Quirks,
        persistent: bool,
        ignored_sync: Option<usize>,
    ) -> Result<usize, String> {
        let before = self.before(quirks);
        let old = observe(&before).unwrap();
        let (operations, _) = self.run(&before, Faults::default()).0.counts();
        for stop in 0..=operations {
            // Once every operation fails, the process can do no more to the disk than a dead one.
            let failing = (stop, if persistent { usize::MAX } else { stop + 1 });
            let (disk, succeeded) =
                self.run(&before, Faults { failing, ignored_sync, ..Default::default() });
            assert!(succeeded || stop < operations);
            let random_seeds = (2..POWER_CUTS).map(|seed| seed + 100 * stop as u64);
            let cuts = disk.after_power_cuts((0..2).chain(random_seeds)).into_iter();
            for (outcome, disk) in cuts.chain([disk.after_kill()]).enumerate() {
                let found = observe(&disk);
                if !found
                    .as_ref()
                    .is_ok_and(|found| found == self.after || !succeeded && *found == old)
                {
                    return Err(format!(
                        "{}: operation {stop}, outcome {outcome}: {found:?}",
                        self.name
                    ));
                } else if ignored_sync.is_none() {
                    assert_recovers(&disk);
                }
            }
        }
        Ok(operations + 1)
    }
}

/// The next run can save, and leaves nothing of the dead one behind.
fn assert_recovers(disk: &SimulatedDisk) {
    disk.pass(std::time::Duration::from_secs(25 * 60 * 60));
    save(disk, StoreOptions::new().reuse(false).retention(Retention::new().last(1)), 50, 50)
        .unwrap();
    save_file(disk, 50).unwrap();
    assert_eq!(observe(disk).unwrap(), [(50, 50), (FILE, 50)]);
    assert_eq!(data_files(disk), 1, "{:?}", disk.folder(STORE).list());
    assert_eq!(disk.folder("").list().unwrap(), ["model.pblob"]);
}

#[test]
fn a_crash_or_a_lasting_error_anywhere_leaves_the_old_state_or_the_new() {
    for scenario in SCENARIOS {
        let points =
            kinds_of_disk(scenario).map(|quirks| scenario.sweep(quirks, true, None).unwrap());
        println!("{}: {} crash points", scenario.name, points.sum::<usize>());
    }
}

#[test]
fn one_error_anywhere_leaves_the_old_state_or_the_new() {
    for scenario in SCENARIOS {
        for quirks in kinds_of_disk(scenario) {
            scenario.sweep(quirks, false, None).unwrap();
        }
    }
}

/// Each way to make and name a file is swept with a file's save and a store's first step.
fn kinds_of_disk(scenario: &Scenario) -> impl Iterator<Item = Quirks> {
    let all = [Quirks::LOCAL, Quirks::NFS, Quirks::FAT, Quirks::MOUNTED_BUCKET];
    all.into_iter().take(if scenario.steps == 0 { 4 } else { 1 })
}

#[test]
fn the_sweep_fails_without_each_needed_sync() {
    for scenario in SCENARIOS {
        let (_, syncs) = scenario.run(&scenario.before(Quirks::NFS), Faults::default()).0.counts();
        let needed: Vec<_> = (0..syncs)
            .filter(|&sync| scenario.sweep(Quirks::NFS, true, Some(sync)).is_err())
            .collect();
        assert_eq!(needed, scenario.needed_syncs, "{}", scenario.name);
    }
}

#[test]
fn a_collector_makes_a_dead_writers_root_durable_before_it_deletes() {
    let scenario = &SCENARIOS[2];
    let before = scenario.before(Quirks::NFS);
    for stop in 0..scenario.run(&before, Faults::default()).0.counts().0 {
        let disk = scenario
            .run(&before, Faults { failing: (stop, usize::MAX), ..Default::default() })
            .0
            .after_kill();
        open(&disk, &StoreOptions::new()).unwrap().prune(&Retention::new()).unwrap();
        for disk in disk.after_power_cuts(0..POWER_CUTS) {
            observe(&disk).unwrap();
        }
    }
}
