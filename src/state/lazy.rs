//! A blob in a state tree.

use std::fmt;
use std::sync::Arc;

use super::source::{Derived, LoneSource, ReadSettings};
use super::{Origin, Reader, Source, load};
use crate::blob::{AnyBlob, Blob};
use crate::dtype::DType;
use crate::element::Contents;
use crate::error::{Error, Result};
use crate::memory::{BufferPool, SyncedMemory};
use crate::shape::Form;

/// A reference to a blob's values, in memory or in a file. Its type and shape are at hand;
/// its values are read on request. Clones refer to the same values.
#[derive(Clone)]
pub struct LazyBlob {
    pub(crate) form: Form,
    pub(crate) version: Option<i64>,
    pub(super) backing: Backing,
}

pub(super) enum Backing {
    Memory(SyncedMemory),
    Stored(Arc<dyn Source>, usize),
}

impl Clone for Backing {
    fn clone(&self) -> Self {
        match self {
            Self::Memory(memory) => Self::Memory(memory.alias()),
            Self::Stored(source, slot) => Self::Stored(source.clone(), *slot),
        }
    }
}

impl LazyBlob {
    pub(crate) fn stored(
        form: Form,
        version: Option<i64>,
        source: Arc<dyn Source>,
        slot: usize,
    ) -> Self {
        Self { form, version, backing: Backing::Stored(source, slot) }
    }

    /// A blob of a foreign file, or one computed from another.
    pub(crate) fn from_reader(
        form: Form,
        origin: &Arc<Origin>,
        name: &str,
        reader: Arc<dyn Reader>,
    ) -> Self {
        let source = LoneSource { origin: origin.clone(), name: name.to_owned(), reader };
        Self::stored(form, None, Arc::new(source), 0)
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.form.dtype
    }

    /// The length of each axis, in elements.
    pub fn shape(&self) -> &[usize] {
        &self.form.dims
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.form.count()
    }

    /// The size of the elements in bytes, uncompressed.
    pub fn size(&self) -> usize {
        self.form.bytes
    }

    /// The blob's [version](Blob::version).
    pub fn version(&self) -> Option<i64> {
        self.version
    }

    /// Whether the two are the same storage, and so are saved once and loaded as aliases.
    pub fn is_tied_to(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }

    /// A number that is the same for [tied](Self::is_tied_to) blobs, and different for all
    /// others, for as long as they live.
    pub fn storage_id(&self) -> u128 {
        crate::hash::hash(bytemuck::bytes_of(&self.identity()))
    }

    /// Reads and verifies the values. A blob that is in memory gives an alias.
    pub fn read(&self) -> Result<AnyBlob> {
        let memory = load::read_all(&[(String::new(), self)])?.pop().expect("one for each blob");
        Ok(AnyBlob::from_parts(self.form.clone(), self.version, memory))
    }

    /// A blob whose values `wrap` makes from this one's. Errors have this one's file and name.
    pub(crate) fn derive(
        &self,
        form: Form,
        wrap: impl Fn(Arc<dyn Reader>) -> Arc<dyn Reader> + Send + Sync + 'static,
    ) -> Self {
        let origin = self.origin().cloned().unwrap_or_default();
        Self::stored(form, self.version, Arc::new(Derived { inner: self.clone(), origin, wrap }), 0)
    }

    /// Its position among the storages of its file.
    pub(crate) fn slot(&self) -> Option<usize> {
        match self.backing {
            Backing::Memory(_) => None,
            Backing::Stored(_, slot) => Some(slot),
        }
    }

    /// Aliases whose sizes differ, after one of them shrank, count as separate storages.
    pub(crate) fn identity(&self) -> [usize; 4] {
        let (owner, slot) = match &self.backing {
            Backing::Memory(memory) => (memory.identity(), 0),
            Backing::Stored(source, slot) => (Arc::as_ptr(source).addr(), *slot),
        };
        [owner, slot, self.form.bytes, self.form.dtype as usize]
    }

    /// This blob's shape and version over the values of `storage`.
    pub(crate) fn over(&self, storage: &Self) -> Self {
        Self { form: self.form.clone(), version: self.version, backing: storage.backing.clone() }
    }

    pub(super) fn in_memory(&self, memory: SyncedMemory) -> Self {
        Self { form: self.form.clone(), version: self.version, backing: Backing::Memory(memory) }
    }

    /// The memory that a snapshot would hold.
    pub(crate) fn memory_size(&self) -> Option<usize> {
        match &self.backing {
            Backing::Memory(memory) => Some(memory.size()),
            Backing::Stored(..) => None,
        }
    }

    /// A reference whose values stay as they are now.
    pub(crate) fn snapshot(&self, pool: &Arc<BufferPool>) -> Result<Self> {
        match &self.backing {
            Backing::Memory(memory) => Ok(self.in_memory(memory.snapshot(Some(pool))?)),
            Backing::Stored(..) => Ok(self.clone()),
        }
    }

    pub(crate) fn origin(&self) -> Option<&Arc<Origin>> {
        match &self.backing {
            Backing::Memory(_) => None,
            Backing::Stored(source, _) => Some(source.origin()),
        }
    }

    pub(crate) fn settings(&self) -> &ReadSettings {
        self.origin().map_or(&ReadSettings::DEFAULT, |origin| &origin.settings)
    }

    /// Adds to an error the file that this blob is in, and its name there.
    pub(crate) fn locate(&self, error: Error) -> Error {
        match &self.backing {
            Backing::Memory(_) => error,
            Backing::Stored(source, slot) => {
                match (source.origin().locate(error), source.name(*slot)) {
                    (error, name) if name.is_empty() => error,
                    (error, name) => error.in_blob(&name),
                }
            }
        }
    }
}

impl<T: Contents> From<&Blob<T>> for LazyBlob {
    fn from(blob: &Blob<T>) -> Self {
        Self {
            form: blob.raw.form.clone(),
            version: blob.version(),
            backing: Backing::Memory(blob.raw.memory.alias()),
        }
    }
}

impl fmt::Debug for LazyBlob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "LazyBlob({})", self.form)
    }
}
