//! A file that is open for reading.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use memmap2::{MmapOptions, MmapRaw};

use super::bulk::{BulkReads, Inspect};
use crate::base::error::{Error, IoContext, Result, ensure};
use crate::base::hash::{Hasher, hash};
use crate::base::sync::lock;
use crate::flow::{MayMap, Scratch, Wanted};
use crate::memory::{HostBuffer, resize_buffer};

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

impl ReadFile for bytes::Bytes {
    fn read_at(&self, offset: usize, to: &mut [u8]) -> io::Result<()> {
        to.copy_from_slice(
            self.get(offset..offset + to.len()).ok_or(io::ErrorKind::UnexpectedEof)?,
        );
        Ok(())
    }
}

/// A user's stream, and where in it the file starts.
struct UserReader<R>(Mutex<R>, u64);

impl<R: Read + Seek + Send> ReadFile for UserReader<R> {
    fn read_at(&self, offset: usize, to: &mut [u8]) -> io::Result<()> {
        let mut reader = lock(&self.0);
        reader.seek(SeekFrom::Start(self.1 + offset as u64))?;
        reader.read_exact(to)
    }
}

/// A stretch of another file.
struct Window(Input, usize);

impl ReadFile for Window {
    fn read_at(&self, offset: usize, to: &mut [u8]) -> io::Result<()> {
        self.0.0.file.read_at(self.1 + offset, to)
    }

    fn read_ahead(&self) -> usize {
        self.0.read_ahead()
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
    bulk: BulkReads,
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
            bulk: BulkReads::default(),
        }))
    }

    pub fn from_bytes(bytes: bytes::Bytes, path: impl Into<PathBuf>) -> Self {
        let len = bytes.len();
        Self::new(Box::new(bytes), len, path.into())
    }

    pub fn from_reader(
        mut reader: impl Read + Seek + Send + 'static,
        path: PathBuf,
    ) -> Result<Self> {
        let mut ends = || Ok((reader.stream_position()?, reader.seek(SeekFrom::End(0))?));
        let ends: io::Result<_> = ends();
        let (start, end) = ends.cannot("seek").map_err(|error| error.in_file(&path))?;
        let len = end.saturating_sub(start) as usize;
        Ok(Self::new(Box::new(UserReader(Mutex::new(reader), start)), len, path))
    }

    /// A file that lies inside this one. Errors have this one's name.
    pub fn window(&self, offset: usize, len: usize) -> Result<Self> {
        self.check_range(offset, len)?;
        Ok(Self::new(Box::new(Window(self.clone(), offset)), len, self.path().into()))
    }

    /// Maps a local file that was just opened, if the user has allowed that.
    pub fn mapped_if(mut self, allowed: Option<MayMap>) -> Result<Self> {
        let opened = Arc::get_mut(&mut self.0).expect("it was just opened");
        if let Some(file) = allowed.and(opened.file.local_file()) {
            // SAFETY: a `MayMap` is the promise that the file does not change.
            let map = unsafe { MmapOptions::new().no_reserve_swap().map_copy(file) }
                .cannot("map")
                .map_err(|error| error.in_file(&opened.path))?;
            opened.map = Some(Arc::new(map.into()));
        }
        Ok(self)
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

    pub fn add_location(&self, error: Error) -> Error {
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
        check().map_err(|error| self.add_location(error))
    }

    pub fn read_at(&self, offset: usize, to: &mut [u8]) -> Result<()> {
        self.check_range(offset, to.len())?;
        self.0.file.read_at(offset, to).cannot("read").map_err(|error| self.add_location(error))
    }

    /// Checks the range against the file before it allocates.
    pub fn read_vec(&self, offset: usize, len: usize) -> Result<Vec<u8>> {
        self.check_range(offset, len)?;
        let mut bytes = Vec::new();
        self.read_at(offset, resize_buffer(&mut bytes, len)?)?;
        Ok(bytes)
    }

    /// As [`Input::read_at`], for values. A series of small reads is served from larger ones, and a
    /// large one may go past the page cache.
    pub fn read_buffered(&self, offset: usize, to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        if self.is_small(to.len()) {
            self.check_range(offset, to.len())?;
            let ahead = self.len().min(offset + self.read_ahead());
            let fetch = |start, block: &mut [u8]| self.read_at(start, block).is_ok();
            if let Some(bytes) =
                scratch.gatherer.serve(self.id(), offset..offset + to.len(), ahead, fetch)
            {
                to.copy_from_slice(bytes);
                return Ok(());
            }
            return self.read_at(offset, to);
        }
        self.read_large(offset, to, scratch, None)
    }

    /// As [`Input::read_buffered`], and shows the bytes to `inspect` in order, at no second pass
    /// through memory.
    pub fn read_inspected(
        &self,
        offset: usize,
        to: &mut [u8],
        scratch: &mut Scratch,
        inspect: Inspect<'_>,
    ) -> Result<()> {
        if self.is_small(to.len()) {
            return self.read_buffered(offset, to, scratch).map(|()| inspect(to));
        }
        self.read_large(offset, to, scratch, Some(inspect))
    }

    /// As [`Input::read_buffered`], and gives the hash of the bytes.
    pub fn read_hashed(&self, offset: usize, to: &mut [u8], scratch: &mut Scratch) -> Result<u128> {
        if self.is_small(to.len()) {
            return self.read_buffered(offset, to, scratch).map(|()| hash(to));
        }
        let mut hasher = Hasher::new();
        self.read_large(offset, to, scratch, Some(&mut |slice| hasher.write(slice)))?;
        Ok(hasher.finish_128())
    }

    fn is_small(&self, len: usize) -> bool {
        len <= self.read_ahead() / 2
    }

    fn read_large(
        &self,
        offset: usize,
        to: &mut [u8],
        scratch: &mut Scratch,
        inspect: Option<Inspect<'_>>,
    ) -> Result<()> {
        let Some(file) = self.0.file.local_file() else {
            self.read_at(offset, to)?;
            if let Some(inspect) = inspect {
                inspect(to);
            }
            return Ok(());
        };
        self.check_range(offset, to.len())?;
        let read = self.0.bulk.read(file, offset, to, scratch, inspect);
        read.cannot("read").map_err(|error| self.add_location(error))
    }

    /// When a local file was last written.
    pub fn modified(&self) -> Option<SystemTime> {
        self.0.file.local_file()?.metadata().ok()?.modified().ok()
    }

    /// Says that [`Input::read_buffered`] is about to be asked for these bytes.
    pub fn announce(&self, offset: usize, len: usize, wanted: &mut Wanted) {
        if offset.checked_add(len).is_some_and(|end| end <= self.len()) {
            wanted.add(self.id(), offset..offset + len, self.read_ahead());
        }
    }

    pub fn is_mapped(&self) -> bool {
        self.0.map.is_some()
    }

    pub fn mapped(&self, offset: usize, len: usize, alignment: usize) -> Option<HostBuffer> {
        HostBuffer::mapped(self.0.map.as_ref()?, offset..offset.checked_add(len)?, alignment)
    }
}
