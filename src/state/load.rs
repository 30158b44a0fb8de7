//! Reading blobs into new memory, or into blobs that exist.

use std::collections::{HashMap, HashSet};

use super::lazy::Backing;
use super::stream::batches;
use super::{
    BlobReader, FromValue, LazyBlob, Named, Scratch, State, distinct, first_difference, total_bytes,
};
use crate::blob::{Blob, RawBlob};
use crate::device::STAGING_BYTES;
use crate::element::Contents;
use crate::error::{ErrorKind, Result, err};
use crate::memory::{Arena, CpuViewMut, GpuViewMut, Intent, SyncedMemory};
use crate::parallel;

/// A blob of any type that a load may fill. `&mut Blob<T>` converts into one.
#[derive(Debug)]
pub struct Target<'a>(&'a mut RawBlob);

impl<'a, T: Contents> From<&'a mut Blob<T>> for Target<'a> {
    fn from(blob: &'a mut Blob<T>) -> Self {
        Self(&mut blob.raw)
    }
}

/// The names that [`State::load_matching`] could not pair up.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadReport {
    /// Targets that the state has no value for. They are unchanged.
    pub missing: Vec<String>,
    /// Blobs of the state that went into no target.
    pub unused: Vec<String>,
}

enum Destination<'a> {
    Host(&'a mut [u8]),
    Device(&'a GpuViewMut<'a, u8>),
    /// The values are there already, and only need checking.
    Mapped(&'a [u8]),
}

/// Moves each blob to its destination. A span is checked by the thread that read it, while it is
/// still in that core's cache.
fn fill<'a>(
    threads: usize,
    work: impl Iterator<Item = (&'a BlobReader<'a>, Destination<'a>)> + Send,
) -> Result<()> {
    let spans = work.flat_map(|(reader, mut rest)| {
        let mut start = 0;
        std::iter::from_fn(move || {
            let range = (start < reader.blob.size()).then(|| start..reader.span_end(start))?;
            start = range.end;
            let part = match &mut rest {
                Destination::Host(bytes) => Destination::Host(bytes.split_off_mut(..range.len())?),
                Destination::Device(view) => Destination::Device(view),
                Destination::Mapped(bytes) => Destination::Mapped(&bytes[range.clone()]),
            };
            Some((reader, range, part))
        })
    });
    parallel::for_each(
        threads,
        batches(spans, |(_, range, _)| range.len()),
        |batch, scratch: &mut Scratch| {
            batch.into_iter().try_for_each(|(reader, range, part)| match part {
                Destination::Host(bytes) => reader.read_at(range.start, bytes, scratch),
                Destination::Mapped(bytes) => reader.check_mapped(range.start, bytes),
                Destination::Device(view) if range.len() <= STAGING_BYTES => view
                    .upload_with(range.start, range.len(), |pinned| {
                        reader.read_at(range.start, pinned, scratch)
                    })
                    .map_err(|error| reader.locate(error)),
                Destination::Device(view) => scratch.with_buffer(range.len(), |bytes, scratch| {
                    reader.read_at(range.start, bytes, scratch)?;
                    view.upload(range.start, bytes).map_err(|error| reader.locate(error))
                }),
            })
        },
    )
}

fn open_all<'a>(blobs: impl Iterator<Item = &'a Named<'a>>) -> Result<Vec<BlobReader<'a>>> {
    blobs.map(|(name, blob)| BlobReader::open(name, blob)).collect()
}

/// The threads for reading or checking `bytes` of these blobs.
fn load_threads(blobs: &[Named<'_>], bytes: usize) -> usize {
    let requested = blobs.iter().map(|(_, blob)| blob.settings().threads).max();
    parallel::threads_for(requested.unwrap_or(0), bytes)
}

/// Memory with each blob's values: an alias, the file's own pages, or new memory.
pub(super) fn read_all(blobs: &[Named<'_>]) -> Result<Vec<SyncedMemory>> {
    // Opening a blob checks its size against the file, so that comes before any allocation.
    let readers = open_all(blobs.iter().filter(|(_, blob)| blob.origin().is_some()))?;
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
        buffers.push(
            pages
                .map_or_else(|| arena.zeroed(reader.blob.size()), Ok)
                .map_err(|error| reader.locate(error))?,
        );
    }
    let touched = readers
        .iter()
        .zip(&buffers)
        .filter(|(reader, buffer)| buffer.is_writable() || reader.blob.settings().verify);
    let threads = load_threads(blobs, touched.map(|(_, buffer)| buffer.len()).sum());
    let destinations = buffers.iter_mut().map(|buffer| {
        if buffer.is_writable() {
            Destination::Host(buffer.bytes_mut())
        } else {
            Destination::Mapped(buffer.bytes())
        }
    });
    fill(threads, readers.iter().zip(destinations))?;
    let mut buffers = buffers.into_iter();
    let memory_of = |(_, blob): &Named<'_>| match &blob.backing {
        Backing::Memory(memory) => memory.alias(),
        Backing::Stored(..) => {
            SyncedMemory::from_host(buffers.next().expect("one for each reader"))
        }
    };
    Ok(blobs.iter().map(memory_of).collect())
}

enum View {
    Host(CpuViewMut<'static, u8>),
    Device(GpuViewMut<'static, u8>),
}

fn listed(names: &[String]) -> String {
    let shown: Vec<_> = names.iter().take(5).map(|name| format!("\"{name}\"")).collect();
    let more = if names.len() > shown.len() {
        format!(" and {} more", names.len() - shown.len())
    } else {
        String::new()
    };
    shown.join(", ") + &more
}

impl State {
    /// Reads every blob into memory, in parallel, and returns the same tree over that memory.
    /// Tied blobs come back as aliases.
    ///
    /// Small blobs share allocations of up to 32 MiB, each of which is freed with its last blob.
    pub fn load(&self) -> Result<State> {
        let blobs = self.blobs();
        let references: Vec<_> = blobs.iter().map(|(_, blob)| *blob).collect();
        let (storages, ties) = distinct(blobs);
        let memories = read_all(&storages)?;
        Ok(self.with_blobs(
            references
                .iter()
                .zip(ties)
                .map(|(blob, storage)| blob.in_memory(memories[storage].alias())),
        ))
    }

    /// Fills blobs that you already have, by flat name, and sets their versions.
    ///
    /// Every target must be in the state with its type and shape, and every blob of the state
    /// must have a target; that is checked before anything is written. A target that lives on
    /// a GPU is filled there. Running out of memory changes no target. If a read or a copy fails,
    /// the targets hold a mixture of values that they had before, new ones and zeros, but from a
    /// `.pblob` file never a damaged one.
    ///
    /// ```
    /// # use parablob::{Blob, State, Target};
    /// # let mut saved = State::new();
    /// # saved.insert("weight", Blob::from(vec![1.0f32, 2.0]))?;
    /// # saved.insert("seen", Blob::from(vec![7i64]))?;
    /// let (mut weight, mut seen) = (Blob::<f32>::zeros([2])?, Blob::<i64>::zeros([1])?);
    /// saved.load_into([("weight", Target::from(&mut weight)), ("seen", Target::from(&mut seen))])?;
    /// assert_eq!(seen.to_vec()?, [7]);
    /// # Ok::<(), parablob::Error>(())
    /// ```
    pub fn load_into<'t>(
        &self,
        targets: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Target<'t>>)>,
    ) -> Result<()> {
        self.load_targets(
            targets
                .into_iter()
                .map(|(name, target)| (name.as_ref().to_owned(), target.into()))
                .collect(),
            true,
        )
        .map(drop)
    }

    /// As [`load_into`](Self::load_into), but names that only one side has are reported and
    /// passed over. A wrong type or shape is still an error.
    pub fn load_matching<'t>(
        &self,
        targets: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Target<'t>>)>,
    ) -> Result<LoadReport> {
        self.load_targets(
            targets
                .into_iter()
                .map(|(name, target)| (name.as_ref().to_owned(), target.into()))
                .collect(),
            false,
        )
    }

    fn load_targets(&self, targets: Vec<(String, Target<'_>)>, strict: bool) -> Result<LoadReport> {
        let mut report = LoadReport::default();
        let mut pairs = Vec::with_capacity(targets.len());
        for (name, Target(target)) in targets {
            match self.value(&name).and_then(LazyBlob::from_value) {
                Ok(blob) => {
                    target
                        .form
                        .expect_same(&blob.form)
                        .map_err(|error| blob.locate(error).in_blob(&name))?;
                    pairs.push((name, blob, target));
                }
                Err(error) if error.kind() == ErrorKind::Missing => report.missing.push(name),
                Err(error) => return Err(error.in_blob(&name)),
            }
        }
        // A second name for a storage that is loaded anyway is not left out.
        let used: HashSet<_> = pairs.iter().map(|(_, blob, _)| blob.identity()).collect();
        let all = self.blobs();
        report.unused = all
            .iter()
            .filter(|(_, blob)| !used.contains(&blob.identity()))
            .map(|(name, _)| name.clone())
            .collect();
        if strict && report != LoadReport::default() {
            let parts = [
                ("missing from the state", &report.missing),
                ("in the state but not loaded", &report.unused),
            ];
            let parts: Vec<_> = parts
                .iter()
                .filter(|(_, names)| !names.is_empty())
                .map(|(what, names)| format!("{what}: {}", listed(names)))
                .collect();
            let error = err!(Mismatch, "{}", parts.join("; "));
            return Err(match all.first().and_then(|(_, blob)| blob.origin()) {
                Some(origin) => origin.locate(error),
                None => error,
            });
        }
        fill_targets(&pairs)?;
        pairs.into_iter().for_each(|(_, blob, target)| target.version = blob.version);
        Ok(report)
    }
}

fn fill_targets(pairs: &[(String, LazyBlob, &mut RawBlob)]) -> Result<()> {
    let mut sources = Vec::<Named<'_>>::new();
    let mut targets = Vec::new();
    let mut first_of_memory = HashMap::<_, usize>::new();
    for (name, blob, target) in pairs {
        let source = (name.clone(), blob);
        if matches!(&blob.backing, Backing::Memory(memory) if memory.identity() == target.memory.identity())
        {
            continue;
        }
        let Some(&first) = first_of_memory.get(&target.memory.identity()) else {
            first_of_memory.insert(target.memory.identity(), sources.len());
            sources.push(source);
            targets.push(target);
            continue;
        };
        // Flat formats hold tied weights once for each name. Unequal ones cannot both be loaded.
        let first = &sources[first];
        if !blob.is_tied_to(first.1)
            && (blob.size() != first.1.size() || first_difference(first, &source)?.is_some())
        {
            return Err(blob
                .locate(err!(
                    Mismatch,
                    "its target is tied to that of \"{}\", whose saved values differ",
                    first.0
                ))
                .in_blob(name));
        }
    }
    let readers = open_all(sources.iter())?;
    // Taking a write-only view gives up the old values, so none is taken until all can be.
    for ((name, _), target) in sources.iter().zip(&targets) {
        target
            .memory
            .reserve(target.memory.lives_on_device())
            .map_err(|error| error.in_blob(name))?;
    }
    let mut views = Vec::with_capacity(targets.len());
    for ((name, _), target) in sources.iter().zip(targets) {
        let RawBlob { form, memory, .. } = &**target;
        let view = match memory.lives_on_device() {
            true => memory.write_device(form.bytes, None, Intent::Overwrite).map(View::Device),
            false => memory.write_host(form.bytes, Intent::Overwrite).map(View::Host),
        };
        views.push(view.map_err(|error| error.in_blob(name))?);
    }
    let destinations = views.iter_mut().map(|view| match view {
        View::Host(view) => Destination::Host(view),
        View::Device(view) => Destination::Device(view),
    });
    fill(load_threads(&sources, total_bytes(&sources)), readers.iter().zip(destinations))
}
