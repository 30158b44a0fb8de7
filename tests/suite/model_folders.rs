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
