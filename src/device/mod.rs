//! GPUs: where work runs, and the narrow seam under which a driver or a simulation sits.

mod buffer;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "cuda")]
mod driver;
mod first_use;
mod hashing;
mod kernel;
#[cfg(feature = "cuda")]
mod library;
mod overlap;
mod pinned;
#[cfg(any(test, feature = "testing"))]
pub(crate) mod simulated;
mod stream;
#[cfg(any(test, feature = "testing"))]
pub(crate) mod testing;
mod transfer;

use std::collections::BTreeMap;
use std::fmt;
use std::ptr::NonNull;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

pub(crate) use buffer::DeviceBuffer;
pub(crate) use hashing::{Chunk, ChunkSum};
pub(crate) use kernel::Elements;
use kernel::{Arguments, Kernel};
#[cfg(feature = "cudnn")]
pub(crate) use library::functions;
#[cfg(any(feature = "cudnn", all(test, feature = "cuda", target_os = "linux")))]
pub(crate) use library::load_library;
pub(crate) use overlap::Overlap;
pub(crate) use pinned::Pinnable;
pub(crate) use stream::Event;
pub use stream::Stream;
pub(crate) use transfer::{Arriving, STAGING_BYTES, UploadBatch, Uploads, is_pinned};

use crate::base::error::{Result, err};
use crate::base::sync::lock;

/// Where memory lives and work runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Context {
    /// The host.
    #[default]
    Cpu,
    /// The GPU with this ordinal.
    Gpu(u32),
}

impl fmt::Display for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Gpu(ordinal) => write!(f, "gpu:{ordinal}"),
        }
    }
}

impl std::str::FromStr for Context {
    type Err = crate::Error;

    /// Parses what `Display` prints: `cpu`, or `gpu:0`.
    fn from_str(text: &str) -> Result<Self> {
        let gpu = text.strip_prefix("gpu:").and_then(|ordinal| ordinal.parse().ok()).map(Self::Gpu);
        gpu.or((text == "cpu").then_some(Self::Cpu))
            .ok_or_else(|| err!(InvalidInput, "\"{text}\" is neither cpu nor gpu:N"))
    }
}

/// A driver's handle to a stream or an event.
pub(crate) type Handle = usize;

/// One GPU. Work given to a stream may run at any time until an event recorded after it is
/// synchronised, and its failure may show only then.
///
/// # Safety
/// The `unsafe` methods need each range to be valid, and free of conflicting use, until then.
pub(crate) trait Device: Send + Sync {
    fn ordinal(&self) -> u32;
    #[cfg(feature = "cudarc")]
    fn is_cuda(&self) -> bool {
        false
    }
    fn allocate(&self, bytes: usize) -> Result<u64>;
    unsafe fn free(&self, address: u64);
    /// Host memory that a kernel can use by the same address. It is never freed.
    fn allocate_pinned(&self, bytes: usize) -> Result<NonNull<u8>>;
    /// Pins host memory for the copies of every GPU.
    unsafe fn register(&self, start: NonNull<u8>, bytes: usize) -> Result<()>;
    unsafe fn unregister(&self, start: NonNull<u8>);
    unsafe fn zero(&self, address: u64, bytes: usize, stream: Handle) -> Result<()>;
    unsafe fn upload(&self, to: u64, from: *const u8, bytes: usize, stream: Handle) -> Result<()>;
    unsafe fn download(&self, to: *mut u8, from: u64, bytes: usize, stream: Handle) -> Result<()>;
    unsafe fn copy(&self, to: u64, from: u64, bytes: usize, stream: Handle) -> Result<()>;
    unsafe fn launch(&self, kernel: Kernel, arguments: Arguments, stream: Handle) -> Result<()>;
    fn create_stream(&self) -> Result<Handle>;
    fn destroy_stream(&self, stream: Handle);
    fn synchronize_stream(&self, stream: Handle) -> Result<()>;
    fn record_event(&self, stream: Handle) -> Result<Handle>;
    fn destroy_event(&self, event: Handle);
    /// Makes the stream's later work wait for the event. The host does not wait.
    fn wait_event(&self, stream: Handle, event: Handle) -> Result<()>;
    fn synchronize_event(&self, event: Handle) -> Result<()>;
}

/// A device that is in use. It stays so for the life of the process.
pub(crate) struct Gpu {
    device: &'static dyn Device,
    shared_stream: Handle,
    /// For saves, whose copies should not queue behind work that they do not depend on.
    side_stream: Handle,
    idle_staging: Mutex<Vec<Pinnable>>,
    staging_on_loan: AtomicUsize,
    hashing_table: Mutex<Option<hashing::Table>>,
    /// The outcome of the first-use check, once it has run.
    verdict: Mutex<Option<Result<()>>>,
}

static GPUS: Mutex<BTreeMap<u32, &'static Gpu>> = Mutex::new(BTreeMap::new());
static IS_ANY_IN_USE: AtomicBool = AtomicBool::new(false);

/// While this is false no blob can be on a GPU, and none need be asked.
pub(crate) fn is_any_in_use() -> bool {
    IS_ANY_IN_USE.load(Relaxed)
}

impl Gpu {
    fn get(ordinal: u32) -> Result<&'static Self> {
        let mut gpus = lock(&GPUS);
        if let Some(gpu) = gpus.get(&ordinal) {
            return Ok(gpu);
        }
        let gpu = open(ordinal)
            .and_then(Self::start)
            .map_err(|error| error.context(format!("cannot use gpu:{ordinal}")))?;
        Ok(gpus.entry(ordinal).or_insert(gpu))
    }

    fn start(device: &'static dyn Device) -> Result<&'static Self> {
        IS_ANY_IN_USE.store(true, Relaxed);
        let shared_stream = device.create_stream()?;
        let side_stream = device.create_stream()?;
        Ok(Box::leak(Box::new(Self {
            device,
            shared_stream,
            side_stream,
            idle_staging: Mutex::default(),
            staging_on_loan: AtomicUsize::new(0),
            hashing_table: Mutex::default(),
            verdict: Mutex::default(),
        })))
    }
}

/// A GPU, as the driver describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpuInfo {
    /// Its number in [`Context::Gpu`].
    pub ordinal: u32,
    /// Its model.
    pub name: String,
    /// The size of its memory.
    pub bytes: u64,
}

/// Lists the GPUs, or says why there can be none: there is no driver, say.
pub fn gpus() -> Result<Vec<GpuInfo>> {
    #[cfg(feature = "cuda")]
    return cuda::list();
    #[cfg(not(feature = "cuda"))]
    Err(err!(Device, "this build lacks the cuda feature"))
}

#[cfg(feature = "cuda")]
fn open(ordinal: u32) -> Result<&'static dyn Device> {
    Ok(Box::leak(Box::new(cuda::Cuda::open(ordinal)?)))
}

#[cfg(not(feature = "cuda"))]
fn open(_: u32) -> Result<&'static dyn Device> {
    Err(gpus().expect_err("there is no driver to ask"))
}
