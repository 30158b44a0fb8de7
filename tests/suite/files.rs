//! What goes into a `.pblob` file comes out.

use std::fs;

use parablob::{AnyBlob, Blob, DType, ErrorKind, LazyBlob, SaveOptions, State, Writer, bf16};
use rand::prelude::*;

use crate::support::*;

fn both_ways() -> [SaveOptions; 2] {
    [false, true].map(|compress| SaveOptions::new().compress(compress))
}

#[test]
fn every_kind_of_value_round_trips() {
    let path = Folder::new();
    let path = path.join("all.pblob");
    for state in
        [everything(), State::new(), State::from_root(3), State::from_root(Blob::from(vec![1u8]))]
    {
        for options in both_ways() {
            options.save(&state, &path).unwrap();
            assert_same(&state, &parablob::open(&path).unwrap());
            assert_same(&state, &parablob::load(&path).unwrap());
            // SAFETY: the file is only ever replaced.
            assert_same(&state, &unsafe { parablob::open_mapped(&path) }.unwrap().load().unwrap());
            assert!(parablob::open(&path).unwrap().verify().unwrap().damage.is_empty());
        }
    }
}

#[test]
fn tied_blobs_are_stored_once_and_equal_ones_stay_apart() {
    let weight = Blob::from(weights(1, 10_000));
    let bytes = encoded(
        &state_of([("in", &weight), ("out", &weight), ("equal", &weight.snapshot().unwrap())]),
        &SaveOptions::new(),
    );
    assert!((80_000..81_000).contains(&bytes.len()));
    let loaded = opened(&bytes).unwrap().load().unwrap();
    loaded.get::<Blob<f32>>("in").unwrap().mutable_cpu_data().unwrap()[0] = 5.0;
    assert_eq!(
        ["out", "equal"]
            .map(|name| loaded.get::<Blob<f32>>(name).unwrap().to_vec().unwrap()[0] == 5.0),
        [true, false]
    );
}

#[test]
fn the_same_state_gives_the_same_bytes_on_any_number_of_threads() {
    let state = state_of(
        (0..6usize)
            .map(|number| (number, Blob::from(weights(number as u64, number.pow(2) * 90_001)))),
    );
    for options in both_ways() {
        let first = encoded(&state, &options.clone().threads(1));
        assert!(
            [8, 1, 8, 2]
                .iter()
                .all(|&threads| encoded(&state, &options.clone().threads(threads)) == first)
        );
        let folder = Folder::new();
        for durable in [false, true] {
            options.clone().durable(durable).save(&state, folder.join("a.pblob")).unwrap();
            assert!(fs::read(folder.join("a.pblob")).unwrap() == first);
        }
    }
}

#[test]
fn compression_is_exact_at_every_edge() {
    let compress = SaveOptions::new().compress(true);
    for &dtype in DType::ALL {
        let (step, chunk) = if dtype.bits() < 8 {
            (4, if dtype.bits() == 6 { MIB } else { 2 * MIB })
        } else {
            (1, 8 * MIB / dtype.bits())
        };
        let state = state_of(
            [0, step, chunk - step, chunk, chunk + step]
                .map(|count| (count, patterned(dtype, &[count], 3))),
        );
        assert_same(&state, &opened(&encoded(&state, &compress)).unwrap());
    }
    let state = state_of([(
        "patterns",
        Blob::from((0..=u16::MAX).map(bf16::from_bits).collect::<Vec<_>>()),
    )]);
    assert_same(&state, &opened(&encoded(&state, &compress)).unwrap());
}

#[test]
fn compression_suits_itself_to_the_data() {
    let fraction = |blob: AnyBlob| {
        encoded(&state_of([("w", &blob)]), &SaveOptions::new().compress(true)).len() as f64
            / blob.size() as f64
    };
    let trained = weights(1, MIB);
    assert!(
        fraction(
            Blob::from(trained.iter().map(|&value| bf16::from_f32(value)).collect::<Vec<_>>())
                .into()
        ) < 0.67
    );
    assert!(
        fraction(
            Blob::from(
                trained
                    .iter()
                    .map(|&value| if value > 0.046 { value } else { 0.0 })
                    .collect::<Vec<_>>()
            )
            .into()
        ) < 0.08
    );
    assert!(fraction(Blob::from(trained[..1000].repeat(1000)).into()) < 0.02);
    assert!(
        fraction(
            Blob::from(
                StdRng::seed_from_u64(1).random_iter::<u64>().take(MIB / 4).collect::<Vec<_>>()
            )
            .into()
        ) < 1.001
    );
}

#[test]
fn any_box_can_be_read() {
    let mut random = StdRng::seed_from_u64(1);
    let shape = [9, 301, 257];
    let blob =
        Blob::from_vec(shape, (0..shape.iter().product::<usize>() as u32).collect()).unwrap();
    for options in both_ways() {
        let stored: LazyBlob =
            opened(&encoded(&state_of([("w", &blob)]), &options)).unwrap().get("w").unwrap();
        for _ in 0..30 {
            let [a, b, c] = shape.map(|dim| {
                let start = random.random_range(0..=dim);
                if random.random() { 0..dim } else { start..random.random_range(start..=dim) }
            });
            let found = stored
                .read_box(&[a.clone(), b.clone(), c.clone()])
                .unwrap()
                .into_typed::<u32>()
                .unwrap();
            assert_eq!(found.shape(), [a.len(), b.len(), c.len()]);
            let rows = a.flat_map(|i| b.clone().map(move |j| (i * shape[1] + j) * shape[2]));
            assert!(
                found
                    .to_vec()
                    .unwrap()
                    .into_iter()
                    .eq(rows.flat_map(|row| c.clone().map(move |k| (row + k) as u32)))
            );
        }
        assert_fails(stored.read_box(&[0..10]), ErrorKind::InvalidInput, &["\"w\"", "not inside"]);
    }
    let packed = LazyBlob::from(&AnyBlob::from_bytes(DType::F4, [2, 4], &[1, 2, 3, 4]).unwrap());
    assert_eq!(*packed.read_box(&[0..2, 2..4]).unwrap().cpu_data().unwrap(), [2, 4]);
    assert_fails(packed.read_box(&[0..2, 1..3]), ErrorKind::InvalidInput, &["splits a byte"]);
}

#[test]
fn mapped_blobs_are_the_files_pages_until_written() {
    let folder = Folder::new();
    let values = weights(1, MIB);
    let path = folder.save("a.pblob", &state_of([("w", Blob::from(values.clone()))]));
    // SAFETY: the file is only ever replaced.
    let file = unsafe { parablob::open_mapped(&path) }.unwrap();
    let mut first = file.get::<Blob<f32>>("w").unwrap();
    let second = file.get::<Blob<f32>>("w").unwrap();
    assert_eq!(first.cpu_data().unwrap().as_ptr(), second.cpu_data().unwrap().as_ptr());
    first.mutable_cpu_data().unwrap()[0] = 9.0;
    if folder.can_replace_an_open_file() {
        parablob::save(&state_of([("w", &first)]), &path).unwrap();
    }
    drop(file);
    assert!(second.to_vec().unwrap() == values && first.to_vec().unwrap()[1..] == values[1..]);
}

#[test]
fn tiny_blobs_are_aligned_and_cost_no_page_each() {
    let folder = Folder::new();
    let blob = |number: usize| {
        if number.is_multiple_of(2) {
            Blob::from(vec![1u8; 3]).into_any()
        } else {
            Blob::from(vec![number as f32; 2]).into_any()
        }
    };
    let path = folder
        .save("a.pblob", &state_of((0..50_000).map(|number| (format!("t{number}"), blob(number)))));
    assert!(fs::metadata(&path).unwrap().len() < 50_000 * 70);
    // SAFETY: nothing changes the file.
    for file in [parablob::open(&path), unsafe { parablob::open_mapped(&path) }] {
        let loaded = file.unwrap().load().unwrap();
        assert!(loaded.blobs().iter().all(|(_, blob)| {
            blob.read().unwrap().cpu_data().unwrap().as_ptr().addr().is_multiple_of(64)
        }));
        assert_eq!(loaded.get::<Blob<f32>>("t49999").unwrap().to_vec().unwrap(), [49_999.0; 2]);
    }
}

#[test]
fn a_streamed_file_is_the_file_that_save_writes() {
    let folder = Folder::new();
    let path = folder.join("a.pblob");
    let blob = Blob::from(weights(1, 300_000));
    let mut writer = Writer::create(&path, &SaveOptions::new()).unwrap();
    writer.insert("w", &blob).unwrap();
    assert_fails(writer.insert("w", 1), ErrorKind::AlreadyExists, &["a.pblob"]);
    writer.insert("epoch", 2).unwrap();
    assert!(!path.exists());
    writer.finish().unwrap();
    let state = state_of([("w", parablob::Value::from(blob)), ("epoch", 2.into())]);
    assert!(fs::read(&path).unwrap() == encoded(&state, &SaveOptions::new()));

    Writer::create(&path, &SaveOptions::new()).unwrap().insert("abandoned", 1).unwrap();
    assert_same(&state, &parablob::open(&path).unwrap());
    assert_eq!(folder.names(), ["a.pblob"]);
}

#[test]
#[ignore = "needs 9 GiB of memory and 4 GiB of disk"]
fn a_blob_past_four_gibibytes_round_trips() {
    let folder = Folder::new();
    let mut blob = Blob::<u8>::zeros([(1 << 32) + 1]).unwrap();
    blob.mutable_cpu_data()
        .unwrap()
        .chunks_mut(4099)
        .enumerate()
        .for_each(|(at, run)| run.fill(at as u8 | 1));
    for options in both_ways() {
        options.save(&state_of([("w", &blob)]), folder.join("a.pblob")).unwrap();
        let copy: Blob<u8> = parablob::open(folder.join("a.pblob")).unwrap().get("w").unwrap();
        assert!(*copy.cpu_data().unwrap() == *blob.cpu_data().unwrap());
    }
}

#[cfg(target_os = "linux")]
#[test]
fn four_gibibytes_stream_to_a_pipe_in_little_memory() {
    if child_argument().is_none() {
        return assert!(child("").status().unwrap().success());
    }
    let (mut output, input) = std::io::pipe().unwrap();
    let reader =
        std::thread::spawn(move || std::io::copy(&mut output, &mut std::io::sink()).unwrap());
    let mut writer = Writer::new(input, &SaveOptions::new()).unwrap();
    let mut blob = Blob::<u8>::zeros([64 * MIB]).unwrap();
    for number in 0..64 {
        blob.mutable_cpu_data().unwrap().fill(number);
        writer.insert(format!("layer{number}"), &blob).unwrap();
    }
    writer.finish().unwrap();
    assert!(reader.join().unwrap() > 1 << 32);
    assert!(peak_memory() < 256 * MIB, "{}", peak_memory());
}

#[test]
fn a_step_is_mapped_too_and_equal_blobs_do_not_share_pages() {
    let folder = Folder::new();
    let store = parablob::Store::open(folder.join("run")).unwrap();
    let state = state_of(["a", "b"].map(|name| (name, patterned(DType::U8, &[MIB + 5], 1))));
    for step in [1, 2] {
        store.save(step, &state).unwrap();
        // SAFETY: no file of a store changes.
        let file = unsafe { parablob::open_mapped(folder.join(&format!("run@{step}"))) }.unwrap();
        let blobs = ["a", "a", "b"].map(|name| file.get::<Blob<u8>>(name).unwrap());
        let [a, again, b] = blobs.each_ref().map(|blob| blob.cpu_data().unwrap().as_ptr());
        assert!(a == again && a != b, "step {step}");
        assert_same(&state, &file);
    }
}

#[test]
fn targets_that_overlap_in_another_librarys_memory_load_if_their_values_agree() {
    let mut memory = [0u32; 8];
    let start = memory.as_mut_ptr();
    let load = |saved: [Vec<u32>; 3]| {
        let mut targets = [(0, 8), (2, 3), (4, 4)].map(|(offset, count)| {
            // SAFETY: the ranges are inside `memory`, which nothing else touches meanwhile.
            unsafe {
                parablob::AnyBlob::from_cpu_pointer(
                    DType::U32,
                    [count],
                    start.add(offset).cast(),
                    (),
                )
            }
            .unwrap()
        });
        let names = ["flat", "a", "b"];
        state_of(names.into_iter().zip(saved.map(Blob::from)))
            .load_into(names.into_iter().zip(&mut targets))
    };
    load([(1..9).collect(), vec![3, 4, 5], vec![5, 6, 7, 8]]).unwrap();
    let disagreeing = load([vec![9; 8], vec![9; 3], vec![9, 9, 0, 9]]);
    assert_fails(disagreeing, parablob::ErrorKind::Mismatch, &["\"b\"", "overlaps", "\"flat\""]);
    assert_eq!(memory, [1, 2, 3, 4, 5, 6, 7, 8]);
}
