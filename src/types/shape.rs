//! Shapes, and boxes within them.

use std::ops::Range;

use smallvec::SmallVec;

use crate::base::error::{Result, ensure, err};
use crate::types::dtype::DType;

pub(crate) type Dims = SmallVec<[usize; 4]>;

/// An element type and a shape whose size is known not to overflow.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Form {
    pub dtype: DType,
    pub dims: Dims,
    pub bytes: usize,
}

impl Form {
    pub fn new(dtype: DType, dims: &[usize]) -> Result<Self> {
        // Zeros are left out so that every partial product, and so every stride, fits too.
        let product = dims.iter().try_fold(1usize, |product, &dim| product.checked_mul(dim.max(1)));
        let count = product
            .filter(|&count| count <= isize::MAX as usize)
            .ok_or_else(|| err!(Limit, "the shape {dims:?} overflows a 64-bit count"))?;
        let bytes = dtype.bytes_for(if dims.contains(&0) { 0 } else { count })?;
        Ok(Self { dtype, dims: Dims::from_slice(dims), bytes })
    }

    /// As [`Form::new`], for numbers from a file: what makes no sense there is damage.
    pub fn stored(dtype: DType, dims: &[usize]) -> Result<Self> {
        Self::new(dtype, dims).map_err(|error| match error.kind() {
            crate::ErrorKind::InvalidInput => err!(Damaged, "{error}"),
            _ => error,
        })
    }

    pub fn count(&self) -> usize {
        self.dims.iter().product()
    }

    pub fn expect_count(&self, found: usize) -> Result<()> {
        ensure!(
            self.count() == found,
            Mismatch,
            "{self} needs {} values, found {found}",
            self.count()
        );
        Ok(())
    }

    pub fn expect_same(&self, found: &Self) -> Result<()> {
        ensure!(self == found, Mismatch, "expected {self}, found {found}");
        Ok(())
    }
}

impl std::fmt::Display for Form {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.dims)
    }
}

/// A box that lies inside a shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Region {
    pub origin: Dims,
    pub extent: Dims,
}

impl Region {
    pub fn whole(dims: &[usize]) -> Self {
        Self { origin: Dims::from_elem(0, dims.len()), extent: Dims::from_slice(dims) }
    }

    /// Axes that `ranges` leaves out are taken whole.
    pub fn new(form: &Form, ranges: &[Range<usize>]) -> Result<Self> {
        let inside = ranges.len() <= form.dims.len()
            && ranges
                .iter()
                .zip(&form.dims)
                .all(|(range, &dim)| range.start <= range.end && range.end <= dim);
        ensure!(inside, InvalidInput, "the box {ranges:?} is not inside {form}");
        let mut region = Self::whole(&form.dims);
        for (axis, range) in ranges.iter().enumerate() {
            region.origin[axis] = range.start;
            region.extent[axis] = range.len();
        }
        if let Some(axis) = region.last_partial_axis(&form.dims).filter(|_| region.count() > 0) {
            let inner: usize = form.dims[axis + 1..].iter().product();
            let rows: usize = form.dims[..axis].iter().product();
            let row = if rows > 1 { form.dims[axis] } else { 0 };
            let on_bytes = [region.origin[axis], region.extent[axis], row]
                .iter()
                .all(|length| form.dtype.bytes_for(length * inner).is_ok());
            ensure!(on_bytes, InvalidInput, "the box {ranges:?} of {form} splits a byte");
        }
        Ok(region)
    }

    pub fn count(&self) -> usize {
        self.extent.iter().product()
    }

    fn last_partial_axis(&self, dims: &[usize]) -> Option<usize> {
        (0..dims.len()).rfind(|&axis| self.extent[axis] != dims[axis])
    }

    /// The number of elements that lie together both in the box and in the shape.
    pub fn run_length(&self, dims: &[usize]) -> usize {
        self.extent[self.last_partial_axis(dims).unwrap_or(0)..].iter().product()
    }

    /// Turns a row-major position in the box into one in the shape.
    pub fn to_outer(&self, dims: &[usize], mut inner: usize) -> usize {
        let mut outer = 0;
        let mut stride = 1;
        for axis in (0..dims.len()).rev() {
            outer += (self.origin[axis] + inner % self.extent[axis]) * stride;
            inner /= self.extent[axis];
            stride *= dims[axis];
        }
        outer
    }

    /// How many of the box's elements come before a row-major position in the shape.
    pub fn count_before(&self, dims: &[usize], outer: usize) -> usize {
        let mut outer_stride: usize = dims.iter().product();
        let mut inner_stride = self.count();
        if outer >= outer_stride || inner_stride == 0 {
            return inner_stride;
        }
        let mut count = 0;
        for ((&dim, &origin), &extent) in dims.iter().zip(&self.origin).zip(&self.extent) {
            outer_stride /= dim;
            inner_stride /= extent;
            let at = outer / outer_stride % dim;
            count += at.saturating_sub(origin).min(extent) * inner_stride;
            if !(origin..origin + extent).contains(&at) {
                break;
            }
        }
        count
    }

    /// Turns a row-major position in the shape into one in the box, if the box holds it.
    pub fn to_inner(&self, dims: &[usize], mut outer: usize) -> Option<usize> {
        let mut inner = 0;
        let mut stride = 1;
        for axis in (0..dims.len()).rev() {
            let at = (outer % dims[axis])
                .checked_sub(self.origin[axis])
                .filter(|&at| at < self.extent[axis])?;
            inner += at * stride;
            outer /= dims[axis];
            stride *= self.extent[axis];
        }
        Some(inner)
    }
}

/// Checks that boxes cover a shape with no gap and no overlap, in time linear in their number.
///
/// Give each coordinate of each axis a scrambled number, and each cell the product over the axes
/// of the difference between the numbers at its two ends. The cells of a box then sum to the
/// product of the differences between the box's ends, so the boxes add up to the whole shape
/// if they tile it, and otherwise with a probability near 2^-61.
pub(crate) fn check_tiling<'a>(
    dims: &[usize],
    boxes: impl Iterator<Item = &'a Region>,
) -> Result<(), &'static str> {
    const PRIME: u128 = (1 << 61) - 1;
    let scrambled =
        |axis: usize, at: usize| crate::base::hash::hash(bytemuck::bytes_of(&[axis, at])) % PRIME;
    let weight = |region: &Region| {
        region.origin.iter().zip(&region.extent).enumerate().fold(
            1,
            |product, (axis, (&start, &length))| {
                product * (PRIME + scrambled(axis, start + length) - scrambled(axis, start)) % PRIME
            },
        )
    };
    let (count, sum) = boxes.fold((0u128, 0), |(count, sum), region| {
        (count + region.count() as u128, (sum + weight(region)) % PRIME)
    });
    let whole = Region::whole(dims);
    match count.cmp(&(whole.count() as u128)) {
        std::cmp::Ordering::Less => Err("the pieces leave part of the blob uncovered"),
        std::cmp::Ordering::Equal if sum == weight(&whole) => Ok(()),
        _ => Err("the pieces overlap"),
    }
}
