//! A file that is open for reading.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use memmap2::{MmapOptions, MmapRaw};

use crate::error::{Error, IoContext, Result, ensure};
use crate::memory::{HostBuffer, resize_buffer};
use crate::state::Scratch;

pub(crate) trait ReadFile: Send + Sync {
    /// Fills `to`, or fails with `UnexpectedEof`.
    fn read_at(&self, offset: usize, to: &mut [u8]) -> io::Result<()>;

    fn local_file(&self) -> Option<&File> {
        None
    }

    /// How much is worth reading for a small request.
    fn read_ahead(&self) -> usize {
        64 << 10
    }
}

impl ReadFile for File {
    #[cfg(unix)]
    fn read_at(&self, offset: usize, to: &mut [u8]) -> io::Result<()> {
        std::os::unix::fs::FileExt::read_exact_at(self, to, offset as u64)
    }

    #[cfg(windows)]
    fn read_at(&self, mut offset: usize, mut to: &mut [u8]) -> io::Result<()> {
        while !to.is_empty() {
            match std::os::windows::fs::FileExt::seek_read(self, to, offset as u64)? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                read => (offset, to) = (offset + read, &mut to[read..]),
            }
        }
        Ok(())
    }

    fn local_file(&self) -> Option<&File> {
        Some(self)
    }
}

impl ReadFile for bytes::Bytes {
    fn read_at(&self, offset: usize, to: &mut [u8]) -> io::Result<()> {
        to.copy_from_slice(
            self.get(offset..offset + to.len()).ok_or(io::ErrorKind::UnexpectedEof)?,
        );
        Ok(())
    }
}

/// Clones share the open file. Errors name it.
#[derive(Clone)]
pub(crate) struct Input(Arc<Opened>);

struct Opened {
    file: Box<dyn ReadFile>,
    len: usize,
    path: PathBuf,
    /// Never 0, and never reused.
    id: usize,
    map: Option<Arc<MmapRaw>>,
}

impl Input {
    pub fn new(file: Box<dyn ReadFile>, len: usize, path: PathBuf) -> Self {
        static NEXT_ID: AtomicUsize = AtomicUsize::new(1);
        Self(Arc::new(Opened {
            file,
            len,
            path,
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            map: None,
        }))
    }

    pub fn from_bytes(bytes: bytes::Bytes, path: impl Into<PathBuf>) -> Self {
        let len = bytes.len();
        Self::new(Box::new(bytes), len, path.into())
    }

    /// Maps a local file that was just opened. Any other is read as before.
    ///
    /// # Safety
    /// The file must not be changed or truncated while the mapping, or a blob from it, lives.
    pub unsafe fn map(&mut self) -> Result<()> {
        let opened = Arc::get_mut(&mut self.0).expect("it was just opened");
        if let Some(file) = opened.file.local_file() {
            // SAFETY: the caller's promise.
            let map = unsafe { MmapOptions::new().no_reserve_swap().map_copy(file) }
                .cannot("map")
                .map_err(|error| error.in_file(&opened.path))?;
            opened.map = Some(Arc::new(map.into()));
        }
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.0.len
    }

    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// How much is worth reading for a small request.
    pub fn read_ahead(&self) -> usize {
        self.0.file.read_ahead()
    }

    pub fn id(&self) -> usize {
        self.0.id
    }

    pub fn locate(&self, error: Error) -> Error {
        error.in_file(self.path())
    }

    #[inline]
    pub fn check_range(&self, offset: usize, len: usize) -> Result<()> {
        let check = || {
            let inside = offset.checked_add(len).is_some_and(|end| end <= self.len());
            ensure!(
                inside,
                Truncated,
                "the file is cut short: it has {} bytes, and {len} are needed at {offset}",
                self.len()
            );
            Ok(())
        };
        check().map_err(|error| self.locate(error))
    }

    pub fn read_at(&self, offset: usize, to: &mut [u8]) -> Result<()> {
        self.check_range(offset, to.len())?;
        self.0.file.read_at(offset, to).cannot("read").map_err(|error| self.locate(error))
    }

    /// Checks the range against the file before it allocates.
    pub fn read_vec(&self, offset: usize, len: usize) -> Result<Vec<u8>> {
        self.check_range(offset, len)?;
        let mut bytes = Vec::new();
        self.read_at(offset, resize_buffer(&mut bytes, len)?)?;
        Ok(bytes)
    }

    /// As [`Input::read_at`], but a series of small reads is served from larger ones.
    pub fn read_buffered(&self, offset: usize, to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        let ahead = self.0.file.read_ahead();
        let (id, start, block) = &mut scratch.block;
        if to.len() > ahead / 8 {
            return self.read_at(offset, to);
        } else if *id != self.id() {
            // One small read may be all that is wanted.
            *id = self.id();
            block.clear();
            return self.read_at(offset, to);
        }
        self.check_range(offset, to.len())?;
        if offset < *start || offset + to.len() > *start + block.len() {
            *start = offset;
            block.resize(ahead.min(self.len() - offset), 0);
            if self.read_at(offset, block).is_err() {
                // The fault may lie past what was asked for.
                block.clear();
                return self.read_at(offset, to);
            }
        }
        to.copy_from_slice(&block[offset - *start..][..to.len()]);
        Ok(())
    }

    pub fn mapped(&self, offset: usize, len: usize, alignment: usize) -> Option<HostBuffer> {
        HostBuffer::mapped(self.0.map.as_ref()?, offset..offset.checked_add(len)?, alignment)
    }
}
