//! Types that serde knows, through a file and back.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Debug;

use parablob::{Blob, ErrorKind, SaveOptions, State, Value};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::support::*;

fn through_a_file<T: Serialize, U: DeserializeOwned>(value: &T) -> parablob::Result<U> {
    opened(&encoded(&State::from_serde(value)?, &SaveOptions::new()))?.deserialize()
}

fn comes_back<T: Serialize + DeserializeOwned + PartialEq + Debug>(value: T) {
    assert_eq!(through_a_file::<T, T>(&value).unwrap(), value);
}

#[derive(Serialize, Deserialize, PartialEq, Eq, PartialOrd, Ord, Debug)]
enum Schedule {
    Constant,
    Warm(u32),
    Steps(u32, u32),
    Cosine { period: u64 },
}

#[derive(Serialize, Deserialize)]
struct Layer {
    weight: Blob<f32>,
    #[serde(with = "parablob::as_blob")]
    moment: Vec<f32>,
}

fn layer() -> Layer {
    Layer { weight: Blob::from_vec([2, 2], weights(1, 4)).unwrap(), moment: weights(2, 5) }
}

#[test]
fn every_kind_of_the_data_model_comes_back() {
    #[derive(Serialize, Deserialize, PartialEq, Debug)]
    struct Unit;
    #[derive(Serialize, Deserialize, PartialEq, Debug)]
    struct Newtype(u8);
    comes_back((u128::MAX, i128::MIN, u64::MAX, 0.1f32, f64::INFINITY, 'é', "text".to_owned()));
    comes_back((Unit, Newtype(1), (), [true, false], std::time::Duration::from_millis(1500)));
    comes_back(vec![
        Schedule::Constant,
        Schedule::Warm(1),
        Schedule::Steps(1, 2),
        Schedule::Cosine { period: 3 },
    ]);
    comes_back(vec![None, Some(None), Some(Some(1u8))]);
    comes_back((Some(()), None::<()>));
    comes_back(HashMap::from([((1u8, "a".to_owned()), 1u8), ((2, "b".to_owned()), 2)]));
    comes_back(BTreeMap::from([(Schedule::Constant, BTreeMap::from([(-1i64, 1u8)]))]));
    comes_back(BTreeMap::from([(true, 1u8)]));
    comes_back((std::path::PathBuf::from("a/b"), std::ffi::CString::new("c").unwrap()));
    comes_back(serde_json::json!({"a": [1, -2.5, null, {"b": "c"}]}));
}

#[test]
fn a_struct_is_a_plain_map_and_its_blobs_are_not_copied() {
    let mut layer = layer();
    let state = State::from_serde(&layer).unwrap();
    assert!(state.get::<Blob<f32>>("weight").unwrap().shares_data_with(&layer.weight));
    assert_eq!(state.get::<Blob<f32>>("moment").unwrap().shape(), [5]);
    layer.weight.set_version(3);
    let back: Layer = opened(&encoded(&state, &SaveOptions::new())).unwrap().deserialize().unwrap();
    assert_eq!((back.weight.shape(), back.weight.version()), (&[2, 2][..], Some(3)));
    assert_eq!((back.weight.to_vec().unwrap(), back.moment), (weights(1, 4), layer.moment));
}

#[test]
fn tied_blobs_come_back_tied() {
    let embed = Blob::from(weights(1, 9));
    let (a, b): (Blob<f32>, Blob<f32>) = through_a_file(&(&embed, embed.alias())).unwrap();
    assert!(a.shares_data_with(&b));
}

#[test]
fn blobs_pass_through_the_attributes_that_make_serde_buffer() {
    #[derive(Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Tagged {
        Dense { layer: Layer },
    }
    #[derive(Serialize, Deserialize)]
    #[serde(untagged)]
    enum Either {
        Number(u8),
        Whole(Blob<u32>),
        Real(Blob<f32>),
    }
    #[derive(Serialize, Deserialize)]
    struct Outer {
        #[serde(flatten)]
        own: Layer,
        tagged: Tagged,
        either: Either,
    }
    let outer = Outer {
        own: layer(),
        tagged: Tagged::Dense { layer: layer() },
        either: Either::Real(layer().weight),
    };
    let back: Outer = through_a_file(&outer).unwrap();
    assert_eq!(State::from_serde(&back).unwrap().blobs().len(), 5);
    assert_same(&State::from_serde(&back).unwrap(), &State::from_serde(&outer).unwrap());
}

#[test]
fn a_newer_struct_reads_an_older_file_and_skips_what_it_does_not_name() {
    #[derive(Deserialize)]
    struct Newer {
        #[serde(alias = "moment")]
        first: Vec<f32>,
        #[serde(default)]
        epoch: u32,
        best: Option<f64>,
    }
    let mut bytes = encoded(&State::from_serde(&layer()).unwrap(), &SaveOptions::new());
    let at = find(&bytes, &weights(1, 4)[1].to_le_bytes());
    bytes[at] ^= 1;
    let newer: Newer = opened(&bytes).unwrap().deserialize().unwrap();
    assert_eq!((newer.first, newer.epoch, newer.best), (weights(2, 5), 0, None));
    assert_fails(opened(&bytes).unwrap().deserialize::<Layer>(), ErrorKind::Damaged, &["weight"]);
}

#[test]
fn errors_give_the_full_path() {
    type Model = BTreeMap<String, Vec<Layer>>;
    let good =
        State::from_serde(&Model::from([("layers".into(), vec![layer(), layer()])])).unwrap();
    let mut state = good.clone();
    state.remove("layers.1.moment").unwrap();
    assert_fails(state.deserialize::<Model>(), ErrorKind::Missing, &["layers.1.moment"]);
    for wrong in [Value::from("text"), Blob::from(vec![1u8]).into()] {
        let mut state = good.clone();
        state.replace("layers.1.weight", wrong).unwrap();
        assert_fails(state.deserialize::<Model>(), ErrorKind::Mismatch, &["layers.1.weight"]);
    }
    let large = state_of([("a", vec![1, 300])]);
    assert_fails(
        large.deserialize::<BTreeMap<String, Vec<u8>>>(),
        ErrorKind::Mismatch,
        &["a.1", "300"],
    );
    let keyed = BTreeMap::from([("by", BTreeMap::from([(Schedule::Cosine { period: 1 }, 1)]))]);
    assert_fails(State::from_serde(&keyed), ErrorKind::Unsupported, &["by", "key"]);
}

#[test]
fn any_value_is_itself() {
    let back: (Value,) = through_a_file(&(everything().root(),)).unwrap();
    assert_same(&State::from_root(back.0), &State::from_root(everything().root().clone()));
}

#[test]
fn another_serializer_gets_the_values_and_no_handle() {
    let json = serde_json::to_string(&layer()).unwrap();
    let back: Layer = serde_json::from_str(&json).unwrap();
    assert_same(&State::from_serde(&back).unwrap(), &State::from_serde(&layer()).unwrap());
}
