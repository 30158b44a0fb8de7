//! Background saves against a disk that stalls or fails.

use std::collections::HashSet;
use std::sync::mpsc;
use std::time::Duration;

use super::{contents, open, state};
use crate::backend::simulated::{Faults, SimulatedDisk};
use crate::device::testing::TestGpu;
use crate::{Blob, ErrorKind, Retention, State, Store, StoreOptions};

fn stalled(options: &StoreOptions) -> (SimulatedDisk, Store) {
    let disk = SimulatedDisk::default();
    let store = open(&disk, options).unwrap();
    disk.set_faults(Faults { stalled: true, ..Default::default() });
    (disk, store)
}

fn holding(blob: &Blob<u32>) -> State {
    State::from_root(vec![blob, blob])
}

#[test]
fn a_stalled_save_keeps_the_values_that_it_was_given() {
    let (disk, store) = stalled(&StoreOptions::new());
    let mut blob = Blob::from(vec![1u32; 5000]);
    let alias = blob.alias();
    let pending = store.save_async(1, holding(&blob)).unwrap();
    blob.mutable_cpu_data().unwrap()[1..].fill(2);
    assert!(!pending.is_finished() && store.steps().unwrap().is_empty());
    disk.set_faults(Faults::default());
    pending.wait().unwrap();
    let step = store.open_step(1).unwrap();
    assert_eq!(step.get::<Blob<u32>>("1").unwrap().to_vec().unwrap(), [1; 5000]);
    assert!(step.blobs()[0].1.is_tied_to(step.blobs()[1].1));
    assert_eq!(alias.to_vec().unwrap()[..2], [1, 2]);
}

#[test]
fn a_snapshot_reaches_through_casts_and_slices() {
    let (disk, store) = stalled(&StoreOptions::new());
    let mut blob = Blob::from(vec![1f32; 600_000]);
    let slice = crate::LazyBlob::from(&blob).slice(&[10..500_010]).unwrap();
    let both = State::from_root(vec![crate::Value::from(&blob), slice.into()]);
    let (cast, _) = both.cast(crate::DType::F64).unwrap();
    // The first save holds the thread, so the second has read nothing when the blob changes.
    store.save_async(1, state(1)).unwrap();
    let pending = store.save_async(2, cast).unwrap();
    blob.fill(2.0).unwrap();
    disk.set_faults(Faults::default());
    pending.wait().unwrap();
    let step = store.open_step(2).unwrap();
    let sums = ["0", "1"].map(|name| step.get::<Blob<f64>>(name).unwrap().sum().unwrap());
    assert_eq!(sums, [600_000.0, 500_000.0]);
}

#[test]
fn gpu_values_are_staged_before_the_call_returns() {
    let gpu = TestGpu::new();
    let (disk, store) = stalled(&StoreOptions::new());
    let mut blob = Blob::<u32>::zeros([5000]).unwrap();
    gpu.write_later(&mut blob.write_only_gpu_data_on(&gpu.stream()).unwrap(), &[1; 5000]);
    let pending = store.save_async(1, holding(&blob)).unwrap();
    gpu.write_later(&mut blob.write_only_gpu_data().unwrap(), &[2; 5000]);
    gpu.stream().synchronize().unwrap();
    disk.set_faults(Faults::default());
    pending.wait().unwrap();
    assert_eq!(
        store.open_step(1).unwrap().get::<Blob<u32>>("0").unwrap().to_vec().unwrap(),
        [1; 5000]
    );
}

#[test]
fn past_the_budget_the_caller_waits() {
    for (budget, admitted) in [(0, 1), (45_000, 2), (usize::MAX, 4)] {
        let (disk, store) = stalled(&StoreOptions::new().memory_budget(budget));
        let (returned, returns) = mpsc::channel();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for step in 0..6 {
                    store.save_async(step, state(step as u32)).unwrap();
                    returned.send(()).unwrap();
                }
            });
            (0..admitted).for_each(|_| returns.recv().unwrap());
            let one_more = returns.recv_timeout(Duration::from_millis(100));
            disk.set_faults(Faults::default());
            assert!(one_more.is_err());
        });
        drop(store);
        assert_eq!(contents(&open(&disk, &StoreOptions::new()).unwrap()).unwrap().len(), 6);
    }
}

#[test]
fn a_hundred_saves_to_a_slow_disk_use_two_buffers() {
    let (disk, store) =
        stalled(&StoreOptions::new().memory_budget(0).retention(Retention::new().last(1)));
    let mut blob = Blob::<u32>::zeros([5000]).unwrap();
    let mut addresses = HashSet::new();
    blob.mutable_cpu_data().unwrap();
    let mut decoys = Vec::new();
    for step in 0..100 {
        disk.set_faults(Faults { stalled: true, ..Default::default() });
        let pending = store.save_async(step, holding(&blob)).unwrap();
        let mut values = blob.mutable_cpu_data().unwrap();
        values.fill(step as u32);
        addresses.insert(values.as_ptr());
        disk.set_faults(Faults::default());
        pending.wait().unwrap();
        // A buffer that had been freed would be taken by this.
        decoys.push(Blob::from_slice([5000], &values).unwrap());
    }
    assert_eq!(addresses.len(), 2);
}

#[test]
fn a_failure_reaches_its_handle_or_else_the_next_call() {
    let disk = SimulatedDisk::default();
    let store = open(&disk, &StoreOptions::new()).unwrap();
    store.save(1, &state(1)).unwrap();
    let held = store.save_async(1, state(2)).unwrap();
    store.wait().unwrap();
    assert_eq!(held.wait().unwrap_err().kind(), ErrorKind::AlreadyExists);
    store.wait().unwrap();

    drop(store.save_async(1, state(2)).unwrap());
    let error = store.save(2, &state(2)).unwrap_err();
    assert!(
        error.to_string().contains("step 2 is saved, but: the background save of step 1"),
        "{error}"
    );

    let late = store.save_async(1, state(2)).unwrap();
    store.wait().unwrap();
    drop(late);
    assert!(store.save_async(3, state(3)).is_err());
    store.wait().unwrap();
    assert_eq!(contents(&store).unwrap(), [(1, 1), (2, 2), (3, 3)]);

    let late = [1, 2].map(|step| store.save_async(step, state(9)).unwrap());
    store.wait().unwrap();
    drop(late);
    let both = store.wait().unwrap_err().to_string();
    assert!(both.contains("save of step 1") && both.contains("save of step 2"), "{both}");
    store.wait().unwrap();
}

#[test]
fn a_blob_that_is_being_written_fails_the_call_and_frees_the_budget() {
    let store = open(&SimulatedDisk::default(), &StoreOptions::new().memory_budget(0)).unwrap();
    let mut blob = Blob::from(vec![1u32]);
    let held = holding(&blob);
    let view = blob.mutable_cpu_data().unwrap();
    assert_eq!(store.save_async(1, &held).unwrap_err().kind(), ErrorKind::Busy);
    drop(view);
    store.save_async(1, &held).unwrap().wait().unwrap();
}
