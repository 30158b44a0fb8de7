"""The load planner and the storage reader."""

import io
import itertools
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata
from torch.futures import Future

from .. import _native
from .._decode import Decoder
from .._errors import InvalidError, MismatchError, MissingError
from .._files import PathLike
from .._store import Store
from .._torch import Target
from .._types import RankValues
from ._saving import as_store
from ._tree import PerRank, boxes_of, children, is_container, is_sharded


def _is_filled_in_place(obj: Any) -> bool:
    if is_container(obj):
        return any(map(_is_filled_in_place, obj.values() if isinstance(obj, dict) else obj))
    return isinstance(obj, torch.Tensor | PerRank) or is_sharded(obj)


def _wanted_names(obj: Any, name: str) -> Iterator[str]:
    if is_container(obj) and _is_filled_in_place(obj):
        for _, child, item in children(obj, name):
            yield from _wanted_names(item, child)
    else:
        yield name


def _warn_of_what_is_left(file: _native.File, parts: set[str], wanted: set[str]) -> None:
    """Leaving out a whole part is a choice. Leaving out some of one is most likely a mistake."""
    left = []
    for name in file.names():
        ancestors = set(itertools.accumulate(name.split("."), "{}.{}".format))
        if ancestors & parts and not ancestors & wanted:
            left.append(name)
    if left:
        warnings.warn(
            f"{len(left)} saved values have no place on any rank, and were not loaded: {left[:5]}",
            stacklevel=2,
        )


class _Load:
    """Checks a whole template against a step, and only then reads into it."""

    def __init__(self, file: _native.File, rank: int, ranks: int, cast: bool) -> None:
        self._file, self._rank, self._ranks, self._cast = file, rank, ranks, cast
        self._boxes: list[tuple[str, list[tuple[int, int]], object]] = []
        self._afterwards: list[Callable[[], None]] = []
        self._has_shards = False
        self._read_whole: list[str] = []

    def run(self, template: dict[Any, Any]) -> None:
        self._container(template, "")
        if self._has_shards and self._read_whole:
            raise MismatchError(
                f"{self._read_whole[0]!r} is empty, so its saved tensors cannot be sharded; "
                "get an optimizer's state from torch's get_state_dict"
            )
        self._file.load_boxes(self._boxes)
        for action in self._afterwards:
            action()

    def _container(self, obj: Any, name: str) -> Any:
        loaded = [(key, self._value(item, child)) for key, child, item in children(obj, name)]
        if isinstance(obj, tuple):
            return tuple(item for _, item in loaded)

        def update() -> None:
            for key, item in loaded:
                obj[key] = item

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
        if isinstance(obj, dict) and not obj and _is_filled_in_place(value):
            self._read_whole.append(name)
        return value

    def _read(self, name: str, bounds: list[tuple[int, int]] | None = None) -> Any:
        return self._file.read(Decoder(None, None), name, bounds)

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
        local, (_, shape) = boxes_of(name, tensor), self._file.describe(name)
        self._has_shards |= is_sharded(tensor)
        if local.dtype == getattr(torch, "float4_e2m1fn_x2", None):
            raise InvalidError(f"{name!r}: packed 4-bit tensors are loaded with parablob.load")
        if shape != local.shape:
            raise MismatchError(f"{name!r} has the shape {local.shape}, and was saved as {shape}")
        saved = (
            torch.as_tensor(self._read(name, [(0, 0)] * len(shape))).dtype if self._cast else None
        )
        for origin, values in local.boxes:
            if values.is_meta:
                raise InvalidError(
                    f"{name!r} is on the meta device, and has no memory to load into"
                )
            bounds = [
                (start, start + length) for start, length in zip(origin, values.shape, strict=True)
            ]
            target = Target(values, saved)
            self._boxes.append((name, bounds, target.capsule))
            self._afterwards.append(target.finish)


class LoadPlanner(dcp.LoadPlanner):
    """Fills each tensor's boxes in place, and replaces whatever holds no tensor.

    A tensor that was saved with another type is an error, unless `cast`.
    """

    def __init__(self, *, cast: bool = False) -> None:
        self._cast = cast

    def set_up_planner(
        self, state_dict: Any, metadata: Metadata | None = None, is_coordinator: bool = False
    ) -> None:
        self._template = state_dict

    def create_local_plan(self) -> dcp.LoadPlan:
        parts = children(self._template, "")
        wanted = {name for _, part, item in parts for name in _wanted_names(item, part)}
        return dcp.LoadPlan([], planner_data=({part for _, part, _ in parts}, wanted))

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


class StorageReader(dcp.StorageReader):
    """Reads one step. With none, it reads the highest that the coordinator sees."""

    def __init__(self, store: Store | PathLike, step: int | None = None) -> None:
        self._store, self._step = store, step

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._store = checkpoint_id or self._store

    def read_metadata(self) -> Metadata:
        # torch turns a failure here into an AssertionError, so the store is opened later.
        return Metadata({})

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        self._opened = as_store(self._store, create=False)

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        step = max(self._opened.steps(), default=None) if self._step is None else self._step
        if step is None:
            raise MissingError(f"{self._opened.path}: the store has no steps")
        asked = [plan.planner_data for plan in plans if plan.planner_data]
        names = [set().union(*sets) for sets in zip(*asked, strict=True)]
        return [
            dcp.LoadPlan([], (step, rank, len(plans)), None if rank else names)
            for rank in range(len(plans))
        ]

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        if not isinstance(planner, LoadPlanner):
            raise InvalidError("pass planner=parablob.dcp.LoadPlanner()")
        step, rank, ranks = plan.storage_data
        file = self._opened._store.open(step)
        _Load(file, rank, ranks, planner._cast).run(planner._template)
        if plan.planner_data:
            _warn_of_what_is_left(file, *plan.planner_data)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return "://" not in str(checkpoint_id) or str(checkpoint_id).startswith("s3://")
