"""`save`, `async_save` and `load`, to be called on every rank."""

import os
import re
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from .. import _pending
from .._errors import DamagedError, Error, InvalidError, MissingError, NotFoundError
from .._files import PathLike, warn_of
from .._settings import Metrics
from .._store import Store
from ._background import BACKGROUND, OWNER, is_distributed
from ._loading import LoadPlanner, StorageReader
from ._saving import SavePlanner, StorageWriter, as_store

# One process needs no group. A filter around each call would race with other threads' filters.
warnings.filterwarnings("ignore", "torch.distributed is disabled")


def _on_all_ranks(call: Callable[..., Any], state_dict: Any, group: Any, **plugins: Any) -> None:
    """Raises a rank's own failure, since `except Exception` misses torch's wrapper around it."""
    try:
        call(state_dict, process_group=group, **plugins)
    except dcp.CheckpointException as wrapper:
        failures = {rank: error for rank, (error, _) in sorted(wrapper.failures.items())}
        # Damage makes a resume go on to an older step, so any other failure comes first.
        rank = min(
            failures, key=lambda rank: isinstance(failures[rank], DamagedError | NotFoundError)
        )
        error = failures[rank]
        if isinstance(error, Error) and is_distributed():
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
    _pending.wait_for_all(OWNER)
    writer = StorageWriter(path, step, metrics=metrics, replace=replace, pin=pin)
    warn_of(_save(state_dict, writer, process_group))
    _pending.report(OWNER, despite=f"step {step} is saved")


def _save(state_dict: dict[str, Any], writer: StorageWriter, group: Any) -> list[str]:
    """Returns the warnings."""
    messages: list[str] = []
    writer._tell = messages.extend
    try:
        _on_all_ranks(dcp.save, state_dict, group, storage_writer=writer, planner=SavePlanner())
    except MissingError:
        # Another process pruned a step that the parts leaned on.
        _on_all_ranks(dcp.save, state_dict, group, storage_writer=writer, planner=SavePlanner())
    return messages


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

    It first waits for the previous such save, as `save`, `load` and `Store.wait` do. Failures
    and warnings follow the rules of `Store.save_async`. A `process_group` must be one that nothing
    else uses meanwhile. Ask for the last result before ending the process group.
    """
    _pending.wait_for_all(OWNER)
    writer = StorageWriter(path, step, metrics=metrics, replace=replace, pin=pin)
    group, staged = process_group or BACKGROUND.group(), BACKGROUND.stage(state_dict)
    future = BACKGROUND.start(lambda: _save(staged, writer, group), path)
    _pending.report(OWNER, despite=f"step {step} is being saved")
    return future


def _steps(path: Store | PathLike) -> list[int]:
    if not isinstance(path, Store) and not os.path.exists(path):
        if re.search(r"@(latest|\d+)$", str(path)):
            raise InvalidError(f"{path}: give the store and the step apart")
        if ":/" not in str(path):
            return []
    return as_store(path, create=True).steps()


def _coordinators_steps(path: Store | PathLike, group: Any) -> list[int]:
    found: list[Any] = [None]
    if not is_distributed() or dist.get_rank(group) == 0:
        try:
            found[0] = _steps(path)
        except Error as error:
            found[0] = error
    if is_distributed():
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
    _pending.wait_for_all(OWNER)
    _pending.report(OWNER)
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
