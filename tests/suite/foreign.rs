//! Reading and writing other people's formats.

use parablob::{
    Blob, DType, ErrorKind, Format, LazyBlob, Limits, OpenOptions, Result, SaveOptions, State,
    Value,
};
use rand::prelude::*;

use crate::builders::*;
use crate::support::*;

const SIX: [f32; 6] = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0];

fn values<T: parablob::Element>(file: &[u8], name: &str) -> Result<Vec<T>> {
    opened(file)?.get::<Blob<T>>(name)?.into_vec()
}

fn exported(state: &State, format: Format, options: SaveOptions) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    options.export_to(state, &mut bytes, format).map(|_| bytes)
}

#[test]
fn each_format_is_told_from_its_bytes_and_refused_as_any_other() {
    for (format, bytes) in one_of_each() {
        let file = opened(&bytes).unwrap();
        assert_eq!(file.format(), format);
        assert!(!file.load().unwrap().blobs().is_empty());
        let also_reads = [(Format::Npz, Format::Mxnet), (Format::Pytorch, Format::Pickle)];
        for &other in Format::ALL
            .iter()
            .filter(|&&other| other != format && !also_reads.contains(&(format, other)))
        {
            let misread = OpenOptions::new().format(other).open_bytes(bytes.clone());
            assert!(
                misread.is_err()
                    || misread
                        .is_ok_and(|file| file.blobs().is_empty() && !file.warnings().is_empty()),
                "{format} as {other}"
            );
        }
    }
}

#[test]
fn no_flipped_byte_or_cut_causes_a_panic_and_checksums_catch_them() {
    for (format, bytes) in one_of_each() {
        let original = opened(&bytes).unwrap();
        let has_checksums = original.verify().unwrap().has_checksums;
        for at in 0..bytes.len() {
            let flipped = [1, 0x10, 0x80, 0xff]
                .map(|mask| [&bytes[..at], &[bytes[at] ^ mask], &bytes[at + 1..]].concat());
            for changed in flipped.iter().map(Vec::as_slice).chain([&bytes[..at]]) {
                let mut limits = Limits::default();
                limits.expansion_bytes = MIB;
                let Ok(state) = OpenOptions::new()
                    .limits(limits)
                    .open_bytes(changed.to_vec())
                    .and_then(|file| file.load())
                else {
                    continue;
                };
                let mut pairs = state.blobs().into_iter().zip(original.blobs());
                assert!(
                    !has_checksums || pairs.all(|(a, b)| bytes_of(a.1) == bytes_of(b.1)),
                    "{format}, byte {at}"
                );
            }
        }
    }
}

#[test]
fn what_we_write_reads_back() {
    let blob = |dtype, shape: &[usize]| patterned(dtype, shape, 1);
    let floats =
        state_of([("a", blob(DType::F32, &[700, 1000])), ("b/c", blob(DType::F32, &[0, 2]))]);
    let mixed = state_of([
        ("a", blob(DType::F16, &[3, 1_000_000])),
        ("é", blob(DType::Bool, &[5])),
        ("c", blob(DType::I64, &[0])),
    ]);
    let lone = State::from_root(blob(DType::F32, &[2, 3, 4]));
    let cases = [
        (Format::SingaBlob, &lone),
        (Format::CaffeBlob, &lone),
        (Format::Npy, &lone),
        (Format::SingaCheckpoint, &floats),
        (Format::Mxnet, &mixed),
        (Format::Npz, &mixed),
        (Format::Npz, &floats),
    ];
    for (at, (format, state)) in cases.into_iter().enumerate() {
        let file = opened(&exported(state, format, SaveOptions::new().compress(at == 5)).unwrap())
            .unwrap();
        let differences = parablob::diff(state, &file).unwrap();
        assert!(
            file.format() == format
                && differences.iter().all(|found| found.change == parablob::Change::Version),
            "{format}"
        );
    }
    let refused = [
        (Format::SingaCheckpoint, &mixed, "only f32"),
        (Format::Npy, &mixed, "one blob"),
        (Format::Onnx, &lone, "does not write"),
        (Format::Npz, &state_of([("a", blob(DType::BF16, &[1]))]), "bf16"),
        (Format::Npz, &state_of([("../a", blob(DType::U8, &[1]))]), "name"),
        (Format::Mxnet, &state_of([("a", blob(DType::F32, &[]))]), "scalar"),
        (Format::CaffeBlob, &state_of([("a", blob(DType::I32, &[1]))]), "i32"),
    ];
    refused.into_iter().for_each(|(format, state, words)| {
        drop(assert_fails(
            exported(state, format, SaveOptions::new()),
            ErrorKind::Unsupported,
            &[words],
        ))
    });
}

#[test]
fn new_weights_go_into_a_copy_of_a_caffemodel() {
    let folder = Folder::new();
    folder.write("old.caffemodel", caffemodel(&SIX[..4]));
    folder.save(
        "new.pblob",
        &state_of([("fc.0", Blob::from_slice([1, 1, 2, 2], &SIX[2..]).unwrap())]),
    );
    assert_mentions(
        &folder.run("convert new.pblob out.caffemodel --template old.caffemodel", 0).1,
        &["keep", "fc.1"],
    );
    assert_eq!(std::fs::read(folder.join("out.caffemodel")).unwrap(), caffemodel(&SIX[2..]));
    for (more, words) in [
        ("--dtype f64", "f64"),
        ("--rename fc.0=fc.1", "f32[2]"),
        ("--rename fc.*=ip.*", "no such blob"),
    ] {
        assert_mentions(
            &folder
                .run(
                    &format!("convert new.pblob out.caffemodel --template old.caffemodel {more}"),
                    2,
                )
                .1,
            &[words],
        );
    }
    assert_mentions(&folder.run("convert new.pblob out.caffemodel", 2).1, &["template"]);
}

#[test]
fn protobuf_values_may_be_unpacked_or_split_and_must_fill_their_shape() {
    let unpacked =
        [nested(1, &[&[3]]), vec![0x15], floats(&[7.0]), nested(2, &[&floats(&[8.0, 9.0])])]
            .concat();
    assert_eq!(values::<f32>(&unpacked, "blob").unwrap(), [7.0, 8.0, 9.0]);
    assert_fails(opened(&caffemodel(&SIX)), ErrorKind::Damaged, &["\"fc.0\"", "16 bytes", "24"]);
    assert_fails(opened(&caffemodel(&SIX[..4])[..60]), ErrorKind::Truncated, &[]);
    assert_fails(
        opened(&nested(100, &[&nested(1, &[b"relu"])])),
        ErrorKind::Foreign,
        &["no blobs"],
    );
    assert_fails(opened(&nested(1, &[&[0, 1]])), ErrorKind::Foreign, &["ambiguous", "--from"]);
    let c3d = [int(1, 1), int(5, 1), nested(6, &[&floats(&[1.0])])].concat();
    assert_fails(opened(&c3d), ErrorKind::Unsupported, &["C3D"]);
}

#[test]
fn formats_that_we_do_not_read_are_named() {
    let keras = zipped(false, &[("config.json", b"{}"), ("model.weights.h5", b"")]);
    for (bytes, name) in
        [(&b"\x89HDF\r\n\x1a\n\0"[..], "HDF5"), (b"lmgg\x03\0\0\0", "GGML"), (&keras, "Keras")]
    {
        assert_fails(opened(bytes), ErrorKind::Unsupported, &[name]);
    }
}

#[test]
fn numpy_arrays_of_any_order_give_their_logical_values() {
    let big_endian: Vec<_> = (0..6u16).flat_map(u16::to_be_bytes).collect();
    assert_eq!(
        values::<u16>(&npy("'>u2'", "True", "(2L, 3L)", &big_endian), "blob").unwrap(),
        [0, 2, 4, 1, 3, 5]
    );
    assert_fails(opened(&npy("'<f4'", "False", "(7,)", &floats(&SIX))), ErrorKind::Truncated, &[]);
    let objects = npy("'|O'", "False", "()", b"\x80\x02N.");
    assert_fails(opened(&objects), ErrorKind::Damaged, &["array of objects"]);
    let mixed = opened(&zipped(
        true,
        &[("notes.npy", &objects), ("w.npy", &npy("'<f4'", "False", "(6,)", &floats(&SIX)))],
    ))
    .unwrap();
    assert!(mixed.blobs().len() == 1 && mixed.warnings()[0].contains("notes"));

    // Larger than a slab, deflated, and read on several threads.
    let rows = 3001;
    let columns = 3003;
    let data: Vec<_> = (0..rows * columns).flat_map(|at: u32| (at / 1024).to_le_bytes()).collect();
    for (order, deflate) in [("True", false), ("False", true)] {
        let file = zipped(
            deflate,
            &[("w.npy", &npy("'<u4'", order, &format!("({rows}, {columns})"), &data))],
        );
        let found =
            OpenOptions::new().threads(5).open_bytes(file).unwrap().get::<Blob<u32>>("w").unwrap();
        let stored_at = |at: u32| if deflate { at } else { at % columns * rows + at / columns };
        assert!(
            found
                .cpu_data()
                .unwrap()
                .iter()
                .zip(0..)
                .all(|(&value, at)| value == stored_at(at) / 1024)
        );
    }
}

#[test]
fn a_zip_entrys_crc_is_checked_however_it_is_read() {
    let folder = Folder::new();
    let storage = weights(1, MIB);
    let views: &[(&str, &[u8])] = &[
        ("whole", &tensor(0, &[MIB as i64], &[1])),
        ("part", &tensor(5, &[2], &[1])),
        ("odd", &tensor(0, &[2], &[2])),
    ];
    let mut bytes = torch_zip(views, &storage);
    bytes[3 * MIB] ^= 1;
    let path = folder.write("a.pt", &bytes);
    for name in ["whole", "part", "odd"] {
        assert_fails(values::<f32>(&bytes, name), ErrorKind::Damaged, &[name, "CRC"]);
        assert_fails(
            opened(&bytes).unwrap().get::<LazyBlob>(name).unwrap().read_box(&[0..1]),
            ErrorKind::Damaged,
            &["CRC"],
        );
        // SAFETY: nothing changes the file.
        assert_fails(
            unsafe { parablob::open_mapped(&path) }.unwrap().get::<Blob<f32>>(name),
            ErrorKind::Damaged,
            &["CRC"],
        );
    }
    folder.run("verify a.pt", 1);
    assert_mentions(
        &folder.run("convert a.pt a.pblob --include whole --dtype bf16", 2).1,
        &["a.pt", "CRC"],
    );
}

#[test]
fn random_strided_views_give_their_logical_values() {
    let mut random = StdRng::seed_from_u64(1);
    let storage = Vec::from_iter((0..400_000).map(|at| at as f32));
    for _ in 0..30 {
        let shape = [(); 3].map(|()| random.random_range(1..12));
        let strides = [(); 3].map(|()| *[0, 1, 7, 144, 9000].choose(&mut random).unwrap());
        let offset = random.random_range(0..99);
        let position = |at: i64| {
            offset
                + at / shape[2] / shape[1] * strides[0]
                + at / shape[2] % shape[1] * strides[1]
                + at % shape[2] * strides[2]
        };
        let expected: Vec<_> = (0..shape.iter().product()).map(|at| position(at) as f32).collect();
        assert_eq!(
            values::<f32>(
                &torch_legacy(&[("w", &tensor(offset, &shape, &strides))], &storage),
                "w"
            )
            .unwrap(),
            expected
        );
    }
}

#[test]
fn an_expansion_may_reach_its_limit_and_not_pass_it() {
    let file = |count| torch_zip(&[("w", &tensor(0, &[count], &[0]))], &SIX);
    let stored = SIX.len() as i64;
    let most = (Limits::default().expansion_bytes + file(0).len()) as i64 / 4;
    let broadcast = |count| opened(&file(count));
    assert_eq!(broadcast(stored + most).unwrap().blobs()[0].1.count() as i64, stored + most);
    assert_fails(broadcast(stored + most + 1), ErrorKind::Limit, &["expansion_bytes"]);
}

#[test]
fn views_outside_their_storage_and_huge_expansions_are_refused_by_name() {
    for (view, kind, words) in [
        (tensor(1, &[6], &[1]), ErrorKind::Damaged, "outside"),
        (tensor(0, &[2, 2], &[i64::MAX, 1]), ErrorKind::Damaged, "outside"),
        (tensor(5, &[2], &[-1]), ErrorKind::Damaged, "negative"),
        (tensor(0, &[1 << 40], &[0]), ErrorKind::Limit, "expansion_bytes"),
    ] {
        assert_fails(opened(&torch_zip(&[("w", &view)], &SIX)), kind, &["\"w\"", words]);
    }
    assert_fails(
        opened(&mxnet_csr(1 << 40, &[], &[], &[])),
        ErrorKind::Limit,
        &["expansion_bytes"],
    );
    assert_fails(
        values::<f32>(&mxnet_csr(1, &[0, 1], &[2], &[1.0]), "0"),
        ErrorKind::Damaged,
        &["column 2"],
    );
    let doubling = [&b"]"[..], &b"2\x86".repeat(60)].concat();
    assert_fails(opened(&torch_zip(&[("bomb", &doubling)], &SIX)), ErrorKind::Limit, &[]);
    assert_fails(
        opened(&torch_zip(&[("deep", &[&b"]"[..], &b"\x85".repeat(100_000)].concat())], &SIX)),
        ErrorKind::Limit,
        &["nesting"],
    );
}

#[test]
fn a_pickle_runs_nothing_and_its_tensors_can_still_be_had() {
    let folder = Folder::new();
    let command = [&b"cos\nsystem\n"[..], &text("touch ran"), b"\x85R"].concat();
    let object = [
        &b"cpkg\nModel\n)\x81q\x01}("[..],
        &text("w"),
        &tensor(0, &[6], &[1]),
        &text("parent"),
        b"h\x01ub",
    ]
    .concat();
    let path = folder.write(
        "a.ckpt",
        torch_zip(
            &[("x", &command), ("model", &object), ("tied", &tensor(0, &[2, 3], &[3, 1]))],
            &SIX,
        ),
    );
    assert_mentions(&folder.run("convert a.ckpt a.pblob", 0).1, &["os.system", "pkg.Model"]);
    assert_eq!(folder.names(), ["a.ckpt", "a.pblob"]);
    let file = parablob::open(path).unwrap();
    assert_eq!(file.value("x").unwrap(), &Value::tagged("pickle:os.system", vec!["touch ran"]));
    assert!(file.get::<LazyBlob>("model.w").unwrap().is_tied_to(&file.get("tied").unwrap()));
}

#[test]
fn onnx_external_data_stays_in_its_folder_and_is_checked() {
    let folder = Folder::new();
    std::fs::create_dir(folder.join("model")).unwrap();
    ["model/data", "secret"].into_iter().for_each(|name| drop(folder.write(name, floats(&SIX))));
    let read = |pairs: &[(&str, &str)]| {
        let pairs: Vec<_> = pairs
            .iter()
            .flat_map(|(key, value)| {
                nested(13, &[&nested(1, &[key.as_bytes()]), &nested(2, &[value.as_bytes()])])
            })
            .collect();
        let model = onnx(&[&nested(
            5,
            &[&int(1, 2), &int(2, 1), &nested(8, &[b"w"]), &pairs, &int(14, 1)],
        )]);
        parablob::open(folder.write("model/a.onnx", model))?.get::<Blob<f32>>("w")?.into_vec()
    };
    let sha1 = sha1_smol::Sha1::from(floats(&SIX)).digest().to_string();
    assert_eq!(
        read(&[("location", "data"), ("offset", "8"), ("checksum", &sha1)]).unwrap(),
        [2.0, 3.0]
    );
    assert_fails(read(&[("location", "data"), ("checksum", "00")]), ErrorKind::Damaged, &["SHA-1"]);
    assert_fails(read(&[("location", "data"), ("offset", "20")]), ErrorKind::Damaged, &["\"w\""]);
    for outside in ["../secret", folder.join("secret").to_str().unwrap()] {
        assert_fails(
            read(&[("location", outside)]),
            ErrorKind::Damaged,
            &["\"w\"", "not a file in its folder"],
        );
    }
}

#[test]
fn what_lies_around_a_saved_object_is_refused_or_named() {
    let saved = |name| torch_zip(&[(name, &tensor(0, &[6], &[1]))], &SIX);
    for second in ["a", "a longer name"] {
        let joined = [saved("a"), saved(second)].concat();
        assert_fails(opened(&joined), ErrorKind::Unsupported, &["several zip archives"]);
    }
    let legacy = torch_legacy(&[("a", &tensor(0, &[6], &[1]))], &SIX);
    let arrays = zipped(false, &[("a.npy", &npy("'|u1'", "False", "(1,)", &[1]))]);
    for file in [saved("a"), legacy, arrays] {
        assert!(opened(&file).unwrap().warnings().is_empty());
        let longer = opened(&[&file[..], b"extra"].concat()).unwrap();
        assert_mentions(&longer.warnings()[0], &["5 bytes follow"]);
    }
    let later = OpenOptions::new().format(Format::Npz).open_bytes(
        [&b"extra"[..], &zipped(false, &[("a.npy", &npy("'|u1'", "False", "(1,)", &[1]))])]
            .concat(),
    );
    assert_mentions(&later.unwrap().warnings()[0], &["5 bytes precede"]);
}

fn onnx_tensor(name: &str) -> Vec<u8> {
    [int(1, 3), int(2, 1), nested(8, &[name.as_bytes()]), nested(9, &[&floats(&SIX[..3])])].concat()
}

#[test]
fn onnx_functions_training_graphs_and_lone_tensors_are_read() {
    let node = |field, operator: &str, attribute: &[&[u8]]| {
        nested(
            field,
            &[&nested(2, &[b"k"]), &nested(4, &[operator.as_bytes()]), &nested(5, attribute)],
        )
    };
    let value = [nested(1, &[b"value"]), nested(5, &[&onnx_tensor("")])].concat();
    let reference = [nested(1, &[b"value_float"]), nested(21, &[b"alpha"])].concat();
    let function =
        [nested(1, &[b"F"]), node(7, "Constant", &[&value]), node(7, "Constant", &[&reference])];
    let model = [
        onnx(&[&nested(5, &[&onnx_tensor("w")]), &node(1, "F", &[&value])]),
        nested(20, &[&nested(2, &[&nested(5, &[&onnx_tensor("w")])])]),
        nested(25, &[&function.concat()]),
    ];
    let file = opened(&model.concat()).unwrap();
    let names: Vec<_> = file.blobs().into_iter().map(|(name, _)| name).collect();
    assert_eq!(names, ["w", "training_info.0.algorithm.w", "functions.F.k"]);
    assert_eq!(file.warnings().concat(), "tensors in the attribute \"value\" of F are not read");
    assert_eq!(file.warnings()[0].kind(), parablob::WarningKind::NotRead);
    assert_eq!(values::<f32>(&onnx_tensor("x"), "x").unwrap(), SIX[..3]);
    assert_eq!(values::<f32>(&onnx_tensor(""), "blob").unwrap(), SIX[..3]);
}

#[test]
fn an_onnx_model_with_no_producer_names_the_data_that_it_lacks() {
    let location = nested(13, &[&nested(1, &[b"location"]), &nested(2, &[b"weights.bin"])]);
    let graph = nested(7, &[&nested(5, &[&int(1, 3), &int(2, 1), &location, &int(14, 1)])]);
    let folder = Folder::new();
    let path = folder.write("model.pb", [int(1, 9), graph, nested(8, &[&int(2, 18)])].concat());
    assert_fails(parablob::open(path), ErrorKind::NotFound, &["weights.bin"]);
}
