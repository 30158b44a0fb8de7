"""The save planner and the storage writer."""

import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from .._checkpoint import warn_of
from .._encode import Encoder
from .._errors import Error, InvalidError
from .._native import Boxes, Tagged
from .._places import PathLike
from .._settings import Metrics, label
from .._store import Store, can_hold_a_store
from .._values.tensors import view_key
from ._ranks import of_rank, portable
from ._tree import PerRank, Sharded, boxes_of, is_sharded, map_leaves

COMPARED_BYTES = 64 * 1024
"""Every rank that has a tensor or a box of at most this size writes it, and the commit compares
them. Of a larger one, one rank's copy is written."""

BoxName = tuple[str, tuple[int, ...]]


def as_store(store: Store | PathLike, *, create: bool) -> Store:
    return store if isinstance(store, Store) else Store(store, create=create)


def as_boxes(name: str, leaf: Any) -> Any:
    is_large = (
        type(leaf) is torch.Tensor and leaf.nbytes > COMPARED_BYTES and not leaf.requires_grad
    )
    is_large |= type(leaf) is torch.nn.Parameter and leaf.nbytes > COMPARED_BYTES
    return boxes_of(name, leaf) if is_large or is_sharded(leaf) else leaf


class SavePlanner(dcp.SavePlanner):
    """Keeps the tree as it is, pickles nothing, and spreads replicated tensors over the ranks."""

    def set_up_planner(
        self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False
    ) -> None:
        self._tree = map_leaves(state_dict, as_boxes)

    def create_local_plan(self) -> dcp.SavePlan:
        boxes: list[tuple[BoxName, torch.Tensor]] = []

        def collect(name: str, leaf: Any) -> None:
            if isinstance(leaf, Sharded):
                boxes.extend(((name, tuple(origin)), values) for origin, values in leaf.boxes)

        map_leaves(self._tree, collect)
        uses = Counter(view_key(values) for _, values in boxes)
        large = [
            (box, values.nbytes, uses[view_key(values)] > 1)
            for box, values in boxes
            if values.nbytes > COMPARED_BYTES
        ]
        return dcp.SavePlan([], planner_data=large)

    def create_global_plan(
        self, all_plans: list[dcp.SavePlan]
    ) -> tuple[list[dcp.SavePlan], Metadata]:
        holders: dict[tuple[BoxName, int], list[int]] = defaultdict(list)
        tied = set()
        for rank, plan in enumerate(all_plans):
            for box, size, is_tied in plan.planner_data:
                holders[box, size].append(rank)
                if is_tied:
                    tied.add(box)
        loads = [0] * len(all_plans)
        skipped: list[set[BoxName]] = [set() for _ in all_plans]
        for (box, size), ranks in sorted(
            holders.items(), key=lambda item: (len(item[1]), -item[0][1])
        ):
            # A tie is seen only by a rank that writes both names.
            writer = ranks[0] if box in tied else min(ranks, key=loads.__getitem__)
            loads[writer] += size
            for rank in ranks:
                if rank != writer:
                    skipped[rank].add(box)
        return [dcp.SavePlan([], planner_data=boxes) for boxes in skipped], Metadata({})

    def finish_plan(self, new_plan: dcp.SavePlan) -> dcp.SavePlan:
        return new_plan

    def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor:
        raise InvalidError("parablob's planner goes with parablob's storage writer")

    def _part(self, skipped: set[BoxName]) -> Any:
        def native(name: str, leaf: Any) -> Any:
            if isinstance(leaf, PerRank):
                return Tagged("parablob.own", leaf.value)
            if not isinstance(leaf, Sharded):
                return leaf
            own = [box for box in leaf.boxes if (name, tuple(box[0])) not in skipped]
            zeros = [0] * len(leaf.shape)
            return Boxes(
                leaf.shape, own or [(zeros, torch.empty(zeros, dtype=leaf.dtype, device="cpu"))]
            )

        return map_leaves(self._tree, native)


class FailedPlanner(SavePlanner):
    """Takes part in a save that this rank could not prepare, so that it fails on all of them.

    A rank that stayed away would have its next save paired with the others' present one.
    """

    def __init__(self, failure: BaseException) -> None:
        self._failure = portable(failure)

    def set_up_planner(
        self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False
    ) -> None:
        raise self._failure


class StorageWriter(dcp.StorageWriter):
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
        self._store, self._step = store, step
        self._receipt: bytes | None = None
        self._tell: Callable[[list[str]], None] = warn_of
        self._label = label(step, metrics=metrics, replace=replace, pin=pin)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._store = checkpoint_id or self._store

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise InvalidError("a step is committed by one rank for all, so it needs collectives")
        self._opened = as_store(self._store, create=True)._store

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        return [
            dcp.SavePlan(plan.items, (rank, len(plans)), plan.planner_data)
            for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        if not isinstance(planner, SavePlanner):
            raise InvalidError("pass planner=parablob.dcp.SavePlanner(): the default one pickles")
        rank, ranks = plan.storage_data
        outcome: bytes | BaseException
        try:
            part = planner._part(plan.planner_data)
            outcome = self._receipt = self._opened.save_part(
                part, Encoder(), step=self._step, rank=rank, ranks=ranks
            )
        except BaseException as failure:
            # If it were raised, the coordinator would never get the others' receipts.
            outcome = portable(failure)
        done: Future[list[WriteResult]] = Future()
        done.set_result([WriteResult(MetadataIndex("receipt"), 0, outcome)])
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        outcomes = [each.storage_data for [each] in results]
        receipts = [outcome for outcome in outcomes if isinstance(outcome, bytes)]
        try:
            for rank, outcome in enumerate(outcomes):
                if isinstance(outcome, BaseException):
                    raise of_rank(rank, outcome)
            saved = self._opened.commit_parts(self._label, receipts)
        except BaseException:
            self._discard(receipts)
            raise
        self._tell(saved["warnings"])

    def _discard_own(self) -> None:
        """For when the coordinator cannot be reached."""
        self._discard([self._receipt] if self._receipt else [])

    def _discard(self, receipts: list[bytes]) -> None:
        # The save's failure is the one to tell. Parts that stay are collected after a day.
        with contextlib.suppress(Error):
            if receipts:
                self._opened.discard_parts(receipts)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return can_hold_a_store(checkpoint_id)
