//! How a blob's owner has it in memory: a hint that travels with the blob.

use std::sync::Arc;

use super::LazyBlob;
use crate::base::error::{Result, ensure};
use crate::types::shape::Dims;

/// An axis of length 1 may have any stride, as long as that can be counted in bytes.
const LARGEST_STRIDE: usize = isize::MAX as usize / 16;

impl LazyBlob {
    /// The stride of each axis, in elements, that the blob's owner had for it, such as those of
    /// PyTorch's channels-last. `None` means row-major. The values are always read in row-major
    /// order; this lets a framework put them back as they were.
    pub fn strides(&self) -> Option<&[usize]> {
        self.strides.as_deref().map(Dims::as_slice)
    }

    /// Sets the [strides](Self::strides). Our files and casts keep them, and slices do not.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), which changes nothing, unless they are
    /// dense: some order of the axes, with no gaps or repeats. An empty blob has no such strides,
    /// and neither has one whose elements are narrower than a byte.
    pub fn set_strides(&mut self, strides: &[usize]) -> Result<()> {
        let dims = self.shape();
        let fits = strides.len() == dims.len()
            && self.size() > 0
            && self.dtype().bits() >= 8
            && strides.iter().all(|&stride| stride <= LARGEST_STRIDE);
        ensure!(
            fits && is_dense(dims, strides),
            InvalidInput,
            "{strides:?} are not dense strides of {}",
            self.form
        );
        self.strides = (*strides != *row_major(dims)).then(|| Arc::new(strides.into()));
        Ok(())
    }

    /// Whether the strides move any value, which those of axes of length 1 do not.
    pub(crate) fn is_reordered(&self) -> bool {
        self.strides().is_some_and(|strides| {
            let mut axes = self.shape().iter().zip(strides).zip(row_major(self.shape()));
            axes.any(|((&dim, &stride), usual)| dim > 1 && stride != usual)
        })
    }
}

fn row_major(dims: &[usize]) -> Dims {
    let mut strides = Dims::from_elem(1, dims.len());
    (1..dims.len()).rev().for_each(|axis| strides[axis - 1] = strides[axis] * dims[axis]);
    strides
}

fn is_dense(dims: &[usize], strides: &[usize]) -> bool {
    let mut axes: Dims = (0..dims.len()).filter(|&axis| dims[axis] > 1).collect();
    axes.sort_unstable_by_key(|&axis| strides[axis]);
    let next =
        |filled: usize, &axis: &usize| (strides[axis] == filled).then(|| filled * dims[axis]);
    axes.iter().try_fold(1, next).is_some()
}
