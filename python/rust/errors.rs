//! The library's errors and warnings as the package's, and back.

use std::io;

use parablob::{Error, ErrorKind, Warning};
use pyo3::exceptions::{PyMemoryError, PyOSError};
use pyo3::prelude::*;

/// The exception for each kind. A subclass comes before its base.
const CLASSES: [(ErrorKind, &str); 13] = [
    (ErrorKind::NotFound, "NotFoundError"),
    (ErrorKind::AlreadyExists, "ExistsError"),
    (ErrorKind::Io, "StorageError"),
    (ErrorKind::Truncated, "TruncatedError"),
    (ErrorKind::Damaged, "DamagedError"),
    (ErrorKind::TooNew, "TooNewError"),
    (ErrorKind::Foreign, "FormatError"),
    (ErrorKind::Unsupported, "UnsupportedError"),
    (ErrorKind::Limit, "LimitError"),
    (ErrorKind::Mismatch, "MismatchError"),
    (ErrorKind::Missing, "MissingError"),
    (ErrorKind::InvalidInput, "InvalidError"),
    (ErrorKind::OutOfMemory, "OutOfMemoryError"),
];

const ENOENT: i32 = 2;

fn package(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import("parablob._errors")
}

fn instance<'py>(py: Python<'py>, error: &Error, text: String) -> PyResult<Bound<'py, PyAny>> {
    let cause = error.io_error();
    let class = match CLASSES.iter().find(|(kind, _)| *kind == error.kind()) {
        _ if cause.is_some_and(|cause| cause.kind() == io::ErrorKind::PermissionDenied) => {
            "DeniedError"
        }
        Some((_, class)) => class,
        None => "Error",
    };
    let exception = package(py)?.getattr(class)?.call1((text,))?;
    let file = error.file().map(|file| file.display().to_string());
    exception.setattr("file", &file)?;
    exception.setattr("name", error.blob())?;
    exception.setattr("_cause", error.message())?;
    if exception.is_instance_of::<PyOSError>() {
        let code = cause.and_then(io::Error::raw_os_error);
        exception.setattr("filename", file)?;
        exception.setattr(
            "errno",
            if error.kind() == ErrorKind::NotFound { Some(ENOENT) } else { code },
        )?;
    }
    Ok(exception)
}

/// An exception with the error's kind, file and blob, whose text is `text`.
pub fn exception_saying(error: &Error, text: String) -> PyErr {
    Python::attach(|py| instance(py, error, text).map_or_else(|failure| failure, PyErr::from_value))
}

pub fn to_exception(error: Error) -> PyErr {
    exception_saying(&error, error.to_string())
}

pub fn exception(kind: ErrorKind, message: impl Into<String>) -> PyErr {
    to_exception(Error::new(kind, message))
}

/// An exception that Python raised inside the library's work, as an error of the nearest kind.
pub fn to_error(py: Python<'_>, exception: &PyErr) -> Error {
    let value = exception.value(py);
    let is_a = |class: &str| {
        let class = package(py).and_then(|module| module.getattr(class));
        class.and_then(|class| value.is_instance(&class)).unwrap_or(false)
    };
    let kind = match CLASSES.iter().find(|(_, class)| is_a(class)) {
        Some((kind, _)) => *kind,
        None if exception.is_instance_of::<PyMemoryError>(py) => ErrorKind::OutOfMemory,
        None => ErrorKind::Io,
    };
    let text = |name| value.getattr(name).and_then(|text| text.extract::<String>()).ok();
    let (Some(cause), Some(file)) = (text("_cause"), text("file")) else {
        return Error::new(kind, value.to_string());
    };
    let error = Error::new(kind, cause).in_file(file);
    match text("name") {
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
