//! A blob in a state tree.

use std::fmt;
use std::sync::Arc;

use super::source::{LoneSource, ReadSettings};
use super::{Origin, Reader, Source, read_all};
use crate::base::error::{Error, Result, ensure};
use crate::blob::{AnyBlob, Blob, Link};
use crate::memory::SyncedMemory;
use crate::types::dtype::DType;
use crate::types::element::Contents;
use crate::types::shape::{Dims, Form};

/// A reference to a blob's values, in memory or in a file. Its type and shape are at hand;
/// its values are read on request. Clones refer to the same values.
#[derive(Clone)]
pub struct LazyBlob {
    pub(crate) form: Form,
    pub(crate) version: Option<i64>,
    pub(crate) strides: Option<Arc<Dims>>,
    /// See [`steady`](Self::steady).
    pub(super) is_steady: bool,
    pub(super) backing: Backing,
}

pub(super) enum Backing {
    Memory(SyncedMemory),
    /// A user's blob, whose memory and version may change.
    Followed(Arc<Link>),
    /// A user's function, whose values may change.
    Computed(Arc<dyn Reader>),
    Stored(Arc<dyn Source>, usize),
    Derived(Arc<Derived>),
}

/// A cast or a slice. Its input lies in the open, so that a snapshot can replace it.
pub(super) struct Derived {
    pub input: LazyBlob,
    pub wrap: Arc<Wrap>,
}

type Wrap = dyn Fn(Arc<dyn Reader>) -> Arc<dyn Reader> + Send + Sync;

impl Clone for Backing {
    fn clone(&self) -> Self {
        match self {
            Self::Memory(memory) => Self::Memory(memory.alias()),
            Self::Stored(source, slot) => Self::Stored(source.clone(), *slot),
            Self::Followed(link) => Self::Followed(link.clone()),
            Self::Computed(reader) => Self::Computed(reader.clone()),
            Self::Derived(derived) => Self::Derived(derived.clone()),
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
        Self { version, ..Self::new(form, Backing::Stored(source, slot)) }
    }

    pub(super) fn new(form: Form, backing: Backing) -> Self {
        Self { form, version: None, strides: None, is_steady: false, backing }
    }

    /// A blob of a foreign file.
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
        match &self.underlying().backing {
            Backing::Followed(link) => link.now().version,
            _ => self.version,
        }
    }

    /// Whether the two are the same storage, and so are saved once and loaded as aliases.
    pub fn is_tied_to(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }

    /// A number that is the same for [tied](Self::is_tied_to) blobs, and different for all
    /// others, for as long as they live.
    pub fn storage_id(&self) -> u128 {
        crate::base::hash::hash(bytemuck::bytes_of(&self.identity()))
    }

    /// Reads and verifies the values. A blob that is in memory gives an alias.
    /// It fails as [reading](crate::ErrorKind#reading) does.
    pub fn read(&self) -> Result<AnyBlob> {
        let memory = read_all(&[(String::new(), self)])?.pop().expect("one for each blob");
        Ok(AnyBlob::from_parts(self.form.clone(), self.version(), memory))
    }

    /// A blob whose values `wrap` makes from this one's. Errors have this one's file and name.
    pub(crate) fn derive(
        &self,
        form: Form,
        wrap: impl Fn(Arc<dyn Reader>) -> Arc<dyn Reader> + Send + Sync + 'static,
    ) -> Self {
        let derived = Derived { input: self.clone(), wrap: Arc::new(wrap) };
        Self { version: self.version, ..Self::new(form, Backing::Derived(Arc::new(derived))) }
    }

    /// What `derived` makes of its own input, made of this blob. The two stay tied for as long as
    /// their inputs are.
    pub(crate) fn derive_like(&self, derived: &Self, form: Form) -> Self {
        let Backing::Derived(model) = &derived.backing else { unreachable!("it is derived") };
        let derived = Derived { input: self.clone(), wrap: model.wrap.clone() };
        Self { form, ..self.with_backing(Backing::Derived(Arc::new(derived))) }
    }

    /// The blob that this one is derived from in the end, or else itself.
    pub(super) fn underlying(&self) -> &Self {
        match &self.backing {
            Backing::Derived(derived) => derived.input.underlying(),
            _ => self,
        }
    }

    /// Whether it is only a part of the blob that it is derived from.
    pub(super) fn is_box(&self) -> bool {
        self.count() < self.underlying().count()
    }

    /// Its position among the storages of its file.
    pub(crate) fn slot(&self) -> Option<usize> {
        match self.backing {
            Backing::Stored(_, slot) => Some(slot),
            _ => None,
        }
    }

    /// Aliases whose sizes differ, after one of them shrank, count as separate storages.
    pub(crate) fn identity(&self) -> [usize; 4] {
        let (owner, slot) = match &self.backing {
            Backing::Memory(memory) => (memory.identity(), 0),
            Backing::Stored(source, slot) => (Arc::as_ptr(source).addr(), *slot),
            Backing::Followed(link) => (link.now().memory.identity(), 0),
            Backing::Computed(reader) => (Arc::as_ptr(reader).addr(), 0),
            Backing::Derived(derived) => {
                (Arc::as_ptr(&derived.wrap).addr(), derived.input.storage_id() as usize)
            }
        };
        [owner, slot, self.form.bytes, self.form.dtype as usize]
    }

    /// This blob's shape, version and strides over other values.
    pub(super) fn with_backing(&self, backing: Backing) -> Self {
        Self {
            form: self.form.clone(),
            version: self.version(),
            strides: self.strides.clone(),
            is_steady: self.is_steady,
            backing,
        }
    }

    pub(crate) fn in_memory(&self, memory: SyncedMemory) -> Self {
        self.with_backing(Backing::Memory(memory))
    }

    /// The same storage under another shape of its count.
    pub(crate) fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        let backing = match self.is_in_memory() {
            true => Backing::Memory(self.memory()?),
            false => self.backing.clone(),
        };
        Ok(Self { version: self.version(), ..Self::new(Form::new(self.dtype(), shape)?, backing) })
    }

    /// Whether the values lie as they are in a `SyncedMemory`.
    pub(super) fn is_in_memory(&self) -> bool {
        matches!(self.backing, Backing::Memory(_) | Backing::Followed(_))
    }

    /// That memory, as of now.
    pub(super) fn memory(&self) -> Result<SyncedMemory> {
        match &self.backing {
            Backing::Memory(memory) => Ok(memory.alias()),
            Backing::Followed(link) => {
                let now = link.now();
                ensure!(
                    now.form == self.form,
                    Mismatch,
                    "the blob was {} when it was put in the state, and is {} now; put it in again",
                    self.form,
                    now.form
                );
                Ok(now.memory.alias())
            }
            _ => unreachable!("it is in memory"),
        }
    }

    /// The blob's memory as it is now, whatever becomes of the blob.
    pub(crate) fn detached<T: Contents>(blob: &Blob<T>) -> Self {
        let backing = Backing::Memory(blob.raw.memory.alias());
        Self { version: blob.version(), ..Self::new(blob.raw.form.clone(), backing) }
    }

    /// The file that the values come from in the end, and their position there.
    fn source(&self) -> Option<(&dyn Source, usize)> {
        match &self.underlying().backing {
            Backing::Stored(source, slot) => Some((&**source, *slot)),
            _ => None,
        }
    }

    pub(crate) fn origin(&self) -> Option<&Arc<Origin>> {
        self.source().map(|(source, _)| source.origin())
    }

    pub(crate) fn settings(&self) -> &ReadSettings {
        self.origin().map_or(&ReadSettings::DEFAULT, |origin| &origin.settings)
    }

    /// Adds to an error the file that this blob is in, and its name there.
    pub(crate) fn add_location(&self, error: Error) -> Error {
        let Some((source, slot)) = self.source() else { return error };
        let error = source.origin().add_location(error);
        match source.name(slot) {
            name if name.is_empty() => error,
            name => error.in_blob(&name),
        }
    }
}

impl<T: Contents> From<&Blob<T>> for LazyBlob {
    /// It [follows](Blob#blobs-stay-attached) the blob.
    fn from(blob: &Blob<T>) -> Self {
        Self::new(blob.raw.form.clone(), Backing::Followed(blob.raw.link()))
    }
}

impl fmt::Debug for LazyBlob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "LazyBlob({})", self.form)
    }
}
