"""A training run on any number of ranks: the step that it resumes from, what becomes of later
steps, when it saves, and what is each rank's own. Every trainer's hooks call this."""

import contextlib
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

from . import _native, _parts, _pending
from ._checkpoint import Checkpoint
from ._encode import Encoder
from ._errors import ExistsError, warn
from ._native import label
from ._objects.restore import Restore
from ._ranks import Ranks, outcome_of, results_of
from ._reports import Resumed
from ._store import Store, resumed
from ._types import Metrics

_FINISHED = "run_finished"
"""A metric of the last step of a run that came to its end."""


def unused_name(path: str) -> str:
    names = (f"{path}.{number}" for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


class Run:
    """Every rank makes the same calls."""

    def __init__(self, store: Store, group: Any = None) -> None:
        self.store, self._group = store, group
        self.last_step: int | None = None
        """The step that the run started from or saved last, once it has begun."""

    @property
    def ranks(self) -> Ranks:
        """Found anew, since a trainer may start its process group after it has made its hooks."""
        return Ranks(self._group)

    def resume(self, load: Callable[[_native.File], object]) -> Resumed | None:
        """Finds the highest step on which `load` succeeds. It must fail on all ranks or on none."""
        ranks, native = self.ranks, self.store._settled()
        if ranks.rank > 0:
            # The first rank names each step to try, and then gives its verdict.
            while isinstance(order := ranks.on_first(lambda: None), int):
                with contextlib.suppress(Exception):
                    load(ranks.on_each(lambda: native.open(order)))
            return resumed(order) if order else None

        def attempt(file: _native.File) -> None:
            ranks.on_first(lambda: file.step)
            load(ranks.on_each(lambda: file))

        verdict = outcome_of(lambda: native.resume_with(attempt))
        found = ranks.on_first(lambda: results_of([verdict])[0])
        return resumed(found) if found else None

    def newest_whole(self) -> int | None:
        """The highest step that verifies, for a trainer that restores its parts at different times.
        Each rank reads a share of it."""
        ranks = self.ranks
        found = self.resume(lambda file: ranks.on_each(lambda: file.check(ranks.rank, ranks.count)))
        return found.step if found else None

    def restore(self, saved: Checkpoint, objects: Any, **choices: Any) -> None:
        with Restore(objects=objects, ranks=self.ranks, **choices) as restore:
            restore(saved._file)

    def begin(self, start: int | None, *, is_own: bool, advice: str) -> None:
        """Makes way for the steps after `start`, which is None for a run from the beginning.

        | The run starts from | The steps that the store has |
        |---|---|
        | one of them (`is_own`) | are set aside, if they are later, by the first save |
        | another checkpoint | are moved aside, unless the latest has the same number |
        | the beginning | are moved aside if their run finished, and are an error if not |
        """
        if is_own and start is not None:
            self.ranks.on_each(lambda: self.store._settled().go_on_from(start))
        elif aside := self.ranks.on_first(lambda: self._move_aside(start, advice)):
            warn("Branch", f"the steps of an earlier run are moved to {aside}")
            self.store.__setstate__(self.store.__getstate__())
        self.ranks.on_first(self.store._store.create)
        self.last_step = start or 0

    def _move_aside(self, start: int | None, advice: str) -> str | None:
        path, latest = self.store._settled_location(), self.store.latest()
        if latest is None or latest.step == start:
            return None
        if _native.is_address(path) or (start is None and _FINISHED not in latest.metrics):
            raise ExistsError(f"{path} has a run that reached step {latest.step}; {advice}")
        os.rename(path, aside := unused_name(path))
        return aside

    def is_due(self, step: int, every: int) -> bool:
        return step // every > (self.last_step or 0) // every

    def gathered(self, own: Any) -> list[Any]:
        """On the first rank, each rank's value, for a step to hold. Elsewhere it is empty."""
        ranks, values = self.ranks, list[Any]()
        ranks.agree(lambda: own, values.extend)
        return values

    def own(self, values: Sequence[Any], what: str) -> Any:
        """This rank's among those that were `gathered`, or None on another number of ranks."""
        ranks = self.ranks
        return values[ranks.rank] if ranks.fit(len(values), what, is_optional=True) else None

    def save(
        self,
        step: int,
        state: Callable[[], Any],
        metrics: Metrics | None,
        *,
        is_sharded: bool = False,
        limit: tuple[int, int | None] | None = None,
    ) -> None:
        """Starts a background save, in the place of any step of that number. The first rank saves
        a run that is replicated, and each rank its part of one that is sharded."""
        self.last_step, native = step, self.store._store

        def named() -> dict[str, Any]:
            return label(step, metrics=metrics, replace=True, limit=limit)

        if is_sharded:
            _parts.save_async(self.store, state(), step, named, None)
        elif self.ranks.rank == 0:
            _pending.start(native, lambda: native.save_async(state(), Encoder(), named()))

    def wait(self) -> None:
        """Every rank waits until the steps are durable."""
        self.ranks.on_each(self.store.wait)

    def finish(self) -> None:
        """Notes that the run came to its end, so that a new one may move it aside."""
        self.wait()
        if self.ranks.rank == 0 and (latest := self.store.latest()):
            self.store.set_metrics(latest.step, {_FINISHED: 1})


def is_sharded(model: Any) -> bool:
    from ._values import shards

    is_managed = any(hasattr(module, "reshard") for module in model.modules())
    return is_managed or any(map(shards.is_sharded, model.parameters()))


def weights_of(model: Any) -> dict[str, Any]:
    return {_native.uncompiled(name): value for name, value in model.state_dict().items()}


def optimizer_state(optimizer: Any, model: Any) -> Any:
    """A sharded model's goes by its parameters' names, which mean the same on every rank."""
    state = optimizer.state_dict()
    if not is_sharded(model):
        return state
    names = {id(each): _native.uncompiled(name) for name, each in model.named_parameters()}
    own = [names[id(each)] for group in optimizer.param_groups for each in group["params"]]
    groups = [
        group | {"params": [own[at] for at in group["params"]]} for group in state["param_groups"]
    ]
    return state | {
        "state": {own[at]: each for at, each in state["state"].items()},
        "param_groups": groups,
    }
