"""Paths and file objects, as the native code takes them."""

import io
import os
import shutil
import tempfile
import weakref
from typing import IO, Any

from . import _native
from ._errors import InvalidError
from ._settings import Limits

PathLike = str | os.PathLike[str]
Place = str | bytes | os.PathLike[Any] | IO[bytes] | io.IOBase

_REWOUND_SLOWLY = ("gzip", "bz2", "lzma", "zipfile", "compression")


def _is_path(place: object) -> bool:
    return isinstance(place, str | bytes | os.PathLike)


def _stream(file: Any, method: str) -> tuple[Any, str]:
    if not hasattr(file, method):
        raise InvalidError(f"a {type(file).__name__} is neither a path nor a file with `{method}`")
    if isinstance(file, io.TextIOBase):
        raise InvalidError("the file is open for text; open it in binary mode")
    name = getattr(file, "name", None)
    return file, name if isinstance(name, str) else "(a file object)"


def to_write(place: Any) -> Any:
    return os.fsdecode(place) if _is_path(place) else _stream(place, "write")


class _Spool:
    """A copy of a stream that cannot seek, on the disk for as long as it is read."""

    def __init__(self, stream: Any) -> None:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        shutil.copyfileobj(stream, file, 1 << 20)
        file.seek(0)
        self.read, self.seek, self.tell = file.read, file.seek, file.tell


def _to_read(place: Any) -> Any:
    if _is_path(place):
        return os.fsdecode(place)
    file, name = _stream(place, "read")
    can_seek = hasattr(file, "seekable") and file.seekable()
    is_slow = type(file).__module__.partition(".")[0] in _REWOUND_SLOWLY
    return (file if can_seek and not is_slow else _Spool(file)), name


def open_file(
    place: Any,
    *,
    format: str | None = None,
    verify: bool = True,
    mmap: bool = False,
    limits: Limits | None = None,
) -> _native.File:
    return _native.File(
        _to_read(place), format=format, verify=verify, mmap=mmap, limits=dict(limits or {})
    )
