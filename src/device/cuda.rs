//! The CUDA driver, through cudarc's raw bindings.
//!
//! cudarc's safe types keep one read event for a buffer, leave their context current on the
//! calling thread, and panic when there is no driver. So we track use ourselves, and probe first.

use std::ffi::{CStr, c_void};
use std::ptr::{NonNull, null, null_mut};
use std::sync::{Mutex, OnceLock};

use cudarc::driver::sys::{self, CUresult};

use super::kernel::{Arguments, Kernel};
use super::{Device, GpuInfo, Handle};
use crate::error::{Error, ErrorKind, Result, ensure, err};
use crate::parallel::lock;

const PTX: &str = concat!(include_str!("../../kernels/kernels.ptx"), "\0");
/// In the order of `Kernel`.
const KERNELS: [&CStr; 6] = [c"fill", c"add", c"sum", c"uniform", c"normal", c"mask"];
const THREADS_IN_BLOCK: u32 = 256;
const OLDEST_DRIVER: i32 = 12_000;

/// Opens the first of these libraries that is installed, and keeps it loaded.
pub(crate) fn load_library(names: &[&str]) -> Option<&'static libloading::Library> {
    // SAFETY: these are NVIDIA's libraries, whose initialisers are safe to run.
    let library = names.iter().find_map(|name| unsafe { libloading::Library::new(*name) }.ok())?;
    Some(Box::leak(Box::new(library)))
}

fn check(result: CUresult, action: &str) -> Result<()> {
    if result == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = null();
    // SAFETY: the driver leaves the pointer null, or sets it to a static string.
    let cause = unsafe {
        let _ = sys::cuGetErrorString(result, &mut text);
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    let kind = if result == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
        ErrorKind::OutOfMemory
    } else {
        ErrorKind::Device
    };
    Err(Error::new(
        kind,
        format!("cannot {action}: {} (CUDA error {})", cause.to_string_lossy(), result as u32),
    ))
}

/// The number of GPUs. Nothing else in this module may be called unless this has succeeded.
fn device_count() -> Result<u32> {
    static COUNT: OnceLock<Result<u32>> = OnceLock::new();
    let probe = || {
        let found = load_library(&["libcuda.so.1", "libcuda.so", "nvcuda.dll"]).is_some();
        ensure!(found, Device, "the NVIDIA driver is not installed: libcuda.so.1 was not found");
        let mut version = 0;
        let mut count = 0;
        // SAFETY: the driver is there, and each call only writes the integer that it is given.
        unsafe {
            check(sys::cuInit(0), "start the NVIDIA driver")?;
            check(sys::cuDriverGetVersion(&mut version), "read the driver's version")?;
            check(sys::cuDeviceGetCount(&mut count), "count the GPUs")?;
        }
        ensure!(
            version >= OLDEST_DRIVER,
            Device,
            "the NVIDIA driver is for CUDA {}, and 12 is needed",
            version / 1000
        );
        Ok(count as u32)
    };
    COUNT.get_or_init(probe).clone()
}

fn find(ordinal: u32) -> Result<sys::CUdevice> {
    let count = device_count()?;
    let mut device = 0;
    ensure!(ordinal < count, Device, "the number of GPUs is {count}");
    // SAFETY: the driver is started, and the call only writes `device`.
    check(unsafe { sys::cuDeviceGet(&mut device, ordinal as i32) }, "find the GPU").map(|()| device)
}

pub(super) fn list() -> Result<Vec<GpuInfo>> {
    let describe = |ordinal| {
        let device = find(ordinal)?;
        let mut name = [0u8; 256];
        let mut bytes = 0;
        // SAFETY: the calls write within `name` and `bytes`.
        unsafe {
            check(
                sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device),
                "read the GPU's name",
            )?;
            check(sys::cuDeviceTotalMem_v2(&mut bytes, device), "read the GPU's size")?;
        }
        let name =
            CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        Ok(GpuInfo { ordinal, name, bytes: bytes as u64 })
    };
    (0..device_count()?).map(describe).collect()
}

/// One GPU's primary context, which is also that of the CUDA runtime and so of PyTorch.
pub(super) struct Cuda {
    ordinal: u32,
    context: Handle,
    /// Loaded at the first launch.
    kernels: Mutex<Vec<Handle>>,
}

/// Makes one driver call in the device's context, and then restores the thread's own.
macro_rules! call {
    ($cuda:expr, $action:expr, $function:ident($($argument:expr),*)) => {{
        // SAFETY: the context is retained for good. Handles come from this context and are alive,
        // and the callers of the seam's `unsafe` methods vouch for addresses.
        #[allow(unused_unsafe)]
        let outcome = unsafe {
            check(sys::cuCtxPushCurrent_v2($cuda.context as _), "enter the context").and_then(|()| {
                let result = sys::$function($($argument),*);
                let _ = sys::cuCtxPopCurrent_v2(&mut null_mut());
                check(result, $action)
            })
        };
        outcome.map_err(|error| error.context(format_args!("gpu:{}", $cuda.ordinal)))
    }};
}

impl Cuda {
    pub fn open(ordinal: u32) -> Result<Self> {
        let device = find(ordinal)?;
        let mut context = null_mut();
        // SAFETY: the driver is started, and the call only writes `context`.
        check(unsafe { sys::cuDevicePrimaryCtxRetain(&mut context, device) }, "make a context")?;
        Ok(Self { ordinal, context: context as Handle, kernels: Mutex::default() })
    }

    fn function(&self, kernel: Kernel) -> Result<Handle> {
        let mut kernels = lock(&self.kernels);
        if kernels.is_empty() {
            let mut module = null_mut();
            call!(
                self,
                "load the kernels, which need compute capability 7.0",
                cuModuleLoadData(&mut module, PTX.as_ptr().cast())
            )?;
            let find = |name: &&CStr| {
                let mut function = null_mut();
                call!(
                    self,
                    "find a kernel",
                    cuModuleGetFunction(&mut function, module, name.as_ptr())
                )
                .map(|()| function as Handle)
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
        // No flags: write-combined memory would be many times slower for the host to read.
        call!(self, "allocate pinned host memory", cuMemHostAlloc(&mut start, bytes, 0))?;
        NonNull::new(start.cast())
            .ok_or_else(|| err!(OutOfMemory, "cannot allocate pinned host memory"))
    }

    unsafe fn free_pinned(&self, start: NonNull<u8>) {
        drop(call!(self, "free pinned memory", cuMemFreeHost(start.as_ptr().cast())));
    }

    unsafe fn zero(&self, address: u64, bytes: usize, stream: Handle) -> Result<()> {
        call!(self, "clear memory", cuMemsetD8Async(address, 0, bytes, stream as _))
    }

    unsafe fn upload(&self, to: u64, from: *const u8, bytes: usize, stream: Handle) -> Result<()> {
        call!(self, "copy to the GPU", cuMemcpyHtoDAsync_v2(to, from.cast(), bytes, stream as _))
    }

    unsafe fn download(&self, to: *mut u8, from: u64, bytes: usize, stream: Handle) -> Result<()> {
        call!(self, "copy from the GPU", cuMemcpyDtoHAsync_v2(to.cast(), from, bytes, stream as _))
    }

    unsafe fn copy(&self, to: u64, from: u64, bytes: usize, stream: Handle) -> Result<()> {
        call!(self, "copy within the GPU", cuMemcpyDtoDAsync_v2(to, from, bytes, stream as _))
    }

    unsafe fn launch(
        &self,
        kernel: Kernel,
        mut arguments: Arguments,
        stream: Handle,
    ) -> Result<()> {
        let function = self.function(kernel)?;
        let blocks = (arguments.threads as u32).div_ceil(THREADS_IN_BLOCK);
        let mut parameters = [(&raw mut arguments).cast::<c_void>()];
        call!(
            self,
            "launch a kernel",
            cuLaunchKernel(
                function as _,
                blocks,
                1,
                1,
                THREADS_IN_BLOCK,
                1,
                1,
                0,
                stream as _,
                parameters.as_mut_ptr(),
                null_mut()
            )
        )
    }

    fn create_stream(&self) -> Result<Handle> {
        let mut stream = null_mut();
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        call!(self, "make a stream", cuStreamCreate(&mut stream, flags)).map(|()| stream as Handle)
    }

    fn destroy_stream(&self, stream: Handle) {
        drop(call!(self, "destroy a stream", cuStreamDestroy_v2(stream as _)));
    }

    fn synchronize_stream(&self, stream: Handle) -> Result<()> {
        call!(self, "finish a stream's work", cuStreamSynchronize(stream as _))
    }

    fn record_event(&self, stream: Handle) -> Result<Handle> {
        let mut event = null_mut();
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        call!(self, "make an event", cuEventCreate(&mut event, flags))?;
        let recorded = call!(self, "record an event", cuEventRecord(event, stream as _));
        recorded.inspect_err(|_| self.destroy_event(event as Handle)).map(|()| event as Handle)
    }

    fn destroy_event(&self, event: Handle) {
        drop(call!(self, "destroy an event", cuEventDestroy_v2(event as _)));
    }

    fn wait_event(&self, stream: Handle, event: Handle) -> Result<()> {
        call!(self, "order two streams", cuStreamWaitEvent(stream as _, event as _, 0))
    }

    fn synchronize_event(&self, event: Handle) -> Result<()> {
        call!(self, "finish a copy or a kernel", cuEventSynchronize(event as _))
    }
}
