//! MXNet's sparse arrays, read as dense ones.

use std::ops::Range;

use super::slabs::SLAB_BYTES;
use super::{Computed, Data, computed};
use crate::base::error::{Result, ensure};
use crate::interop::import::Importer;
use crate::types::dtype::DType;
use crate::types::shape::Form;

/// Integers, and their type.
pub(in crate::interop) type Indices = (DType, Data);

pub(in crate::interop) struct Sparse {
    pub form: Form,
    pub values: Data,
    /// With row pointers, the column of each value. Without, the number of each stored row.
    pub indices: Indices,
    pub row_pointers: Option<Indices>,
}

fn count((dtype, data): &Indices) -> usize {
    dtype.count_in(data.len)
}

/// A negative number comes out too large to be any index.
fn read((dtype, data): &Indices, range: Range<usize>) -> Result<Vec<usize>> {
    let width = dtype.word_bytes();
    let bytes = data.read(range.start.saturating_mul(width)..range.end.saturating_mul(width))?;
    Ok(match dtype {
        DType::I32 => {
            bytes.as_chunks().0.iter().map(|&word| i32::from_le_bytes(word) as usize).collect()
        }
        _ => bytes.as_chunks().0.iter().map(|&word| usize::from_le_bytes(word)).collect(),
    })
}

impl Sparse {
    pub fn into_dense(self, importer: &mut Importer<'_>) -> Result<Data> {
        let form = &self.form;
        let are_integers = [&self.indices]
            .into_iter()
            .chain(&self.row_pointers)
            .all(|(dtype, _)| matches!(dtype, DType::I32 | DType::I64));
        ensure!(
            are_integers && !form.dims.is_empty(),
            Damaged,
            "a sparse array needs an axis, and indices of i32 or i64"
        );
        let stored_each =
            if self.row_pointers.is_some() { form.dtype.bits() / 8 } else { self.row_bytes() };
        let pointers_fit = self.row_pointers.as_ref().is_none_or(|pointers| {
            form.dims.len() == 2
                && (count(pointers) == form.dims[0] + 1 || count(&self.indices) == 0)
        });
        let values_fit = form.bytes == 0
            || count(&self.indices).checked_mul(stored_each) == Some(self.values.len);
        ensure!(
            pointers_fit && values_fit,
            Damaged,
            "the parts of a sparse {form} disagree in size"
        );
        importer.expand(form.bytes.saturating_sub(self.values.len))?;
        let len = form.bytes;
        Ok(computed(self, len))
    }

    fn row_bytes(&self) -> usize {
        self.form.bytes / self.form.dims[0].max(1)
    }
}

impl Computed for Sparse {
    fn slab_at(&self, offset: usize) -> Range<usize> {
        let slab = (SLAB_BYTES / 4 / self.row_bytes()).max(1) * self.row_bytes();
        let start = offset - offset % slab;
        start..self.form.bytes.min(start + slab)
    }

    fn compute(&self, offset: usize, slab: &mut [u8]) -> Result<()> {
        let row_bytes = self.row_bytes();
        let width = self.form.dtype.bits() / 8;
        let rows = offset / row_bytes..(offset + slab.len()) / row_bytes;
        let Some(pointers) = self.row_pointers.as_ref().filter(|_| self.values.len > 0) else {
            let numbers = read(&self.indices, 0..count(&self.indices))?;
            let in_order = numbers.is_sorted_by(|a, b| a < b)
                && numbers.last().is_none_or(|&last| last < self.form.dims[0]);
            ensure!(
                in_order,
                Damaged,
                "the row numbers of a sparse array are out of order or out of range"
            );
            let [first, end] =
                [rows.start, rows.end].map(|row| numbers.partition_point(|&number| number < row));
            for (values, row) in self
                .values
                .read(first * row_bytes..end * row_bytes)?
                .chunks(row_bytes)
                .zip(&numbers[first..])
            {
                slab[(row - rows.start) * row_bytes..][..row_bytes].copy_from_slice(values);
            }
            return Ok(());
        };
        let pointers = read(pointers, rows.start..rows.end + 1)?;
        ensure!(
            pointers.is_sorted(),
            Damaged,
            "the row pointers of a sparse array are out of order"
        );
        let first = pointers[0];
        let end = pointers[rows.len()];
        let columns = read(&self.indices, first..end)?;
        let values = self.values.read(first * width..end * width)?;
        for (row, ends) in slab.chunks_mut(row_bytes).zip(pointers.windows(2)) {
            for at in ends[0] - first..ends[1] - first {
                ensure!(
                    columns[at] < self.form.dims[1],
                    Damaged,
                    "a sparse array has the column {}",
                    columns[at] as isize
                );
                row[columns[at] * width..][..width].copy_from_slice(&values[at * width..][..width]);
            }
        }
        Ok(())
    }
}
