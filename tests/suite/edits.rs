//! Edits that keep a state's tree and its ties.

use parablob::{Blob, DType, ErrorKind, LazyBlob, State, Value};

use crate::support::*;

fn nested() -> State {
    let w = Blob::from(vec![1f32, 2.0]);
    let model = state_of([("module.embed", &w), ("module.head", &w)]);
    state_of([("model", Value::from(model)), ("rates", vec![1, 2, 3].into())])
}

fn is_tied(state: &State) -> bool {
    state.blobs()[0].1.is_tied_to(state.blobs()[1].1)
}

#[test]
fn renaming_keys_keeps_the_tree_and_the_ties() {
    let renamed = nested().rename_keys(|_, key| key.replace("module.", "")).unwrap();
    assert_eq!(renamed.get_at::<Vec<f32>>(["model", "head"]).unwrap(), [1.0, 2.0]);
    assert!(is_tied(&renamed) && renamed.get::<Vec<u8>>("rates").unwrap() == [1, 2, 3]);
    let merged = nested().rename_keys(|map, key| if map == "model" { "w" } else { key }.into());
    assert_fails(merged, ErrorKind::AlreadyExists, &["model.w"]);
}

#[test]
fn mapping_blobs_changes_each_storage_once() {
    let mut seen = Vec::new();
    let mapped = nested().map_blobs(|name, blob| {
        seen.push(name.to_owned());
        LazyBlob::from_fn(blob.shape(), |_, values: &mut [u8]| {
            values.fill(7);
            Ok(())
        })
    });
    let mapped = mapped.unwrap();
    assert_eq!(seen, ["model.module.embed"]);
    assert!(is_tied(&mapped) && mapped.blobs()[1].1.dtype() == DType::U8);
    assert_eq!(mapped.get_at::<Vec<u8>>(["model", "module.head"]).unwrap(), [7, 7]);
}

#[test]
fn replacing_and_removing_leave_the_other_names_as_they_were() {
    let mut state = nested();
    assert_eq!(state.remove("rates.1").unwrap().to_string(), "2");
    state.replace("rates.0", 9).unwrap();
    assert_eq!(state.get::<Vec<Option<u8>>>("rates").unwrap(), [Some(9), None, Some(3)]);
    state.remove("model.module.embed").unwrap();
    assert_eq!(state.blobs().len(), 1);
    assert_fails(state.replace("model.module.embed", 1), ErrorKind::Missing, &["embed"]);
}
