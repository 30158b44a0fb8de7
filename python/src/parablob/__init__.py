"""Checkpoints that are fast, verified, crash-safe and free of pickle.

`parablob.dcp`, `.transformers`, `.accelerate` and `.lightning` need those libraries, and are
imported when they are first used.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from ._checkpoint import Checkpoint, LazyTensor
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
from ._files import Difference, diff, load, load_into, open, save
from ._loader import Resumable
from ._native import Tagged, __version__
from ._objects.restore import LoadReport
from ._pending import PendingSave
from ._preemption import Preemption
from ._random import GlobalRandom, capture_rng, restore_rng
from ._reports import CopyReport, RepairReport, Resumed, Step, Verification
from ._series import Gain, Health, Jump, average, health, report
from ._store import Store
from ._types import RankValues, register

__all__ = [
    "Checkpoint",
    "CopyReport",
    "DamagedError",
    "Difference",
    "Error",
    "ExistsError",
    "FormatError",
    "Gain",
    "GlobalRandom",
    "Health",
    "InvalidError",
    "Jump",
    "LazyTensor",
    "LimitError",
    "LoadReport",
    "MismatchError",
    "MissingError",
    "NotFoundError",
    "OutOfMemoryError",
    "PendingSave",
    "Preemption",
    "RankValues",
    "RepairReport",
    "Resumable",
    "Resumed",
    "Step",
    "StorageError",
    "Store",
    "Tagged",
    "TooNewError",
    "TruncatedError",
    "UnsupportedError",
    "Verification",
    "__version__",
    "average",
    "capture_rng",
    "diff",
    "health",
    "load",
    "load_into",
    "open",
    "register",
    "report",
    "restore_rng",
    "save",
]


if TYPE_CHECKING:
    from . import accelerate as accelerate
    from . import dcp as dcp
    from . import lightning as lightning
    from . import transformers as transformers
else:

    def __getattr__(name: str) -> ModuleType:
        if name in ("accelerate", "dcp", "lightning", "transformers"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
