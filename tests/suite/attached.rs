//! A state or a graph follows the blob that it was given, or gives an error.

use parablob::exec::{Add, Executor, Graph};
use parablob::{Blob, Context::Cpu, ErrorKind, ResourceManager, SaveOptions, State, Store};
use rand::prelude::*;

use crate::support::*;

fn blob(values: &[f32]) -> Blob<f32> {
    Blob::from(values.to_vec())
}

fn saved(state: &State) -> Blob<f32> {
    opened(&encoded(state, &SaveOptions::new())).unwrap().get("w").unwrap()
}

fn doubler(x: &Blob<f32>) -> Executor {
    let mut graph = Graph::new();
    graph.variable("x", x).node(Add, Cpu, &["x", "x"], &["y"]).output("y");
    Executor::new(graph, &ResourceManager::new(0)).unwrap()
}

#[test]
fn a_state_follows_a_swap_a_share_new_values_and_a_version() {
    let mut w = blob(&[1.0, 2.0]);
    let state = state_of([("w", &w)]);
    w.swap(&mut blob(&[3.0, 4.0])).unwrap();
    w.set_version(5);
    assert_eq!(
        (saved(&state).to_vec().unwrap(), saved(&state).version()),
        (vec![3.0, 4.0], Some(5))
    );
    w.share_data(&blob(&[5.0, 6.0])).unwrap();
    assert_eq!(saved(&state).to_vec().unwrap(), [5.0, 6.0]);
    w.set_cpu_data(vec![7.0, 8.0]).unwrap();
    drop(w);
    assert_eq!(saved(&state).to_vec().unwrap(), [7.0, 8.0]);
}

#[test]
fn ties_are_those_of_the_moment_of_the_save() {
    let mut a = blob(&[1.0]);
    let mut b = blob(&[2.0]);
    let state = state_of([("a", &a), ("b", &b)]);
    let is_tied = || {
        let file = opened(&encoded(&state, &SaveOptions::new())).unwrap();
        file.blobs()[0].1.is_tied_to(file.blobs()[1].1)
    };
    b.share_data(&a).unwrap();
    assert!(is_tied());
    a.swap(&mut blob(&[3.0])).unwrap();
    assert!(!is_tied());
}

#[test]
fn a_state_refuses_a_blob_that_has_another_shape_now() {
    let folder = Folder::new();
    for shape in [[2, 1], [3, 3], [1, 1]] {
        let mut w = Blob::<f32>::zeros([1, 2]).unwrap();
        let state = state_of([("w", &w)]);
        w.reshape(shape).unwrap();
        assert_fails(
            parablob::save(&state, folder.join("a")),
            ErrorKind::Mismatch,
            &["w", "f32[1, 2]"],
        );
        assert_fails(state.get::<Blob<f32>>("w"), ErrorKind::Mismatch, &["w"]);
        assert_fails(state.snapshot(), ErrorKind::Mismatch, &["w"]);
    }
    assert!(folder.names().is_empty());
}

#[test]
fn a_snapshot_and_a_background_save_do_not_follow() {
    let folder = Folder::new();
    let store = Store::open(folder.path()).unwrap();
    let mut w = blob(&[1.0, 2.0]);
    let state = state_of([("w", &w)]);
    let snapshot = state.snapshot().unwrap();
    let pending = store.save_async(1, &state).unwrap();
    w.fill(0.0).unwrap();
    w.swap(&mut blob(&[3.0, 4.0])).unwrap();
    w.set_version(5);
    pending.wait().unwrap();
    for kept in [saved(&snapshot), store.open_step(1).unwrap().get("w").unwrap()] {
        assert_eq!((kept.to_vec().unwrap(), kept.version()), (vec![1.0, 2.0], None));
    }
}

#[test]
fn a_graph_computes_on_its_variable_as_it_is_and_a_kept_output_is_current_or_an_error() {
    let mut random = StdRng::seed_from_u64(1);
    let mut x = blob(&[1.0, 2.0]);
    let mut executor = doubler(&x);
    let mut kept = Vec::<Blob<f32>>::new();
    for round in 0..300 {
        let mut next = Blob::from(weights(round, x.count()));
        match random.random_range(0..5) {
            0 => x.swap(&mut next).unwrap(),
            1 => x.share_data(&next).unwrap(),
            2 => x.set_cpu_data(next.into_vec().unwrap()).unwrap(),
            3 => x.reshape([random.random_range(1..4)]).unwrap(),
            _ => x.reshape_and_copy_from(&Blob::from(weights(round, 3))).unwrap(),
        }
        executor.run().unwrap();
        let expected: Vec<_> = x.to_vec().unwrap().iter().map(|value| value + value).collect();
        kept.push(executor.output("y").unwrap());
        for output in &kept[kept.len().saturating_sub(6)..] {
            match output.shape() == x.shape() {
                true => assert_eq!(output.to_vec().unwrap(), expected, "round {round}"),
                false => drop(assert_fails(output.to_vec(), ErrorKind::Mismatch, &["output"])),
            }
        }
    }
}

#[test]
fn an_output_can_be_swapped_in_as_the_next_input() {
    let mut x = blob(&[1.0]);
    let mut executor = doubler(&x);
    for expected in [2.0, 4.0, 8.0] {
        executor.run().unwrap();
        x.swap(&mut executor.output("y").unwrap()).unwrap();
        assert_eq!(x.to_vec().unwrap(), [expected]);
    }
}
