"""The plugins through which Lightning saves and loads."""

import contextlib
import importlib
import importlib.util
import io
import os
from typing import Any

import torch

from .. import _native
from .._errors import FormatError
from .._files import load, open, save
from .._types import PathLike, register


def installed(*names: str) -> list[Any]:
    present = [name for name in names if importlib.util.find_spec(name.partition(".")[0])]
    return [importlib.import_module(name) for name in present or names[:1]]


_FABRICS = installed("lightning.fabric", "lightning_fabric")
_PLUGINS: Any = [fabric.plugins.CheckpointIO for fabric in _FABRICS]

_AttributeDict = _FABRICS[0].utilities.AttributeDict
register(_AttributeDict, "lightning.AttributeDict", dict, _AttributeDict)


class CheckpointIO(*_PLUGINS):  # type: ignore[misc]
    """Each checkpoint is a file that stands alone, and that torch reads unless it is compressed."""

    def __init__(self, *, compress: bool = False) -> None:
        super().__init__()
        self._compress = compress

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None, **others: Any
    ) -> None:
        if not _native.is_address(path):
            os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
        save(checkpoint, path, self._compress, format="pblob" if self._compress else None)

    def load_checkpoint(
        self,
        path: PathLike,
        map_location: Any = None,
        weights_only: bool | None = None,
        **others: Any,
    ) -> dict[str, Any]:
        checkpoint: dict[str, Any] = load(path, map_location)
        return checkpoint

    def remove_checkpoint(self, path: PathLike, **others: Any) -> None:
        filesystem = _FABRICS[0].utilities.cloud_io.get_filesystem(os.fspath(path))
        with contextlib.suppress(FileNotFoundError):
            filesystem.rm(os.fspath(path))


def _is_ours(path: PathLike) -> bool:
    if not os.path.isfile(path):
        return _native.split_step(path) is not None
    with contextlib.suppress(FormatError):
        return bool(open(path, format="pblob").format)
    return False


class ReadingSteps(*_PLUGINS):  # type: ignore[misc]
    """Wraps the trainer's own plugin, so that it can also load a store's steps and our files."""

    def __init__(self, other: Any) -> None:
        super().__init__()
        self._other = other

    def save_checkpoint(self, *arguments: Any, **named: Any) -> None:
        self._other.save_checkpoint(*arguments, **named)

    def load_checkpoint(self, path: PathLike, *arguments: Any, **named: Any) -> Any:
        reader = CheckpointIO() if _is_ours(path) else self._other
        return reader.load_checkpoint(path, *arguments, **named)

    def remove_checkpoint(self, *arguments: Any, **named: Any) -> None:
        self._other.remove_checkpoint(*arguments, **named)

    def teardown(self) -> None:
        self._other.teardown()


def load_from_checkpoint(cls: Any, path: PathLike, **arguments: Any) -> Any:
    """As `cls.load_from_checkpoint`, which bypasses plugins and reads only pickles.

    That method is given a pickle in memory. It is made from the values that parablob has loaded, so
    it runs no code from the file.
    """
    pickled = io.BytesIO()
    torch.save(load(path), pickled)
    pickled.seek(0)
    return cls.load_from_checkpoint(pickled, weights_only=False, **arguments)
