//! Guards that give access to one side of a blob.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use super::Intent;
use super::synced::{Claim, Side};
use crate::base::error::{Result, ensure};
use crate::device::{Arriving, Stream, UploadBatch};
use crate::types::element::Element;

/// A blob's values on the host, as a slice. Nothing can write them while this lives.
pub struct CpuView<'a, T> {
    values: NonNull<[T]>,
    _claim: Claim,
    _borrow: PhantomData<&'a [T]>,
}

/// A blob's values on the host, as a mutable slice. No other view exists while this lives.
pub struct CpuViewMut<'a, T>(CpuView<'a, T>);

// SAFETY: a view is a slice of plain values, plus a claim that any thread may release.
unsafe impl<T: Element> Send for CpuView<'_, T> {}
// SAFETY: a shared view only reads.
unsafe impl<T: Element> Sync for CpuView<'_, T> {}

impl<T: Element> CpuView<'_, T> {
    /// # Safety
    /// The bytes must be initialised, and stay in place and unwritten by others for the claim's life.
    pub(super) unsafe fn new(claim: Claim, start: NonNull<u8>, bytes: usize) -> Result<Self> {
        // SAFETY: the caller's promise.
        T::DTYPE.check_values(unsafe { std::slice::from_raw_parts(start.as_ptr(), bytes) })?;
        let start = if bytes == 0 { NonNull::dangling() } else { start.cast::<T>() };
        ensure!(
            start.is_aligned(),
            InvalidInput,
            "the blob's memory is not aligned for {}",
            T::DTYPE
        );
        Ok(Self {
            values: NonNull::slice_from_raw_parts(start, bytes / size_of::<T>()),
            _claim: claim,
            _borrow: PhantomData,
        })
    }
}

impl<T: Element> CpuViewMut<'_, T> {
    /// # Safety
    /// As for [`CpuView::new`]; the bytes must also be writable, and unread by others.
    pub(super) unsafe fn new(
        claim: Claim,
        start: NonNull<u8>,
        bytes: usize,
        intent: Intent,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let old = std::slice::from_raw_parts_mut(start.as_ptr(), bytes);
            if intent == Intent::Overwrite && T::DTYPE.check_values(old).is_err() {
                old.fill(0);
            }
            CpuView::new(claim, start, bytes).map(Self)
        }
    }
}

impl<T> Deref for CpuView<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: `new` checked the alignment and the values, and the claim keeps them so.
        unsafe { self.values.as_ref() }
    }
}

impl<T> Deref for CpuViewMut<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for CpuViewMut<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`, and the claim is exclusive.
        unsafe { self.0.values.as_mut() }
    }
}

impl<T: fmt::Debug> fmt::Debug for CpuView<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

impl<T: fmt::Debug> fmt::Debug for CpuViewMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A blob's values on a GPU, for kernels that read them.
///
/// Launch on [`stream`](Self::stream) while the view lives. There is no need to wait for the
/// kernels: dropping the view records an event, and whatever would conflict waits for that.
pub struct GpuView<'a, T> {
    address: u64,
    bytes: usize,
    claim: Claim,
    _borrow: PhantomData<&'a [T]>,
}

/// A blob's values on a GPU, for kernels that write them. See [`GpuView`].
#[derive(Debug)]
pub struct GpuViewMut<'a, T>(pub(super) GpuView<'a, T>);

impl<T> GpuView<'_, T> {
    pub(super) fn new(claim: Claim, address: u64, bytes: usize) -> Self {
        Self { address, bytes, claim, _borrow: PhantomData }
    }

    /// The device address of the first element. The host must not dereference it.
    pub fn as_ptr(&self) -> *const T {
        self.address as *const T
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.bytes / size_of::<T>()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// The stream on which the values are ready.
    pub fn stream(&self) -> &Stream {
        match &self.claim.side {
            Side::Device(stream) => stream,
            _ => unreachable!("a GPU view claims the device"),
        }
    }

    pub(crate) fn download(&self, offset: usize, to: &mut [u8]) -> Result<()> {
        assert!(offset + to.len() <= self.bytes);
        // SAFETY: the range is inside the view, whose stream is behind the last write.
        unsafe { self.stream().download(to, self.address + offset as u64) }
    }

    pub(crate) fn start_download<'a>(
        &'a self,
        offset: usize,
        to: &'a mut [u8],
    ) -> Result<Arriving<'a>> {
        assert!(offset + to.len() <= self.bytes);
        // SAFETY: as for `download`; the result borrows the view until the copy has ended.
        unsafe { self.stream().start_download(to, self.address + offset as u64) }
    }
}

impl<T> GpuViewMut<'_, T> {
    /// The device address of the first element. The host must not dereference it.
    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.0.address as *mut T
    }

    /// Starts an upload of the bytes that `fill` writes straight into pinned memory.
    /// `len` is at most `STAGING_BYTES`.
    pub(crate) fn upload_with(
        &self,
        batch: &mut UploadBatch<'_>,
        offset: usize,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        assert!(offset + len <= self.0.bytes);
        // SAFETY: the range is inside the view, whose stream is behind all other use. Dropping
        // the view records an event, which keeps the memory until the copy has ended.
        unsafe { batch.send(self.stream(), self.0.address + offset as u64, len, fill) }
    }

    /// Threads may upload at once, to ranges that do not overlap.
    pub(crate) fn upload(&self, offset: usize, from: &[u8]) -> Result<()> {
        assert!(offset + from.len() <= self.0.bytes);
        // SAFETY: the range is inside the view, whose stream is behind all other use.
        unsafe { self.stream().upload(self.0.address + offset as u64, from) }
    }
}

impl<'a, T> Deref for GpuViewMut<'a, T> {
    type Target = GpuView<'a, T>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T> fmt::Debug for GpuView<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GpuView({} bytes at {:#x}, {:?})", self.bytes, self.address, self.stream())
    }
}

macro_rules! iterate {
    ($($view:ident [$($mutable:tt)?] $iterator:ident $method:ident;)+) => {$(
        impl<'v, T> IntoIterator for &'v $($mutable)? $view<'_, T> {
            type Item = &'v $($mutable)? T;
            type IntoIter = std::slice::$iterator<'v, T>;

            fn into_iter(self) -> Self::IntoIter {
                self.$method()
            }
        }
    )+};
}

iterate! {
    CpuView [] Iter iter;
    CpuViewMut [] Iter iter;
    CpuViewMut [mut] IterMut iter_mut;
}
