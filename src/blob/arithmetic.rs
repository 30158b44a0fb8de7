//! Filling, copying and adding, on whichever side has the values.

use super::Blob;
use crate::base::copy::copy_bytes;
use crate::base::error::{Result, ensure};
use crate::base::parallel;
use crate::device::{Elements, Stream};
use crate::memory::{Head, Intent};
use crate::types::dtype::DType;
use crate::types::element::{Contents, Element, bytes_of};
use crate::types::numbers::combine;

const SPAN_BYTES: usize = 1 << 20;

impl<T: Element> Blob<T> {
    /// Sets every element. A blob that lives on a GPU is filled there, and nothing is copied.
    pub fn fill(&mut self, value: T) -> Result<()> {
        self.raw.memory.edit(|memory| {
            if self.raw.memory.lives_on_device() {
                let stream = self.raw.memory.stream()?;
                return memory.overwrite_device(self.size(), &stream, |address| {
                    // SAFETY: we are given the right to write these elements on the stream.
                    unsafe { stream.fill(self.elements(address), bytes_of(&[value])) }
                });
            }
            let mut values = memory.write_host::<T>(self.size(), Intent::Overwrite)?;
            let spans = values.chunks_mut(SPAN_BYTES / size_of::<T>());
            parallel::for_all(parallel::threads_for(0, self.size()), spans, |span| {
                span.fill(value)
            });
            Ok(())
        })
    }
}

impl<T: Contents> Blob<T> {
    pub(crate) fn elements(&self, address: u64) -> Elements {
        Elements { address, dtype: self.dtype(), count: self.count() }
    }

    /// The stream to work on, if either blob's values are on a GPU alone.
    fn stream_for(&self, other: &Self) -> Result<Option<Stream>> {
        [self, other]
            .iter()
            .find(|blob| blob.head() == Head::AtGpu)
            .map(|blob| blob.raw.memory.stream())
            .transpose()
    }

    /// Copies the values of a blob of the same shape. Blobs that share this one's data see them.
    /// Values that are only on a GPU are copied there.
    pub fn copy_from(&mut self, source: &Self) -> Result<()> {
        let on_device =
            source.head() == Head::AtGpu && self.raw.memory.may_use(&source.raw.memory.stream()?);
        self.copy_on(source, on_device.then(|| source.raw.memory.stream()).transpose()?.as_ref())
    }

    pub(crate) fn copy_on(&mut self, source: &Self, stream: Option<&Stream>) -> Result<()> {
        self.raw.form.expect_same(&source.raw.form)?;

        let from = &source.raw.memory;
        let size = self.size();
        self.raw.memory.edit(|to| match stream {
            _ if self.shares_data_with(source) || size == 0 => Ok(()),
            Some(stream) => {
                let from = from.read_device::<u8>(size, Some(stream))?;
                // SAFETY: the views are the rights to read and to write these ranges on the stream.
                to.overwrite_device(size, stream, |to| unsafe {
                    stream.device().copy(to, from.as_ptr() as u64, size, stream.handle())
                })
            }
            None => {
                let from = from.read_host(size)?;
                copy_bytes(&mut to.write_host(size, Intent::Overwrite)?, &from);
                Ok(())
            }
        })
    }

    /// Adds the values of a blob of the same shape, of `f16`, `bf16`, `f32` or `f64`. It runs on
    /// a GPU if either blob's values are only there.
    pub fn add_from(&mut self, other: &Self) -> Result<()> {
        self.axpy(1.0, other)
    }

    /// Adds `factor` times the values of another blob, as [`add_from`](Self::add_from) does. The
    /// product and the sum are in `f32`, or in `f64` for that type, and a GPU gives the CPU's bits.
    /// Other types are [`Unsupported`](crate::ErrorKind::Unsupported).
    pub fn axpy(&mut self, factor: f64, other: &Self) -> Result<()> {
        self.combine_on(factor, Some(other), self.stream_for(other)?.as_ref())
    }

    /// Multiplies the values by `factor`, with the types, the rounding and the device of [`axpy`](Self::axpy).
    pub fn scale(&mut self, factor: f64) -> Result<()> {
        self.combine_on(factor, None, self.stream_for(self)?.as_ref())
    }

    pub(crate) fn combine_on(
        &mut self,
        factor: f64,
        other: Option<&Self>,
        stream: Option<&Stream>,
    ) -> Result<()> {
        other.map_or(Ok(()), |other| self.raw.form.expect_same(&other.raw.form))?;
        let dtype = self.dtype();
        let size = self.size();
        let other = other.map(|other| &other.raw.memory);
        expect_addable(dtype)?;
        self.raw.memory.edit(|memory| {
            if let Some(stream) = stream {
                let from =
                    other.map(|other| other.read_device::<u8>(size, Some(stream))).transpose()?;
                let to = memory.write_device::<u8>(size, Some(stream), Intent::Modify)?;
                let input = from.as_ref().map(|from| from.as_ptr() as u64);
                // SAFETY: the views are the rights to read and to write these elements on the stream.
                return unsafe { stream.combine(self.elements(to.as_ptr() as u64), factor, input) };
            }
            let from = other.map(|other| other.read_host::<u8>(size)).transpose()?;
            let mut to = memory.write_host::<u8>(size, Intent::Modify)?;
            let spans = to.chunks_mut(SPAN_BYTES).zip((0..).step_by(SPAN_BYTES));
            parallel::for_all(parallel::threads_for(0, size), spans, |(to, start)| {
                let from = from.as_ref().map(|from| &from[start..start + to.len()]);
                combine(dtype, to, factor, from)
            });
            Ok(())
        })
    }
}

pub(crate) fn expect_addable(dtype: DType) -> Result<()> {
    ensure!(
        dtype.is_float() && dtype.bits() >= 16,
        Unsupported,
        "elements of {dtype} cannot be added or scaled"
    );
    Ok(())
}
