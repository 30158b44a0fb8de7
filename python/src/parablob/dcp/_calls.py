"""`save`, `async_save` and `load`, to be called on every rank."""

import copy
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.stateful import Stateful

from .._errors import DamagedError, Error, MissingError, NotFoundError
from .._files import PathLike
from .._store import Metrics, Store
from .._torch import view_key
from ._loading import LoadPlanner, StorageReader
from ._saving import SavePlanner, StorageWriter, as_boxes, as_store
from ._tree import PerRank, Sharded, map_leaves


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _on_all_ranks(call: Callable[..., Any], state_dict: Any, group: Any, **plugins: Any) -> None:
    """Raises a rank's own failure, since `except Exception` misses torch's wrapper around it."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            call(state_dict, process_group=group, **plugins)
    except dcp.CheckpointException as wrapper:
        failures = {rank: error for rank, (error, _) in sorted(wrapper.failures.items())}
        # Damage makes a resume go on to an older step, so any other failure comes first.
        rank = min(
            failures, key=lambda rank: isinstance(failures[rank], DamagedError | NotFoundError)
        )
        error = failures[rank]
        if isinstance(error, Error) and _is_distributed():
            error.args = (f"rank {rank}: {error}",)
        raise error from None


def save(
    state_dict: dict[str, Any],
    path: Store | PathLike,
    step: int,
    *,
    metrics: Metrics | None = None,
    replace: bool = False,
    pin: bool = False,
    process_group: Any = None,
) -> None:
    """Saves one step from all the ranks. Pass a `Store` for retention, compression or deltas."""
    writer = StorageWriter(path, step, metrics=metrics, replace=replace, pin=pin)
    try:
        _on_all_ranks(
            dcp.save, state_dict, process_group, storage_writer=writer, planner=SavePlanner()
        )
    except MissingError:
        # Another process pruned a step that the parts leaned on.
        _on_all_ranks(
            dcp.save, state_dict, process_group, storage_writer=writer, planner=SavePlanner()
        )


class _Background:
    """One save at a time, from buffers that the next one reuses."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1, "parablob-dcp")
        self.last: Future[None] | None = None
        self.buffers: dict[str, torch.Tensor] = {}
        self.groups: dict[Any, Any] = {}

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
        if _is_distributed() and dist.group.WORLD not in self.groups:
            self.groups = {dist.group.WORLD: dist.new_group(backend="gloo")}
        return self.groups[dist.group.WORLD] if _is_distributed() else None


_BACKGROUND = _Background()


def async_save(
    state_dict: dict[str, Any],
    path: Store | PathLike,
    step: int,
    *,
    metrics: Metrics | None = None,
    replace: bool = False,
    pin: bool = False,
    process_group: Any = None,
) -> "Future[None]":
    """Copies the state to the host, and saves it on another thread.

    It first waits for the previous such save, and raises its failure. A `process_group` must be
    one that nothing else uses meanwhile. Ask for the last result before ending the process group.
    """
    previous, _BACKGROUND.last = _BACKGROUND.last, None
    if previous:
        previous.result()
    group, staged = process_group or _BACKGROUND.group(), _BACKGROUND.stage(state_dict)
    figures = {name: float(value) for name, value in (metrics or {}).items()}
    _BACKGROUND.last = _BACKGROUND.thread.submit(
        save, staged, path, step, metrics=figures, replace=replace, pin=pin, process_group=group
    )
    return _BACKGROUND.last


def _coordinators_steps(path: Store | PathLike, group: Any) -> list[int]:
    found: list[Any] = [None]
    if not _is_distributed() or dist.get_rank(group) == 0:
        try:
            found[0] = as_store(path, create=True).steps()
        except Error as error:
            found[0] = error
    if _is_distributed():
        dist.broadcast_object_list(found, group=group, group_src=0)
    if isinstance(found[0], Error):
        raise found[0]
    return list(found[0])


def load(
    state_dict: dict[str, Any],
    path: Store | PathLike,
    step: int | None = None,
    *,
    cast: bool = False,
    process_group: Any = None,
) -> int | None:
    """Fills `state_dict` in place, on any number of ranks, and returns the step's number.

    With no step it resumes from the highest one that every rank can read and verify. A new or
    empty store then gives None, and one with no good step raises.
    """
    failure: Error | None = None
    for candidate in reversed(_coordinators_steps(path, process_group)) if step is None else [step]:
        reader, planner = StorageReader(path, candidate), LoadPlanner(cast=cast)
        try:
            _on_all_ranks(
                dcp.load, state_dict, process_group, storage_reader=reader, planner=planner
            )
            return candidate
        except (DamagedError, NotFoundError) as error:
            if step is not None:
                raise
            warnings.warn(f"step {candidate} was skipped: {error}", stacklevel=2)
            failure = failure or error
    if failure:
        raise DamagedError(f"no step of the store verifies; {failure}") from failure
    return None
