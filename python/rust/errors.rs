//! The library's errors as the package's exceptions.

use pyo3::prelude::*;

pub fn exception(
    kind: &str,
    message: String,
    file: Option<String>,
    name: Option<&str>,
    errno: Option<i32>,
) -> PyErr {
    Python::attach(|py| {
        let made = py.import("parablob._errors").and_then(|module| {
            module.call_method1("from_native", (kind, message, file, name, errno))
        });
        made.map_or_else(|failure| failure, PyErr::from_value)
    })
}

pub fn to_exception(error: parablob::Error) -> PyErr {
    let file = error.file().map(|file| file.display().to_string());
    let errno = error.io_error().and_then(std::io::Error::raw_os_error);
    exception(&format!("{:?}", error.kind()), error.to_string(), file, error.blob(), errno)
}

pub trait Raise<T> {
    fn raise(self) -> PyResult<T>;
}

impl<T> Raise<T> for parablob::Result<T> {
    fn raise(self) -> PyResult<T> {
        self.map_err(to_exception)
    }
}
