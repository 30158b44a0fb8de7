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
    assert_same(&state_of([("a", &a), ("b", &b)]), &index("2.safetensors").unwrap());
    assert_eq!(parablob::open(folder.path()).unwrap().blobs().len(), 2);
    assert_fails(index("3.safetensors"), ErrorKind::NotFound, &["3.safetensors", "\"b\""]);
    assert_fails(index("1.safetensors"), ErrorKind::Damaged, &["does not hold"]);
    for outside in ["../2.safetensors", folder.join("2.safetensors").to_str().unwrap()] {
        assert_fails(index(outside), ErrorKind::Damaged, &["not a file in its folder"]);
    }
    folder.write("lfs.safetensors", "version https://git-lfs.github.com/spec/v1\n");
    assert_fails(index("lfs.safetensors"), ErrorKind::Foreign, &["lfs.safetensors", "Git LFS"]);
}
