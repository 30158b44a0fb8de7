//! The load plan, and parts that share their replicas.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use parablob::{
    AnyBlob, Blob, DType, ErrorKind, LoadPlan, Part, Result, Staging, State, Store, Target, Value,
    WarningKind, f16,
};

fn state_of<T: parablob::Element>(values: Vec<T>) -> State {
    State::from_iter([("w", Blob::from(values))])
}

fn cast_into<T: parablob::Element>(state: &State) -> Result<Vec<T>> {
    let mut values = vec![T::default(); state.blobs()[0].1.count()];
    let mut plan = LoadPlan::new(state);
    plan.allow_casts(true);
    plan.fill("w", &mut values)?;
    plan.run()?;
    drop(plan);
    Ok(values)
}

#[test]
fn a_cast_to_an_integer_is_exact_or_fails() {
    let large = (1 << 62) + 1;
    assert_eq!(cast_into::<u64>(&state_of(vec![0i64, large])).unwrap(), [0, large as u64]);
    assert_eq!(cast_into::<i8>(&state_of(vec![-128f32, 127.0])).unwrap(), [-128, 127]);
    assert_eq!(cast_into::<f32>(&state_of(vec![true, false])).unwrap(), [1.0, 0.0]);
    let many = Vec::from_iter(0..10_000i32);
    assert_eq!(cast_into::<i16>(&state_of(many)).unwrap(), Vec::from_iter(0..10_000));
    for lossy in [0.5, 128.0, f32::NAN, f32::INFINITY] {
        let error = cast_into::<i8>(&state_of(vec![lossy])).unwrap_err();
        assert_eq!((error.kind(), error.blob()), (ErrorKind::Mismatch, Some("w")), "{lossy}");
    }
}

#[test]
fn a_cast_warns_of_overflow_and_refuses_a_quantized_weight_without_its_scale() {
    let mut halves = vec![f16::ZERO];
    let mut plan = LoadPlan::new(&state_of(vec![1e9f32]));
    plan.allow_casts(true);
    plan.fill("w", &mut halves).unwrap();
    plan.run().unwrap();
    assert_eq!(plan.warnings()[0].kind(), WarningKind::Cast);

    let mut saved = State::new();
    saved.insert("fc.weight", Blob::from_vec([1, 2], vec![1i8, 2]).unwrap()).unwrap();
    saved.insert("fc.weight_scale", Blob::from(vec![0.5f32])).unwrap();
    let (mut weight, mut scale) = (vec![0f32; 2], vec![0f32]);
    let mut plan = LoadPlan::new(&saved);
    plan.allow_casts(true);
    plan.fill("fc.weight", &mut weight).unwrap();
    assert_eq!(plan.report().unwrap_err().blob(), Some("fc.weight"));
    plan.fill("fc.weight_scale", &mut scale).unwrap();
    assert!(plan.report().unwrap().unused.is_empty());
}

#[test]
fn a_container_follows_its_renamed_leaves_and_what_is_taken_is_not_left() {
    let extra = State::from_iter([("a", 1), ("b", 2)]);
    let old = State::from_iter([("extra", Value::from(extra)), ("epoch", 3.into())]);
    let mut plan = LoadPlan::new(&State::from_iter([("old", old)]));
    plan.rename(|name| Ok(Some(name.replace("old.", "new.")))).unwrap();
    assert!(matches!(plan.take(Some("new.extra")).unwrap(), Some(Value::Map(_))));
    assert!(plan.take(Some("old.extra")).unwrap().is_none());
    assert_eq!(plan.unused_values(), ["new.epoch"]);
    assert_eq!(plan.report().unwrap().missing, ["old.extra"]);
}

/// Keeps what it is given, and the size of the largest window.
#[derive(Clone, Default)]
struct Recorder {
    seen: Arc<Mutex<(Vec<u8>, usize)>>,
    window: Option<Arc<AnyBlob>>,
}

impl Staging for Recorder {
    fn stage(&mut self, bytes: Range<usize>, _: bool) -> Result<AnyBlob> {
        assert_eq!(bytes.start, self.seen.lock().unwrap().0.len());
        let window = AnyBlob::from(Blob::<u8>::zeros([bytes.len()])?);
        assert!(self.window.replace(window.alias().into()).is_none());
        Ok(window)
    }

    fn transfer(&mut self) -> Result<()> {
        let (window, (bytes, largest)) =
            (self.window.take().unwrap(), &mut *self.seen.lock().unwrap());
        bytes.extend_from_slice(&window.cpu_data()?);
        *largest = window.size().max(*largest);
        Ok(())
    }
}

#[test]
fn a_staged_target_is_filled_in_windows_and_may_not_overlap_another_with_other_values() {
    let values: Vec<u8> = (0..251).collect::<Vec<_>>().repeat(70_000);
    let recorder = Recorder::default();
    let target = Target::staged(DType::U8, &[values.len()], 1, None, recorder.clone()).unwrap();
    state_of(values.clone()).load_into([("w", target)]).unwrap();
    assert!(*recorder.seen.lock().unwrap() == (values, 16 << 20));

    let saved =
        State::from_iter([("a", Blob::from(vec![1u8, 2])), ("b", Blob::from(vec![3u8, 4]))]);
    let load = |second| {
        let at = |identity, address| {
            Target::staged(DType::U8, &[2], identity, Some(address), Recorder::default()).unwrap()
        };
        saved.load_into([("a", at(1, (1, 100))), ("b", at(2, second))])
    };
    assert_eq!(load((1, 101)).unwrap_err().kind(), ErrorKind::Mismatch);
    load((2, 101)).unwrap();
}

#[test]
fn writers_share_their_replicas_and_compare_them_at_any_size() {
    let save = |odd_value: f32| -> Result<u64> {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path())?;
        let parts = [0.0, odd_value].map(|last| {
            let ones = Blob::from(vec![1f32; 300_000]);
            let other = Blob::from([vec![2.0; 299_999], vec![last]].concat());
            Part::from(State::from_iter([("a", &ones), ("tied", &ones), ("b", &other)]))
        });
        let shares = Part::divide(&[parts[0].offer()?, parts[1].offer()?])?;
        let (mut receipts, mut hashes) = (Vec::new(), Vec::new());
        for (rank, part) in parts.iter().enumerate() {
            let (state, hashed) = part.trim(&shares[rank])?;
            receipts.push(store.save_part(1, rank, 2, &state)?);
            hashes.push(hashed);
        }
        Part::compare(&hashes)?;
        let added = store.commit_parts(1, &receipts)?.step.added_bytes;
        let step = store.open_step(1)?;
        assert!(step.blobs()[0].1.is_tied_to(step.blobs()[1].1));
        assert_eq!(step.get::<Blob<f32>>("b")?.sum()?, 599_998.0);
        Ok(added)
    };
    assert!(save(0.0).unwrap() < 2_500_000);
    let error = save(1.0).unwrap_err();
    assert_eq!((error.kind(), error.blob()), (ErrorKind::Mismatch, Some("b")));
}
