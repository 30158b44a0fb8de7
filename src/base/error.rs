//! The one error type.

use std::fmt::{self, Write};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The cause of an [`Error`], for programs to match on.
///
/// Most calls fail in one of three ways, and their documentation says which.
///
/// # Reading
/// `NotFound` and `Io` come from the system. `Damaged` and `Truncated` say that the stored bytes
/// are wrong. `Foreign`, `Unsupported` and `TooNew` say that this build cannot read them. A read
/// may also end in `Limit`, `OutOfMemory` or `Cancelled`.
///
/// # Writing
/// `NotFound` and `Io` come from the system, and `Unsupported` from a format or a file system that
/// cannot hold what was given. A write may also end in `Limit` or `Cancelled`. Getting the values
/// to write can fail as reading or a view does.
///
/// # Views
/// `Busy` if a view that conflicts is held through an alias, `OutOfMemory` if a side cannot be
/// allocated, and `Device` if a GPU is absent or a copy fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A file or folder does not exist.
    NotFound,
    /// A state has no value of that name, or a store has no such step.
    Missing,
    /// A key or a step is already there.
    AlreadyExists,
    /// The system refused a read or a write.
    Io,
    /// A file breaks its format's rules or fails a checksum.
    Damaged,
    /// A file ends too early.
    Truncated,
    /// The bytes are in no format that we know, or not in the one that was asked for.
    Foreign,
    /// A file needs a later release.
    TooNew,
    /// The request is understood, but the format or this build cannot serve it.
    Unsupported,
    /// A size is past one of the [`Limits`](crate::Limits), or does not fit in 64 bits.
    Limit,
    /// Names, types or shapes disagree.
    Mismatch,
    /// An argument makes no sense.
    InvalidInput,
    /// A view or a resource that conflicts with this one is in use.
    Busy,
    /// Host or device memory could not be allocated.
    OutOfMemory,
    /// A GPU is absent, or failed.
    Device,
    /// The work was stopped through [`Progress::cancel`](crate::Progress::cancel).
    Cancelled,
}

/// A failure, with the file and the blob that it concerns.
///
/// Its text is one line that is safe to print: control characters in names are escaped.
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    file: Option<PathBuf>,
    blob: Option<String>,
    cause: Option<Arc<io::Error>>,
}

impl Error {
    /// Makes an error, for your own operators and layouts to return.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            kind,
            message: message.into(),
            file: None,
            blob: None,
            cause: None,
        }))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The file concerned, if there is one.
    pub fn file(&self) -> Option<&Path> {
        self.0.file.as_deref()
    }

    /// The flat name of the blob or value concerned, if there is one.
    pub fn blob(&self) -> Option<&str> {
        self.0.blob.as_deref()
    }

    /// The system's error behind this one, if there is one.
    pub fn io_error(&self) -> Option<&io::Error> {
        self.0.cause.as_deref()
    }

    /// Whether the fault is in the stored bytes, so that trying again cannot help.
    pub fn is_damage(&self) -> bool {
        matches!(self.kind(), ErrorKind::Damaged | ErrorKind::Truncated)
    }

    /// Whether the stored bytes are bad or gone, as opposed to our failing to read them.
    pub(crate) fn is_loss(&self) -> bool {
        self.is_damage() || self.kind() == ErrorKind::NotFound
    }

    /// Whether the disk cannot read one place. That may pass, so it proves no loss; but the rest of
    /// the file is worth reading.
    pub(crate) fn is_bad_sector(&self) -> bool {
        // File systems with checksums of their own give Linux's EBADMSG or EUCLEAN.
        let codes: &[i32] = if cfg!(target_os = "linux") {
            &[5, 74, 117]
        } else if cfg!(unix) {
            &[5]
        } else {
            &[23]
        };
        self.io_error().and_then(io::Error::raw_os_error).is_some_and(|code| codes.contains(&code))
    }

    /// Whether there is no room on the disk, or in the user's quota.
    pub(crate) fn is_disk_full(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        self.io_error().is_some_and(|cause| matches!(cause.kind(), StorageFull | QuotaExceeded))
    }

    /// The loss or the bad sector that a check found, if any. Other failures stay errors.
    pub(crate) fn faults(check: Result<()>) -> Result<Vec<Self>> {
        match check {
            Err(error) if error.is_loss() || error.is_bad_sector() => Ok(vec![error]),
            other => other.map(|()| Vec::new()),
        }
    }

    /// For a file that must be in our format. One that is not, such as the zeros that a power cut
    /// can leave, is damaged.
    pub(crate) fn foreign_as_damage(self) -> Self {
        if self.kind() == ErrorKind::Foreign { self.with_kind(ErrorKind::Damaged) } else { self }
    }

    /// The cause in words, without the file, the blob or the system's error.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    /// Puts words before the message.
    pub(crate) fn context(mut self, words: impl fmt::Display) -> Self {
        self.0.message = format!("{words}: {}", self.0.message);
        self
    }

    /// `action` completes "cannot ...".
    #[cold]
    pub(crate) fn io(action: &str, cause: io::Error) -> Self {
        // Our own errors cross `Read` and `Write` wrapped in an `io::Error`.
        let cause = match cause.downcast::<Self>() {
            Ok(ours) => return ours,
            Err(cause) => cause,
        };
        let kind = match cause.kind() {
            io::ErrorKind::UnexpectedEof => {
                return Self::new(ErrorKind::Truncated, "the file is cut short");
            }
            io::ErrorKind::NotFound => ErrorKind::NotFound,
            io::ErrorKind::OutOfMemory => ErrorKind::OutOfMemory,
            _ => ErrorKind::Io,
        };
        let mut error = Self::new(kind, format!("cannot {action}"));
        error.0.cause = Some(Arc::new(cause));
        error
    }

    /// Names the file, unless a deeper call has: that one knew better.
    #[must_use]
    pub fn in_file(mut self, file: impl AsRef<Path>) -> Self {
        self.0.file.get_or_insert_with(|| super::address::shown(file.as_ref()));
        self
    }

    /// Names the blob, in the place of any earlier name: the outermost call has the one that the user gave.
    #[must_use]
    pub fn in_blob(mut self, name: &str) -> Self {
        if self.0.kind != ErrorKind::Cancelled {
            self.0.blob = Some(name.to_owned());
        }
        self
    }
}

/// Shows text with the characters that could drive a terminal escaped.
///
/// ```
/// assert_eq!(parablob::escape("a\u{1b}[2Jé").to_string(), r"a\u{1b}[2Jé");
/// ```
pub fn escape(text: &str) -> impl fmt::Display {
    struct Escaped<'a>(&'a str);
    impl fmt::Display for Escaped<'_> {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            self.0.chars().try_for_each(|c| {
                let reorders = matches!(c, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
                if c.is_control() || reorders { write!(f, "{}", c.escape_default()) } else { f.write_char(c) }
            })
        }
    }
    Escaped(text)
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(file) = self.file() {
            write!(f, "{}: ", escape(&file.to_string_lossy()))?;
        }
        if let Some(blob) = self.blob() {
            write!(f, "\"{}\": ", escape(blob))?;
        }
        write!(f, "{}", escape(&self.0.message))?;
        self.io_error().map_or(Ok(()), |cause| write!(f, ": {}", escape(&cause.to_string())))
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {
    /// The system's error is part of this one's text, so it is no source too: a report would print it
    /// twice. [`Error::io_error`] gives it.
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.io_error()?.source()
    }
}

impl From<Error> for io::Error {
    /// Of the nearest kind. The error itself is inside, for [`io::Error::downcast`].
    fn from(error: Error) -> Self {
        use ErrorKind::*;
        let kind = error.io_error().map(io::Error::kind).unwrap_or(match error.kind() {
            NotFound | Missing => io::ErrorKind::NotFound,
            AlreadyExists => io::ErrorKind::AlreadyExists,
            Truncated => io::ErrorKind::UnexpectedEof,
            Damaged | Foreign | TooNew | Mismatch => io::ErrorKind::InvalidData,
            InvalidInput | Limit => io::ErrorKind::InvalidInput,
            Unsupported => io::ErrorKind::Unsupported,
            Busy => io::ErrorKind::ResourceBusy,
            OutOfMemory => io::ErrorKind::OutOfMemory,
            Io | Device | Cancelled => io::ErrorKind::Other,
        });
        Self::new(kind, error)
    }
}

impl From<std::convert::Infallible> for Error {
    fn from(never: std::convert::Infallible) -> Self {
        match never {}
    }
}

/// For what the user must hear when there is no call left to return it from.
pub(crate) fn print_unheard(message: impl fmt::Display) {
    // Not `eprintln`, which panics if standard error is closed.
    drop(io::Write::write_all(&mut io::stderr(), format!("parablob: {message}\n").as_bytes()));
}

/// Adds to an I/O failure what was being done.
pub(crate) trait IoContext<T> {
    fn cannot(self, action: &str) -> Result<T>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn cannot(self, action: &str) -> Result<T> {
        self.map_err(|cause| Error::io(action, cause))
    }
}

macro_rules! err {
    ($kind:ident, $($message:tt)+) => {
        $crate::base::error::Error::new($crate::base::error::ErrorKind::$kind, format!($($message)+))
    };
}

macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::base::error::err!($kind, $($message)+));
        }
    };
}

pub(crate) use {ensure, err};
