//! The `parablob` command on files.

use std::fs;
use std::io::Read;
use std::process::Stdio;

use parablob::{Blob, State, Value};
use serde_json::json;

use crate::support::*;

fn model(bias: f32) -> State {
    let weight = Blob::from_vec([20, 30], weights(1, 600)).unwrap();
    state_of([
        ("fc.weight", Value::from(&weight)),
        ("fc.bias", Blob::from(vec![bias, f32::NAN]).into()),
        ("head", weight.into()),
        ("epoch", 3.into()),
    ])
}

#[test]
fn convert_goes_there_and_back() {
    let folder = Folder::new();
    folder.save("a.pblob", &model(1.0));
    let (stdout, stderr) = folder.run("convert a.pblob b.safetensors", 0);
    assert!(stdout.is_empty());
    assert_mentions(&stderr, &["left out: epoch"]);
    folder.run("convert b.safetensors c.bin --to pblob --compress", 0);
    folder.run(
        "convert c.bin c.bin --to pblob",
        if folder.can_replace_an_open_file() { 0 } else { 2 },
    );
    assert_mentions(&folder.run("diff b.safetensors c.bin", 0).0, &["identical: 3 blobs"]);
    folder.run("diff a.pblob b.safetensors", 0);
    assert_same(
        &model(1.0),
        &opened(&folder.command("convert a.pblob -").output().unwrap().stdout).unwrap(),
    );
    assert_mentions(&folder.run("convert a.pblob d.txt", 0).1, &["d.txt", "is a .pblob file"]);
    assert_mentions(
        &folder.run("convert a.pblob d.safetensors --compress", 2).1,
        &["no compression"],
    );
    assert_mentions(
        &folder.run("convert a.pblob d.pblob --from safetensors", 2).1,
        &["not a safetensors file"],
    );
    assert_eq!(folder.names(), ["a.pblob", "b.safetensors", "c.bin", "d.txt"]);
}

#[test]
fn inspect_prints_an_aligned_table_or_json() {
    let folder = Folder::new();
    folder.save("a.pblob", &model(1.0));
    let expected = "\
NAME       TYPE  SHAPE        SIZE
fc.weight  f32   [20, 30]  2.3 KiB
fc.bias    f32   [2]           8 B
head       f32   [20, 30]  2.3 KiB  tied to fc.weight

NAME   VALUE
epoch  3

pblob: 3 blobs, 602 elements, 2.4 KiB
";
    assert_eq!(folder.run("inspect a.pblob", 0), (expected.into(), String::new()));
    assert_mentions(&folder.run("inspect a.pblob --stats", 0).0, &["DEVIATION", "█"]);
    let bias = &folder.json("inspect a.pblob --json --stats", 0)["blobs"][1];
    assert_eq!(
        [
            &bias["name"],
            &bias["dtype"],
            &bias["shape"],
            &bias["stats"]["nans"],
            &bias["stats"]["max"]
        ],
        [&json!("fc.bias"), &json!("f32"), &json!([2]), &json!(1), &json!(1.0)]
    );
    folder.save("all.pblob", &everything());
    folder.run("inspect all.pblob --stats", 0);
    folder.json("inspect all.pblob --stats --json", 0);
}

#[test]
fn diff_and_verify_exit_with_one_for_no_and_two_for_failure() {
    let folder = Folder::new();
    let mut bytes = fs::read(folder.save("a.pblob", &model(1234.5))).unwrap();
    folder.save("b.pblob", &model(1234.0));
    assert_mentions(
        &folder.run("diff a.pblob b.pblob", 1).0,
        &["fc.bias", "1 of 2 elements, by at most 0.5"],
    );
    assert_eq!(folder.json("diff a.pblob b.pblob --json", 1)["differences"][0]["max"], 0.5);
    assert_mentions(&folder.run("verify a.pblob", 0).0, &["ok: 2 blobs"]);
    let at = find(&bytes, &1234.5f32.to_le_bytes());
    bytes[at] ^= 1;
    folder.write("bad.pblob", &bytes);
    folder.write("cut.pblob", &bytes[..100]);
    folder.write("page.pblob", "<html>");
    assert_mentions(&folder.run("verify bad.pblob", 1).0, &["bad.pblob", "fc.bias", "checksum"]);
    assert_mentions(&folder.run("verify cut.pblob", 1).0, &["cut short"]);
    for line in [
        "verify page.pblob",
        "verify absent",
        "diff a.pblob bad.pblob",
        "convert bad.pblob b.pblob",
        "inspect cut.pblob",
        "inspect",
    ] {
        let (stdout, stderr) = folder.run(line, 2);
        assert!(stdout.is_empty() && stderr.starts_with("error: "), "{line}");
    }
    assert_same(&model(1234.0), &parablob::open(folder.join("b.pblob")).unwrap());
}

#[test]
fn inspect_and_diff_take_one_part() {
    let folder = Folder::new();
    let step =
        |epoch| state_of([("model", Value::from(model(1.0))), ("epoch", Value::from(epoch))]);
    folder.save("a.pblob", &step(1));
    folder.save("b.pblob", &step(2));
    folder.save("weights.pblob", &model(1.0));
    assert_eq!(
        folder.run("inspect a.pblob --key model", 0),
        folder.run("inspect weights.pblob", 0)
    );
    assert_mentions(&folder.run("inspect a.pblob --key modle", 2).1, &["a.pblob", "modle"]);
    folder.run("diff a.pblob b.pblob", 1);
    folder.run("diff a.pblob b.pblob --key model", 0);
    assert_mentions(&folder.run("diff a.pblob weights.pblob --key model", 0).1, &["no such key"]);
    folder.run("diff a.pblob b.pblob --key modle", 2);
}

#[test]
fn names_cannot_drive_the_terminal() {
    let folder = Folder::new();
    let name = "a\u{1b}[2J\u{9b}\u{202e}\r";
    let mut state = state_of([(name, Value::from(Blob::from(vec![1u8]))), ("text", name.into())]);
    state.metadata_mut().insert(name.into(), name.into());
    folder.save("a.pblob", &state);
    folder.save("b.pblob", &State::new());
    for (line, status) in
        [("inspect a.pblob", 0), ("inspect a.pblob --json", 0), ("diff a.pblob b.pblob", 1)]
    {
        assert!(
            !folder.run(line, status).0.contains(['\u{1b}', '\u{9b}', '\u{202e}', '\r']),
            "{line}"
        );
    }
    assert_eq!(folder.json("inspect a.pblob --json", 0)["blobs"][0]["name"], name);
}

#[test]
fn a_closed_pipe_is_a_quiet_exit() {
    let folder = Folder::new();
    folder
        .save("a.pblob", &state_of((0..20_000).map(|number| (number, Blob::from(vec![0u64; 8])))));
    for line in ["inspect a.pblob", "convert a.pblob -"] {
        let mut process =
            folder.command(line).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        process.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        let output = process.wait_with_output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    }
}

#[test]
fn devices_lists_gpus_or_says_why_there_are_none() {
    let expected =
        parablob::gpus().map_or_else(|error| format!("no GPUs: {error}"), |_| "GPU".into());
    let (found, _) = Folder::new().run("devices", 0);
    assert!(found.contains(&expected) || found.contains("gpu:0"), "{found}");
}

#[cfg(unix)]
#[test]
fn bash_completes_commands_and_flags() {
    let folder = Folder::new();
    let script = folder.run("completions bash", 0).0
        + "COMP_WORDS=(parablob store prune --keep-l); COMP_CWORD=3\n\
           _parablob parablob --keep-l prune; echo $COMPREPLY";
    let output = std::process::Command::new("bash").arg(folder.write("try", script)).output();
    assert_eq!(output.unwrap().stdout, b"--keep-last\n");
}

#[cfg(all(feature = "cuda", target_os = "linux"))]
#[test]
fn a_stand_in_driver_that_is_a_stub_or_has_no_card_means_no_gpu() {
    use std::process::Command;

    let folder = tempfile::tempdir().unwrap();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stand_in/build.sh");
    assert!(Command::new("sh").arg(script).arg(folder.path()).status().unwrap().success());
    for (status, cause) in
        [("34", "the NVIDIA driver is not installed"), ("100", "the driver reports none")]
    {
        let mut devices = Command::new(env!("CARGO_BIN_EXE_parablob"));
        devices.arg("devices").env("LD_LIBRARY_PATH", folder.path()).env("STAND_IN_INIT", status);
        let text = String::from_utf8(devices.output().unwrap().stdout).unwrap();
        assert!(text.starts_with(&format!("no GPUs: {cause}")), "{text}");
    }
}
