//! Blobs to and from ndarray 0.17. A later ndarray will get a feature of its own.

use ndarray::{Array, ArrayD, ArrayView, Dimension};

use super::Blob;
use crate::base::error::{Error, Result, err};
use crate::types::element::Element;

impl<T: Element, D: Dimension> TryFrom<Array<T, D>> for Blob<T> {
    type Error = Error;

    /// Adopts an array that is in standard layout, and copies any other in logical order.
    fn try_from(array: Array<T, D>) -> Result<Self> {
        if !array.is_standard_layout() {
            return array.view().try_into();
        }
        let shape = array.shape().to_vec();
        let count = array.len();
        let (mut values, first) = array.into_raw_vec_and_offset();
        values.drain(..first.unwrap_or(0));
        values.truncate(count);
        Self::from_vec(shape, values)
    }
}

impl<T: Element, D: Dimension> TryFrom<ArrayView<'_, T, D>> for Blob<T> {
    type Error = Error;

    /// Copies the values in logical order.
    fn try_from(array: ArrayView<'_, T, D>) -> Result<Self> {
        match array.as_slice() {
            Some(values) => Self::from_slice(array.shape(), values),
            None => Self::from_vec(array.shape(), array.iter().copied().collect()),
        }
    }
}

impl<T: Element> TryFrom<Blob<T>> for ArrayD<T> {
    type Error = Error;

    /// Copies only where [`Blob::into_vec`] does.
    fn try_from(blob: Blob<T>) -> Result<Self> {
        let shape = blob.shape().to_vec();
        Self::from_shape_vec(shape, blob.into_vec()?).map_err(|cause| err!(Limit, "{cause}"))
    }
}
