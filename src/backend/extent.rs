//! A file that grows at its end, into space that is allocated a little ahead.
//!
//! That spares each cached page its own accounting, and lets direct writes run side by side: those
//! that lengthen a file take turns.

use std::io::{self, Write};
use std::sync::Arc;

use super::disk::DiskFile;

/// A smaller file gains nothing.
const LEAST: usize = 1 << 20;
/// The size is not known in advance, and others may need the space.
const MOST_AHEAD: usize = 128 << 20;

pub(super) struct Extent {
    pub file: Arc<dyn DiskFile>,
    len: usize,
    /// How long the file may have become.
    allocated: usize,
    may_allocate: bool,
}

impl Extent {
    pub fn new(file: Arc<dyn DiskFile>) -> Self {
        Self { file, len: 0, allocated: 0, may_allocate: true }
    }

    /// The offset for the next `bytes`.
    pub fn grow(&mut self, bytes: usize) -> usize {
        let offset = self.len;
        self.len += bytes;
        if self.may_allocate && self.len > self.allocated.max(LEAST) {
            let end = self.len + MOST_AHEAD.min(self.len / 2);
            // A disk without room to spare may still have enough, so only a write can fail.
            let outcome = self.file.allocate(self.allocated..end);
            self.may_allocate = outcome.is_ok();
            if !outcome.is_err_and(|error| error.kind() == io::ErrorKind::Unsupported) {
                self.allocated = end;
            }
        }
        offset
    }
}

impl Write for Extent {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let offset = self.grow(bytes.len());
        self.file.write_at(offset, bytes).inspect_err(|_| self.len = offset).map(|()| bytes.len())
    }

    /// Gives back the space that was not used.
    fn flush(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.allocated) > self.len {
            self.file.set_len(self.len)?;
        }
        Ok(())
    }
}
