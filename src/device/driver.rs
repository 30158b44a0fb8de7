//! The functions of the CUDA driver, as of CUDA 12.0. A handle is a pointer that we never follow.

use std::ffi::{c_char, c_void};

use super::Handle;
use super::library::functions;

pub(super) const OUT_OF_MEMORY: u32 = 2;
pub(super) const STUB_LIBRARY: u32 = 34;
pub(super) const NO_DEVICE: u32 = 100;
pub(super) const STREAM_NON_BLOCKING: u32 = 1;
pub(super) const EVENT_DISABLE_TIMING: u32 = 2;
pub(super) const REGISTER_PORTABLE: u32 = 1;
pub(super) const HOST_ALLOC_DEVICE_MAP: u32 = 2;
pub(super) const CAPTURE_MODE_RELAXED: u32 = 2;

functions! {
    pub(super) struct Driver {
        cuInit(u32);
        cuDriverGetVersion(*mut i32);
        cuGetErrorString(u32, *mut *const c_char);
        cuDeviceGetCount(*mut i32);
        cuDeviceGet(*mut i32, i32);
        cuDeviceGetName(*mut c_char, i32, i32);
        cuDeviceTotalMem_v2(*mut usize, i32);
        cuDevicePrimaryCtxRetain(*mut Handle, i32);
        cuCtxPushCurrent_v2(Handle);
        cuCtxPopCurrent_v2(*mut Handle);
        cuThreadExchangeStreamCaptureMode(*mut u32);
        cuModuleLoadData(*mut Handle, *const c_void);
        cuModuleGetFunction(*mut Handle, Handle, *const c_char);
        cuMemAlloc_v2(*mut u64, usize);
        cuMemFree_v2(u64);
        cuMemHostAlloc(*mut *mut c_void, usize, u32);
        cuMemHostRegister_v2(*mut c_void, usize, u32);
        cuMemHostUnregister(*mut c_void);
        cuMemsetD8Async(u64, u8, usize, Handle);
        cuMemcpyHtoDAsync_v2(u64, *const c_void, usize, Handle);
        cuMemcpyDtoHAsync_v2(*mut c_void, u64, usize, Handle);
        cuMemcpyDtoDAsync_v2(u64, u64, usize, Handle);
        cuLaunchKernel(Handle, u32, u32, u32, u32, u32, u32, u32, Handle, *mut *mut c_void, *mut *mut c_void);
        cuStreamCreate(*mut Handle, u32);
        cuStreamDestroy_v2(Handle);
        cuStreamSynchronize(Handle);
        cuStreamWaitEvent(Handle, Handle, u32);
        cuEventCreate(*mut Handle, u32);
        cuEventRecord(Handle, Handle);
        cuEventDestroy_v2(Handle);
        cuEventSynchronize(Handle);
    }
}
