//! `Blob<T>`: a type, a shape and a version over a `SyncedMemory`.

mod arithmetic;
mod convert;
#[cfg(feature = "cudarc")]
pub(crate) mod cudarc;
mod foreign;
#[cfg(test)]
mod gpu_tests;
mod link;
#[cfg(feature = "ndarray")]
mod ndarray;
mod proto;
mod sums;
#[cfg(test)]
mod tests;
mod views;

use std::fmt;
use std::marker::PhantomData;

pub(crate) use arithmetic::expect_addable;
use link::Followers;
pub(crate) use link::Link;
pub use proto::BlobProto;
pub(crate) use proto::ProtoFields;
pub(crate) use sums::Accumulator;

use crate::base::error::{Result, ensure};
use crate::memory::{Head, SyncedMemory};
use crate::types::dtype::DType;
use crate::types::element::{Contents, Element, Untyped};
use crate::types::shape::Form;

/// A row-major array of `T` that moves between the host and a GPU only when it has to.
///
/// The values are reached through views, such as [`cpu_data`](Self::cpu_data) and
/// [`mutable_gpu_data`](Self::mutable_gpu_data). A blob with no axes is a scalar; the default
/// blob has the shape `[0]`.
///
/// ```
/// use parablob::Blob;
///
/// let mut weights = Blob::<f32>::zeros([2, 3])?; // allocates nothing yet
/// weights.mutable_cpu_data()?.fill(0.5);
///
/// let mut tied = Blob::<f32>::zeros([6])?;
/// tied.share_data(&weights)?;
/// tied.mutable_cpu_data()?[0] = 1.5;
/// assert_eq!(weights.sum()?, 4.0);
/// # Ok::<(), parablob::Error>(())
/// ```
///
/// # Blobs stay attached
///
/// A [`State`](crate::State) or a [`Graph`](crate::exec::Graph) that is given `&blob` follows that
/// blob through whatever its methods do to it, such as [`swap`](Self::swap),
/// [`share_data`](Self::share_data) and [`set_version`](Self::set_version). Where it cannot follow,
/// using it is an error: a state's entry keeps its shape, so insert a reshaped blob again. To give
/// one the blob as it is now, give it an [`alias`](Self::alias) or a [`snapshot`](Self::snapshot).
///
/// # Errors
///
/// A shape whose size overflows is [`Limit`](crate::ErrorKind::Limit), and blobs whose types or
/// shapes disagree are [`Mismatch`](crate::ErrorKind::Mismatch). Whatever touches the values can
/// fail as [a view](crate::ErrorKind#views) does.
pub struct Blob<T: Contents> {
    pub(crate) raw: RawBlob,
    contents: PhantomData<T>,
}

/// A blob whose element type is known only at run time. Its views are of little-endian bytes.
///
/// Types that Rust has no arithmetic for, such as [`DType::F8E4M3`], travel in one untouched.
pub type AnyBlob = Blob<Untyped>;

/// A blob without its type parameter. The memory is never smaller than the form.
#[derive(Debug)]
pub(crate) struct RawBlob {
    pub form: Form,
    pub version: Option<i64>,
    pub memory: SyncedMemory,
    followers: Followers,
}

impl RawBlob {
    pub fn new(form: Form, version: Option<i64>, memory: SyncedMemory) -> Self {
        assert!(form.bytes <= memory.size());
        Self { form, version, memory, followers: Followers::default() }
    }
}

impl<T: Element> Blob<T> {
    /// A blob of zeros. Nothing is allocated until a view is taken.
    pub fn zeros(shape: impl AsRef<[usize]>) -> Result<Self> {
        Ok(Self::unallocated(Form::new(T::DTYPE, shape.as_ref())?))
    }
}

impl AnyBlob {
    /// A blob whose bytes are all zero. Nothing is allocated until a view is taken.
    pub fn zeroed(dtype: DType, shape: impl AsRef<[usize]>) -> Result<Self> {
        Ok(Self::unallocated(Form::new(dtype, shape.as_ref())?))
    }
}

impl<T: Contents> Blob<T> {
    /// The caller has checked that the form's type is `T`'s.
    pub(crate) fn from_parts(form: Form, version: Option<i64>, memory: SyncedMemory) -> Self {
        Self::from_raw(RawBlob::new(form, version, memory))
    }

    pub(crate) fn from_raw(raw: RawBlob) -> Self {
        Self { raw, contents: PhantomData }
    }

    fn unallocated(form: Form) -> Self {
        let memory = SyncedMemory::new(form.bytes);
        Self::from_parts(form, None, memory)
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.raw.form.dtype
    }

    /// The length of each axis, in elements.
    pub fn shape(&self) -> &[usize] {
        &self.raw.form.dims
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.raw.form.count()
    }

    /// The size of the elements in bytes.
    pub fn size(&self) -> usize {
        self.raw.form.bytes
    }

    /// The number of elements that [`reshape`](Self::reshape) can reach without new memory.
    pub fn capacity(&self) -> usize {
        self.dtype().count_in(self.raw.memory.size())
    }

    /// Where the current values are.
    pub fn head(&self) -> Head {
        self.raw.memory.head()
    }

    /// Your own number for these values, which is saved with them. It is unset at first.
    pub fn version(&self) -> Option<i64> {
        self.raw.version
    }

    /// Sets or clears the [`version`](Self::version).
    pub fn set_version(&mut self, version: impl Into<Option<i64>>) {
        self.raw.update(|raw| raw.version = version.into());
    }

    /// Changes the shape.
    ///
    /// Within the [`capacity`](Self::capacity) the values and any sharing stay. Past it the blob
    /// gets new, zeroed memory of its own.
    pub fn reshape(&mut self, shape: impl AsRef<[usize]>) -> Result<()> {
        let form = Form::new(self.dtype(), shape.as_ref())?;
        self.raw.update(|raw| {
            if form.bytes > raw.memory.size() {
                raw.memory = raw.memory.sibling(form.bytes);
            }
            raw.form = form;
        });
        Ok(())
    }

    /// Takes the shape of `other`, as [`reshape`](Self::reshape) does.
    pub fn reshape_like<U: Contents>(&mut self, other: &Blob<U>) -> Result<()> {
        self.reshape(other.shape())
    }

    /// Takes the shape of `source`, then its values.
    pub fn reshape_and_copy_from(&mut self, source: &Self) -> Result<()> {
        self.expect_dtype(source.dtype())?;
        self.change_or_keep(source.shape(), |blob| blob.copy_from(source))
    }

    /// Reshapes and fills an alias, so that this blob stays as it was if either step fails.
    fn change_or_keep(
        &mut self,
        shape: &[usize],
        fill: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let mut changed = self.alias();
        changed.reshape(shape)?;
        fill(&mut changed)?;
        let RawBlob { form, version, memory, .. } = changed.raw;
        self.raw.update(|raw| (raw.form, raw.version, raw.memory) = (form, version, memory));
        Ok(())
    }

    /// Drops this blob's memory and uses that of `other`, so that each sees the other's writes.
    ///
    /// The counts must be equal. The shape and the version stay this blob's own.
    pub fn share_data(&mut self, other: &Self) -> Result<()> {
        self.expect_dtype(other.dtype())?;
        ensure!(
            self.count() == other.count(),
            Mismatch,
            "{} cannot share the data of {}",
            self.raw.form,
            other.raw.form
        );
        self.raw.update(|raw| raw.memory = other.raw.memory.alias());
        Ok(())
    }

    /// A second blob with this one's shape and version that [shares its data](Self::share_data).
    pub fn alias(&self) -> Self {
        Self::from_raw(self.raw.alias())
    }

    pub(crate) fn untyped_alias(&self) -> AnyBlob {
        AnyBlob::from_raw(self.raw.alias())
    }

    /// Whether the two blobs are views of the same memory.
    pub fn shares_data_with<U: Contents>(&self, other: &Blob<U>) -> bool {
        self.raw.memory.identity() == other.raw.memory.identity()
    }

    /// A blob with today's values that shares nothing. Host memory is copied only when one of
    /// the two is first written; values on a GPU are copied to the host now.
    pub fn snapshot(&self) -> Result<Self> {
        Ok(Self::from_parts(
            self.raw.form.clone(),
            self.raw.version,
            self.raw.memory.snapshot(None)?,
        ))
    }

    /// Exchanges memory with a blob of the same shape. The versions stay where they are.
    pub fn swap(&mut self, other: &mut Self) -> Result<()> {
        self.raw.form.expect_same(&other.raw.form)?;
        self.raw.update(|ours| {
            other.raw.update(|theirs| std::mem::swap(&mut ours.memory, &mut theirs.memory))
        });
        Ok(())
    }

    fn expect_dtype(&self, found: DType) -> Result<()> {
        expect_dtype(self.dtype(), found)
    }
}

pub(crate) fn expect_dtype(expected: DType, found: DType) -> Result<()> {
    ensure!(expected == found, Mismatch, "expected elements of {expected}, found {found}");
    Ok(())
}

impl<T: Element> Default for Blob<T> {
    fn default() -> Self {
        Self::zeros([0]).expect("an empty shape is valid")
    }
}

impl<T: Contents> fmt::Debug for Blob<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Blob({}, {:?})", self.raw.form, self.head())
    }
}
