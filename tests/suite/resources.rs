//! Random numbers, temp space and private layouts.

use std::collections::HashSet;

use parablob::{
    AnyBlob, Blob, ChannelLayout, Context::*, DType, ErrorKind, Head, Random, Request,
    ResourceManager, Result, SaveOptions, bf16,
};

use crate::support::*;

fn random(seed: u64) -> Random {
    ResourceManager::new(seed).random(Cpu, "test").unwrap()
}

fn drawn<T: parablob::Element>(
    count: usize,
    fill: impl FnOnce(&mut Blob<T>) -> Result<()>,
) -> Vec<T> {
    let mut blob = Blob::zeros([count]).unwrap();
    fill(&mut blob).unwrap();
    blob.into_vec().unwrap()
}

/// Kolmogorov and Smirnov's test at the 0.1% level, against a density that need not be normalised.
#[track_caller]
fn assert_follows(mut values: Vec<f32>, (low, high): (f64, f64), density: impl Fn(f64) -> f64) {
    const CELLS: usize = 20_000;
    values.sort_by(f32::total_cmp);
    let at = |cell: f64| low + (high - low) * cell / CELLS as f64;
    let masses: Vec<_> = (0..CELLS).map(|cell| density(at(cell as f64 + 0.5))).collect();
    let total = masses.iter().sum::<f64>();
    let mut below = 0.0;
    let count = values.len() as f64;
    for (cell, mass) in masses.iter().enumerate() {
        below += mass / total;
        let found = values.partition_point(|&value| f64::from(value) <= at(cell as f64 + 1.0))
            as f64
            / count;
        assert!(
            (found - below).abs() < 1.95 / count.sqrt(),
            "at {}: {found} against {below}",
            at(cell as f64)
        );
    }
}

#[test]
fn floats_follow_their_distributions() {
    let random = random(1);
    assert_follows(drawn(500_000, |blob| random.uniform(blob, -2.0, 5.0)), (-2.0, 5.0), |_| 1.0);
    let normals: Vec<f32> = drawn(2_000_000, |blob| random.normal(blob, 0.0, 1.0));
    for lag in 1..5 {
        let correlation: f64 = normals
            .iter()
            .zip(&normals[lag..])
            .map(|(a, b)| f64::from((a * a - 1.0) * (b * b - 1.0) + a * b))
            .sum();
        assert!((correlation / 2e6).abs() < 0.007);
    }
    assert!((85..170).contains(&normals.iter().filter(|value| value.abs() > 4.0).count()));
    assert_follows(normals, (-8.0, 8.0), |x| (-x * x / 2.0).exp());
    for (low, high) in
        [(-2.0, 2.0), (-0.1, 0.3), (0.0, f32::INFINITY), (3.0, 3.2), (-9.0, -6.0), (1.0, 2.1)]
    {
        let values: Vec<f32> = drawn(50_000, |blob| {
            random.truncated_normal(blob, 1.0, 2.0, 1.0 + 2.0 * low, 1.0 + 2.0 * high)
        });
        assert_follows(
            values.iter().map(|value| (value - 1.0) / 2.0).collect(),
            (low.into(), high.min(8.0).into()),
            |x| (-x * x / 2.0).exp(),
        );
    }
    assert_eq!(
        drawn::<f32>(2, |blob| random.truncated_normal(blob, 0.0, 1e-30, 1e30, 2e30)),
        [1e30; 2]
    );
    let narrow: Vec<bf16> = drawn(10_000, |blob| random.uniform(blob, 0.1, 1.0));
    assert!(narrow.iter().all(|value| (0.1..1.0).contains(&value.to_f32())));
}

#[test]
fn counts_follow_their_distributions() {
    let random = random(2);
    let assert_even = |counts: &[usize], expected: f64| {
        let chi_squared: f64 =
            counts.iter().map(|&count| (count as f64 - expected).powi(2) / expected).sum();
        assert!(chi_squared < 20.5, "{counts:?}");
    };
    let dice: Vec<i8> = drawn(60_000, |blob| random.integers(blob, -3..3));
    assert_even(
        &[-3, -2, -1, 0, 1, 2].map(|face| dice.iter().filter(|&&die| die == face).count()),
        10_000.0,
    );
    assert!(
        drawn::<i64>(99, |blob| random.integers(blob, i64::MIN..i64::MAX))
            .iter()
            .any(|&value| value > 1 << 62)
    );
    let mut orders = std::collections::HashMap::<_, usize>::new();
    for _ in 0..6000 {
        let mut items = [0, 1, 2];
        random.shuffle(&mut items);
        *orders.entry(items).or_default() += 1;
    }
    assert_even(&Vec::from_iter(orders.into_values()), 1000.0);
    let heads = |chance| {
        drawn::<bool>(100_000, |blob| random.bernoulli(blob, chance))
            .iter()
            .filter(|&&head| head)
            .count()
    };
    assert!(heads(0.0) == 0 && heads(1.0) == 100_000 && heads(0.3).abs_diff(30_000) < 500);
    let mask: Vec<f32> =
        drawn(100_000, |blob| ResourceManager::new(0).dropout(Cpu, "a")?.mask(blob, 0.2));
    assert!(
        mask.iter().all(|value| [0.0, 1.25].contains(value))
            && (mask.iter().sum::<f32>() - 1e5).abs() < 600.0
    );
}

#[test]
fn initialisers_have_their_deviations() {
    type Fill = fn(&Random, &mut Blob<f32>, f32) -> Result<()>;
    let xavier = (2.0f64 / 2700.0).sqrt();
    let kaiming = 1.0 / 30.0;
    let fills: [(Fill, f64); 4] = [
        (Random::xavier_uniform, xavier),
        (Random::xavier_normal, xavier),
        (Random::kaiming_uniform, kaiming),
        (Random::kaiming_normal, kaiming),
    ];
    for (fill, deviation) in fills {
        let mut weight = Blob::zeros([200, 100, 3, 3]).unwrap();
        fill(&random(3), &mut weight, 2.0).unwrap();
        assert!(
            (parablob::LazyBlob::from(&weight).stats().unwrap().deviation / deviation - 2.0).abs()
                < 0.02
        );
    }
}

/// Saved runs resume with these numbers, so they never change.
#[test]
fn draws_are_pinned() {
    let resources = ResourceManager::new(42);
    resources.set_rank(3);
    let random = resources.random(Cpu, "pinned").unwrap();
    let mut order = [0, 1, 2, 3, 4];
    random.shuffle(&mut order);
    let found = format!(
        "{order:?} {:?} {:?} {:?} {:?} {:?} {:?} {:?}",
        drawn::<f32>(3, |blob| random.uniform(blob, 0.0, 1.0)),
        drawn::<f32>(3, |blob| random.normal(blob, 0.0, 1.0)),
        [(-2.0, 2.0), (0.0, 0.5), (3.0, 9.0)].map(|(low, high)| drawn::<f32>(1, |blob| random
            .truncated_normal(blob, 0.0, 1.0, low, high))[0]),
        drawn::<u8>(8, |blob| random.bernoulli(blob, 0.5)),
        drawn::<i32>(3, |blob| random.integers(blob, -100..100)),
        drawn::<f32>(6, |blob| resources.dropout(Cpu, "pinned")?.mask(blob, 0.5)),
        resources.parallel_random(Cpu, "pinned").unwrap().next_streams().get(7).next_u64(),
    );
    assert_eq!(
        found,
        "[1, 3, 4, 0, 2] [0.81530535, 0.7552128, 0.8725415] [-1.9656414, 0.6231206, -0.4591951] \
         [0.18516381, 0.3060559, 3.0470214] [0, 1, 0, 0, 1, 0, 0, 1] [92, -55, 26] \
         [0.0, 0.0, 2.0, 0.0, 0.0, 0.0] 8651519730095730571"
    );
}

#[test]
fn adjacent_seeds_ranks_and_names_share_no_stream() {
    let mut seen = HashSet::new();
    for (seed, rank, name) in
        (0..64).map(|at| (at % 4, at / 4 % 4, ["a", "b", "a1", "a2"][at as usize / 16]))
    {
        let resources = ResourceManager::new(seed);
        resources.set_rank(rank);
        let plain: Vec<u64> =
            drawn(200, |blob| resources.random(Cpu, name)?.integers(blob, 0..u64::MAX));
        let jobs = [(); 2].map(|()| resources.parallel_random(Cpu, name).unwrap().next_streams());
        let parallel =
            jobs.iter().flat_map(|streams| (0..1024).map(|index| streams.get(index).next_u64()));
        assert!(parallel.chain(plain).all(|number| seen.insert(number)));
    }
}

#[test]
fn a_saved_state_and_a_seed_reach_handles_that_are_out() {
    let resources = ResourceManager::new(5);
    let random = resources.random(Cpu, "a.b").unwrap();
    let normals = |count| drawn::<f32>(count, |blob| random.normal(blob, 0.0, 1.0));
    let first = normals(7);
    let file =
        opened(&encoded(&state_of([("rng", resources.state())]), &SaveOptions::new())).unwrap();
    let next = normals(5);
    resources.seed(5);
    assert_eq!(normals(7), first);
    resources.seed_context(Cpu, 6);
    assert_ne!(normals(7), first);
    resources.restore(file.value("rng").unwrap()).unwrap();
    assert_fails(
        resources.restore(file.root()),
        ErrorKind::Mismatch,
        &["not a resource manager's state"],
    );
    assert_eq!(normals(5), next);
}

#[cfg(feature = "rand_core")]
#[test]
fn the_rand_crate_draws_from_our_generators() {
    use rand::prelude::*;
    let resources = ResourceManager::new(0);
    let mut random = resources.random(Cpu, "a").unwrap();
    let start = resources.state();
    let first: [u64; 3] = random.random();
    resources.restore(&start).unwrap();
    assert!(first[0] != first[1] && first == random.random::<[u64; 3]>());
}

#[test]
fn bad_requests_are_refused() {
    let resources = ResourceManager::new(0);
    let random = random(0);
    let mut blob = Blob::<f32>::zeros([3]).unwrap();
    let temp = resources.request(Cpu, Request::TempSpace).unwrap();
    assert_fails(temp.random(), ErrorKind::Mismatch, &["Random", "TempSpace"]);
    assert_fails(
        temp.temp_space().unwrap().cpu::<f32>([1 << 40, 1 << 40]),
        ErrorKind::Limit,
        &["overflow"],
    );
    assert_fails(temp.temp_space().unwrap().cpu::<f32>([1 << 60]), ErrorKind::OutOfMemory, &[]);
    assert_fails(temp.temp_space().unwrap().gpu::<f32>([1]), ErrorKind::Mismatch, &["CPU"]);
    assert_fails(resources.random(Gpu(99), "a"), ErrorKind::Device, &["gpu:99"]);
    let outcomes = [
        random.uniform(&mut blob, 1.0, 1.0),
        random.uniform(&mut blob, f32::MIN, f32::MAX),
        random.normal(&mut blob, 0.0, f32::NAN),
        random.truncated_normal(&mut blob, 0.0, 1.0, 2.0, f32::NAN),
        random.bernoulli(&mut blob, 1.5),
        random.xavier_normal(&mut blob, 1.0),
        random.integers(&mut Blob::from(vec![0]), 3..3),
    ];
    outcomes
        .into_iter()
        .for_each(|outcome| drop(assert_fails(outcome, ErrorKind::InvalidInput, &[])));
}

#[test]
fn temp_space_rotates_grows_and_has_one_user_at_a_time() {
    let resources = ResourceManager::new(0);
    resources.set_temp_copies(Cpu, 2).unwrap();
    let copies = [(); 3].map(|()| resources.request(Cpu, Request::TempSpace).unwrap());
    assert_eq!(copies.each_ref().map(|copy| copy.id()), [0, 1, 0]);
    let [first, second, first_again] = copies.each_ref().map(|copy| copy.temp_space().unwrap());
    let mut held = first.cpu::<f64>([3, 5]).unwrap();
    held.fill(0.1);
    assert_eq!((held.len(), held.shape(), held.as_ptr().addr() % 64), (15, &[3, 5][..], 0));
    assert_fails(first_again.cpu::<u8>([1]), ErrorKind::Busy, &[]);
    second.cpu::<u8>([7]).unwrap();
    resources.release_temp_space(Cpu);
    drop(held);
    first.cpu::<bool>([100]).unwrap();
    let stats = resources.temp_stats(Cpu);
    assert_eq!((stats.cpu_bytes, stats.allocations), (120, 2));
    std::thread::scope(|scope| {
        for (thread, (mine, other)) in
            [(first, second), (second, first), (first, second)].into_iter().enumerate()
        {
            scope.spawn(move || {
                for round in 0..2000 {
                    let mut space = mine.cpu::<u8>([round % 300]).unwrap();
                    space.fill(thread as u8);
                    drop(other.cpu::<u8>([1]));
                    assert!(space.iter().all(|&byte| byte == thread as u8));
                }
            });
        }
    });
}

#[test]
fn channel_layouts_put_every_element_where_their_formula_says() {
    let shapes: [&[usize]; 6] =
        [&[2, 3, 5, 7], &[1, 16, 9], &[3, 41, 70], &[2, 8], &[0, 4, 4], &[2, 0, 4]];
    for (shape, dtype) in shapes.into_iter().flat_map(|shape| {
        [DType::U8, DType::BF16, DType::F32, DType::F64, DType::C128].map(|dtype| (shape, dtype))
    }) {
        let original = patterned(dtype, shape, 1).cpu_data().unwrap().to_vec();
        let width = dtype.bits() / 8;
        let mut blob = AnyBlob::from_bytes(dtype, shape, &original).unwrap();
        let channels = shape[1];
        let positions = shape[2..].iter().product::<usize>();
        for block in [Some(8), Some(16), None, Some(8), None, Some(16), Some(8)] {
            let layout = block
                .map_or(ChannelLayout::channels_last(dtype, shape), |block| {
                    ChannelLayout::blocked(dtype, shape, block)
                })
                .unwrap();
            let block = block.unwrap_or(channels);
            let mut expected = vec![0; layout.size()];
            for (at, element) in original.chunks(width).enumerate() {
                let image = at / positions / channels;
                let channel = at / positions % channels;
                let position = at % positions;
                let to = ((image * channels.div_ceil(block) + channel / block) * positions
                    + position)
                    * block
                    + channel % block;
                expected[to * width..][..width].copy_from_slice(element);
            }
            assert!(*blob.mutable_private_data(&layout).unwrap() == expected, "{layout:?}");
            assert_eq!(blob.head(), Head::AtPrivate);
        }
        let file = opened(&encoded(&state_of([("w", &blob)]), &SaveOptions::new())).unwrap();
        assert!(bytes_of(file.blobs()[0].1) == original);
    }
}

#[test]
fn draws_reach_the_ends_of_their_types() {
    let resources = ResourceManager::new(0);
    let random = resources.random(Cpu, "a").unwrap();
    let mut bytes = Blob::<i8>::zeros([9999]).unwrap();
    let mut longs = Blob::<u64>::zeros([64]).unwrap();
    random.integers(&mut bytes, ..).unwrap();
    assert_eq!(std::collections::HashSet::<i8>::from_iter(bytes.to_vec().unwrap()).len(), 256);
    random.integers(&mut longs, 0..=u64::MAX).unwrap();
    assert_eq!(longs.to_vec().unwrap().into_iter().fold(0, |all, value| all | value), u64::MAX);

    let mut doubles = Blob::<f64>::zeros([8, 8]).unwrap();
    resources.dropout(Cpu, "b").unwrap().mask(&mut doubles, 0.1).unwrap();
    assert!(doubles.to_vec().unwrap().contains(&(1.0 / 0.9)));
    random.xavier_uniform(&mut doubles, 0.0).unwrap();
    assert_eq!(doubles.abs_sum().unwrap(), 0.0);
}

#[test]
fn a_layout_for_another_blob_of_the_same_size_is_refused() {
    let layout = ChannelLayout::channels_last(DType::U8, [1, 4, 6]).unwrap();
    assert_fails(
        Blob::<f32>::zeros([1, 2, 3]).unwrap().private_data(&layout),
        ErrorKind::Mismatch,
        &["fit"],
    );
}
