//! Stores whose files have been damaged, and folders that are not stores.

use std::fs;
use std::path::PathBuf;

use parablob::{ErrorKind, NewStep, Retention, Store, StoreOptions};

use crate::store::{numbers, versioned};
use crate::support::*;

fn store_of(steps: &[u64]) -> (Folder, Store) {
    let folder = Folder::new();
    let store = Store::open(folder.path()).unwrap();
    steps.iter().for_each(|&step| drop(store.save(step, &versioned(step)).unwrap()));
    (folder, store)
}

fn last_file(folder: &Folder, prefix: &str) -> PathBuf {
    folder.join(folder.names().iter().rfind(|name| name.starts_with(prefix)).unwrap())
}

fn flip_middle(path: PathBuf) {
    let mut bytes = fs::read(&path).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(path, bytes).unwrap();
}

#[test]
fn resume_skips_a_truncated_step_which_can_be_saved_again() {
    let (folder, store) = store_of(&[100, 200, 300]);
    fs::File::options().write(true).open(last_file(&folder, "step")).unwrap().set_len(500).unwrap();
    let resumed = store.resume().unwrap().unwrap();
    assert_eq!((resumed.step.step, resumed.skipped.len()), (200, 1));
    assert_mentions(&resumed.skipped[0].to_string(), &["step 300", "cut short"]);
    let before = folder.names();
    assert_fails(
        store.prune(&Retention::new().last(1)),
        ErrorKind::Truncated,
        &["nothing was pruned"],
    );
    assert_eq!(folder.names(), before);
    store.save(300, &versioned(3)).unwrap();
    assert_same(&versioned(3), &store.resume().unwrap().unwrap().state);
}

#[test]
fn a_shared_chunk_damages_every_step_on_it_and_the_next_save_heals() {
    let (folder, store) = store_of(&[1, 2, 3]);
    flip_middle(last_file(&folder, "step-0000000001"));
    assert_mentions(
        &folder.run("verify .", 1).0,
        &["step 1: ", "step 3: ", "\"frozen\"", "1 of 3 steps"],
    );
    assert_fails(store.verify(), ErrorKind::Damaged, &["\"frozen\""]);
    assert_eq!(store.resume().unwrap().unwrap().step.step, 2);
    assert_fails(
        store.prune(&Retention::new().last(1)),
        ErrorKind::Damaged,
        &["nothing was pruned"],
    );
    flip_middle(last_file(&folder, "step-0000000002"));
    assert_fails(store.resume(), ErrorKind::Damaged, &["no step", "step 3"]);
    store.save(4, &versioned(4)).unwrap();
    assert_same(&versioned(4), &store.resume().unwrap().unwrap().state);
}

#[test]
fn a_chunk_that_has_rotted_unnoticed_is_written_again_and_not_reused() {
    let (folder, store) = store_of(&[1, 2]);
    flip_middle(last_file(&folder, "step-0000000001"));
    let saved = store.save(3, &versioned(3)).unwrap().step;
    assert!((MIB as u64..saved.bytes).contains(&saved.added_bytes), "{saved:?}");
    let step = store.open_step(3).unwrap();
    assert!(step.verify().unwrap().damage.is_empty());
    assert_same(&versioned(3), &step);
}

#[test]
fn a_steps_file_that_holds_another_step_is_damage() {
    for is_exported in [false, true] {
        let (folder, store) = store_of(&[1, 2]);
        let elsewhere = Folder::new();
        store.export(1, elsewhere.join("1.pblob")).unwrap();
        let other = match is_exported {
            true => elsewhere.join("1.pblob"),
            false => last_file(&folder, "step-0000000001"),
        };
        fs::copy(other, last_file(&folder, "step")).unwrap();
        let store = Store::open(folder.path()).unwrap();
        let saved = store.save(NewStep::new(3).retention(Retention::new().last(2)), &versioned(3));
        assert_mentions(&saved.unwrap().warnings[0], &["step 2", "replaced"]);
        assert_eq!(numbers(&store), [1, 2, 3]);
        assert_fails(store.open_step(2), ErrorKind::Damaged, &["replaced"]);
        assert_fails(store.verify(), ErrorKind::Damaged, &["replaced"]);
    }
}

#[test]
fn a_step_that_cannot_be_read_does_not_count_and_is_warned_of() {
    let (folder, _) = store_of(&[1, 2]);
    fs::write(last_file(&folder, "step"), "").unwrap();
    let store =
        StoreOptions::new().retention(Retention::new().last(2)).open(folder.path()).unwrap();
    assert_mentions(&store.save(3, &versioned(3)).unwrap().warnings[0].to_string(), &["step 2"]);
    assert_eq!(numbers(&store), [1, 2, 3]);
    assert_eq!(store.save(4, &versioned(4)).unwrap().pruned, [1, 2]);
}

#[test]
fn a_damaged_root_is_skipped_and_what_it_listed_is_never_deleted() {
    let (folder, store) = store_of(&[1, 2]);
    let root = last_file(&folder, "root");
    let unlisted = last_file(&folder, "step");
    flip_middle(root.clone());
    let resumed = store.resume().unwrap().unwrap();
    assert_eq!((resumed.step.step, resumed.skipped.len()), (1, 1));
    assert_mentions(&folder.run("store list .", 0).1, &["warning", "root-0000000002"]);
    assert_mentions(&folder.run("verify .", 1).0, &["root-0000000002"]);
    assert_fails(store.prune(&Retention::new()), ErrorKind::Damaged, &["nothing was pruned"]);
    let store =
        StoreOptions::new().retention(Retention::new().last(1)).open(folder.path()).unwrap();
    (3..9).for_each(|step| drop(store.save(step, &everything()).unwrap()));
    assert!(root.exists());
    assert_same(&versioned(2), &parablob::open(unlisted).unwrap());
}

#[test]
fn every_flipped_byte_and_every_cut_of_a_root_is_caught() {
    let (folder, store) = store_of(&[1, 2]);
    let root = last_file(&folder, "root");
    let bytes = fs::read(&root).unwrap();
    for at in 0..bytes.len() {
        let mut flipped = bytes.clone();
        flipped[at] ^= 1 << (at % 8);
        for changed in [&flipped[..], &bytes[..at]] {
            fs::write(&root, changed).unwrap();
            assert_eq!((numbers(&store), store.warnings().unwrap().len()), (vec![1], 1));
        }
    }
}

#[test]
fn steps_without_a_root_are_never_taken_for_an_empty_store() {
    let (folder, store) = store_of(&[1]);
    (0..2).for_each(|_| fs::remove_file(last_file(&folder, "root")).unwrap());
    assert_fails(Store::open(folder.path()), ErrorKind::Damaged, &["no root"]);
    assert_eq!(store.audit().unwrap().roots.len(), 1);
    folder.run("verify .", 1);
}

#[test]
fn other_peoples_files_are_left_alone() {
    let folder = Folder::new();
    folder.write("thesis.tex", "");
    let existing = StoreOptions::new().create(false).open(folder.path());
    assert_fails(existing, ErrorKind::Foreign, &["not a store"]);
    assert_fails(Store::open(folder.join("thesis.tex")), ErrorKind::Io, &["thesis.tex"]);
    assert_eq!(folder.names(), ["thesis.tex"]);
    Store::open(folder.path()).unwrap().save(1, &versioned(1)).unwrap();
    assert!(folder.join("thesis.tex").exists());

    let (folder, store) = store_of(&[1, 2]);
    let strangers =
        ["log.txt", "step-1-copy.pblob", "root-0.pbroot"].map(|name| folder.write(name, ""));
    store.prune(&Retention::new().last(1)).unwrap();
    assert!(strangers.iter().all(|path| path.exists()));
}

#[test]
fn a_store_can_be_moved_and_a_lone_step_says_what_it_lacks() {
    let (folder, _) = store_of(&[0, 1, 2]);
    let elsewhere = Folder::new();
    fs::copy(last_file(&folder, "step"), elsewhere.join("lone.pblob")).unwrap();
    assert_fails(
        parablob::load(elsewhere.join("lone.pblob")),
        ErrorKind::NotFound,
        &["out of its store"],
    );
    fs::rename(folder.path(), elsewhere.join("run@2")).unwrap();
    assert_same(&versioned(2), &parablob::open(elsewhere.join("run@2@2")).unwrap());
}
