//! Blobs to and from vectors, slices and each other.

use std::any::TypeId;

use super::{AnyBlob, Blob, RawBlob, expect_dtype};
use crate::base::copy::copy_bytes;
use crate::base::error::{Error, Result, ensure, err};
use crate::memory::{HostBuffer, Intent, SyncedMemory};
use crate::types::dtype::DType;
use crate::types::element::{Contents, Element, Untyped, bytes_of};
use crate::types::shape::Form;

impl<T: Element> Blob<T> {
    /// Adopts `values`, in row-major order, without copying them.
    pub fn from_vec(shape: impl AsRef<[usize]>, values: Vec<T>) -> Result<Self> {
        let form = Form::new(T::DTYPE, shape.as_ref())?;
        form.expect_count(values.len())?;
        Ok(Self::from_parts(form, None, SyncedMemory::from_host(HostBuffer::adopt(values))))
    }

    /// Copies `values`, which are in row-major order.
    pub fn from_slice(shape: impl AsRef<[usize]>, values: &[T]) -> Result<Self> {
        Form::new(T::DTYPE, shape.as_ref())?.expect_count(values.len())?;
        AnyBlob::from_bytes(T::DTYPE, shape, bytes_of(values))?.into_typed()
    }

    /// Replaces the values, for blobs that share them too, by adopting `values`.
    ///
    /// They are copied only if the blob has been shrunk below its capacity, or is over another
    /// library's memory.
    pub fn set_cpu_data(&mut self, values: Vec<T>) -> Result<()> {
        self.raw.form.expect_count(values.len())?;
        self.raw.memory.edit(|memory| {
            if self.size() == self.raw.memory.size() {
                return memory.set_host(HostBuffer::adopt(values));
            }
            memory.write_host(self.size(), Intent::Overwrite)?.copy_from_slice(&values);
            Ok(())
        })
    }

    /// A copy of the values.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut values = Vec::new();
        values
            .try_reserve_exact(self.count())
            .map_err(|_| err!(OutOfMemory, "cannot allocate {} bytes", self.size()))?;
        values.extend_from_slice(&self.cpu_data()?);
        Ok(values)
    }

    /// The values. A vector that was adopted and is not shared comes back without a copy.
    pub fn into_vec(self) -> Result<Vec<T>> {
        let RawBlob { form, memory, .. } = self.raw;
        drop(memory.read_host::<u8>(memory.size())?);
        let adopted = memory
            .into_host()
            .and_then(|buffer| buffer.into_vec().map_err(SyncedMemory::from_host));
        match adopted {
            Ok(mut values) => {
                values.truncate(form.count());
                Ok(values)
            }
            Err(memory) => Self::from_parts(form, None, memory).to_vec(),
        }
    }

    /// The same blob, with its type known only at run time.
    pub fn into_any(self) -> AnyBlob {
        AnyBlob::from_raw(self.raw)
    }
}

impl AnyBlob {
    /// Copies little-endian values, which are in row-major order.
    pub fn from_bytes(dtype: DType, shape: impl AsRef<[usize]>, bytes: &[u8]) -> Result<Self> {
        let blob = Self::zeroed(dtype, shape)?;
        ensure!(
            blob.size() == bytes.len(),
            Mismatch,
            "{} needs {} bytes, found {}",
            blob.raw.form,
            blob.size(),
            bytes.len()
        );
        dtype.check_values(bytes)?;
        copy_bytes(&mut blob.raw.memory.lend().write_host(bytes.len(), Intent::Overwrite)?, bytes);
        Ok(blob)
    }

    /// An alias, if `T` is its element or is `Untyped`.
    pub(crate) fn alias_as<T: Contents>(&self) -> Result<Blob<T>> {
        if TypeId::of::<T>() != TypeId::of::<Untyped>() {
            expect_dtype(T::Item::DTYPE, self.dtype())?;
        }
        Ok(Blob::from_raw(self.raw.alias()))
    }

    /// The same blob, if its elements are `T`. Nothing is cast.
    pub fn into_typed<T: Element>(self) -> Result<Blob<T>> {
        expect_dtype(T::DTYPE, self.dtype())?;
        Ok(Blob::from_raw(self.raw))
    }
}

impl<T: Element> From<Vec<T>> for Blob<T> {
    /// A blob with one axis, without a copy.
    fn from(values: Vec<T>) -> Self {
        Self::from_vec([values.len()], values).expect("a vector's length is a valid shape")
    }
}

impl<T: Element> FromIterator<T> for Blob<T> {
    /// A blob with one axis.
    fn from_iter<I: IntoIterator<Item = T>>(values: I) -> Self {
        Vec::from_iter(values).into()
    }
}

impl<T: Element> From<Blob<T>> for AnyBlob {
    fn from(blob: Blob<T>) -> Self {
        blob.into_any()
    }
}

impl<T: Element> TryFrom<AnyBlob> for Blob<T> {
    type Error = Error;

    fn try_from(blob: AnyBlob) -> Result<Self> {
        blob.into_typed()
    }
}
