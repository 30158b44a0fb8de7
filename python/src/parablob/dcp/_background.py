"""The thread and the buffers of `async_save`."""

import contextlib
import copy
import gc
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import _pending
from .._errors import InvalidError
from .._store import Store
from .._values.tensors import dense_strides, has_address, view_key
from ._ranks import Disconnected, is_distributed
from ._saving import as_boxes
from ._tree import PerRank, Sharded, map_leaves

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
        """The saves' own group for the present world, or None once that has lost a rank."""

    def start(self, work: Callable[[], list[str]], store: object) -> "Future[None]":
        """`work` returns the save's warnings. A `Store` reports on it as on its own."""
        owners = (OWNER, store._owner) if isinstance(store, Store) else (OWNER,)
        return _Handle(self.thread.submit(work), owners)

    def stage(self, state_dict: dict[str, Any]) -> Any:
        old, self.buffers = self.buffers, {}
        staged: dict[object, torch.Tensor] = {}
        originals: list[torch.Tensor] = []

        def tensor(name: str, values: torch.Tensor) -> torch.Tensor:
            key = view_key(values)
            if key not in staged:
                form = (values.shape, dense_strides(values), values.dtype)
                buffer = old.pop(name, None)
                if buffer is None or (buffer.shape, buffer.stride(), buffer.dtype) != form:
                    buffer = torch.empty_strided(*form[:2], dtype=values.dtype, device="cpu")
                # torch refuses to copy a lazy tensor straight into a plain one.
                source = values.detach() if has_address(values) else values.detach().cpu()
                staged[key] = self.buffers[name] = buffer.copy_(source)
                # The key may be an address, which a view that is let go of could pass on.
                originals.append(values)
            return staged[key]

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

        return map_leaves(state_dict, leaf)

    def prepare_group(self, given: Any) -> None:
        """Collectives from two threads on one group would be mixed up, so saves have their own."""
        if not is_distributed():
            return
        if given is not None:
            backends = dist.get_backend_config(given)
            if "cpu:" not in backends:
                raise InvalidError(
                    f"a background save needs a process group for the CPU, and this is {backends}; "
                    'pass none, or one from new_group(backend="gloo")'
                )
        elif dist.group.WORLD not in self.groups:
            own = dist.new_group(backend="gloo", timeout=_timeout_of_world())
            self.groups = {dist.group.WORLD: own}

    def on_own_group(self, work: Callable[[Any], list[str]]) -> list[str]:
        """Closes the group if `work` raises `Disconnected`. Ranks that wait for this one then fail
        at once, and no later save meets what is left of this one."""
        if not self.groups or not is_distributed():
            return work(None)
        [world] = self.groups
        if self.groups[world] is None:
            raise Disconnected("an earlier background save lost a rank; restart the job")
        try:
            return work(self.groups[world])
        except Disconnected as failure:
            with contextlib.suppress(ValueError, RuntimeError):
                dist.destroy_process_group(self.groups[world])
            self.groups[world] = None
            # gloo closes its connections only when the last reference to the group goes.
            traceback.clear_frames(failure.__traceback__)
            gc.collect()
            raise


def _timeout_of_world() -> timedelta | None:
    """A new group would wait for half an hour, whatever the job chose. torch has no getter."""
    world: Any = dist.group.WORLD
    with contextlib.suppress(AttributeError, IndexError, RuntimeError):
        timeout: timedelta = world._get_backend(world._device_types[0]).options._timeout
        return timeout
    return None


BACKGROUND = Background()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=BACKGROUND.reset)
