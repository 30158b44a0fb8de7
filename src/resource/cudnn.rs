//! cuDNN's dropout descriptor, over a state that is initialised once for each seeding.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Mutex, OnceLock};

use super::Dropout;
use super::streams::RandomStreams;
use crate::base::error::{Result, ensure, err};
use crate::base::sync::lock;
use crate::device::{Stream, functions, load_library};
use crate::memory::{GpuViewMut, Intent, SyncedMemory};

functions! {
    struct Cudnn {
        cudnnSetStream(*mut c_void, *mut c_void);
        cudnnDropoutGetStatesSize(*mut c_void, *mut usize);
        cudnnCreateDropoutDescriptor(*mut *mut c_void);
        cudnnDestroyDropoutDescriptor(*mut c_void);
        cudnnSetDropoutDescriptor(*mut c_void, *mut c_void, f32, *mut c_void, usize, u64);
        cudnnRestoreDropoutDescriptor(*mut c_void, *mut c_void, f32, *mut c_void, usize, u64);
    }
}

fn cudnn() -> Result<&'static Cudnn> {
    static FOUND: OnceLock<Result<Cudnn>> = OnceLock::new();
    let find =
        || {
            let library = load_library(&["libcudnn.so", "libcudnn.so.9", "cudnn64_9.dll"]);
            Cudnn::find_in(library.ok_or_else(|| {
                err!(Device, "cuDNN is not installed: libcudnn.so.9 was not found")
            })?)
        };
    FOUND.get_or_init(find).as_ref().map_err(Clone::clone)
}

#[derive(Debug, Default)]
pub(super) struct States(Mutex<Option<Initialised>>);

#[derive(Debug)]
struct Initialised {
    memory: SyncedMemory,
    seedings: u64,
    seed: u64,
}

/// A cuDNN dropout descriptor, and the sole right to its state until this is dropped.
#[derive(Debug)]
pub struct CudnnDropout {
    descriptor: Descriptor,
    _states: GpuViewMut<'static, u8>,
}

#[derive(Debug)]
struct Descriptor(*mut c_void);

impl CudnnDropout {
    /// The `cudnnDropoutDescriptor_t`, valid while this lives.
    pub fn as_raw(&self) -> *mut c_void {
        self.descriptor.0
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if let Ok(cudnn) = cudnn() {
            // SAFETY: cuDNN made it, and nothing else destroys it.
            unsafe { (cudnn.cudnnDestroyDropoutDescriptor)(self.0) };
        }
    }
}

fn check(status: u32, action: &str) -> Result<()> {
    ensure!(status == 0, Device, "cannot {action}: cuDNN status {status}");
    Ok(())
}

impl Dropout {
    /// A descriptor for `cudnnDropoutForward`, with the handle set to `stream`.
    ///
    /// The first use after a seeding or a restore initialises the state, which is slow; later
    /// ones only restore the descriptor. That state is cuDNN's own and is in no checkpoint, so a
    /// resumed run gets other masks than an unbroken one. [`mask`](Self::mask) resumes exactly.
    ///
    /// # Safety
    /// `handle` must be a live `cudnnHandle_t` that no other thread is using, and its context,
    /// the primary one of the stream's GPU, must be current on this thread.
    pub unsafe fn cudnn_descriptor(
        &self,
        handle: *mut c_void,
        stream: &Stream,
        rate: f64,
    ) -> Result<CudnnDropout> {
        let context = self.generator.context;
        ensure!(
            stream.context() == context,
            Mismatch,
            "the dropout state is on {context}, and the stream on {}",
            stream.context()
        );
        ensure!((0.0..=1.0).contains(&rate), InvalidInput, "{rate} is not a probability");
        let cudnn = cudnn()?;
        let mut descriptor = null_mut();
        let mut bytes = 0;
        // SAFETY: the caller vouches for the handle; the calls write only what they are given.
        let descriptor = unsafe {
            check((cudnn.cudnnSetStream)(handle, stream.as_raw().cast()), "set the stream")?;
            check((cudnn.cudnnDropoutGetStatesSize)(handle, &mut bytes), "size the dropout state")?;
            check((cudnn.cudnnCreateDropoutDescriptor)(&mut descriptor), "make a descriptor")?;
            Descriptor(descriptor)
        };
        let mut current = lock(&self.cudnn.0);
        let seedings = self.generator.seedings();
        let (memory, seed, is_new) = match &*current {
            Some(known) if known.seedings == seedings => (known.memory.alias(), known.seed, false),
            _ => {
                (SyncedMemory::new(bytes), RandomStreams::at(self.generator.reserve(1)).key(), true)
            }
        };
        let mut states =
            memory.lend().write_device::<u8>(memory.size(), Some(stream), Intent::Modify)?;
        let set = if is_new {
            cudnn.cudnnSetDropoutDescriptor
        } else {
            cudnn.cudnnRestoreDropoutDescriptor
        };
        // SAFETY: the view is the right to use the state on the handle's stream.
        let status = unsafe {
            set(descriptor.0, handle, rate as f32, states.as_mut_ptr().cast(), memory.size(), seed)
        };
        check(status, "set the dropout state")?;
        *current = Some(Initialised { memory, seedings, seed });
        Ok(CudnnDropout { descriptor, _states: states })
    }
}
