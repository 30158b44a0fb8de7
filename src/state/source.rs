//! The one road by which every kind of file gives up its values.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;

use super::LazyBlob;
use super::lazy::Backing;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::limits::Limits;
use crate::memory::{CpuView, GpuView, Head, HostBuffer, resize_buffer};
use crate::progress::{self, Progress};

/// The size of the chunks that we write, and of the spans that we work in.
pub(crate) fn chunk_bytes(dtype: DType) -> usize {
    if dtype.bits() == 6 { 3 << 18 } else { 1 << 20 }
}

#[derive(Clone, Debug)]
pub(crate) struct ReadSettings {
    pub verify: bool,
    pub threads: usize,
    pub limits: Limits,
    pub progress: Option<Progress>,
}

impl ReadSettings {
    pub const DEFAULT: Self =
        Self { verify: true, threads: 0, limits: Limits::DEFAULT, progress: None };
}

impl Default for ReadSettings {
    fn default() -> Self {
        Self::DEFAULT
    }
}

/// Where blobs come from, and how the user asked for them to be read.
#[derive(Default)]
pub(crate) struct Origin {
    pub path: Option<PathBuf>,
    pub settings: ReadSettings,
}

impl Origin {
    pub fn new(path: impl Into<PathBuf>, settings: &ReadSettings) -> Arc<Self> {
        Arc::new(Self { path: Some(path.into()), settings: settings.clone() })
    }

    pub fn locate(&self, error: Error) -> Error {
        match &self.path {
            Some(path) => error.in_file(path),
            None => error,
        }
    }
}

/// Numbered storages. A file of many blobs is one source, so opening it costs little for each.
pub(crate) trait Source: Send + Sync {
    fn origin(&self) -> &Arc<Origin>;
    /// Needed only for errors.
    fn name(&self, slot: usize) -> String;
    fn reader(self: Arc<Self>, slot: usize) -> Result<Arc<dyn Reader>>;
}

/// One storage, as little-endian bytes in row-major order.
pub(crate) trait Reader: Send + Sync {
    /// Fills `to`, whose ends lie between elements. Checks whatever the format lets it check.
    fn read_at(&self, offset: usize, to: &mut [u8], scratch: &mut Scratch) -> Result<()>;

    /// Checks a checksum that covers all the values, before only a part of them is read.
    /// Without this call, it is checked by the read that completes a pass over them.
    fn check_whole(&self) -> Result<()> {
        Ok(())
    }

    /// Where a read from `offset` should end to waste no work, if that matters.
    fn span_end(&self, _offset: usize) -> Option<usize> {
        None
    }

    /// The file's own pages, unchecked, if it is mapped and holds the values as they are.
    fn mapped(&self) -> Option<HostBuffer> {
        None
    }

    /// Checks one span of [`Reader::mapped`].
    fn check_mapped(&self, _offset: usize, _span: &[u8]) -> Result<()> {
        Ok(())
    }
}

pub(super) struct LoneSource {
    pub origin: Arc<Origin>,
    pub name: String,
    pub reader: Arc<dyn Reader>,
}

impl Source for LoneSource {
    fn origin(&self) -> &Arc<Origin> {
        &self.origin
    }

    fn name(&self, _: usize) -> String {
        self.name.clone()
    }

    fn reader(self: Arc<Self>, _: usize) -> Result<Arc<dyn Reader>> {
        Ok(self.reader.clone())
    }
}

pub(super) struct Derived<F> {
    pub inner: LazyBlob,
    pub origin: Arc<Origin>,
    pub wrap: F,
}

impl<F: Fn(Arc<dyn Reader>) -> Arc<dyn Reader> + Send + Sync> Source for Derived<F> {
    fn origin(&self) -> &Arc<Origin> {
        &self.origin
    }

    fn name(&self, _: usize) -> String {
        match &self.inner.backing {
            Backing::Stored(source, slot) => source.name(*slot),
            Backing::Memory(_) => String::new(),
        }
    }

    fn reader(self: Arc<Self>, _: usize) -> Result<Arc<dyn Reader>> {
        Ok((self.wrap)(match Access::open(&self.inner)? {
            Access::Stored(reader) => reader,
            in_memory => Arc::new(in_memory),
        }))
    }
}

/// One thread's buffers, for the length of one operation.
#[derive(Default)]
pub(crate) struct Scratch {
    spare: Vec<Vec<u8>>,
    /// Decoded chunks of which only a part was wanted, the latest first.
    chunks: VecDeque<([usize; 4], Vec<u8>)>,
    /// The file, offset and bytes of the last read-ahead.
    pub block: (usize, usize, Vec<u8>),
}

impl Scratch {
    /// Lends a buffer of `len` bytes, with any contents.
    pub fn with_buffer<R>(
        &mut self,
        len: usize,
        work: impl FnOnce(&mut [u8], &mut Self) -> Result<R>,
    ) -> Result<R> {
        let mut buffer = self.spare.pop().unwrap_or_default();
        let result = resize_buffer(&mut buffer, len).and_then(|bytes| work(bytes, self));
        self.spare.push(buffer);
        result
    }

    /// The `len` bytes that `fill` gives for `key`, which are kept among the last `keep` such.
    pub fn cached(
        &mut self,
        key: [usize; 4],
        len: usize,
        keep: usize,
        fill: impl FnOnce(&mut [u8], &mut Self) -> Result<()>,
    ) -> Result<&[u8]> {
        let entry = match self.chunks.iter().position(|(held, _)| *held == key) {
            Some(at) => self.chunks.remove(at).expect("it was just found"),
            None => {
                let oldest = if self.chunks.len() >= keep { self.chunks.pop_back() } else { None };
                let (_, mut buffer) = oldest.unwrap_or_default();
                fill(resize_buffer(&mut buffer, len)?, self)?;
                (key, buffer)
            }
        };
        self.chunks.push_front(entry);
        Ok(&self.chunks[0].1[..len])
    }
}

/// A blob that is open for reading, wherever it is. Errors come with its file and its name.
pub(crate) struct BlobReader<'a> {
    /// Empty when the caller has none to give.
    name: &'a str,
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
            Backing::Memory(memory) => match memory.head() {
                Head::Uninitialized => Ok(Self::Zeros),
                Head::AtGpu => memory.read_device(blob.size(), None).map(Self::Device),
                _ if memory.host_is_foreign() => memory.read_host(blob.size()).map(Self::Foreign),
                _ => memory.read_host(blob.size()).map(Self::Host),
            },
            Backing::Stored(source, slot) => source.clone().reader(*slot).map(Self::Stored),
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
