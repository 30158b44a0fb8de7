//! Reading blobs into new memory, or into blobs that exist.

use std::ops::Range;

use super::overlap::into_rounds;
use super::staged::fill_staged;
use super::{BlobReader, Footprint, LazyBlob, Named, Scratch, Staged, batches, total_bytes};
use crate::base::error::{Result, err};
use crate::base::{cores, parallel};
use crate::blob::{Blob, RawBlob, expect_dtype};
use crate::device::{STAGING_BYTES, UploadBatch, Uploads};
use crate::memory::{Arena, CpuViewMut, GpuViewMut, Intent, NewPages, SyncedMemory};
use crate::types::element::Element;

enum Destination<'a> {
    Host(&'a mut [u8]),
    /// Host memory, whose pages may not be there yet.
    New(&'a mut [u8], &'a NewPages),
    Device(&'a GpuViewMut<'a, u8>),
    /// The values are there already, and only need checking.
    Mapped(&'a [u8]),
}

/// A load of more than this leaves nothing of use in the processor's caches.
const LARGER_THAN_THE_CACHES: usize = 32 << 20;

/// Moves each blob to its destination. A span is checked by the thread that read it, while it is
/// still in that core's cache. `bytes` is how much will be read or checked.
fn fill<'d>(
    readers: &[BlobReader<'_>],
    destinations: impl Iterator<Item = Destination<'d>> + Send,
    bytes: usize,
) -> Result<()> {
    let work = readers.iter().zip(destinations);
    let spans = work.flat_map(|(reader, mut rest)| {
        let mut start = 0;
        std::iter::from_fn(move || {
            let range = (start < reader.blob.size()).then(|| start..reader.span_end(start))?;
            start = range.end;
            let part = match &mut rest {
                Destination::Host(bytes) => Destination::Host(bytes.split_off_mut(..range.len())?),
                Destination::New(bytes, pages) => {
                    Destination::New(bytes.split_off_mut(..range.len())?, pages)
                }
                Destination::Device(view) => Destination::Device(view),
                Destination::Mapped(bytes) => Destination::Mapped(&bytes[range.clone()]),
            };
            Some((reader, range, part))
        })
    });
    let requested = readers.iter().map(|reader| reader.blob.settings().threads).max().unwrap_or(0);
    let is_large = bytes > LARGER_THAN_THE_CACHES;
    let has_neighbours = is_large && cores::ranks_on_this_machine() > 1;
    let batches = batches(spans, |(_, range, _)| range.len());
    let uploads = Uploads::default();
    parallel::for_each_read(requested, bytes, batches, |batch, scratch: &mut Scratch| {
        scratch.expect(batch.iter().map(|(reader, range, _)| (*reader, range.clone())));
        let mut own_uploads = uploads.batch();
        for (reader, range, part) in batch {
            // Other ranks of this machine load the same whole blobs, and each its own boxes.
            scratch.reads_once = is_large && (!has_neighbours || reader.blob.is_box());
            fill_span(reader, range, part, is_large, &mut own_uploads, scratch)?;
        }
        own_uploads.hand_over()
    })?;
    uploads.finish()
}

fn fill_span(
    reader: &BlobReader<'_>,
    range: Range<usize>,
    destination: Destination<'_>,
    is_large_load: bool,
    uploads: &mut UploadBatch<'_>,
    scratch: &mut Scratch,
) -> Result<()> {
    let read = |to: &mut [u8], scratch: &mut Scratch| reader.read_at(range.start, to, scratch);
    match destination {
        Destination::New(bytes, pages) if pages.contains(bytes) => {
            pages.supply(bytes);
            read(bytes, scratch)
        }
        Destination::Host(bytes) if reader.refreshes() => {
            reader.refresh_at(range.start, bytes, scratch)
        }
        Destination::Host(bytes) | Destination::New(bytes, _) if is_large_load => {
            scratch.filling_cold(bytes, read)
        }
        Destination::Host(bytes) | Destination::New(bytes, _) => read(bytes, scratch),
        Destination::Mapped(bytes) => reader.check_mapped(range.start, bytes),
        Destination::Device(view) if range.len() <= STAGING_BYTES && !reader.refreshes() => view
            .upload_with(uploads, range.start, range.len(), |pinned| read(pinned, scratch))
            .map_err(|error| reader.add_location(error)),
        Destination::Device(view) => scratch.with_buffer(range.len(), |bytes, scratch| {
            if reader.refreshes() {
                view.download(range.start, bytes).map_err(|error| reader.add_location(error))?;
            }
            reader.refresh_at(range.start, bytes, scratch)?;
            view.upload(range.start, bytes).map_err(|error| reader.add_location(error))
        }),
    }
}

fn open_all<'a>(blobs: impl Iterator<Item = &'a Named<'a>>) -> Result<Vec<BlobReader<'a>>> {
    blobs.map(|(name, blob)| BlobReader::open(name, blob)).collect()
}

/// Memory with each blob's values: an alias, the file's own pages, or new memory.
pub(crate) fn read_all(blobs: &[Named<'_>]) -> Result<Vec<SyncedMemory>> {
    // Opening a blob checks its size against the file, so that comes before any allocation.
    let readers = open_all(blobs.iter().filter(|(_, blob)| !blob.is_in_memory()))?;
    let mapped: Vec<_> = readers.iter().map(BlobReader::mapped).collect();
    let mut arena = Arena::new(
        readers
            .iter()
            .zip(&mapped)
            .filter(|(_, pages)| pages.is_none())
            .map(|(reader, _)| reader.blob.size()),
    );
    let mut buffers = Vec::with_capacity(readers.len());
    for (reader, pages) in readers.iter().zip(mapped) {
        let size = reader.blob.size();
        let buffer = match pages {
            Some(pages) => Ok(pages),
            // SAFETY: a file's reader is ours, and only writes what it is given. The buffer is
            // dropped unread unless all of it has been filled.
            None if reader.blob.origin().is_some() => unsafe { arena.unwritten(size) },
            None => arena.zeroed(size),
        };
        buffers.push(buffer.map_err(|error| reader.add_location(error))?);
    }
    let touched = readers
        .iter()
        .zip(&buffers)
        .filter(|(reader, buffer)| buffer.is_writable() || reader.blob.settings().verify);
    let bytes = touched.map(|(_, buffer)| buffer.len()).sum();
    let destinations = buffers.iter_mut().map(|buffer| {
        if buffer.is_writable() {
            Destination::New(buffer.bytes_mut(), &arena.pages)
        } else {
            Destination::Mapped(buffer.bytes())
        }
    });
    fill(&readers, destinations, bytes)?;
    let mut buffers = buffers.into_iter();
    let memory_of = |(name, blob): &Named<'_>| match blob.is_in_memory() {
        true => {
            blob.memory().map_err(|error| if name.is_empty() { error } else { error.in_blob(name) })
        }
        false => Ok(SyncedMemory::from_host(buffers.next().expect("one for each reader"))),
    };
    blobs.iter().map(memory_of).collect()
}

/// Reads all of each blob into bytes of its size.
pub(super) fn read_into<'a>(
    blobs: &[Named<'_>],
    to: impl IntoIterator<Item = &'a mut [u8], IntoIter: Send>,
) -> Result<()> {
    let readers = open_all(blobs.iter())?;
    fill(&readers, to.into_iter().map(Destination::Host), total_bytes(blobs))
}

impl LazyBlob {
    /// Reads the values straight into a vector, in row-major order.
    pub(crate) fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        expect_dtype(T::DTYPE, self.dtype()).map_err(|error| self.add_location(error))?;
        // Opening a blob checks its size against the file, so that comes before any allocation.
        drop(BlobReader::open("", self)?);
        let mut values = Vec::new();
        values
            .try_reserve_exact(self.count())
            .map_err(|_| err!(OutOfMemory, "cannot allocate {} bytes", self.size()))?;
        values.resize(self.count(), T::default());
        let blob = Blob::from(values);
        read_into(&[(String::new(), self)], [&mut *blob.untyped_alias().write_only_cpu_data()?])?;
        blob.into_vec()
    }
}

enum View {
    Host(CpuViewMut<'static, u8>),
    Device(GpuViewMut<'static, u8>),
}

pub(crate) enum Sink<'a, 't> {
    Blob(&'a RawBlob),
    Staged(&'a mut Staged<'t>),
}

impl Sink<'_, '_> {
    pub(super) fn footprint(&self) -> Footprint {
        match self {
            Self::Blob(blob) => Footprint::of(blob),
            Self::Staged(staged) => staged.footprint,
        }
    }
}

/// A blob, and the target of its type and shape that it is to fill.
pub(crate) type Pair<'a, 't> = (Named<'a>, Sink<'a, 't>);

/// Fills each target, on the side where it lives. No two may be tied, but they may overlap where
/// their values agree.
pub(crate) fn fill_targets(pairs: Vec<Pair<'_, '_>>) -> Result<()> {
    let mut rounds = Vec::new();
    // These are written one at a time, so they need no rounds.
    let mut staged = Vec::new();
    for round in into_rounds(pairs)? {
        let mut blobs = Vec::new();
        for (source, sink) in round {
            match sink {
                Sink::Blob(blob) => blobs.push((source, blob)),
                Sink::Staged(target) => staged.push((source, target)),
            }
        }
        rounds.push(blobs);
    }
    let readers = rounds.iter().map(|round| open_all(round.iter().map(|(source, _)| source)));
    let readers = readers.collect::<Result<Vec<_>>>()?;
    // Taking a write-only view gives up the old values, so none is taken until all can be.
    for ((name, _), RawBlob { memory, .. }) in rounds.iter().flatten() {
        memory.reserve(memory.lives_on_device()).map_err(|error| error.in_blob(name))?;
    }
    rounds.iter().zip(&readers).try_for_each(|(round, readers)| fill_round(round, readers))?;
    fill_staged(staged)
}

fn fill_round(pairs: &[(Named<'_>, &RawBlob)], readers: &[BlobReader<'_>]) -> Result<()> {
    let mut views = Vec::with_capacity(pairs.len());
    for (((name, _), RawBlob { form, memory, .. }), reader) in pairs.iter().zip(readers) {
        let intent = if reader.refreshes() { Intent::Modify } else { Intent::Overwrite };
        let view = match memory.lives_on_device() {
            true => memory.lend().write_device(form.bytes, None, intent).map(View::Device),
            false => memory.lend().write_host(form.bytes, intent).map(View::Host),
        };
        views.push(view.map_err(|error| error.in_blob(name))?);
    }
    let destinations = views.iter_mut().map(|view| match view {
        View::Host(view) => Destination::Host(view),
        View::Device(view) => Destination::Device(view),
    });
    let bytes = readers.iter().map(|reader| reader.blob.size()).sum();
    fill(readers, destinations, bytes)
}
