//! Compression and deltas, in whole files and stores.

use std::fs;
use std::path::Path;

use parablob::{Blob, SaveOptions, State, Store, StoreOptions, bf16};

use crate::support::*;

/// The same in every release: a sum of uniform draws, which is near enough to normal.
fn bell(seed: &mut u64) -> f32 {
    *seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
    seed.to_le_bytes()[4..].iter().map(|&byte| f32::from(byte) - 127.5).sum::<f32>() / 148.0
}

/// A step of a run in which all of one blob moves a little, and one in a hundred of the other.
pub fn training_step(number: usize, count: usize) -> State {
    let mut seed = 1;
    let mut dense: Vec<_> = (0..count).map(|_| 0.05 * bell(&mut seed)).collect();
    let mut sparse = dense[..count / 4].to_vec();
    for step in 0..number {
        dense.iter_mut().for_each(|weight| *weight += 1e-4 * bell(&mut seed));
        sparse[step..].iter_mut().step_by(100).for_each(|weight| *weight *= 1.01);
    }
    let blob =
        |values: Vec<f32>| Blob::from(Vec::from_iter(values.into_iter().map(bf16::from_f32)));
    state_of([("dense", blob(dense)), ("sparse", blob(sparse))])
}

fn step_file(store: &Path, step: u64) -> std::path::PathBuf {
    let names = names_in(store);
    store.join(names.iter().find(|name| name.starts_with(&format!("step-{step:010}"))).unwrap())
}

pub fn features(file: &[u8]) -> Vec<&'static str> {
    let has = |name: &&str| file.windows(name.len()).any(|window| window == name.as_bytes());
    ["codec-pairs", "codec-scaled", "codec-sparse"].into_iter().filter(has).collect()
}

fn with_deltas() -> StoreOptions {
    StoreOptions::new().compress(true).delta(true)
}

#[test]
fn a_file_requires_only_the_codecs_that_it_uses() {
    let compress = SaveOptions::new().compress(true);
    assert!(features(&encoded(&training_step(0, 40_000), &SaveOptions::new())).is_empty());
    assert!(features(&encoded(&training_step(0, 10_000), &compress)).is_empty());
    assert_eq!(features(&encoded(&training_step(0, 40_000), &compress)), ["codec-pairs"]);

    let folder = Folder::new();
    let store = with_deltas().open(folder.path()).unwrap();
    for (step, number) in [(1, 0), (2, 1), (3, 1)] {
        store.save(step, &training_step(number, 10_000)).unwrap();
    }
    // The third adds no chunk, and still needs what it leans on.
    for step in [2, 3] {
        let file = fs::read(step_file(folder.path(), step)).unwrap();
        assert_eq!(features(&file), ["codec-scaled", "codec-sparse"]);
    }
}

#[test]
fn deltas_are_the_same_whether_the_last_values_were_kept_or_decoded() {
    let sizes = |options: StoreOptions| {
        let folder = Folder::new();
        let store = options.open(folder.path()).unwrap();
        let save = |number: usize| {
            let state = training_step(number, 600_000);
            let saved = store.save(number as u64, &state).unwrap().step;
            assert_same(&state, &store.open_step(saved.step).unwrap());
            saved.added_bytes
        };
        (0..5).map(save).collect::<Vec<_>>()
    };
    let kept = sizes(with_deltas().threads(4));
    assert_eq!(kept, sizes(with_deltas().memory_budget(0).threads(1)));
    assert!(kept[1..].iter().all(|delta| delta * 4 < kept[0]), "{kept:?}");
}

#[test]
fn kept_values_never_hide_damage_under_the_next_delta() {
    for repeats_the_last in [false, true] {
        let folder = Folder::new();
        let store = with_deltas().open(folder.path()).unwrap();
        for number in 0..4 {
            store.save(number as u64, &training_step(number, 100_000)).unwrap();
        }
        let damaged = step_file(folder.path(), 1);
        let mut bytes = fs::read(&damaged).unwrap();
        bytes[5000] ^= 0x55;
        fs::write(damaged, bytes).unwrap();
        let state = training_step(if repeats_the_last { 3 } else { 4 }, 100_000);
        store.save(4, &state).unwrap();
        let reopened = Store::open(folder.path()).unwrap();
        assert!(reopened.open_step(3).unwrap().load().is_err());
        assert_same(&state, &reopened.open_step(4).unwrap());
    }
}
