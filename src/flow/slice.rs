//! A box of a blob, as a blob.

use std::ops::Range;
use std::sync::Arc;

use super::{LazyBlob, Reader, Scratch, chunk_bytes};
use crate::base::error::Result;
use crate::blob::AnyBlob;
use crate::types::shape::{Form, Region};

impl LazyBlob {
    /// A box: a range on each of the first axes, and all of the rest. Nothing is read yet; when
    /// it is, only the chunks under the box are read, and each of those is verified.
    pub fn slice(&self, ranges: &[Range<usize>]) -> Result<LazyBlob> {
        let region = Region::new(&self.form, ranges).map_err(|error| self.add_location(error))?;
        let whole = self.form.clone();
        let form = Form::new(self.dtype(), &region.extent)?;
        Ok(self.derive(form, move |inner| {
            Arc::new(Slice { inner, whole: whole.clone(), region: region.clone() })
        }))
    }

    /// Reads a [box](Self::slice) into new memory.
    ///
    /// ```
    /// # use parablob::{Blob, LazyBlob};
    /// let matrix = LazyBlob::from(&Blob::from_vec([2, 3], vec![0, 1, 2, 3, 4, 5])?);
    /// let columns = matrix.read_box(&[0..2, 1..3])?.into_typed::<i32>()?;
    /// assert_eq!(columns.to_vec()?, [1, 2, 4, 5]);
    /// # Ok::<(), parablob::Error>(())
    /// ```
    pub fn read_box(&self, ranges: &[Range<usize>]) -> Result<AnyBlob> {
        self.slice(ranges)?.read()
    }
}

struct Slice {
    inner: Arc<dyn Reader>,
    whole: Form,
    region: Region,
}

impl Slice {
    /// Where a byte of the box is in the whole blob, and how many lie together from there on.
    fn run_at(&self, offset: usize) -> Result<(usize, usize)> {
        let Form { dtype, dims, .. } = &self.whole;
        let position = self.whole.dtype.count_in(offset);
        let run = self.region.run_length(dims);
        Ok((
            dtype.bytes_for(self.region.to_outer(dims, position))?,
            dtype.bytes_for(run - position % run)?,
        ))
    }

    /// Calls `read` on each part of `to` that lies together in the whole blob, with its offset there.
    fn each_run(
        &self,
        mut offset: usize,
        mut to: &mut [u8],
        mut read: impl FnMut(usize, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        self.inner.check_whole()?;
        while !to.is_empty() {
            let (start, together) = self.run_at(offset)?;
            let part = to.split_off_mut(..together.min(to.len())).expect("it is within the rest");
            read(start, part)?;
            offset += part.len();
        }
        Ok(())
    }
}

impl Reader for Slice {
    fn read_at(&self, offset: usize, to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        self.each_run(offset, to, |start, part| self.inner.read_at(start, part, scratch))
    }

    fn refresh_at(&self, offset: usize, to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        self.each_run(offset, to, |start, part| self.inner.refresh_at(start, part, scratch))
    }

    fn span_end(&self, offset: usize) -> Option<usize> {
        let (start, together) = self.run_at(offset).ok()?;
        let chunk = chunk_bytes(self.whole.dtype);
        Some(match self.inner.span_end(start) {
            Some(end) if together >= chunk => offset + together.min(end - start),
            _ => offset + chunk,
        })
    }
}
