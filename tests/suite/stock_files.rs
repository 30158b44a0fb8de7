//! What safetensors and `.pt` files of ours have in common with a `.pblob` file.

use std::fs;
use std::io::{Cursor, Read, Write};

use parablob::{
    Blob, DType, ErrorKind, Format, LazyBlob, OpenOptions, Progress, SaveOptions, State, Store,
    Value, Writer,
};
use rand::prelude::*;

use crate::fixtures::fixture;
use crate::support::*;

const NAMES: [&str; 2] = ["a.safetensors", "a.pt"];

/// A safetensors file names a framework, whether or not the state did.
fn marked(mut state: State) -> State {
    state.metadata_mut().insert("format".into(), "pt".into());
    state
}

pub fn saved(name: &str, state: &State) -> Vec<u8> {
    let folder = Folder::new();
    assert!(SaveOptions::new().save_with_warnings(state, folder.join(name)).unwrap().is_empty());
    fs::read(folder.join(name)).unwrap()
}

fn with_strides(blob: &LazyBlob, strides: &[usize]) -> Value {
    let mut blob = blob.clone();
    blob.set_strides(strides).unwrap();
    blob.into()
}

/// What a flat list of tensors has no place for. Fixtures hold it, so it never changes.
fn awkward() -> State {
    let blob = |seed| LazyBlob::from(&patterned(DType::F16, &[2, 3, 4], seed));
    let shared = blob(5);
    marked(state_of([
        ("a.b", Value::from(blob(1))),
        ("a", state_of([("b", blob(2))]).into()),
        ("a.b#2", blob(3).into()),
        ("__metadata__", blob(4).into()),
        ("", with_strides(&blob(6), &[12, 1, 3])),
        ("one way", with_strides(&shared, &[1, 2, 6])),
        ("another", shared.into()),
        ("all", everything().into()),
    ]))
}

/// Blobs of several chunks, whose sizes put no two on the same side of a page.
fn large() -> State {
    let tied = Value::from(patterned(DType::BF16, &[MIB + 3], 1));
    let turned = LazyBlob::from(&patterned(DType::F32, &[700, 501], 4));
    marked(state_of([
        ("odd", patterned(DType::U8, &[3 * MIB + 1], 2).into()),
        ("tied", tied.clone()),
        ("six", patterned(DType::F6E2M3, &[MIB + 4], 3).into()),
        ("turned", with_strides(&turned, &[1, 700])),
        ("again", tied),
        ("epoch", 3.into()),
    ]))
}

fn strides_of(state: &State) -> Vec<Option<Vec<usize>>> {
    state.blobs().iter().map(|(_, blob)| blob.strides().map(<[_]>::to_vec)).collect()
}

#[test]
fn any_state_comes_back_whole_and_verified() {
    let lone = marked(State::from_root(patterned(DType::C128, &[], 1)));
    for name in NAMES {
        for state in [awkward(), large(), lone.clone(), marked(State::new())] {
            let file = opened(&saved(name, &state)).unwrap();
            assert_eq!(Some(file.format()), Format::from_extension(name));
            assert_same(&state, &file);
            assert_eq!(strides_of(&state), strides_of(&file));
            let found = file.verify().unwrap();
            assert!(found.has_checksums && found.damage.is_empty() && file.warnings().is_empty());
        }
    }
}

#[test]
fn the_first_stock_files_that_we_wrote_open_whole() {
    for name in NAMES {
        assert_same(&awkward(), &parablob::open(fixture("stock-1").join(name)).unwrap());
    }
}

#[test]
fn every_road_gives_the_same_bytes() {
    let folder = Folder::new();
    let state = large().select(|name, _| !["epoch", "turned"].contains(&name));
    for name in NAMES {
        let (path, expected) = (folder.join(name), saved(name, &state));
        for options in [SaveOptions::new().threads(1), SaveOptions::new().threads(5).durable(false)]
        {
            let progress = Progress::new();
            options.clone().progress(&progress).save_async(&state, &path).unwrap().wait().unwrap();
            assert!(fs::read(&path).unwrap() == expected, "{name}");
            assert!(progress.bytes() > 5 << 20 && progress.bytes() < expected.len() as u64);
            let mut streamed = Vec::new();
            options.export_to(&state, &mut streamed, Format::for_output(name).unwrap()).unwrap();
            assert!(streamed == expected, "{name}");
        }
        let cancelled = Progress::new();
        cancelled.cancel();
        let saved = SaveOptions::new().progress(&cancelled).save(&large(), &path);
        assert_fails(saved, ErrorKind::Cancelled, &[]);
        assert!(fs::read(&path).unwrap() == expected);
    }
}

#[test]
fn five_hundred_flipped_bits_give_no_wrong_value() {
    let state = awkward();
    let mut random = StdRng::seed_from_u64(1);
    for name in NAMES {
        let sound = saved(name, &state);
        let mut refused = 0;
        for _ in 0..500 {
            let mut bytes = sound.clone();
            bytes[random.random_range(0..sound.len())] ^= 1 << random.random_range(0..8);
            // A zip archive has dates and padding, which no checksum covers and no value needs.
            match opened(&bytes).and_then(|file| file.load()) {
                Ok(loaded) => assert_same(&state, &loaded),
                Err(_) => refused += 1,
            }
        }
        assert!(refused >= if name == "a.pt" { 200 } else { 500 }, "{name}: {refused}");
    }
}

#[test]
fn no_flip_in_an_archives_directory_changes_a_value_or_a_type() {
    let state = state_of([("w", Value::tagged("numpy.ndarray", Blob::from(vec![1u8, 2])))]);
    let sound = saved("a.pt", &state);
    for bit in 8 * find(&sound, b"PK\x01\x02")..8 * sound.len() {
        let mut bytes = sound.clone();
        bytes[bit / 8] ^= 1 << (bit % 8);
        if let Ok(loaded) = opened(&bytes).and_then(|file| file.load()) {
            assert_same(&state, &loaded);
        }
    }
}

#[test]
fn damage_is_found_however_a_blob_is_read_and_spares_the_others() {
    let folder = Folder::new();
    let state = large();
    let values = bytes_of(&state.get("tied").unwrap());
    for name in NAMES {
        let sound = saved(name, &state);
        let needle = &values[MIB + 8..][..32];
        let first = find(&sound, needle);
        // Other tools read each copy of a tied tensor.
        let copy = sound[first + 1..].windows(32).position(|window| window == needle);
        assert_eq!(copy.is_some(), name == "a.safetensors");
        for at in [first].into_iter().chain(copy.map(|at| first + 1 + at)) {
            let mut bytes = sound.clone();
            bytes[at] ^= 4;
            let path = folder.write(name, &bytes);
            let open = || parablob::open(&path).unwrap();
            assert_fails(open().load(), ErrorKind::Damaged, &[name, "tied"]);
            let slice = open().get::<LazyBlob>("again").unwrap().read_box(&[MIB / 2..MIB / 2 + 9]);
            assert_fails(slice, ErrorKind::Damaged, &[]);
            // SAFETY: nothing changes the file while it is open.
            assert_fails(
                unsafe { parablob::open_mapped(&path) }.unwrap().load(),
                ErrorKind::Damaged,
                &[],
            );
            assert_mentions(&folder.run(&format!("verify {name}"), 1).0, &["\"tied\""]);
            assert_eq!(open().salvage().unwrap().0.blobs().len(), 3);
            drop(OpenOptions::new().verify(false).open(&path).unwrap().load().unwrap());
        }
        let file = opened(&sound).unwrap();
        let part = file.get::<LazyBlob>("tied").unwrap().slice(&[5..MIB]).unwrap();
        assert!(bytes_of(&part) == values[10..2 * MIB]);
    }
}

/// The same archive from another writer, with one entry changed.
fn rezipped(bytes: &[u8], wanted: &str, change: impl Fn(&mut Vec<u8>)) -> Vec<u8> {
    let mut archive = zip::ZipArchive::new(Cursor::new(bytes)).unwrap();
    let mut copy = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for at in 0..archive.len() {
        let mut entry = archive.by_index(at).unwrap();
        let mut contents = Vec::new();
        entry.read_to_end(&mut contents).unwrap();
        let name = entry.name().unwrap().into_owned();
        assert_eq!(entry.data_start().unwrap() % 64, 0);
        if name.ends_with(wanted) {
            change(&mut contents);
        }
        copy.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        copy.write_all(&contents).unwrap();
    }
    copy.finish().unwrap().into_inner()
}

#[test]
fn our_record_counts_only_while_it_agrees_with_the_archive() {
    let state = state_of([("epoch", Value::from(77)), ("w", Blob::from(vec![1f32; 4]).into())]);
    let sound = saved("a.pt", &state);
    assert_same(&state, &opened(&rezipped(&sound, "nothing", |_| ())).unwrap());
    let edited = rezipped(&sound, "data.pkl", |pickle| {
        let at = find(pickle, b"KM");
        pickle[at + 1] = 78;
    });
    let edited = opened(&edited).unwrap();
    assert_eq!(edited.get::<u8>("epoch").unwrap(), 78);
    assert_mentions(&edited.warnings()[0], &["another tool"]);

    let lie = |entry, change: fn(&mut Vec<u8>)| opened(&rezipped(&sound, entry, change));
    assert_fails(lie("data/0", |values| values.truncate(12)), ErrorKind::Damaged, &["12 bytes"]);
    let longer = lie("parablob.tree", |record| *record.last_mut().unwrap() = 5);
    assert_fails(longer, ErrorKind::Damaged, &["f32[5]"]);
    assert_fails(lie("parablob.tree", |record| record[1] = 2), ErrorKind::TooNew, &["version 2"]);
}

#[test]
fn one_rule_gives_every_call_the_format_of_a_name() {
    let folder = Folder::new();
    let state = state_of([("w", Blob::from(vec![1f32]))]);
    folder.save("source.pblob", &state);
    let store = parablob::StoreOptions::new().compress(true).open(folder.join("run")).unwrap();
    store.save(1, &state).unwrap();
    let command = |line: String| folder.command(&line).output().unwrap().status.success();
    let series = parablob::Series::open([store.path()]).unwrap();
    let options = SaveOptions::new();
    let calls: [&dyn Fn(&str) -> bool; 6] = [
        &|name| parablob::save(&state, folder.join(name)).is_ok(),
        &|name| options.save_async(&state, folder.join(name)).and_then(|save| save.wait()).is_ok(),
        &|name| Store::export(&store, 1, folder.join(name)).is_ok(),
        &|name| {
            series.export_average(&parablob::Averaging::Mean, folder.join(name), &options).is_ok()
        },
        &|name| command(format!("convert source.pblob {name}")),
        &|name| command(format!("average run --output {name}")),
    ];
    let torch =
        ["a.pt", "a.pth", "a.bin", "a.CKPT", "a.pth.tar"].map(|name| (name, Some(Format::Pytorch)));
    let others = [
        ("a.safetensors", Some(Format::Safetensors)),
        ("a.npz", Some(Format::Npz)),
        ("a.params", Some(Format::Mxnet)),
        ("a.pblob", Some(Format::Pblob)),
        ("a.0.25", Some(Format::Pblob)),
        ("a", Some(Format::Pblob)),
        ("a.onnx", None),
        ("a.gguf", None),
    ];
    for (name, format) in torch.into_iter().chain(others) {
        for (number, call) in calls.iter().enumerate() {
            assert_eq!(call(name), format.is_some(), "{name} {number}");
            let found = parablob::open(folder.join(name)).ok().map(|file| file.format());
            assert_eq!(found, format, "{name} {number}");
            drop(fs::remove_file(folder.join(name)));
        }
        match Writer::create(folder.join(name), &options) {
            Ok(_) => assert_eq!(format, Some(Format::Pblob)),
            refused => drop(assert_fails(refused, ErrorKind::Unsupported, &[name, ".pblob"])),
        }
    }
}

#[test]
fn a_save_loses_nothing_whatever_the_name() {
    let folder = Folder::new();
    let blob = || Value::from(Blob::from(vec![1f32]));
    let tied = blob();
    for (state, reason) in [
        (state_of([("a", tied.clone()), ("b", tied)]), "ties"),
        (state_of([("epoch", 3)]), "epoch"),
        (state_of([(1, blob())]), "keys are strings"),
        (state_of([("inner", state_of([("w", blob())]))]), "nesting"),
    ] {
        let saved = parablob::save(&state, folder.join("a.npz"));
        assert_fails(saved, ErrorKind::Unsupported, &["a.npz", reason, ".pblob"]);
        assert!(folder.names().is_empty());
    }
    for name in NAMES {
        let said =
            SaveOptions::new().compress(true).save_with_warnings(&awkward(), folder.join(name));
        assert_mentions(&said.unwrap()[0], &[name, "not compressed"]);
        assert_same(&awkward(), &parablob::open(folder.join(name)).unwrap());
        // Earlier releases wrote our own format under these names.
        fs::copy(fixture("release-1.1/raw.pblob"), folder.join(name)).unwrap();
        assert_same(&everything(), &parablob::open(folder.join(name)).unwrap());
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_save_takes_little_memory_beyond_the_state() {
    alone(|| {
        // Memory that was never written to is not resident.
        let state = state_of([("w", Blob::<u8>::zeros([400 * MIB]).unwrap())]);
        let folder = Folder::new();
        for name in NAMES {
            SaveOptions::new().threads(16).save(&state, folder.join(name)).unwrap();
            assert!(parablob::open(folder.join(name)).unwrap().verify().unwrap().damage.is_empty());
        }
        assert!(peak_memory() < 200 * MIB, "{}", peak_memory());
    });
}

#[cfg(feature = "testing")]
#[test]
fn testing_a_gpus_values_go_to_a_stock_file_and_back_with_no_copy_left_on_the_host() {
    let gpu = parablob::testing::SimulatedGpu::new();
    let folder = Folder::new();
    let values = weights(1, MIB / 2 + 3);
    let on_the_gpu = |values: Vec<f32>| {
        let mut blob = Blob::from(values);
        drop(blob.mutable_gpu_data_on(&gpu.stream()).unwrap());
        blob
    };
    for name in NAMES {
        let (source, mut target) =
            (on_the_gpu(values.clone()), on_the_gpu(vec![0.0; values.len()]));
        parablob::save(&state_of([("w", &source)]), folder.join(name)).unwrap();
        parablob::open(folder.join(name)).unwrap().load_into([("w", &mut target)]).unwrap();
        assert_eq!([source.head(), target.head()], [parablob::Head::AtGpu; 2]);
        assert!(target.to_vec().unwrap() == values);
    }
}

#[test]
fn a_transposed_blob_of_several_slabs_is_read_once_on_its_way_to_torchs_order() {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    static READ: AtomicUsize = AtomicUsize::new(0);
    let (rows, columns) = (40, MIB / 16);
    // Each element is a c128, whose first byte is its row.
    let fill = move |offset: usize, to: &mut [u8]| {
        READ.fetch_add(to.len(), Relaxed);
        to.fill(0);
        (0..to.len()).step_by(16).for_each(|at| to[at] = ((offset + at) / MIB) as u8);
        Ok(())
    };
    let blob = LazyBlob::from_bytes_fn(DType::C128, [rows, columns], fill).unwrap();
    let bytes = saved("a.pt", &State::from_root(with_strides(&blob, &[1, rows])));
    assert_eq!(READ.load(Relaxed), blob.size());
    let mut archive = zip::ZipArchive::new(Cursor::new(&bytes)).unwrap();
    let start = archive.by_name("archive/data/0").unwrap().data_start().unwrap() as usize;
    let firsts = bytes[start..][..blob.size()].iter().step_by(16);
    assert!(firsts.enumerate().all(|(at, &row)| usize::from(row) == at % rows));
}
