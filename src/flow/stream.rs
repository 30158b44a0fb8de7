//! Passing over the values of many blobs, in parallel and in bounded memory.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{BlobReader, Named, Scratch, chunk_bytes, total_bytes};
use crate::base::error::Result;
use crate::base::parallel;
use crate::memory::resize_buffer;

/// Groups items into jobs of about a chunk, so that tiny blobs do not pay for a job each.
pub(crate) fn batches<T>(
    items: impl Iterator<Item = T>,
    bytes: impl Fn(&T) -> usize,
) -> impl Iterator<Item = Vec<T>> {
    batches_of(USUAL_BATCH, items, bytes)
}

const USUAL_BATCH: usize = 1 << 19;

/// A batch ends with the item that takes it to `least` bytes.
fn batches_of<T>(
    least: usize,
    mut items: impl Iterator<Item = T>,
    bytes: impl Fn(&T) -> usize,
) -> impl Iterator<Item = Vec<T>> {
    const COST_OF_AN_ITEM: usize = 512;
    std::iter::from_fn(move || {
        let mut batch = Vec::new();
        let mut total = 0;
        while total < least
            && let Some(item) = items.next()
        {
            total += bytes(&item) + COST_OF_AN_ITEM;
            batch.push(item);
        }
        (!batch.is_empty()).then_some(batch)
    })
}

/// One chunk's worth of one blob. An empty blob has one empty span.
pub(crate) struct Span<'a> {
    /// The blob's position in the list.
    pub blob: usize,
    pub range: Range<usize>,
    pub reader: Arc<BlobReader<'a>>,
}

impl Span<'_> {
    pub fn is_last(&self) -> bool {
        self.range.end == self.reader.blob.size()
    }

    /// The span's values: where they lie, or else read into `buffer`.
    fn values<'b>(&'b self, buffer: &'b mut [u8], scratch: &mut Scratch) -> Result<&'b [u8]> {
        let Some(resident) = self.reader.resident() else {
            self.reader.read_at(self.range.start, buffer, scratch)?;
            return Ok(buffer);
        };
        let values = &resident[self.range.clone()];
        self.reader.accept(values).map(|()| values)
    }

    fn buffer_needed(&self) -> usize {
        if self.reader.resident().is_some() { 0 } else { self.range.len() }
    }
}

/// Every span in order, in batches. A blob is opened when it is reached.
fn spans<'a>(
    blobs: &'a [Named<'a>],
    batch_bytes: usize,
) -> impl Iterator<Item = Vec<(usize, Result<Span<'a>>)>> + Send {
    let all = blobs.iter().enumerate().flat_map(|(position, (name, blob))| {
        let reader = BlobReader::open(name, blob).map(Arc::new);
        let size = if reader.is_ok() { blob.size() } else { 0 };
        let step = chunk_bytes(blob.dtype());
        (0..size.max(1)).step_by(step).map(move |start| {
            (
                position,
                reader.clone().map(|reader| Span {
                    blob: position,
                    range: start..size.min(start + step),
                    reader,
                }),
            )
        })
    });
    batches_of(batch_bytes, all, |(_, span)| span.as_ref().map_or(0, |span| span.range.len()))
}

fn expect(batch: &[(usize, Result<Span<'_>>)], scratch: &mut Scratch) {
    let spans = batch.iter().flat_map(|(_, span)| span);
    scratch.expect(spans.map(|span| (&*span.reader, span.range.clone())));
}

/// Calls `prepare` on each batch of spans on some thread, and then `consume` in order on this one.
/// A batch has a `B` to itself from the one call to the other.
pub(crate) fn stream_batches<'a, B: Default + Send, R: Send>(
    blobs: &'a [Named<'a>],
    threads: usize,
    batch_bytes: usize,
    prepare: impl Fn(Vec<Span<'a>>, &mut B, &mut Scratch) -> Result<R> + Sync,
    consume: impl FnMut(R, &mut B) -> Result<()>,
) -> Result<()> {
    let prepare = |batch: Vec<_>, buffer: &mut B, scratch: &mut Scratch| {
        expect(&batch, scratch);
        prepare(batch.into_iter().map(|(_, span)| span).collect::<Result<_>>()?, buffer, scratch)
    };
    parallel::ordered(threads_for(blobs, threads), spans(blobs, batch_bytes), prepare, consume)
}

/// Calls `transform` on each span's values on some thread, and then `consume` in order on this
/// one, with the values and what `transform` returned.
pub(crate) fn stream<'a, R: Send>(
    blobs: &'a [Named<'a>],
    threads: usize,
    transform: impl Fn(&Span<'a>, &[u8], &mut Scratch) -> Result<R> + Sync,
    mut consume: impl FnMut(&Span<'a>, &[u8], R) -> Result<()>,
) -> Result<()> {
    let prepare = |spans: Vec<Span<'a>>, input: &mut Vec<u8>, scratch: &mut Scratch| {
        let mut input = resize_buffer(input, spans.iter().map(Span::buffer_needed).sum())?;
        let prepare = |span: Span<'a>| {
            let room = input.split_off_mut(..span.buffer_needed()).expect("it was sized above");
            let values = span.values(room, scratch)?;
            transform(&span, values, scratch).map(|result| (span, result))
        };
        spans.into_iter().map(prepare).collect::<Result<Vec<_>>>()
    };
    stream_batches(blobs, threads, USUAL_BATCH, prepare, |prepared, input| {
        let mut input = &input[..];
        prepared.into_iter().try_for_each(|(span, result)| {
            let read = input.split_off(..span.buffer_needed()).expect("it was sized above");
            let values = span.reader.resident().map_or(read, |all| &all[span.range.clone()]);
            consume(&span, values, result)
        })
    })
}

/// Calls `visit` on each span's values, or on the failure to read them, in any order.
pub(crate) fn visit_unordered(
    blobs: &[Named<'_>],
    threads: usize,
    visit: impl Fn(usize, Result<&[u8]>) -> Result<()> + Sync,
) -> Result<()> {
    parallel::for_each(
        threads_for(blobs, threads),
        spans(blobs, USUAL_BATCH),
        |batch, scratch: &mut Scratch| {
            expect(&batch, scratch);
            batch.into_iter().try_for_each(|(position, span)| match span {
                Ok(span) => scratch.with_buffer(span.buffer_needed(), |buffer, scratch| {
                    visit(position, span.values(buffer, scratch))
                }),
                Err(error) => visit(position, Err(error)),
            })
        },
    )
}

/// Whether the first `len` bytes of `a` differ from those of `b` at `offset`.
pub(super) fn differ(a: &Named<'_>, b: &Named<'_>, offset: usize, len: usize) -> Result<bool> {
    /// A whole number of elements of any type.
    const GRAIN: usize = 48;
    let readers = [BlobReader::open(&a.0, a.1)?, BlobReader::open(&b.0, b.1)?];
    let step = chunk_bytes(a.1.dtype());
    let threads = parallel::threads_for(a.1.settings().threads, len);
    let found = AtomicBool::new(false);
    parallel::for_each(threads, (0..len).step_by(step), |start, scratch: &mut Scratch| {
        let count = step.min(len - start);
        let mut read = |reader: &BlobReader<'_>, start: usize| {
            let end = (start + count).next_multiple_of(GRAIN).min(reader.blob.size());
            let skipped = start % GRAIN;
            let mut bytes = vec![0; end - start + skipped];
            reader.read_at(start - skipped, &mut bytes, scratch).map(|()| (bytes, skipped))
        };
        let (ours, at) = read(&readers[0], start)?;
        let (theirs, their_at) = read(&readers[1], offset + start)?;
        found.fetch_or(ours[at..][..count] != theirs[their_at..][..count], Relaxed);
        Ok(())
    })?;
    Ok(found.into_inner())
}

fn threads_for(blobs: &[Named<'_>], requested: usize) -> usize {
    parallel::threads_for(requested, total_bytes(blobs))
}
