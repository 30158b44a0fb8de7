//! A step as the folder that transformers opens.

use std::fs;

use parablob::{Blob, DType, ErrorKind, SaveOptions, State, Value, bf16};

use crate::support::*;

/// A step as our Trainer saves it.
fn step(weights: State, files: &[(&str, &str)]) -> State {
    let names =
        weights.blobs().into_iter().map(|(name, _)| (name.clone(), format!("model.{name}")));
    let names = state_of([("model.safetensors", state_of(names))]);
    let files = files.iter().map(|(name, text)| (*name, Blob::from(text.as_bytes().to_vec())));
    state_of([("model", weights), ("files", state_of(files)), ("weights", names)])
}

fn single() -> Value {
    Blob::from(vec![8.001f32; 4]).into()
}

fn types_in(folder: &Folder) -> Vec<DType> {
    let weights = parablob::open(folder.join("out")).unwrap();
    weights.blobs().iter().map(|(_, blob)| blob.dtype()).collect()
}

#[test]
fn a_cast_changes_the_types_in_the_config_and_nothing_else() {
    let folder = Folder::new();
    let config = r#"{"z":"\"dtype\": \"float32\"","dtype":"float32","limit":[0.0,Infinity],
        "text_config":{"torch_dtype" : "float16"},"huge":1000000000000000019884624838656,
        "quantization_config":{"dtype":"float32"}}"#;
    let step = step(state_of([("w", single())]), &[("config.json", config), ("sub/a.txt", "a")]);
    let step = parablob::open(folder.save("step.pblob", &step)).unwrap();
    let warnings =
        step.write_model_folder(folder.join("out"), Some(DType::BF16), None, &SaveOptions::new());
    assert!(warnings.unwrap().is_empty());
    assert_eq!(types_in(&folder), [DType::BF16]);
    let written = fs::read_to_string(folder.join("out/config.json")).unwrap();
    let expected = config.replacen(r#""dtype":"float32""#, r#""dtype":"bfloat16""#, 1);
    let squeezed = |text: &str| text.split_whitespace().collect::<String>();
    assert_eq!(squeezed(&written), squeezed(&expected.replace("\"float16", "\"bfloat16")));

    step.write_model_files(folder.join("small"), &SaveOptions::new()).unwrap();
    assert_eq!(names_in(&folder.join("small")), ["config.json", "sub"]);
}

#[test]
fn what_a_model_keeps_in_f32_is_not_narrowed() {
    let folder = Folder::new();
    let names = ["mlp.experts.up", "mlp.gate.weight", "mlp.gate.expert_bias", "dense.gate.weight"];
    folder.save("moe.pblob", &step(state_of(names.map(|name| (name, single()))), &[]));
    let said = folder.run("convert moe.pblob out --to transformers --dtype bfloat16", 0).1;
    assert_mentions(&said, &["not narrowed: mlp.gate.weight, mlp.gate.expert_bias\n"]);
    assert_eq!(types_in(&folder), [DType::BF16, DType::F32, DType::F32, DType::BF16]);

    let mixed = state_of([("w", Blob::from(vec![bf16::ONE; 9]).into()), ("norm", single())]);
    folder.save("mixed.pblob", &step(mixed, &[]));
    let said = folder.run("convert mixed.pblob out --to transformers --dtype fp16", 0).1;
    assert_mentions(&said, &["not narrowed: norm\n"]);
    assert_eq!(types_in(&folder), [DType::F16, DType::F32]);
}

#[test]
fn a_name_that_would_leave_the_folder_stops_all_writing() {
    let folder = Folder::new();
    for name in ["../a", "/a", "a//b", "c:a", "a\\b", ""] {
        let step = step(state_of([("w", single())]), &[("config.json", "{}"), (name, "a")]);
        let step = parablob::open(folder.save("step.pblob", &step)).unwrap();
        let written = step.write_model_folder(folder.join("out"), None, None, &SaveOptions::new());
        assert_fails(written, ErrorKind::InvalidInput, &["step.pblob", "leave the folder"]);
        assert_eq!(folder.names(), ["step.pblob"]);
    }
}

#[test]
fn a_sharded_step_gets_the_stock_trainers_numbers_and_a_random_state_for_each_rank() {
    let folder = Folder::new();
    let mut step = step(state_of([("a", single()), ("b", single())]), &[("config.json", "{}")]);
    let group = |name: &str| Value::from(state_of([("params", vec![name])]));
    let moments = state_of([("a", Value::from(1)), ("b", 2.into())]);
    let groups = Value::List(vec![group("b"), group("a")]);
    step.insert("optimizer", state_of([("state", moments.into()), ("param_groups", groups)]))
        .unwrap();
    let rank = |number: u32| {
        let words = Value::tagged("numpy.ndarray", Blob::from(vec![number, 7]));
        let generators = state_of([
            ("python", Value::tagged("tuple", vec![3.into(), words.clone(), Value::Null])),
            ("numpy", state_of([("key", words)]).into()),
            ("torch", Blob::from(vec![1u8]).into()),
            ("cuda", vec![Blob::from(vec![2u8])].into()),
        ]);
        state_of([("rng", generators)])
    };
    step.insert("ranks", vec![rank(0), rank(1)]).unwrap();
    step.insert("trainer", r#"{"global_step": 4, "best_model_checkpoint": "run@2", "x": NaN}"#)
        .unwrap();
    folder.save("step.pblob", &step);

    let said = folder.run("convert step.pblob out --to trainer", 0).1;
    assert_mentions(&said, &["the best step so far is run@2"]);
    let out = parablob::open(folder.join("out")).unwrap();
    assert_eq!(out.value("trainer_state.best_model_checkpoint").unwrap(), &Value::Null);
    let numbers = ["state.0", "state.1", "param_groups.0.params.0", "param_groups.1.params.0"];
    assert_eq!(
        numbers.map(|name| out.get::<u8>(&format!("optimizer.{name}")).unwrap()),
        [2, 1, 0, 1]
    );
    assert_eq!(out.get::<u32>("rng_state_1.python.1.0").unwrap(), 1);
    assert_eq!(out.get::<Vec<u8>>("rng_state_0.cuda.0").unwrap(), [2]);
    let resume = parablob::open(folder.join("out/parablob_resume.pblob")).unwrap();
    assert!(
        resume.value("ranks.1.rng").is_ok() && resume.subtree("model").unwrap().blobs().is_empty()
    );
    assert_mentions(&folder.run("convert out again --to trainer", 2).1, &["only to be copied"]);
    folder.run("convert step.pblob out --to trainer --dtype bf16", 2);
}
