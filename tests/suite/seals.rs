//! The seal of a safetensors file, which is input like any other.

use ::safetensors::SafeTensors;
use parablob::{Blob, ErrorKind, Format, LazyBlob, SaveOptions, State, Value, WarningKind};

use crate::stock_files::saved;
use crate::support::*;

fn sealed(state: &State) -> Vec<u8> {
    saved("a.safetensors", state)
}

fn tied() -> State {
    let shared = Value::from(Blob::from_vec([2, 2], vec![1f32, 2.0, 3.0, 4.0]).unwrap());
    state_of([
        ("a", shared.clone()),
        ("b", Blob::from_vec([2, 2], vec![5f32; 4]).unwrap().into()),
        ("c", shared),
        ("d", Blob::from(vec![6u8]).into()),
    ])
}

fn with_a_value(mut state: State) -> State {
    state.insert("epoch", 3).unwrap();
    state
}

/// The same file with some text of its header replaced, and with the right hash for that.
fn resealed(file: &[u8], old: &str, new: &str) -> Vec<u8> {
    let end = 8 + usize::from_le_bytes(*file.first_chunk().unwrap());
    let header = str::from_utf8(&file[8..end]).unwrap();
    assert!(header.contains(old), "{old} is not in {}", header.trim_end());
    let header = header.replacen(old, new, 1);
    let mut head = [&header.len().to_le_bytes(), header.as_bytes()].concat();
    let at = 8 + header.find(r#""parablob.header"  :""#).unwrap() + 21;
    let hash = twox_hash::XxHash3_128::oneshot(&[&head[..at], &head[at + 32..]].concat());
    head[at..at + 32].copy_from_slice(format!("{:032x}", hash.swap_bytes()).as_bytes());
    [&head, &file[end..]].concat()
}

#[test]
fn other_readers_see_flat_tensors_under_each_name() {
    let mut state = state_of([("model", Value::from(tied())), ("epoch", 3.into())]);
    let complex = patterned(parablob::DType::C128, &[3], 1);
    state.insert("z", &complex).unwrap();
    let bytes = sealed(&state);
    let theirs = SafeTensors::deserialize(&bytes).unwrap();
    assert_eq!(theirs.len(), 5);
    for (name, blob) in state.blobs() {
        assert_eq!(theirs.tensor(&name).unwrap().data(), bytes_of(blob));
    }
    assert_eq!(theirs.tensor("z").unwrap().shape(), [3, 2]);
    let (length, header) = SafeTensors::read_metadata(&bytes).unwrap();
    assert_eq!((8 + length, &header.metadata().as_ref().unwrap()["format"][..]), (4096, "pt"));
}

#[test]
fn every_flipped_bit_is_damage() {
    let sound = sealed(&with_a_value(tied()));
    let text_end = find(&sound, b"}}  ") + 16;
    for byte in (0..text_end).chain(4090..sound.len()) {
        for bit in 0..8 {
            let mut bytes = sound.clone();
            bytes[byte] ^= 1 << bit;
            let error = opened(&bytes).and_then(|file| file.verify()?.into_result()).unwrap_err();
            assert!(error.is_damage(), "{byte} {bit}: {error}");
        }
    }
}

#[test]
fn a_file_that_another_tool_rewrote_is_ordinary_and_unverified() {
    let bytes = sealed(&with_a_value(tied()));
    let copied = SafeTensors::read_metadata(&bytes).unwrap().1.metadata().clone();
    let mut edited = bytes.clone();
    *edited.last_mut().unwrap() = 9;
    let tensors = SafeTensors::deserialize(&edited).unwrap();
    let file =
        opened(&::safetensors::serialize(tensors.tensors(), copied.clone()).unwrap()).unwrap();
    assert_eq!(file.get::<Vec<u8>>("d").unwrap(), [9]);
    assert_eq!(file.warnings()[0].kind(), WarningKind::Unverified);
    assert!(!file.verify().unwrap().has_checksums && file.value("epoch").is_err());
    assert_eq!(Vec::from_iter(file.metadata().keys()), ["format"]);

    // Nor does a stale seal in a user's metadata get into a new one.
    let mut state = state_of([("other", Blob::from(vec![1u8]))]);
    state.metadata_mut().extend(copied.unwrap());
    assert_eq!(opened(&sealed(&state)).unwrap().get::<Vec<u8>>("other").unwrap(), [1]);
}

#[test]
fn a_seal_that_lies_gets_a_clear_error() {
    let (flat, nested) = (sealed(&tied()), sealed(&with_a_value(tied())));
    let load = |file, old, new| opened(&resealed(file, old, new)).and_then(|file| file.load());
    assert_same(&opened(&flat).unwrap(), &load(&flat, "2 0", "2  0").unwrap());
    let add = |entry: &str| format!(r#""parablob.{entry},"format""#);
    for (file, old, new, words) in [
        (&flat, "2 0", "2 1", "checksum"),
        (&flat, "2 0", "3 0", "ties it to \"a\""),
        (&flat, "2 0", "0 2", "out of turn"),
        (&flat, "2 0", "9 0", "out of turn"),
        (&flat, "2 0", "2 0 2 1", "out of turn"),
        (&flat, "2 0", "2", "not pairs"),
        (&flat, "2 0", "2 x", "list of numbers"),
        (&flat, "2 0", "", "need 4 hashes"),
        (&flat, "hashes\":\"", "hashes\":\"00", "49 bytes"),
        (&flat, "hashes\":\"", "hashes\":\"é", "hexadecimal"),
        (&flat, "\"format\"", &add(r#"chunks_per_hash":"0""#), "out of range"),
        (&flat, "\"format\"", &add(r#"complex":"0""#), "calls it complex"),
        (&flat, "\"format\"", &add(r#"complex":"7""#), "there is none"),
        (&flat, "\"format\"", &add(r#"tree":"""#), "tree ends early"),
        (&flat, "\"format\"", &add(r#"tree":"tensor""#), "seal's tree"),
        (&nested, "2 0", "2 1", "another's values"),
        (&nested, "\"b\":", "\"x\":", "calls this tensor \"b\""),
        (&nested, "[2,2],\"data_offsets\":[32", "[4],\"data_offsets\":[32", "the header f32[4]"),
    ] {
        let error = opened(&resealed(file, old, new)).and_then(|file| file.load()).unwrap_err();
        assert!(error.is_damage(), "{new}: {error}");
        assert_mentions(&error.to_string(), &[words]);
    }
    assert_fails(load(&flat, ":\"1\"", ":\"2\""), ErrorKind::TooNew, &["version 2"]);
}

#[test]
fn a_tree_too_large_for_the_header_becomes_a_tensor() {
    let mut state = tied();
    state.insert("history", Value::Bytes(vec![7; 13_000_000])).unwrap();
    state.metadata_mut().insert("format".into(), "pt".into());
    let mut bytes = sealed(&state);
    assert_eq!(SafeTensors::read_metadata(&bytes).unwrap().0, 4088);
    assert_eq!(SafeTensors::deserialize(&bytes).unwrap().len(), 5);
    assert!(opened(&bytes).unwrap().plain_values() == state.plain_values());
    bytes[MIB] ^= 1;
    assert_fails(opened(&bytes), ErrorKind::Damaged, &["checksum"]);
}

#[test]
fn an_export_and_each_of_its_shards_are_sealed_and_hold_no_plain_value() {
    let folder = Folder::new();
    let mut state = tied();
    state.insert("token", "secret").unwrap();
    folder.save("a.pblob", &state);
    folder.run("convert a.pblob a.safetensors", 0);
    let file = parablob::open(folder.join("a.safetensors")).unwrap();
    assert!(file.plain_values().is_empty());
    assert!(file.get::<LazyBlob>("a").unwrap().is_tied_to(&file.get("c").unwrap()));

    folder.run("convert a.pblob model.safetensors --shard-size 32", 0);
    assert_eq!(folder.run("verify model.safetensors.index.json", 0).0, "ok: 4 blobs, 49 B\n");
    let mut shard = std::fs::read(folder.join("model-00002-of-00002.safetensors")).unwrap();
    *shard.last_mut().unwrap() ^= 1;
    folder.write("model-00002-of-00002.safetensors", shard);
    let found = folder.run("verify model.safetensors.index.json", 1).0;
    assert_mentions(&found, &["00002-of", "\"d\"", "checksum"]);
}

#[test]
fn values_that_change_between_two_readings_fail_the_save() {
    use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
    let restless = || {
        let readings = AtomicU8::new(0);
        let fill = move |_: usize, to: &mut [u8]| {
            to.fill(readings.fetch_add(1, Relaxed));
            Ok(())
        };
        LazyBlob::from_bytes_fn(parablob::DType::U8, [4], fill).unwrap()
    };
    let once = state_of([("w", restless())]);
    let streamed = SaveOptions::new().export_to(&once, Vec::new(), Format::Safetensors);
    assert_fails(streamed, ErrorKind::Busy, &["\"w\"", "changed during the save"]);
    // A local file gets its header afterwards, so each value is read once.
    opened(&sealed(&once)).unwrap().verify().unwrap().into_result().unwrap();
    let (folder, shared) = (Folder::new(), restless());
    let twice = state_of([("a", shared.clone()), ("b", shared)]);
    assert_fails(parablob::save(&twice, folder.join("a.safetensors")), ErrorKind::Busy, &["\"b\""]);
    assert!(folder.names().is_empty());
}
