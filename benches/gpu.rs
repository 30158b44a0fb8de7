//! Our transfers against a plain pinned copy, and our load to a GPU against safetensors'.
//!
//!     cargo bench --bench gpu -- [--require-gpu] [MEBIBYTES]

#[path = "peers/race.rs"]
mod race;

use std::process::Command;
use std::ptr::null_mut;

use cudarc::driver::sys;
use parablob::{Blob, Context, Format, ResourceManager, SaveOptions, State, Stream};
use race::{race, report, time};

/// Prints the seconds of each of several loads, after one that warms up.
const SAFETENSORS_LOAD: &str = "
import sys, time, torch
from safetensors.torch import load_file
for round in range(12):
    start = time.perf_counter()
    tensors = load_file(sys.argv[1], device='cuda:0')
    torch.cuda.synchronize()
    if round: print(time.perf_counter() - start)
    del tensors
";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let stream = match Stream::shared(0) {
        Err(error) if std::env::args().all(|word| word != "--require-gpu") => {
            println!("the GPU benchmark was skipped: {error}");
            return Ok(());
        }
        stream => stream?,
    };
    let bytes = std::env::args().find_map(|word| word.parse::<usize>().ok()).unwrap_or(1024) << 20;
    println!("{}, {} MiB: ours, the peer, and our speed", parablob::gpus()?[0].name, bytes >> 20);
    transfers(&stream, bytes)?;
    loads(&stream, bytes)
}

fn transfers(stream: &Stream, bytes: usize) -> Result<(), Box<dyn std::error::Error>> {
    let mut device = 0;
    let mut context = null_mut();
    let mut pinned = null_mut();
    // SAFETY: the driver is loaded, and each call writes only what it is given.
    unsafe {
        sys::cuDeviceGet(&mut device, 0).result()?;
        sys::cuDevicePrimaryCtxRetain(&mut context, device).result()?;
        sys::cuCtxSetCurrent(context).result()?;
        sys::cuMemHostAlloc(&mut pinned, bytes, 0).result()?;
    }
    let mut blob = Blob::<u8>::zeros([bytes])?;
    let mut target = Blob::<u8>::zeros([bytes])?;
    let address = target.mutable_gpu_data()?.as_mut_ptr() as u64;
    let raw_stream = stream.as_raw().cast();
    let plain = |upload: bool| {
        time(|| {
            // SAFETY: both ranges have this size, and nothing else uses them before the stream is idle.
            let queued = unsafe {
                match upload {
                    true => sys::cuMemcpyHtoDAsync_v2(address, pinned, bytes, raw_stream),
                    false => sys::cuMemcpyDtoHAsync_v2(pinned, address, bytes, raw_stream),
                }
            };
            queued.result().unwrap();
            stream.synchronize().unwrap();
        })
    };
    let upload = || {
        blob.write_only_cpu_data().unwrap().fill(1);
        time(|| blob.gpu_data().map(drop).unwrap())
    };
    race("upload / pinned copy", upload, || plain(true));
    let download = || {
        blob.mutable_gpu_data().unwrap();
        time(|| blob.cpu_data().map(drop).unwrap())
    };
    race("download / pinned copy", download, || plain(false));
    Ok(())
}

fn loads(stream: &Stream, bytes: usize) -> Result<(), Box<dyn std::error::Error>> {
    let folder = tempfile::tempdir()?;
    let random = ResourceManager::new(0).random(Context::Gpu(0), "bench")?;
    let mut blobs = Vec::new();
    let mut state = State::new();
    for layer in 0..64 {
        let mut blob = Blob::<f32>::zeros([bytes / 64 / 4])?;
        random.normal(&mut blob, 0.0, 0.02)?;
        state.insert(layer.to_string(), &blob)?;
        blobs.push((layer.to_string(), blob));
    }
    let ours = folder.path().join("a.pblob");
    let theirs = folder.path().join("a.safetensors");
    parablob::save(&state, &ours)?;
    SaveOptions::new().export(&state, &theirs, Format::Safetensors)?;
    let mut load = || {
        let targets = blobs.iter_mut().map(|(name, blob)| (&*name, blob));
        time(|| {
            parablob::open(&ours)
                .and_then(|file| file.load_into(targets))
                .and(stream.synchronize())
                .unwrap()
        })
    };
    let our_times: Vec<_> = (0..12).map(|_| load()).collect();
    let output = Command::new("python3").args(["-c", SAFETENSORS_LOAD]).arg(theirs).output();
    match output.ok().filter(|output| output.status.success()) {
        Some(output) => {
            let their_times = String::from_utf8(output.stdout)?
                .lines()
                .map(str::parse)
                .collect::<Result<Vec<_>, _>>()?;
            report(
                "verified load from a warm file / safetensors to the GPU",
                &our_times[1..],
                &their_times,
            );
        }
        None => println!(
            "verified load from a warm file: {:.1} GB/s at best; safetensors was skipped, since python3 cannot load it to a GPU",
            bytes as f64 / 1e9 / our_times.iter().copied().fold(f64::MAX, f64::min)
        ),
    }
    Ok(())
}
