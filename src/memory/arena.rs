//! New memory for many blobs at once, with as few page faults as there can be.

use super::NewPages;
use super::host::{ALIGNMENT, HostBuffer};
use crate::base::error::Result;

/// A slab is freed with its last blob, so this bounds what one small blob can keep alive.
const SLAB: usize = 32 << 20;
/// Asking about a smaller buffer's pages costs more than it can save.
const SMALLEST_RECYCLED: usize = 16 << 10;
/// After so many in a row, the allocator is taken to have no more at hand.
const MOST_MISSES: usize = 8;

/// Cuts buffers from a few slabs, so that blobs smaller than a huge page get them too.
pub(crate) struct Arena {
    /// What is left of the current slab.
    rest: Option<HostBuffer>,
    bytes_to_come: usize,
    misses: usize,
    pub pages: NewPages,
}

fn room_for(len: usize) -> Option<usize> {
    (len < SLAB / 2).then(|| len.next_multiple_of(ALIGNMENT))
}

impl Arena {
    /// Plans for buffers of these sizes.
    pub fn new(sizes: impl Iterator<Item = usize>) -> Self {
        let bytes_to_come = sizes.filter_map(room_for).fold(0, usize::saturating_add);
        Self { rest: None, bytes_to_come, misses: 0, pages: NewPages::default() }
    }

    fn allocate(&mut self, len: usize) -> Result<HostBuffer> {
        let buffer = HostBuffer::zeroed(len)?;
        if let Some(map) = buffer.pages() {
            self.pages.add(map);
        }
        Ok(buffer)
    }

    pub fn zeroed(&mut self, len: usize) -> Result<HostBuffer> {
        let Some(room) = room_for(len) else { return self.allocate(len) };
        let rest = match self.rest.take().filter(|rest| rest.len() >= room) {
            Some(rest) => rest,
            None => self.allocate(self.bytes_to_come.clamp(room, SLAB))?,
        };
        self.bytes_to_come = self.bytes_to_come.saturating_sub(room);
        Ok(self.rest.insert(rest).split_off(len, room))
    }

    /// Memory that the program has freed, where there is some, and otherwise new memory.
    ///
    /// # Safety
    /// Each byte must be written before it is read.
    pub unsafe fn unwritten(&mut self, len: usize) -> Result<HostBuffer> {
        if len >= SMALLEST_RECYCLED && self.misses < MOST_MISSES {
            // SAFETY: the caller's promise.
            if let Some(buffer) = unsafe { HostBuffer::recycled(len) } {
                self.misses = 0;
                self.bytes_to_come = self.bytes_to_come.saturating_sub(room_for(len).unwrap_or(0));
                return Ok(buffer);
            }
            self.misses += 1;
        }
        self.zeroed(len)
    }
}

/// The share of the pages under these bytes that are in memory, or 0 if the system will not say.
#[cfg(target_os = "linux")]
pub(super) fn resident_share(start: *const u8, len: usize) -> f32 {
    // rustix has this call, but it reads the kernel's own table of the process for it, and so
    // crashes under Valgrind.
    // SAFETY: the call takes no pointer.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let first = start.map_addr(|address| address / page * page);
    let len = start.addr() + len - first.addr();
    let mut pages = vec![0u8; len.div_ceil(page)];
    // SAFETY: it reads no memory, and writes one byte for each page of the range.
    let failed = unsafe { libc::mincore(first.cast_mut().cast(), len, pages.as_mut_ptr()) } != 0;
    let resident = pages.iter().filter(|&&flags| flags & 1 == 1 && !failed).count();
    resident as f32 / pages.len() as f32
}

#[cfg(not(target_os = "linux"))]
pub(super) fn resident_share(_: *const u8, _: usize) -> f32 {
    0.0
}
