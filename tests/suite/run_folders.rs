//! A Trainer's output folder as a run.

use std::fs;

use parablob::{Blob, Series, Store, Value};
use serde_json::json;

use crate::support::*;

/// Steps 5, 10 and 15 under `out`, whose weights are their numbers.
fn trained() -> Folder {
    let folder = Folder::new();
    let mut history = Vec::new();
    for (step, loss) in [(5, 0.9), (10, 0.2), (15, 0.4)] {
        let name = |file| format!("out/checkpoint-{step}/{file}");
        fs::create_dir_all(folder.join(&name(""))).unwrap();
        let values = || Blob::from(vec![step as f32]);
        let weights = state_of([("model.w", values()), ("head", values())]);
        parablob::save(&weights, folder.join(&name("model.safetensors"))).unwrap();
        let optimizer = state_of([("moment", Value::from(values())), ("rate", 0.1.into())]);
        parablob::save(&optimizer, folder.join(&name("optimizer.pt"))).unwrap();
        parablob::save(&state_of([("last_epoch", step)]), folder.join(&name("scheduler.pt")))
            .unwrap();
        history.push(json!({"step": step, "epoch": 1.0, "eval_loss": loss}));
        folder.write(
            &name("trainer_state.json"),
            json!({"global_step": step, "log_history": history}).to_string(),
        );
        folder.write(&name("config.json"), r#"{"dtype": "float32"}"#);
        folder.write(&name("tokenizer.json"), "{}");
    }
    folder
}

fn head_of(folder: &Folder, name: &str) -> f32 {
    parablob::open(folder.join(name)).unwrap().get::<Vec<f32>>("head").unwrap()[0]
}

#[test]
fn a_step_is_named_as_in_a_store() {
    let folder = trained();
    for (name, step) in
        [("5", 5), ("latest", 15), ("best:eval_loss:min", 10), ("best:eval_loss:max", 5)]
    {
        let name = format!("out@{name}");
        assert_eq!(parablob::open(folder.join(&name)).unwrap().step(), Some(step));
        assert_eq!(head_of(&folder, &name), step as f32);
    }
    assert_eq!(folder.run("verify out@10", 0).0, "ok: 3 blobs, 12 B\n");
    folder.run("diff out@10 out/checkpoint-10/model.safetensors --key model", 0);
    folder.run("convert out@10 model.pt", 0);
    folder.run("diff model.pt out/checkpoint-10/model.safetensors", 0);
    for (source, words) in [
        ("out@7", "no checkpoint-7"),
        ("out@best:recall:max", "no step has the metric"),
        ("out/checkpoints@5", "write out@STEP"),
        ("out", "out@latest"),
    ] {
        assert_mentions(&folder.run(&format!("inspect {source}"), 2).1, &[words]);
    }

    let store = Store::open(folder.join("out/checkpoints")).unwrap();
    store.save(20, &state_of([("head", Blob::from(vec![20f32]))])).unwrap();
    assert_eq!(head_of(&folder, "out@latest"), 20.0);
    assert_eq!(Series::open([folder.join("out")]).unwrap().health().unwrap().steps, [20]);
}

#[test]
fn the_tools_take_all_the_steps() {
    let folder = trained();
    folder.run("average out --last 2 --output mean.safetensors", 0);
    assert_eq!(head_of(&folder, "mean.safetensors"), 12.5);
    folder.run("average out --key model --output mean.pblob", 0);
    assert_eq!(head_of(&folder, "mean.pblob"), 10.0);
    folder.run("average out --output out/checkpoint-5/optimizer.pt", 2);
    folder.run("report out --output run.html", 0);
    assert_mentions(&fs::read_to_string(folder.join("run.html")).unwrap(), &["eval_loss"]);

    // Among several sources, a finished run is its final model.
    folder.run("convert out@5 out/model.safetensors", 0);
    folder.run("average out out --output soup.pblob", 0);
    assert_eq!(head_of(&folder, "soup.pblob"), 5.0);

    folder.write("out/checkpoint-10/optimizer.pt", b"PK\x03\x04 and no more");
    assert_mentions(&folder.run("verify out@10", 1).0, &["optimizer.pt"]);
    let health = folder.json("store health out --json", 1);
    assert_eq!(health["steps"], json!([5, 15]));
    assert_mentions(health["damage"][0].as_str().unwrap(), &["checkpoint-10"]);
}

#[test]
fn a_step_becomes_a_models_folder_without_what_only_a_resume_needs() {
    let folder = trained();
    fs::create_dir(folder.join("out/checkpoint-15/1_Pooling")).unwrap();
    folder.write("out/checkpoint-15/1_Pooling/config.json", "{}");
    folder.run("convert out@15 model --to transformers --dtype bf16", 0);
    let names = ["1_Pooling", "config.json", "model.safetensors", "tokenizer.json"];
    assert_eq!(names_in(&folder.join("model")), names);
    assert_eq!(parablob::open(folder.join("model")).unwrap().blobs().len(), 2);
    assert_mentions(&fs::read_to_string(folder.join("model/config.json")).unwrap(), &["bfloat16"]);
    folder.run("convert out@15 out/checkpoint-15 --to transformers --dtype bf16", 2);
    assert_eq!(head_of(&folder, "out@15"), 15.0);
}

#[test]
fn a_run_is_listed_and_verified_and_an_unfinished_folder_is_no_step() {
    let folder = trained();
    let listed = folder.json("store list out --json", 0);
    let (step, loss, bytes) = (json!(10), json!(0.2), json!(12));
    let second = &listed["steps"][1];
    assert_eq!(
        [&second["step"], &second["metrics"]["eval_loss"], &second["bytes"]],
        [&step, &loss, &bytes]
    );
    folder.run("convert out@5 out/model.safetensors", 0);
    assert_mentions(&folder.run("verify out", 0).0, &["3 of 3 steps", "the final model: ok"]);

    fs::remove_file(folder.join("out/checkpoint-15/trainer_state.json")).unwrap();
    assert_eq!(head_of(&folder, "out@latest"), 10.0);
    let (table, said) = folder.run("store list out", 0);
    assert!(table.ends_with("2 steps\n") && said.contains("checkpoint-15 is not listed"), "{said}");
    let mut weights = fs::read(folder.join("out/checkpoint-5/model.safetensors")).unwrap();
    *weights.last_mut().unwrap() ^= 1;
    folder.write("out/checkpoint-5/model.safetensors", weights);
    assert_mentions(
        &folder.run("verify out", 1).0,
        &["step 5: damaged", "step 10: ok", "step 15: unfinished"],
    );
    fs::remove_file(folder.join("out/checkpoint-10/scheduler.pt")).unwrap();
    for source in ["out@10", "out/checkpoint-10"] {
        assert_mentions(&folder.run(&format!("verify {source}"), 1).0, &["lacks scheduler.pt"]);
    }
}
