//! Opening a lazy blob for reading, whatever is behind it.

use std::ops::Range;
use std::sync::Arc;

use super::card::Sums;
use super::lazy::Backing;
use super::{LazyBlob, Reader, Scratch, Wanted, chunk_bytes};
use crate::base::error::{Error, Result};
use crate::base::progress;
use crate::device::{Arriving, ChunkSum, Stream};
use crate::memory::{CpuView, GpuView, Head, HostBuffer};

/// A blob that is open for reading, wherever it is. Errors come with its file and its name.
pub(crate) struct BlobReader<'a> {
    /// Empty when the caller has none to give.
    pub name: &'a str,
    pub blob: &'a LazyBlob,
    access: Access,
}

enum Access {
    Zeros,
    Host(CpuView<'static, u8>),
    /// Copied span by span, so that what is hashed is what is written, whatever its owner does.
    Foreign(CpuView<'static, u8>),
    /// Read span by span, so that saving from a GPU needs no copy of it all on the host.
    Device(GpuView<'static, u8>, Option<Sums>),
    Stored(Arc<dyn Reader>),
}

pub(super) enum Reading<'t> {
    NotBegun(&'t mut [u8]),
    Arriving(Arriving<'t>),
}

impl Access {
    fn open(blob: &LazyBlob) -> Result<Self> {
        match &blob.backing {
            Backing::Memory(_) | Backing::Followed(_) => {
                let memory = blob.memory()?;
                match memory.head() {
                    Head::Uninitialized => memory.expect_current().map(|()| Self::Zeros),
                    Head::AtGpu => {
                        let view = memory.read_device(blob.size(), Some(&memory.stream()?.side()));
                        view.map(|view| Self::Device(view, None))
                    }
                    _ if memory.host_is_foreign() => {
                        memory.read_host(blob.size()).map(Self::Foreign)
                    }
                    _ => memory.read_host(blob.size()).map(Self::Host),
                }
            }
            Backing::Computed(reader) => Ok(Self::Stored(reader.clone())),
            Backing::Stored(source, slot) => source.clone().reader(*slot).map(Self::Stored),
            Backing::Derived(derived) => Ok(Self::Stored((derived.wrap)(derived.input.reader()?))),
        }
    }
}

impl Reader for Access {
    fn read_at(&self, offset: usize, to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        match self {
            _ if to.is_empty() => {}
            Self::Zeros => to.fill(0),
            Self::Host(view) | Self::Foreign(view) => {
                to.copy_from_slice(&view[offset..offset + to.len()])
            }
            Self::Device(view, sums) => {
                view.download(offset, to)?;
                sums.iter().try_for_each(|sums| sums.check(offset, to))?;
            }
            Self::Stored(reader) => reader.read_at(offset, to, scratch)?,
        }
        Ok(())
    }
}

impl LazyBlob {
    /// For a blob that is made of others. It counts no progress, and checks no values.
    pub(crate) fn reader(&self) -> Result<Arc<dyn Reader>> {
        Ok(match Access::open(self)? {
            Access::Stored(reader) => reader,
            in_memory => Arc::new(in_memory),
        })
    }
}

fn add_location(name: &str, blob: &LazyBlob, error: Error) -> Error {
    let error = blob.add_location(error);
    if name.is_empty() { error } else { error.in_blob(name) }
}

impl<'a> BlobReader<'a> {
    pub fn open(name: &'a str, blob: &'a LazyBlob) -> Result<Self> {
        Ok(Self {
            name,
            blob,
            access: Access::open(blob).map_err(|error| add_location(name, blob, error))?,
        })
    }

    /// Has what is read from a GPU checked against what the card found.
    pub(super) fn checked_by(mut self, found: Option<Sums>) -> Self {
        if let Access::Device(_, sums) = &mut self.access {
            *sums = found;
        }
        self
    }

    /// See [`Reader::known_sum`].
    pub fn known_sum(&self, range: &Range<usize>) -> Option<ChunkSum> {
        match &self.access {
            Access::Device(_, sums) => sums.as_ref()?.of(range),
            Access::Stored(reader) => reader.known_sum(range),
            _ => None,
        }
    }

    /// The stream that the values come on, if they are on a GPU.
    pub fn stream(&self) -> Option<&Stream> {
        let Access::Device(view, _) = &self.access else { return None };
        Some(view.stream())
    }

    /// Starts to fill `to`, if that can go on by itself.
    pub(super) fn start_reading<'t>(
        &'t self,
        offset: usize,
        to: &'t mut [u8],
    ) -> Result<Reading<'t>> {
        let Access::Device(view, _) = &self.access else { return Ok(Reading::NotBegun(to)) };
        view.start_download(offset, to)
            .map(Reading::Arriving)
            .map_err(|error| self.add_location(error))
    }

    /// As [`read_at`](Self::read_at), for a read that has been started at this offset.
    pub(super) fn finish_reading<'t>(
        &self,
        offset: usize,
        reading: Reading<'t>,
        scratch: &mut Scratch,
    ) -> Result<&'t [u8]> {
        let values = match reading {
            Reading::NotBegun(to) => return self.read_at(offset, to, scratch).map(|()| &*to),
            Reading::Arriving(arriving) => {
                arriving.wait().map_err(|error| self.add_location(error))?
            }
        };
        if let Access::Device(_, Some(sums)) = &self.access {
            sums.check(offset, values).map_err(|error| self.add_location(error))?;
        }
        self.accept(values).map(|()| &*values)
    }

    pub fn add_location(&self, error: Error) -> Error {
        add_location(self.name, self.blob, error)
    }

    /// All the values, if they are in host memory. Pass what is used to [`BlobReader::accept`].
    pub fn resident(&self) -> Option<&[u8]> {
        match &self.access {
            Access::Host(view) => Some(view),
            _ => None,
        }
    }

    /// The last checks on values that are about to be seen.
    pub fn accept(&self, values: &[u8]) -> Result<()> {
        self.blob.dtype().check_values(values).map_err(|error| self.add_location(error))?;
        progress::advance(self.blob.settings().progress.as_ref(), values.len())
    }

    /// Fills `to`. On failure it is zeroed, so that damaged bytes are never seen.
    pub fn read_at(&self, offset: usize, to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        self.access
            .read_at(offset, to, scratch)
            .map_err(|error| self.add_location(error))
            .and_then(|()| self.accept(to))
            .inspect_err(|_| to.fill(0))
    }

    /// Whether targets are worth looking at before they are filled.
    pub fn refreshes(&self) -> bool {
        self.blob.settings().known.files_in_targets.is_some()
    }

    /// As [`read_at`](Self::read_at), into a target.
    pub fn refresh_at(&self, offset: usize, to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        let (Access::Stored(reader), true) = (&self.access, self.refreshes()) else {
            return self.read_at(offset, to, scratch);
        };
        reader
            .refresh_at(offset, to, scratch)
            .map_err(|error| self.add_location(error))
            .and_then(|()| self.accept(to))
            .inspect_err(|_| to.fill(0))
    }

    pub fn fingerprint(&self, range: Range<usize>) -> Option<u128> {
        let Access::Stored(reader) = &self.access else { return None };
        reader.fingerprint(range)
    }

    pub fn announce(&self, range: Range<usize>, wanted: &mut Wanted) {
        if let Access::Stored(reader) = &self.access {
            reader.announce(range, wanted);
        }
    }

    pub fn span_end(&self, offset: usize) -> usize {
        let preferred = match &self.access {
            Access::Stored(reader) => reader.span_end(offset),
            _ => None,
        };
        preferred.unwrap_or(offset + chunk_bytes(self.blob.dtype())).min(self.blob.size())
    }

    pub fn mapped(&self) -> Option<HostBuffer> {
        match &self.access {
            Access::Stored(reader) => reader.mapped().filter(|pages| {
                pages.start().addr().get().is_multiple_of(self.blob.dtype().word_bytes())
            }),
            _ => None,
        }
    }

    pub fn check_mapped(&self, offset: usize, span: &[u8]) -> Result<()> {
        if let Access::Stored(reader) = &self.access {
            reader.check_mapped(offset, span).map_err(|error| self.add_location(error))?;
        }
        self.accept(span)
    }
}
