//! What each format version wrote still opens. The files under tests/fixtures are never regenerated.

use std::path::{Path, PathBuf};

use parablob::{Blob, DType, NewStep, Retention, State, Store, Value, bf16};

use crate::codecs::{features, training_step};
use crate::support::*;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn copy_of(store: &str) -> Folder {
    let folder = Folder::new();
    for name in names_in(&fixture(store)) {
        std::fs::copy(fixture(store).join(&name), folder.join(&name)).unwrap();
    }
    folder
}

/// Steps 1 and 2 of the store. The second reuses one blob, and has the other as a delta.
pub fn step(number: u8) -> State {
    let mut moving = patterned(DType::F32, &[500], 3);
    moving
        .mutable_cpu_data()
        .unwrap()
        .iter_mut()
        .step_by(4)
        .for_each(|low| *low = low.wrapping_add(number));
    state_of([("frozen", patterned(DType::BF16, &[30, 40], 4)), ("moving", moving)])
}

/// What each of two writers saved as step 3.
pub fn part(rank: usize) -> State {
    let column = Blob::from_vec([2, 1], vec![rank as i32, rank as i32 + 2]).unwrap();
    state_of([
        ("w", Value::boxes(&[2, 2], [([0, rank], &column)]).unwrap()),
        ("own", Value::of_this_rank(rank)),
        ("epoch", 7.into()),
    ])
}

/// Enough chunks that their table lies outside the index.
fn many_chunks() -> State {
    let mut blob = Blob::<u16>::zeros([260, 1 << 19]).unwrap();
    (0..260).for_each(|row| blob.mutable_cpu_data().unwrap()[row << 19] = row as u16);
    State::from_root(blob)
}

#[test]
fn files_of_format_1_open_whole() {
    for (name, expected) in
        [("raw", everything()), ("compressed", everything()), ("many-chunks", many_chunks())]
    {
        let file = parablob::open(fixture(&format!("format-1/{name}.pblob"))).unwrap();
        assert_same(&expected, &file);
        assert!(file.verify().unwrap().damage.is_empty());
    }
}

#[test]
fn a_store_of_format_1_opens_whole_and_can_be_continued() {
    let folder = copy_of("format-1/store");
    let store = Store::open(folder.path()).unwrap();
    let steps = store.steps().unwrap();
    assert_eq!(
        steps.iter().map(|step| (step.step, step.pinned, step.ranks)).collect::<Vec<_>>(),
        [(1, false, 1), (2, true, 1), (3, false, 2)]
    );
    assert!(steps[1].metrics["loss"] == 0.5 && steps[1].added_bytes < 400);
    assert_same(&step(1), &store.open_step(1).unwrap());
    let whole = state_of([
        ("w", Blob::from_vec([2, 2], vec![0, 1, 2, 3]).unwrap().into()),
        ("own", Value::PerRank(vec![0.into(), 1.into()])),
        ("epoch", 7.into()),
    ]);
    assert_same(&whole, &store.open_step(3).unwrap());

    store.save(4, &step(4)).unwrap();
    assert_eq!(store.prune(&Retention::new().last(1)).unwrap().pruned, [1, 3]);
    assert_same(&step(2), &store.open_step(2).unwrap());
    assert!(store.verify().unwrap().is_whole());
}

#[test]
fn a_store_with_the_later_codecs_opens_whole() {
    let store = Store::open(fixture("format-1-codecs")).unwrap();
    for number in 0..3 {
        assert_same(&training_step(number, 40_001), &store.open_step(number as u64).unwrap());
    }
    assert!(store.verify().unwrap().is_whole());
    let last = fixture("format-1-codecs").join(names_in(store.path()).pop().unwrap());
    assert_eq!(features(&std::fs::read(last).unwrap()).len(), 3);
}

fn transposed() -> State {
    let mut blob = parablob::LazyBlob::from(&patterned(DType::F32, &[3, 5], 5));
    blob.set_strides(&[1, 3]).unwrap();
    State::from_root(blob)
}

/// Each step changes one more expert, so it leans on all the steps before.
fn experts(step: u64) -> State {
    state_of((0..56).map(|at| (at, Blob::from(vec![2 * at + u64::from(at < step); 128]))))
}

#[test]
fn what_release_1_1_wrote_opens_whole() {
    let open = |name: &str| parablob::open(fixture("release-1.1").join(name)).unwrap();
    assert_same(&everything(), &open("raw.pblob"));
    assert_same(&training_step(0, 40_001), &open("compressed.pblob"));
    assert_same(&transposed(), &open("strides.pblob"));
    assert_eq!(open("strides.pblob").blobs()[0].1.strides(), Some(&[1, 3][..]));

    let mirror = Store::open(fixture("release-1.1/mirror")).unwrap();
    (0..56).for_each(|step| assert_same(&experts(step), &mirror.open_step(step).unwrap()));
    assert!(mirror.verify().unwrap().is_whole());
    let root = std::fs::read(mirror.path().join("root-0000000056.pbroot")).unwrap();
    assert!(root.windows(11).any(|bytes| bytes == b"need-ranges"));
}

#[test]
fn a_step_that_has_no_counts_is_kept_as_the_last_finite_one() {
    let folder = copy_of("format-1-codecs");
    let store = Store::open(folder.path()).unwrap();
    let ruined = state_of([("dense", Blob::from(vec![bf16::NAN; 40_001]))]);
    for step in 3..6 {
        store.save(NewStep::new(step).retention(Retention::new().last(1)), &ruined).unwrap();
    }
    assert_eq!(crate::store::numbers(&store), [2, 5]);
}

#[test]
fn a_mirror_of_release_1_1_takes_a_copy_of_a_run_that_has_gone_on() {
    let [run, mirror] = [(); 2].map(|()| copy_of("release-1.1/mirror"));
    let source = Store::open(run.path()).unwrap();
    source.save(NewStep::new(56).retention(Retention::new().last(2)), &experts(56)).unwrap();
    assert_eq!(source.copy_to(mirror.path()).unwrap().steps, [55, 56]);
    Store::open(mirror.path()).unwrap().verify().unwrap();
}

/// The run saved 10, 20 and 30, went back to 10, and saved 15 with a NaN.
#[test]
fn a_store_with_steps_set_aside_and_counts_opens_whole_and_can_be_continued() {
    let folder = copy_of("format-1-branches");
    let store = Store::open(folder.path()).unwrap();
    let steps: Vec<_> = store.verify().unwrap().steps.into_iter().map(|(step, _)| step).collect();
    let flags: Vec<_> = steps.iter().map(|step| (step.step, step.set_aside)).collect();
    assert_eq!(flags, [(10, false), (15, false), (20, true), (30, true)]);
    assert_eq!(
        store.peek_step(30).unwrap().get::<Blob<f32>>("w").unwrap().to_vec().unwrap(),
        [30.0]
    );
    assert_eq!(store.resume().unwrap().unwrap().step.step, 15);
    assert!(store.prune(&Retention::new().last(1)).unwrap().pruned.is_empty());
    assert_eq!(store.prune(&Retention::new().last(1).keep_finite(false)).unwrap().pruned, [10]);
}

/// The run saved 10 to 50, went back to 30, saved 35, and was mirrored. Then it lost the file of
/// step 50, was repaired, and was mirrored again.
#[test]
fn a_store_and_a_mirror_of_release_2_0_open_whole_and_can_be_continued() {
    let step = |number: u64| {
        let frozen = Blob::from(Vec::from_iter((0..2048).map(|at| at as f32)));
        state_of([("frozen", frozen), ("w", Blob::from(vec![number as f32]))])
    };
    let expect = |folder: &Folder, expected: &[(u64, bool)]| {
        let store = Store::open(folder.path()).unwrap();
        let steps = store.verify().unwrap().steps;
        let found = Vec::from_iter(steps.iter().map(|(step, _)| (step.step, step.set_aside)));
        assert_eq!(found, expected);
        for &(number, _) in expected {
            assert_same(&step(number), &store.peek_step(number).unwrap());
        }
        store
    };
    let steps = [(10, false), (20, false), (30, false), (35, false), (40, true), (50, true)];
    let [run, mirror] = ["release-2.0/store", "release-2.0/mirror"].map(copy_of);
    expect(&mirror, &steps);

    // Steps 35 and 40 lean on the file of step 20, and by their lanes not on that of step 10.
    let source = expect(&run, &steps[..5]);
    assert_eq!(source.prune(&Retention::new().last(1)).unwrap().files, 2);
    expect(&run, &steps[3..5]);
    // The turns prove that the source dropped these. It lost step 50, which stays held.
    let copied = source.copy_to(mirror.path()).unwrap();
    assert_eq!((copied.dropped, copied.held), (vec![10, 20, 30], vec![50]));

    // The label of step 35 says which steps were set aside.
    let rootless = copy_of("release-2.0/mirror");
    for root in rootless.names().iter().filter(|name| name.starts_with("root")) {
        std::fs::remove_file(rootless.join(root)).unwrap();
    }
    parablob::Repair::new().run(rootless.path()).unwrap();
    expect(&rootless, &steps);
}
