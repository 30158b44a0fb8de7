//! What a load may fill.

use std::marker::PhantomData;

use crate::base::error::{Result, ensure};
use crate::blob::{AnyBlob, Blob, RawBlob, expect_dtype};
use crate::flow::{Footprint, Sink, Staged, Staging};
use crate::types::dtype::DType;
use crate::types::element::{Contents, Element};
use crate::types::shape::Form;

/// Something that a load may fill. `&mut Blob<T>` converts into one, and so do `&mut [T]` and
/// `&mut Vec<T>`, which take a blob of any shape that has their length.
#[derive(Debug)]
pub struct Target<'a>(Destination<'a>);

#[derive(Debug)]
enum Destination<'a> {
    Blob(&'a mut RawBlob),
    Slice(Slice<'a>),
    Owned(AnyBlob),
    Staged(Staged<'a>),
}

/// A blob over a slice. No alias of it outlives the load.
#[derive(Debug)]
struct Slice<'a>(AnyBlob, PhantomData<&'a mut [u8]>);

impl Drop for Slice<'_> {
    fn drop(&mut self) {
        // A user's function that panics part way may have left bytes that are no `bool`.
        if self.0.dtype() == DType::Bool
            && let Ok(mut bytes) = self.0.mutable_cpu_data()
        {
            bytes.iter_mut().for_each(|byte| *byte &= 1);
        }
    }
}

impl<'a> Target<'a> {
    /// A target that the library cannot write itself, such as a strided view or a tensor on
    /// another library's device. It is filled a window at a time, on the thread that runs the load.
    ///
    /// Targets with the same `identity` are tied. If the values lie in order in one run of memory,
    /// `address` is a number for the device, with 0 for the host, and their start there; a load
    /// then refuses targets that overlap and would need different values.
    pub fn staged(
        dtype: DType,
        shape: &[usize],
        identity: u64,
        address: Option<(u32, usize)>,
        staging: impl Staging + 'a,
    ) -> Result<Self> {
        let form = Form::new(dtype, shape)?;
        let footprint = Footprint::of_staged(identity, address);
        Ok(Self(Destination::Staged(Staged { form, footprint, staging: Box::new(staging) })))
    }

    pub(super) fn sink(&mut self) -> Sink<'_, 'a> {
        match &mut self.0 {
            Destination::Blob(blob) => Sink::Blob(blob),
            Destination::Slice(Slice(blob, _)) | Destination::Owned(blob) => Sink::Blob(&blob.raw),
            Destination::Staged(staged) => Sink::Staged(staged),
        }
    }

    pub(super) fn footprint(&self) -> Footprint {
        match &self.0 {
            Destination::Blob(blob) => Footprint::of(blob),
            Destination::Slice(Slice(blob, _)) | Destination::Owned(blob) => {
                Footprint::of(&blob.raw)
            }
            Destination::Staged(staged) => staged.footprint,
        }
    }

    pub(super) fn form(&self) -> &Form {
        match &self.0 {
            Destination::Blob(blob) => &blob.form,
            Destination::Slice(Slice(blob, _)) | Destination::Owned(blob) => &blob.raw.form,
            Destination::Staged(staged) => &staged.form,
        }
    }

    pub(super) fn expect(&self, saved: &Form) -> Result<()> {
        let own = self.form();
        if let Destination::Slice(_) = self.0 {
            return expect_dtype(own.dtype, saved.dtype).and(saved.expect_count(own.count()));
        }
        let is_shaped_alike = own.dims == saved.dims;
        ensure!(
            is_shaped_alike,
            Mismatch,
            "its target has the shape of {own}, and it was saved as {saved}"
        );
        ensure!(
            own.dtype == saved.dtype,
            Mismatch,
            "its target is {own}, and it was saved as {saved}; only a cast converts it"
        );
        Ok(())
    }

    pub(super) fn set_version(&mut self, version: Option<i64>) {
        if let Destination::Blob(blob) = &mut self.0 {
            blob.update(|blob| blob.version = version);
        }
    }
}

impl<'a, T: Contents> From<&'a mut Blob<T>> for Target<'a> {
    fn from(blob: &'a mut Blob<T>) -> Self {
        Self(Destination::Blob(&mut blob.raw))
    }
}

impl From<AnyBlob> for Target<'_> {
    /// The values are seen through the blob's aliases, or in the memory that it wraps.
    fn from(blob: AnyBlob) -> Self {
        Self(Destination::Owned(blob))
    }
}

impl<'a, T: Element> From<&'a mut [T]> for Target<'a> {
    fn from(values: &'a mut [T]) -> Self {
        let count = values.len();
        // SAFETY: the slice is ours alone for `'a`, and the blob does not outlive this target.
        let blob =
            unsafe { AnyBlob::from_cpu_pointer(T::DTYPE, [count], values.as_mut_ptr().cast(), ()) };
        Self(Destination::Slice(Slice(blob.expect("a slice is aligned"), PhantomData)))
    }
}

impl<'a, T: Element> From<&'a mut Vec<T>> for Target<'a> {
    fn from(values: &'a mut Vec<T>) -> Self {
        values.as_mut_slice().into()
    }
}
