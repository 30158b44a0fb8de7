//! `copy_to` keeps a mirror of a store, and never costs either a step.

use std::fs;
use std::path::{Path, PathBuf};

use parablob::{Blob, ErrorKind, NewStep, Repair, Retention, State, Store, StoreOptions};

use crate::store::numbers;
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
fn assert_mirrors(source: &Store, path: impl AsRef<Path>) {
    let mirror = Store::open(path).unwrap();
    assert_eq!(mirror.steps().unwrap(), source.steps().unwrap());
    assert!(mirror.verify().unwrap().is_whole() && mirror.warnings().unwrap().is_empty());
    for step in mirror.steps().unwrap() {
        assert_same(&mirror.open_step(step.step).unwrap(), &state(step.step));
    }
}

fn file_of(folder: &Path, prefix: &str) -> PathBuf {
    folder.join(names_in(folder).into_iter().rfind(|name| name.starts_with(prefix)).unwrap())
}

fn step_file(folder: &Path, step: u64) -> PathBuf {
    file_of(folder, &format!("step-{step:010}"))
}

fn keeping(folder: &Folder, count: usize) -> Store {
    let rules = Retention::new().last(count);
    StoreOptions::new().reuse(false).retention(rules).open(folder.path()).unwrap()
}

/// As `cp` would.
fn duplicate(from: &Folder) -> Folder {
    let copy = Folder::new();
    for name in from.names() {
        fs::copy(from.join(&name), copy.join(&name)).unwrap();
    }
    copy
}

fn flip(folder: &Path, step: u64) {
    let path = step_file(folder, step);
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
    Store::open(to.path()).unwrap().create().unwrap();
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

#[test]
fn steps_that_the_source_lost_are_held_until_they_are_removed_from_the_mirror() {
    let [run, backup] = [(); 2].map(|()| Folder::new());
    let source = keeping(&run, 4);
    save(&source, 0..4);
    source.pin(1, true).unwrap();
    source.copy_to(backup.path()).unwrap();
    for step in [1, 3] {
        fs::remove_file(step_file(run.path(), step)).unwrap();
    }
    assert_fails(source.copy_to(backup.path()), ErrorKind::NotFound, &["repair"]);
    Repair::new().run(run.path()).unwrap();
    assert_eq!(source.copy_to(backup.path()).unwrap().held, [1, 3]);
    let mirror = Store::open(backup.path()).unwrap();
    assert_eq!(mirror.resume().unwrap().unwrap().step.step, 3);

    // The rules' own drops are still followed.
    save(&source, 4..9);
    let line = format!("store copy {} .", run.path().display());
    assert_mentions(&backup.run(&line, 0).1, &["only the mirror has 2 steps (1, 3)"]);
    assert_eq!(numbers(&mirror), [1, 3, 5, 6, 7, 8]);
    mirror.verify().unwrap();

    assert_fails(mirror.remove(1), ErrorKind::InvalidInput, &["pinned"]);
    mirror.pin(1, false).unwrap();
    assert_eq!([1, 3].map(|step| mirror.remove(step).unwrap().files), [1, 1]);
    save(&source, 9..10);
    source.copy_to(backup.path()).unwrap();
    assert_mirrors(&source, backup.path());
}

#[test]
fn a_copy_back_restores_what_a_repair_forgot() {
    let [run, backup] = [(); 2].map(|()| Folder::new());
    let source = keeping(&run, 9);
    save(&source, 0..3);
    source.copy_to(backup.path()).unwrap();
    fs::remove_file(step_file(run.path(), 1)).unwrap();
    Repair::new().run(run.path()).unwrap();
    source.copy_to(backup.path()).unwrap();
    let mirror = Store::open(backup.path()).unwrap();
    assert_eq!(mirror.copy_to(run.path()).unwrap().added, [1]);
    save(&source, 3..4);
    assert!(source.copy_to(backup.path()).unwrap().held.is_empty());
    assert_mirrors(&source, backup.path());
}

#[test]
fn a_source_that_lost_its_newest_steps_and_went_on_costs_the_mirror_no_file() {
    let losses: [fn(&Folder); 3] = [
        |run| fs::write(file_of(run.path(), "root"), "").unwrap(),
        |run| fs::remove_file(file_of(run.path(), "root")).unwrap(),
        |run| {
            fs::remove_file(step_file(run.path(), 20)).unwrap();
            Repair::new().run(run.path()).unwrap();
        },
    ];
    for (lose, next) in losses.into_iter().flat_map(|lose| [(lose, 15), (lose, 20)]) {
        let [run, backup] = [(); 2].map(|()| Folder::new());
        let source = Store::open(run.path()).unwrap();
        save(&source, 10..11);
        save(&source, 20..21);
        source.copy_to(backup.path()).unwrap();
        let only_copy = step_file(backup.path(), 20);
        lose(&run);
        save(&Store::open(run.path()).unwrap(), next..next + 1);
        source.copy_to(backup.path()).unwrap();
        save(&source, 30..31);
        let mirror = Store::open(backup.path()).unwrap();
        assert_eq!(mirror.resume().unwrap().unwrap().step.step, next);
        source.copy_to(backup.path()).unwrap();
        mirror.verify().unwrap();
        assert_same(&parablob::open(only_copy).unwrap(), &state(20));
    }
}

#[test]
fn a_fork_is_refused_or_costs_no_step_however_far_ahead_it_is() {
    // A new handle for each commit makes the store forget who wrote its early roots.
    for (commits, reopens) in [(70, false), (70, true), (270, true)] {
        let [run, backup] = [(); 2].map(|()| Folder::new());
        let source = keeping(&run, 2);
        save(&source, 0..2);
        let forked = duplicate(&run);
        save(&source, 2..4);
        source.copy_to(backup.path()).unwrap();
        let mut fork = keeping(&forked, 1);
        for step in 2..2 + commits {
            fork.save(step, &State::new()).unwrap();
            if reopens {
                fork = keeping(&forked, 1);
            }
        }
        match fork.copy_to(backup.path()) {
            Ok(report) => assert_eq!((commits, report.held), (270, vec![2, 3])),
            refused => drop(assert_fails(refused, ErrorKind::Mismatch, &["changes"])),
        }
        assert_same(&Store::open(backup.path()).unwrap().open_step(3).unwrap(), &state(3));
    }
}

#[test]
fn a_mirror_that_is_far_behind_follows_the_drop_of_a_step_that_was_pinned() {
    let [run, backup] = [(); 2].map(|()| Folder::new());
    let source = keeping(&run, 1);
    source.save(NewStep::new(0).pinned(true), &state(0)).unwrap();
    source.copy_to(backup.path()).unwrap();
    source.pin(0, false).unwrap();
    save(&keeping(&run, 1), 1..70);
    assert_eq!(source.copy_to(backup.path()).unwrap().dropped, [0]);
}

#[cfg(unix)]
#[test]
fn a_copy_that_is_slower_than_the_run_still_lists_a_step() {
    let [run, backup] = [(); 2].map(|()| Folder::new());
    save(&keeping(&run, 3), 0..3);
    let path = run.path().to_owned();
    let trains_meanwhile = parablob::Progress::watched(move |_| {
        let rules = Retention::new().last(3);
        let trainer = StoreOptions::new().reuse(false).retention(rules).open(&path).unwrap();
        let next = trainer.latest().unwrap().unwrap().step + 1;
        save(&trainer, next..next + 3);
    });
    for _ in 0..2 {
        let source = keeping(&run, 3).watched(&trains_meanwhile);
        let latest = source.latest().unwrap().unwrap().step;
        assert_eq!(source.copy_to(backup.path()).unwrap().steps, [latest]);
        let mirror = Store::open(backup.path()).unwrap();
        assert!(mirror.verify().unwrap().strays.is_empty());
        assert!(backup.names().iter().filter(|name| name.starts_with("step")).count() == 1);
    }
}

#[test]
fn an_older_damaged_step_does_not_stop_the_backup_of_the_others() {
    let [run, backup] = [(); 2].map(|()| Folder::new());
    let source = keeping(&run, 9);
    save(&source, 0..3);
    let whole = fs::read(step_file(run.path(), 1)).unwrap();
    flip(run.path(), 1);
    assert_fails(source.copy_to(backup.path()), ErrorKind::Damaged, &["step 1", "were copied"]);
    let mirror = Store::open(backup.path()).unwrap();
    assert_eq!((numbers(&mirror), mirror.verify().unwrap().strays.len()), (vec![0, 2], 0));
    fs::write(step_file(run.path(), 1), whole).unwrap();
    assert_eq!(source.copy_to(backup.path()).unwrap().added, [1]);
    assert_mirrors(&source, backup.path());
}

#[test]
fn a_mirror_survives_the_loss_of_any_file_and_the_next_copy_mends_it() {
    let [run, backup] = [(); 2].map(|()| Folder::new());
    let source = StoreOptions::new().retention(Retention::new().last(2)).open(run.path()).unwrap();
    for steps in [0..4, 4..6] {
        save(&source, steps);
        source.copy_to(backup.path()).unwrap();
    }
    let roots: Vec<_> =
        backup.names().into_iter().filter(|name| name.starts_with("root")).collect();
    let victims = backup.names().into_iter().map(|name| vec![name]).chain([roots]);
    for (names, is_deleted) in victims.flat_map(|names| [(names.clone(), true), (names, false)]) {
        let harmed = duplicate(&backup);
        for name in &names {
            match is_deleted {
                true => fs::remove_file(harmed.join(name)).unwrap(),
                false => drop(harmed.write(name, "cut")),
            }
        }
        if names.len() == 1 {
            let resumed = Store::open(harmed.path()).unwrap().resume().unwrap().unwrap();
            assert!(resumed.step.step >= 4, "{names:?}");
        }
        source.copy_to(harmed.path()).unwrap();
        assert_mirrors(&source, harmed.path());
    }
}

#[test]
fn what_a_stopped_copy_left_goes_though_the_source_has_yet_to_delete_it() {
    let (folder, mirror) = (Folder::new(), Folder::new());
    let source = keeping(&folder, 1);
    save(&source, 0..1);
    source.copy_to(mirror.path()).unwrap();
    save(&source, 1..2);
    let dropped = step_file(folder.path(), 1);
    let leftover = mirror.path().join(dropped.file_name().unwrap());
    fs::copy(&dropped, &leftover).unwrap();
    save(&source, 2..3);
    fs::copy(&leftover, &dropped).unwrap();
    source.copy_to(mirror.path()).unwrap();
    assert_mirrors(&source, mirror.path());
    assert!(!leftover.exists());
}
