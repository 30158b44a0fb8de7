"""The thread and the buffers of `async_save`."""

import contextlib
import copy
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.stateful import Stateful

from .. import _pending
from .._store import Store
from .._torch import view_key
from ._saving import as_boxes
from ._tree import PerRank, Sharded, map_leaves


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


OWNER = object()
"""Stands for all of this module's saves in the ledger."""


class _Handle(Future[None]):
    """What the user holds. The ledger watches another future, so that this one can be dropped."""

    def __init__(self, work: "Future[list[str]]", owners: tuple[object, ...]) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        finished = threading.Event()
        self._save = _pending.Save(owners, finished.is_set, work.result)
        waiting = [self]

        def pass_on(work: "Future[list[str]]") -> None:
            if failure := work.exception():
                waiting.pop().set_exception(failure)
            else:
                waiting.pop().set_result(None)
            finished.set()

        work.add_done_callback(pass_on)
        _pending.enter(self._save, self)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        failure = super().exception(timeout)
        with contextlib.suppress(*([type(failure)] if failure else [])):
            _pending.claim(self._save)
        return failure

    def result(self, timeout: float | None = None) -> None:
        super().exception(timeout)
        _pending.claim(self._save)


class Background:
    """One save at a time, from buffers that the next one reuses."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.thread = ThreadPoolExecutor(1, "parablob-dcp")
        self.buffers: dict[str, torch.Tensor] = {}
        self.groups: dict[Any, Any] = {}

    def start(self, work: Callable[[], list[str]], store: object) -> "Future[None]":
        """`work` returns the save's warnings. A `Store` reports on it as on its own."""
        owners = (OWNER, store._owner) if isinstance(store, Store) else (OWNER,)
        return _Handle(self.thread.submit(work), owners)

    def stage(self, state_dict: dict[str, Any]) -> Any:
        old, self.buffers = self.buffers, {}
        staged: dict[object, torch.Tensor] = {}

        def tensor(name: str, values: torch.Tensor) -> torch.Tensor:
            if view_key(values) not in staged:
                buffer = old.pop(name, None)
                if buffer is None or (buffer.shape, buffer.dtype) != (values.shape, values.dtype):
                    buffer = torch.empty(values.shape, dtype=values.dtype, device="cpu")
                staged[view_key(values)] = self.buffers[name] = buffer.copy_(values.detach())
            return staged[view_key(values)]

        def leaf(name: str, value: Any) -> Any:
            value = as_boxes(name, value)
            if isinstance(value, Sharded):
                return Sharded(
                    value.shape,
                    value.dtype,
                    [(origin, tensor(f"{name}{origin}", box)) for origin, box in value.boxes],
                )
            if type(value) is torch.Tensor:
                return tensor(name, value)
            return (
                PerRank(copy.deepcopy(value.value))
                if isinstance(value, PerRank)
                else copy.deepcopy(value)
            )

        expanded = {
            key: item.state_dict() if isinstance(item, Stateful) else item
            for key, item in state_dict.items()
        }
        return map_leaves(expanded, leaf)

    def group(self) -> Any:
        """Collectives from two threads on one group would be mixed up, so saves have their own."""
        if is_distributed() and dist.group.WORLD not in self.groups:
            self.groups = {dist.group.WORLD: dist.new_group(backend="gloo")}
        return self.groups[dist.group.WORLD] if is_distributed() else None


BACKGROUND = Background()
os.register_at_fork(after_in_child=BACKGROUND.reset)
