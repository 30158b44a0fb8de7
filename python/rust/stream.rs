//! Python's file objects as readers and writers.

use std::io::{self, Read, Seek, SeekFrom, Write};

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;

use crate::waiting::call_back;

/// The most that is copied for one call.
const PIECE: usize = 1 << 20;

pub struct Stream(pub Py<PyAny>);

impl Stream {
    fn call<T>(&self, call: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> io::Result<T> {
        call_back(|py| call(self.0.bind(py))).map_err(io::Error::other)
    }
}

impl Read for Stream {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        let wanted = to.len().min(PIECE);
        let bytes: PyBackedBytes =
            self.call(|file| Ok(file.call_method1("read", (wanted,))?.extract()?))?;
        (&bytes[..]).read(to)
    }
}

impl Seek for Stream {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        let place = match position {
            SeekFrom::Start(offset) => (i128::from(offset), 0),
            SeekFrom::Current(offset) => (offset.into(), 1),
            SeekFrom::End(offset) => (offset.into(), 2),
        };
        self.call(|file| file.call_method1("seek", place).and(file.call_method0("tell"))?.extract())
    }
}

impl Write for Stream {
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
