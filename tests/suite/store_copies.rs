//! Stores that are mirrored, merged and rolled back, and their repair.

use std::fs;

use parablob::{ErrorKind, Goal, Limits, NewStep, Repair, Retention, Store, StoreOptions};

use crate::store::{numbers, versioned};
use crate::support::*;

fn keeping(folder: &Folder, rules: Retention) -> Store {
    StoreOptions::new().retention(rules).open(folder.path()).unwrap()
}

fn train(store: &Store, steps: impl IntoIterator<Item = u64>) {
    steps.into_iter().for_each(|step| drop(store.save(step, &versioned(step)).unwrap()));
}

fn copy(from: &Folder, to: &Folder, prefix: &str) {
    for name in from.names().iter().filter(|name| name.starts_with(prefix)) {
        fs::copy(from.join(name), to.join(name)).unwrap();
    }
}

fn delete_last(folder: &Folder, prefix: &str) {
    let names = folder.names();
    fs::remove_file(folder.join(names.iter().rfind(|name| name.starts_with(prefix)).unwrap()))
        .unwrap();
}

fn texts(errors: &[impl std::fmt::Display]) -> String {
    errors.iter().map(|error| format!("{error}\n")).collect()
}

#[test]
fn an_interrupted_mirror_resumes_from_its_whole_steps_and_loses_none() {
    // One step behind, the source's newest root has dropped the very step that the mirror has.
    for last in [6, 10] {
        let [run, mirror] = [(); 2].map(|()| Folder::new());
        let source = keeping(&run, Retention::new().last(1));
        train(&source, 1..=5);
        copy(&run, &mirror, "");
        train(&source, 6..=last);
        copy(&run, &mirror, "root");
        let store = keeping(&mirror, Retention::new().last(1));
        let resumed = store.resume().unwrap().unwrap();
        assert_same(&versioned(5), &resumed.state);
        assert_mentions(&texts(&resumed.warnings), &["step 5", "store repair"]);
        assert_same(&versioned(5), &store.open_step(5).unwrap());

        let before = mirror.names();
        assert_mentions(&texts(&store.save(20, &versioned(20)).unwrap().warnings), &["missing"]);
        assert_fails(
            store.prune(&Retention::new().last(1)),
            ErrorKind::NotFound,
            &["nothing was pruned"],
        );
        assert!(before.iter().all(|name| mirror.join(name).exists()));

        let report = Repair::new().run(mirror.path()).unwrap();
        assert_eq!(report.forgotten, [last]);
        assert!(numbers(&store).ends_with(&[5, 20]) && store.warnings().unwrap().is_empty());
        train(&store, [21]);
        assert_eq!(numbers(&store), [21]);
    }
}

#[test]
fn a_step_whose_root_is_lost_is_mentioned_and_adopted_with_its_metrics() {
    let folder = Folder::new();
    let rules = || Retention::new().last(1).best("loss", Goal::Min, 1);
    let save = |step, loss| {
        keeping(&folder, rules())
            .save(NewStep::new(step).metric("loss", loss), &versioned(step))
            .unwrap()
    };
    save(1, 0.9);
    let saved = save(9, 0.1);
    folder.run("store pin . --step 9", 0);
    (0..2).for_each(|_| delete_last(&folder, "root"));
    assert_mentions(&folder.run("store list .", 0).1, &["step 9", "store repair"]);
    let store = keeping(&folder, rules());
    assert_mentions(&texts(&store.resume().unwrap().unwrap().warnings), &["step 9"]);
    (10..15).for_each(|step| drop(save(step, 0.5)));
    assert_mentions(&folder.run("verify .", 0).1, &["step 9"]);
    assert_mentions(&folder.run("store repair . --dry-run", 0).0, &["would adopt step 9"]);
    assert_eq!(folder.json("store repair . --json", 0)["adopted"], serde_json::json!([9]));
    assert_eq!(store.steps().unwrap()[0], saved.step);
    assert_eq!(folder.run("store repair .", 0).0, "nothing to repair\n");
}

#[test]
fn a_store_with_no_root_at_all_is_rebuilt() {
    let folder = Folder::new();
    let store = Store::open(folder.path()).unwrap();
    train(&store, [1, 2]);
    store
        .commit_parts(3, &crate::store_parts::save_parts(&store, 3, &[versioned(3), versioned(3)]))
        .unwrap();
    let steps = store.steps().unwrap();
    (0..3).for_each(|_| delete_last(&folder, "root"));
    assert_fails(Store::open(folder.path()), ErrorKind::Damaged, &["store repair"]);
    assert_eq!(Repair::new().run(folder.path()).unwrap().adopted, steps);
    assert!(store.verify().unwrap().is_whole());
    assert_fails(Repair::new().run(Folder::new().path()), ErrorKind::Foreign, &["not a store"]);
}

#[test]
fn two_runs_in_one_folder_stop_a_resume_until_one_is_chosen() {
    let [restarted, mirror] = [(); 2].map(|()| Folder::new());
    let store = keeping(&mirror, Retention::new().last(2));
    train(&store, 1..9);
    train(&Store::open(restarted.path()).unwrap(), [1, 500, 1000]);
    copy(&restarted, &mirror, "");
    let before = mirror.names();
    assert_fails(store.resume(), ErrorKind::Damaged, &["two runs"]);
    assert_mentions(&mirror.run("inspect .@latest", 2).1, &["two runs"]);
    assert_mentions(&mirror.run("verify .", 1).0, &["two runs"]);

    let report = Repair::new().run(mirror.path()).unwrap();
    assert_eq!((numbers(&store), &report.other_roots[..]), (vec![1, 500, 1000], &[8][..]));
    Repair::new().root(8).run(mirror.path()).unwrap();
    assert_eq!(store.resume().unwrap().unwrap().step.step, 8);
    assert!(before.iter().all(|name| mirror.join(name).exists()));
    train(&store, 9..20);
    assert!(
        restarted
            .names()
            .iter()
            .filter(|name| name.starts_with("step"))
            .all(|name| mirror.join(name).exists())
    );
}

#[test]
fn a_step_that_a_repair_cannot_adopt_outlives_the_adopted_one_that_leans_on_it() {
    let [run, fork] = [(); 2].map(|()| Folder::new());
    let [ours, theirs] = [&run, &fork].map(|folder| Store::open(folder.path()).unwrap());
    let state = |seed| state_of([("frozen", patterned(parablob::DType::F32, &[5000], seed))]);
    ours.save(1, &state(1)).unwrap();
    copy(&run, &fork, "");
    ours.save(2, &state(2)).unwrap();
    theirs.save(2, &state(3)).unwrap();
    let leaning = StoreOptions::new().delta(true).open(fork.path()).unwrap();
    leaning.save(3, &state(3)).unwrap();
    copy(&fork, &run, "step");

    let report = Repair::new().run(run.path()).unwrap();
    assert_eq!((report.adopted[0].step, report.set_aside.len()), (3, 1));
    ours.save(4, &state(4)).unwrap();
    assert_eq!(ours.prune(&Retention::new().last(1)).unwrap().kept, [4]);
    assert_same(&state(3), &parablob::open(&report.set_aside[0].0).unwrap());
}

#[test]
fn a_run_that_goes_back_keeps_its_new_steps_and_is_told_to_rewind() {
    let folder = Folder::new();
    let store = keeping(&folder, Retention::new().last(2).every(10));
    train(&store, 1..=25);
    train(&store, 11..14);
    assert_mentions(
        &texts(&store.save(14, &versioned(14)).unwrap().warnings),
        &["rewind", "step 25"],
    );
    assert_eq!(numbers(&store), [10, 13, 14, 20, 24, 25]);
    assert_mentions(&texts(&store.resume().unwrap().unwrap().warnings), &["rewind", "step 14"]);
    store.rewind(14).unwrap();
    assert!(store.save(15, &versioned(15)).unwrap().warnings.is_empty());
}

#[test]
fn damaged_steps_do_not_count_toward_the_last_ones() {
    for by_prune in [false, true] {
        let folder = Folder::new();
        let store = StoreOptions::new().reuse(false).open(folder.path()).unwrap();
        train(&store, 1..=4);
        for name in folder.names().iter().filter(|name| name.starts_with("step")).skip(2) {
            let mut bytes = fs::read(folder.join(name)).unwrap();
            bytes[5000] ^= 1;
            fs::write(folder.join(name), bytes).unwrap();
        }
        if by_prune {
            train(&store, [5]);
            folder.run("store prune . --keep-last 2", 0);
        } else {
            assert_eq!(store.resume().unwrap().unwrap().step.step, 2);
            train(&keeping(&folder, Retention::new().last(2)), [5]);
        }
        assert_eq!(numbers(&store), [2, 3, 4, 5]);
    }
}

#[test]
fn a_save_never_leans_on_a_chunk_that_a_resume_found_damaged() {
    let folder = Folder::new();
    let open = || StoreOptions::new().verify_reused(false).open(folder.path()).unwrap();
    let state = |seed| state_of([("w", patterned(parablob::DType::U8, &[9000], seed))]);
    [(1, 1), (2, 2), (3, 3), (4, 2), (5, 3)]
        .iter()
        .for_each(|&(step, seed)| drop(open().save(step, &state(seed)).unwrap()));
    // Step 4 leans on the file of step 2, and the next save would too.
    for prefix in ["step-0000000002", "step-0000000003"] {
        let name = folder.names().into_iter().find(|name| name.starts_with(prefix)).unwrap();
        let mut bytes = fs::read(folder.join(&name)).unwrap();
        bytes[5000] ^= 1;
        folder.write(&name, bytes);
    }
    assert_eq!(open().resume().unwrap().unwrap().step.step, 1);
    open().save(6, &state(2)).unwrap();
    assert_same(&state(2), &open().resume().unwrap().unwrap().state);
}

#[test]
fn no_save_publishes_a_root_that_could_not_be_read() {
    let folder = Folder::new();
    let mut limits = Limits::default();
    limits.entries = 100;
    let store = StoreOptions::new().limits(limits).open(folder.path()).unwrap();
    let refused =
        (1..100).find_map(|step| store.save(step, &parablob::State::new()).err()).unwrap();
    assert_eq!(refused.kind(), ErrorKind::Limit);
    assert!(store.warnings().unwrap().is_empty());
    assert_mentions(&folder.run("store list . --limit entries=20", 2).1, &["entries limit of 20"]);
    assert_eq!(store.prune(&Retention::new().last(1)).unwrap().kept.len(), 1);
}
