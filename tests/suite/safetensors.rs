//! safetensors, against its own crate.

use std::fs;

use ::safetensors::SafeTensors;
use parablob::{Blob, DType, ErrorKind, Format, SaveOptions, Value};

use crate::support::*;

fn file(header: &str, data: &[u8]) -> Vec<u8> {
    [&header.len().to_le_bytes()[..], header.as_bytes(), data].concat()
}

#[test]
fn every_type_goes_both_ways_with_metadata() {
    let folder = Folder::new();
    let types = DType::ALL.iter().filter(|&&dtype| dtype != DType::C128);
    let mut state = state_of(types.map(|&dtype| (dtype.name(), patterned(dtype, &[3, 4], 1))));
    state.insert("scalar", Blob::from_vec([], vec![1.5f64]).unwrap()).unwrap();
    state.insert("empty \"é\"", Blob::<f32>::zeros([0, 2]).unwrap()).unwrap();
    state.metadata_mut().insert("format".into(), "pt".into());
    let ours = fs::read(folder.save("a.safetensors", &state)).unwrap();
    assert_same(&state, &opened(&ours).unwrap());

    let theirs = SafeTensors::deserialize(&ours).unwrap();
    for (name, blob) in state.blobs() {
        let tensor = theirs.tensor(&name).unwrap();
        assert_eq!(
            (tensor.shape(), tensor.dtype().bitsize(), tensor.data()),
            (blob.shape(), blob.dtype().bits(), &bytes_of(blob)[..])
        );
    }
    let metadata = SafeTensors::read_metadata(&ours).unwrap().1.metadata().clone();
    let rewritten = opened(&::safetensors::serialize(theirs.tensors(), metadata).unwrap()).unwrap();
    assert_eq!((rewritten.format(), rewritten.metadata()), (Format::Safetensors, state.metadata()));
    assert!(parablob::diff(&state, &rewritten).unwrap().is_empty());
}

#[test]
fn an_export_reports_what_it_leaves_out_and_refuses_what_it_would_lose() {
    let export = |state| SaveOptions::new().export_to(&state, Vec::new(), Format::Safetensors);
    let blob = || Value::from(Blob::from(vec![1u8]));
    assert_eq!(export(state_of([("w", blob()), ("epoch", 3.into())])).unwrap().left_out, ["epoch"]);
    assert_fails(
        export(state_of([("a.b", blob()), ("a", state_of([("b", blob())]).into())])),
        ErrorKind::AlreadyExists,
        &["a.b"],
    );
    assert_fails(
        export(state_of([("z", patterned(DType::C128, &[1], 1))])),
        ErrorKind::Unsupported,
        &["\"z\"", "c128"],
    );
}

#[test]
fn lax_headers_are_read_and_wrong_ones_refused() {
    let entry = |dtype: &str, shape: &str, offsets: &str| {
        format!(r#""w":{{"dtype":"{dtype}","shape":{shape},"data_offsets":{offsets},"more":1}}"#)
    };
    let lax = format!(" {{\"__metadata__\":null,{}}}  ", entry("U16", "[1]", "[0,2]"));
    assert_eq!(
        opened(&file(&lax, &[1, 1])).unwrap().get::<Blob<u16>>("w").unwrap().to_vec().unwrap(),
        [257]
    );
    let cases = [
        (entry("U8", "[3]", "[0,2]"), ErrorKind::Damaged, "needs 3 bytes"),
        (entry("U8", "[1]", "[1,2]"), ErrorKind::Damaged, "starts at 1"),
        (entry("U8", "[1]", "[0,1]"), ErrorKind::Damaged, "follow the last"),
        (entry("U8", "[3]", "[0,3]"), ErrorKind::Truncated, "cut short"),
        (entry("U8", "[-1]", "[0,2]"), ErrorKind::Damaged, "not valid"),
        (entry("Q5", "[2]", "[0,2]"), ErrorKind::Unsupported, "Q5"),
        (entry("U8", "[1099511627776,1099511627776]", "[0,2]"), ErrorKind::Limit, "overflow"),
        (entry("BOOL", "[2]", "[0,2]"), ErrorKind::Damaged, "bool"),
    ];
    for (entry, kind, words) in cases {
        assert_fails(
            opened(&file(&format!("{{{entry}}}"), &[1, 2])).and_then(|file| file.load()),
            kind,
            &[words],
        );
    }
}

#[test]
fn shards_are_found_through_their_index_and_only_beside_it() {
    let folder = Folder::new();
    let [a, b] = [1u8, 2].map(|value| Blob::from(vec![value]));
    folder.save("1.safetensors", &state_of([("a", &a)]));
    folder.save("2.safetensors", &state_of([("b", &b)]));
    let index = |second: &str| {
        let json = format!(
            "\u{feff}{{\r\n\"metadata\": {{\"total_size\": 2}}, \"weight_map\": {{\"a\": \"1.safetensors\", \"b\": \"{second}\"}}}}\r\n"
        );
        parablob::open(folder.write("model.safetensors.index.json", json))
    };
    let mut whole = state_of([("a", &a), ("b", &b)]);
    whole.metadata_mut().insert("format".into(), "pt".into());
    assert_same(&whole, &index("2.safetensors").unwrap());
    assert_eq!(parablob::open(folder.path()).unwrap().blobs().len(), 2);
    assert_fails(index("3.safetensors"), ErrorKind::NotFound, &["3.safetensors", "\"b\""]);
    assert_fails(index("1.safetensors"), ErrorKind::Damaged, &["does not hold"]);
    for outside in ["../2.safetensors", folder.join("2.safetensors").to_str().unwrap()] {
        assert_fails(
            index(&outside.replace('\\', "/")),
            ErrorKind::Damaged,
            &["not a file in its folder"],
        );
    }
    folder.write("lfs.safetensors", "version https://git-lfs.github.com/spec/v1\n");
    assert_fails(index("lfs.safetensors"), ErrorKind::Foreign, &["lfs.safetensors", "Git LFS"]);
}

#[test]
fn an_export_leaves_nothing_of_an_older_one_under_its_name() {
    let folder = Folder::new();
    let state = state_of(["a", "b", "c"].map(|name| (name, Blob::from(vec![1u8; 10]))));
    let others = ["model-1-of-2.safetensors", "model2-00001-of-00001.safetensors"];
    others.iter().for_each(|name| drop(folder.write(name, "not ours")));
    let ours =
        || Vec::from_iter(folder.names().into_iter().filter(|name| !others.contains(&&**name)));
    let path = folder.join("model.safetensors");
    SaveOptions::new().export_shards(&state, &path, 10).unwrap();
    SaveOptions::new().export_shards(&state, &path, 20).unwrap();
    let shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];
    assert_eq!(ours(), [shards[0], shards[1], "model.safetensors.index.json"]);
    assert_eq!(parablob::open(folder.join(shards[1])).unwrap().metadata()["format"], "pt");
    parablob::save(&state, &path).unwrap();
    assert_eq!((ours(), folder.names().len()), (vec!["model.safetensors".to_owned()], 3));
    SaveOptions::new()
        .export_shards(&state, folder.join("model.safetensors.index.json"), 99)
        .unwrap();
    assert!(!path.exists());
}

#[test]
fn a_step_is_exported_in_the_format_of_the_extension() {
    let folder = Folder::new();
    let store = parablob::StoreOptions::new().compress(true).open(folder.join("run")).unwrap();
    let mut state = state_of([("w", Value::from(Blob::from(vec![1f32]))), ("epoch", 3.into())]);
    state.metadata_mut().insert("format".into(), "mlx".into());
    store.save(1, &state).unwrap();
    let warnings = store.export_with_warnings(1, folder.join("a.safetensors")).unwrap();
    assert_mentions(&warnings[0], &["a.safetensors", "left out: epoch"]);
    let file = parablob::open(folder.join("a.safetensors")).unwrap();
    assert_eq!((file.format(), file.metadata()), (Format::Safetensors, state.metadata()));
}

#[test]
fn an_earlier_releases_mark_for_numpy_arrays_is_still_read() {
    let header = r#"{"__metadata__":{"parablob.arrays":"numpy"},"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}"#;
    let file = opened(&file(header, &[7])).unwrap();
    assert!(matches!(file.value("w").unwrap(), Value::Tagged(tag, _) if tag == "numpy.ndarray"));
    assert!(file.metadata().is_empty() && file.warnings().is_empty());
}
