//! Steps that many writers save.

use std::ops::Range;

use parablob::{Blob, ErrorKind, LazyBlob, Retention, State, Store, StoreOptions, Value};
use rand::prelude::*;

use crate::support::*;

pub fn boxes_of(whole: &LazyBlob, boxes: &[Vec<Range<usize>>]) -> Value {
    let cut = |ranges: &Vec<Range<usize>>| {
        (
            ranges.iter().map(|range| range.start).collect::<Vec<_>>(),
            LazyBlob::from(&whole.read_box(ranges).unwrap()),
        )
    };
    Value::boxes(whole.shape(), boxes.iter().map(cut)).unwrap()
}

pub fn save_parts(store: &Store, step: u64, states: &[State]) -> Vec<Vec<u8>> {
    (0..states.len())
        .map(|rank| store.save_part(step, rank, states.len(), &states[rank]).unwrap())
        .collect()
}

fn matrix(rows: usize, columns: usize) -> LazyBlob {
    (&Blob::from_vec([rows, columns], weights(1, rows * columns)).unwrap()).into()
}

#[test]
fn uneven_row_shards_load_as_column_shards_and_whole() {
    let place = Place::new();
    let whole = matrix(10, 6);
    let store = Store::open(place.path()).unwrap();
    let shard =
        |rows: &Range<usize>| state_of([("w", boxes_of(&whole, &[vec![rows.clone(), 0..6]]))]);
    let mut receipts = save_parts(&store, 1, &[0..3, 3..9, 9..10, 10..10].each_ref().map(shard));
    receipts.reverse();
    assert_eq!(store.commit_parts(1, &receipts).unwrap().step.ranks, 4);
    let saved: LazyBlob = store.open_step(1).unwrap().get("w").unwrap();
    for columns in [0..2, 2..4, 4..6, 0..6] {
        let read = |blob: &LazyBlob| {
            blob.read_box(&[0..10, columns.clone()]).unwrap().cpu_data().unwrap().to_vec()
        };
        assert_eq!(read(&saved), read(&whole));
    }
    for (rows, words) in
        [([0..4, 5..10], "uncovered"), ([0..6, 5..10], "overlap"), ([0..6, 5..9], "overlap")]
    {
        let receipts = save_parts(&store, 2, &rows.each_ref().map(shard));
        assert_fails(store.commit_parts(2, &receipts), ErrorKind::Mismatch, &["\"w\"", words]);
    }
    assert_eq!(crate::store::numbers(&store), [1]);
}

#[test]
fn any_tiling_reads_back_as_any_box() {
    let place = Place::new();
    let mut random = StdRng::seed_from_u64(1);
    for step in 0..8 {
        let store =
            StoreOptions::new().compress(step % 2 == 0).delta(true).open(place.path()).unwrap();
        let shape = [
            random.random_range(1..40),
            random.random_range(1..300),
            2 * random.random_range(1..100),
        ];
        let whole = LazyBlob::from(&patterned(
            [parablob::DType::F32, parablob::DType::F4][step as usize / 4],
            &shape,
            step,
        ));
        let mut boxes = vec![shape.iter().map(|&dim| 0..dim).collect::<Vec<_>>()];
        for _ in 0..7 {
            let at = random.random_range(0..boxes.len());
            let axis = random.random_range(0..3);
            let mut other = boxes[at].clone();
            let range = boxes[at][axis].clone();
            let cut = (random.random_range(range.start..=range.end) & !1).max(range.start);
            (boxes[at][axis].end, other[axis].start) = (cut, cut);
            boxes.push(other);
        }
        let states: Vec<_> =
            boxes.chunks(3).map(|own| state_of([("w", boxes_of(&whole, own))])).collect();
        store.commit_parts(step, &save_parts(&store, step, &states)).unwrap();
        let saved = store.resume().unwrap().unwrap().state;
        assert_same(&state_of([("w", whole.clone())]), &saved);
        let ranges = shape.map(|dim| (random.random_range(0..=dim / 2) & !1)..dim);
        let read = |blob: &LazyBlob| blob.read_box(&ranges).unwrap().cpu_data().unwrap().to_vec();
        assert!(read(&saved.get("w").unwrap()) == read(&whole));
    }
}

#[test]
fn trees_are_joined_and_shared_values_must_agree() {
    let place = Place::new();
    let store = Store::open(place.path()).unwrap();
    store.commit_parts(1, &save_parts(&store, 1, &[everything(), everything()])).unwrap();
    assert_same(&everything(), &store.open_step(1).unwrap());

    let rng = |rank: u8| Value::from(Blob::from(vec![rank; 8]));
    let unmarked = [0, 1].map(|rank| state_of([("extra", state_of([("rng", rng(rank))]))]));
    assert_fails(
        store.commit_parts(2, &save_parts(&store, 2, &unmarked)),
        ErrorKind::Mismatch,
        &["extra.rng", "rank 1"],
    );
    let marked = [0, 1].map(|rank| {
        state_of([
            ("rng".into(), Value::of_this_rank(rng(rank))),
            (format!("stage{rank}"), rank.into()),
        ])
    });
    store.commit_parts(2, &save_parts(&store, 2, &marked)).unwrap();
    let joined = state_of([
        ("rng", Value::PerRank(vec![rng(0), rng(1)])),
        ("stage0", 0.into()),
        ("stage1", 1.into()),
    ]);
    assert_same(&joined, &store.open_step(2).unwrap());
    let one_sided = [marked[0].clone(), State::new()];
    assert_fails(
        store.commit_parts(3, &save_parts(&store, 3, &one_sided)),
        ErrorKind::Mismatch,
        &["\"rng\"", "rank 1"],
    );
}

#[test]
fn wrong_receipts_are_refused() {
    let place = Place::new();
    let store = Store::open(place.path()).unwrap();
    let [a, b, c] = &save_parts(&store, 1, &[State::new(), State::new(), State::new()])[..] else {
        panic!()
    };
    assert_fails(store.commit_parts(1, &[a, c]), ErrorKind::Mismatch, &["rank 1 is missing"]);
    assert_fails(store.commit_parts(1, &[a, b]), ErrorKind::Mismatch, &["rank 2 is missing"]);
    assert_fails(store.commit_parts(1, &[a, b, b, c]), ErrorKind::Mismatch, &["two receipts"]);
    assert_fails(store.commit_parts(2, &[a, b, c]), ErrorKind::Mismatch, &["step 1"]);
    for at in 0..c.len() {
        assert!(store.commit_parts(1, &[&a[..], b, &c[..at]]).is_err());
    }
    store.commit_parts(1, &[a, b, c]).unwrap();
}

#[test]
fn each_writer_reuses_its_own_chunks_while_their_step_lives() {
    let place = Place::new();
    let whole = matrix(100, 1000);
    let store = StoreOptions::new().retention(Retention::new().last(1)).open(place.path()).unwrap();
    let states = [0..50, 50..100].map(|rows| {
        let shard = boxes_of(&whole, &[vec![rows, 0..1000]]);
        state_of([("w", shard.clone()), ("tied", shard)])
    });
    let added = [1, 2, 3].map(|step| {
        store.commit_parts(step, &save_parts(&store, step, &states)).unwrap().step.added_bytes
    });
    assert!(added[0] < 410_000 && added[2] < 2000, "{added:?}");
    assert_same(
        &state_of([("w", whole.clone()), ("tied", whole)]),
        &store.resume().unwrap().unwrap().state,
    );
    let late = save_parts(&store, 5, &states);
    store.save(4, &State::new()).unwrap();
    assert_fails(store.commit_parts(5, &late), ErrorKind::Missing, &["save them again"]);
}

#[test]
fn replicas_are_compared_where_their_table_leaves_the_index() {
    let folder = Folder::new();
    let store = Store::open(folder.path()).unwrap();
    let mut values = Blob::<u8>::zeros([260 * MIB]).unwrap();
    let save = |rank, values: &Blob<u8>, padding: usize| {
        // What comes before it differs, and so do the offsets in its table.
        let own = Value::of_this_rank(Blob::from(vec![0u8; padding]));
        store.save_part(1, rank, 2, &state_of([("own", own), ("w", values.into())])).unwrap()
    };
    let [first, same] = [save(0, &values, 1), save(1, &values, 9000)];
    values.mutable_cpu_data().unwrap()[259 * MIB] = 1;
    let other = save(1, &values, 1);
    assert_fails(store.commit_parts(1, &[&first, &other]), ErrorKind::Mismatch, &["\"w\""]);
    store.commit_parts(1, &[first, same]).unwrap();
}

#[test]
fn the_parts_of_a_failed_save_can_be_discarded_and_those_of_a_step_cannot() {
    let folder = Folder::new();
    let store = Store::open(folder.path()).unwrap();
    let [kept, failed] = [1, 1].map(|step| save_parts(&store, step, &[everything(), everything()]));
    store.commit_parts(1, &kept).unwrap();
    assert_fails(store.commit_parts(1, &failed), ErrorKind::AlreadyExists, &[]);
    store.discard_parts(&[kept, failed].concat()).unwrap();
    assert_eq!(folder.names().iter().filter(|name| name.starts_with("part")).count(), 2);
    assert!(store.verify().unwrap().is_whole());
}
