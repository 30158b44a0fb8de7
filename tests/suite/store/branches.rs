//! A run that goes back to an earlier step.

use parablob::{
    ErrorKind, Goal, NewStep, Progress, Retention, State, Step, Store, StoreOptions, WarningKind,
};

use crate::store::numbers;
use crate::store_parts::save_parts;
use crate::support::*;

fn named(branch: &str) -> State {
    state_of([("branch", branch)])
}

/// A store of the steps 10, 20 and 30, whose loss falls.
fn first_branch(place: &Place) -> Store {
    let store = Store::open(place.path()).unwrap();
    for step in [10, 20, 30] {
        store.save(NewStep::new(step).metric("loss", 1.0 / step as f64), &named("first")).unwrap();
    }
    store
}

fn branch_of(place: &Place, step: &str) -> String {
    parablob::open(format!("{}@{step}", place.path())).unwrap().get("branch").unwrap()
}

fn set_aside(store: &Store) -> Vec<u64> {
    let steps = store.steps().unwrap();
    steps.iter().filter(|step| step.set_aside).map(|step| step.step).collect()
}

fn number(step: Option<Step>) -> u64 {
    step.unwrap().step
}

#[test]
fn a_repair_sets_aside_what_the_lost_roots_had_set_aside() {
    // The step that begins the branch, and then a later one, which has pushed that one out.
    for (branch, is_all_lost) in [(&[15][..], false), (&[15], true), (&[15, 16, 17], true)] {
        let folder = Folder::new();
        let store = Store::open(folder.path()).unwrap();
        for step in [10, 20, 30] {
            store.save(step, &named("first")).unwrap();
        }
        store.go_on_from(10).unwrap();
        for &step in branch {
            let step = NewStep::new(step).retention(Retention::new().last(2));
            store.save(step, &named("second")).unwrap();
        }
        let roots = folder.names().into_iter().rev().filter(|name| name.starts_with("root"));
        for root in roots.take(if is_all_lost { usize::MAX } else { 1 }) {
            std::fs::remove_file(folder.join(&root)).unwrap();
        }

        assert_eq!(parablob::Repair::new().run(folder.path()).unwrap().off_branch, [20, 30]);
        let store = Store::open(folder.path()).unwrap();
        assert_eq!(set_aside(&store), [20, 30]);
        assert_eq!(Some(&store.resume().unwrap().unwrap().step.step), branch.last());
    }
}

#[test]
fn a_second_loss_of_all_the_roots_keeps_the_branch_that_began_after_the_first() {
    let folder = Folder::new();
    let lose_the_roots_and_repair = || {
        for root in folder.names().into_iter().filter(|name| name.starts_with("root")) {
            std::fs::remove_file(folder.join(&root)).unwrap();
        }
        parablob::Repair::new().run(folder.path()).unwrap();
        Store::open(folder.path()).unwrap()
    };
    let store = Store::open(folder.path()).unwrap();
    for step in [10, 20, 30, 40, 50] {
        store.save(step, &named("first")).unwrap();
    }
    let store = lose_the_roots_and_repair();
    store.go_on_from(10).unwrap();
    store.save(15, &named("second")).unwrap();
    assert_eq!(lose_the_roots_and_repair().resume().unwrap().unwrap().step.step, 15);
}

#[test]
fn every_way_to_load_and_to_save_begins_a_branch_that_all_readers_follow() {
    let loads: [fn(&Store); 4] = [
        |store| drop(store.open_step(10).unwrap()),
        |store| store.note_load(10),
        |store| store.clone().go_on_from(10).unwrap(),
        |store| drop(store.watched(&Progress::new()).open_step(10).unwrap()),
    ];
    for (case, load) in loads.into_iter().enumerate() {
        let place = Place::new();
        let store = first_branch(&place);
        load(&store);
        let step = NewStep::new(15).metric("loss", 0.09);
        let saved = match case % 3 {
            0 => store.save(step, &named("second")),
            1 => store.save_async(step, named("second")).unwrap().wait(),
            _ => store.commit_parts(step, &save_parts(&store, 15, &[named("second")])),
        };
        let [warning] = &saved.unwrap().warnings[..] else { panic!("one warning is due") };
        assert_eq!(warning.kind(), WarningKind::Branch);
        assert_mentions(warning, &["20 to 30", "rewind"]);

        let store = Store::open(place.path()).unwrap();
        assert_eq!((numbers(&store), set_aside(&store)), (vec![10, 15, 20, 30], vec![20, 30]));
        let resumed = store.resume().unwrap().unwrap();
        assert!(resumed.step.step == 15 && resumed.warnings.is_empty());
        assert_eq!(number(store.latest().unwrap()), 15);
        assert_eq!(number(store.best("loss", Goal::Min).unwrap()), 15);
        let followed = store.follow().next_with(Default::default(), Ok).unwrap();
        assert_eq!(followed.unwrap().step.step, 15);
        assert_eq!([branch_of(&place, "latest"), branch_of(&place, "30")], ["second", "first"]);
    }
}

#[test]
fn the_rules_spare_steps_that_are_set_aside_and_the_branch_replaces_them() {
    let place = Place::new();
    first_branch(&place);
    let open = || StoreOptions::new().retention(Retention::new().last(1)).open(place.path());
    let store = open().unwrap();
    store.go_on_from(10).unwrap();
    store.save(20, &named("second")).unwrap();
    assert_eq!((numbers(&store), branch_of(&place, "20")), (vec![20, 30], "second".into()));

    // The branch goes on after a restart, with no more warnings.
    let store = open().unwrap();
    assert!(store.save(25, &named("second")).unwrap().warnings.is_empty());
    assert!(store.prune(&Retention::new().limit(1)).unwrap().pruned.is_empty());
    assert!(store.save(30, &named("second")).unwrap().warnings.is_empty());
    assert_eq!((numbers(&store), set_aside(&store)), (vec![30], vec![]));
}

#[test]
fn a_load_that_the_run_does_not_go_on_from_changes_nothing() {
    let place = Place::new();
    let store = first_branch(&place);
    let assert_taken = |step| {
        assert_fails(store.save(step, &named("second")), ErrorKind::AlreadyExists, &["already"]);
    };
    store.peek_step(10).unwrap();
    assert_taken(20);
    // The step that was loaded is the branch's own start, and not one that it has left.
    store.open_step(10).unwrap();
    assert_taken(10);
    store.resume().unwrap();
    assert_taken(20);
    store.open_step(10).unwrap();
    assert!(store.save(40, &named("first")).unwrap().warnings.is_empty());
    assert_taken(20);
    // Another writer's step came after this load, which was of the latest.
    store.resume().unwrap();
    Store::open(place.path()).unwrap().save(50, &named("other")).unwrap();
    assert_taken(50);
    assert!(set_aside(&store).is_empty());
}

#[test]
fn a_look_at_a_later_step_does_not_undo_going_on_from_an_earlier_one() {
    let place = Place::new();
    let store = first_branch(&place);
    store.go_on_from(10).unwrap();
    store.open_step(30).unwrap();
    store.save(20, &named("second")).unwrap();
    assert_eq!(set_aside(&store), [30]);

    // A branch that only replaces the latest step is not silent either.
    store.open_step(10).unwrap();
    assert_mentions(&store.save(20, &named("third")).unwrap().warnings[0], &["replaces"]);
}

#[test]
fn a_pinned_step_in_the_way_is_found_at_once_and_never_replaced() {
    let place = Place::new();
    let store = first_branch(&place);
    store.pin(20, true).unwrap();
    assert_fails(store.go_on_from(10), ErrorKind::InvalidInput, &["step 20 is pinned"]);
    store.note_load(10);
    let again = || store.save(NewStep::new(20).replace(true), &named("second"));
    assert_fails(again(), ErrorKind::AlreadyExists, &["pinned"]);
    store.save(15, &named("second")).unwrap();
    assert_fails(again(), ErrorKind::AlreadyExists, &["pinned"]);
    assert_fails(store.go_on_from(15), ErrorKind::InvalidInput, &["step 20 is pinned"]);
    assert_eq!(branch_of(&place, "20"), "first");
}

#[test]
fn a_rewind_deletes_the_steps_that_were_set_aside_or_returns_to_one() {
    let place = Place::new();
    let store = first_branch(&place);
    store.note_load(10);
    store.save(15, &named("second")).unwrap();
    assert_mentions(
        &Folder::new().run(&format!("store list {}", place.path()), 0).0,
        &["set aside"],
    );
    for step in [10, 15] {
        store.remove(step).unwrap();
    }
    assert_fails(store.resume(), ErrorKind::Missing, &["set aside", "rewind"]);
    assert_eq!(store.rewind(20).unwrap().pruned, [30]);
    assert_eq!(store.resume().unwrap().unwrap().step.step, 20);
}

#[test]
fn only_a_root_with_a_step_set_aside_needs_the_feature() {
    let folder = Folder::new();
    let store = Store::open(folder.path()).unwrap();
    let needs_the_feature = || {
        let newest = folder.names().into_iter().rfind(|name| name.starts_with("root")).unwrap();
        std::fs::read(folder.join(&newest)).unwrap().windows(9).any(|bytes| bytes == b"set-aside")
    };
    [1, 3].into_iter().for_each(|step| drop(store.save(step, &named("first")).unwrap()));
    assert!(!needs_the_feature());
    store.note_load(1);
    store.save(2, &named("second")).unwrap();
    assert!(needs_the_feature());
    store.rewind(2).unwrap();
    assert!(!needs_the_feature());
}
