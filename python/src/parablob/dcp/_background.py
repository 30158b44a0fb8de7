"""The thread and the buffers of `async_save`."""

import atexit
import copy
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.stateful import Stateful

from .._torch import view_key
from ._saving import as_boxes
from ._tree import PerRank, Sharded, map_leaves


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


class _Save(Future[None]):
    _is_claimed = False

    def exception(self, timeout: float | None = None) -> BaseException | None:
        failure, self._is_claimed = super().exception(timeout), True
        return failure

    def result(self, timeout: float | None = None) -> None:
        if failure := self.exception(timeout):
            raise failure


class Background:
    """One save at a time, from buffers that the next one reuses."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.thread = ThreadPoolExecutor(1, "parablob-dcp")
        self.last: _Save | None = None
        self.buffers: dict[str, torch.Tensor] = {}
        self.groups: dict[Any, Any] = {}

    def start(self, work: Callable[[], None]) -> "Future[None]":
        save = self.last = _Save()
        save.set_running_or_notify_cancel()

        def run() -> None:
            try:
                work()
                save.set_result(None)
            except BaseException as error:
                save.set_exception(error)

        self.thread.submit(run)
        return save

    def wait(self) -> None:
        """Waits for the last save, and raises its failure unless somebody has had it."""
        if self.last and not self.last._is_claimed:
            self.last.result()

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
atexit.register(BACKGROUND.wait)
os.register_at_fork(after_in_child=BACKGROUND.reset)
