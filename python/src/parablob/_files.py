"""Saving and loading files."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from . import _native
from ._checkpoint import Checkpoint, load_whole
from ._decode import Decoder, Framework, device_for
from ._encode import Encoder
from ._errors import InvalidError
from ._objects.restore import LoadReport, Rename
from ._types import Limits, PathOrFile

_PICKLE_ARGUMENTS = {"pickle_module", "pickle_protocol", "_use_new_zipfile_serialization"}
_PICKLE_ARGUMENTS |= {"_disable_byteorder_record", "encoding", "errors", "fix_imports"}


def _path_or_file(path: PathOrFile | None, others: dict[str, Any]) -> Any:
    """The path, which torch's callers may pass as `f`. torch's pickle arguments are ignored."""
    if unknown := others.keys() - _PICKLE_ARGUMENTS - {"f"}:
        raise InvalidError(f"there is no argument {min(unknown)!r}")
    return others.get("f") if path is None else path


def save(
    obj: Any,
    path: PathOrFile | None = None,
    compress: bool = False,
    *,
    metadata: Mapping[str, Any] | None = None,
    durable: bool = True,
    format: str | None = None,
    limits: Limits | None = None,
    threads: int | None = None,
    **torch_arguments: Any,
) -> None:
    """Saves tensors, arrays and plain values, nested to any depth, to a path or a file object.

    A file is replaced atomically and, unless `durable` is false, survives a power cut once this
    returns. An object that cannot be saved fails before any byte is written.

    A name that ends in `.safetensors`, `.pt` or the like gives that format, which other tools open
    and we still verify. With `format`, what that format cannot hold is left out, with a warning.

    `threads`, here and in the loading calls, is the most to work on. The default is this process's
    share of the cores.
    """
    named = {"compress": compress, "durable": durable, "metadata": metadata, "limits": limits}
    _native.save(
        obj,
        Encoder(),
        _path_or_file(path, torch_arguments),
        format=format,
        threads=threads,
        **named,
    )


def load(
    path: PathOrFile | None = None,
    map_location: Any = None,
    *,
    device: Any = None,
    framework: Framework | None = None,
    like: Any = None,
    key: str | None = None,
    mmap: bool | None = False,
    verify: bool = True,
    format: str | None = None,
    limits: Limits | None = None,
    threads: int | None = None,
    weights_only: bool | None = None,
    **torch_arguments: Any,
) -> Any:
    """Loads a checkpoint of any supported format, a file object, or a step written `STORE@STEP`.

    Tensors go to `device` or `map_location`, or to the CPU. With `mmap` they are the file's own
    pages, copied when written; the file may then be replaced or deleted, but must not be changed
    in place. `like` is a JAX tree whose structure and shardings the result takes, and `key` chooses
    one part of the checkpoint. No code is run, whatever `weights_only` says.
    """
    decoder = Decoder(framework, device_for(map_location) if device is None else device)
    place = _path_or_file(path, torch_arguments)
    file = _native.File(
        place, format=format, verify=verify, mmap=bool(mmap), limits=limits, threads=threads
    )
    decoder.warn_of(file)
    # A file object may be closed as soon as this returns, so nothing of it is left for later.
    is_path = isinstance(place, str | bytes | os.PathLike)
    return load_whole(file, decoder, like, key, defers_companions=is_path)


def open(
    path: PathOrFile,
    *,
    device: Any = None,
    framework: Framework | None = None,
    verify: bool = True,
    format: str | None = None,
    limits: Limits | None = None,
    threads: int | None = None,
) -> Checkpoint:
    """Opens a checkpoint, reading only its index."""
    file = _native.File(path, format=format, verify=verify, limits=limits, threads=threads)
    return Checkpoint(file, framework, device)


def opened(
    source: PathOrFile | Checkpoint, limits: Limits | None = None, threads: int | None = None
) -> Checkpoint:
    if not isinstance(source, Checkpoint):
        return open(source, limits=limits, threads=threads)
    if threads is not None:
        raise InvalidError("an open checkpoint has its threads already; give them to `open`")
    return source


def load_into(
    path: PathOrFile | Checkpoint,
    target: Any,
    *,
    strict: bool = True,
    key: str | None = None,
    rename: Rename | None = None,
    cast: bool = False,
    device: Any = None,
    limits: Limits | None = None,
    threads: int | None = None,
) -> LoadReport:
    """As `load_state_dict`, without a second copy. See `Checkpoint.load_into`."""
    source = opened(path, limits, threads)
    return source.load_into(target, strict=strict, key=key, rename=rename, cast=cast, device=device)


@dataclass(frozen=True)
class Difference:
    """One flat name under which two checkpoints differ.

    `change` is "added", "removed", "form", "elements", "version" or "value". For "elements",
    `count` is how many differ, and `max` and `mean` are of their absolute differences.
    """

    name: str
    change: str
    count: int
    max: float
    mean: float


def diff(a: PathOrFile | Checkpoint, b: PathOrFile | Checkpoint) -> list[Difference]:
    """Compares two checkpoints of any formats, bit for bit, in bounded memory."""
    found = _native.diff(opened(a)._file, opened(b)._file)
    return [Difference(name, change, *statistics) for name, change, statistics in found]
