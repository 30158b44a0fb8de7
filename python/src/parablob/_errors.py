"""The exceptions. Each is also the built-in one that Python users would try to catch."""

import errno


class Error(Exception):
    """The base of every exception that parablob raises."""

    file: str | None = None
    """The file concerned, if there is one."""
    name: str | None = None
    """The flat name of the value concerned, if there is one."""

    def __str__(self) -> str:
        return str(self.args[0]) if self.args else ""


class StorageError(Error, OSError):
    """The system or the server refused a read or a write."""


class NotFoundError(StorageError, FileNotFoundError):
    """A file does not exist."""


class ExistsError(StorageError, FileExistsError):
    """A step or a key is there already."""


class _PermissionError(StorageError, PermissionError):
    pass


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


class InvalidError(Error, ValueError):
    """An argument makes no sense."""


class OutOfMemoryError(Error, MemoryError):
    """Memory could not be allocated."""


_BY_KIND: dict[str, type[Error]] = {
    "NotFound": NotFoundError,
    "Missing": MissingError,
    "AlreadyExists": ExistsError,
    "Io": StorageError,
    "Damaged": DamagedError,
    "Truncated": TruncatedError,
    "Foreign": FormatError,
    "TooNew": TooNewError,
    "Unsupported": UnsupportedError,
    "Limit": LimitError,
    "Mismatch": MismatchError,
    "InvalidInput": InvalidError,
    "OutOfMemory": OutOfMemoryError,
}


def from_native(
    kind: str, message: str, file: str | None, name: str | None, code: int | None
) -> Error:
    is_denied = code in (errno.EACCES, errno.EPERM)
    error = (_PermissionError if is_denied else _BY_KIND.get(kind, Error))(message)
    error.file, error.name = file, name
    if isinstance(error, OSError):
        error.filename = file
        error.errno = errno.ENOENT if kind == "NotFound" else code
    return error
