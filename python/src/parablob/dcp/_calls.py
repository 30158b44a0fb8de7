"""`save`, `async_save` and `load`, to be called on every rank."""

import warnings
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.stateful import Stateful

from .. import _pending
from .._checkpoint import warn_of
from .._errors import MissingError
from .._places import PathLike
from .._settings import Metrics, step_number
from .._store import Store
from ._background import BACKGROUND, OWNER
from ._loading import LoadPlanner, StorageReader
from ._ranks import Disconnected, failure_on_any_rank, is_distributed
from ._resuming import resume
from ._saving import FailedPlanner, SavePlanner, StorageWriter
from ._tree import is_sharded

# One process needs no group. A filter around each call would race with other threads' filters.
warnings.filterwarnings("ignore", "torch.distributed is disabled")


class _Save:
    """One rank's side of a save, with all that can fail before the first collective done."""

    def __init__(
        self,
        state_dict: dict[str, Any],
        make_writer: Callable[[], StorageWriter],
        stage: Callable[[dict[str, Any]], Any] = dict,
    ) -> None:
        self._planner = SavePlanner()
        self._is_distributed = is_distributed()
        try:
            self._writer = make_writer()
            expanded = {
                key: item.state_dict() if isinstance(item, Stateful) else item
                for key, item in state_dict.items()
            }
            self._state = stage(expanded)
        except Exception as failure:
            if not self._is_distributed:
                raise
            self._planner = FailedPlanner(failure)
            self._writer = StorageWriter("", 0)
            self._state = {}

    def run(self, group: Any) -> list[str]:
        """Returns the warnings."""
        messages: list[str] = []
        self._writer._tell = messages.extend
        failure = self._attempt(group)
        if isinstance(failure, MissingError):
            # Another process pruned a step that the parts leaned on.
            failure = self._attempt(group)
        if failure:
            raise failure
        return messages

    def _attempt(self, group: Any) -> BaseException | None:
        # torch would take this rank for the only one, and commit its share as the whole step.
        if self._is_distributed and not is_distributed():
            raise Disconnected(
                f"step {self._writer._step} is not saved; the process group has ended"
            )
        try:
            return failure_on_any_rank(
                dcp.save, self._state, group, storage_writer=self._writer, planner=self._planner
            )
        except RuntimeError as cause:
            # Only its text is kept, since its frames would keep the group open.
            reason = str(cause)
        self._writer._discard_own()
        raise Disconnected(f"step {self._writer._step} may not be saved; a rank is lost: {reason}")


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
    prepared = _Save(
        state_dict, lambda: StorageWriter(path, step, metrics=metrics, replace=replace, pin=pin)
    )
    warn_of(prepared.run(process_group))
    _pending.report(OWNER, despite=f"step {step} is saved")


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
    and warnings follow the rules of `Store.save_async`; one rank's failure to copy its state is
    every rank's result. A `process_group` must work on the CPU, and nothing else may use it
    meanwhile. Ask for the last result before ending the process group.
    """
    _pending.wait_for_all(OWNER)
    BACKGROUND.prepare_group(process_group)
    prepared = _Save(
        state_dict,
        lambda: StorageWriter(path, step, metrics=metrics, replace=replace, pin=pin),
        BACKGROUND.stage,
    )

    def work() -> list[str]:
        if process_group is None:
            return BACKGROUND.on_own_group(prepared.run)
        return prepared.run(process_group)

    future = BACKGROUND.start(work, path)
    _pending.report(OWNER, despite=f"step {step} is being saved")
    return future


def _is_sharded_optimizer(item: Any) -> bool:
    groups = item.param_groups if isinstance(item, torch.optim.Optimizer) else []
    return any(is_sharded(parameter) for group in groups for parameter in group["params"])


def load(
    state_dict: dict[str, Any],
    path: Store | PathLike,
    step: int | None = None,
    *,
    cast: bool = False,
    strict: bool = True,
    process_group: Any = None,
) -> int | None:
    """Fills `state_dict` in place, on any number of ranks, and returns the step's number.

    With no step it resumes from the highest one that every rank can read and verify. A new or
    empty store then gives None, and one with no good step raises. `path` may also be any other
    checkpoint, whose number is 0. A saved value with no place, under a top-level key that is
    loaded, is an error; with `strict=False` it is a warning.
    """
    _pending.wait_for_all(OWNER)
    _pending.report(OWNER)
    if isinstance(path, Store):
        path._settled()

    def attempt(step: int | None) -> BaseException | None:
        planner = LoadPlanner(cast=cast, strict=strict)
        planner._has_shards = any(map(_is_sharded_optimizer, state_dict.values()))
        reader = StorageReader(path, step)
        reader._is_searching = is_searching
        return failure_on_any_rank(
            dcp.load, state_dict, process_group, storage_reader=reader, planner=planner
        )

    is_searching = step is None
    if step is None:
        verdict = resume(path, attempt, process_group)
        warn_of(verdict.warnings)
        return verdict.step
    if failure := attempt(step_number(step)):
        raise failure
    return step
