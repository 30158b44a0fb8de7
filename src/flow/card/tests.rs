//! These run on the simulated device, on the stand-in driver and on a real card.

use std::sync::{Arc, Mutex};

use rand::prelude::*;

use crate::device::testing::{Fault, TestGpu};
use crate::device::{Chunk, ChunkSum};
use crate::memory::ROOM_IN_A_TEST;
use crate::{
    AnyBlob, Blob, DType, ErrorKind, LazyBlob, SaveOptions, State, Store, StoreOptions, Stream,
    WarningKind,
};

const MIB: usize = 1 << 20;

fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    StdRng::seed_from_u64(seed).fill_bytes(&mut bytes);
    bytes
}

/// A blob whose values are on the GPU alone.
fn on_card(gpu: &TestGpu, values: &[u8]) -> Blob<u8> {
    let mut blob = Blob::<u8>::zeros([values.len()]).unwrap();
    set(gpu, &gpu.stream(), &mut blob, values);
    blob
}

/// Queues a write, as a trainer's kernel would, and does not wait for it.
fn set(gpu: &TestGpu, stream: &Stream, blob: &mut Blob<u8>, values: &[u8]) {
    let mut view = blob.write_only_gpu_data_on(stream).unwrap();
    if !values.is_empty() {
        gpu.write_later(&mut view, values);
    }
}

fn saved(store: &Store, step: u64, name: &str) -> Vec<u8> {
    store.open_step(step).unwrap().get(name).unwrap()
}

#[test]
fn gpu_hashes_and_counts_are_the_hosts_at_every_length_and_alignment() {
    let gpu = TestGpu::new();
    let mut values = noise(0, MIB + 64);
    // Random bytes are seldom an infinity.
    let mut random = StdRng::seed_from_u64(1);
    for byte in &mut values[..8192] {
        *byte = *[0, 0, 0, 0x7c, 0x7f, 0x80, 0xf0, 0xff, *byte].choose(&mut random).unwrap();
    }
    let blob = on_card(gpu, &values);
    let view = blob.gpu_data().unwrap();
    let lengths = (1..=4096).chain([3 << 18, MIB - 2, MIB]);
    let cases = lengths.flat_map(|len: usize| {
        let fits = |dtype: &&DType| len.is_multiple_of(dtype.word_bytes());
        let dtype = *DType::ALL.iter().cycle().skip(len / 8).find(fits).unwrap();
        [0, dtype.word_bytes() * (1 + len % 3)].map(|start| (start, len, dtype))
    });
    let chunk = |(start, len, dtype)| Chunk::new(view.as_ptr() as u64 + start as u64, len, dtype);
    let chunks = Vec::from_iter(cases.clone().map(chunk));
    // SAFETY: the chunks are inside the view.
    let sums = unsafe { view.stream().sum_chunks(&chunks) }.unwrap();
    assert!(sums.iter().any(|sum| sum.non_finite.nans > 0 && sum.non_finite.infinities > 0));
    for ((start, len, dtype), sum) in cases.zip(sums) {
        let expected = ChunkSum::of(dtype, &values[start..start + len]);
        assert_eq!(sum, expected, "{len} bytes of {dtype} from byte {start}");
    }
}

#[test]
fn gpu_files_have_the_bytes_that_the_host_would_write() {
    let gpu = TestGpu::new();
    let folder = tempfile::tempdir().unwrap();
    let (mut on_gpu, mut on_host) = (State::new(), State::new());
    for (at, len) in [2 * MIB + 6, 0, 4, 240, 1500, 70_000, MIB].into_iter().enumerate() {
        let values = noise(at as u64, len).into_iter().map(|byte| byte & 0x8f).collect::<Vec<_>>();
        on_gpu.insert(at.to_string(), on_card(gpu, &values)).unwrap();
        on_host.insert(at.to_string(), Blob::from(values)).unwrap();
    }
    for (name, compress) in
        [("a.pblob", false), ("a.pblob", true), ("a.safetensors", false), ("a.pt", false)]
    {
        let (path, options) = (folder.path().join(name), SaveOptions::new().compress(compress));
        let bytes = || std::fs::read(&path).unwrap();
        options.save(&on_host, &path).unwrap();
        let expected = bytes();
        options.save(&on_gpu, &path).unwrap();
        assert!(bytes() == expected, "{name}");
        options.save_async(&on_gpu, &path).unwrap().wait().unwrap();
        assert!(bytes() == expected, "{name}, in the background");
    }
}

#[test]
fn gpu_chunks_that_have_not_changed_do_not_cross_the_bus() {
    for in_background in [false, true] {
        let gpu = TestGpu::new();
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).unwrap();
        let frozen = on_card(gpu, &noise(0, 5 * MIB));
        let mut trained = on_card(gpu, &noise(1, 5000));
        let state = State::from_iter([("frozen", &frozen), ("trained", &trained)]);
        let mut downloaded = Vec::new();
        for step in 1..=4 {
            set(gpu, &gpu.stream(), &mut trained, &noise(step, 5000));
            let before = gpu.downloaded_bytes();
            match in_background {
                true => store.save_async(step, &state).unwrap().wait().unwrap(),
                false => store.save(step, &state).unwrap(),
            };
            downloaded.push(gpu.downloaded_bytes() - before - 5000);
            assert!(saved(&store, step, "trained") == noise(step, 5000));
            assert!(saved(&store, step, "frozen") == noise(0, 5 * MIB));
        }
        // The second step shares no file with the first. A background save still has its copy.
        assert_eq!(downloaded, [5 * MIB, if in_background { 0 } else { 5 * MIB }, 0, 0]);
    }
}

#[test]
fn gpu_steps_record_the_values_that_are_not_finite() {
    let gpu = TestGpu::new();
    let folder = tempfile::tempdir().unwrap();
    let store = StoreOptions::new().retention(crate::Retention::new().last(1)).open(folder.path());
    let store = store.unwrap();
    let mut weight = Blob::<f32>::zeros([1000]).unwrap();
    for (step, value) in [(1, 1.0), (2, 2.0), (3, f32::NAN), (4, f32::NAN)] {
        let mut values = [0.5; 1000];
        values[999] = value;
        gpu.write_later(&mut weight.write_only_gpu_data_on(&gpu.stream()).unwrap(), &values);
        store.save(step, &State::from_iter([("w", &weight)])).unwrap();
    }
    assert_eq!(Vec::from_iter(store.steps().unwrap().iter().map(|it| it.step)), [2, 4]);
}

/// The same memory as another library has it, whose writes we neither see nor wait for.
fn lent(blob: &Blob<u8>, stream: &Stream) -> AnyBlob {
    let address = blob.gpu_data().unwrap().as_ptr();
    blob.gpu_data().unwrap().stream().synchronize().unwrap();
    // SAFETY: the tests keep the blob, and break the rule on writes only to see that caught.
    unsafe { AnyBlob::from_gpu_pointer(DType::U8, [blob.size()], address as _, stream, ()) }
        .unwrap()
}

#[test]
fn gpu_saves_with_overlap_hold_the_values_of_their_call() {
    let gpu = TestGpu::new();
    let folder = tempfile::tempdir().unwrap();
    let (store, trainer) = (Store::open(folder.path()).unwrap(), gpu.new_stream());
    let mut weight = on_card(gpu, &noise(0, 5 * MIB));
    let mut counter = on_card(gpu, &[0; 8]);
    let side = trainer.side();
    let mut state = State::new();
    state.insert("weight", LazyBlob::from(&lent(&weight, &side)).steady()).unwrap();
    state.insert("counter", lent(&counter, &side)).unwrap();
    for step in 1..=4 {
        side.wait_for(&trainer).unwrap();
        drop(store.save_async(step, &state).unwrap());
        set(gpu, &trainer, &mut counter, &[step as u8; 8]);
        trainer.synchronize().unwrap();
        trainer.wait_for_saves().unwrap();
        set(gpu, &trainer, &mut weight, &noise(step, 5 * MIB));
        trainer.synchronize().unwrap();
    }
    store.wait().unwrap();
    for step in 1..=4 {
        assert!(saved(&store, step, "weight") == noise(step - 1, 5 * MIB));
        assert_eq!(saved(&store, step, "counter"), [step as u8 - 1; 8]);
    }
}

#[test]
fn gpu_snapshots_whose_promise_is_broken_fail_and_leave_nothing_to_count_on() {
    let gpu = TestGpu::new();
    let pool = Arc::default();
    let mut weight = on_card(gpu, &noise(0, 3000));
    let steady = LazyBlob::from(&lent(&weight, &gpu.stream().side())).steady();
    let snapshot = || {
        let taken =
            crate::flow::snapshot_for_a_save(&[("w".into(), &steady)], Some(&pool), || None);
        let (mut copies, card) = taken.unwrap().ok().unwrap();
        (copies.remove(0), card.unwrap())
    };
    let (copy, card) = snapshot();
    set(gpu, &gpu.stream(), &mut weight, &noise(1, 3000));
    gpu.stream().synchronize().unwrap();
    card.finish();
    let error = copy.to_vec::<u8>().unwrap_err();
    assert!(
        error.kind() == ErrorKind::Device && error.to_string().contains("was changed"),
        "{error}"
    );
    drop(copy);

    set(gpu, &gpu.stream(), &mut weight, &noise(0, 3000));
    gpu.stream().synchronize().unwrap();
    let (copy, card) = snapshot();
    card.finish();
    assert!(copy.to_vec::<u8>().unwrap() == noise(0, 3000));
}

#[test]
fn gpu_saves_that_meet_a_faulty_copy_fail_and_the_next_one_is_right() {
    for (fault, in_background) in
        [Fault::Copy, Fault::LateCopy].into_iter().flat_map(|it| [(it, false), (it, true)])
    {
        let gpu = TestGpu::new();
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).unwrap();
        let mut weight = on_card(gpu, &noise(0, 3000));
        let state = State::from_iter([("w", &weight)]);
        let save = |step| match in_background {
            true => store.save_async(step, &state).and_then(|pending| pending.wait()),
            false => store.save(step, &state),
        };
        save(1).unwrap();
        set(gpu, &gpu.stream(), &mut weight, &noise(1, 3000));
        gpu.fail_next(fault);
        assert_eq!(save(2).unwrap_err().kind(), ErrorKind::Device);
        save(2).unwrap();
        assert!(saved(&store, 2, "w") == noise(1, 3000));
    }
}

#[test]
fn gpu_saves_with_no_room_on_the_host_are_written_at_once_and_say_so_once() {
    let gpu = TestGpu::new();
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path()).unwrap();
    let heard = Arc::new(Mutex::new(Vec::new()));
    let list = heard.clone();
    store.on_warning(move |warning| list.lock().unwrap().push(warning.kind()));
    let mut weight = on_card(gpu, &noise(1, MIB));
    ROOM_IN_A_TEST.set(Some(MIB - 1));
    for step in 1..=2 {
        let pending = store.save_async(step, State::from_iter([("w", &weight)])).unwrap();
        assert!(pending.is_finished());
        set(gpu, &gpu.stream(), &mut weight, &noise(step + 1, MIB));
        assert!(saved(&store, step, "w") == noise(step, MIB));
    }
    assert_eq!(*heard.lock().unwrap(), [WarningKind::Wait]);
}

#[test]
fn gpu_saves_and_loads_need_no_room_on_the_card() {
    let gpu = TestGpu::new();
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path()).unwrap();
    let sizes = [3 * MIB + 1, 5, 4096, 700_000, 900_000, 3];
    let mut blobs = sizes.map(|len| (len.to_string(), on_card(gpu, &noise(len as u64, len))));
    gpu.fail_next(Fault::Allocation);
    let state = State::from_iter(blobs.iter().map(|(name, blob)| (name.clone(), blob)));
    store.save(1, &state).unwrap();
    store.save_async(2, &state).unwrap().wait().unwrap();
    for (_, blob) in &mut blobs {
        blob.fill(0).unwrap();
    }
    let targets = blobs.iter_mut().map(|(name, blob)| (&*name, blob));
    store.open_step(2).unwrap().load_into(targets).unwrap();
    assert_eq!(gpu.staging_on_loan(), 0);
    for ((_, blob), len) in blobs.iter().zip(sizes) {
        assert!(gpu.read(&blob.gpu_data().unwrap()) == noise(len as u64, len));
    }
}

#[test]
fn gpu_loads_report_an_upload_that_fails_late() {
    let gpu = TestGpu::new();
    let mut target = on_card(gpu, &[0; 100]);
    let state = State::from_iter([("w", &Blob::from(vec![1u8; 100]))]);
    gpu.fail_next(Fault::LateCopy);
    assert_eq!(state.load_into([("w", &mut target)]).unwrap_err().kind(), ErrorKind::Device);
}
