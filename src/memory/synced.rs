//! `SyncedMemory`: the state machine behind a lock, and the claims that views hold on it.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};

use super::sides::Sides;
use super::{
    BufferPool, CpuView, CpuViewMut, GpuView, GpuViewMut, Head, HostBuffer, Intent, Layout, Writes,
};
use crate::base::error::{Result, ensure, err};
use crate::base::sync::lock;
use crate::device::{DeviceBuffer, Stream};
use crate::types::element::Element;

/// Bytes that are copied between the host and a GPU only when the side asked for is stale.
///
/// Each side is allocated, zeroed, on first use. Any number of views may read at once, or one
/// may write; a view that would break that rule through an alias fails with
/// [`Busy`](crate::ErrorKind::Busy). [`Blob`](crate::Blob) adds a type and a shape.
///
/// ```
/// use parablob::{Head, SyncedMemory};
///
/// let mut memory = SyncedMemory::new(16);
/// assert_eq!(memory.head(), Head::Uninitialized);
/// memory.mutable_cpu_data()?[0] = 7;
/// assert_eq!(memory.head(), Head::AtCpu);
/// # Ok::<(), parablob::Error>(())
/// ```
pub struct SyncedMemory {
    size: usize,
    cell: Arc<Mutex<Cell>>,
}

pub(super) struct Cell {
    pub(super) sides: Sides,
    readers: usize,
    writing: bool,
    /// Why its values must not be used, if they must not.
    stale: Option<&'static str>,
}

pub(super) enum Side {
    Host,
    Device(Stream),
    Private,
}

/// The right to read, or to write, one side until this is dropped.
pub(super) struct Claim {
    cell: Arc<Mutex<Cell>>,
    writes: bool,
    pub side: Side,
}

impl Drop for Claim {
    fn drop(&mut self) {
        let cell = &mut *lock(&self.cell);
        match &self.side {
            Side::Host => {}
            Side::Private => cell.sides.private_views -= 1,
            Side::Device(stream) => {
                cell.sides.device_views -= 1;
                cell.sides
                    .device
                    .as_mut()
                    .expect("a viewed side stays")
                    .end_use(stream, self.writes);
            }
        }
        if self.writes { cell.writing = false } else { cell.readers -= 1 }
    }
}

impl SyncedMemory {
    /// Memory of `size` bytes, all zero. Nothing is allocated yet.
    pub fn new(size: usize) -> Self {
        Self {
            size,
            cell: Arc::new(Mutex::new(Cell {
                sides: Sides::new(size),
                readers: 0,
                writing: false,
                stale: None,
            })),
        }
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Where the current values are.
    pub fn head(&self) -> Head {
        lock(&self.cell).sides.head()
    }

    /// Reads on the host, copying first if that side is stale.
    pub fn cpu_data(&self) -> Result<CpuView<'_, u8>> {
        self.read_host(self.size)
    }

    /// As [`cpu_data`](Self::cpu_data), for writing: the other sides become stale.
    pub fn mutable_cpu_data(&mut self) -> Result<CpuViewMut<'_, u8>> {
        self.lend().write_host(self.size, Intent::Modify)
    }

    /// Reads on the GPU, copying first if that side is stale.
    pub fn gpu_data(&self) -> Result<GpuView<'_, u8>> {
        self.read_device(self.size, None)
    }

    /// As [`gpu_data`](Self::gpu_data), for writing: the other sides become stale.
    pub fn mutable_gpu_data(&mut self) -> Result<GpuViewMut<'_, u8>> {
        self.lend().write_device(self.size, None, Intent::Modify)
    }

    /// Makes `bytes` the host side, without copying. Its length must be the size.
    pub fn set_cpu_data(&mut self, bytes: Vec<u8>) -> Result<()> {
        self.edit(|memory| memory.set_host(HostBuffer::adopt(bytes)))
    }

    /// Chooses the GPU and the stream that `gpu_data` uses. The default is GPU 0's shared stream.
    pub fn set_stream(&mut self, stream: &Stream) {
        lock(&self.cell).sides.stream = Some(stream.clone());
    }

    pub(crate) fn from_host(buffer: impl Into<Arc<HostBuffer>>) -> Self {
        let buffer = buffer.into();
        let memory = Self::new(buffer.len());
        lock(&memory.cell).sides.set_host(buffer);
        memory
    }

    pub(crate) fn from_device(buffer: DeviceBuffer) -> Self {
        let memory = Self::new(buffer.len());
        lock(&memory.cell).sides.set_device(buffer);
        memory
    }

    pub(crate) fn stream(&self) -> Result<Stream> {
        lock(&self.cell).sides.own_stream()
    }

    /// Whether work on this stream would leave the values where their owner or user wants them.
    pub(crate) fn may_use(&self, stream: &Stream) -> bool {
        !self.host_is_foreign()
            && self.chosen_stream().is_none_or(|chosen| chosen.context() == stream.context())
    }

    pub(crate) fn chosen_stream(&self) -> Option<Stream> {
        lock(&self.cell).sides.chosen_stream()
    }

    pub(crate) fn host_is_foreign(&self) -> bool {
        lock(&self.cell).sides.host_is_foreign()
    }

    /// Where the values are, if that is in another library's memory. The host and the GPUs have
    /// one space of addresses.
    pub(crate) fn foreign_address(&self) -> Option<usize> {
        lock(&self.cell).sides.foreign_address()
    }

    /// Runs one of our own operations that write, and then brings another library's memory up to
    /// date, since the operation may have run on another side.
    pub(crate) fn edit<R>(&self, work: impl FnOnce(Writes<'_>) -> Result<R>) -> Result<R> {
        let outcome = work(Writes(self))?;
        if self.host_is_foreign() {
            self.read_host::<u8>(self.size)?;
        } else if self.foreign_address().is_some() {
            self.read_device::<u8>(self.size, None)?;
        }
        Ok(outcome)
    }

    /// For a view that outlives the call. Nothing is brought up to date after it.
    pub(crate) fn lend(&self) -> Writes<'_> {
        Writes(self)
    }

    /// Allocates what a write-only view of one side would, and keeps the values.
    pub(crate) fn reserve(&self, on_device: bool) -> Result<()> {
        self.admit(Intent::Modify)?.sides.reserve(on_device)
    }

    pub(crate) fn prefetch(&self, stream: &Stream) -> Result<()> {
        self.admit(Intent::Read)?.sides.prefetch(stream)
    }

    /// New, zeroed memory that will use the same stream.
    pub(crate) fn sibling(&self, size: usize) -> Self {
        let memory = Self::new(size);
        lock(&memory.cell).sides.follow(&lock(&self.cell).sides);
        memory
    }

    pub(crate) fn alias(&self) -> Self {
        Self { size: self.size, cell: self.cell.clone() }
    }

    /// The same for aliases, and different for all other live memory.
    pub(crate) fn identity(&self) -> usize {
        Arc::as_ptr(&self.cell).addr()
    }

    /// Whether new values belong on the GPU: the old ones are there, or it was chosen for them.
    pub(crate) fn lives_on_device(&self) -> bool {
        let sides = &lock(&self.cell).sides;
        let is_there = matches!(sides.head(), Head::AtGpu | Head::Synced)
            || sides.head() == Head::Uninitialized && sides.stream.is_some();
        sides.device_is_foreign() || is_there && !sides.host_is_foreign()
    }

    /// Makes every use of the values an error with this text, until it is cleared.
    pub(crate) fn set_stale(&self, reason: Option<&'static str>) {
        lock(&self.cell).stale = reason;
    }

    pub(crate) fn expect_current(&self) -> Result<()> {
        self.admit(Intent::Read).map(drop)
    }

    pub(crate) fn has_aliases(&self) -> bool {
        Arc::strong_count(&self.cell) > 1
    }

    pub(crate) fn layout(&self) -> Option<Arc<dyn Layout>> {
        lock(&self.cell).sides.layout()
    }

    pub(super) fn admit(&self, intent: Intent) -> Result<MutexGuard<'_, Cell>> {
        let cell = lock(&self.cell);
        cell.stale.map_or(Ok(()), |reason| Err(err!(Mismatch, "{reason}")))?;
        ensure!(!cell.writing, Busy, "a mutable view of the same memory is in use");
        ensure!(
            intent == Intent::Read || cell.readers == 0,
            Busy,
            "a view of the same memory is in use"
        );
        Ok(cell)
    }

    /// Claims the first `bytes` bytes, and lets `prepare` bring a side up to date.
    pub(super) fn claim<R>(
        &self,
        bytes: usize,
        intent: Intent,
        prepare: impl FnOnce(&mut Sides, Intent) -> Result<(Side, R)>,
    ) -> Result<(Claim, R)> {
        assert!(bytes <= self.size);
        // The rest of the capacity may be an alias's values.
        let intent =
            if intent == Intent::Overwrite && bytes < self.size { Intent::Modify } else { intent };
        let mut cell = self.admit(intent)?;
        let (side, prepared) = prepare(&mut cell.sides, intent)?;
        match side {
            Side::Host => {}
            Side::Device(_) => cell.sides.device_views += 1,
            Side::Private => cell.sides.private_views += 1,
        }
        let writes = intent != Intent::Read;
        if writes {
            cell.writing = true
        } else {
            cell.readers += 1
        }
        Ok((Claim { cell: self.cell.clone(), writes, side }, prepared))
    }

    // The views below keep the memory alive, so their lifetime is the caller's choice. Public
    // methods tie it to a borrow, which turns most conflicts into compile errors.

    pub(crate) fn read_host<'a, T: Element>(&self, bytes: usize) -> Result<CpuView<'a, T>> {
        let (claim, start) = self.claim(bytes, Intent::Read, |sides, intent| {
            Ok((Side::Host, sides.use_host(intent)?))
        })?;
        // SAFETY: the claim keeps these bytes in place and unwritten.
        unsafe { CpuView::new(claim, start, bytes) }
    }

    pub(super) fn claim_device<'a, T>(
        &self,
        bytes: usize,
        stream: Option<&Stream>,
        intent: Intent,
        start: impl FnOnce(u64) -> Result<()>,
    ) -> Result<GpuView<'a, T>> {
        let (claim, address) = self.claim(bytes, intent, |sides, intent| {
            let stream = stream.map_or_else(|| sides.own_stream(), |stream| Ok(stream.clone()))?;
            let address = sides.use_device(&stream, intent, start)?;
            Ok((Side::Device(stream), address))
        })?;
        Ok(GpuView::new(claim, address, bytes))
    }

    pub(crate) fn read_device<'a, T>(
        &self,
        bytes: usize,
        stream: Option<&Stream>,
    ) -> Result<GpuView<'a, T>> {
        self.claim_device(bytes, stream, Intent::Read, |_| Ok(()))
    }

    pub(crate) fn read_private<'a, T: Element>(
        &self,
        layout: &Arc<dyn Layout>,
    ) -> Result<CpuView<'a, T>> {
        let (claim, (start, bytes)) =
            self.claim(layout.plain_size(), Intent::Read, |sides, intent| {
                Ok((Side::Private, sides.use_private(layout, intent)?))
            })?;
        // SAFETY: the claim keeps these bytes in place and unwritten.
        unsafe { CpuView::new(claim, start, bytes) }
    }

    /// The host buffer, if no alias or snapshot holds it; otherwise memory with the same values.
    pub(crate) fn into_host(self) -> Result<HostBuffer, Self> {
        if Arc::strong_count(&self.cell) > 1
            || !matches!(self.head(), Head::AtCpu | Head::Synced | Head::SyncedPrivate)
        {
            return Err(self);
        }
        let host = lock(&self.cell).sides.take_host().expect("a current side exists");
        Arc::try_unwrap(host).map_err(Self::from_host)
    }

    pub(crate) fn release_host(&self) -> Result<()> {
        self.admit(Intent::Modify)?.sides.release_host()
    }

    pub(crate) fn release_device(&self) -> Result<()> {
        self.admit(Intent::Modify)?.sides.release_device()
    }

    /// Separate memory with today's values. Host memory is shared until either one is written.
    pub(crate) fn snapshot(&self, pool: Option<&Arc<BufferPool>>) -> Result<Self> {
        let buffer = self.admit(Intent::Read)?.sides.snapshot(pool)?;
        Ok(buffer.map_or_else(|| Self::new(self.size), Self::from_host))
    }
}

impl fmt::Debug for SyncedMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SyncedMemory")
            .field("size", &self.size)
            .field("head", &self.head())
            .finish()
    }
}
