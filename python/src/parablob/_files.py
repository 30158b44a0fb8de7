"""Saving and loading files."""

import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from . import _native
from ._decode import Decoder, Framework
from ._encode import Encoder
from ._errors import InvalidError
from ._settings import Limits, SaveSettings
from ._targets import Targets

PathLike = str | os.PathLike[str]


def warn_of(messages: list[str]) -> None:
    for message in messages:
        warnings.warn(message, stacklevel=3)


def save(
    obj: Any,
    path: PathLike,
    compress: bool = False,
    *,
    metadata: Mapping[str, str] | None = None,
    durable: bool = True,
    format: str | None = None,
    limits: Limits | None = None,
) -> None:
    """Saves any nest of tensors, arrays and plain values as a .pblob file.

    The file is replaced atomically and, unless `durable` is false, survives a power cut once this
    returns. An object that cannot be saved fails before the file is touched.

    Under another format's extension it writes that format if nothing is lost by it, and otherwise
    ours, with a warning. `format` names the one to write; what that cannot hold is warned of.
    """
    settings = SaveSettings(
        format=format,
        metadata=dict(metadata or {}),
        compress=compress,
        durable=durable,
        limits=dict(limits or {}),
    )
    warn_of(_native.save(obj, Encoder(), path, settings))


def load(
    path: PathLike,
    *,
    device: Any = None,
    framework: Framework | None = None,
    mmap: bool = False,
    verify: bool = True,
    format: str | None = None,
    limits: Limits | None = None,
) -> Any:
    """Loads a checkpoint of any supported format, or a step written `STORE@STEP`.

    Tensors go to `device`, or to the CPU. With `mmap` they are the file's own pages, copied when
    written; the file may then be replaced or deleted, but must not be changed in place.
    """
    decoder = Decoder(framework, device)
    file = _native.File(path, format=format, verify=verify, mmap=mmap, limits=dict(limits or {}))
    warn_of(file.warnings)
    return file.load(decoder)


def open(
    path: PathLike,
    *,
    device: Any = None,
    framework: Framework | None = None,
    verify: bool = True,
    format: str | None = None,
    limits: Limits | None = None,
) -> "Checkpoint":
    """Opens a checkpoint, reading only its index."""
    file = _native.File(path, format=format, verify=verify, mmap=False, limits=dict(limits or {}))
    return Checkpoint(file, framework, device)


@dataclass(frozen=True)
class LoadReport:
    """The names that a load that is not strict could not pair up."""

    missing: list[str]
    unused: list[str]


def load_into(
    path: PathLike, target: Any, *, strict: bool = True, limits: Limits | None = None
) -> LoadReport:
    """Fills the tensors of a module or a nest in place. See `Checkpoint.load_into`."""
    return open(path, limits=limits).load_into(target, strict=strict)


class Checkpoint(Mapping[str, Any]):
    """An open checkpoint: a mapping from flat names to values, which are read when asked for.

    A flat name is a path in the tree, joined by dots. Iteration gives the leaves; the name of a
    subtree can be looked up too.
    """

    def __init__(self, file: _native.File, framework: Framework | None, device: Any) -> None:
        Decoder(framework, device)
        warn_of(file.warnings)
        self._opened: _native.File | None = file
        self._choices = (framework, device)

    @property
    def _file(self) -> _native.File:
        if self._opened is None:
            raise InvalidError("the checkpoint is closed")
        return self._opened

    @property
    def format(self) -> str:
        return self._file.format

    @property
    def metadata(self) -> dict[str, str]:
        return self._file.metadata

    def __getitem__(self, name: str) -> Any:
        return self._read(name, None)

    def _read(self, name: str, bounds: list[tuple[int, int]] | None) -> Any:
        return self._file.read(Decoder(*self._choices), name, bounds)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._file

    def __iter__(self) -> Iterator[str]:
        return iter(self._file.names())

    def __len__(self) -> int:
        return len(self._file.names())

    def lazy(self, name: str) -> "LazyTensor":
        """A tensor's type and shape, and a way to read a part of it."""
        dtype, shape = self._file.describe(name)
        return LazyTensor(self, name, dtype, tuple(shape))

    def load_into(self, target: Any, *, strict: bool = True) -> LoadReport:
        """Fills the tensors and arrays of a module or a nest in place, by flat name.

        Types and shapes are checked before anything is written; so are the names, if `strict`.
        Plain values are left as they are.
        """
        targets = Targets(target)
        report = LoadReport(*self._file.load_into(targets.capsules(), strict=strict))
        targets.finish(set(report.missing))
        return report

    def close(self) -> None:
        """Lets go of the file. What has been read stays valid."""
        self._opened = None

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return (
            f"<Checkpoint: {self.format}, {len(self)} values>"
            if self._opened
            else "<Checkpoint: closed>"
        )


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """A saved tensor. Indexing it with integers, slices and `...` reads only what is needed."""

    _checkpoint: Checkpoint
    name: str
    dtype: str
    shape: tuple[int, ...]

    def __getitem__(self, index: Any) -> Any:
        parts = list(index) if isinstance(index, tuple) else [index]
        if Ellipsis in parts:
            at = parts.index(Ellipsis)
            parts[at : at + 1] = [slice(None)] * (len(self.shape) - len(parts) + 1)
        if len(parts) > len(self.shape):
            raise IndexError(f"{len(parts)} indices for the shape {self.shape}")
        bounds: list[tuple[int, int]] = []
        within: list[int | slice] = []
        for part, length in zip(parts, self.shape, strict=False):
            chosen = range(length)[part]
            if isinstance(chosen, int):
                bounds.append((chosen, chosen + 1))
                within.append(0)
            elif chosen.step > 0:
                bounds.append((chosen[0], chosen[-1] + 1) if chosen else (0, 0))
                within.append(slice(None, None, chosen.step))
            else:
                raise IndexError("a slice's step must be positive")
        return self._checkpoint._read(self.name, bounds)[(*within, ...)]
