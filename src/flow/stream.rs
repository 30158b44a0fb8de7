//! Passing over the values of many blobs, in parallel and in bounded memory.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::card::{self, Sums};
use super::{BlobReader, Named, Scratch, chunk_bytes, total_bytes};
use crate::base::error::Result;
use crate::base::hash::hash;
use crate::base::{cores, parallel};
use crate::device::ChunkSum;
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

    /// What a GPU has found in the span. A read of it gives values with that hash, or fails.
    pub fn known_sum(&self) -> Option<ChunkSum> {
        self.reader.known_sum(&self.range)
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

/// Reads each span to its offset in `block`, and then shows `visit` its values. The offsets ascend.
/// All the downloads from a GPU are started first, so that the bus works while the host checks.
pub(crate) fn read_spans<'s, 'a: 's>(
    spans: impl Iterator<Item = (&'s Span<'a>, usize)>,
    mut block: &mut [u8],
    scratch: &mut Scratch,
    mut visit: impl FnMut(&[u8]),
) -> Result<()> {
    let mut readings = Vec::new();
    let mut passed = 0;
    for (span, offset) in spans {
        let taken = block.split_off_mut(..offset - passed + span.range.len());
        let to = &mut taken.expect("the block has room for its spans")[offset - passed..];
        passed = offset + span.range.len();
        readings.push((span, span.reader.start_reading(span.range.start, to)?));
    }
    readings.into_iter().try_for_each(|(span, reading)| {
        span.reader.finish_reading(span.range.start, reading, scratch).map(&mut visit)
    })
}

/// Calls `consume` in order with the hash of each span. Those that a GPU has hashed are not read.
pub(crate) fn stream_hashes<'a>(
    blobs: &'a [Named<'a>],
    threads: usize,
    mut consume: impl FnMut(&Span<'a>, u128) -> Result<()>,
) -> Result<()> {
    let hash_of = |span: &Span<'a>, scratch: &mut Scratch| match span.known_sum() {
        Some(sum) => Ok(sum.hash),
        None => scratch.with_buffer(span.buffer_needed(), |buffer, scratch| {
            span.values(buffer, scratch).map(hash)
        }),
    };
    let prepare = |spans: Vec<Span<'a>>, (): &mut (), scratch: &mut Scratch| {
        let hashed = spans.into_iter().map(|span| hash_of(&span, scratch).map(|hash| (span, hash)));
        hashed.collect::<Result<Vec<_>>>()
    };
    stream_batches(blobs, threads, false, USUAL_BATCH, prepare, |hashed, ()| {
        hashed.iter().try_for_each(|(span, hash)| consume(span, *hash))
    })
}

/// A span whose blob may not be open yet. Opening can read a file, so it is left to the first thread
/// that needs the blob, and is not done under the lock that hands out the jobs.
struct Unopened<'a> {
    position: usize,
    blob: &'a Named<'a>,
    range: Range<usize>,
    reader: Arc<OnceLock<Result<Arc<BlobReader<'a>>>>>,
}

/// Every span in order, in batches.
fn spans<'a>(
    blobs: &'a [Named<'a>],
    batch_bytes: usize,
) -> impl Iterator<Item = Vec<Unopened<'a>>> + Send {
    let all = blobs.iter().enumerate().flat_map(|(position, blob)| {
        let reader = Arc::new(OnceLock::new());
        let (size, step) = (blob.1.size(), chunk_bytes(blob.1.dtype()));
        (0..size.max(1)).step_by(step).map_while(move |start| {
            // A blob that does not open may claim any size, so the rest of its spans are left out.
            let has_failed = matches!(reader.get(), Some(Err(_)));
            let range = start..size.min(start + step);
            (!has_failed).then(|| Unopened { position, blob, range, reader: reader.clone() })
        })
    });
    batches_of(batch_bytes, all, |span| span.range.len())
}

/// Opens the blobs of a batch, and announces its reads. Each span comes with its blob's position.
fn open<'a>(
    batch: Vec<Unopened<'a>>,
    sums: &BTreeMap<usize, Sums>,
    scratch: &mut Scratch,
) -> Vec<(usize, Result<Span<'a>>)> {
    let open = |Unopened { position, blob: (name, blob), range, reader }: Unopened<'a>| {
        let reader = reader.get_or_init(|| {
            Ok(Arc::new(BlobReader::open(name, blob)?.checked_by(sums.get(&position).cloned())))
        });
        (position, reader.clone().map(|reader| Span { blob: position, range, reader }))
    };
    let batch: Vec<_> = batch.into_iter().map(open).collect();
    let spans = batch.iter().flat_map(|(_, span)| span);
    scratch.expect(spans.map(|span| (&*span.reader, span.range.clone())));
    batch
}

/// Calls `prepare` on each batch of spans on some thread, and then `consume` in order on this one.
/// A batch has a `B` to itself from the one call to the other. `codes` says whether `prepare`
/// does much more than copy and hash.
pub(crate) fn stream_batches<'a, B: Default + Send, R: Send>(
    blobs: &'a [Named<'a>],
    threads: usize,
    codes: bool,
    batch_bytes: usize,
    prepare: impl Fn(Vec<Span<'a>>, &mut B, &mut Scratch) -> Result<R> + Sync,
    consume: impl FnMut(R, &mut B) -> Result<()>,
) -> Result<()> {
    let sums = card::sum_all(blobs)?;
    let prepare = |batch: Vec<_>, buffer: &mut B, scratch: &mut Scratch| {
        let spans = open(batch, &sums, scratch).into_iter().map(|(_, span)| span);
        prepare(spans.collect::<Result<_>>()?, buffer, scratch)
    };
    let requested = requested_threads(blobs, threads);
    let count = if codes || blobs.iter().any(|(_, blob)| !blob.is_in_memory()) {
        parallel::threads_for_computing(requested, total_bytes(blobs))
    } else {
        parallel::threads_for(requested, total_bytes(blobs))
    };
    // The sink may start threads of its own.
    cores::within(requested, || {
        parallel::ordered(count, spans(blobs, batch_bytes), prepare, consume)
    })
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
    stream_batches(blobs, threads, true, USUAL_BATCH, prepare, |prepared, input| {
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
    let (threads, batches) = (requested_threads(blobs, threads), spans(blobs, USUAL_BATCH));
    parallel::for_each_read(threads, total_bytes(blobs), batches, |batch, scratch: &mut Scratch| {
        open(batch, &BTreeMap::new(), scratch).into_iter().try_for_each(|(position, span)| {
            match span {
                Ok(span) => scratch.with_buffer(span.buffer_needed(), |buffer, scratch| {
                    visit(position, span.values(buffer, scratch))
                }),
                Err(error) => visit(position, Err(error)),
            }
        })
    })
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

/// The sink's choice, or else the one that the blobs were opened with. 0 is the default.
fn requested_threads(blobs: &[Named<'_>], of_the_sink: usize) -> usize {
    if of_the_sink > 0 {
        return of_the_sink;
    }
    blobs.iter().map(|(_, blob)| blob.settings().threads).max().unwrap_or(0)
}
