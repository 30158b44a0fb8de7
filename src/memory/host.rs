//! Host memory, whoever allocated it.

use std::any::Any;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, Weak};

use memmap2::{MmapMut, MmapRaw};

use super::BufferPool;
use super::arena::resident_share;
use crate::base::error::{Error, Result, err};
use crate::base::sync::lock;
use crate::device::{Pinnable, Stream};
use crate::types::element::Element;

pub(super) const ALIGNMENT: usize = 64;
pub(super) const HUGE_PAGE: usize = 2 << 20;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct CacheLine(#[allow(dead_code)] [u8; ALIGNMENT]);

#[derive(Clone, Copy, PartialEq)]
enum Ownership {
    /// Ours or a user's `Vec`, so a pool may hand it out again.
    Owned,
    /// Pages of a file, which must not be written.
    Mapped,
    /// Another library's, which expects to find the values where it left them.
    Foreign,
}

/// Bytes that are initialised before they are read, and whatever frees them.
pub(crate) struct HostBuffer {
    start: NonNull<u8>,
    len: usize,
    ownership: Ownership,
    owner: Arc<dyn Any + Send + Sync>,
    /// Where a replacement comes from, and where this buffer goes when it is dropped.
    home: Mutex<Weak<BufferPool>>,
}

// SAFETY: the pointer is to plain bytes that `owner`, which is `Send` and `Sync`, keeps alive.
// They are written only through `&mut self`, or under a `SyncedMemory`'s exclusive claim.
unsafe impl Send for HostBuffer {}
// SAFETY: as above.
unsafe impl Sync for HostBuffer {}

fn out_of_memory(bytes: usize) -> Error {
    err!(OutOfMemory, "cannot allocate {bytes} bytes")
}

/// `len` bytes of a reused buffer, with any contents. Running out of memory is an error.
pub(crate) fn resize_buffer(buffer: &mut Vec<u8>, len: usize) -> Result<&mut [u8]> {
    if buffer.capacity() < len {
        *buffer = Vec::new();
        *buffer = bytemuck::try_zeroed_vec(len).map_err(|()| out_of_memory(len))?;
    }
    buffer.resize(buffer.len().max(len), 0);
    Ok(&mut buffer[..len])
}

impl HostBuffer {
    fn new(
        start: *mut u8,
        len: usize,
        ownership: Ownership,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        let start = NonNull::new(start).expect("allocations are not null");
        Self { start, len, ownership, owner, home: Mutex::default() }
    }

    pub fn zeroed(len: usize) -> Result<Self> {
        if len < HUGE_PAGE {
            let mut lines = Vec::new();
            lines.try_reserve_exact(len.div_ceil(ALIGNMENT)).map_err(|_| out_of_memory(len))?;
            lines.resize(len.div_ceil(ALIGNMENT), CacheLine([0; ALIGNMENT]));
            return Ok(Self::new(
                lines.as_mut_ptr().cast(),
                len,
                Ownership::Owned,
                Arc::new(lines),
            ));
        }
        // Page faults are most of the cost of new memory, and a huge page takes one for 512.
        let mut pages =
            MmapMut::map_anon(len.saturating_add(HUGE_PAGE)).map_err(|_| out_of_memory(len))?;
        #[cfg(target_os = "linux")]
        drop(pages.advise(memmap2::Advice::HugePage));
        let skip = pages.as_ptr().align_offset(HUGE_PAGE);
        Ok(Self::new(pages[skip..].as_mut_ptr(), len, Ownership::Owned, Arc::new(pages)))
    }

    /// As [`zeroed`](Self::zeroed), for memory that a disk or a GPU writes by its physical address.
    /// A forked child gets none of it, since the copy on write would leave the device with the
    /// child's pages. So the child must neither use nor drop such a buffer.
    pub fn for_a_device(len: usize) -> Result<Self> {
        let mut buffer = Self::zeroed(len.max(HUGE_PAGE))?;
        #[cfg(target_os = "linux")]
        if let Some(pages) = buffer.pages() {
            pages.advise(memmap2::Advice::DontFork).map_err(|_| out_of_memory(len))?;
        }
        Ok(buffer.split_off(len, len))
    }

    /// New memory that GPUs copy to and from as it lies. A forked child must not use it.
    pub fn pinned(len: usize, stream: &Stream) -> Result<Self> {
        let memory = Pinnable::new(len)?;
        memory.pin(len, stream);
        Ok(Self::new(memory.start().as_ptr(), len, Ownership::Owned, Arc::new(memory)))
    }

    /// The memory under a buffer that [`pinned`](Self::pinned) made.
    pub fn pinnable(&self) -> Option<&Pinnable> {
        self.owner.downcast_ref()
    }

    /// Memory that the allocator has at hand, with any contents, if most of its pages are in place.
    /// Such memory needs no faults and no zeroing, which are most of the cost of a load.
    ///
    /// # Safety
    /// Each byte must be written before it is read.
    pub(super) unsafe fn recycled(len: usize) -> Option<Self> {
        let mut lines = Vec::<CacheLine>::new();
        lines.try_reserve_exact(len.div_ceil(ALIGNMENT)).ok()?;
        let start = lines.as_mut_ptr().cast::<u8>();
        // A small page's fault costs three times its share of a huge one's.
        (resident_share(start, len) > 2.0 / 3.0)
            .then(|| Self::new(start, len, Ownership::Owned, Arc::new(lines)))
    }

    /// The anonymous mapping that this buffer is a part of, if it is.
    pub(super) fn pages(&self) -> Option<Arc<MmapMut>> {
        self.owner.clone().downcast().ok()
    }

    /// Takes the first `room` bytes off this buffer, and gives `len` of them.
    pub(super) fn split_off(&mut self, len: usize, room: usize) -> Self {
        assert!(len <= room && room <= self.len);
        let front = Self::new(self.start.as_ptr(), len, self.ownership, self.owner.clone());
        // SAFETY: the buffer has at least `room` bytes.
        self.start = unsafe { self.start.add(room) };
        self.len -= room;
        front
    }

    pub fn adopt<T: Element>(mut values: Vec<T>) -> Self {
        Self::new(
            values.as_mut_ptr().cast(),
            size_of_val(&values[..]),
            Ownership::Owned,
            Arc::new(values),
        )
    }

    /// # Safety
    /// The bytes must be initialised and valid while `owner` lives, and others must keep to the
    /// same rules as our own views.
    pub unsafe fn foreign(
        start: NonNull<u8>,
        len: usize,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        // The extra layer keeps `into_vec` from taking an owner that happens to be a `Vec`.
        Self::new(start.as_ptr(), len, Ownership::Foreign, Arc::new(owner))
    }

    pub fn is_foreign(&self) -> bool {
        self.ownership == Ownership::Foreign
    }

    /// Pages of a file, if they have this alignment.
    pub fn mapped(map: &Arc<MmapRaw>, range: Range<usize>, alignment: usize) -> Option<Self> {
        let start = map.as_mut_ptr().wrapping_add(range.start);
        let fits = range.end <= map.len() && start.addr().is_multiple_of(alignment);
        fits.then(|| Self::new(start, range.len(), Ownership::Mapped, map.clone()))
    }

    /// A part of a file's pages.
    pub fn mapped_part(&self, offset: usize, len: usize) -> Option<Self> {
        let part = self
            .bytes()
            .get(offset..offset + len)
            .filter(|_| self.ownership == Ownership::Mapped)?;
        Some(Self::new(part.as_ptr().cast_mut(), len, Ownership::Mapped, self.owner.clone()))
    }

    /// Gives back the `Vec` that was adopted, if it was one of `T`.
    pub fn into_vec<T: Element>(self) -> Result<Vec<T>, Self> {
        // An untyped alias or a kernel may have left bytes that are no `T`.
        if T::DTYPE.check_values(self.bytes()).is_err() {
            return Err(self);
        }
        let Ok(values) = self.owner.clone().downcast::<Vec<T>>() else { return Err(self) };
        // A pool must not hand the memory out again.
        *lock(&self.home) = Weak::new();
        drop(self);
        Ok(Arc::unwrap_or_clone(values))
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub fn is_writable(&self) -> bool {
        self.ownership != Ownership::Mapped
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the bytes are initialised and alive. `Sides` calls this only while no mutable
        // view is out.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        assert!(self.is_writable());
        // SAFETY: the bytes are initialised, alive and writable, and no other buffer overlaps them.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }

    pub fn set_home(&self, pool: &Arc<BufferPool>) {
        *lock(&self.home) = Arc::downgrade(pool);
    }

    /// A buffer of the same size, with any contents.
    pub fn replacement(&self) -> Result<Self> {
        let home = lock(&self.home).upgrade();
        home.map_or_else(|| Self::zeroed(self.len), |pool| pool.take(self.len))
    }
}

/// Memory that is lent out whole, and can be lent again once every piece of it has been dropped.
pub(super) struct Slab(HostBuffer);

impl Slab {
    pub fn new(memory: HostBuffer) -> Self {
        Self(memory)
    }

    pub fn len(&self) -> usize {
        self.0.len
    }

    /// `None` while a piece is in use. A slab never touches its bytes, so the loan is their only way in.
    pub fn lend(&mut self) -> Option<HostBuffer> {
        Arc::get_mut(&mut self.0.owner)?;
        Some(HostBuffer::new(
            self.0.start.as_ptr(),
            self.0.len,
            self.0.ownership,
            self.0.owner.clone(),
        ))
    }
}

impl Drop for HostBuffer {
    fn drop(&mut self) {
        let home = lock(&self.home).upgrade();
        let suits_any_type = self.start.addr().get().is_multiple_of(16);
        if let Some(pool) = home.filter(|_| self.ownership == Ownership::Owned && suits_any_type) {
            pool.put(Self::new(self.start.as_ptr(), self.len, self.ownership, self.owner.clone()));
        }
    }
}
