//! Host memory that a GPU can reach by itself, and that a disk can too.
//!
//! We map the memory and then register it with the driver. That is several times faster than having
//! the driver allocate it, and can wait until the trainer is not looking.

use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Mutex;

use memmap2::{MmapMut, MmapRaw};

use super::{Gpu, Stream};
use crate::base::error::{Result, err};
use crate::base::sync::{PerProcess, lock};

const HUGE_PAGE: usize = 2 << 20;
/// A registration holds a lock in the driver, so large memory is registered in parts of this size.
const REGISTRATION_BYTES: usize = if cfg!(test) { 4 << 20 } else { 256 << 20 };

/// The start and the end of each registration. They are valid for every GPU.
static REGISTERED: PerProcess<BTreeMap<usize, usize>> = PerProcess::new();

/// How many of these bytes, from the first on, lie in one registration. One copy may not span two.
pub(crate) fn pinned_prefix(start: *const u8, len: usize) -> usize {
    let registered = REGISTERED.lock();
    let last_before = registered.range(..=start.addr()).next_back();
    last_before.map_or(0, |(_, end)| end.saturating_sub(start.addr()).min(len))
}

/// Zeroed memory that can be pinned. A forked child, such as a data loader's worker, does not have it.
pub(crate) struct Pinnable {
    map: ManuallyDrop<MmapRaw>,
    start: NonNull<u8>,
    len: usize,
    process: u32,
    registrations: Mutex<Vec<(usize, &'static Gpu)>>,
}

// SAFETY: it is plain memory, which this type itself never reads or writes.
unsafe impl Send for Pinnable {}
// SAFETY: as above.
unsafe impl Sync for Pinnable {}

impl Pinnable {
    pub fn new(len: usize) -> Result<Self> {
        let refused = |_| err!(OutOfMemory, "cannot allocate {len} bytes");
        let len = len.next_multiple_of(HUGE_PAGE);
        let map = MmapMut::map_anon(len + HUGE_PAGE).map_err(refused)?;
        #[cfg(target_os = "linux")]
        {
            drop(map.advise(memmap2::Advice::HugePage));
            // After a fork, a copy on write would leave the card with the child's pages.
            map.advise(memmap2::Advice::DontFork).map_err(refused)?;
        }
        let map = MmapRaw::from(map);
        let start = map.as_mut_ptr().wrapping_add(map.as_ptr().align_offset(HUGE_PAGE));
        Ok(Self {
            map: ManuallyDrop::new(map),
            start: NonNull::new(start).expect("a mapping is not null"),
            len,
            process: std::process::id(),
            registrations: Mutex::default(),
        })
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// False in a forked child, which must not touch the memory.
    pub fn is_of_this_process(&self) -> bool {
        self.process == std::process::id()
    }

    /// Pins the first `len` bytes, in the context of this stream's GPU. If the driver refuses, copies
    /// to and from the memory are slower, and still right.
    pub fn pin(&self, len: usize, stream: &Stream) {
        let mut registrations = lock(&self.registrations);
        let first = registrations.len() * REGISTRATION_BYTES;
        for offset in (first..len.min(self.len)).step_by(REGISTRATION_BYTES) {
            let bytes = REGISTRATION_BYTES.min(self.len - offset);
            // SAFETY: the range is inside the mapping, which is unregistered before it goes.
            let start = unsafe { self.start.add(offset) };
            // SAFETY: as above.
            if unsafe { stream.device().register(start, bytes) }.is_err() {
                return;
            }
            REGISTERED.lock().insert(start.addr().get(), start.addr().get() + bytes);
            registrations.push((offset, stream.gpu()));
        }
    }
}

impl Drop for Pinnable {
    fn drop(&mut self) {
        // In a child the addresses are a hole, which another mapping may have filled since.
        if !self.is_of_this_process() {
            return;
        }
        for (offset, gpu) in lock(&self.registrations).drain(..) {
            // SAFETY: `pin` registered this address. Whoever starts a copy keeps the memory until
            // that has ended.
            unsafe {
                let start = self.start.add(offset);
                REGISTERED.lock().remove(&start.addr().get());
                gpu.device.unregister(start);
            }
        }
        // SAFETY: nothing uses the mapping after this.
        unsafe { ManuallyDrop::drop(&mut self.map) };
    }
}
