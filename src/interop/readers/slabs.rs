//! Values that are cheap to work out only in large slabs, such as those of a transposed matrix.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Mutex;

use super::Data;
use crate::base::error::Result;
use crate::base::sync::lock;
use crate::flow::{Reader, Scratch};
use crate::memory::HostBuffer;

pub(super) const SLAB_BYTES: usize = 32 << 20;

pub(in crate::interop) trait Computed: Send + Sync + 'static {
    /// The slab that holds this byte.
    fn slab_at(&self, offset: usize) -> Range<usize>;

    /// Fills a slab, which starts as zeros.
    fn compute(&self, offset: usize, slab: &mut [u8]) -> Result<()>;
}

pub(in crate::interop) fn computed(source: impl Computed, len: usize) -> Data {
    Data::new(Slabs { source, held: Mutex::default() }, len)
}

/// Keeps two slabs, since threads read a little out of order, and drops each once it is used up.
struct Slabs<C> {
    source: C,
    held: Mutex<VecDeque<Slab>>,
}

struct Slab {
    start: usize,
    bytes: HostBuffer,
    served: usize,
}

impl<C: Computed> Reader for Slabs<C> {
    fn read_at(&self, mut offset: usize, mut to: &mut [u8], _: &mut Scratch) -> Result<()> {
        let mut held = lock(&self.held);
        while !to.is_empty() {
            let range = self.source.slab_at(offset);
            let mut slab = match held
                .iter()
                .position(|slab| slab.start == range.start)
                .and_then(|at| held.remove(at))
            {
                Some(slab) => slab,
                None => {
                    held.truncate(1);
                    let mut bytes = HostBuffer::zeroed(range.len())?;
                    self.source.compute(range.start, bytes.bytes_mut())?;
                    Slab { start: range.start, bytes, served: 0 }
                }
            };
            let part = to
                .split_off_mut(..to.len().min(range.end - offset))
                .expect("it is within the rest");
            part.copy_from_slice(&slab.bytes.bytes()[offset - range.start..][..part.len()]);
            (offset, slab.served) = (offset + part.len(), slab.served + part.len());
            if slab.served < range.len() {
                held.push_front(slab);
            }
        }
        Ok(())
    }
}
