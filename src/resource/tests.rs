//! Resources and the executor on a GPU, and fills on any number of threads.

use half::{bf16, f16};

use crate::device::testing::TestGpu;
use crate::exec::{Add, Executor, Graph};
use crate::philox::{self, Address, Distribution};
use crate::types::element::bytes_of;
use crate::{Blob, Context, DType, Float, Head, ResourceManager};

#[test]
fn fills_do_not_depend_on_the_number_of_threads() {
    let [one, many] = [1, 5].map(|threads| {
        let mut bytes = vec![0; 11_000_002];
        philox::fill(
            Distribution::Normal { scale: 1.0, shift: 0.0 },
            Address::default(),
            DType::BF16,
            &mut bytes,
            threads,
        );
        bytes
    });
    assert!(one == many);
}

#[test]
fn gpu_random_fills_give_the_hosts_bits() {
    fn check<T: Float>(gpu: &TestGpu, count: usize) {
        let [host, device] = [Context::Cpu, gpu.context()].map(|context| {
            let resources = ResourceManager::new(u64::MAX - 1);
            let random = resources.random(context, "a").unwrap();
            let dropout = resources.dropout(context, "a").unwrap();
            let mut blobs = [(); 5].map(|()| Blob::<T>::zeros([count]).unwrap());
            random.uniform(&mut blobs[0], -0.3, 1.7).unwrap();
            random.normal(&mut blobs[1], 0.1, 3e4).unwrap();
            random.normal(&mut blobs[2], 0.0, 1e-4).unwrap();
            random.bernoulli(&mut blobs[3], 0.3).unwrap();
            dropout.mask(&mut blobs[4], 0.1).unwrap();
            assert!(
                blobs.iter().all(|blob| (blob.head() == Head::AtGpu) == (context != Context::Cpu))
            );
            blobs.map(|blob| bytes_of(&blob.to_vec().unwrap()).to_vec())
        });
        assert!(host == device, "{} x {count}", T::DTYPE);
    }
    let gpu = TestGpu::new();
    [0, 1, 7, 1_100_003].into_iter().for_each(|count| check::<f32>(gpu, count));
    check::<f64>(gpu, 10_001);
    check::<f16>(gpu, 100_001);
    check::<bf16>(gpu, 100_001);
    assert_eq!(gpu.copies().0, 0);
}

#[test]
fn gpu_and_cpu_share_generators_until_one_is_seeded_alone() {
    let resources = ResourceManager::new(0);
    let gpu = TestGpu::new().context();
    let draw = |context| {
        let mut blob = Blob::<f32>::zeros([4]).unwrap();
        resources.random(context, "a").unwrap().uniform(&mut blob, 0.0, 1.0).unwrap();
        blob.to_vec().unwrap()
    };
    let stream = [(); 3].map(|()| draw(Context::Cpu));
    resources.seed(0);
    assert_eq!([draw(gpu), draw(Context::Cpu)], stream[..2]);
    resources.seed_context(gpu, 0);
    let saved = resources.state();
    for _ in 0..2 {
        assert_eq!([draw(gpu), draw(Context::Cpu)], [stream[0].clone(), stream[2].clone()]);
        resources.restore(&saved).unwrap();
    }
}

#[test]
fn gpu_temp_space_orders_its_users_and_is_released() {
    let gpu = TestGpu::new();
    let resources = ResourceManager::new(0);
    let temp = resources.temp_space(gpu.context()).unwrap();
    gpu.write_later(&mut temp.gpu_on::<u32>(&gpu.new_stream(), [2, 2]).unwrap(), &[1, 2, 3, 4]);
    let device = temp.gpu::<u32>([3]).unwrap();
    let _host = temp.cpu::<u8>([5]).unwrap();
    assert_eq!(gpu.read(&device), [1, 2, 3]);
    drop(device);
    gpu.write_later(&mut temp.gpu::<u32>([4]).unwrap(), &[0; 4]);
    drop(temp.gpu::<u32>([100]).unwrap());
    let stats = resources.temp_stats(gpu.context());
    assert_eq!(
        (stats.gpu_bytes, stats.cpu_bytes, stats.allocations, gpu.copies()),
        (400, 5, 3, (0, 0))
    );
    resources.release_temp_space(gpu.context());
    assert_eq!(gpu.allocations(), 0);
}

#[test]
fn gpu_nodes_keep_their_values_on_the_device() {
    let gpu = TestGpu::new();
    let mut graph = Graph::new();
    graph.variable("x", &Blob::from(vec![1.0f32, 2.0]));
    graph.node(Add, gpu.context(), &["x", "x"], &["a"]).node(
        Add,
        gpu.context(),
        &["a", "x"],
        &["b"],
    );
    graph.node(Add, Context::Cpu, &["b", "x"], &["c"]).output("c");
    let mut executor = Executor::new(graph, &ResourceManager::new(0)).unwrap();
    for runs in 1..3 {
        executor.run().unwrap();
        assert_eq!(
            (executor.output::<f32>("c").unwrap().to_vec().unwrap(), gpu.copies()),
            (vec![4.0, 8.0], (1, runs))
        );
    }
}

#[cfg(feature = "cudnn")]
#[test]
#[ignore = "needs the stand-in driver"]
fn gpu_stand_in_cudnn_state_is_initialised_on_seeding_and_restored_on_use() {
    use cudarc::{cudnn::sys as cudnn, driver::sys as cuda};
    let resources = ResourceManager::new(0);
    let stream = crate::Stream::shared(0).unwrap();
    let library = crate::device::load_library(&["libcudnn.so"]).unwrap();
    let mut context = std::ptr::null_mut();
    let mut handle = std::ptr::null_mut();
    // SAFETY: the stand-in is loaded, and these are its functions' types.
    unsafe {
        let initialisations =
            library.get::<extern "C" fn() -> i64>("stand_in_dropout_initialisations").unwrap();
        cuda::cuDevicePrimaryCtxRetain(&mut context, 0).result().unwrap();
        cuda::cuCtxSetCurrent(context).result().unwrap();
        cudnn::cudnnCreate(&mut handle).result().unwrap();
        let descriptor = || {
            resources.dropout(Context::Gpu(0), "a").unwrap().cudnn_descriptor(
                handle.cast(),
                &stream,
                0.25,
            )
        };
        for seedings in 1..3 {
            (0..3).for_each(|_| assert_eq!(*descriptor().unwrap().as_raw().cast::<f32>(), 0.25));
            assert_eq!(initialisations(), seedings);
            let _held = descriptor().unwrap();
            assert_eq!(descriptor().unwrap_err().kind(), crate::ErrorKind::Busy);
            resources.seed(1);
        }
    }
}
