"""`save`, `async_save` and `load`, to be called on every rank."""

import contextlib
import functools
import os
import re
from pathlib import Path
from typing import Any

from .. import _native, _parts
from .._decode import Decoder
from .._errors import DamagedError, FormatError, InvalidError, NotFoundError, warn
from .._native import label, whole_number
from .._objects.restore import Restore
from .._pending import PendingSave
from .._ranks import Ranks
from .._run import StoreRun
from .._store import Store
from .._types import Metrics, PathLike

_CHECKPOINT = re.compile(r".*\.(metadata|distcp|pbroot|pblob|safetensors|pth?|ckpt)|.*model\.bin")
_last_store: list[Store] = []
"""The store of the last call, if any. A later call with the same path reuses it and its buffers."""


def _store_at(place: Store | PathLike) -> Store:
    """The store for this call. If the last call used another, its saves are waited for first.

    Background saves to two stores would share one process group, and mix up their messages.
    """
    store = place if isinstance(place, Store) else Store(place)
    for last in _last_store[:]:
        if last is store:
            return last
        # A path with the same location and settings reuses the last store, unless its folder has
        # been removed since, which that handle would take for damage.
        is_same = store is not place and last.__getstate__()[1:] == store.__getstate__()[1:]
        if is_same and _native.is_store(last._settled().location):
            return last
        _last_store.clear()
        last._settled_location()
    _last_store[:] = [store]
    return store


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
    named = functools.partial(label, step, metrics=metrics, replace=replace, pin=pin)
    _parts.save(
        Ranks(process_group).on_each(lambda: _store_at(path)), state_dict, named, process_group
    )


def async_save(
    state_dict: dict[str, Any],
    path: Store | PathLike,
    step: int,
    *,
    metrics: Metrics | None = None,
    replace: bool = False,
    pin: bool = False,
    process_group: Any = None,
    overlap: bool = False,
) -> PendingSave:
    """Takes a snapshot, and saves it as `Store.save_async` does, under the same rules.

    One rank's failure to take its snapshot is every rank's result. A `process_group` must work on
    the CPU, and nothing else may use it meanwhile. Ask for the last result before ending the
    process group.
    """
    named = functools.partial(label, step, metrics=metrics, replace=replace, pin=pin)
    return _parts.save_async(
        _store_at(path),
        state_dict,
        whole_number(step, "a step"),
        named,
        process_group,
        overlap=overlap,
    )


def load(
    state_dict: dict[str, Any],
    path: Store | PathLike,
    step: int | None = None,
    *,
    cast: bool = False,
    strict: bool = True,
    process_group: Any = None,
) -> int | None:
    """Restores `state_dict` in place, on any number of ranks, and returns the step's number.

    With no step it resumes from the highest one that every rank can read and verify. A new or
    empty store then gives None, and one with no good step raises. `path` may also be any other
    checkpoint, whose number is 0. A saved value with no place, under a top-level key that is
    loaded, is an error; with `strict=False` it is a warning.
    """
    ranks = Ranks(process_group)
    ranks.on_each(lambda: [store._settled_location() for store in _last_store])
    with Restore(
        fills_states=True, objects=state_dict, cast=cast, strict=strict, ranks=ranks
    ) as restore:
        if step is None and not ranks.agree(lambda: _has_store(path), _seen_by_all):
            file = ranks.on_each(lambda: other_source(path))
            if file is None:
                return None
        else:
            store = ranks.on_each(lambda: _store_at(path))
            if step is None:
                if ranks.on_first(store.latest):
                    ranks.on_each(lambda: restore.survey().ask_for_states())
                found = StoreRun(store, process_group).resume(restore)
                return found.step if found else None
            file = ranks.on_each(lambda: store._settled().open(step))
        Decoder(None, None).warn_of(file)
        restore(file)
        return file.step or 0


def _has_store(place: Store | PathLike) -> bool:
    return _native.is_store(place._settled_location() if isinstance(place, Store) else place)


def _seen_by_all(answers: list[bool]) -> bool:
    if any(answers) and not all(answers):
        rank = answers.index(False)
        raise InvalidError(f"rank {rank} finds no store; do all the ranks see the same folder?")
    return answers[0]


def other_source(place: Store | PathLike) -> _native.File | None:
    """The checkpoint at a path that is no store, or None if a new run may start there."""
    if isinstance(place, Store):
        return None
    path = os.fspath(place)
    try:
        return _native.File(path)
    except (NotFoundError, FormatError, InvalidError):
        if os.path.isfile(path) or _native.split_step(path):
            raise
    # A run must not start afresh because it was pointed at, or just above, another checkpoint.
    if _native.is_address(path):
        # A bucket is not listed. Only the `.metadata` file of torch's DCP is looked for.
        with contextlib.suppress(NotFoundError):
            with contextlib.suppress(FormatError, DamagedError):
                _native.File(f"{path.rstrip('/')}/.metadata")
            raise FormatError(f"{path} is not a store, and holds .metadata of torch's")
    for file in (*Path(path).glob("*"), *Path(path).glob("*/*")):
        if _CHECKPOINT.fullmatch(file.name):
            other = file.relative_to(path)
            raise FormatError(f"{path} is not a store, and holds {other}; is this the right place?")
    if os.path.isdir(path) and os.listdir(path):
        warn("NotRestored", f"{path} holds other files and no store, so nothing is loaded")
    return None
