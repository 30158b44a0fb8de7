//! Files in other people's formats, put together byte by byte.

use std::io::Write;

use prost::encoding::{WireType, encode_key, encode_varint};

pub fn floats(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

pub fn int(field: u32, value: i64) -> Vec<u8> {
    let mut out = Vec::new();
    encode_key(field, WireType::Varint, &mut out);
    encode_varint(value as u64, &mut out);
    out
}

pub fn nested(field: u32, parts: &[&[u8]]) -> Vec<u8> {
    let mut out = Vec::new();
    prost::encoding::bytes::encode(field, &parts.concat(), &mut out);
    out
}

pub fn caffe_blob(dims: &[u8], values: &[f32]) -> Vec<u8> {
    [nested(5, &[&floats(values)]), nested(7, &[&nested(1, &[dims])])].concat()
}

/// Two layers, with fields around their blobs that we do not read.
pub fn caffemodel(weights: &[f32]) -> Vec<u8> {
    let fc = [
        nested(1, &[b"fc"]),
        nested(2, &[b"InnerProduct"]),
        nested(7, &[&caffe_blob(&[2, 2], weights)]),
        nested(7, &[&caffe_blob(&[2], &[8.0, 9.0])]),
        int(999, 1),
    ];
    [nested(1, &[b"net"]), nested(100, &[&nested(1, &[b"relu"])]), nested(100, &[&fc.concat()])]
        .concat()
}

pub fn onnx(graph: &[&[u8]]) -> Vec<u8> {
    [int(1, 8), nested(2, &[b"test"]), nested(7, graph)].concat()
}

pub fn npy(descriptor: &str, fortran: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header =
        format!("{{'descr': {descriptor}, 'fortran_order': {fortran}, 'shape': {shape}, }}\n");
    [b"\x93NUMPY\x02\x00", &(header.len() as u32).to_le_bytes()[..], header.as_bytes(), data]
        .concat()
}

pub fn zipped(deflate: bool, entries: &[(&str, &[u8])]) -> Vec<u8> {
    let method =
        if deflate { zip::CompressionMethod::DEFLATE } else { zip::CompressionMethod::STORE };
    let mut archive = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    for (name, contents) in entries {
        archive
            .start_file(name, zip::write::SimpleFileOptions::default().compression_method(method))
            .unwrap();
        archive.write_all(contents).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

pub fn text(text: &str) -> Vec<u8> {
    [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat()
}

/// A pickled view of the f32 storage "0".
pub fn tensor(offset: i64, shape: &[i64], strides: &[i64]) -> Vec<u8> {
    let long = |value: &i64| [&b"\x8a\x08"[..], &value.to_le_bytes()].concat();
    let tuple = |values: &[i64]| {
        [b"(".to_vec(), values.iter().flat_map(long).collect(), b"t".to_vec()].concat()
    };
    let storage = [
        &b"("[..],
        &text("storage"),
        b"ctorch\nFloatStorage\n",
        &text("0"),
        &text("cpu"),
        b"K\x06tQ",
    ]
    .concat();
    [
        &b"ctorch._utils\n_rebuild_tensor_v2\n("[..],
        &storage,
        &long(&offset),
        &tuple(shape),
        &tuple(strides),
        b"\x89NtR",
    ]
    .concat()
}

pub fn pickled_dict(entries: &[(&str, &[u8])]) -> Vec<u8> {
    let entries: Vec<_> =
        entries.iter().flat_map(|(key, value)| [text(key), value.to_vec()].concat()).collect();
    [&b"\x80\x02}("[..], &entries, b"u."].concat()
}

pub fn torch_zip(entries: &[(&str, &[u8])], storage: &[f32]) -> Vec<u8> {
    zipped(false, &[("any/data.pkl", &pickled_dict(entries)), ("any/data/0", &floats(storage))])
}

pub fn torch_legacy(entries: &[(&str, &[u8])], storage: &[f32]) -> Vec<u8> {
    let start =
        b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.\x80\x02M\xe9\x03.\x80\x02}.";
    [
        &start[..],
        &pickled_dict(entries),
        b"\x80\x02]",
        &text("0"),
        b"a.",
        &storage.len().to_le_bytes(),
        &floats(storage),
    ]
    .concat()
}

/// A sparse f32 array of the shape [rows, 2], in compressed rows.
pub fn mxnet_csr(rows: i64, pointers: &[i64], columns: &[i64], values: &[f32]) -> Vec<u8> {
    let words =
        |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
    let longs =
        |longs: &[i64]| longs.iter().flat_map(|long| long.to_le_bytes()).collect::<Vec<_>>();
    let index = |values: &[i64]| [words(&[6, 1]), longs(&[values.len() as i64])].concat();
    let head = [
        longs(&[0x112, 0, 1]),
        words(&[0xF993_FAC9, 2, 1]),
        longs(&[values.len() as i64]),
        words(&[2]),
        longs(&[rows, 2]),
        words(&[1, 0, 0]),
    ];
    [
        head.concat(),
        index(pointers),
        index(columns),
        floats(values),
        longs(pointers),
        longs(columns),
        longs(&[0]),
    ]
    .concat()
}

/// One small file of each kind that we read.
pub fn one_of_each() -> Vec<(parablob::Format, Vec<u8>)> {
    use parablob::Format::*;
    let six = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0];
    let data = floats(&[0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
    let singa = [int(1, 2), int(1, 3), nested(2, &[&data])].concat();
    let array = npy("'>f4'", "True", "(2, 3)", &data);
    let snapshot = [int(1, 2), int(1, 3), int(3, 1), nested(4, &[&data])].concat();
    let views: &[(&str, &[u8])] = &[
        ("w", &tensor(0, &[3, 2], &[1, 3])),
        ("other", b"cpkg\nThing\n)\x81}(K\x01G\0\0\0\0\0\0\0\0ub"),
    ];
    let constant = [
        nested(2, &[b"c"]),
        nested(4, &[b"Constant"]),
        nested(5, &[&nested(1, &[b"value_ints"]), &int(8, -1)]),
    ]
    .concat();
    vec![
        (SingaBlob, singa.clone()),
        (SingaCheckpoint, [int(3, -1), nested(4, &[b"w"]), nested(5, &[&singa])].concat()),
        (
            SingaSnapshot,
            [b"sg\x01\0\x01\0\0\0w", &(snapshot.len() as u32).to_le_bytes()[..], &snapshot]
                .concat(),
        ),
        (CaffeBlob, caffe_blob(&[2, 3], &six)),
        (CaffeModel, caffemodel(&six[..4])),
        (
            CaffeSolver,
            [int(1, 40), nested(2, &[b"net"]), nested(3, &[&caffe_blob(&[6], &six)])].concat(),
        ),
        (Mxnet, mxnet_csr(2, &[0, 1, 2], &[1, 0], &[1.0, 2.0])),
        (Npy, array.clone()),
        (Npz, zipped(false, &[("a.npy", &array)])),
        (Npz, zipped(true, &[("a.npy", &array)])),
        (Pytorch, torch_zip(views, &six)),
        (Pytorch, torch_legacy(views, &six)),
        (
            Onnx,
            onnx(&[
                &nested(5, &[&int(1, 2), &int(2, 5), &nested(5, &[&[1, 2]]), &nested(8, &[b"w"])]),
                &nested(1, &[&constant]),
            ]),
        ),
    ]
}
