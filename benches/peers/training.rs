//! Random fills against the rand crate, and layouts against a plain copy.

use parablob::{Blob, ChannelLayout, Context, DType, Random, ResourceManager};
use rand::prelude::*;

use crate::Outcome;
use crate::race::{race, time};

pub fn random() -> Outcome {
    const COUNT: usize = 100_000_000;
    // A blob this small is filled on one thread.
    const SMALL: usize = 800_000;
    type Fill = fn(&Random, &mut Blob<f32>);
    let random = ResourceManager::new(0).random(Context::Cpu, "bench")?;
    let mut parts =
        (0..COUNT / SMALL).map(|_| Blob::zeros([SMALL])).collect::<Result<Vec<_>, _>>()?;
    let mut whole = Blob::zeros([COUNT])?;
    let mut theirs = vec![0f32; COUNT];
    let mut generator = StdRng::seed_from_u64(0);
    let uniform = rand_distr::Uniform::new(-1f32, 1.0)?;
    let normal = rand_distr::Normal::new(0f32, 1.0)?;
    let fills: [(_, Fill); 2] = [
        ("uniform", |random, blob| random.uniform(blob, -1.0, 1.0).unwrap()),
        ("normal", |random, blob| random.normal(blob, 0.0, 1.0).unwrap()),
    ];
    println!("\n10^8 f32 values, against StdRng with rand_distr");
    for (name, fill) in fills {
        let mut on_one_thread = || time(|| parts.iter_mut().for_each(|part| fill(&random, part)));
        let peer = || match name {
            "uniform" => time(|| theirs.fill_with(|| uniform.sample(&mut generator))),
            _ => time(|| theirs.fill_with(|| normal.sample(&mut generator))),
        };
        race(&format!("{name}, one thread each"), &mut on_one_thread, peer);
        race(
            &format!("{name}, all threads / ours on one"),
            || time(|| fill(&random, &mut whole)),
            on_one_thread,
        );
    }
    Ok(())
}

pub fn layouts() -> Outcome {
    let shape = [32, 256, 56, 56];
    let from = vec![1u8; 4 * shape.iter().product::<usize>()];
    let mut to = from.clone();
    let mut copy = from.clone();
    let share = from.len().div_ceil(std::thread::available_parallelism()?.get().min(16));
    let mut plain_copy = || {
        let parts = copy.chunks_mut(share).zip(from.chunks(share));
        time(|| {
            std::thread::scope(|scope| {
                parts.for_each(|(to, from)| drop(scope.spawn(|| to.copy_from_slice(from))))
            })
        })
    };
    let layouts = [
        ("channels-last", ChannelLayout::channels_last(DType::F32, shape)?),
        ("blocks of 8", ChannelLayout::blocked(DType::F32, shape, 8)?),
        ("blocks of 16", ChannelLayout::blocked(DType::F32, shape, 16)?),
    ];
    println!("\nf32{shape:?}, against a plain copy on as many threads");
    for (at, (name, layout)) in layouts.iter().enumerate() {
        let (other_name, other) = &layouts[(at + 1) % 3];
        race(&format!("plain to {name}"), || time(|| layout.pack(&from, &mut to)), &mut plain_copy);
        race(
            &format!("{name} to plain"),
            || time(|| layout.unpack(&from, &mut to)),
            &mut plain_copy,
        );
        race(
            &format!("{other_name} to {name}"),
            || time(|| assert!(layout.repack(&**other, &from, &mut to))),
            &mut plain_copy,
        );
    }
    Ok(())
}
