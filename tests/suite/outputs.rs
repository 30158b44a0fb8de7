//! An output never destroys an input.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use parablob::{Blob, ErrorKind, Format, SaveOptions, State, Store, Value, Writer};

use crate::support::*;

fn layers() -> State {
    state_of((0..6).map(|at| (format!("l{at}"), Blob::from(weights(at, 1000)))))
}

fn contents(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let of = |path: PathBuf| match fs::read(&path) {
        Ok(bytes) => BTreeMap::from([(path, bytes)]),
        Err(_) => contents(&path),
    };
    paths.flat_map(of).collect()
}

/// A folder with `a.pblob`, and the same blobs in three shards under `m`.
fn sources() -> Folder {
    let folder = Folder::new();
    let mut state = layers();
    fs::create_dir(folder.join("m")).unwrap();
    SaveOptions::new().export_shards(&state, folder.join("m/model.safetensors"), 8000).unwrap();
    folder.save("b.pblob", &state);
    state.insert("epoch", 3).unwrap();
    folder.save("a.pblob", &state);
    folder
}

#[test]
fn a_command_that_would_lose_part_of_its_source_writes_nothing() {
    let folder = sources();
    let before = contents(folder.path());
    for line in [
        "convert a.pblob a.pblob --include l0",
        "convert a.pblob m/../a.pblob --exclude epoch",
        "convert a.pblob ./a.pblob --dtype bf16",
        "convert a.pblob a.pblob --key l0",
        "convert a.pblob a.pblob --to safetensors",
        "convert m m/model-00002-of-00003.safetensors --include l0",
        "convert m m/model.safetensors.index.json --to pblob --include l0",
        "convert m m/model.safetensors --include l0 --shard-size 5GB",
        "convert m m/model.safetensors --dtype f16 --shard-size 4kB",
        "convert m/model-00001-of-00003.safetensors m/model.safetensors --shard-size 5GB",
        "average b.pblob m --output b.pblob",
        "average b.pblob m --output m/model-00003-of-00003.safetensors",
        "report m --output m/model.safetensors.index.json",
    ] {
        assert_mentions(&folder.run(line, 2).1, &["the source reads", "another file"]);
        assert!(contents(folder.path()) == before, "{line}");
    }
}

#[test]
fn a_single_file_leaves_the_shards_that_it_was_made_from() {
    for line in [
        "convert m m/model.safetensors --include l0",
        "convert m/model-00001-of-00003.safetensors m/model.safetensors",
        "average b.pblob m --output m/model.safetensors",
    ] {
        let folder = sources();
        assert_mentions(&folder.run(line, 0).1, &["shards are kept"]);
        folder.run("diff b.pblob m/model.safetensors.index.json", 0);
    }
    // The library knows the files from the blobs alone.
    let folder = sources();
    let part = parablob::open(folder.join("m")).unwrap().select(|name, _| name == "l5");
    let path = folder.join("m/model.safetensors");
    assert_mentions(&SaveOptions::new().save_with_warnings(&part, path).unwrap()[0], &["kept"]);
    folder.run("diff b.pblob m/model.safetensors.index.json", 0);
}

#[test]
fn a_source_may_be_written_again_whole_or_edited_by_a_program() {
    let folder = sources();
    if !folder.can_replace_an_open_file() {
        return;
    }
    folder.run("convert a.pblob a.pblob --compress --rename l*=layer*", 0);
    folder.run("convert m m/model.safetensors --shard-size 12kB", 0);
    folder.run("diff b.pblob m", 0);
    assert_eq!(names_in(&folder.join("m")).len(), 3);

    let path = folder.join("a.pblob");
    let source = parablob::open(&path).unwrap();
    let edited = source.select(|name, _| name != "layer0");
    let refused = SaveOptions::new().sparing(&source).save(&edited, &path);
    assert_fails(refused, ErrorKind::InvalidInput, &["a.pblob", "the source reads"]);
    let lossy = SaveOptions::new().export(&edited, &path, Format::Npz);
    assert_fails(lossy, ErrorKind::InvalidInput, &["the source reads"]);
    parablob::save(&edited, &path).unwrap();
    assert_eq!(parablob::open(&path).unwrap().blobs().len(), 5);
}

#[cfg(unix)]
#[test]
fn a_source_is_known_through_links() {
    let folder = sources();
    std::os::unix::fs::symlink("a.pblob", folder.join("link.pblob")).unwrap();
    std::os::unix::fs::symlink(".", folder.join("here")).unwrap();
    folder.run("convert link.pblob a.pblob --include l0", 2);
    folder.run("convert a.pblob here/a.pblob --include l0", 2);
    // Replacing a link leaves the file that it points to.
    folder.run("convert a.pblob link.pblob --include l0", 0);
    assert_eq!(parablob::open(folder.join("a.pblob")).unwrap().blobs().len(), 6);
}

#[test]
fn only_the_store_writes_over_its_files() {
    let folder = sources();
    let store = Store::open(folder.join("run")).unwrap();
    for step in [1, 2] {
        store.save(step, &state_of([("step", Value::from(step)), ("l", layers().into())])).unwrap();
    }
    let before = contents(store.path());
    for (path, _) in before.iter().filter(|(_, bytes)| !bytes.is_empty()) {
        let name = format!("run/{}", path.file_name().unwrap().display());
        for line in ["convert a.pblob NAME --to pblob", "convert run@2 NAME --to pblob"] {
            assert_mentions(&folder.run(&line.replace("NAME", &name), 2).1, &["store's own file"]);
        }
        folder.run(&format!("report a.pblob --output {name}"), 2);
        assert_fails(parablob::save(&layers(), path), ErrorKind::InvalidInput, &["store"]);
        assert_fails(store.export(2, path), ErrorKind::InvalidInput, &["store"]);
        assert_fails(
            Writer::create(path, &SaveOptions::new()),
            ErrorKind::InvalidInput,
            &["store"],
        );
    }
    assert!(contents(store.path()) == before);
}

#[test]
fn an_export_may_not_flatten_the_file_that_it_reads() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.safetensors");
    let mut state = parablob::State::new();
    state
        .insert("list", parablob::Value::List(vec![parablob::Blob::from(vec![1f32]).into()]))
        .unwrap();
    parablob::save(&state, &path).unwrap();
    let source = parablob::open(&path).unwrap();
    let refusal =
        parablob::SaveOptions::new().export(&source, &path, parablob::Format::Safetensors);
    assert_eq!(refusal.unwrap_err().kind(), parablob::ErrorKind::InvalidInput);
}
