//! Host buffers kept between background saves, since new memory costs more than a copy.

use std::collections::HashMap;
use std::sync::Mutex;

use super::host::{ALIGNMENT, Slab};
use super::{Arena, HostBuffer, Landing};
use crate::base::error::Result;
use crate::base::parallel;
use crate::base::sync::lock;

#[derive(Default)]
pub(crate) struct BufferPool(Mutex<Idle>);

#[derive(Default)]
struct Idle {
    by_size: HashMap<usize, Vec<HostBuffer>>,
    bytes: usize,
    capacity: usize,
    /// Each holds the copies of one snapshot. Some may be in use.
    slabs: Vec<Slab>,
    landings: Vec<Landing>,
}

impl BufferPool {
    fn idle(&self, len: usize) -> Option<HostBuffer> {
        let mut idle = lock(&self.0);
        idle.by_size.get_mut(&len).and_then(Vec::pop).inspect(|_| idle.bytes -= len)
    }

    /// A buffer of `len` bytes, with any contents.
    pub fn take(&self, len: usize) -> Result<HostBuffer> {
        self.idle(len).map_or_else(|| HostBuffer::zeroed(len), Ok)
    }

    /// Buffers of these sizes, with any contents, cut from one slab. A slab is reused by its
    /// length alone, so a state whose shapes change from save to save holds no more than any other.
    pub fn take_all(&self, sizes: &[usize]) -> Result<Vec<HostBuffer>> {
        let room = |len: &usize| len.next_multiple_of(ALIGNMENT);
        let needed = sizes.iter().map(room).fold(0, usize::saturating_add);
        let mut idle = lock(&self.0);
        idle.slabs.retain(|slab| (needed..=needed.saturating_mul(2)).contains(&slab.len()));
        let reused = idle.slabs.iter_mut().find_map(Slab::lend);
        drop(idle);
        let mut rest = match reused {
            Some(memory) => memory,
            None => self.add_slab(needed)?,
        };
        Ok(sizes.iter().map(|len| rest.split_off(*len, room(len))).collect())
    }

    fn add_slab(&self, needed: usize) -> Result<HostBuffer> {
        // The room to grow into costs nothing until it is touched.
        let len = needed.saturating_add(needed / 8);
        let mut arena = Arena::new([len].into_iter());
        let memory = arena.zeroed(len)?;
        supply_pages(&arena, [&memory.bytes()[..needed]].into_iter());
        drop(arena);
        let mut slab = Slab::new(memory);
        let lent = slab.lend().expect("nothing else refers to new memory");
        lock(&self.0).slabs.push(slab);
        Ok(lent)
    }

    /// The landing that was used last among those that suit. Those that do not suit are freed.
    pub fn take_landing(&self, needed: usize) -> Option<Landing> {
        let mut idle = lock(&self.0);
        idle.landings.retain(|landing| landing.suits(needed));
        idle.landings.pop()
    }

    pub fn put_landing(&self, landing: Landing) {
        lock(&self.0).landings.push(landing);
    }

    pub(super) fn put(&self, buffer: HostBuffer) {
        let mut idle = lock(&self.0);
        if idle.bytes + buffer.len() <= idle.capacity {
            idle.bytes += buffer.len();
            idle.by_size.entry(buffer.len()).or_default().push(buffer);
        }
    }

    /// Keeps, from now on, no more than a state of these buffer sizes could use.
    pub fn plan_for(&self, sizes: impl Iterator<Item = usize>) {
        let mut wanted = HashMap::<usize, usize>::new();
        sizes.for_each(|size| *wanted.entry(size).or_default() += 1);
        let mut idle = lock(&self.0);
        idle.by_size.retain(|size, buffers| {
            buffers.truncate(wanted.get(size).copied().unwrap_or(0));
            !buffers.is_empty()
        });
        idle.bytes = idle.by_size.iter().map(|(size, buffers)| size * buffers.len()).sum();
        idle.capacity = wanted.iter().map(|(size, count)| size * count).sum();
    }
}

/// New buffers of these sizes, for a snapshot that no pool will get back.
pub(crate) fn new_buffers(sizes: &[usize]) -> Result<Vec<HostBuffer>> {
    let mut arena = Arena::new(sizes.iter().copied());
    let buffers = sizes.iter().map(|&len| arena.zeroed(len)).collect::<Result<Vec<_>>>()?;
    supply_pages(&arena, buffers.iter().map(HostBuffer::bytes));
    Ok(buffers)
}

/// Has the system supply an arena's new pages on several threads, before a copy faults on each.
fn supply_pages<'a>(arena: &Arena, buffers: impl Iterator<Item = &'a [u8]> + Send) {
    let threads = parallel::threads_for(0, arena.pages.len());
    let parts = buffers.flat_map(|bytes| bytes.chunks(1 << 20));
    parallel::for_all(threads, parts, |part| {
        arena.pages.supply(part);
    });
}
