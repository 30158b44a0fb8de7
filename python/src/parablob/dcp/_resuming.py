"""The search for a step that every rank can load. The coordinator leads it."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch.distributed as dist

from .._errors import (
    DamagedError,
    FormatError,
    MissingError,
    NotFoundError,
    TruncatedError,
    UnsupportedError,
)
from .._places import PathLike, is_address, open_file
from .._settings import Loss
from .._store import Store
from ._loading import other_source
from ._ranks import is_distributed, portable

Attempt = Callable[[int | None], BaseException | None]
"""Loads a step, or with none the path itself, on all the ranks. It returns a failure that all
of them have heard of."""

_CHECKPOINT = re.compile(r".*\.(metadata|distcp|pbroot|pblob|safetensors|pth?|ckpt)|.*model\.bin")


@dataclass
class Verdict:
    step: int | None = None
    warnings: list[str] = field(default_factory=list)
    failure: BaseException | None = None


def resume(path: Store | PathLike, attempt: Attempt, group: Any) -> Verdict:
    def share(message: Any) -> Any:
        messages = [message]
        if is_distributed():
            dist.broadcast_object_list(messages, group=group, group_src=0)
        return messages[0]

    if is_distributed() and dist.get_rank(group) != 0:
        return _follow(attempt, lambda: share(None))
    try:
        verdict = _lead(path, lambda step: attempt(share(step)))
    except Exception as failure:
        share(Verdict(failure=portable(failure)))
        raise
    share(verdict)
    return verdict


def _follow(attempt: Attempt, receive: Callable[[], Any]) -> Verdict:
    own: Exception | None = None
    while not isinstance(message := receive(), Verdict):
        try:
            attempt(message)
        except Exception as failure:
            # Such as that of a `load_state_dict`. The coordinator still has a verdict to send.
            own = failure
    if failure_here := own or message.failure:
        raise failure_here
    return message


def _lead(path: Store | PathLike, attempt: Attempt) -> Verdict:
    if (file := other_source(path)) is not None:
        if failure := attempt(None):
            raise failure
        return Verdict(file.step or 0, file.warnings)
    store = path if isinstance(path, Store) else _existing(path)
    if isinstance(store, Verdict):
        return store
    native = store._store

    def load(step: int) -> Loss | None:
        failure = attempt(step)
        if failure is None:
            return None
        is_pruned = (
            isinstance(failure, MissingError)
            and failure.name is None
            and all(listed["step"] != step for listed in native.steps())
        )
        if not (isinstance(failure, DamagedError | NotFoundError) or is_pruned):
            raise failure
        is_cut_short = isinstance(failure, TruncatedError) or not isinstance(failure, DamagedError)
        return Loss(message=str(failure), is_cut_short=is_cut_short)

    found = native.resume_with(load)
    return Verdict(found["step"], found["skipped"] + found["warnings"]) if found else Verdict()


def _existing(path: PathLike) -> Store | Verdict:
    """The store, or else the verdict that the run is new. Nothing is created."""
    text = os.fspath(path)
    if text and not is_address(text) and not os.path.lexists(text):
        return Verdict()
    try:
        return Store(path, create=False)
    except FormatError as error:
        if type(error) is not FormatError:
            raise
    other = _torch_checkpoint_at(text) if is_address(text) else _checkpoint_in(Path(text))
    if other:
        raise FormatError(f"{text} is not a store, and holds {other}; is this the right place?")
    if not is_address(text) and os.listdir(text):
        return Verdict(warnings=[f"{text} holds other files and no store, so nothing is loaded"])
    return Verdict()


def _checkpoint_in(folder: Path) -> str | None:
    """A run must not start afresh because it was pointed at, or just above, another checkpoint."""
    files = (file for pattern in ("*", "*/*") for file in folder.glob(pattern))
    found = (file for file in files if _CHECKPOINT.fullmatch(file.name))
    return next((str(file.relative_to(folder)) for file in found), None)


def _torch_checkpoint_at(address: str) -> str | None:
    try:
        metadata = f"{address.rstrip('/')}/.metadata"
        open_file(metadata, verify=False)
    except NotFoundError:
        return None
    except (FormatError, UnsupportedError, DamagedError):
        # It is there, and is a pickle.
        pass
    return ".metadata"
