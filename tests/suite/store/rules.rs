//! What the retention rules keep, and what the steps that stay have in common.

use std::fs;

use parablob::{Blob, Goal, NewStep, Retention, State, Store, StoreOptions, Value, bf16};

use crate::store::numbers;
use crate::support::*;

#[test]
fn a_limit_counts_the_best_and_the_named_steps_but_not_the_pinned_ones() {
    let limit = |count| Retention::new().limit(count);
    let cases: [(Retention, &[u64]); 7] = [
        (limit(2), &[1, 5, 6]),
        (limit(3).keep(2), &[1, 2, 5, 6]),
        (limit(2).keep(6), &[1, 5, 6]),
        (limit(1).keep(2), &[1, 2, 6]),
        (limit(3).keep(1).keep(99), &[1, 4, 5, 6]),
        (limit(3).keep(2).best("loss", Goal::Min, 1), &[1, 2, 3, 6]),
        (Retention::new().keep(2), &[1, 2, 3, 4, 5, 6]),
    ];
    for (rules, expected) in cases {
        let place = Place::new();
        let store = Store::open(place.path()).unwrap();
        for number in 1..=6u64 {
            let step = NewStep::new(number).metric("loss", number.abs_diff(3) as f64);
            let step = step.pinned(number == 1).retention(rules.clone());
            if number % 2 == 0 {
                let receipt = store.save_part(step.clone(), 0, 1, &State::new()).unwrap();
                store.commit_parts(step, &[receipt]).unwrap();
            } else {
                store.save(step, &State::new()).unwrap();
            }
        }
        assert_eq!(numbers(&store), expected, "{rules:?}");
    }
}

/// A mask that grows, and weights of which one rank's share is ruined after step 2.
fn diverging(step: u64, rank: usize) -> State {
    let value = if step > 2 && rank == 1 { bf16::NAN } else { bf16::ONE };
    let share = Blob::from(vec![value; 100_000]);
    state_of([
        ("mask", Blob::from(vec![f32::NEG_INFINITY; 3 + step as usize]).into()),
        ("w", Value::boxes(&[200_000], [([rank * 100_000], &share)]).unwrap()),
    ])
}

#[test]
fn the_last_finite_step_stays_unless_that_is_turned_off() {
    let last_two = || Retention::new().last(2);
    for (rules, expected) in
        [(last_two(), &[2, 5, 6][..]), (last_two().keep_finite(false), &[5, 6])]
    {
        let place = Place::new();
        for step in 1..=6 {
            let store = StoreOptions::new().retention(rules.clone()).open(place.path()).unwrap();
            let receipts =
                [0, 1].map(|rank| store.save_part(step, rank, 2, &diverging(step, rank)).unwrap());
            let saved = store.commit_parts(step, &receipts).unwrap();
            assert_eq!(saved.warnings.len(), usize::from(step > 3 && expected.len() == 3));
        }
        assert_eq!(numbers(&Store::open(place.path()).unwrap()), expected);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn no_value_is_read_back_to_find_the_last_finite_step() {
    alone(|| {
        let folder = Folder::new();
        let options = StoreOptions::new().reuse(false).retention(Retention::new().last(1));
        let (_, read, _) = counting_reads(|| {
            for (step, last) in (1..).zip([1.0, 2.0, f32::INFINITY, f32::NAN]) {
                let mut values = vec![0.0; MIB];
                values[MIB - 1] = last;
                let store = options.open(folder.path()).unwrap();
                store.save(step, &state_of([("w", Blob::from(values))])).unwrap();
            }
        });
        assert_eq!(numbers(&Store::open(folder.path()).unwrap()), [2, 4]);
        assert!(read < MIB / 4, "{read}");
    });
}

fn fine_tuning(step: u64, frozen: usize, trained: usize) -> State {
    state_of([
        ("frozen", Blob::from(weights(0, frozen))),
        ("trained", Blob::from(weights(step + 1, trained))),
    ])
}

/// Zeroes each file in turn, and requires a resume to give one of the two highest steps.
#[track_caller]
fn assert_survives_any_file(folder: &Folder) {
    let steps = Store::open(folder.path()).unwrap().steps().unwrap();
    let second = steps.iter().rev().filter(|step| !step.set_aside).nth(1).unwrap().step;
    for name in folder.names() {
        let copy = Folder::new();
        for other in folder.names() {
            let bytes = fs::read(folder.join(&other)).unwrap();
            copy.write(&other, if other == name { vec![0; bytes.len()] } else { bytes });
        }
        let resumed = Store::open(copy.path()).unwrap().resume().unwrap().unwrap();
        assert!(resumed.step.step >= second, "without {name}, step {}", resumed.step.step);
    }
}

#[test]
fn no_file_takes_both_of_the_two_highest_steps_under_any_rules() {
    let last = |count| Retention::new().last(count);
    let all_rules =
        [Retention::new(), last(2), last(1).every(4), last(1).best("loss", Goal::Min, 2)];
    for (rules, ranks) in all_rules.into_iter().flat_map(|rules| [(rules.clone(), 1), (rules, 2)]) {
        let folder = Folder::new();
        let store = StoreOptions::new().retention(rules).open(folder.path()).unwrap();
        let mut reused = 0;
        for (step, loss) in (0..).zip([5.0, 4.0, 9.0, 9.5, 3.0, 8.0, 8.5, 1.0, 7.0]) {
            let state = fine_tuning(step, 10_000, 100);
            let new = NewStep::new(step).metric("loss", loss);
            let saved = match ranks {
                1 => store.save(new, &state),
                _ => {
                    let receipts =
                        [0, 1].map(|rank| store.save_part(step, rank, 2, &state).unwrap());
                    store.commit_parts(new, &receipts)
                }
            };
            reused += u32::from(saved.unwrap().step.added_bytes < 10_000);
            if step > 0 {
                assert_survives_any_file(&folder);
            }
        }
        assert!(reused >= 3, "{reused}");
    }
}

#[test]
fn parts_that_are_written_before_the_last_commit_share_no_file_with_it() {
    let folder = Folder::new();
    let store = Store::open(folder.path()).unwrap();
    let state = |step| fine_tuning(step, 10_000, 100);
    (1..=2).for_each(|step| drop(store.save(step, &state(step)).unwrap()));
    let receipts = [3, 4].map(|step| (step, store.save_part(step, 0, 1, &state(step)).unwrap()));
    for (step, receipt) in receipts {
        store.commit_parts(step, &[receipt]).unwrap();
    }
    assert_survives_any_file(&folder);
}

#[test]
fn a_limit_on_steps_bounds_the_disk_whatever_share_is_frozen() {
    const COUNT: usize = 100_000;
    for (limit, percent) in [1, 2, 3].into_iter().flat_map(|n| [1, 30, 60, 90].map(|p| (n, p))) {
        let folder = Folder::new();
        let rules = Retention::new().limit(limit);
        let store = StoreOptions::new().retention(rules).open(folder.path()).unwrap();
        let frozen = COUNT * percent / 100;
        for step in 0..6 {
            let state = fine_tuning(step, frozen, COUNT - frozen);
            let saved = store.save(step, &state).unwrap().step;
            assert_same(&state, &store.open_step(step).unwrap());
            let size = |name: &String| fs::metadata(folder.join(name)).unwrap().len();
            let on_disk: u64 = folder.names().iter().map(size).sum();
            assert!(on_disk * 100 < saved.bytes * limit as u64 * 118, "{limit}, {percent}%");
            assert!(percent < 90 || step < 2 || saved.added_bytes * 8 < saved.bytes);
        }
        store.verify().unwrap();
    }
}

#[test]
fn a_few_constant_kilobytes_are_written_again() {
    for (frozen, trained) in [(1000, 10), (5000, 500_000)] {
        let folder = Folder::new();
        let store = StoreOptions::new().compress(true).open(folder.path()).unwrap();
        (1..=3)
            .for_each(|step| drop(store.save(step, &fine_tuning(step, frozen, trained)).unwrap()));
        let alone = Folder::new();
        let last = fs::read(folder.join(folder.names().last().unwrap())).unwrap();
        let step = parablob::open(alone.write("step.pblob", last)).unwrap();
        assert_same(&fine_tuning(3, frozen, trained), &step);
        assert!(step.verify().unwrap().damage.is_empty());
    }
}
