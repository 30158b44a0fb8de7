//! Casting, selecting, renaming, sharding and salvaging.

use parablob::{
    AnyBlob, Blob, DType, ErrorKind, Format, LazyBlob, SaveOptions, State, Store, Value, bf16, f16,
};

use crate::support::*;

fn cast(blob: impl Into<Value>, dtype: DType) -> (AnyBlob, u64) {
    let (state, overflows) = State::from_root(blob).cast(dtype).unwrap();
    (state.get("blob").unwrap(), overflows.counts().values().sum())
}

fn as_f64(blob: AnyBlob) -> Vec<f64> {
    cast(blob, DType::F64).0.into_typed().unwrap().into_vec().unwrap()
}

#[test]
fn casts_round_to_the_nearest_and_ties_to_even() {
    use DType::*;
    for dtype in [F16, BF16, F8E4M3, F8E5M2, F8E4M3Fnuz, F8E5M2Fnuz] {
        let width = dtype.bits() / 8;
        let patterns: Vec<_> = (0..1u32 << (dtype.bits() - 1))
            .flat_map(|bits| bits.to_le_bytes()[..width].to_vec())
            .collect();
        let mut ladder =
            as_f64(AnyBlob::from_bytes(dtype, [patterns.len() / width], &patterns).unwrap());
        ladder.retain(|value| value.is_finite());
        let mut inputs = Vec::new();
        let mut expected = Vec::new();
        for (at, pair) in ladder.windows(2).enumerate() {
            let middle = (pair[0] + pair[1]) / 2.0;
            inputs.extend([
                pair[1],
                middle,
                -middle,
                (middle as f32).next_down().into(),
                (middle as f32).next_up().into(),
            ]);
            expected.extend([pair[1], pair[at % 2], -pair[at % 2], pair[0], pair[1]]);
        }
        let singles: Vec<_> = inputs.iter().map(|&value| value as f32).collect();
        for (found, overflows) in
            [cast(Blob::from(singles), dtype), cast(Blob::from(inputs), dtype)]
        {
            assert!(as_f64(found) == expected && overflows == 0, "{dtype}");
        }
    }
    // Through f32, this would round to a tie and then down.
    assert_eq!(
        as_f64(cast(Blob::from(vec![1.0 + 2f64.powi(-8) + 2f64.powi(-40)]), BF16).0),
        [1.0 + 2f64.powi(-7)]
    );
    for (dtype, large, count) in
        [(F16, f64::INFINITY, 1), (BF16, f64::INFINITY, 1), (F8E4M3, 448.0, 2)]
    {
        let (found, overflows) =
            cast(Blob::from(vec![-f32::MAX, f32::INFINITY, f32::from_bits(0x7f80_0001)]), dtype);
        let found = as_f64(found);
        assert!(
            found[..2] == [-large, large] && found[2].is_nan() && overflows == count,
            "{dtype}"
        );
    }
}

#[test]
fn convert_casts_floats_only_and_reports_overflow() {
    let folder = Folder::new();
    let weight = Blob::from(vec![0.1f32, 1e9]);
    let mut state = state_of([("w", &weight), ("tied", &weight)]);
    state.insert("n", Blob::from(vec![1i64 << 40])).unwrap();
    folder.save("a.pblob", &state);
    assert_mentions(
        &folder.run("convert a.pblob b.pblob --dtype f16", 0).1,
        &["overflow", "w (1)"],
    );
    let halves = Blob::from(vec![f16::from_f32(0.1), f16::INFINITY]);
    let expected = state_of([
        ("w", Value::from(&halves)),
        ("tied", halves.into()),
        ("n", state.value("n").unwrap().clone()),
    ]);
    assert_same(&expected, &parablob::open(folder.join("b.pblob")).unwrap());
    assert_mentions(&folder.run("convert a.pblob b.pblob --dtype i8", 2).1, &["not i8"]);
}

#[test]
fn convert_selects_and_renames_by_pattern() {
    let folder = Folder::new();
    let blob = || Value::from(Blob::from(vec![bf16::ONE]));
    let model = state_of([("module.a.weight", blob()), ("module.a.bias", blob())]);
    folder.save(
        "a.pblob",
        &state_of([
            ("model", model.into()),
            ("moments", vec![blob(), blob()].into()),
            ("epoch", Value::from(3)),
        ]),
    );
    let names = |flags: &str| {
        folder.run(&format!("convert a.pblob b.pblob {flags}"), 0);
        let file = parablob::open(folder.join("b.pblob")).unwrap();
        (
            file.blobs().into_iter().map(|(name, _)| name).collect::<Vec<_>>().join(" "),
            file.value("epoch").is_ok(),
        )
    };
    assert_eq!(names("--exclude model.* --exclude *.0"), ("moments.1".into(), true));
    assert_eq!(
        names("--include model.* --rename *.module.*.bias=*_* --rename model.module.*=*"),
        ("a.weight model_a".into(), false)
    );
    assert_mentions(
        &folder.run("convert a.pblob b.pblob --include modle.*", 2).1,
        &["no name matches"],
    );
    assert_mentions(&folder.run("convert a.pblob b.pblob --rename moments.?=m", 2).1, &["twice"]);
}

#[test]
fn convert_writes_shards_that_open_through_their_index() {
    let folder = Folder::new();
    folder.save(
        "a.pblob",
        &state_of(
            [("a", 100), ("b", 150), ("c", 900), ("d", 1)]
                .map(|(name, count)| (name, Blob::from(weights(1, count)))),
        ),
    );
    folder.run("convert a.pblob model.safetensors --shard-size 1kB", 0);
    assert_eq!(
        folder.names()[3..],
        ["model-00003-of-00003.safetensors", "model.safetensors.index.json"]
    );
    folder.run("diff a.pblob model.safetensors.index.json", 0);
    if folder.can_replace_an_open_file() {
        folder.run("convert . model.safetensors --shard-size 1kB", 0);
    }
    folder.run("diff a.pblob .", 0);
    folder.run("convert a.pblob model.npz --shard-size 1kB", 2);
    folder.run("convert a.pblob . --to safetensors --shard-size 1kB", 2);

    // A folder opens as whichever of the two forms was written last.
    folder.run("convert a.pblob model.safetensors --include a", 0);
    folder.run("diff model.safetensors .", 0);
    folder.run("convert a.pblob model.safetensors --shard-size 1kB", 0);
    folder.run("diff a.pblob .", 0);
}

#[test]
fn salvage_writes_what_is_whole_and_lists_the_rest() {
    let folder = Folder::new();
    let bad = Blob::from(vec![1234.5f32; 500]);
    let good = [("good", Value::from(Blob::from(vec![1u8; 9]))), ("epoch", 3.into())];
    let mut bytes = encoded(
        &state_of([("bad", (&bad).into()), ("tied", bad.into())].into_iter().chain(good.clone())),
        &SaveOptions::new(),
    );
    let at = find(&bytes, &1234.5f32.to_le_bytes());
    bytes[at] ^= 1;
    folder.write("a.pblob", bytes);
    folder.run("convert a.pblob b.pblob", 2);
    assert_mentions(&folder.run("convert a.pblob ./a.pblob --salvage", 2).1, &["another file"]);
    assert_mentions(
        &folder.run("convert a.pblob b.pblob --salvage", 0).1,
        &["\"bad\"", "\"tied\""],
    );
    assert_same(&state_of(good), &parablob::open(folder.join("b.pblob")).unwrap());
}

#[test]
fn a_cast_names_what_it_wipes_out_or_rounds_and_keeps_the_step() {
    let scalar = |value: f32| Value::from(Blob::from_vec([], vec![value]).unwrap());
    let mut mostly_fine = vec![1f32; 200];
    mostly_fine[0] = 1e-44;
    let state = state_of([
        ("tiny", Value::from(Blob::from(vec![0.0f32, -1e-44, 1.0]))),
        ("fine", Blob::from(mostly_fine).into()),
        ("zeros", Blob::from(vec![0.0f32, -0.0, f32::NAN]).into()),
        ("adam.step", scalar(2049.0)),
        ("seen", scalar(257.0)),
        ("rate", scalar(0.3)),
    ]);
    for dtype in [DType::BF16, DType::F8E5M2, DType::F8E5M2Fnuz] {
        let (cast, losses) = state.cast(dtype).unwrap();
        // A second read counts nothing twice.
        drop(cast.load().and_then(|_| cast.load()).unwrap());
        assert_eq!(cast.get::<Blob<f32>>("adam.step").unwrap().to_vec().unwrap(), [2049.0]);
        let warnings = losses.warnings();
        assert!(losses.counts().is_empty() && warnings.len() == 2, "{warnings:?}");
        assert!(warnings[0].ends_with("zero: tiny (1 of 2)") && warnings[1].ends_with(": seen"));
    }
}

#[test]
fn a_cast_leaves_quantized_weights_and_their_scales_alone() {
    use DType::*;
    let folder = Folder::new();
    let codes = || Value::from(AnyBlob::from_bytes(F8E4M3, [1, 2], &[0x38, 0x40]).unwrap());
    let factor = || Value::from(Blob::from(vec![0.3f32]));
    let state = state_of([
        ("a.weight", codes()),
        ("a.weight_scale_inv", factor()),
        ("a.bias", factor()),
        ("b.weight", codes()),
        ("c.logit_scale", factor()),
        ("d.weight", Blob::from_vec([1, 2], vec![1i8, 2]).unwrap().into()),
        ("d.SCB", factor()),
        ("mixer.A_log", factor()),
    ]);
    folder.save("a.pblob", &state);
    let said = folder.run("convert a.pblob b.pblob --dtype bf16", 0).1;
    assert_mentions(
        &said,
        &[
            "types: a.weight (scaled by a.weight_scale_inv)\n",
            "types: a.weight_scale_inv, d.SCB\n",
            "not narrowed: mixer.A_log\n",
            "others do: b.weight\n",
        ],
    );
    let types = || {
        let file = parablob::open(folder.join("b.pblob")).unwrap();
        Vec::from_iter(file.blobs().iter().map(|(_, blob)| blob.dtype()))
    };
    assert_eq!(types(), [F8E4M3, F32, BF16, BF16, BF16, I8, F32, F32]);
    // A scale counts even if it is not among what is written.
    folder.run("convert a.pblob b.pblob --dtype f32 --include *.weight", 0);
    assert_eq!(types(), [F8E4M3, F32, I8]);
}

#[test]
fn a_type_goes_by_its_usual_names_too() {
    use DType::*;
    let names = "bfloat16 fp16 Float16 half torch.float32 fp32 double float8_e4m3fn fp8_e5m2 \
        float8_e4m3fnuz float8_e8m0fnu uint8 int64 complex128";
    let parsed =
        Vec::from_iter(names.split_whitespace().map(|name| name.parse::<DType>().unwrap()));
    let expected =
        [BF16, F16, F16, F16, F32, F32, F64, F8E4M3, F8E5M2, F8E4M3Fnuz, F8E8M0, U8, I64, C128];
    assert_eq!(parsed, expected);
    assert!(DType::ALL.iter().all(|&dtype| dtype.name().parse::<DType>().unwrap() == dtype));
    assert_fails("float8".parse::<DType>(), ErrorKind::InvalidInput, &["f8_e4m3"]);
}

#[test]
fn strides_travel_with_a_blob_and_leave_its_values_row_major() {
    let folder = Folder::new();
    let plain = LazyBlob::from(&Blob::from_vec([2, 1, 3], weights(1, 6)).unwrap());
    let mut turned = plain.clone();
    for wrong in [&[1, 2][..], &[1, 1, 1], &[4, 1, 1], &[0, 1, 1], &[3, usize::MAX, 1]] {
        assert_fails(turned.set_strides(wrong), ErrorKind::InvalidInput, &["not dense"]);
    }
    turned.set_strides(&[3, 3, 1]).unwrap();
    assert_eq!(turned.strides(), None);
    turned.set_strides(&[1, 6, 2]).unwrap();
    assert_ne!(Value::from(turned.clone()), Value::from(plain.clone()));
    let state = state_of([("turned", turned.clone()), ("plain", plain.clone())]);
    let store = Store::open(folder.join("run")).unwrap();
    store.save_async(1, &state).unwrap().wait().unwrap();
    let receipts = [0, 1].map(|rank| store.save_part(2, rank, 2, &state).unwrap());
    store.commit_parts(2, &receipts).unwrap();
    for step in [1, 2] {
        let saved = store.open_step(step).unwrap();
        assert_eq!(bytes_of(&saved.get("turned").unwrap()), bytes_of(&plain));
        let cast = saved.cast(DType::F16).unwrap().0.load().unwrap();
        let strides: Vec<_> = cast.blobs().iter().map(|(_, blob)| blob.strides()).collect();
        assert_eq!(strides, [Some(&[1, 6, 2][..]), None]);
    }
    assert_eq!(turned.slice(&[0..1, 0..1]).unwrap().strides(), None);
    let report = SaveOptions::new().export_to(&state, Vec::new(), Format::Npz).unwrap();
    assert_eq!(report.left_out, ["the strides of turned"]);
}
