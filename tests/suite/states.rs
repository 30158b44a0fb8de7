//! Names, typed values, `load_into`, statistics and differences.

use parablob::{AnyBlob, Blob, Change, DType, ErrorKind, Int, LazyBlob, SaveOptions, State, Value};

use crate::support::*;

fn stored(state: &State) -> State {
    opened(&encoded(state, &SaveOptions::new())).unwrap().into_state()
}

#[test]
fn values_come_by_flat_name_and_are_never_cast() {
    let state = stored(&everything());
    assert_eq!(state.get::<u128>("ints.2").unwrap(), u128::MAX);
    assert_eq!(state.get::<Vec<u8>>("tuple").unwrap(), [1, 2]);
    assert_eq!(state.get::<usize>("keys.(1,a)").unwrap(), 6);
    assert_eq!(state.get::<Option<bool>>("null").unwrap(), None);
    assert_eq!(state.get::<State>("types").unwrap().get::<AnyBlob>("f4").unwrap().size(), 4);
    assert_fails(state.get::<u64>("ints.2"), ErrorKind::Mismatch, &["ints.2", "does not fit"]);
    assert_fails(state.get::<f64>("ints.0"), ErrorKind::Mismatch, &["a float", "an integer"]);
    assert_fails(
        state.get::<Blob<f64>>("fc.weight"),
        ErrorKind::Mismatch,
        &["fc.weight", "f64", "f32"],
    );
    assert_fails(state.get::<bool>("absent"), ErrorKind::Missing, &["absent"]);
}

#[test]
fn repeated_keys_and_ambiguous_names_are_errors() {
    let inner = state_of([("a.b", Value::from(1)), ("a", state_of([("b", 2)]).into())]);
    let mut state = state_of([("in", inner)]);
    assert_fails(state.insert("in", 3), ErrorKind::AlreadyExists, &["\"in\""]);
    assert_fails(state.get::<i32>("in.a.b"), ErrorKind::InvalidInput, &["2 values", "get_at"]);
    assert_eq!(state.get_at::<i32>(["in", "a", "b"]).unwrap(), 2);
}

#[test]
fn integers_of_any_size_keep_their_value() {
    for value in [
        0,
        -1,
        127,
        128,
        -129,
        i128::from(i64::MAX) + 1,
        i128::from(i64::MIN) - 1,
        i128::MIN,
        i128::MAX,
    ] {
        let int = Int::from(value);
        assert_eq!((int.to(), int.to_string()), (Some(value), value.to_string()));
        assert_eq!(Int::from_le_bytes(&value.to_le_bytes()), int);
    }
    assert_eq!(
        Int::from_le_bytes(&[&[0; 17][..], &[0xff]].concat()).to_string(),
        format!("-0x01{}", "00".repeat(17))
    );
}

#[test]
fn load_into_checks_everything_before_it_writes() {
    let mut saved = Blob::from(vec![1.0f32, 2.0]);
    saved.set_version(4);
    let file = stored(&state_of([("a", &saved), ("b", &Blob::from(vec![3.0f32]))]));
    let mut a = Blob::from(vec![9.0f32; 2]);
    let mut b = Blob::from(vec![9.0f32]);
    let mut c = Blob::from(vec![9.0f32; 3]);
    assert_fails(file.load_into([("a", &mut a)]), ErrorKind::Mismatch, &["not loaded: \"b\""]);
    assert_fails(
        file.load_into([("a", &mut a), ("b", &mut b), ("c", &mut c)]),
        ErrorKind::Mismatch,
        &["missing from the state: \"c\""],
    );
    assert_fails(
        file.load_matching([("a", &mut a), ("b", &mut c)]),
        ErrorKind::Mismatch,
        &["\"b\"", "f32[3]", "f32[1]"],
    );
    assert_eq!(a.to_vec().unwrap(), [9.0; 2]);

    let alias = a.alias();
    let report = file.load_matching([("a", &mut a), ("c", &mut c)]).unwrap();
    assert_eq!((report.missing, report.unused), (vec!["c".to_owned()], vec!["b".to_owned()]));
    assert_eq!((alias.to_vec().unwrap(), a.version()), (vec![1.0, 2.0], Some(4)));
}

#[test]
fn tied_targets_need_equal_values() {
    let mut a = Blob::from(vec![0]);
    let mut b = a.alias();
    let file = |values: [i32; 2]| {
        stored(&state_of(["a", "b"].into_iter().zip(values.map(|value| Blob::from(vec![value])))))
    };
    assert_fails(
        file([1, 2]).load_into([("a", &mut a), ("b", &mut b)]),
        ErrorKind::Mismatch,
        &["tied"],
    );
    file([3, 3]).load_into([("a", &mut a), ("b", &mut b)]).unwrap();
    assert_eq!(b.to_vec().unwrap(), [3]);
}

#[test]
fn statistics_pass_over_what_is_not_finite() {
    let stats =
        LazyBlob::from(&Blob::from(vec![1.0f32, f32::NAN, 3.0, f32::NEG_INFINITY, 3.0, 1.0]))
            .stats()
            .unwrap();
    assert_eq!(
        (stats.min, stats.max, stats.mean, stats.deviation, stats.nans, stats.infinities),
        (1.0, 3.0, 2.0, 1.0, 1, 1)
    );
    assert_eq!((stats.histogram[0], stats.histogram[15], stats.histogram.iter().sum()), (2, 2, 4));
    let far = LazyBlob::from(&Blob::from([1e15, 1e15 + 2.0].repeat(400_000))).stats().unwrap();
    assert_eq!((far.mean, far.deviation), (1e15 + 1.0, 1.0));
    assert!(LazyBlob::from(&Blob::<f32>::default()).stats().unwrap().mean.is_nan());
}

#[test]
fn small_floats_have_their_standard_ranges() {
    let all: Vec<u8> = (0..=255).collect();
    let expected = [
        (DType::F8E4M3, 448.0, 2, 0),
        (DType::F8E5M2, 57344.0, 6, 2),
        (DType::F8E4M3Fnuz, 240.0, 1, 0),
        (DType::F8E5M2Fnuz, 57344.0, 1, 0),
        (DType::F8E8M0, 2f64.powi(127), 1, 0),
    ];
    for (dtype, max, nans, infinities) in expected {
        let stats =
            LazyBlob::from(&AnyBlob::from_bytes(dtype, [256], &all).unwrap()).stats().unwrap();
        assert_eq!((stats.max, stats.nans, stats.infinities), (max, nans, infinities), "{dtype}");
    }
    for (dtype, max) in [(DType::F4, 6.0), (DType::F6E2M3, 7.5), (DType::F6E3M2, 28.0)] {
        let stats = LazyBlob::from(
            &AnyBlob::from_bytes(dtype, [255 * 8 / dtype.bits()], &all[1..]).unwrap(),
        )
        .stats()
        .unwrap();
        assert_eq!((stats.min, stats.max), (-max, max), "{dtype}");
    }
}

#[test]
fn diff_names_each_change_and_its_size() {
    assert!(parablob::diff(&everything(), &stored(&everything())).unwrap().is_empty());
    let blob = |values: &[i64]| Value::from(Blob::from(values.to_vec()));
    let a = state_of([
        ("w", blob(&[i64::MAX, 0, 0, 5])),
        ("shape", blob(&[1])),
        ("gone", blob(&[])),
        ("zero", 0.0.into()),
    ]);
    let b = state_of([
        ("w", blob(&[i64::MAX - 1, 0, 0, 2])),
        ("shape", blob(&[1, 1])),
        ("zero", (-0.0).into()),
    ]);
    let found: Vec<_> = parablob::diff(&a, &b)
        .unwrap()
        .into_iter()
        .map(|found| (found.name, found.change))
        .collect();
    assert!(
        matches!(found[0].1, Change::Elements { count: 2, max: 3.0, mean: 1.0, .. }),
        "{found:?}"
    );
    assert_eq!(
        found[1..],
        [
            ("shape".into(), Change::Form),
            ("gone".into(), Change::Presence),
            ("zero".into(), Change::Value)
        ]
    );
}
