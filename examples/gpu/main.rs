//! A small trainer on a GPU, whose kernel is launched through cudarc.
//!
//!     cargo run --example gpu --features cudarc
//!
//! It trains twice: once straight through, and once with a stop and a resume in the middle. The two
//! runs must end with the same bits.

use std::path::Path;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use parablob::{Blob, Context, ResourceManager, State, Store, Stream};

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

const GPU: Context = Context::Gpu(0);
const WEIGHTS: usize = 300_000;

struct Trainer {
    /// One queue of work, as cudarc and as parablob know it.
    cuda_stream: Arc<CudaStream>,
    stream: Stream,
    kernel: CudaFunction,
    resources: ResourceManager,
    weights: Blob<f32>,
    gradient: Blob<f32>,
}

impl Trainer {
    fn new() -> Outcome<Self> {
        let context = CudaContext::new(0)?;
        let cuda_stream = context.new_stream()?;
        let module = context.load_module(Ptx::from_src(include_str!("train.ptx")))?;
        // A blob can take over memory that cudarc has allocated.
        let mut weights = Blob::try_from(cuda_stream.alloc_zeros::<f32>(WEIGHTS)?)?;
        let resources = ResourceManager::new(1);
        resources.random(GPU, "init")?.normal(&mut weights, 0.0, 1.0)?;
        Ok(Self {
            stream: Stream::try_from(&cuda_stream)?,
            cuda_stream,
            kernel: module.load_function("gradient")?,
            resources,
            weights,
            gradient: Blob::zeros([WEIGHTS])?,
        })
    }

    /// Nothing here waits for the GPU: dropping a view records that its kernel may still be running.
    fn step(&mut self) -> Outcome<()> {
        let key = self.resources.parallel_random(GPU, "inputs")?.next_streams().key();
        let mut space = self.resources.temp_space(GPU)?.gpu_on::<f32>(&self.stream, [WEIGHTS])?;
        {
            let weights = self.weights.gpu_data_on(&self.stream)?;
            let (weights, mut out) = (weights.as_cuda_slice()?, space.as_cuda_slice_mut()?);
            let (mut out, count) = (out.as_view_mut(), WEIGHTS as u64);
            let mut launch = self.cuda_stream.launch_builder(&self.kernel);
            launch.arg(&mut out).arg(&*weights).arg(&count).arg(&key);
            // SAFETY: the arguments are the kernel's, and it keeps within `count` elements.
            unsafe { launch.launch(LaunchConfig::for_num_elems(WEIGHTS as u32)) }?;
        }
        let mut kept = self.gradient.write_only_gpu_data_on(&self.stream)?;
        self.cuda_stream
            .memcpy_dtod(&*space.as_cuda_slice()?, &mut kept.as_cuda_slice_mut()?.as_view_mut())?;
        drop(kept);
        Ok(self.weights.axpy(-0.8, &self.gradient)?)
    }
}

/// Goes on from the store's last step, if it has one, and gives the weights after the step `until`.
fn train(folder: &Path, until: u64) -> Outcome<Vec<f32>> {
    let (mut trainer, store) = (Trainer::new()?, Store::open(folder)?);
    let resumed = store.resume_with(|step| {
        step.load_into([("weights", &mut trainer.weights)])?;
        trainer.resources.restore(step.value("random")?)
    })?;
    for step in resumed.map_or(1, |resumed| resumed.step.step + 1)..=until {
        trainer.step()?;
        let mut state = State::from_iter([("weights", &trainer.weights)]);
        state.insert("random", trainer.resources.state())?;
        store.save_async(step, &state)?;
    }
    store.wait()?;
    println!("after step {until} the mean weight is {:.4}", trainer.weights.mean()?);
    Ok(trainer.weights.to_vec()?)
}

fn main() -> Outcome<()> {
    // This comes first: it fails with a clear error if there is no driver, where cudarc would panic.
    Stream::shared(0)?;
    let folder = tempfile::tempdir()?;
    let expected = train(&folder.path().join("whole"), 10)?;
    train(&folder.path().join("stopped"), 4)?;
    let resumed = train(&folder.path().join("stopped"), 10)?;
    if resumed.iter().zip(&expected).any(|(one, other)| one.to_bits() != other.to_bits()) {
        return Err("the resumed run ended with other weights".into());
    }
    println!("the resumed run ended with the same weights, bit for bit");
    Ok(())
}
