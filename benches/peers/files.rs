//! Files against the safetensors crate, and BlobProto against prost.

use std::fs::{self, File};
use std::path::Path;

use memmap2::Mmap;
use parablob::{AnyBlob, Blob, BlobProto, Format, OpenOptions, SaveOptions, State};
use prost::Message;
use safetensors::SafeTensors;

use crate::Outcome;
use crate::race::{race, time};

fn map(path: &Path) -> Mmap {
    // SAFETY: the benchmark's own files are only ever replaced whole.
    unsafe { Mmap::map(&File::open(path).unwrap()) }.unwrap()
}

/// Neither side pays for deleting the last round's file.
fn timed_save(path: &Path, save: impl FnOnce()) -> f64 {
    drop(fs::remove_file(path));
    File::open(path.parent().unwrap()).unwrap().sync_all().unwrap();
    time(save)
}

pub fn model(name: &str, state: &State, folder: &Path) -> Outcome {
    let ours = folder.join("a.pblob");
    let packed = folder.join("b.pblob");
    let theirs = folder.join("a.safetensors");
    let mut bytes = Vec::new();
    SaveOptions::new().export_to(state, &mut bytes, Format::Safetensors)?;
    let tensors = SafeTensors::deserialize(&bytes)?;
    println!("\n{name}, {} MB, against safetensors", bytes.len() / 1_000_000);
    let save_theirs = |sync: bool| {
        timed_save(&theirs, || {
            safetensors::serialize_to_file(tensors.tensors(), None, &theirs).unwrap();
            if sync {
                File::open(&theirs).unwrap().sync_all().unwrap();
            }
        })
    };
    let save =
        |options: SaveOptions, path: &Path| timed_save(path, || options.save(state, path).unwrap());
    race(
        "save, hashed, not synced / save",
        || save(SaveOptions::new().durable(false), &ours),
        || save_theirs(false),
    );
    race(
        "save, hashed and synced / save and fsync",
        || save(SaveOptions::new(), &ours),
        || save_theirs(true),
    );
    race(
        "save, compressed and synced / save and fsync",
        || save(SaveOptions::new().compress(true), &packed),
        || save_theirs(true),
    );

    let copy_out = || {
        let map = map(&theirs);
        SafeTensors::deserialize(&map)
            .unwrap()
            .iter()
            .map(|(_, view)| view.data().to_vec())
            .collect::<Vec<_>>()
    };
    race(
        "load into new memory, verified / map and copy",
        || time(|| parablob::load(&ours).unwrap()),
        || time(copy_out),
    );
    race(
        "load compressed, verified / map and copy",
        || time(|| parablob::load(&packed).unwrap()),
        || time(copy_out),
    );

    let blank = |(name, blob): (String, &parablob::LazyBlob)| {
        (name, AnyBlob::zeroed(blob.dtype(), blob.shape()).unwrap())
    };
    let mut blobs: Vec<_> = state.blobs().into_iter().map(blank).collect();
    let mut buffers: Vec<_> =
        blobs.iter().map(|(name, blob)| (name.clone(), vec![0u8; blob.size()])).collect();
    race(
        "load into existing blobs, verified / map and copy",
        || {
            time(|| {
                parablob::open(&ours)
                    .unwrap()
                    .load_into(blobs.iter_mut().map(|(name, blob)| (&*name, blob)))
                    .unwrap()
            })
        },
        || {
            time(|| {
                let map = map(&theirs);
                let file = SafeTensors::deserialize(&map).unwrap();
                buffers.iter_mut().for_each(|(name, buffer)| {
                    buffer.copy_from_slice(file.tensor(name).unwrap().data())
                });
            })
        },
    );
    println!(
        "compressed size: {:.2}%",
        100.0 * packed.metadata()?.len() as f64 / bytes.len() as f64
    );
    Ok(())
}

pub fn many_blobs(folder: &Path) -> Outcome {
    let mut state = State::new();
    for number in 0..100_000 {
        state.insert(format!("layers.{number}.weight"), Blob::from(vec![number as f32; 16]))?;
    }
    let ours = folder.join("many.pblob");
    let theirs = folder.join("many.safetensors");
    parablob::save(&state, &ours)?;
    SaveOptions::new().export(&state, &theirs, Format::Safetensors)?;
    println!("\n100,000 blobs, against safetensors");
    race(
        "open",
        || time(|| parablob::open(&ours).unwrap()),
        || time(|| SafeTensors::read_metadata(&map(&theirs)).unwrap()),
    );
    Ok(())
}

/// SINGA's message, as prost would generate it.
#[derive(Message)]
struct Generated {
    #[prost(int32, repeated, packed = "false", tag = "1")]
    shape: Vec<i32>,
    #[prost(float, repeated, tag = "2")]
    data: Vec<f32>,
}

pub fn proto() -> Outcome {
    let values: Vec<_> = (0..1 << 24).map(|value| value as f32).collect();
    let mut blob = Blob::from_slice([4096, 4096], &values)?;
    let mut message = Generated { shape: vec![4096, 4096], data: values };
    let mut ours = Vec::new();
    let mut theirs = Vec::new();
    println!("\nBlobProto of 64 MiB, against prost, both reusing their buffers");
    let mut encode = || {
        theirs.clear();
        message.encode(&mut theirs).unwrap();
    };
    race("encode", || time(|| blob.write_proto(&mut ours).unwrap()), || time(&mut encode));
    assert!(ours == theirs);
    let mut decode = || {
        message.clear();
        message.merge(&theirs[..]).unwrap();
    };
    race(
        "decode",
        || time(|| blob.copy_from_proto(&BlobProto::decode(&ours).unwrap()).unwrap()),
        || time(&mut decode),
    );
    Ok(())
}

/// How saving and loading scale, up to twice the cores.
pub fn threads(state: &State, folder: &Path) -> Outcome {
    let path = folder.join("threads.pblob");
    let cores = std::thread::available_parallelism()?.get();
    for (kind, compress, durable) in
        [("not synced", false, false), ("synced", false, true), ("compressed", true, false)]
    {
        let save = |threads| {
            let options = SaveOptions::new().compress(compress).durable(durable).threads(threads);
            timed_save(&path, || options.save(state, &path).unwrap())
        };
        let load = |threads| {
            let options = OpenOptions::new().threads(threads);
            time(|| options.open(&path).unwrap().load().unwrap())
        };
        for threads in (1..).map(|power| 1 << power).take_while(|&threads| threads <= 2 * cores) {
            race(&format!("save, {kind}, {threads} threads / one"), || save(threads), || save(1));
            if !durable {
                race(&format!("  load it, {threads} threads / one"), || load(threads), || load(1));
            }
        }
    }
    Ok(())
}
