//! Saving blobs whose values are on a GPU.
//!
//! The card first hashes every chunk where it lies. So the hash in the file is that of the blob at
//! the moment of the call, a chunk that has not changed need not cross the bus, and the host can
//! check each chunk that does.

mod snapshot;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Once};

pub(super) use snapshot::Copies;
pub(crate) use snapshot::{CardSnapshot, NoRoom};

use super::{LazyBlob, Named, chunk_bytes};
use crate::base::error::{Result, ensure};
use crate::base::hash::hash;
use crate::base::warning::{Warning, WarningKind, print_warnings};
use crate::device::{self, Chunk, ChunkSum};
use crate::memory::{GpuView, Head};

/// What the card found in each chunk of one blob.
#[derive(Clone)]
pub(super) struct Sums {
    chunks: Arc<[ChunkSum]>,
    chunk_bytes: usize,
    size: usize,
}

impl Sums {
    fn range_of(&self, chunk: usize) -> Range<usize> {
        chunk * self.chunk_bytes..self.size.min((chunk + 1) * self.chunk_bytes)
    }

    /// The chunks that a range of the blob touches.
    fn under(&self, range: &Range<usize>) -> Range<usize> {
        range.start / self.chunk_bytes..range.end.div_ceil(self.chunk_bytes)
    }

    /// The sum of a range that is exactly one chunk.
    pub fn of(&self, range: &Range<usize>) -> Option<ChunkSum> {
        let chunk = range.start / self.chunk_bytes;
        self.chunks.get(chunk).copied().filter(|_| self.range_of(chunk) == *range)
    }

    fn check_chunk(&self, chunk: usize, values: &[u8]) -> Result<()> {
        ensure!(
            hash(values) == self.chunks[chunk].hash,
            Device,
            "chunk {chunk} is not what it was on the GPU when the save began: the tensor was changed \
             before it had been copied, or the copy is faulty"
        );
        Ok(())
    }

    /// Checks the chunks that lie whole in `values`, which have arrived from `offset` on.
    pub fn check(&self, offset: usize, values: &[u8]) -> Result<()> {
        for chunk in self.under(&(offset..offset + values.len())) {
            let range = self.range_of(chunk);
            if range.start >= offset && range.end <= offset + values.len() {
                self.check_chunk(chunk, &values[range.start - offset..range.end - offset])?;
            }
        }
        Ok(())
    }
}

/// A view of a blob whose values are only on a GPU that has passed its first-use check. Any other
/// blob, and any failure, is left to the code that opens blobs.
fn view_on_a_checked_card(blob: &LazyBlob) -> Option<GpuView<'static, u8>> {
    if !blob.is_in_memory() || blob.size() == 0 {
        return None;
    }
    let memory = blob.memory().ok().filter(|memory| memory.head() == Head::AtGpu)?;
    let side = memory.stream().ok()?.side();
    if let Err(cause) = side.expect_checked() {
        static TOLD: Once = Once::new();
        let text = format!("{cause}; its blobs are hashed on the host instead");
        TOLD.call_once(|| print_warnings([Warning::new(WarningKind::Slow, text)]));
        return None;
    }
    memory.read_device(blob.size(), Some(&side)).ok()
}

/// Hashes the viewed blobs with one launch for each GPU.
fn sum_views(blobs: &[(&LazyBlob, &GpuView<'_, u8>)]) -> Result<Vec<Sums>> {
    let cut = |blob: &LazyBlob| (0..blob.size()).step_by(chunk_bytes(blob.dtype()));
    let mut by_gpu = BTreeMap::new();
    for (blob, view) in blobs {
        let entry = by_gpu.entry(view.stream().context());
        let (_, chunks) = entry.or_insert_with(|| (view.stream(), Vec::new()));
        chunks.extend(cut(blob).map(|start| {
            let len = chunk_bytes(blob.dtype()).min(blob.size() - start);
            Chunk::new(view.as_ptr() as u64 + start as u64, len, blob.dtype())
        }));
    }
    let mut found = BTreeMap::new();
    for (gpu, (stream, chunks)) in by_gpu {
        // SAFETY: each chunk is inside a view on this stream, which is behind the last write.
        found.insert(gpu, unsafe { stream.sum_chunks(&chunks) }?.into_iter());
    }
    let sums_of = |(blob, view): &(&LazyBlob, &GpuView<'_, u8>)| {
        let of_gpu = found.get_mut(&view.stream().context()).expect("it was hashed above");
        let chunks = of_gpu.take(cut(blob).len()).collect();
        Sums { chunks, chunk_bytes: chunk_bytes(blob.dtype()), size: blob.size() }
    };
    Ok(blobs.iter().map(sums_of).collect())
}

/// The sums of those blobs that are on a GPU, by their positions in the list.
pub(super) fn sum_all(blobs: &[Named<'_>]) -> Result<BTreeMap<usize, Sums>> {
    if !device::is_any_in_use() {
        return Ok(BTreeMap::new());
    }
    let viewed = |at: usize| Some((at, view_on_a_checked_card(blobs[at].1)?));
    let views: Vec<_> = (0..blobs.len()).filter_map(viewed).collect();
    let sums = sum_views(&Vec::from_iter(views.iter().map(|(at, view)| (blobs[*at].1, view))))?;
    Ok(views.iter().map(|(at, _)| *at).zip(sums).collect())
}

impl LazyBlob {
    /// Promises that this blob's values on a GPU stay as they are until the stream that next writes
    /// them has called [`wait_for_saves`](crate::Stream::wait_for_saves).
    ///
    /// A background save then returns without waiting for their download. If the promise is broken,
    /// that save fails: it never stores other values than those at its call.
    #[must_use]
    pub fn steady(self) -> Self {
        Self { is_steady: true, ..self }
    }
}
