//! Opening a lazy blob for reading, whatever is behind it.

use std::ops::Range;
use std::sync::Arc;

use super::lazy::Backing;
use super::{LazyBlob, Reader, Scratch, Wanted, chunk_bytes};
use crate::base::error::{Error, Result};
use crate::base::progress;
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
    Device(GpuView<'static, u8>),
    Stored(Arc<dyn Reader>),
}

impl Access {
    fn open(blob: &LazyBlob) -> Result<Self> {
        match &blob.backing {
            Backing::Memory(_) | Backing::Followed(_) => {
                let memory = blob.memory()?;
                match memory.head() {
                    Head::Uninitialized => memory.expect_current().map(|()| Self::Zeros),
                    Head::AtGpu => memory.read_device(blob.size(), None).map(Self::Device),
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
            Self::Device(view) => view.download(offset, to)?,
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

fn locate(name: &str, blob: &LazyBlob, error: Error) -> Error {
    let error = blob.locate(error);
    if name.is_empty() { error } else { error.in_blob(name) }
}

impl<'a> BlobReader<'a> {
    pub fn open(name: &'a str, blob: &'a LazyBlob) -> Result<Self> {
        Ok(Self {
            name,
            blob,
            access: Access::open(blob).map_err(|error| locate(name, blob, error))?,
        })
    }

    pub fn locate(&self, error: Error) -> Error {
        locate(self.name, self.blob, error)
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
        self.blob.dtype().check_values(values).map_err(|error| self.locate(error))?;
        progress::advance(self.blob.settings().progress.as_ref(), values.len())
    }

    /// Fills `to`. On failure it is zeroed, so that damaged bytes are never seen.
    pub fn read_at(&self, offset: usize, to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        self.access
            .read_at(offset, to, scratch)
            .map_err(|error| self.locate(error))
            .and_then(|()| self.accept(to))
            .inspect_err(|_| to.fill(0))
    }

    /// Whether targets are worth looking at before they are filled.
    pub fn refreshes(&self) -> bool {
        self.blob.settings().held.is_some()
    }

    /// As [`read_at`](Self::read_at), into a target.
    pub fn refresh_at(&self, offset: usize, to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        let (Access::Stored(reader), true) = (&self.access, self.refreshes()) else {
            return self.read_at(offset, to, scratch);
        };
        reader
            .refresh_at(offset, to, scratch)
            .map_err(|error| self.locate(error))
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
            reader.check_mapped(offset, span).map_err(|error| self.locate(error))?;
        }
        self.accept(span)
    }
}
