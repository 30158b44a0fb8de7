//! Lazy blobs whose values come from the user's code or the user's memory.

use std::collections::HashMap;
use std::fmt;
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use super::lazy::Backing;
use super::{LazyBlob, Reader, Scratch};
use crate::base::error::{Result, ensure};
use crate::base::sync::{OnDrop, lock};
use crate::types::dtype::DType;
use crate::types::element::{Element, bytes_of};
use crate::types::shape::Form;

struct Function<F>(F);

impl<F: Fn(usize, &mut [u8]) -> Result<()> + Send + Sync> Reader for Function<F> {
    fn read_at(&self, offset: usize, to: &mut [u8], _: &mut Scratch) -> Result<()> {
        (self.0)(offset, to)
    }
}

/// # Computed blobs
///
/// The function is asked for about a mebibyte at a time, on several threads, in any order and
/// perhaps more than once, so any sink takes such a blob in bounded memory. A snapshot asks for
/// all of it. An error that it returns fails the read or the save.
impl LazyBlob {
    /// A blob whose values `fill` gives: it is told the row-major position of the first element
    /// that it is to write. A shape that overflows is [`Limit`](crate::ErrorKind::Limit).
    ///
    /// ```
    /// let ramp = parablob::LazyBlob::from_fn([2, 3], |first, values: &mut [u32]| {
    ///     values.iter_mut().zip(first as u32..).for_each(|(value, at)| *value = at);
    ///     Ok(())
    /// })?;
    /// assert_eq!(ramp.read_box(&[1..2])?.into_typed::<u32>()?.to_vec()?, [3, 4, 5]);
    /// # Ok::<(), parablob::Error>(())
    /// ```
    pub fn from_fn<T: Element>(
        shape: impl AsRef<[usize]>,
        fill: impl Fn(usize, &mut [T]) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Self> {
        Self::from_bytes_fn(T::DTYPE, shape, move |offset, bytes| {
            let mut values = vec![T::default(); bytes.len() / size_of::<T>()];
            fill(offset / size_of::<T>(), &mut values)?;
            bytes.copy_from_slice(bytes_of(&values));
            Ok(())
        })
    }

    /// As [`from_fn`](Self::from_fn), for any type: `fill` is told an offset in bytes, and must
    /// write all the little-endian bytes that it is given. They begin and end between elements.
    pub fn from_bytes_fn(
        dtype: DType,
        shape: impl AsRef<[usize]>,
        fill: impl Fn(usize, &mut [u8]) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Self> {
        let form = Form::new(dtype, shape.as_ref())?;
        Ok(Self::new(form, Backing::Computed(Arc::new(Function(fill)))))
    }
}

/// Makes blobs of slices that are borrowed for `'a`: see [`lend`].
pub struct Lender<'a> {
    /// Readers hold this while they read, so the loans cannot end under them.
    is_open: Arc<RwLock<bool>>,
    lent: Mutex<HashMap<(usize, usize, DType), Backing>>,
    /// Invariant, so that no shorter borrow passes for one of `'a`.
    borrows: PhantomData<fn(&'a ()) -> &'a ()>,
}

struct Loan {
    bytes: NonNull<[u8]>,
    is_open: Arc<RwLock<bool>>,
}

// SAFETY: the pointer stands for a `&[u8]`, and is followed only while that is still borrowed.
unsafe impl Send for Loan {}
// SAFETY: as above.
unsafe impl Sync for Loan {}

impl Reader for Loan {
    fn read_at(&self, offset: usize, to: &mut [u8], _: &mut Scratch) -> Result<()> {
        let is_open = self.is_open.read().unwrap_or_else(PoisonError::into_inner);
        ensure!(
            *is_open,
            InvalidInput,
            "its values were lent, and `lend` has returned; take a snapshot inside it"
        );
        // SAFETY: `lend` closes the loans before it returns, and so before the borrow ends. It
        // cannot do that while we hold the lock.
        to.copy_from_slice(&unsafe { self.bytes.as_ref() }[offset..offset + to.len()]);
        Ok(())
    }
}

/// Lets `work` put borrowed slices in a state, to save them with no copy of the whole.
///
/// Reading such a blob after this has returned is an [`InvalidInput`](crate::ErrorKind::InvalidInput)
/// error. A background save that was started inside has its own snapshot.
///
/// ```
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("model.pblob");
/// let mut weights = vec![0.5f32; 6];
/// parablob::lend(|lender| {
///     let mut state = parablob::State::new();
///     state.insert("w", lender.blob([2, 3], &weights)?)?;
///     parablob::save(&state, &path)
/// })?;
/// parablob::open(&path)?.load_into([("w", &mut weights[..])])?;
/// # Ok::<(), parablob::Error>(())
/// ```
///
/// A slice has to outlive the call:
///
/// ```compile_fail
/// parablob::lend(|lender| {
///     let short_lived = vec![1u8];
///     lender.blob([1], &short_lived)
/// });
/// ```
pub fn lend<'a, R>(work: impl FnOnce(&Lender<'a>) -> R) -> R {
    let is_open = Arc::new(RwLock::new(true));
    let _close = OnDrop(|| *is_open.write().unwrap_or_else(PoisonError::into_inner) = false);
    work(&Lender { is_open: is_open.clone(), lent: Mutex::default(), borrows: PhantomData })
}

impl<'a> Lender<'a> {
    /// A blob over `values`, in row-major order. Blobs over the very same slice are tied.
    /// A shape of another count is [`Mismatch`](crate::ErrorKind::Mismatch).
    pub fn blob<T: Element>(
        &self,
        shape: impl AsRef<[usize]>,
        values: &'a [T],
    ) -> Result<LazyBlob> {
        let form = Form::new(T::DTYPE, shape.as_ref())?;
        form.expect_count(values.len())?;
        let loan = || {
            let loan = Loan { bytes: bytes_of(values).into(), is_open: self.is_open.clone() };
            Backing::Computed(Arc::new(loan))
        };
        let key = (values.as_ptr().addr(), values.len(), T::DTYPE);
        Ok(LazyBlob::new(form, lock(&self.lent).entry(key).or_insert_with(loan).clone()))
    }
}

impl fmt::Debug for Lender<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lender").finish_non_exhaustive()
    }
}
