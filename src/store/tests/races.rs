//! Another process acting at the worst moment, and disks that lack something.

use std::sync::mpsc;
use std::time::Duration;

use super::{STORE, contents, data_files, open, state};
use crate::backend::simulated::{Faults, Locks, Node, Quirks, SimulatedDisk};
use crate::{ErrorKind, Retention, Store, StoreOptions};

fn two_handles(second: StoreOptions) -> (SimulatedDisk, Store, Store) {
    two_handles_on(Quirks::LOCAL, second)
}

fn two_handles_on(quirks: Quirks, second: StoreOptions) -> (SimulatedDisk, Store, Store) {
    let disk = SimulatedDisk::with(quirks);
    let ours = open(&disk, &StoreOptions::new()).unwrap();
    let theirs = open(&disk, &second).unwrap();
    ours.save(1, &state(1)).unwrap();
    (disk, ours, theirs)
}

fn keeps_one() -> StoreOptions {
    StoreOptions::new().reuse(false).retention(Retention::new().last(1))
}

#[test]
fn a_save_whose_base_is_pruned_under_it_is_redone() {
    let (disk, ours, theirs) = two_handles(keeps_one());
    ours.save(2, &state(2)).unwrap();
    disk.before("sync a file", move || drop(theirs.save(3, &state(3)).unwrap()));
    ours.save(4, &state(4)).unwrap();
    assert_eq!(contents(&ours).unwrap(), [(3, 3), (4, 4)]);
    assert_eq!(data_files(&disk), 2);
}

#[test]
fn a_save_that_would_share_a_file_with_another_writers_new_step_is_redone() {
    let (disk, ours, theirs) = two_handles(StoreOptions::new());
    ours.save(2, &state(2)).unwrap();
    disk.before("sync a file", move || drop(theirs.save(3, &state(3)).unwrap()));
    ours.save(4, &state(4)).unwrap();
    let leans = |step| ours.open_step(step).unwrap().needs().count() > 0;
    assert!(leans(3) && !leans(4));
}

#[test]
fn writers_that_make_a_store_at_once_make_one() {
    for commits in [1, 5] {
        let disk = SimulatedDisk::default();
        let [ours, theirs] = [(); 2].map(|()| open(&disk, &StoreOptions::new()).unwrap());
        disk.before("link", move || {
            (0..commits).for_each(|step| drop(theirs.save(step, &state(2)).unwrap()))
        });
        assert!(ours.save(9, &state(3)).unwrap().warnings.is_empty());
        assert_eq!(ours.verify().unwrap().steps.len() as u64, commits + 1);
    }
}

#[test]
fn a_writer_that_slept_while_its_root_number_came_and_went_still_commits() {
    for commits in [1, 5, 80] {
        let (disk, ours, theirs) = two_handles(keeps_one());
        disk.before("link", move || {
            (2..2 + commits).for_each(|step| drop(theirs.save(step, &state(2)).unwrap()))
        });
        ours.save(100, &state(3)).unwrap();
        assert_eq!(contents(&ours).unwrap(), [(1 + commits, 2), (100, 3)]);
    }
}

#[test]
fn of_two_saves_of_one_step_exactly_one_wins() {
    let (disk, ours, theirs) = two_handles(StoreOptions::new());
    disk.before("link", move || drop(theirs.save(2, &state(7)).unwrap()));
    assert_eq!(ours.save(2, &state(2)).unwrap_err().kind(), ErrorKind::AlreadyExists);
    assert_eq!((contents(&ours).unwrap(), data_files(&disk)), (vec![(1, 1), (2, 7)], 2));
}

#[test]
fn a_collector_leaves_a_live_writers_file_with_or_without_locks() {
    for locks in [Locks::Work, Locks::Refused, Locks::AlwaysGranted] {
        let (disk, ours, theirs) =
            two_handles_on(Quirks { locks, ..Quirks::NFS }, StoreOptions::new());
        disk.before("link", move || assert_eq!(theirs.prune(&Retention::new()).unwrap().files, 0));
        ours.save(2, &state(2)).unwrap();
        assert_eq!(contents(&ours).unwrap(), [(1, 1), (2, 2)]);
    }
}

#[test]
fn a_collector_leaves_a_file_that_was_committed_after_it_read_the_root() {
    let (disk, ours, theirs) = two_handles(StoreOptions::new());
    let receipt = theirs.save_part(2, 0, 1, &state(2)).unwrap();
    disk.pass(Duration::from_secs(25 * 60 * 60));
    disk.before("examine", move || drop(theirs.commit_parts(2, &[receipt]).unwrap()));
    assert_eq!(ours.prune(&Retention::new()).unwrap().files, 0);
    assert_eq!(contents(&ours).unwrap(), [(1, 1), (2, 2)]);
}

#[test]
fn an_uncommitted_part_goes_after_a_day() {
    let (disk, store, _) = two_handles(StoreOptions::new());
    let receipt = store.save_part(2, 0, 1, &state(2)).unwrap();
    for (hours, files) in [(23, 0), (2, 1)] {
        disk.pass(Duration::from_secs(hours * 60 * 60));
        assert_eq!(store.prune(&Retention::new()).unwrap().files, files);
    }
    assert_eq!(store.commit_parts(2, &[receipt]).unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn a_store_on_a_read_only_disk_can_be_read() {
    let (disk, ..) = two_handles(StoreOptions::new());
    disk.set_faults(Faults { read_only: true, ..Default::default() });
    let store = open(&disk, &StoreOptions::new()).unwrap();
    assert_eq!(store.resume().unwrap().unwrap().step.step, 1);
    assert!(store.verify().unwrap().is_whole());
    assert_eq!(store.save(2, &state(2)).unwrap_err().kind(), ErrorKind::Io);
}

#[test]
fn a_save_does_the_same_work_however_many_came_before() {
    let disk = SimulatedDisk::default();
    let store = open(&disk, &StoreOptions::new().retention(Retention::new().last(10))).unwrap();
    let operations = |step| {
        disk.set_faults(Faults::default());
        store.save(step, &state(step as u32)).unwrap();
        (disk.counts(), disk.folder(STORE).list().unwrap().len())
    };
    let all: Vec<_> = (0..300).map(operations).collect();
    assert_eq!(all[20], all[299]);
}

#[test]
fn a_writer_that_was_taken_for_dead_writes_again_though_its_file_is_still_there() {
    let (disk, ours, _) = two_handles_on(Quirks::MOUNTED_BUCKET, StoreOptions::new());
    let other = disk.seen_from(Node { number: 1, skew_hours: 0 });
    let (stalled, has_stalled) = mpsc::channel();
    let (go_on, may_go_on) = mpsc::channel::<()>();
    let (started, collector) = mpsc::channel();
    // The collector condemns the half-written file, and stalls just before it deletes it.
    disk.before("write", move || {
        other.pass(Duration::from_secs(25 * 60 * 60));
        let collect = move || {
            let store = open(&other, &StoreOptions::new()).unwrap();
            let again = other.clone();
            other.before("sync a folder", move || {
                again.before("remove", move || {
                    stalled.send(()).unwrap();
                    may_go_on.recv().unwrap_err();
                })
            });
            store.prune(&Retention::new()).unwrap().files
        };
        started.send(std::thread::spawn(collect)).unwrap();
        has_stalled.recv().unwrap();
    });
    ours.save(2, &state(2)).unwrap();
    drop(go_on);
    assert_eq!(collector.recv().unwrap().join().unwrap(), 1);
    assert_eq!(contents(&ours).unwrap(), [(1, 1), (2, 2)]);
}

#[test]
fn a_commit_finds_its_file_present() {
    let (disk, ours, _) = two_handles(StoreOptions::new());
    let other = disk.clone();
    // As the collector of the first release would, from a node that cannot see the lock.
    disk.before("sync a folder", move || {
        let names = other.files(STORE).into_keys();
        other.put(STORE, &names.last().unwrap(), None);
    });
    ours.save(2, &state(2)).unwrap();
    assert_eq!(contents(&ours).unwrap(), [(1, 1), (2, 2)]);
}

#[test]
fn a_disk_with_no_room_at_all_can_be_pruned() {
    let (disk, store, _) = two_handles(StoreOptions::new());
    (2..6).for_each(|step| drop(store.save(step, &state(step as u32)).unwrap()));
    // Over its quota by more than the old roots take.
    disk.set_faults(Faults { capacity: Some(disk.used_bytes() - 3000), ..Default::default() });
    store.prune(&Retention::new().last(1)).unwrap();
    assert_eq!(contents(&store).unwrap(), [(5, 5)]);
}

#[test]
fn a_save_makes_room_by_collecting_what_a_dead_writer_left() {
    let (disk, store, _) = two_handles_on(Quirks::NFS, StoreOptions::new());
    let name = crate::store::names::step(2, disk.folder(STORE).new_id());
    disk.put(STORE, &name, Some(vec![0; 50_000]));
    disk.set_faults(Faults { capacity: Some(disk.used_bytes() + 10), ..Default::default() });
    store.save(2, &state(2)).unwrap();
}

#[test]
fn a_file_system_that_cannot_rename_is_told_to_use_its_bucket() {
    let disk = SimulatedDisk::with(Quirks { no_rename: true, ..Quirks::MOUNTED_BUCKET });
    let error = open(&disk, &StoreOptions::new()).unwrap().create().unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unsupported && error.to_string().contains("s3://"),
        "{error}"
    );
    assert!(disk.files(STORE).is_empty());
}
