//! Values that lie in a file just as we want them.

use crate::error::Result;
use crate::memory::HostBuffer;
use crate::shape::Form;
use crate::state::{Reader, Scratch};
use crate::storage::Input;

pub(super) struct RawReader {
    input: Input,
    offset: usize,
    bytes: usize,
    alignment: usize,
}

impl RawReader {
    pub fn new(input: &Input, offset: usize, form: &Form) -> Result<Self> {
        input.check_range(offset, form.bytes)?;
        Ok(Self {
            input: input.clone(),
            offset,
            bytes: form.bytes,
            alignment: form.dtype.word_bytes(),
        })
    }
}

impl Reader for RawReader {
    fn read_at(&self, offset: usize, to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        self.input.read_buffered(self.offset + offset, to, scratch)
    }

    fn mapped(&self) -> Option<HostBuffer> {
        self.input.mapped(self.offset, self.bytes, self.alignment)
    }
}
