"""The exceptions and warnings. Most exceptions also derive from the matching built-in one."""

import inspect
import warnings


class Error(Exception):
    """The base of every exception that parablob raises."""

    file: str | None = None
    """The file concerned, if there is one."""
    name: str | None = None
    """The flat name of the value concerned, if there is one."""

    _cause: str | None = None
    """The library's message, without the file and the name."""

    def __str__(self) -> str:
        return str(self.args[0]) if self.args else ""


class StorageError(Error, OSError):
    """The system or the server refused a read or a write."""


class NotFoundError(StorageError, FileNotFoundError):
    """A file does not exist."""


class ExistsError(StorageError, FileExistsError):
    """A step or a key is there already."""


class DeniedError(StorageError, PermissionError):
    """The system does not permit it."""


class MissingError(Error, KeyError):
    """There is no such name, or no such step."""


class DamagedError(Error):
    """The stored bytes break their format's rules, or fail a checksum."""


class TruncatedError(DamagedError):
    """A file ends too early."""


class FormatError(Error, ValueError):
    """The bytes are in no format that parablob knows."""


class TooNewError(FormatError):
    """A file needs a later release."""


class UnsupportedError(Error, TypeError):
    """An object cannot be saved, or a format or a framework cannot hold something."""


class LimitError(Error, ValueError):
    """A size is past one of the limits."""


class MismatchError(Error, ValueError):
    """Names, types or shapes disagree."""


class AbsentError(MismatchError, MissingError):
    """A checkpoint has no value for something that is to be loaded."""


class InvalidError(Error, ValueError):
    """An argument makes no sense."""


class OutOfMemoryError(Error, MemoryError):
    """Memory could not be allocated."""


def warn(kind: str, text: str, subject: str | None = None) -> None:
    """Gives a `UserWarning` that has the `kind` and the `subject` of the library's warnings."""
    warning = UserWarning(text)
    vars(warning).update(kind=kind, subject=subject)
    level, frame = 1, inspect.currentframe()
    # The warning points to the first line outside parablob, which is usually the user's. If that
    # line is in another installed library, it points to our outermost line instead.
    while frame and frame.f_back and frame.f_globals.get("__name__", "").startswith(__package__):
        frame = frame.f_back
        is_ours = frame.f_globals.get("__name__", "").startswith(__package__)
        if is_ours or "site-packages" not in frame.f_code.co_filename:
            level += 1
    warnings.warn(warning, stacklevel=level)
