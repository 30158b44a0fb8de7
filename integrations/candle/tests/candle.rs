//! Against candle's own files and its own optimizer.

use candle_core::{DType, Device, Device::Cpu, Module, Tensor, Var};
use candle_nn::{Optimizer, ParamsAdamW, VarBuilder, VarMap};
use parablob::{ErrorKind, Format, SaveOptions, State, Store};
use parablob_candle::*;

fn ramp(count: usize, start: f64) -> Tensor {
    Tensor::arange(0f32, count as f32, &Cpu).unwrap().affine(0.37, start).unwrap().sin().unwrap()
}

fn map_of<'a>(entries: impl IntoIterator<Item = (&'a str, Tensor)>) -> VarMap {
    let map = VarMap::new();
    for (name, tensor) in entries {
        map.data().lock().unwrap().insert(name.into(), Var::from_tensor(&tensor).unwrap());
    }
    map
}

fn tied(start: f64) -> VarMap {
    let variable = Var::from_tensor(&ramp(6, start)).unwrap().into_inner();
    map_of([("embed", variable.clone()), ("head", variable)])
}

fn are_same(a: &State, b: &State) -> bool {
    parablob::diff(a, b).unwrap().is_empty()
}

fn hold_the_same(a: &VarMap, b: &VarMap) -> bool {
    are_same(&state_of(a).unwrap(), &state_of(b).unwrap())
}

fn every_type(start: f64) -> VarMap {
    use DType::*;
    let values = ramp(700_000, start).affine(50.0, 50.0).unwrap().reshape((700, ())).unwrap();
    let typed = [U8, U32, I16, I32, I64, BF16, F16, F32, F64, F8E4M3]
        .map(|dtype| (dtype.as_str(), values.to_dtype(dtype).unwrap()));
    let odd = [
        ("scalar", Tensor::new(start, &Cpu).unwrap()),
        ("empty", Tensor::zeros((0, 3), F32, &Cpu).unwrap()),
    ];
    map_of(typed.into_iter().chain(odd))
}

#[test]
fn each_side_reads_what_the_other_wrote() {
    let folder = tempfile::tempdir().unwrap();
    let [theirs, ours, exported] =
        ["a.safetensors", "b.pblob", "c.safetensors"].map(|name| folder.path().join(name));
    let original = every_type(0.0);
    original.save(&theirs).unwrap();
    save(&original, &ours).unwrap();
    let from_ours = parablob::open(&ours).unwrap();
    for (name, blob) in parablob::open(&theirs).unwrap().blobs() {
        assert!(
            are_same(&State::from_root(blob.clone()), &from_ours.get(&name).unwrap()),
            "{name}"
        );
    }
    for path in [&theirs, &ours] {
        let target = every_type(1.0);
        assert!(!hold_the_same(&target, &original));
        load(&target, path).unwrap();
        assert!(hold_the_same(&target, &original));
    }
    SaveOptions::new().export(&from_ours, &exported, Format::Safetensors).unwrap();
    let mut target = every_type(1.0);
    target.load(&exported).unwrap();
    assert!(hold_the_same(&target, &original));
}

#[test]
fn views_are_saved_as_they_look() {
    let matrix = ramp(12, 0.0).reshape((3, 4)).unwrap();
    let column = matrix.narrow(1, 1, 1).unwrap().squeeze(1).unwrap();
    for view in [matrix.t().unwrap(), matrix.narrow(0, 1, 2).unwrap(), column] {
        let back = tensor_of(&blob_of(&view).unwrap(), &Device::Cpu).unwrap();
        let values = |tensor: &Tensor| tensor.flatten_all().unwrap().to_vec1::<f32>().unwrap();
        assert_eq!((back.dims(), values(&back)), (view.dims(), values(&view)));
    }
}

#[test]
fn a_tied_variable_is_stored_once_needs_one_name_and_refuses_two_values() {
    let state = state_of(&tied(0.0)).unwrap();
    assert!(state.blobs()[0].1.is_tied_to(state.blobs()[1].1));
    let sources = [
        map_of([("head", ramp(6, 0.0))]),
        map_of([("embed", ramp(6, 0.0)), ("head", ramp(6, 0.0))]),
    ];
    for source in sources {
        let target = tied(1.0);
        load_into(&state_of(&source).unwrap(), &target).unwrap();
        assert!(hold_the_same(&target, &tied(0.0)));
    }
    let untied = map_of([("embed", ramp(6, 2.0)), ("head", ramp(6, 3.0))]);
    let error = load_into(&state_of(&untied).unwrap(), &tied(1.0)).unwrap_err();
    assert_eq!((error.kind(), error.blob()), (ErrorKind::Mismatch, Some("head")));
}

#[test]
fn a_source_that_does_not_fit_changes_nothing() {
    let fresh = || map_of([("a", ramp(6, 0.0)), ("b", ramp(6, 0.0))]);
    let a = ("a", ramp(6, 1.0));
    let sources = [
        (vec![a.clone()], "b"),
        (vec![a.clone(), ("b", ramp(6, 1.0).reshape((2, 3)).unwrap())], "b"),
        (vec![a.clone(), ("b", ramp(6, 1.0).to_dtype(DType::F16).unwrap())], "b"),
        (vec![a.clone(), ("b", ramp(6, 1.0)), ("c", ramp(1, 0.0))], "c"),
    ];
    for (source, culprit) in sources {
        let target = fresh();
        let error = load_into(&state_of(&map_of(source)).unwrap(), &target).unwrap_err();
        assert_eq!((error.kind(), error.blob()), (ErrorKind::Mismatch, Some(culprit)));
        assert!(hold_the_same(&target, &fresh()));
    }
    let report =
        load_matching(&state_of(&map_of([a, ("c", ramp(1, 0.0))])).unwrap(), &fresh()).unwrap();
    assert_eq!((report.missing, report.unused), (vec!["b".to_owned()], vec!["c".to_owned()]));
}

#[test]
fn a_resume_passes_over_a_damaged_step_and_a_background_save_keeps_its_moment() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path()).unwrap();
    let mut variables = map_of([("w", ramp(100_000, 1.0))]);
    store.save_async(1, state_of(&variables).unwrap()).unwrap();
    variables.set_one("w", ramp(100_000, 2.0)).unwrap();
    store.save(2, &state_of(&variables).unwrap()).unwrap();
    let marker = ramp(4, 2.0).to_vec1::<f32>().unwrap();
    let marker: &[u8] = bytemuck::cast_slice(&marker);
    let mut folders = vec![folder.path().to_owned()];
    while let Some(path) = folders.pop() {
        if path.is_dir() {
            folders.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
            continue;
        }
        let mut bytes = std::fs::read(&path).unwrap();
        if let Some(at) = bytes.windows(marker.len()).position(|window| window == marker) {
            bytes[at] ^= 1;
            std::fs::write(&path, bytes).unwrap();
        }
    }
    let resumed = store.resume_with(|step| load_into(&step, &variables)).unwrap().unwrap();
    assert_eq!(resumed.step.step, 1);
    assert!(hold_the_same(&variables, &map_of([("w", ramp(100_000, 1.0))])));
}

#[test]
fn a_builder_follows_nested_names_and_converts() {
    let layer = state_of(&map_of([("weight", ramp(6, 0.0).reshape((2, 3)).unwrap())])).unwrap();
    let weights = var_builder(&State::from_iter([("fc", layer)]), DType::F64, &Cpu);
    assert!(weights.contains_tensor("fc.weight") && !weights.contains_tensor("fc"));
    let found = weights.pp("fc").get((2, 3), "weight").unwrap().flatten_all().unwrap();
    let expected = ramp(6, 0.0).to_dtype(DType::F64).unwrap();
    assert_eq!(found.to_vec1::<f64>().unwrap(), expected.to_vec1::<f64>().unwrap());
    assert!(weights.get((3, 2), "fc.weight").unwrap_err().to_string().contains("fc.weight"));
    assert!(weights.get(2, "fc.bias").unwrap_err().to_string().contains("fc.bias"));
}

fn layer(start: f64) -> VarMap {
    map_of([
        ("weight", ramp(64, start).reshape((8, 8)).unwrap()),
        ("bias", ramp(8, start)),
        ("idle", ramp(8, start)),
    ])
}

fn train(variables: &VarMap, optimizer: &mut impl Optimizer, steps: std::ops::Range<u32>) {
    let layer =
        candle_nn::linear(8, 8, VarBuilder::from_varmap(variables, DType::F32, &Cpu)).unwrap();
    for step in steps {
        let output = layer.forward(&ramp(32, step.into()).reshape((4, 8)).unwrap()).unwrap();
        optimizer.backward_step(&output.sqr().unwrap().mean_all().unwrap()).unwrap();
        optimizer.set_learning_rate(optimizer.learning_rate() * 0.9);
    }
}

#[test]
fn a_resumed_adamw_ends_with_the_bits_of_candles_own() {
    let params = ParamsAdamW { lr: 0.03, beta1: 0.8, ..Default::default() };
    let reference = layer(0.0);
    train(
        &reference,
        &mut candle_nn::AdamW::new(reference.all_vars(), params.clone()).unwrap(),
        0..20,
    );

    let before = layer(0.0);
    let mut optimizer = AdamW::new(before.all_vars(), params).unwrap();
    train(&before, &mut optimizer, 0..7);
    let saved = optimizer.state(&before).unwrap();
    assert_eq!(optimizer.state(&layer(0.0)).unwrap_err().kind(), ErrorKind::Missing);

    let after = layer(5.0);
    let mut optimizer = AdamW::new(after.all_vars(), ParamsAdamW::default()).unwrap();
    load_into(&state_of(&before).unwrap(), &after).unwrap();
    optimizer.restore(&saved, &after).unwrap();
    train(&after, &mut optimizer, 7..20);
    assert!(hold_the_same(&after, &reference));
}
