"""A plugin that makes Lightning's checkpoints .pblob files.

trainer = Trainer(plugins=[parablob.lightning.CheckpointIO()])
"""

import contextlib
import io
import os
from typing import Any

import torch
from lightning.fabric import plugins
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.fabric.utilities.data import AttributeDict

from ._files import load, save
from ._places import PathLike
from ._types import register

register(AttributeDict, "lightning.AttributeDict", dict, AttributeDict)


class CheckpointIO(plugins.CheckpointIO):
    """Each checkpoint is a file that stands alone. Those of `torch.save` load too."""

    def __init__(self, *, compress: bool = False) -> None:
        super().__init__()
        self._compress = compress

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None, **others: Any
    ) -> None:
        if "://" not in os.fspath(path):
            os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
        save(checkpoint, path, self._compress, format="pblob")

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
        filesystem = get_filesystem(os.fspath(path))
        with contextlib.suppress(FileNotFoundError):
            filesystem.rm(os.fspath(path))


def load_from_checkpoint(cls: Any, path: PathLike, **arguments: Any) -> Any:
    """As `cls.load_from_checkpoint`, which bypasses plugins and reads only pickles.

    It is given one in memory, made from the inert values that parablob has loaded.
    """
    pickled = io.BytesIO()
    torch.save(load(path), pickled)
    pickled.seek(0)
    return cls.load_from_checkpoint(pickled, weights_only=False, **arguments)
