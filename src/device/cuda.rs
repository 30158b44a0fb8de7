//! A GPU, through the CUDA driver.

use std::ffi::{CStr, c_void};
use std::ptr::{NonNull, null, null_mut};
use std::sync::{Mutex, OnceLock};

use super::driver::{self, Driver};
use super::library::load_library;

use super::kernel::{Arguments, Kernel};
use super::{Device, GpuInfo, Handle};
use crate::base::error::{Error, ErrorKind, Result, ensure, err};
use crate::base::sync::lock;

const PTX: &str = concat!(include_str!("../../kernels/kernels.ptx"), "\0");
/// In the order of `Kernel`.
const KERNELS: [&CStr; 7] =
    [c"fill", c"combine", c"sum", c"uniform", c"normal", c"mask", c"hash_chunks"];
const OLDEST_DRIVER: i32 = 12_000;

impl Driver {
    fn check(&self, status: u32, action: &str) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let mut text = null();
        // SAFETY: the driver leaves the pointer null, or sets it to a static string.
        let cause = unsafe {
            (self.cuGetErrorString)(status, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        let kind = if status == driver::OUT_OF_MEMORY {
            ErrorKind::OutOfMemory
        } else {
            ErrorKind::Device
        };
        Err(Error::new(
            kind,
            format!("cannot {action}: {} (CUDA error {status})", cause.to_string_lossy()),
        ))
    }
}

/// The driver, once it has been started, and the number of its GPUs.
fn started() -> Result<&'static (Driver, u32)> {
    static STARTED: OnceLock<Result<(Driver, u32)>> = OnceLock::new();
    let probe = || {
        let library =
            load_library(&["libcuda.so.1", "libcuda.so", "nvcuda.dll"]).ok_or_else(|| {
                err!(Device, "the NVIDIA driver is not installed: libcuda.so.1 was not found")
            })?;
        let driver = Driver::find_in(library)?;
        // SAFETY: the call takes no memory.
        let status = unsafe { (driver.cuInit)(0) };
        ensure!(
            status != driver::STUB_LIBRARY,
            Device,
            "the NVIDIA driver is not installed: the libcuda that was found is the toolkit's stub"
        );
        if status == driver::NO_DEVICE {
            return Ok((driver, 0));
        }
        driver.check(status, "start the NVIDIA driver")?;
        let mut version = 0;
        let mut count = 0;
        // SAFETY: each call only writes the integer that it is given.
        unsafe {
            driver.check((driver.cuDriverGetVersion)(&mut version), "read the driver's version")?;
            driver.check((driver.cuDeviceGetCount)(&mut count), "count the GPUs")?;
        }
        ensure!(
            version >= OLDEST_DRIVER,
            Device,
            "the NVIDIA driver is for CUDA {}, and 12 is needed",
            version / 1000
        );
        Ok((driver, count as u32))
    };
    STARTED.get_or_init(probe).as_ref().map_err(Clone::clone)
}

fn find(ordinal: u32) -> Result<(&'static Driver, i32)> {
    let (driver, count) = started()?;
    let mut device = 0;
    ensure!(ordinal < *count, Device, "the number of GPUs is {count}");
    // SAFETY: the driver is started, and the call only writes `device`.
    driver
        .check(unsafe { (driver.cuDeviceGet)(&mut device, ordinal as i32) }, "find the GPU")
        .map(|()| (driver, device))
}

pub(super) fn list() -> Result<Vec<GpuInfo>> {
    let describe = |ordinal| {
        let (driver, device) = find(ordinal)?;
        let mut name = [0u8; 256];
        let mut bytes = 0;
        // SAFETY: the calls write within `name` and `bytes`.
        unsafe {
            driver.check(
                (driver.cuDeviceGetName)(name.as_mut_ptr().cast(), 255, device),
                "read the GPU's name",
            )?;
            driver
                .check((driver.cuDeviceTotalMem_v2)(&mut bytes, device), "read the GPU's size")?;
        }
        let name =
            CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        Ok(GpuInfo { ordinal, name, bytes: bytes as u64 })
    };
    (0..started()?.1).map(describe).collect()
}

/// One GPU's primary context, which is also that of the CUDA runtime and so of PyTorch.
pub(super) struct Cuda {
    driver: &'static Driver,
    ordinal: u32,
    context: Handle,
    /// Loaded at the first launch.
    kernels: Mutex<Vec<Handle>>,
}

/// Makes one driver call in the device's context, and then restores the thread's own.
///
/// The call is made in the relaxed capture mode. In the usual one, a wait or an allocation on any
/// thread would spoil a graph that the trainer is capturing on a stream of its own.
macro_rules! call {
    ($cuda:expr, $action:expr, $function:ident($($argument:expr),*)) => {{
        let driver = $cuda.driver;
        // SAFETY: the context is retained for good. Handles come from this context and are alive,
        // and the callers of the seam's `unsafe` methods vouch for addresses.
        #[allow(unused_unsafe)]
        let outcome = unsafe {
            driver.check((driver.cuCtxPushCurrent_v2)($cuda.context), "enter the context").and_then(|()| {
                let mut mode = driver::CAPTURE_MODE_RELAXED;
                (driver.cuThreadExchangeStreamCaptureMode)(&mut mode);
                let result = (driver.$function)($($argument),*);
                (driver.cuThreadExchangeStreamCaptureMode)(&mut mode);
                (driver.cuCtxPopCurrent_v2)(&mut 0);
                driver.check(result, $action)
            })
        };
        outcome.map_err(|error| error.context(format_args!("gpu:{}", $cuda.ordinal)))
    }};
}

impl Cuda {
    pub fn open(ordinal: u32) -> Result<Self> {
        let (driver, device) = find(ordinal)?;
        let mut context = 0;
        // SAFETY: the driver is started, and the call only writes `context`.
        let status = unsafe { (driver.cuDevicePrimaryCtxRetain)(&mut context, device) };
        driver.check(status, "make a context")?;
        Ok(Self { driver, ordinal, context, kernels: Mutex::default() })
    }

    fn function(&self, kernel: Kernel) -> Result<Handle> {
        let mut kernels = lock(&self.kernels);
        if kernels.is_empty() {
            let mut module = 0;
            call!(
                self,
                "load the kernels, which need compute capability 7.0",
                cuModuleLoadData(&mut module, PTX.as_ptr().cast())
            )?;
            let find = |name: &&CStr| {
                let mut function = 0;
                call!(
                    self,
                    "find a kernel",
                    cuModuleGetFunction(&mut function, module, name.as_ptr())
                )
                .map(|()| function)
            };
            *kernels = KERNELS.iter().map(find).collect::<Result<_>>()?;
        }
        Ok(kernels[kernel as usize])
    }
}

impl Device for Cuda {
    fn ordinal(&self) -> u32 {
        self.ordinal
    }

    #[cfg(feature = "cudarc")]
    fn is_cuda(&self) -> bool {
        true
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        let mut address = 0;
        call!(self, &format!("allocate {bytes} bytes"), cuMemAlloc_v2(&mut address, bytes))
            .map(|()| address)
    }

    unsafe fn free(&self, address: u64) {
        drop(call!(self, "free memory", cuMemFree_v2(address)));
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<NonNull<u8>> {
        let mut start = null_mut();
        let flags = driver::HOST_ALLOC_DEVICE_MAP;
        call!(self, "allocate pinned host memory", cuMemHostAlloc(&mut start, bytes, flags))?;
        NonNull::new(start.cast())
            .ok_or_else(|| err!(OutOfMemory, "cannot allocate pinned host memory"))
    }

    unsafe fn register(&self, start: NonNull<u8>, bytes: usize) -> Result<()> {
        let flags = driver::REGISTER_PORTABLE;
        call!(self, "pin host memory", cuMemHostRegister_v2(start.as_ptr().cast(), bytes, flags))
    }

    unsafe fn unregister(&self, start: NonNull<u8>) {
        drop(call!(self, "unpin host memory", cuMemHostUnregister(start.as_ptr().cast())));
    }

    unsafe fn zero(&self, address: u64, bytes: usize, stream: Handle) -> Result<()> {
        call!(self, "clear memory", cuMemsetD8Async(address, 0, bytes, stream))
    }

    unsafe fn upload(&self, to: u64, from: *const u8, bytes: usize, stream: Handle) -> Result<()> {
        call!(self, "copy to the GPU", cuMemcpyHtoDAsync_v2(to, from.cast(), bytes, stream))
    }

    unsafe fn download(&self, to: *mut u8, from: u64, bytes: usize, stream: Handle) -> Result<()> {
        call!(self, "copy from the GPU", cuMemcpyDtoHAsync_v2(to.cast(), from, bytes, stream))
    }

    unsafe fn copy(&self, to: u64, from: u64, bytes: usize, stream: Handle) -> Result<()> {
        call!(self, "copy within the GPU", cuMemcpyDtoDAsync_v2(to, from, bytes, stream))
    }

    unsafe fn launch(
        &self,
        kernel: Kernel,
        mut arguments: Arguments,
        stream: Handle,
    ) -> Result<()> {
        let function = self.function(kernel)?;
        // Small blocks spread the few, long threads of the hash over all the multiprocessors.
        let threads_in_block = if matches!(kernel, Kernel::HashChunks) { 32 } else { 256 };
        let blocks = (arguments.threads as u32).div_ceil(threads_in_block);
        let mut parameters = [(&raw mut arguments).cast::<c_void>()];
        call!(
            self,
            "launch a kernel",
            cuLaunchKernel(
                function,
                blocks,
                1,
                1,
                threads_in_block,
                1,
                1,
                0,
                stream,
                parameters.as_mut_ptr(),
                null_mut()
            )
        )
    }

    fn create_stream(&self) -> Result<Handle> {
        let mut stream = 0;
        let flags = driver::STREAM_NON_BLOCKING;
        call!(self, "make a stream", cuStreamCreate(&mut stream, flags)).map(|()| stream)
    }

    fn destroy_stream(&self, stream: Handle) {
        drop(call!(self, "destroy a stream", cuStreamDestroy_v2(stream)));
    }

    fn synchronize_stream(&self, stream: Handle) -> Result<()> {
        call!(self, "finish a stream's work", cuStreamSynchronize(stream))
    }

    fn record_event(&self, stream: Handle) -> Result<Handle> {
        let mut event = 0;
        let flags = driver::EVENT_DISABLE_TIMING;
        call!(self, "make an event", cuEventCreate(&mut event, flags))?;
        let recorded = call!(self, "record an event", cuEventRecord(event, stream));
        recorded.inspect_err(|_| self.destroy_event(event)).map(|()| event)
    }

    fn destroy_event(&self, event: Handle) {
        drop(call!(self, "destroy an event", cuEventDestroy_v2(event)));
    }

    fn wait_event(&self, stream: Handle, event: Handle) -> Result<()> {
        call!(self, "order two streams", cuStreamWaitEvent(stream, event, 0))
    }

    fn synchronize_event(&self, event: Handle) -> Result<()> {
        call!(self, "finish a copy or a kernel", cuEventSynchronize(event))
    }
}
