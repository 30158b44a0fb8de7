//! A view with strides, read in row-major order.

use std::ops::Range;

use super::slabs::SLAB_BYTES;
use super::{Computed, Data, computed};
use crate::base::error::{Result, ensure, err};
use crate::flow::Scratch;

/// In bytes: the distance between neighbours in the storage, and in the result.
#[derive(Clone, Copy)]
struct Axis {
    len: usize,
    from: usize,
    to: usize,
}

struct Strided {
    storage: Data,
    width: usize,
    /// Without those of length 1.
    axes: Vec<Axis>,
    /// A slab is a range of this axis, with all of the later ones.
    cut: usize,
    /// How many bytes one read may cover for each that is wanted.
    most_read_per_byte: usize,
}

impl Data {
    /// The elements of `width` bytes at `offset + index . strides`, where all count elements.
    /// The shape is known not to overflow.
    pub fn strided(
        &self,
        width: usize,
        offset: usize,
        dims: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        // From a file, one long read costs less than several short ones.
        self.view(width, offset, dims, strides, 8)
    }

    /// As [`strided`](Self::strided), but hardly a byte is read that is not wanted. That suits values
    /// that are dear to get, such as those that Python copies out of a tensor.
    pub fn reordered(&self, width: usize, dims: &[usize], strides: &[usize]) -> Result<Self> {
        self.view(width, 0, dims, strides, 1)
    }

    fn view(
        &self,
        width: usize,
        offset: usize,
        dims: &[usize],
        strides: &[usize],
        most_read_per_byte: usize,
    ) -> Result<Self> {
        ensure!(
            dims.len() == strides.len(),
            Damaged,
            "the shape has {} axes and {} strides",
            dims.len(),
            strides.len()
        );
        if dims.contains(&0) {
            return self.part(0, 0);
        }
        let outside = || {
            err!(
                Damaged,
                "the offset {offset} and the strides {strides:?} reach outside the storage of {} bytes",
                self.len
            )
        };
        let mut axes = Vec::new();
        let mut len = width;
        let mut reach = width;
        for (&dim, &stride) in dims.iter().zip(strides).rev().filter(|(dim, _)| **dim > 1) {
            let from = stride.checked_mul(width).ok_or_else(outside)?;
            reach = from
                .checked_mul(dim - 1)
                .and_then(|span| span.checked_add(reach))
                .ok_or_else(outside)?;
            axes.insert(0, Axis { len: dim, from, to: len });
            len *= dim;
        }
        let storage = offset
            .checked_mul(width)
            .and_then(|start| self.part(start, reach).ok())
            .ok_or_else(outside)?;
        if axes.iter().all(|axis| axis.from == axis.to) {
            return Ok(storage);
        }
        let cut = axes
            .iter()
            .position(|axis| axis.to <= SLAB_BYTES)
            .expect("the last axis steps by one element");
        Ok(computed(Strided { storage, width, axes, cut, most_read_per_byte }, len))
    }
}

impl Computed for Strided {
    fn slab_at(&self, offset: usize) -> Range<usize> {
        let Axis { len, to, .. } = self.axes[self.cut];
        let whole_axis = len * to;
        let slab = SLAB_BYTES / to * to;
        let axis_start = offset - offset % whole_axis;
        let start = offset - offset % whole_axis % slab;
        start..(start + slab).min(axis_start + whole_axis)
    }

    fn compute(&self, offset: usize, slab: &mut [u8]) -> Result<()> {
        self.storage.reader.check_whole()?;
        let from = self.axes.iter().map(|axis| offset / axis.to % axis.len * axis.from).sum();
        let mut axes = self.axes[self.cut..].to_vec();
        axes[0].len = slab.len() / axes[0].to;
        axes.sort_by_key(|axis| std::cmp::Reverse(axis.from));
        self.gather(&mut axes, from, slab, &mut Scratch::default())
    }
}

impl Strided {
    /// Halves the box until one read covers it without much waste. The reads go forwards.
    fn gather(
        &self,
        axes: &mut [Axis],
        from: usize,
        to: &mut [u8],
        scratch: &mut Scratch,
    ) -> Result<()> {
        let reach = axes.iter().map(|axis| (axis.len - 1) * axis.from).sum::<usize>() + self.width;
        let wanted = axes.iter().map(|axis| axis.len).product::<usize>() * self.width;
        if reach <= (self.most_read_per_byte * wanted + 8192).min(1 << 20) {
            return scratch.with_buffer(reach, |stored, scratch| {
                self.storage.reader.read_at(from, stored, scratch)?;
                match self.width {
                    1 => scatter::<1>(axes, stored, to),
                    2 => scatter::<2>(axes, stored, to),
                    4 => scatter::<4>(axes, stored, to),
                    8 => scatter::<8>(axes, stored, to),
                    _ => scatter::<16>(axes, stored, to),
                }
                Ok(())
            });
        }
        let at = axes.iter().position(|axis| axis.len > 1).expect("one element is read at once");
        let axis = axes[at];
        for (start, len) in [(0, axis.len / 2), (axis.len / 2, axis.len.div_ceil(2))] {
            axes[at].len = len;
            self.gather(axes, from + start * axis.from, &mut to[start * axis.to..], scratch)?;
        }
        axes[at] = axis;
        Ok(())
    }
}

fn scatter<const WIDTH: usize>(axes: &[Axis], from: &[u8], to: &mut [u8]) {
    match axes {
        [] => unreachable!("a strided view has an axis"),
        [last] => (0..last.len).for_each(|at| {
            to[at * last.to..][..WIDTH].copy_from_slice(&from[at * last.from..][..WIDTH])
        }),
        [first, rest @ ..] => (0..first.len).for_each(|at| {
            scatter::<WIDTH>(rest, &from[at * first.from..], &mut to[at * first.to..])
        }),
    }
}
