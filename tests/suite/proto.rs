//! Lone `BlobProto` messages, against SINGA's own.

use parablob::{Blob, BlobProto, DType, ErrorKind};
use prost::Message;

use crate::support::*;

#[derive(Clone, PartialEq, Message)]
struct Singa {
    #[prost(int32, repeated, packed = "false", tag = "1")]
    shape: Vec<i32>,
    #[prost(float, repeated, tag = "2")]
    data: Vec<f32>,
}

/// The same fields as another encoder might write them.
#[derive(Clone, PartialEq, Message)]
struct Reencoded {
    #[prost(int32, repeated, tag = "1")]
    shape: Vec<i32>,
    #[prost(float, repeated, packed = "false", tag = "2")]
    data: Vec<f32>,
}

fn decoded(bytes: &[u8]) -> parablob::Result<Blob<f32>> {
    Blob::from_proto(&BlobProto::decode(bytes)?)
}

#[test]
fn f32_blobs_are_singas_byte_for_byte() {
    for shape in [vec![2, 3], vec![300, 1, 2], vec![0], vec![]] {
        let dims: Vec<_> = shape.iter().map(|&dim| dim as usize).collect();
        let singa = Singa { shape, data: weights(1, dims.iter().product()) };
        let mut blob = Blob::from_slice(&dims, &singa.data).unwrap();
        assert_eq!(blob.to_proto().unwrap().as_bytes(), singa.encode_to_vec());
        let reencoded = Reencoded { shape: singa.shape.clone(), data: singa.data.clone() };
        for bytes in [singa.encode_to_vec(), reencoded.encode_to_vec()] {
            let copy = decoded(&bytes).unwrap();
            assert_eq!((copy.shape(), copy.to_vec().unwrap()), (&dims[..], singa.data.clone()));
        }
        blob.set_version(3);
        assert_eq!(Singa::decode(blob.to_proto().unwrap().as_bytes()).unwrap(), singa);
    }
}

#[test]
fn every_type_and_version_round_trips_through_a_reused_message() {
    let mut message = vec![0xff; 1000];
    for (&dtype, version) in DType::ALL
        .iter()
        .zip([None, Some(0), Some(-1), Some(i64::MIN), Some(i64::MAX)].iter().cycle())
    {
        let mut blob = patterned(dtype, &[3, 4], 1);
        blob.set_version(*version);
        blob.write_proto(&mut message).unwrap();
        let copy = BlobProto::decode(&message).unwrap().to_blob().unwrap();
        assert_same(&state_of([("w", blob)]), &state_of([("w", copy)]));
    }
}

#[test]
fn data_must_fill_the_shape_exactly() {
    for count in [0, 5, 7] {
        let bytes = Singa { shape: vec![2, 3], data: vec![1.0; count] }.encode_to_vec();
        assert_fails(decoded(&bytes), ErrorKind::Damaged, &["needs 24 bytes"]);
    }
    assert_fails(
        decoded(&Singa { shape: vec![-1], data: vec![] }.encode_to_vec()),
        ErrorKind::Damaged,
        &["-1"],
    );
    assert_fails(
        decoded(&Singa { shape: vec![i32::MAX; 3], data: vec![] }.encode_to_vec()),
        ErrorKind::Limit,
        &["overflow"],
    );
    let whole = Singa { shape: vec![2, 3], data: vec![1.0; 6] }.encode_to_vec();
    (0..whole.len()).for_each(|length| assert!(decoded(&whole[..length]).is_err(), "{length}"));
}

#[test]
fn caffes_message_and_other_types_are_refused() {
    let caffe = [0x08, 1, 0x10, 1, 0x18, 1, 0x20, 1, 0x2a, 4, 0, 0, 0, 0];
    assert!(decoded(&caffe).is_err());
    assert_fails(decoded(&caffe[8..]), ErrorKind::Foreign, &["Caffe"]);
    let mut target = Blob::from(vec![1.0f32]);
    assert_fails(
        target.copy_from_proto(&Blob::from(vec![2i32]).to_proto().unwrap()),
        ErrorKind::Mismatch,
        &["i32"],
    );
    assert_eq!(target.to_vec().unwrap(), [1.0]);
}

#[test]
fn a_blob_past_protobufs_limit_is_sent_to_the_file_format() {
    assert_fails(
        Blob::<f32>::zeros([1 << 29]).unwrap().to_proto(),
        ErrorKind::Limit,
        &["2 GiB", ".pblob"],
    );
}
