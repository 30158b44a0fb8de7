//! Paths, and Python's file objects as readers and writers.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;

use crate::settings::invalid;
use crate::waiting::call_back;

/// The most that is copied for one call.
const PIECE: usize = 1 << 20;

/// A path from text, bytes or a path object.
pub fn path_of(object: &Bound<'_, PyAny>) -> Option<PathBuf> {
    let os = object.py().import("os").ok()?;
    os.call_method1("fsdecode", (object,)).and_then(|text| text.extract()).ok()
}

pub enum PathOrFile {
    Path(PathBuf),
    /// A file object, and a name for it.
    File(FileObject, PathBuf),
}

impl PathOrFile {
    /// `method` is `read` or `write`.
    pub fn new(object: &Bound<'_, PyAny>, method: &str) -> PyResult<Self> {
        if let Some(path) = path_of(object) {
            return Ok(Self::Path(path));
        }
        if !object.hasattr(method)? {
            let class = object.get_type().name()?;
            return Err(invalid(format!("a {class} is neither a path nor a file with `{method}`")));
        }
        if object.is_instance(&object.py().import("io")?.getattr("TextIOBase")?)? {
            return Err(invalid("the file is open for text; open it in binary mode"));
        }
        let name = object.getattr("name").and_then(|name| name.extract::<String>());
        let name = name.unwrap_or_else(|_| "(a file object)".into());
        Ok(Self::File(FileObject(object.clone().unbind()), name.into()))
    }
}

pub struct FileObject(pub Py<PyAny>);

impl FileObject {
    /// Whether it can be read in any order. A compressed one starts again at each step back.
    pub fn seeks_quickly(&self, py: Python<'_>) -> PyResult<bool> {
        const COMPRESSED: [&str; 5] = ["gzip", "bz2", "lzma", "zipfile", "compression"];
        let file = self.0.bind(py);
        let module = file.get_type().module()?.to_string();
        let is_compressed = COMPRESSED.contains(&module.split('.').next().unwrap_or_default());
        Ok(!is_compressed
            && file.hasattr("seekable")?
            && file.call_method0("seekable")?.is_truthy()?)
    }

    /// A copy of the rest of it, on the disk for as long as that is open.
    pub fn spooled(self) -> io::Result<std::fs::File> {
        let mut copy = tempfile::tempfile()?;
        io::copy(&mut io::BufReader::with_capacity(PIECE, self), &mut copy)?;
        copy.rewind().map(|()| copy)
    }

    fn call<T>(&self, call: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> io::Result<T> {
        call_back(|py| call(self.0.bind(py))).map_err(io::Error::other)
    }
}

impl Read for FileObject {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        let wanted = to.len().min(PIECE);
        let bytes: PyBackedBytes =
            self.call(|file| Ok(file.call_method1("read", (wanted,))?.extract()?))?;
        (&bytes[..]).read(to)
    }
}

impl Seek for FileObject {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        let place = match position {
            SeekFrom::Start(offset) => (i128::from(offset), 0),
            SeekFrom::Current(offset) => (offset.into(), 1),
            SeekFrom::End(offset) => (offset.into(), 2),
        };
        self.call(|file| file.call_method1("seek", place).and(file.call_method0("tell"))?.extract())
    }
}

impl Write for FileObject {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(PIECE)];
        self.call(|file| {
            let written = file.call_method1("write", (PyBytes::new(file.py(), piece),))?;
            // Only a raw file takes less than all, or nothing at all when it would block. What
            // others return may be nothing, or a count after compression.
            match file.is_instance(&file.py().import("io")?.getattr("RawIOBase")?)? {
                true => Ok(written.extract::<Option<usize>>()?.unwrap_or(0)),
                false => Ok(piece.len()),
            }
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        self.call(|file| file.getattr_opt("flush")?.map_or(Ok(()), |flush| flush.call0().map(drop)))
    }
}
