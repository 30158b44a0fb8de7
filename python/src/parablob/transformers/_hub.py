"""Keeping stores, and steps that are not the run's own, out of a push to the Hub."""

import contextlib
import glob
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import transformers.trainer

from ._staging import replaced

_OURS = ["checkpoints/*", "checkpoints.[0-9]*/*", "*/_saving-*/*", "*/_set-aside.*/*"]


def _private(folder: Any) -> list[str]:
    """The patterns of our files that a push must leave out. The stock patterns leave out only `_*`
    and `checkpoint-*`, and only at the top of the folder.
    """
    stores = {root.parent.relative_to(folder) for root in Path(folder).rglob("*.pbroot")}
    files = ("*.pblob", "*.pbroot", "*.tmp")
    return _OURS + [
        glob.escape(f"{at.as_posix()}/").removeprefix("./") + each
        for at in stores
        for each in files
    ]


def _sparing(upload_folder: Any) -> Any:
    """Wraps the Hub's `upload_folder`, so that it leaves out our private files."""

    def upload(*, folder_path: Any, ignore_patterns: Any = None, **named: Any) -> Any:
        ignored = [*(ignore_patterns or ()), *_private(folder_path)]
        return upload_folder(folder_path=folder_path, ignore_patterns=ignored, **named)

    return upload


class _Client(SimpleNamespace):
    """The Hub's client, `stock`, with its `upload_folder` wrapped."""

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.stock, name)
        return _sparing(found) if name == "upload_folder" else found


def without_stores() -> contextlib.AbstractContextManager[None]:
    """Within this block the Trainer's pushes leave out our private files. Depending on its version,
    transformers uploads through a client or through a plain function.
    """
    module = transformers.trainer
    if hasattr(module, "hf_api"):
        return replaced(module, "hf_api", lambda stock: lambda: _Client(stock=stock()))
    return replaced(module, "upload_folder", _sparing)
