//! Launching your own kernel on blobs, and wrapping memory that another library owns.

use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::sys;
use parablob::{AnyBlob, Blob, Context, DType, ResourceManager, Stream};

const PTX: &str = concat!(include_str!("scale.ptx"), "\0");
const COUNT: usize = 1000;

/// Stands for a tensor of another library.
struct TheirTensor(sys::CUdeviceptr);

impl Drop for TheirTensor {
    fn drop(&mut self) {
        // SAFETY: the blob drops its owner only after all its work on the memory has ended.
        let _ = unsafe { sys::cuMemFree_v2(self.0) };
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // This comes first: it fails with a clear error if there is no driver, where cudarc would panic.
    let stream = Stream::shared(0)?;
    let mut device = 0;
    let mut context = null_mut();
    let mut module = null_mut();
    let mut kernel = null_mut();
    let mut address = 0;
    // SAFETY: the driver is loaded, and each call writes only what it is given.
    unsafe {
        sys::cuDeviceGet(&mut device, 0).result()?;
        sys::cuDevicePrimaryCtxRetain(&mut context, device).result()?;
        sys::cuCtxSetCurrent(context).result()?;
        sys::cuModuleLoadData(&mut module, PTX.as_ptr().cast()).result()?;
        sys::cuModuleGetFunction(&mut kernel, module, c"scale".as_ptr()).result()?;
        sys::cuMemAlloc_v2(&mut address, 4 * COUNT).result()?;
    }

    let x = Blob::from((0..COUNT).map(|at| at as f32).collect::<Vec<_>>());
    // SAFETY: the memory is on GPU 0, has this size, and lives as long as its owner.
    let y = unsafe {
        AnyBlob::from_gpu_pointer(DType::F32, [COUNT], address as _, &stream, TheirTensor(address))
    };
    let mut y = y?.into_typed::<f32>()?;
    let streams =
        ResourceManager::global().parallel_random(Context::Gpu(0), "noise")?.next_streams();
    {
        let from = x.gpu_data_on(&stream)?;
        let mut to = y.write_only_gpu_data_on(&stream)?;
        let mut arguments = (to.as_mut_ptr(), from.as_ptr(), 2.0f32, COUNT as u64, streams.key());
        let mut pointers: [*mut c_void; 5] = [
            (&raw mut arguments.0).cast(),
            (&raw mut arguments.1).cast(),
            (&raw mut arguments.2).cast(),
            (&raw mut arguments.3).cast(),
            (&raw mut arguments.4).cast(),
        ];
        let blocks = COUNT.div_ceil(256) as u32;
        let raw_stream = stream.as_raw().cast();
        // SAFETY: the arguments are the kernel's, and it is launched on the views' stream.
        unsafe {
            sys::cuLaunchKernel(
                kernel,
                blocks,
                1,
                1,
                256,
                1,
                1,
                0,
                raw_stream,
                pointers.as_mut_ptr(),
                null_mut(),
            )
        }
        .result()?;
        // No need to wait: dropping the views records that the kernel may still be running.
    }

    println!("the sum, computed on the GPU: {:.3}", y.sum()?);
    let on_the_host: Vec<_> =
        (0..COUNT).map(|at| 2.0 * at as f32 + streams.get(at as u64).uniform()).collect();
    if y.to_vec()? != on_the_host {
        return Err("the kernel and the host disagree".into());
    }
    println!("the kernel's random numbers are the host's, bit for bit");
    Ok(())
}
