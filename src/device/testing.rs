//! The GPU that tests use: it counts allocations and copies, and fails on request.
//!
//! Under it is the simulated device or, in our own tests with `PARABLOB_TEST_GPU=cuda`, whatever driver is loaded.

use std::ptr::NonNull;
use std::sync::Mutex;

use super::{Arguments, Context, Device, GPUS, Gpu, Handle, Kernel, Stream};
use crate::base::error::{Result, ensure};
use crate::base::sync::lock;
#[cfg(test)]
use crate::memory::{GpuView, GpuViewMut};
#[cfg(test)]
use crate::types::element::{Element, bytes_of};

/// Test GPUs take the ordinals from here up, one for each test.
const FIRST_ORDINAL: u32 = 1000;

#[cfg(test)]
pub(crate) fn uses_driver() -> bool {
    std::env::var_os("PARABLOB_TEST_GPU").is_some_and(|choice| choice == "cuda")
}

/// What a simulated GPU can be made to fail at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// The next allocation is refused.
    Allocation,
    /// The next copy is refused.
    Copy,
    /// The next copy is accepted, spoils its target, and fails at the synchronisation.
    LateCopy,
}

#[derive(Default)]
struct Tally {
    allocations: usize,
    copies: (usize, usize),
    armed: Option<Fault>,
    has_failed: bool,
    downloaded_bytes: usize,
}

pub(crate) struct TestGpu {
    ordinal: u32,
    inner: &'static dyn Device,
    tally: Mutex<Tally>,
}

impl TestGpu {
    #[cfg(test)]
    pub fn new() -> &'static Self {
        Self::over(|ordinal| match uses_driver() {
            // Tests that follow each other take different cards, if there are several.
            true => super::open(ordinal % super::gpus().unwrap().len().max(1) as u32).unwrap(),
            false => Box::leak(Box::<super::simulated::Simulated>::default()),
        })
    }

    pub fn over(device: impl FnOnce(u32) -> &'static dyn Device) -> &'static Self {
        let mut gpus = lock(&GPUS);
        let ordinal = FIRST_ORDINAL + gpus.len() as u32;
        let inner = device(ordinal);
        let gpu = Box::leak(Box::new(Self { ordinal, inner, tally: Mutex::default() }));
        gpus.insert(ordinal, Gpu::start(gpu).unwrap());
        drop(gpus);
        // The check's own copies must neither be counted nor meet a fault that a test has armed.
        Stream::for_transfers(ordinal).unwrap();
        *lock(&gpu.tally) = Tally::default();
        gpu
    }

    #[cfg(test)]
    pub fn downloaded_bytes(&self) -> usize {
        lock(&self.tally).downloaded_bytes
    }

    fn report_late_failure(&self) -> Result<()> {
        ensure!(
            !std::mem::take(&mut lock(&self.tally).has_failed),
            Device,
            "injected late copy failure"
        );
        Ok(())
    }

    pub fn context(&self) -> Context {
        Context::Gpu(self.ordinal)
    }

    pub fn stream(&self) -> Stream {
        Stream::shared(self.ordinal).unwrap()
    }

    #[cfg(test)]
    pub fn new_stream(&self) -> Stream {
        Stream::new(self.ordinal).unwrap()
    }

    /// The library's uploads and downloads so far.
    pub fn copies(&self) -> (usize, usize) {
        lock(&self.tally).copies
    }

    #[cfg(test)]
    pub fn staging_on_loan(&self) -> usize {
        self.stream().gpu().staging_on_loan.load(std::sync::atomic::Ordering::Relaxed)
    }

    /// Allocations that have not been freed.
    pub fn allocations(&self) -> usize {
        lock(&self.tally).allocations
    }

    pub fn fail_next(&self, fault: Fault) {
        lock(&self.tally).armed = Some(fault);
    }

    /// Stands in for a user's kernel that writes: it is queued, and not waited for.
    #[cfg(test)]
    pub fn write_later<T: Element>(&self, view: &mut GpuViewMut<'_, T>, values: &[T]) {
        assert_eq!(view.len(), values.len());
        let bytes = self.pinned(bytes_of(values));
        // SAFETY: the source is never freed, and the view orders the use of the target.
        unsafe {
            self.inner.upload(
                view.as_mut_ptr() as u64,
                bytes.as_ptr(),
                bytes.len(),
                view.stream().handle(),
            )
        }
        .unwrap();
    }

    /// Stands in for a user's kernel that reads. The result waits for it, and gives what it saw.
    #[cfg(test)]
    pub fn read_later<T: Element>(
        &self,
        view: &GpuView<'_, T>,
    ) -> impl FnOnce() -> Vec<T> + use<T> {
        let seen = self.pinned(&vec![0; view.len() * size_of::<T>()]);
        let stream = view.stream().clone();
        let from = view.as_ptr() as u64;
        // SAFETY: the target is never freed, and is not read before the stream is idle.
        unsafe { self.inner.download(seen.as_mut_ptr(), from, seen.len(), stream.handle()) }
            .unwrap();
        move || {
            stream.synchronize().unwrap();
            // SAFETY: each chunk has the bytes of one element.
            let read = |bytes: &[u8]| unsafe { bytes.as_ptr().cast::<T>().read_unaligned() };
            seen.chunks(size_of::<T>()).map(read).collect()
        }
    }

    #[cfg(test)]
    pub fn read<T: Element>(&self, view: &GpuView<'_, T>) -> Vec<T> {
        self.read_later(view)()
    }

    /// A copy that is never freed. A real card waits for a transfer with pageable memory, which
    /// would hide a wait that we lack.
    fn pinned(&self, bytes: &[u8]) -> &'static mut [u8] {
        let start = self.inner.allocate_pinned(bytes.len().max(1)).unwrap().as_ptr();
        // SAFETY: the memory is new, and at least as long as `bytes`.
        unsafe {
            start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            std::slice::from_raw_parts_mut(start, bytes.len())
        }
    }

    fn takes(&self, fault: Fault) -> bool {
        lock(&self.tally).armed.take_if(|armed| *armed == fault).is_some()
    }

    /// Whether the copy that is about to be queued should go wrong.
    fn spoils_copy(&self) -> Result<bool> {
        ensure!(!self.takes(Fault::Copy), Device, "injected copy failure");
        let spoils = self.takes(Fault::LateCopy);
        lock(&self.tally).has_failed |= spoils;
        Ok(spoils)
    }
}

impl Device for TestGpu {
    fn ordinal(&self) -> u32 {
        self.ordinal
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        ensure!(!self.takes(Fault::Allocation), OutOfMemory, "injected allocation failure");
        self.inner.allocate(bytes).inspect(|_| lock(&self.tally).allocations += 1)
    }

    unsafe fn free(&self, address: u64) {
        lock(&self.tally).allocations -= 1;
        // SAFETY: the caller's promise, here and below.
        unsafe { self.inner.free(address) }
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<NonNull<u8>> {
        self.inner.allocate_pinned(bytes)
    }

    unsafe fn register(&self, start: NonNull<u8>, bytes: usize) -> Result<()> {
        // SAFETY: as above.
        unsafe { self.inner.register(start, bytes) }
    }

    unsafe fn unregister(&self, start: NonNull<u8>) {
        // SAFETY: as above.
        unsafe { self.inner.unregister(start) }
    }

    unsafe fn copy(&self, to: u64, from: u64, bytes: usize, stream: Handle) -> Result<()> {
        // SAFETY: as above.
        unsafe { self.inner.copy(to, from, bytes, stream) }
    }

    unsafe fn launch(&self, kernel: Kernel, arguments: Arguments, stream: Handle) -> Result<()> {
        // SAFETY: as above.
        unsafe { self.inner.launch(kernel, arguments, stream) }
    }

    unsafe fn zero(&self, address: u64, bytes: usize, stream: Handle) -> Result<()> {
        // SAFETY: as above.
        unsafe { self.inner.zero(address, bytes, stream) }
    }

    unsafe fn upload(&self, to: u64, from: *const u8, bytes: usize, stream: Handle) -> Result<()> {
        lock(&self.tally).copies.0 += 1;
        let from =
            if self.spoils_copy()? { self.pinned(&vec![0xEE; bytes]).as_ptr() } else { from };
        // SAFETY: as above.
        unsafe { self.inner.upload(to, from, bytes, stream) }
    }

    unsafe fn download(&self, to: *mut u8, from: u64, bytes: usize, stream: Handle) -> Result<()> {
        lock(&self.tally).copies.1 += 1;
        lock(&self.tally).downloaded_bytes += bytes;
        let spoils = self.spoils_copy()?;
        // SAFETY: as above.
        unsafe {
            to.write_bytes(0xEE, bytes);
            if spoils { Ok(()) } else { self.inner.download(to, from, bytes, stream) }
        }
    }

    fn create_stream(&self) -> Result<Handle> {
        self.inner.create_stream()
    }

    fn destroy_stream(&self, stream: Handle) {
        self.inner.destroy_stream(stream);
    }

    fn synchronize_stream(&self, stream: Handle) -> Result<()> {
        self.inner.synchronize_stream(stream).and(self.report_late_failure())
    }

    fn record_event(&self, stream: Handle) -> Result<Handle> {
        self.inner.record_event(stream)
    }

    fn destroy_event(&self, event: Handle) {
        self.inner.destroy_event(event);
    }

    fn wait_event(&self, stream: Handle, event: Handle) -> Result<()> {
        self.inner.wait_event(stream, event)
    }

    fn synchronize_event(&self, event: Handle) -> Result<()> {
        self.inner.synchronize_event(event).and(self.report_late_failure())
    }
}
