"""torch.distributed.checkpoint on a parablob store.

`save`, `async_save` and `load` are the short way. The four classes go into torch's own functions,
a writer or a reader always with its planner.
"""

from .._types import PerRank
from ._calls import async_save, load, save
from ._plugins import LoadPlanner, SavePlanner, StorageReader, StorageWriter

__all__ = [
    "LoadPlanner",
    "PerRank",
    "SavePlanner",
    "StorageReader",
    "StorageWriter",
    "async_save",
    "load",
    "save",
]
