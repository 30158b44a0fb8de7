"""torch.distributed.checkpoint on a parablob store.

`save`, `async_save` and `load` are the short way. The four classes go into torch's own functions,
a writer or a reader always with its planner.
"""

from ._calls import async_save, load, save
from ._loading import LoadPlanner, StorageReader
from ._saving import SavePlanner, StorageWriter
from ._tree import PerRank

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
