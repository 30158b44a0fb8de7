"""The load planner and the storage reader."""

import contextlib
import io
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata
from torch.futures import Future

from .. import _native
from .._checkpoint import warn_of
from .._decode import Decoder
from .._errors import Error, FormatError, InvalidError, MismatchError, MissingError, NotFoundError
from .._filling.saved import buffer_of, unread
from .._filling.tensors import InFlight, TensorTarget
from .._filling.transfer import Transfer
from .._places import STEP_OF_A_STORE, PathLike, open_file
from .._store import Store, can_hold_a_store
from .._types import RankValues
from .._values.tensors import view_key
from ._saving import as_store
from ._tree import PerRank, boxes_of, children, is_container, is_sharded


def _is_optimizer_state(obj: Any) -> bool:
    return isinstance(obj, dict) and isinstance(obj.get("state"), dict) and "param_groups" in obj


def _is_filled_in_place(obj: Any) -> bool:
    if is_container(obj):
        items = obj.values() if isinstance(obj, dict) else obj
        return _is_optimizer_state(obj) or any(map(_is_filled_in_place, items))
    return isinstance(obj, torch.Tensor | PerRank) or is_sharded(obj)


def _has_shards(obj: Any) -> bool:
    if is_container(obj):
        return any(map(_has_shards, obj.values() if isinstance(obj, dict) else obj))
    return is_sharded(obj)


def _places(obj: Any, name: str) -> Iterator[tuple[str, bool]]:
    """Each flat name of a template, and whether it takes all that is saved under it."""
    is_walked = is_container(obj) and _is_filled_in_place(obj)
    yield name, not is_walked
    if is_walked:
        for _, child, item in children(obj, name):
            yield from _places(item, child)


@dataclass
class _Request:
    """What a rank tells the coordinator of its template."""

    parts: set[str]
    places: set[tuple[str, bool]]
    is_strict: bool


def _check_what_is_left(file: _native.File, requests: list[_Request]) -> None:
    """Leaving out a whole part is a choice. Leaving out some of one is most likely a mistake."""
    parts = set().union(*(request.parts for request in requests))
    places = set().union(*(request.places for request in requests))
    taken = {name for name, takes_all in places if takes_all}
    left = []
    for name in file.names():
        ancestors = set(itertools.accumulate(name.split("."), "{}.{}".format))
        # An empty container is a value too, and one with tensors in it is its place.
        if ancestors & parts and not ancestors & taken and (name, False) not in places:
            left.append(name)
    if not left:
        return
    message = f"{len(left)} saved values have no place on any rank"
    if any(request.is_strict for request in requests):
        raise MismatchError(f"{message}: {left[:5]}; pass strict=False to load without them")
    warn_of([f"{message}, and were not loaded: {left[:5]}"])


def _cannot_be_sharded(name: str) -> MismatchError:
    return MismatchError(
        f"{name!r} is empty, so its saved tensors cannot be sharded; "
        "get an optimizer's state from torch's get_state_dict"
    )


class _Load:
    """Checks a whole template against a step, and only then reads into it."""

    def __init__(self, file: _native.File, rank: int, ranks: int, planner: "LoadPlanner") -> None:
        self._file = file
        self._rank = rank
        self._ranks = ranks
        self._transfer = Transfer(cast=planner._cast)
        self._in_flight = InFlight()
        self._template = planner._template
        self._has_shards = planner._has_shards or _has_shards(planner._template)
        self._absent: list[tuple[str, list[object]]] = []
        """Tensors that have no saved value, and their boxes' views. They may be tied to others."""
        self._afterwards: list[Callable[[], None]] = []
        self._stateless: set[str] = set()
        """The entries of an optimizer's state whose parameters had none when it was saved."""

    def run(self) -> None:
        self._container(self._template, "")
        for name, views in self._absent:
            if not all(view in self._transfer for view in views):
                # This raises that there is no such name.
                self._file.describe(name)
        self._transfer.run()
        for action in self._afterwards:
            action()

    def _optimizer(self, obj: dict[Any, Any], name: str) -> None:
        """A parameter that never had a gradient has no state, though the template gives it one."""
        prefix = f"{name}." if name else ""
        state = f"{prefix}state"
        # Said before anything is read, since the whole state may not fit in one rank.
        is_fresh = self._has_shards and not obj["state"]
        if is_fresh and any(saved.startswith(f"{state}.") for saved in self._file.names()):
            raise _cannot_be_sharded(state)
        absent = [
            (key, child)
            for key, child, _ in children(obj["state"], state)
            if child not in self._file
        ]
        if absent and state in self._file:
            groups = self._read(f"{prefix}param_groups")
            known = {key for group in groups for key in group.get("params", ())}
            self._stateless.update(child for key, child in absent if key in known)

    def _container(self, obj: Any, name: str) -> Any:
        if _is_optimizer_state(obj):
            self._optimizer(obj, name)
        items = children(obj, name)
        stateless = [key for key, child, _ in items if child in self._stateless]
        loaded = [
            (key, self._value(item, child))
            for key, child, item in items
            if child not in self._stateless
        ]
        if isinstance(obj, tuple):
            return tuple(item for _, item in loaded)

        def update() -> None:
            for key, item in loaded:
                obj[key] = item
            for key in stateless:
                del obj[key]

        self._afterwards.append(update)
        return obj

    def _value(self, obj: Any, name: str) -> Any:
        if isinstance(obj, PerRank):
            self._own(obj, name)
        elif not _is_filled_in_place(obj):
            return self._replacement(obj, name)
        elif is_container(obj):
            return self._container(obj, name)
        else:
            self._tensor(obj, name)
        return obj

    def _replacement(self, obj: Any, name: str) -> Any:
        if self._file.ranks(name) is not None and not isinstance(obj, RankValues):
            raise MismatchError(f"{name!r} was saved as a value per rank; wrap it in PerRank")
        value = self._read(name)
        if self._has_shards and isinstance(obj, dict) and not obj and _is_filled_in_place(value):
            raise _cannot_be_sharded(name)
        return value

    def _read(self, name: str) -> Any:
        return self._file.read(Decoder(None, None), name, None)

    def _own(self, marked: PerRank, name: str) -> None:
        ranks = self._file.ranks(name)
        if ranks == self._ranks:
            value = self._read(f"{name}.{self._rank}")
            self._afterwards.append(lambda: setattr(marked, "value", value))
        elif ranks is None:
            raise MismatchError(f"{name!r} was not saved as a value per rank")
        elif not marked.optional:
            raise MismatchError(
                f"{name!r} has a value for each of {ranks} ranks, and there are now "
                f"{self._ranks}; leave it out, or mark it optional"
            )

    def _tensor(self, tensor: Any, name: str) -> None:
        local = boxes_of(name, tensor)
        if name not in self._file and local.boxes:
            self._absent.append((name, [view_key(values) for _, values in local.boxes]))
            return
        _, shape = self._file.describe(name)
        if local.dtype == getattr(torch, "float4_e2m1fn_x2", None):
            raise InvalidError(f"{name!r}: packed 4-bit tensors are loaded with parablob.load")
        if shape != local.shape:
            raise MismatchError(f"{name!r} has the shape {local.shape}, and was saved as {shape}")
        source = buffer_of(self._file.tree(unread, name))
        if source is None:
            raise MismatchError(f"{name!r} was not saved as a plain tensor")
        for origin, values in local.boxes:
            if values.is_meta:
                raise InvalidError(
                    f"{name!r} is on the meta device, and has no memory to load into"
                )
            bounds = [
                (start, start + length) for start, length in zip(origin, values.shape, strict=True)
            ]
            # Whole, it keeps its tie to the saved tensors that share its storage.
            box = source if list(values.shape) == shape else source.slice(bounds)
            self._transfer.add(name, box, TensorTarget(values, self._in_flight))


class LoadPlanner(dcp.LoadPlanner):
    """Fills each tensor's boxes in place, and replaces whatever holds no tensor.

    A tensor that was saved with another type is an error, unless `cast`. So is a saved value with
    no place, under a top-level key that is loaded; unless `strict`, that is a warning.
    """

    def __init__(self, *, cast: bool = False, strict: bool = True) -> None:
        self._cast = cast
        self._strict = strict
        self._has_shards = False

    def set_up_planner(
        self, state_dict: Any, metadata: Metadata | None = None, is_coordinator: bool = False
    ) -> None:
        self._template = state_dict

    def create_local_plan(self) -> dcp.LoadPlan:
        parts = children(self._template, "")
        places = {place for _, part, item in parts for place in _places(item, part)}
        request = _Request({part for _, part, _ in parts}, places, self._strict)
        return dcp.LoadPlan([], planner_data=request)

    def create_global_plan(self, global_plan: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        return global_plan

    def finish_plan(self, central_plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return central_plan

    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        raise InvalidError("parablob's planner goes with parablob's storage reader")

    def resolve_tensor(self, read_item: dcp.ReadItem) -> torch.Tensor:
        raise InvalidError("parablob's planner goes with parablob's storage reader")

    def commit_tensor(self, read_item: dcp.ReadItem, tensor: torch.Tensor) -> None:
        raise InvalidError("parablob's planner goes with parablob's storage reader")


def other_source(path: Store | PathLike) -> _native.File | None:
    """The checkpoint that the path names, unless it is a store or may become one."""
    if isinstance(path, Store):
        return None
    with contextlib.suppress(Error):
        Store(path, create=False)
        return None
    text = os.fspath(path)
    is_named = os.path.isfile(text) or STEP_OF_A_STORE.fullmatch(text) is not None
    try:
        return open_file(path)
    except (NotFoundError, FormatError, InvalidError):
        if is_named and not os.path.isdir(text):
            raise
        return None


class StorageReader(dcp.StorageReader):
    """Reads one step, or any other checkpoint. With no step of a store, it reads the highest that
    the coordinator sees."""

    def __init__(self, store: Store | PathLike, step: int | None = None) -> None:
        self._store, self._step = store, step
        self._is_searching = False

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._store = checkpoint_id or self._store

    def read_metadata(self) -> Metadata:
        # torch turns a failure here into an AssertionError, so the store is opened later.
        return Metadata({})

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        self._file = None if self._step is not None else other_source(self._store)
        if self._file is not None:
            return
        try:
            self._opened = as_store(self._store, create=False)
        except (NotFoundError, FormatError) as error:
            if not self._is_searching:
                raise
            # The coordinator has found the store, so this says nothing against the step.
            raise InvalidError(f"{error}; do all the ranks see the same folder?") from error

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        step = self._step
        if self._file is None:
            step = max(self._opened.steps(), default=None) if step is None else step
            if step is None:
                raise MissingError(f"{self._opened.path}: the store has no steps")
            self._file = self._opened._store.open(step)
        if not self._is_searching:
            warn_of(self._file.warnings)
        requests = [plan.planner_data for plan in plans if isinstance(plan.planner_data, _Request)]
        _check_what_is_left(self._file, requests)
        step = self._file.step
        return [dcp.LoadPlan([], (step, rank, len(plans))) for rank in range(len(plans))]

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        if not isinstance(planner, LoadPlanner):
            raise InvalidError("pass planner=parablob.dcp.LoadPlanner()")
        step, rank, ranks = plan.storage_data
        file = self._opened._store.open(step) if self._file is None else self._file
        self._file = None
        if file.step != step:
            raise InvalidError(f"the ranks found the steps {step} and {file.step}; name one")
        _Load(file, rank, ranks, planner).run()
        done: Future[None] = Future()
        done.set_result(None)
        return done

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return can_hold_a_store(checkpoint_id)
