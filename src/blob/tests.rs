//! The lazy state machine, against a device that defers, counts and fails its copies.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rand::prelude::*;

use crate::device::testing::{Fault, TestGpu};
use crate::{Blob, ErrorKind, Head, Layout, OpenOptions, SaveOptions, State, SyncedMemory};

fn blob_for(gpu: &TestGpu, values: &[u32]) -> Blob<u32> {
    let mut blob = Blob::from(values.to_vec());
    blob.set_stream(&gpu.stream());
    blob
}

/// Plain values in reverse order, counting its conversions.
#[derive(Debug, Default)]
struct Reversed {
    bytes: usize,
    conversions: AtomicUsize,
}

impl Reversed {
    fn reverse(&self, from: &[u8], to: &mut [u8]) {
        self.conversions.fetch_add(1, Relaxed);
        to.chunks_mut(4).zip(from.chunks(4).rev()).for_each(|(to, from)| to.copy_from_slice(from));
    }
}

impl Layout for Reversed {
    fn kind(&self) -> &str {
        "reversed"
    }
    fn count(&self) -> usize {
        self.bytes / 4
    }
    fn size(&self) -> usize {
        self.bytes
    }
    fn plain_size(&self) -> usize {
        self.bytes
    }
    fn same_as(&self, other: &dyn Layout) -> bool {
        (other as &dyn Any).downcast_ref::<Self>().is_some_and(|other| other.bytes == self.bytes)
    }
    fn pack(&self, plain: &[u8], private: &mut [u8]) {
        self.reverse(plain, private)
    }
    fn unpack(&self, private: &[u8], plain: &mut [u8]) {
        self.reverse(private, plain)
    }
}

fn reversed(count: usize) -> (Arc<Reversed>, Arc<dyn Layout>) {
    let layout = Arc::new(Reversed { bytes: 4 * count, ..Default::default() });
    (layout.clone(), layout)
}

#[test]
fn gpu_heads_follow_the_views_and_only_stale_sides_are_copied() {
    let gpu = TestGpu::new();
    let mut memory = SyncedMemory::new(8);
    memory.set_stream(&gpu.stream());
    assert_eq!((memory.head(), gpu.allocations()), (Head::Uninitialized, 0));
    assert_eq!(gpu.read(&memory.gpu_data().unwrap()), [0; 8]);
    assert_eq!((memory.head(), gpu.copies()), (Head::AtGpu, (0, 0)));
    memory.mutable_cpu_data().unwrap()[0] = 5;
    assert_eq!((memory.head(), gpu.copies()), (Head::AtCpu, (0, 1)));
    for _ in 0..2 {
        assert_eq!(gpu.read(&memory.gpu_data().unwrap())[0], 5);
        assert_eq!(memory.cpu_data().unwrap()[0], 5);
        assert_eq!((memory.head(), gpu.copies()), (Head::Synced, (1, 1)));
    }
    memory.mutable_gpu_data().unwrap();
    assert_eq!((memory.head(), gpu.copies()), (Head::AtGpu, (1, 1)));
    memory.set_cpu_data(vec![9; 8]).unwrap();
    assert_eq!((memory.head(), gpu.copies()), (Head::AtCpu, (1, 1)));
    assert_eq!(gpu.read(&memory.gpu_data().unwrap()), [9; 8]);
}

#[test]
fn gpu_writes_are_read_twice_with_one_copy() {
    let gpu = TestGpu::new();
    let mut blob = blob_for(gpu, &[1, 2, 3]);
    gpu.write_later(&mut blob.mutable_gpu_data().unwrap(), &[4, 5, 6]);
    assert_eq!(blob.to_vec().unwrap(), [4, 5, 6]);
    assert_eq!(blob.to_vec().unwrap(), [4, 5, 6]);
    assert_eq!(gpu.copies(), (1, 1));
}

#[test]
fn gpu_and_host_buffers_are_each_freed_by_their_own_allocator() {
    let gpu = TestGpu::new();
    let values = vec![1u32, 2, 3];
    let address = values.as_ptr();
    let blob = Blob::from(values);
    blob.gpu_data_on(&gpu.stream()).unwrap();
    assert_eq!(gpu.allocations(), 1);
    let values = blob.into_vec().unwrap();
    assert_eq!((values.as_ptr(), gpu.allocations()), (address, 0));
}

#[test]
fn gpu_write_only_views_copy_nothing() {
    let gpu = TestGpu::new();
    let mut blob = blob_for(gpu, &[1, 2]);
    gpu.write_later(&mut blob.write_only_gpu_data().unwrap(), &[3, 4]);
    blob.write_only_cpu_data().unwrap().copy_from_slice(&[5, 6]);
    assert_eq!((blob.to_vec().unwrap(), gpu.copies()), (vec![5, 6], (0, 0)));
}

#[test]
fn gpu_work_on_other_streams_is_waited_for() {
    let gpu = TestGpu::new();
    let writer = gpu.new_stream();
    let first = gpu.new_stream();
    let second = gpu.new_stream();
    let mut blob = blob_for(gpu, &[0; 4]);
    gpu.write_later(&mut blob.mutable_gpu_data_on(&writer).unwrap(), &[1; 4]);
    let reads = [&first, &second].map(|stream| gpu.read_later(&blob.gpu_data_on(stream).unwrap()));
    gpu.write_later(&mut blob.mutable_gpu_data_on(&writer).unwrap(), &[2; 4]);
    assert_eq!(blob.to_vec().unwrap(), [2; 4]);
    assert_eq!(reads.map(|read| read()), [[1; 4], [1; 4]]);

    let read = gpu.read_later(&blob.gpu_data_on(&first).unwrap());
    drop(blob);
    assert_eq!((read(), gpu.allocations()), (vec![2; 4], 0));
}

#[test]
fn gpu_failures_leave_the_last_good_values() {
    for fault in [Fault::Allocation, Fault::Copy, Fault::LateCopy] {
        let gpu = TestGpu::new();
        let mut blob = blob_for(gpu, &[1, 2]);
        gpu.fail_next(fault);
        let expected =
            if fault == Fault::Allocation { ErrorKind::OutOfMemory } else { ErrorKind::Device };
        assert_eq!(blob.mutable_gpu_data().unwrap_err().kind(), expected);
        assert_eq!((blob.head(), blob.to_vec().unwrap()), (Head::AtCpu, vec![1, 2]));
        assert_eq!(gpu.read(&blob.gpu_data().unwrap()), [1, 2]);

        if fault != Fault::Allocation {
            gpu.write_later(&mut blob.mutable_gpu_data().unwrap(), &[3, 4]);
            gpu.fail_next(fault);
            assert_eq!(blob.cpu_data().unwrap_err().kind(), ErrorKind::Device);
            assert_eq!((blob.head(), blob.to_vec().unwrap()), (Head::AtGpu, vec![3, 4]));
        }
    }
}

#[test]
fn gpu_values_move_between_devices_and_either_copy_can_be_dropped() {
    let first = TestGpu::new();
    let second = TestGpu::new();
    let mut blob = blob_for(first, &[0; 2]);
    first.write_later(&mut blob.mutable_gpu_data().unwrap(), &[7, 8]);
    let view = blob.gpu_data().unwrap();
    assert_eq!(blob.gpu_data_on(&second.stream()).unwrap_err().kind(), ErrorKind::Busy);
    drop(view);
    assert_eq!(second.read(&blob.gpu_data_on(&second.stream()).unwrap()), [7, 8]);
    assert_eq!((first.allocations(), second.allocations()), (0, 1));
    blob.release_cpu_data().unwrap();
    assert_eq!(blob.head(), Head::AtGpu);
    blob.release_gpu_data().unwrap();
    assert_eq!((blob.head(), first.allocations() + second.allocations()), (Head::AtCpu, 0));
    assert_eq!(blob.to_vec().unwrap(), [7, 8]);
}

#[test]
fn gpu_blobs_are_saved_and_loaded_with_no_host_mirror() {
    let gpu = TestGpu::new();
    let values: Vec<u32> = (0..3_000_000).collect();
    let mut blob = Blob::<u32>::zeros([values.len()]).unwrap();
    gpu.write_later(&mut blob.write_only_gpu_data_on(&gpu.stream()).unwrap(), &values);
    for compress in [false, true] {
        let mut state = State::new();
        let mut bytes = Vec::new();
        state.insert("w", &blob).unwrap();
        SaveOptions::new()
            .compress(compress)
            .export_to(&state, &mut bytes, crate::Format::Pblob)
            .unwrap();
        let mut target = Blob::<u32>::zeros([values.len()]).unwrap();
        target.set_stream(&gpu.stream());
        OpenOptions::new().open_bytes(bytes).unwrap().load_into([("w", &mut target)]).unwrap();
        assert_eq!([blob.head(), target.head()], [Head::AtGpu; 2]);
        assert!(target.to_vec().unwrap() == values);
    }
}

#[test]
fn a_private_layout_is_converted_once_and_lazily() {
    let (counter, layout) = reversed(3);
    let mut blob = Blob::from(vec![1u32, 2, 3]);
    assert_eq!(*blob.private_data(&layout).unwrap(), [3, 2, 1]);
    assert_eq!(blob.head(), Head::SyncedPrivate);
    blob.mutable_private_data(&layout).unwrap()[0] = 9;
    assert_eq!((blob.head(), counter.conversions.load(Relaxed)), (Head::AtPrivate, 1));
    assert_eq!([blob.to_vec().unwrap(), blob.to_vec().unwrap()], [[1, 2, 9]; 2]);
    blob.mutable_private_data(&layout).unwrap();
    blob.write_only_cpu_data().unwrap().fill(4);
    assert_eq!((blob.head(), counter.conversions.load(Relaxed)), (Head::AtCpu, 2));
    assert_eq!(blob.private_layout().unwrap().kind(), "reversed");
    assert_eq!(blob.private_data(&reversed(4).1).unwrap_err().kind(), ErrorKind::Mismatch);
}

/// Two aliases of different sizes, used on every side, against a plain vector.
#[test]
fn gpu_random_use_with_faults_agrees_with_a_vector() {
    for seed in 0..60 {
        let mut random = StdRng::seed_from_u64(seed);
        let gpu = TestGpu::new();
        let streams = [gpu.stream(), gpu.new_stream()];
        let mut whole = Blob::<u32>::zeros([6]).unwrap();
        whole.set_stream(&streams[0]);
        let mut blobs = [whole.alias(), whole];
        blobs[0].reshape([4]).unwrap();
        let mut model = [0; 6];
        let mut snapshots = Vec::new();
        for turn in 0..150 {
            let blob = blobs.choose_mut(&mut random).unwrap();
            let stream = streams.choose(&mut random).unwrap();
            let count = blob.count();
            let layout = reversed(blob.count()).1;
            let new: Vec<u32> = (0..count).map(|_| random.random()).collect();
            let backwards: Vec<u32> = new.iter().rev().copied().collect();
            if random.random_ratio(1, 8) {
                gpu.fail_next(
                    *[Fault::Allocation, Fault::Copy, Fault::LateCopy].choose(&mut random).unwrap(),
                );
            }
            let held = model[..count].to_vec();
            let check = |found: &[u32]| assert_eq!(found, held, "seed {seed}, turn {turn}");
            let action = random.random_range(0..12);
            let outcome = match action {
                0 => blob.write_only_cpu_data().map(|mut view| view.copy_from_slice(&new)),
                1 => blob.mutable_cpu_data().map(|mut view| {
                    check(&view);
                    view.copy_from_slice(&new);
                }),
                2 => blob
                    .write_only_gpu_data_on(stream)
                    .map(|mut view| gpu.write_later(&mut view, &new)),
                3 => blob
                    .mutable_gpu_data_on(stream)
                    .map(|mut view| gpu.write_later(&mut view, &new)),
                4 => blob
                    .write_only_private_data(&layout)
                    .map(|mut view| view.copy_from_slice(&backwards)),
                5 => blob.set_cpu_data(new.clone()),
                6 => blob.cpu_data().map(|view| check(&view)),
                7 => blob.gpu_data_on(stream).map(|view| check(&gpu.read(&view))),
                8 => blob
                    .private_data(&layout)
                    .map(|view| check(&view.iter().rev().copied().collect::<Vec<_>>())),
                9 => blob.release_cpu_data(),
                10 => blob.release_gpu_data(),
                _ => blob.snapshot().map(|snapshot| snapshots.push((snapshot, held.clone()))),
            };
            if outcome.is_ok() && action <= 5 {
                model[..count].copy_from_slice(&new);
            }
        }
        snapshots
            .into_iter()
            .for_each(|(snapshot, values)| assert_eq!(snapshot.to_vec().unwrap(), values));
        drop(blobs);
        assert_eq!(gpu.allocations(), 0);
    }
}
