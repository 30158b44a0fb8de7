use std::process::{Command, Stdio};
use std::time::Duration;

use parablob::Store;

use super::*;

#[test]
#[ignore = "needs MINILM, a folder with model.safetensors and tokenizer.json"]
fn a_run_that_is_killed_ends_with_the_bits_of_an_unbroken_one() {
    const STEPS: u64 = 10;
    let model = std::env::var_os("MINILM").unwrap();
    if let Some(run) = std::env::var_os("FINETUNE_STORE") {
        return train(model.as_ref(), run.as_ref(), STEPS).unwrap();
    }
    let folder = tempfile::tempdir().unwrap();
    let [unbroken, broken] =
        ["unbroken", "broken"].map(|name| Store::open(folder.path().join(name)).unwrap());
    let start = |store: &Store| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.arg("--ignored").env("FINETUNE_STORE", store.path()).stdout(Stdio::null());
        command.spawn().unwrap()
    };
    let reached = || broken.steps().unwrap().last().map_or(0, |last| last.step);
    assert!(start(&unbroken).wait().unwrap().success());
    let mut kills = 0;
    while reached() < STEPS {
        let from = reached();
        let mut run = start(&broken);
        while reached() == from {
            assert!(run.try_wait().unwrap().is_none_or(|status| status.success()));
            std::thread::sleep(Duration::from_millis(5));
        }
        std::thread::sleep(Duration::from_millis(kills * 350));
        drop((run.kill(), run.wait()));
        kills += 1;
    }
    let [a, b] = [&unbroken, &broken].map(|store| store.open_step(STEPS).unwrap());
    assert!(kills > 1 && parablob::diff(&a, &b).unwrap().is_empty(), "after {kills} kills");
    let pretrained = parablob::open(Path::new(&model).join("model.safetensors")).unwrap();
    let name = "encoder.layer.0.attention.self.query.weight";
    let tuned = a.get::<Vec<f32>>(&format!("model.{name}")).unwrap();
    assert!(tuned != pretrained.get::<Vec<f32>>(name).unwrap());
}
