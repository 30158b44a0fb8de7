//! `copy_to` keeps a mirror of a store, and never costs either a step.

use std::fs;

use parablob::{Blob, ErrorKind, NewStep, Retention, State, Store, StoreOptions};

use crate::store_parts::save_parts;
use crate::support::*;

fn state(step: u64) -> State {
    state_of([("frozen", Blob::from(weights(0, 4000))), ("w", Blob::from(weights(step + 1, 2000)))])
}

fn save(store: &Store, steps: std::ops::Range<u64>) {
    for step in steps {
        store.save(NewStep::new(step).metric("loss", step as f64), &state(step)).unwrap();
    }
}

#[track_caller]
fn assert_mirrors(source: &Store, path: impl AsRef<std::path::Path>) {
    let mirror = Store::open(path).unwrap();
    assert_eq!(mirror.steps().unwrap(), source.steps().unwrap());
    assert!(mirror.verify().unwrap().is_whole() && mirror.warnings().unwrap().is_empty());
    for step in mirror.steps().unwrap() {
        assert_same(&mirror.open_step(step.step).unwrap(), &state(step.step));
    }
}

fn flip(folder: &std::path::Path, step: u64) {
    let name =
        names_in(folder).into_iter().find(|name| name.starts_with(&format!("step-{step:010}")));
    let path = folder.join(name.unwrap());
    let mut bytes = fs::read(&path).unwrap();
    let at = find(&bytes, bytemuck::cast_slice(&weights(step + 1, 8)));
    bytes[at] ^= 1;
    fs::write(path, bytes).unwrap();
}

#[test]
fn only_what_is_missing_is_copied_and_what_was_dropped_goes() {
    let from = Place::new();
    let to = Place::new();
    let store = StoreOptions::new().retention(Retention::new().last(3)).open(from.path()).unwrap();
    Store::open(to.path()).unwrap();
    save(&store, 0..3);
    assert_eq!(store.copy_to(to.path()).unwrap().added, [0, 1, 2]);
    assert_eq!(store.copy_to(to.path()).unwrap().files, 0);
    store.commit_parts(3, &save_parts(&store, 3, &[state(3), state(3)])).unwrap();
    store.pin(1, true).unwrap();
    let report = store.copy_to(to.path()).unwrap();
    assert_eq!((report.added, report.dropped, report.files), (vec![3], vec![0], 3));
    assert_mirrors(&store, to.path());
    assert_eq!(store.copy_to(from.path()).unwrap().files, 0);
}

#[test]
fn a_mirror_that_is_far_behind_catches_up_and_can_be_trained_on() {
    let folder = Folder::new();
    let options = StoreOptions::new().retention(Retention::new().last(2));
    let store = options.open(folder.join("a")).unwrap();
    for steps in [0..2, 2..80] {
        save(&store, steps);
        store.copy_to(folder.join("b")).unwrap();
        assert_mirrors(&store, folder.join("b"));
    }
    let mirror = options.open(folder.join("b")).unwrap();
    save(&mirror, 80..83);
    mirror.copy_to(folder.join("a")).unwrap();
    assert_mirrors(&mirror, folder.join("a"));
}

#[test]
fn a_place_with_steps_of_its_own_is_refused_and_left_alone() {
    let folder = Folder::new();
    let store = Store::open(folder.join("a")).unwrap();
    save(&store, 0..2);
    save(&Store::open(folder.join("other")).unwrap(), 0..1);
    store.copy_to(folder.join("b")).unwrap();
    save(&Store::open(folder.join("b")).unwrap(), 5..6);
    for steps in [2..2, 2..4, 4..70] {
        save(&store, steps);
        for (name, cause) in [("other", "another run"), ("b", "changes that the source lacks")] {
            let before = names_in(&folder.join(name));
            assert_fails(store.copy_to(folder.join(name)), ErrorKind::Mismatch, &[cause]);
            assert_eq!(names_in(&folder.join(name)), before);
        }
    }
}

#[test]
fn damage_in_the_source_is_never_listed_and_damage_in_a_new_file_is_mended() {
    let folder = Folder::new();
    let store =
        StoreOptions::new().retention(Retention::new().last(2)).open(folder.join("a")).unwrap();
    save(&store, 0..2);
    store.copy_to(folder.join("b")).unwrap();
    save(&store, 2..4);
    flip(&folder.join("a"), 3);
    assert_fails(store.copy_to(folder.join("b")), ErrorKind::Damaged, &["step 3 does not verify"]);
    let mirror = Store::open(folder.join("b")).unwrap();
    assert_eq!(mirror.resume().unwrap().unwrap().step.step, 1);

    store.remove(3).unwrap();
    flip(&folder.join("b"), 2);
    store.copy_to(folder.join("b")).unwrap();
    assert_mirrors(&store, folder.join("b"));
}

#[test]
fn a_step_that_was_put_back_into_the_mirror_stays_with_what_it_needs() {
    let [run, mirror, backup] = [(); 3].map(|()| Folder::new());
    let source = Store::open(run.path()).unwrap();
    save(&source, 0..2);
    source.copy_to(backup.path()).unwrap();
    save(&source, 2..3);
    source.remove(1).unwrap();
    source.copy_to(mirror.path()).unwrap();
    let name = backup.names().into_iter().find(|name| name.starts_with("step-0000000001")).unwrap();
    fs::copy(backup.join(&name), mirror.join(&name)).unwrap();

    let apart = StoreOptions::new().reuse(false).retention(Retention::new().last(1));
    save(&apart.open(run.path()).unwrap(), 3..4);
    assert_eq!(source.copy_to(mirror.path()).unwrap().steps, [3]);
    assert_same(&parablob::open(mirror.join(&name)).unwrap(), &state(1));
}
