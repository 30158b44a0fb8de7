//! What a load may fill.

use std::marker::PhantomData;

use crate::base::error::Result;
use crate::blob::{AnyBlob, Blob, RawBlob, expect_dtype};
use crate::types::dtype::DType;
use crate::types::element::{Contents, Element};
use crate::types::shape::Form;

/// Something that a load may fill. `&mut Blob<T>` converts into one, and so do `&mut [T]` and
/// `&mut Vec<T>`, which take a blob of any shape that has their length.
#[derive(Debug)]
pub struct Target<'a>(Place<'a>);

#[derive(Debug)]
enum Place<'a> {
    Blob(&'a mut RawBlob),
    Slice(Slice<'a>),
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

impl Target<'_> {
    pub(super) fn blob(&self) -> &RawBlob {
        match &self.0 {
            Place::Blob(blob) => blob,
            Place::Slice(slice) => &slice.0.raw,
        }
    }

    pub(super) fn expect(&self, saved: &Form) -> Result<()> {
        let own = &self.blob().form;
        match self.0 {
            Place::Blob(_) => own.expect_same(saved),
            Place::Slice(_) => {
                expect_dtype(own.dtype, saved.dtype).and(saved.expect_count(own.count()))
            }
        }
    }

    pub(super) fn set_version(&mut self, version: Option<i64>) {
        if let Place::Blob(blob) = &mut self.0 {
            blob.update(|blob| blob.version = version);
        }
    }
}

impl<'a, T: Contents> From<&'a mut Blob<T>> for Target<'a> {
    fn from(blob: &'a mut Blob<T>) -> Self {
        Self(Place::Blob(&mut blob.raw))
    }
}

impl<'a, T: Element> From<&'a mut [T]> for Target<'a> {
    fn from(values: &'a mut [T]) -> Self {
        let count = values.len();
        // SAFETY: the slice is ours alone for `'a`, and the blob does not outlive this target.
        let blob =
            unsafe { AnyBlob::from_cpu_pointer(T::DTYPE, [count], values.as_mut_ptr().cast(), ()) };
        Self(Place::Slice(Slice(blob.expect("a slice is aligned"), PhantomData)))
    }
}

impl<'a, T: Element> From<&'a mut Vec<T>> for Target<'a> {
    fn from(values: &'a mut Vec<T>) -> Self {
        values.as_mut_slice().into()
    }
}
