//! The one road by which every kind of file gives up its values.

use std::collections::HashSet;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use super::{Findings, Scratch, Wanted};
use crate::base::error::{Error, Result};
use crate::base::limits::Limits;
use crate::base::progress::Progress;
use crate::device::ChunkSum;
use crate::memory::HostBuffer;
use crate::types::dtype::DType;

/// The size of the chunks that we write, and of the spans that we work in.
pub(crate) fn chunk_bytes(dtype: DType) -> usize {
    if dtype.bits() == 6 { 3 << 18 } else { 1 << 20 }
}

/// The user's promise that no file changes while it is mapped.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MayMap(());

impl MayMap {
    /// # Safety
    /// No file that is opened with this may be changed or truncated while it, or a blob from it,
    /// lives.
    pub unsafe fn new() -> Self {
        Self(())
    }
}

#[derive(Clone, Debug)]
pub(crate) struct ReadSettings {
    pub map: Option<MayMap>,
    pub verify: bool,
    pub threads: usize,
    pub limits: Limits,
    pub progress: Option<Progress>,
    pub known: Known,
}

/// What earlier reads have learnt. It only spares work: a read gives the same values without it.
#[derive(Clone, Debug)]
pub(crate) struct Known {
    /// The chunks that have been checked, for reads of several files that share chunks.
    pub findings: Option<Arc<Findings>>,
    /// The files from which the targets were last filled, if this read fills them again.
    pub files_in_targets: Option<Arc<HashSet<String>>>,
}

impl ReadSettings {
    pub const DEFAULT: Self = Self {
        map: None,
        verify: true,
        threads: 0,
        limits: Limits::DEFAULT,
        progress: None,
        known: Known { findings: None, files_in_targets: None },
    };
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

    pub fn add_location(&self, error: Error) -> Error {
        match &self.path {
            Some(path) => error.in_file(path),
            None => error,
        }
    }
}

/// Numbered storages whose values never change, so that a snapshot need not copy them.
/// A file of many blobs is one source, so opening it costs little for each.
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

    /// As `read_at`, when `to` may hold these values already, or an earlier step's. Whatever it
    /// holds, the outcome is the same.
    fn refresh_at(&self, offset: usize, to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        self.read_at(offset, to, scratch)
    }

    /// A number that only ranges with the same bytes have, if one is known without reading them.
    fn fingerprint(&self, _range: Range<usize>) -> Option<u128> {
        None
    }

    /// The hash and the counts of a range that is one chunk, if a GPU has found them. A read of
    /// the range then gives values with that hash, or fails.
    fn known_sum(&self, _range: &Range<usize>) -> Option<ChunkSum> {
        None
    }

    /// Says which bytes of which files a read of this range will need.
    fn announce(&self, _range: Range<usize>, _wanted: &mut Wanted) {}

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
