"""Checkpoints that are fast, verified, crash-safe and free of pickle.

`parablob.dcp` and `parablob.lightning` need torch, and are imported when they are first used.
"""

import importlib
from types import ModuleType

from ._errors import (
    DamagedError,
    Error,
    ExistsError,
    FormatError,
    InvalidError,
    LimitError,
    MismatchError,
    MissingError,
    NotFoundError,
    OutOfMemoryError,
    StorageError,
    TooNewError,
    TruncatedError,
    UnsupportedError,
)
from ._files import Checkpoint, LazyTensor, LoadReport, load, load_into, open, save
from ._native import Tagged, __version__
from ._random import capture_rng, restore_rng
from ._store import PendingSave, RepairReport, Resumed, Step, Store
from ._types import RankValues, register

__all__ = [
    "Checkpoint",
    "DamagedError",
    "Error",
    "ExistsError",
    "FormatError",
    "InvalidError",
    "LazyTensor",
    "LimitError",
    "LoadReport",
    "MismatchError",
    "MissingError",
    "NotFoundError",
    "OutOfMemoryError",
    "PendingSave",
    "RankValues",
    "RepairReport",
    "Resumed",
    "Step",
    "StorageError",
    "Store",
    "Tagged",
    "TooNewError",
    "TruncatedError",
    "UnsupportedError",
    "__version__",
    "capture_rng",
    "load",
    "load_into",
    "open",
    "register",
    "restore_rng",
    "save",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("dcp", "lightning"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
