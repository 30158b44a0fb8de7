//! What a store does on any storage.

mod branches;
mod rules;

use std::collections::BTreeMap;
use std::time::Duration;

use parablob::{Blob, ErrorKind, Goal, NewStep, Retention, State, Store, StoreOptions, bf16};
use rand::prelude::*;

use crate::support::*;

/// Two chunks that never change, and a few kilobytes that follow from the version.
pub fn versioned(version: u64) -> State {
    static FROZEN: std::sync::LazyLock<Blob<f32>> =
        std::sync::LazyLock::new(|| weights(0, 300_000).into());
    let drifting: Vec<_> = (0..3000).map(|at| (at * 7919 + version) as u32).collect();
    let mut state =
        state_of([("frozen", &*FROZEN), ("fresh", &Blob::from(weights(version + 1, 1000)))]);
    state.insert("drifting", Blob::from(drifting)).unwrap();
    state.insert("version", version).unwrap();
    state
}

pub fn numbers(store: &Store) -> Vec<u64> {
    store.steps().unwrap().iter().map(|step| step.step).collect()
}

#[test]
fn steps_are_saved_listed_resumed_and_exported() {
    let place = Place::new();
    let folder = Folder::new();
    let store = Store::open(place.path()).unwrap();
    assert!(store.resume().unwrap().is_none());
    assert_fails(store.open_step(1), ErrorKind::Missing, &["empty"]);
    store.save(NewStep::new(20).metric("loss", 0.5), &everything()).unwrap();
    store.save(10, &versioned(1)).unwrap();
    store.save(u64::MAX, &versioned(2)).unwrap();
    assert_fails(store.save(20, &versioned(3)), ErrorKind::AlreadyExists, &["step 20"]);
    assert_fails(store.open_step(15), ErrorKind::Missing, &["step 15"]);

    let store = Store::open(place.path()).unwrap();
    assert_eq!(numbers(&store), [10, 20, u64::MAX]);
    assert_eq!(store.steps().unwrap()[1].metrics["loss"], 0.5);
    assert_same(&everything(), &parablob::open(format!("{}@20", place.path())).unwrap());
    assert_same(&versioned(2), &parablob::open(format!("{}@latest", place.path())).unwrap());
    assert_fails(parablob::open(place.path()), ErrorKind::InvalidInput, &["@latest"]);
    store.export(u64::MAX, folder.join("alone.pblob")).unwrap();
    assert_eq!(store.rewind(10).unwrap().pruned, [20, u64::MAX]);
    assert_same(&versioned(2), &parablob::open(folder.join("alone.pblob")).unwrap());
    store.save(NewStep::new(10).replace(true), &versioned(4)).unwrap();
    let resumed = store.resume().unwrap().unwrap();
    assert_eq!((resumed.step.step, resumed.skipped.len()), (10, 0));
    assert_same(&versioned(4), &resumed.state);
}

#[test]
fn a_look_makes_no_store_and_the_first_save_does() {
    let folder = Folder::new();
    for path in [folder.join("absent/run"), folder.path().into()] {
        let store = Store::open(&path).unwrap();
        assert!(store.steps().unwrap().is_empty() && store.warnings().unwrap().is_empty());
        assert!(store.resume().unwrap().is_none() && store.latest().unwrap().is_none());
        assert!(store.verify().unwrap().steps.is_empty());
        assert_eq!(store.prune(&Retention::new().last(1)).unwrap().files, 0);
        assert_fails(store.rewind(1), ErrorKind::Missing, &["empty"]);
        assert_fails(
            store.copy_to(folder.join("backup")),
            ErrorKind::Foreign,
            &["nothing to copy"],
        );
        assert!(store.follow().next_with(Duration::ZERO, Ok).unwrap().is_none());
        assert!(folder.names().is_empty());
    }
    folder.run("store copy . backup", 2);

    let path = folder.join("run");
    let mut follower = Store::open(&path).unwrap().follow();
    std::thread::scope(|scope| {
        let followed = scope.spawn(|| follower.next_with(Duration::from_secs(60), Ok));
        let path = &path;
        let ranks = [0, 1, 2, 3, 4, 5].map(|rank| {
            scope.spawn(move || Store::open(path)?.save_part(7, rank, 6, &State::new()))
        });
        let receipts = ranks.map(|rank| rank.join().unwrap().unwrap());
        assert!(Store::open(path).unwrap().commit_parts(7, &receipts).unwrap().warnings.is_empty());
        assert_eq!(followed.join().unwrap().unwrap().unwrap().step.step, 7);
    });
}

#[test]
fn a_store_that_vanishes_is_not_taken_for_a_new_one() {
    let folder = Folder::new();
    let store = Store::open(folder.join("run")).unwrap();
    store.save(1, &State::new()).unwrap();
    std::fs::remove_dir_all(folder.join("run")).unwrap();
    assert_fails(store.resume(), ErrorKind::NotFound, &["run"]);
    assert_fails(store.save(2, &State::new()), ErrorKind::NotFound, &["run"]);
}

#[test]
fn a_watched_handle_is_cancelled_alone_and_shares_the_background_saves() {
    let place = Place::new();
    let store = Store::open(place.path()).unwrap();
    let progress = parablob::Progress::new();
    let watched = store.watched(&progress);
    drop(store.save_async(1, versioned(1)).unwrap());
    let resumed = watched.resume().unwrap().unwrap();
    assert_eq!(progress.bytes(), resumed.step.bytes);
    progress.cancel();
    assert_fails(watched.resume(), ErrorKind::Cancelled, &[]);
    assert!(store.resume().unwrap().is_some());
}

#[test]
fn retention_rules_combine() {
    let place = Place::new();
    let rules = Retention::new().last(2).every(4).best("loss", Goal::Min, 1);
    let store = StoreOptions::new().retention(rules).open(place.path()).unwrap();
    for (step, loss) in (1..).zip([9.0, f64::NAN, 1.0, 5.0, 1.0, 4.0, 3.0, 2.0, 2.0, 2.0]) {
        let step = NewStep::new(step).metric("loss", loss).pinned(step == 1);
        assert!(store.save(step, &everything()).unwrap().warnings.is_empty());
    }
    assert_eq!(numbers(&store), [1, 3, 4, 5, 8, 9, 10]);
    assert_fails(
        store.prune(&Retention::new().best("los", Goal::Min, 1)),
        ErrorKind::Missing,
        &["\"los\""],
    );
    assert_fails(store.remove(1), ErrorKind::InvalidInput, &["pinned"]);
    store.pin(1, false).unwrap();
    let rules = Retention::new().best("loss", Goal::Max, 2);
    let plan = store.plan_prune(&rules).unwrap();
    assert_eq!((numbers(&store).len(), &plan.kept[..]), (7, &[1, 4, 10][..]));
    assert_eq!(store.prune(&rules).unwrap(), plan);
}

#[test]
fn frozen_weights_are_stored_twice_however_many_steps_there_are() {
    let place = Place::new();
    let store = StoreOptions::new().retention(Retention::new().last(3)).open(place.path()).unwrap();
    let frozen = Blob::from(weights(0, 950_000));
    for step in 0..100 {
        let state =
            state_of([("frozen", &frozen), ("trained", &Blob::from(weights(step + 1, 50_000)))]);
        let saved = store.save(step, &state).unwrap().step;
        assert!(step < 2 || saved.added_bytes * 1000 <= saved.bytes * 55, "{saved:?}");
    }
    assert!(place.size().is_none_or(|size| size < 9_000_000), "{:?}", place.size());
    assert!(store.verify().unwrap().is_whole());
}

#[test]
fn a_mostly_dead_file_is_let_go() {
    let place = Place::new();
    let store = StoreOptions::new().retention(Retention::new().last(1)).open(place.path()).unwrap();
    let small = Blob::from(weights(0, 10_000));
    store
        .save(0, &state_of([("small", &small), ("large", &Blob::from(weights(1, 500_000)))]))
        .unwrap();
    let added = [1, 2, 3].map(|step| {
        store.save(step, &state_of([("small", &small)])).unwrap().step.added_bytes > 40_000
    });
    assert_eq!(added, [true, false, false]);
    assert!(place.size().is_none_or(|size| size < 50_000));
}

#[test]
fn a_nudged_step_is_a_small_delta_that_outlives_its_base() {
    let place = Place::new();
    let mut random = StdRng::seed_from_u64(1);
    let store = StoreOptions::new().delta(true).max_deltas(2).open(place.path()).unwrap();
    let mut blob =
        Blob::from(weights(0, 1_500_000).into_iter().map(bf16::from_f32).collect::<Vec<_>>());
    let state = state_of([("w", &blob)]);
    for (step, is_small) in (0..).zip([false, true, true, false, true]) {
        for value in
            blob.mutable_cpu_data().unwrap().iter_mut().filter(|_| random.random_bool(0.01))
        {
            *value = bf16::from_bits(value.to_bits().wrapping_add(1));
        }
        let saved = store.save(step, &state).unwrap().step;
        assert_eq!(saved.added_bytes * 20 < saved.bytes, is_small, "{saved:?}");
        store.prune(&Retention::new().last(1)).unwrap();
        assert_same(&state, &store.open_step(step).unwrap());
    }
}

#[test]
fn a_step_that_is_pruned_while_open_reads_or_says_that_it_is_gone() {
    let place = Place::new();
    let store = Store::open(place.path()).unwrap();
    (0..3).for_each(|step| drop(store.save(step, &versioned(step)).unwrap()));
    let open = store.open_step(2).unwrap();
    store.save(3, &State::new()).unwrap();
    store.prune(&Retention::new().last(1)).unwrap();
    assert_fails(open.get::<Blob<f32>>("frozen"), ErrorKind::NotFound, &["gone"]);
}

#[test]
fn random_changes_agree_with_a_model() {
    for seed in 0..4 {
        let place = Place::new();
        let mut random = StdRng::seed_from_u64(seed);
        let mut model = BTreeMap::<u64, (u64, bool)>::new();
        let mut last_saved = Vec::new();
        for version in 0..50 {
            let options = StoreOptions::new()
                .compress(random.random())
                .delta(random.random())
                .reuse(random.random_bool(0.8));
            let store = options.max_deltas(3).open(place.path()).unwrap();
            let step = random.random_range(0..10);
            let known = model.get(&step).copied();
            match random.random_range(0..9) {
                0..5 => {
                    let replace = random.random();
                    let pending =
                        store.save_async(NewStep::new(step).replace(replace), versioned(version));
                    assert_eq!(pending.unwrap().wait().is_ok(), replace || known.is_none());
                    if replace || known.is_none() {
                        model.insert(step, (version, known.is_some_and(|(_, pinned)| pinned)));
                        last_saved.retain(|earlier| *earlier != step);
                        last_saved.push(step);
                    }
                }
                5 => {
                    let possible =
                        known.is_some() && model.range(step + 1..).all(|(_, (_, pinned))| !pinned);
                    assert_eq!(store.rewind(step).is_ok(), possible);
                    model.retain(|&other, _| !possible || other <= step);
                }
                6 => {
                    let pinned = random.random();
                    assert_eq!(store.pin(step, pinned).is_ok(), known.is_some());
                    model.entry(step).and_modify(|entry| entry.1 = pinned);
                }
                7 => {
                    let possible = known.is_some_and(|(_, pinned)| !pinned);
                    assert_eq!(store.remove(step).is_ok(), possible);
                    model.retain(|&other, _| !possible || other != step);
                }
                _ => {
                    store.prune(&Retention::new().last(2).every(5)).unwrap();
                    let highest: Vec<_> = model.keys().rev().take(2).copied().collect();
                    // The steps after which no lower one was saved.
                    let is_on_branch = |at: &usize| {
                        last_saved[at + 1..].iter().all(|later| *later > last_saved[*at])
                    };
                    let branch: Vec<_> = (0..last_saved.len())
                        .rev()
                        .filter(is_on_branch)
                        .take(2)
                        .map(|at| last_saved[at])
                        .collect();
                    model.retain(|step, (_, pinned)| {
                        *pinned || step % 5 == 0 || highest.contains(step) || branch.contains(step)
                    });
                }
            }
            last_saved.retain(|step| model.contains_key(step));
            assert_eq!(numbers(&store), Vec::from_iter(model.keys().copied()), "seed {seed}");
            for (&step, &(version, _)) in &model {
                assert_same(&versioned(version), &store.open_step(step).unwrap());
            }
        }
    }
}

/// Runs for ever in one role, and ends with a failure if a promise is broken.
fn play(role: &str, path: &str, log: &str) {
    let store = StoreOptions::new().delta(role == "1").open(path).unwrap();
    let mut log = std::fs::File::options().create(true).append(true).open(log).unwrap();
    loop {
        match role {
            "pruner" => drop(store.prune(&Retention::new().last(2).every(10)).unwrap()),
            "reader" => {
                if let Some(resumed) = store.resume_with(|step| step.load()).unwrap() {
                    assert!(resumed.skipped.is_empty(), "{:?}", resumed.skipped);
                    assert_same(&versioned(resumed.step.step), &resumed.state);
                }
            }
            _ => {
                let step = numbers(&store).last().map_or(0, |last| last + 1);
                match store.save(step, &versioned(step)) {
                    Ok(_) => {
                        std::io::Write::write_all(&mut log, format!("{step}\n").as_bytes()).unwrap()
                    }
                    Err(error) => assert_eq!(error.kind(), ErrorKind::AlreadyExists, "{error}"),
                }
            }
        }
    }
}

#[test]
fn writers_a_pruner_and_a_reader_survive_random_kills() {
    if let Some(argument) = child_argument() {
        let words: Vec<_> = argument.split('\n').collect();
        return play(words[0], words[1], words[2]);
    }
    let place = Place::new();
    let folder = Folder::new();
    let mut random = StdRng::seed_from_u64(3);
    let log = folder.write("reported", "");
    let reported = || -> Vec<u64> {
        std::fs::read_to_string(&log).unwrap().lines().map(|line| line.parse().unwrap()).collect()
    };
    let roles = ["0", "1", "pruner", "reader"];
    let start = |role: &str| {
        Killed(child(format!("{role}\n{}\n{}", place.path(), log.display())).spawn().unwrap())
    };
    let mut processes = roles.map(start);
    let mut kills = 0;
    while kills < 60 || reported().len() < 60 {
        std::thread::sleep(Duration::from_millis(random.random_range(0..60 + kills)));
        for (process, role) in processes.iter_mut().zip(roles) {
            assert!(process.0.try_wait().unwrap().is_none(), "{role} failed");
        }
        let victim = random.random_range(0..4);
        processes[victim] = start(roles[victim]);
        kills += 1;
        assert!(kills < 600, "too few saves finished");
    }
    drop(processes);
    let store = Store::open(place.path()).unwrap();
    let reported = reported();
    let live = numbers(&store);
    assert!(
        reported.iter().all(|step| step % 10 != 0 || live.contains(step))
            && live.last() >= reported.iter().max()
    );
    live.iter().for_each(|&step| assert_same(&versioned(step), &store.open_step(step).unwrap()));
    StoreOptions::new()
        .reuse(false)
        .open(place.path())
        .unwrap()
        .save(1 << 40, &versioned(0))
        .unwrap();
    store.prune(&Retention::new().last(1)).unwrap();
    // Elsewhere they wait a day.
    if cfg!(target_os = "linux") {
        assert!(place.size().is_none_or(|size| size < 1_300_000), "dead writers' files remain");
    }
}

#[test]
fn the_commands_add_list_and_prune() {
    let place = Place::new();
    let folder = Folder::new();
    let run = place.path();
    for (step, loss) in [(30, "2"), (10, "0.25"), (20, "nan")] {
        folder.save("in.pblob", &versioned(step));
        folder.run(
            &format!(
                "store add {run} in.pblob --step {step} --metric val:loss={loss} --compress --delta"
            ),
            0,
        );
    }
    assert_mentions(&folder.run(&format!("store add {run} in.pblob --step 20"), 2).1, &["already"]);
    let listed = folder.json(&format!("store list {run} --json"), 0);
    assert_eq!([0, 1, 2].map(|at| listed["steps"][at]["step"].as_u64().unwrap()), [10, 20, 30]);
    assert_mentions(
        &folder.run(&format!("store list {run}"), 0).0,
        &["ADDED", "val:loss=0.25", "1.2 MiB", "3 steps"],
    );
    folder.run(&format!("diff {run}@20 in.pblob"), 0);
    folder.run(&format!("diff {run}@latest in.pblob"), 1);
    folder.run(&format!("convert {run}@10 out.safetensors"), 0);
    folder.run(&format!("store add {run} {run}@10 --step 40"), 0);
    assert_mentions(&folder.run(&format!("verify {run}"), 0).0, &["ok: 4 steps"]);
    let prune = format!("store prune {run} --keep-best val:loss:min:1");
    assert_mentions(
        &folder.run(&format!("{prune} --dry-run"), 0).0,
        &["would drop 2 steps (20, 30)"],
    );
    folder.run(&format!("store pin {run} --step 30"), 0);
    assert_mentions(&folder.run(&prune, 0).0, &["dropped 1 step (20)"]);
    assert_mentions(&folder.run(&format!("inspect {run}@20"), 2).1, &["no step 20"]);
    folder.run(&format!("store prune {run} --keep-best loss"), 2);
    folder.run("store list absent", 2);
    folder.run("store add absent missing.pblob --step 1", 2);
    assert!(!folder.join("absent").exists());
}

#[test]
fn the_best_step_is_the_earliest_of_equals_and_follows_later_metrics() {
    let place = Place::new();
    let store = StoreOptions::new().open(place.path()).unwrap();
    for (step, loss) in (1..).zip([f64::NAN, 1.0, 1.0, 2.0]) {
        store.save(NewStep::new(step).metric("loss", loss), &versioned(step)).unwrap();
    }
    let best = |goal| {
        let name = format!("{}@best:loss:{goal}", place.path());
        parablob::open(name).unwrap().load().unwrap()
    };
    assert_same(&versioned(2), &best("min"));
    assert_same(&versioned(4), &best("max"));
    store.set_metrics(3, [("loss", 0.5)]).unwrap();
    assert_same(&versioned(3), &best("min"));
}
