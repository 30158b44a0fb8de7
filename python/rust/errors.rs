//! The library's errors and warnings as the package's, and back.

use std::path::PathBuf;

use parablob::{Error, ErrorKind, Warning};
use pyo3::prelude::*;

/// The kinds that have an exception of their own.
const KINDS: [ErrorKind; 13] = {
    use ErrorKind::*;
    [
        NotFound,
        Missing,
        AlreadyExists,
        Io,
        Damaged,
        Truncated,
        Foreign,
        TooNew,
        Unsupported,
        Limit,
        Mismatch,
        InvalidInput,
        OutOfMemory,
    ]
};

fn package(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import("parablob._errors")
}

/// An exception with the error's kind, file and blob, whose text is `text`.
pub fn exception_saying(error: &Error, text: String) -> PyErr {
    let file = error.file().map(|file| file.display().to_string());
    let errno = error.io_error().and_then(std::io::Error::raw_os_error);
    let kind = format!("{:?}", error.kind());
    let parts = (kind, text, error.message(), file, error.blob(), errno);
    Python::attach(|py| {
        let made = package(py).and_then(|module| module.call_method1("from_native", parts));
        made.map_or_else(|failure| failure, PyErr::from_value)
    })
}

pub fn to_exception(error: Error) -> PyErr {
    exception_saying(&error, error.to_string())
}

pub fn exception(kind: ErrorKind, message: impl Into<String>) -> PyErr {
    to_exception(Error::new(kind, message))
}

/// An exception that Python raised inside the library's work, as an error of the nearest kind.
pub fn to_error(py: Python<'_>, exception: &PyErr) -> Error {
    let parts = package(py)
        .and_then(|module| module.call_method1("to_native", (exception.value(py),)))
        .and_then(|parts| parts.extract::<(String, String, Option<PathBuf>, Option<String>)>());
    let Ok((kind, message, file, blob)) = parts else {
        return Error::new(ErrorKind::Io, exception.to_string());
    };
    let kind = KINDS.into_iter().find(|known| format!("{known:?}") == kind);
    let mut error = Error::new(kind.unwrap_or(ErrorKind::Io), message);
    if let Some(file) = file {
        error = error.in_file(file);
    }
    match blob {
        Some(blob) => error.in_blob(&blob),
        None => error,
    }
}

/// A warning as the arguments of the package's `warn`: its kind, its text and its subject.
pub type WarningFields = (String, String, Option<String>);

pub fn fields_of(warning: &Warning) -> WarningFields {
    (format!("{:?}", warning.kind()), warning.to_string(), warning.subject().map(String::from))
}

pub fn warn(py: Python<'_>, warnings: &[Warning]) -> PyResult<()> {
    for warning in warnings {
        package(py)?.call_method1("warn", fields_of(warning))?;
    }
    Ok(())
}

pub trait Raise<T> {
    fn raise(self) -> PyResult<T>;
}

impl<T> Raise<T> for parablob::Result<T> {
    fn raise(self) -> PyResult<T> {
        self.map_err(to_exception)
    }
}
