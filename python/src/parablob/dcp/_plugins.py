"""Our saves and loads, as the planners and the storage that torch's own functions take."""

import io
import os
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from .. import _native, _parts
from .._decode import Decoder
from .._encode import Encoder
from .._errors import InvalidError
from .._native import label
from .._objects.restore import Restore, judge
from .._ranks import Ranks, outcome_of
from .._store import Store
from .._types import Metrics, PathLike

_PAIRED = "parablob's planners go with parablob's storage writer and reader"


def _done(result: Any) -> Any:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


class _Storage:
    _place: Store | PathLike

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._place = checkpoint_id or self._place

    def _store(self) -> Store:
        return self._place if isinstance(self._place, Store) else Store(self._place)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return not os.fspath(checkpoint_id).startswith(("hf:", "http:", "https:"))


class SavePlanner(dcp.SavePlanner):
    """Keeps the tree as it is, pickles nothing, and spreads replicated tensors over the ranks."""

    def set_up_planner(
        self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False
    ) -> None:
        self._state = state_dict

    def create_local_plan(self) -> dcp.SavePlan:
        """The plan only carries this planner to `StorageWriter`, which reads the state from it."""
        return dcp.SavePlan([], planner_data=self)

    def create_global_plan(
        self, all_plans: list[dcp.SavePlan]
    ) -> tuple[list[dcp.SavePlan], Metadata]:
        return all_plans, Metadata({})

    def finish_plan(self, new_plan: dcp.SavePlan) -> dcp.SavePlan:
        return new_plan

    def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor:
        raise InvalidError(_PAIRED)


class StorageWriter(_Storage, dcp.StorageWriter):
    """Has each rank write its part of a step, and the coordinator commit them."""

    def __init__(
        self,
        store: Store | PathLike,
        step: int,
        *,
        metrics: Metrics | None = None,
        replace: bool = False,
        pin: bool = False,
    ) -> None:
        self._place, self._label = store, label(step, metrics=metrics, replace=replace, pin=pin)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise InvalidError("a step is committed by one rank for all, so it needs collectives")
        self._opened = self._store()._store

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        if not isinstance(plan.planner_data, SavePlanner):
            raise InvalidError("pass planner=parablob.dcp.SavePlanner(): the default one pickles")
        self._part = self._opened.part(plan.planner_data._state, Encoder(is_part=True))
        return dcp.SavePlan([], self._part.offer())

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        shares = _native.Part.divide([plan.storage_data for plan in plans])
        return [dcp.SavePlan([], (share, rank, len(plans))) for rank, share in enumerate(shares)]

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        share, rank, ranks = plan.storage_data
        # The part is taken off this writer, which must not keep the tensors alive after the save.
        part = vars(self).pop("_part")
        # If a failure were raised, the coordinator would never get the others' receipts.
        outcome = outcome_of(lambda: self._opened.save_part(part, share, self._label, rank, ranks))
        return _done([WriteResult(MetadataIndex("receipt"), 0, outcome)])

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        _parts.commit(self._opened, self._label, [each.storage_data for [each] in results])


class LoadPlanner(dcp.LoadPlanner):
    """Restores the objects in place, as `parablob.dcp.load` does, which explains the arguments."""

    def __init__(self, *, cast: bool = False, strict: bool = True) -> None:
        self._cast, self._strict = cast, strict

    def set_up_planner(
        self, state_dict: Any, metadata: Any = None, is_coordinator: bool = False
    ) -> None:
        self._restore = Restore(
            fills_states=True,
            objects=state_dict,
            cast=self._cast,
            strict=self._strict,
            ranks=Ranks(),
        )

    def create_local_plan(self) -> dcp.LoadPlan:
        """The plan only carries the `Restore` to `StorageReader`, which does the work."""
        return dcp.LoadPlan([], planner_data=vars(self).pop("_restore"))

    def create_global_plan(self, global_plan: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        return global_plan

    def finish_plan(self, central_plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return central_plan

    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        raise InvalidError(_PAIRED)

    def resolve_tensor(self, read_item: dcp.ReadItem) -> torch.Tensor:
        raise InvalidError(_PAIRED)

    def commit_tensor(self, read_item: dcp.ReadItem, tensor: torch.Tensor) -> None:
        raise InvalidError(_PAIRED)


class StorageReader(_Storage, dcp.StorageReader):
    """Reads a step of a store, by default its latest, or a checkpoint of any other kind."""

    def __init__(self, store: Store | PathLike, step: int | None = None) -> None:
        self._place, self._step = store, step

    def read_metadata(self) -> Metadata:
        # torch turns a failure here into an AssertionError, so the store is opened later.
        return Metadata({})

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        if (
            isinstance(self._place, Store)
            or self._step is not None
            or _native.is_store(self._place)
        ):
            self._file = self._store().open("latest" if self._step is None else self._step)._file
        else:
            self._file = _native.File(self._place)
            Decoder(None, None).warn_of(self._file)

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        if not isinstance(plan.planner_data, Restore):
            raise InvalidError("pass planner=parablob.dcp.LoadPlanner()")
        self._restore, file = plan.planner_data, vars(self).pop("_file")
        return dcp.LoadPlan([], (file.step, self._restore.plan(file)))

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        steps, unpaired = zip(*(plan.storage_data for plan in plans), strict=True)
        if len(set(steps)) > 1:
            raise InvalidError(f"the ranks found the steps {sorted(set(steps))}; name one")
        if len(plans) != Ranks().count and any(each.has_own_values for each in unpaired):
            raise InvalidError("to load a PerRank on some of the ranks, use parablob.dcp.load")
        return [dcp.LoadPlan([], judge(unpaired))] * len(plans)

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Any:
        with vars(self).pop("_restore") as restore:
            restore.fill()
            restore.finish(plan.storage_data)
        return _done(None)
