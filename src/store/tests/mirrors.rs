//! A copy that stops anywhere leaves a valid mirror, which the next copy completes.

use super::{STORE, contents, data_files, open, state};
use crate::backend::simulated::{Faults, SimulatedDisk};
use crate::{ErrorKind, Result, Retention, Store, StoreOptions};

fn copy(source: &Store, disk: &SimulatedDisk) -> Result<()> {
    source.copy_on(disk.folder(STORE), STORE.as_ref()).map(drop)
}

fn observe(disk: &SimulatedDisk) -> Vec<(u64, u32)> {
    match open(disk, &StoreOptions::new().create(false)) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Foreign) => {
            Vec::new()
        }
        store => {
            let store = store.unwrap();
            store.verify().unwrap().into_result().unwrap();
            contents(&store).unwrap()
        }
    }
}

#[test]
fn a_crash_anywhere_in_a_copy_leaves_the_old_steps_or_the_new() {
    let origin = SimulatedDisk::default();
    let options = StoreOptions::new().delta(true).max_deltas(1).retention(Retention::new().last(2));
    let source = open(&origin, &options).unwrap();
    let mut mirror = SimulatedDisk::default();
    for versions in [1..=2, 3..=3, 4..=7] {
        versions
            .for_each(|version| drop(source.save(u64::from(version), &state(version)).unwrap()));
        let old = observe(&mirror);
        let new = contents(&source).unwrap();
        let whole = mirror.after_kill();
        copy(&source, &whole).unwrap();
        for stop in 0..=whole.counts().0 {
            let disk = mirror.after_kill();
            disk.set_faults(Faults { failing: (stop, usize::MAX), ..Default::default() });
            let succeeded = copy(&source, &disk).is_ok();
            for disk in disk.after_power_cuts(0..4).into_iter().chain([disk.after_kill()]) {
                let found = observe(&disk);
                assert!(found == new || !succeeded && found == old, "operation {stop}: {found:?}");
                disk.pass(std::time::Duration::from_secs(25 * 60 * 60));
                copy(&source, &disk).unwrap();
                assert_eq!((observe(&disk), data_files(&disk)), (new.clone(), data_files(&origin)));
            }
        }
        mirror = whole.after_power_cut(1);
    }
}

#[test]
fn a_step_that_is_pruned_during_a_copy_is_left_out() {
    let origin = SimulatedDisk::default();
    let source = open(&origin, &StoreOptions::new().reuse(false)).unwrap();
    (1..=3).for_each(|version| drop(source.save(u64::from(version), &state(version)).unwrap()));
    let mirror = SimulatedDisk::default();
    let pruner = source.clone();
    mirror.before("write", move || drop(pruner.prune(&Retention::new().last(1)).unwrap()));
    copy(&source, &mirror).unwrap();
    assert!(!mirror.cancel_hook());
    assert_eq!((observe(&mirror), data_files(&mirror)), (vec![(3, 3)], 1));
}

#[test]
fn copies_that_are_always_stopped_do_not_fill_the_mirror() {
    let origin = SimulatedDisk::default();
    let options = StoreOptions::new().reuse(false).retention(Retention::new().last(2));
    let source = open(&origin, &options).unwrap();
    let mut mirror = SimulatedDisk::default();
    for round in 0..8 {
        (2 * round..2 * round + 2).for_each(|step| drop(source.save(step, &state(1)).unwrap()));
        // The last operation at which a failure keeps the root from being published.
        let stopped_at = |stop| {
            let disk = mirror.after_kill();
            disk.set_faults(Faults { failing: (stop, usize::MAX), ..Default::default() });
            drop(copy(&source, &disk));
            disk.after_kill()
        };
        mirror = (0..).map(stopped_at).take_while(|disk| observe(disk).is_empty()).last().unwrap();
        let steps = mirror.files(STORE).into_keys().filter(|name| name.starts_with("step"));
        assert!((2..=3).contains(&steps.count()), "round {round}");
    }
}
