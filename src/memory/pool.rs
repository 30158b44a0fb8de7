//! Host buffers kept between background saves, since new memory costs more than a copy.

use crate::base::parallel;
use std::collections::HashMap;
use std::sync::Mutex;

use super::{Arena, HostBuffer};
use crate::base::error::Result;
use crate::base::sync::lock;

#[derive(Default)]
pub(crate) struct BufferPool(Mutex<Idle>);

#[derive(Default)]
struct Idle {
    by_size: HashMap<usize, Vec<HostBuffer>>,
    bytes: usize,
    capacity: usize,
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

    /// Buffers of these sizes, with any contents. The new ones share slabs.
    pub fn take_all(&self, sizes: &[usize]) -> Result<Vec<HostBuffer>> {
        let idle: Vec<_> = sizes.iter().map(|&len| (len, self.idle(len))).collect();
        let mut arena =
            Arena::new(idle.iter().filter(|(_, idle)| idle.is_none()).map(|(len, _)| *len));
        let buffers =
            idle.into_iter().map(|(len, idle)| idle.map_or_else(|| arena.zeroed(len), Ok));
        let buffers = buffers.collect::<Result<Vec<_>>>()?;
        let bytes = arena.pages.len();
        if bytes > 0 {
            let parts = buffers.iter().flat_map(|buffer| buffer.bytes().chunks(1 << 20));
            parallel::for_each(
                parallel::threads_for_reading(0, bytes),
                parts,
                |part, _: &mut ()| {
                    arena.pages.supply(part);
                    Ok(())
                },
            )?;
        }
        Ok(buffers)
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
