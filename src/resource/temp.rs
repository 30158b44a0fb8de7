//! Scratch memory that grows on demand and has one user at a time.

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Condvar, Mutex};

use crate::base::error::{Result, ensure, err};
use crate::base::sync::{lock, wait_while};
use crate::device::Stream;
use crate::memory::{CpuViewMut, GpuViewMut, Intent, SyncedMemory};
use crate::types::dtype::DType;
use crate::types::element::Element;
use crate::types::shape::{Dims, Form};

thread_local! {
    /// The guards that this thread holds. Only a thread with none may wait, so none waits for ever.
    static HELD: Cell<usize> = const { Cell::new(0) };
}

#[derive(Default)]
struct Buffer {
    contents: Mutex<Contents>,
    released: Condvar,
}

#[derive(Default)]
struct Contents {
    memory: Option<SyncedMemory>,
    is_held: bool,
    growths: u64,
}

/// One context's copies.
pub(super) struct TempPool {
    stream: Option<Stream>,
    pub copies: usize,
    made: Vec<TempSpace>,
    requests: usize,
}

/// What one context's temp space holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TempStats {
    /// The bytes on the host, in all copies.
    pub cpu_bytes: usize,
    /// The bytes on the GPU, in all copies.
    pub gpu_bytes: usize,
    /// How often a buffer has been allocated or has grown.
    pub allocations: u64,
}

impl TempPool {
    pub fn new(stream: Option<Stream>) -> Self {
        Self { copies: if stream.is_some() { 1 } else { 4 }, stream, made: Vec::new(), requests: 0 }
    }

    /// The next copy in the rotation, or the first after it that is not taken.
    pub fn next(&mut self, is_taken: impl Fn(usize) -> bool) -> TempSpace {
        let mut copy = self.requests % self.copies;
        while is_taken(copy) {
            copy += 1;
        }
        self.requests += 1;
        while self.made.len() <= copy {
            self.made.push(TempSpace {
                copy: self.made.len(),
                stream: self.stream.clone(),
                host: Arc::default(),
                device: Arc::default(),
            });
        }
        self.made[copy].clone()
    }

    pub fn stats(&self) -> TempStats {
        let mut stats = TempStats::default();
        for space in &self.made {
            for (buffer, bytes) in
                [(&space.host, &mut stats.cpu_bytes), (&space.device, &mut stats.gpu_bytes)]
            {
                let contents = lock(&buffer.contents);
                *bytes += contents.memory.as_ref().map_or(0, SyncedMemory::size);
                stats.allocations += contents.growths;
            }
        }
        stats
    }

    pub fn release(&self) {
        for buffer in self.made.iter().flat_map(|space| [&space.host, &space.device]) {
            let mut contents = lock(&buffer.contents);
            if !contents.is_held {
                contents.memory = None;
            }
        }
    }
}

/// One copy of a context's scratch memory: a buffer on the host, and another on its GPU.
///
/// A buffer has one user at a time. It starts with arbitrary values, is aligned to 64 bytes, and
/// grows to the largest size asked of it. Asking for one that another thread holds waits, unless
/// this thread holds temp space itself: that could deadlock, so it fails with
/// [`Busy`](crate::ErrorKind::Busy). Take all that you need in one request, and split it.
///
/// ```
/// use parablob::{Context, ResourceManager};
///
/// let temp = ResourceManager::global().temp_space(Context::Cpu)?;
/// let mut columns = temp.cpu::<f32>([9, 1024])?;
/// columns.fill(0.0);
/// # Ok::<(), parablob::Error>(())
/// ```
#[derive(Clone)]
pub struct TempSpace {
    copy: usize,
    stream: Option<Stream>,
    host: Arc<Buffer>,
    device: Arc<Buffer>,
}

/// Lets the next user in when it is dropped. It stays on its thread, whose count it is in.
struct Hold(Arc<Buffer>, PhantomData<*const ()>);

impl Drop for Hold {
    fn drop(&mut self) {
        HELD.set(HELD.get() - 1);
        lock(&self.0.contents).is_held = false;
        self.0.released.notify_all();
    }
}

/// Waits for the buffer, and has `view` open its memory, which is new if the old was too small.
fn hold<V>(
    buffer: &Arc<Buffer>,
    form: &Form,
    view: impl FnOnce(&SyncedMemory) -> Result<V>,
) -> Result<(V, Hold)> {
    let contents = lock(&buffer.contents);
    ensure!(
        !contents.is_held || HELD.get() == 0,
        Busy,
        "the temp space is in use, and this thread holds some already"
    );
    let mut contents = wait_while(&buffer.released, contents, |contents| contents.is_held);
    // The old memory is freed before the new is allocated, and a failure leaves neither.
    let old = contents.memory.take().filter(|memory| memory.size() >= form.bytes);
    let grows = old.is_none();
    let memory = old.unwrap_or_else(|| SyncedMemory::new(form.bytes));
    let view = view(&memory)?;
    *contents = Contents {
        memory: Some(memory),
        is_held: true,
        growths: contents.growths + u64::from(grows),
    };
    HELD.set(HELD.get() + 1);
    Ok((view, Hold(buffer.clone(), PhantomData)))
}

impl TempSpace {
    pub(super) fn copy(&self) -> usize {
        self.copy
    }

    /// Space on the host.
    #[doc(alias = "get_host_space_typed")]
    pub fn cpu<T: Element>(&self, shape: impl AsRef<[usize]>) -> Result<CpuSpace<T>> {
        let form = Form::new(T::DTYPE, shape.as_ref())?;
        let (view, _hold) = hold(&self.host, &form, |memory| {
            if T::DTYPE == DType::Bool {
                // What the last user left may be no bools.
                memory.lend().write_host::<u8>(form.bytes, Intent::Modify)?.fill(0);
            }
            memory.lend().write_host(form.bytes, Intent::Modify)
        })?;
        Ok(CpuSpace { view, shape: form.dims, _hold })
    }

    /// Space on the context's GPU, for kernels on its shared stream.
    #[doc(alias = "get_space_typed")]
    pub fn gpu<T: Element>(&self, shape: impl AsRef<[usize]>) -> Result<GpuSpace<T>> {
        self.gpu_on(
            self.stream.as_ref().ok_or_else(|| {
                err!(Mismatch, "this temp space is the CPU's, and has no GPU side")
            })?,
            shape,
        )
    }

    /// Space on the context's GPU, for kernels on `stream`. They need not be waited for: the
    /// next user's stream is put behind them.
    pub fn gpu_on<T: Element>(
        &self,
        stream: &Stream,
        shape: impl AsRef<[usize]>,
    ) -> Result<GpuSpace<T>> {
        let is_ours = self.stream.as_ref().is_some_and(|own| own.context() == stream.context());
        ensure!(is_ours, Mismatch, "this temp space is not that of {}", stream.context());
        let form = Form::new(T::DTYPE, shape.as_ref())?;
        let (view, _hold) = hold(&self.device, &form, |memory| {
            memory.lend().write_device(form.bytes, Some(stream), Intent::Modify)
        })?;
        Ok(GpuSpace { view, shape: form.dims, _hold })
    }
}

impl fmt::Debug for TempSpace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TempSpace").field("copy", &self.copy).finish_non_exhaustive()
    }
}

macro_rules! space {
    ($(#[$doc:meta])* $name:ident, $view:ident, $target:ty) => {
        $(#[$doc])*
        pub struct $name<T: 'static> {
            // The view has to end before the next user is let in.
            view: $view<'static, T>,
            shape: Dims,
            _hold: Hold,
        }

        impl<T> $name<T> {
            /// The shape that was asked for.
            pub fn shape(&self) -> &[usize] {
                &self.shape
            }
        }

        impl<T> Deref for $name<T> {
            type Target = $target;

            fn deref(&self) -> &Self::Target {
                &self.view
            }
        }

        impl<T> DerefMut for $name<T> {
            fn deref_mut(&mut self) -> &mut Self::Target {
                &mut self.view
            }
        }

        impl<T> fmt::Debug for $name<T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple(stringify!($name)).field(&self.shape).finish()
            }
        }
    };
}

space! {
    /// Temp space on the host, as a mutable slice.
    CpuSpace, CpuViewMut, [T]
}

space! {
    /// Temp space on a GPU, as a mutable view.
    GpuSpace, GpuViewMut, GpuViewMut<'static, T>
}
