//! Ways in which values lie in other people's files, as readers that stack on each other.

mod assembled;
mod slabs;
mod sparse;
mod strided;

use std::ops::Range;
use std::sync::Arc;

pub(super) use slabs::{Computed, computed};
pub(super) use sparse::Sparse;

use crate::backend::Input;
use crate::base::error::{Result, ensure};
use crate::flow::Wanted;
use crate::flow::{Reader, Scratch};
use crate::memory::{HostBuffer, resize_buffer};
use crate::types::dtype::DType;

/// Bytes that can be read on demand.
#[derive(Clone)]
pub(super) struct Data {
    pub reader: Arc<dyn Reader>,
    pub len: usize,
}

impl Data {
    pub fn new(reader: impl Reader + 'static, len: usize) -> Self {
        Self { reader: Arc::new(reader), len }
    }

    /// Bytes that lie in a file just as we want them.
    pub fn raw(input: &Input, offset: usize, len: usize) -> Result<Self> {
        input.check_range(offset, len)?;
        Ok(Self::new(Raw { input: input.clone(), offset, len }, len))
    }

    /// A part. A checksum over the whole is checked before the part is first read.
    pub fn part(&self, offset: usize, len: usize) -> Result<Self> {
        let inside = offset.checked_add(len).is_some_and(|end| end <= self.len);
        ensure!(
            inside,
            Damaged,
            "it needs {len} bytes at {offset} of a storage that has {}",
            self.len
        );
        Ok(if len == self.len {
            self.clone()
        } else {
            Self::new(Subrange { whole: self.reader.clone(), offset, len }, len)
        })
    }

    pub fn read(&self, range: Range<usize>) -> Result<Vec<u8>> {
        ensure!(
            range.start <= range.end && range.end <= self.len,
            Damaged,
            "an offset lies outside the data"
        );
        let mut bytes = Vec::new();
        self.reader.check_whole()?;
        self.reader.read_at(
            range.start,
            resize_buffer(&mut bytes, range.len())?,
            &mut Scratch::default(),
        )?;
        Ok(bytes)
    }

    /// The same values, with each group of `width` bytes changed after it is read.
    fn changed(self, width: usize, change: impl Fn(&mut [u8]) + Send + Sync + 'static) -> Self {
        Self::new(Changed { inner: self.reader, width, change }, self.len)
    }

    pub fn swapped_if(self, is_big_endian: bool, dtype: DType) -> Self {
        if is_big_endian && dtype.word_bytes() > 1 {
            self.changed(dtype.word_bytes(), <[u8]>::reverse)
        } else {
            self
        }
    }

    /// Applies PyTorch's lazy conjugation and negation.
    pub fn with_signs(self, dtype: DType, conjugate: bool, negate: bool) -> Self {
        let word = dtype.word_bytes();
        let is_complex = matches!(dtype, DType::C64 | DType::C128);
        if !(negate || conjugate && is_complex) {
            return self;
        }
        self.changed(dtype.bits().div_ceil(8), move |element| {
            for (number, negated) in element.chunks_mut(word).zip([negate, negate != conjugate]) {
                if negated && (is_complex || dtype.is_float()) {
                    number[word - 1] ^= 0x80;
                } else if negated {
                    let mut carry = true;
                    number
                        .iter_mut()
                        .for_each(|byte| (*byte, carry) = (!*byte).overflowing_add(carry.into()));
                }
            }
        })
    }
}

struct Raw {
    input: Input,
    offset: usize,
    len: usize,
}

impl Reader for Raw {
    fn read_at(&self, offset: usize, to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        self.input.read_buffered(self.offset + offset, to, scratch)
    }

    fn announce(&self, range: Range<usize>, wanted: &mut Wanted) {
        self.input.announce(self.offset + range.start, range.len(), wanted);
    }

    fn mapped(&self) -> Option<HostBuffer> {
        self.input.mapped(self.offset, self.len, 1)
    }
}

struct Subrange {
    whole: Arc<dyn Reader>,
    offset: usize,
    len: usize,
}

impl Reader for Subrange {
    fn read_at(&self, offset: usize, to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        self.whole.check_whole()?;
        self.whole.read_at(self.offset + offset, to, scratch)
    }

    fn mapped(&self) -> Option<HostBuffer> {
        self.whole.mapped()?.mapped_part(self.offset, self.len)
    }

    fn check_mapped(&self, _: usize, _: &[u8]) -> Result<()> {
        self.whole.check_whole()
    }
}

struct Changed<F> {
    inner: Arc<dyn Reader>,
    width: usize,
    change: F,
}

impl<F: Fn(&mut [u8]) + Send + Sync> Reader for Changed<F> {
    fn read_at(&self, offset: usize, to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        self.inner.read_at(offset, to, scratch)?;
        to.chunks_exact_mut(self.width).for_each(&self.change);
        Ok(())
    }

    fn check_whole(&self) -> Result<()> {
        self.inner.check_whole()
    }
}
