//! Memory that the trainer owns, and values that it computes.

use parablob::{Blob, Error, ErrorKind, Format, LazyBlob, SaveOptions, State, Store, lend};

use crate::support::*;

#[test]
fn slices_are_saved_with_their_ties_and_loaded_in_place() {
    let values = weights(1, 600_000);
    let bytes = lend(|lender| {
        let whole = lender.blob([600, 1000], &values).unwrap();
        let tied = lender.blob([600_000], &values).unwrap();
        let start = lender.blob([3], &values[..3]).unwrap();
        assert_fails(lender.blob([4], &values), ErrorKind::Mismatch, &["600000"]);
        encoded(&state_of([("w", whole), ("tied", tied), ("start", start)]), &SaveOptions::new())
    });
    assert!(bytes.len() < 2_500_000);
    let file = opened(&bytes).unwrap();
    let mut whole = vec![0f32; values.len()];
    let mut start = [0f32; 3];
    file.load_into([("w", &mut whole[..]), ("start", &mut start[..])]).unwrap();
    assert!(whole == values && start == values[..3]);
    assert_fails(file.load_into([("w", &mut start[..])]), ErrorKind::Mismatch, &["w", "3"]);
    assert_fails(file.load_into([("start", &mut [0u32; 3][..])]), ErrorKind::Mismatch, &["u32"]);
}

#[test]
fn a_loan_ends_with_its_call_but_a_snapshot_or_a_background_save_does_not() {
    let folder = Folder::new();
    let store = Store::open(folder.path()).unwrap();
    let mut values = vec![1f32; 1000];
    let (escaped, snapshot) = lend(|lender| {
        let state = state_of([("w", lender.blob([1000], &values).unwrap())]);
        drop(store.save_async(1, &state).unwrap());
        (state.clone(), state.snapshot().unwrap())
    });
    values.fill(2.0);
    drop(values);
    store.wait().unwrap();
    assert_fails(escaped.get::<Blob<f32>>("w"), ErrorKind::InvalidInput, &["w", "lent"]);
    assert_eq!(snapshot.get::<Vec<f32>>("w").unwrap(), [1.0; 1000]);
    assert_eq!(store.open_step(1).unwrap().get::<Vec<f32>>("w").unwrap(), [1.0; 1000]);
}

fn ramp(shape: &[usize]) -> State {
    let fill = |first: usize, values: &mut [u32]| {
        values.iter_mut().zip(first as u32..).for_each(|(value, at)| *value = at);
        Ok(())
    };
    state_of([("ramp", LazyBlob::from_fn(shape, fill).unwrap())])
}

#[test]
fn a_computed_blob_goes_to_any_sink() {
    let folder = Folder::new();
    let state = ramp(&[7, 90_001]);
    let expected: Vec<u32> = (0..7 * 90_001).collect();
    let store = Store::open(folder.join("store")).unwrap();
    store.save(1, &state).unwrap();
    SaveOptions::new().export(&state, folder.join("a.safetensors"), Format::Safetensors).unwrap();
    folder.save("a.pblob", &state);
    for name in ["store@1", "a.safetensors", "a.pblob"] {
        let file = parablob::open(folder.join(name)).unwrap();
        assert!(file.get::<Vec<u32>>("ramp").unwrap() == expected, "{name}");
    }
}

#[test]
fn a_function_that_fails_fails_the_save_and_leaves_no_file() {
    let folder = Folder::new();
    let fail = |_, _: &mut [u8]| Err(Error::new(ErrorKind::Busy, "not now"));
    let state = state_of([("w", LazyBlob::from_fn([9], fail).unwrap())]);
    assert_fails(parablob::save(&state, folder.join("a")), ErrorKind::Busy, &["w", "not now"]);
    assert!(folder.names().is_empty());
}

#[test]
#[cfg(target_os = "linux")]
fn neither_a_loan_nor_a_load_into_a_slice_makes_a_second_copy() {
    alone(|| {
        let folder = Folder::new();
        let mut values = vec![1u8; 160 << 20];
        let before = peak_memory();
        let path = folder.join("a");
        lend(|lender| {
            let state = state_of([("w", lender.blob([values.len()], &values).unwrap())]);
            SaveOptions::new().threads(2).save(&state, &path).unwrap();
        });
        parablob::open(path).unwrap().load_into([("w", &mut values)]).unwrap();
        assert!(peak_memory() - before < 64 << 20);
    });
}
