//! Kernels, transfers and foreign memory. Like every test named `gpu_*`, these run on the
//! simulated device, on the stand-in driver, and with `PARABLOB_TEST_GPU=cuda` on a real GPU.

use std::sync::Arc;

use half::{bf16, f16};

use crate::device::testing::{Fault, TestGpu};
use crate::types::element::bytes_of;
use crate::{AnyBlob, Blob, Complex, DType, Element, ErrorKind, Head, Real, State};

fn only_on<T: Element>(gpu: &TestGpu, values: &[T]) -> Blob<T> {
    let mut blob = Blob::from(values.to_vec());
    blob.mutable_gpu_data_on(&gpu.stream()).unwrap();
    blob
}

#[test]
fn gpu_fills_and_sums_move_no_values_to_the_host() {
    fn check<T: Real>(values: impl Fn(i32) -> T) {
        let gpu = TestGpu::new();
        for count in [0, 1, 1000, 300_001] {
            let values: Vec<_> = (0..count).map(|at| values(at % 201 - 120)).collect();
            let host = Blob::from(values.clone());
            let mut device = only_on(gpu, &values);
            let before = gpu.downloaded_bytes();
            assert_eq!(
                [device.sum().unwrap(), device.abs_sum().unwrap()],
                [host.sum().unwrap(), host.abs_sum().unwrap()]
            );
            let last = values.last().copied().unwrap_or_default();
            device.fill(last).unwrap();
            assert_eq!((device.head(), gpu.downloaded_bytes() - before), (Head::AtGpu, 16));
            assert!(device.to_vec().unwrap() == vec![last; values.len()]);
        }
    }
    check(|at| at as f32);
    check(f64::from);
    check(|at| f16::from_f32(at as f32 / 1048576.0));
    check(|at| bf16::from_f32(at as f32));
    check(|at| at as i8);
    check(|at| at as u8);
    check(|at| at as i16);
    check(|at| at as u16);
    check(|at| at);
    check(|at| at as u32);
    check(i64::from);
    check(|at| u64::from(at as u32));
    let gpu = TestGpu::new();
    assert_eq!(only_on(gpu, &[1.0, f32::INFINITY]).sum().unwrap(), f64::INFINITY);
    let mut wide = only_on(gpu, &[Complex::default(); 3]);
    let value = Complex { re: 1.5f64, im: -2.0 };
    wide.fill(value).unwrap();
    assert_eq!(wide.to_vec().unwrap(), [value; 3]);
}

#[test]
fn gpu_adds_give_the_hosts_bits() {
    fn check<T: Real>(from_bits: impl Fn(u64) -> T) {
        let gpu = TestGpu::new();
        for offset in [1, 0x3ff, 0x8400, 0x1234] {
            let [left, right] = [0, offset].map(|offset| {
                (0..1 << 16).map(|bits| from_bits(bits + offset)).collect::<Vec<_>>()
            });
            let mut host = Blob::from(left.clone());
            let mut device = only_on(gpu, &left);
            let other = Blob::from(right);
            host.add_from(&other).unwrap();
            device.add_from(&other).unwrap();
            assert_eq!(device.head(), Head::AtGpu);
            for (ours, theirs) in host.to_vec().unwrap().into_iter().zip(device.to_vec().unwrap()) {
                assert!(
                    bytes_of(&[ours]) == bytes_of(&[theirs])
                        || ours.as_f64().is_nan() && theirs.as_f64().is_nan()
                );
            }
        }
    }
    check(|bits| f16::from_bits(bits as u16));
    check(|bits| bf16::from_bits(bits as u16));
    check(|bits| f32::from_bits((bits * 0x1_0003) as u32));
    check(|bits| f64::from_bits(bits.wrapping_mul(0x1_0000_0003_0001)));
}

#[test]
fn gpu_copies_between_blobs_stay_on_the_device() {
    let gpu = TestGpu::new();
    let source = only_on(gpu, &[1, 2, 3]);
    let mut copy = Blob::from(vec![0; 3]);
    copy.copy_from(&source).unwrap();
    assert_eq!((copy.head(), gpu.copies()), (Head::AtGpu, (1, 0)));
    assert_eq!(copy.to_vec().unwrap(), [1, 2, 3]);
}

#[test]
fn gpu_transfers_larger_than_a_staging_buffer_are_whole() {
    let gpu = TestGpu::new();
    let values = Vec::from_iter(0..2_500_001u32);
    let blob = only_on(gpu, &values);
    assert!(gpu.read(&blob.gpu_data().unwrap()) == values);
    assert!(
        blob.snapshot().unwrap().to_vec().unwrap() == values && blob.to_vec().unwrap() == values
    );
}

#[test]
fn gpu_prefetch_copies_once_and_its_failure_is_not_lost() {
    let gpu = TestGpu::new();
    let mut blob = Blob::from(vec![1, 2]);
    blob.prefetch_gpu_data(&gpu.new_stream()).unwrap();
    assert_eq!(
        (gpu.read(&blob.gpu_data_on(&gpu.stream()).unwrap()), gpu.copies()),
        (vec![1, 2], (1, 0))
    );

    blob.mutable_cpu_data().unwrap()[0] = 3;
    gpu.fail_next(Fault::LateCopy);
    blob.prefetch_gpu_data(&gpu.stream()).unwrap();
    assert_eq!(blob.mutable_gpu_data().unwrap_err().kind(), ErrorKind::Device);
    assert_eq!((blob.head(), gpu.read(&blob.gpu_data().unwrap())), (Head::AtCpu, vec![3, 2]));
}

#[test]
fn gpu_memory_of_another_library_is_used_in_place_and_never_freed() {
    let gpu = TestGpu::new();
    let mut theirs = only_on(gpu, &[0u32; 3]);
    let owner = Arc::new(());
    let mut view = theirs.mutable_gpu_data().unwrap();
    gpu.write_later(&mut view, &[1, 2, 3]);
    // SAFETY: `theirs` outlives the blob, and is not used meanwhile.
    let wrapped = unsafe {
        AnyBlob::from_gpu_pointer(
            DType::U32,
            [3],
            view.as_mut_ptr().cast(),
            &gpu.stream(),
            owner.clone(),
        )
    };
    let mut wrapped = wrapped.unwrap().into_typed::<u32>().unwrap();
    assert_eq!(wrapped.snapshot().unwrap().to_vec().unwrap(), [1, 2, 3]);
    assert_eq!(wrapped.release_gpu_data().unwrap_err().kind(), ErrorKind::Unsupported);
    wrapped.mutable_cpu_data().unwrap();
    State::from_root(Blob::from(vec![4u32, 5, 6])).load_into([("blob", &mut wrapped)]).unwrap();
    drop(wrapped);
    assert_eq!(
        (gpu.read(&view), Arc::strong_count(&owner), gpu.allocations()),
        (vec![4, 5, 6], 1, 1)
    );
}

#[test]
fn host_memory_of_another_library_stays_in_place_under_a_snapshot() {
    let mut theirs = [1u16, 2];
    // SAFETY: `theirs` outlives the blob, and is not used meanwhile.
    let wrapped =
        unsafe { AnyBlob::from_cpu_pointer(DType::U16, [2], theirs.as_mut_ptr().cast(), ()) };
    let mut wrapped = wrapped.unwrap().into_typed::<u16>().unwrap();
    let snapshot = wrapped.snapshot().unwrap();
    wrapped.set_cpu_data(vec![3, 4]).unwrap();
    wrapped.mutable_cpu_data().unwrap()[0] = 5;
    drop(wrapped);
    assert_eq!((theirs, snapshot.to_vec().unwrap()), ([5, 4], vec![1, 2]));
}

#[test]
fn gpu_operations_end_in_another_librarys_memory() {
    let gpu = TestGpu::new();
    let mut theirs = [1f32, 2.0];
    // SAFETY: `theirs` outlives the blob, and is not used meanwhile.
    let wrapped =
        unsafe { AnyBlob::from_cpu_pointer(DType::F32, [2], theirs.as_mut_ptr().cast(), ()) };
    wrapped.unwrap().into_typed().unwrap().add_from(&only_on(gpu, &[10f32, 20.0])).unwrap();
    assert_eq!(theirs, [11.0, 22.0]);

    let mut owner = only_on(gpu, &[0f32; 2]);
    let mut view = owner.mutable_gpu_data().unwrap();
    // SAFETY: the view outlives the blob, and is not used meanwhile.
    let wrapped = unsafe {
        AnyBlob::from_gpu_pointer(DType::F32, [2], view.as_mut_ptr().cast(), &gpu.stream(), ())
    };
    wrapped.unwrap().into_typed().unwrap().copy_from(&Blob::from(vec![3f32, 4.0])).unwrap();
    assert_eq!(gpu.read(&view), [3.0, 4.0]);
}

#[test]
fn gpu_blobs_go_back_to_their_device_after_a_release_or_a_growth() {
    let gpu = TestGpu::new();
    let mut blob = only_on(gpu, &[1]);
    blob.release_gpu_data().unwrap();
    assert_eq!(blob.gpu_data().unwrap().stream().context(), gpu.context());
    blob.reshape([100]).unwrap();
    assert_eq!(blob.gpu_data().unwrap().stream().context(), gpu.context());
}

#[test]
fn gpu_prefetches_share_one_allowance_of_pinned_memory() {
    let gpu = TestGpu::new();
    let blobs = Vec::from_iter((0..140).map(|at| Blob::from(vec![at])));
    blobs.iter().for_each(|blob| blob.prefetch_gpu_data(&gpu.stream()).unwrap());
    assert_eq!(gpu.staging_on_loan(), 128);
    for (blob, at) in blobs.iter().zip(0..) {
        assert_eq!(gpu.read(&blob.gpu_data().unwrap()), [at]);
    }
    assert_eq!(gpu.staging_on_loan(), 0);
}

#[test]
fn gpu_loads_that_run_out_of_memory_change_no_target() {
    let gpu = TestGpu::new();
    let mut saved = State::new();
    ["a", "b"].into_iter().for_each(|name| saved.insert(name, Blob::from(vec![9])).unwrap());
    let mut a = Blob::from(vec![1]);
    let mut b = Blob::<i32>::zeros([1]).unwrap();
    let _snapshot = a.snapshot().unwrap();
    b.set_stream(&gpu.stream());
    gpu.fail_next(Fault::Allocation);
    let error = saved.load_into([("a", &mut a), ("b", &mut b)]).unwrap_err();
    assert_eq!((error.kind(), a.to_vec().unwrap()), (ErrorKind::OutOfMemory, vec![1]));
}

#[cfg(all(feature = "cuda", target_os = "linux"))]
mod driver {
    use std::process::Command;

    use crate::device::load_library;
    use crate::device::testing::uses_driver;
    use crate::{Blob, ErrorKind, Stream};

    #[test]
    fn the_device_tests_pass_on_the_stand_in_driver() {
        let folder = tempfile::tempdir().unwrap();
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stand_in/build.sh");
        assert!(Command::new("sh").arg(script).arg(folder.path()).status().unwrap().success());
        let mut tests = Command::new(std::env::current_exe().unwrap());
        tests.args(["::gpu_", "--include-ignored", "--skip", "stand_in_driver"]);
        let output = tests
            .env("PARABLOB_TEST_GPU", "cuda")
            .env("LD_LIBRARY_PATH", folder.path())
            .output()
            .unwrap();
        let text =
            String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && text.contains("any_call_fails ... ok"), "{text}");
    }

    #[test]
    #[ignore = "needs a driver"]
    fn gpu_requests_that_cannot_be_met_are_errors() {
        assert!(uses_driver());
        let error = Stream::shared(999).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Device && error.to_string().contains("gpu:999"),
            "{error}"
        );
        assert_eq!(
            Blob::<u8>::zeros([1 << 45]).unwrap().gpu_data().unwrap_err().kind(),
            ErrorKind::OutOfMemory
        );
        assert_eq!(Blob::from(vec![1u8]).gpu_data().unwrap().len(), 1);
    }

    #[test]
    #[ignore = "needs the stand-in driver"]
    fn gpu_stand_in_keeps_the_last_good_values_when_any_call_fails() {
        // SAFETY: this is the function's type.
        let fail_after = unsafe {
            load_library(&["libcuda.so.1"])
                .unwrap()
                .get::<extern "C" fn(i64) -> i64>("stand_in_fail_after")
        }
        .unwrap();
        let first = Stream::new(0).unwrap();
        let second = Stream::new(1).unwrap();
        for calls in 1.. {
            let mut blob = Blob::from(vec![1.0f32; 100]);
            let mut value = 1.0;
            fail_after(calls);
            let outcome = (|| {
                blob.prefetch_gpu_data(&first)?;
                blob.gpu_data()?;
                blob.fill(2.0)?;
                value = 2.0;
                blob.add_from(&Blob::from(vec![1.0; 100]))?;
                value = 3.0;
                assert_eq!(blob.sum()?, 300.0);
                blob.mutable_gpu_data_on(&second)?;
                blob.snapshot().map(drop)
            })();
            let has_not_failed = fail_after(0) > 0;
            assert_eq!(blob.to_vec().unwrap(), [value; 100], "call {calls}: {outcome:?}");
            if has_not_failed {
                return assert!(outcome.is_ok() && calls > 40);
            }
        }
    }
}
