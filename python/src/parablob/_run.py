"""A training run on any number of ranks: the step that it resumes from, what becomes of later
steps, when it saves, and what is each rank's own. Every trainer's hooks call this."""

import abc
import contextlib
import itertools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from . import _native, _parts, _pending
from ._checkpoint import Checkpoint
from ._encode import Encoder
from ._errors import DamagedError, ExistsError, warn
from ._native import label
from ._objects.restore import LoadReport, Restore
from ._ranks import Ranks, outcome_of, results_of
from ._reports import Resumed
from ._store import Store, resumed
from ._types import Metrics

_FINISHED = "run_finished"
"""A metric of the last step of a run that came to its end."""


StepLimit = tuple[int, int | None]
"""How many steps stay, as in `save_total_limit`, and the best step, which is among them."""


def step_of_folder(path: str) -> int | None:
    """The number of a folder that is named `checkpoint-N`, or None for any other name."""
    found = re.fullmatch(r"checkpoint-(\d+)", os.path.basename(path))
    return int(found[1]) if found else None


class Run(abc.ABC):
    """The steps of a run. The ranks exchange messages, so all of them must make the same calls."""

    def __init__(self, path: str, group: Any = None) -> None:
        self.path, self._group = path, group
        self.last_step: int | None = None
        """The step that the run started from or saved last, once it has begun."""

    @property
    def ranks(self) -> Ranks:
        """The ranks are looked up on each use, since a trainer may start its process group after it
        has made its hooks.
        """
        return Ranks(self._group)

    def restore(self, saved: Checkpoint, objects: Any, **choices: Any) -> LoadReport:
        with Restore(objects=objects, ranks=self.ranks, **choices) as restore:
            return restore(saved._file)

    def begin(self, start: int | None, *, is_own: bool, advice: str | None) -> None:
        """Makes way for the steps after `start`, which is None for a run from the beginning.

        | The run starts from | The steps that are there |
        |---|---|
        | one of them (`is_own`) | are set aside, if they are later |
        | another checkpoint | are moved aside, unless the latest has the same number |
        | the beginning | are moved aside if their run finished or there is no `advice` |

        Otherwise they are an error, which ends with the advice.
        """

        def is_in_the_way() -> bool:
            step, is_finished = self._latest()
            if step is None or step == start:
                return False
            is_unfinished = start is None and not is_finished and advice is not None
            if is_unfinished or _native.is_address(self.path):
                raise ExistsError(f"{self.path} has a run that reached step {step}; {advice}")
            return True

        if not is_own and self.ranks.on_first(is_in_the_way):
            aside = self._move_aside()
            warn("Branch", f"the steps of an earlier run are moved to {aside}")
        self._go_on_from(start, is_own=is_own)
        self.last_step = start or 0

    def is_due(self, step: int, every: int) -> bool:
        """Whether the run has reached a multiple of `every` since its last step was saved."""
        return step // every > (self.last_step or 0) // every

    def gathered(self, own: Any) -> list[Any]:
        """Sends each rank's value to the first, which returns them. The others return []."""
        ranks, values = self.ranks, list[Any]()
        ranks.agree(lambda: own, values.extend)
        return values

    def own(self, values: Sequence[Any], what: str) -> Any:
        """This rank's value among those that were `gathered`. If another number of ranks saved
        them, it warns that `what` is not restored, and returns None.
        """
        ranks = self.ranks
        return values[ranks.rank] if ranks.fit(len(values), what, is_optional=True) else None

    def wait(self) -> None:
        """Every rank waits until the steps are durable."""
        self.ranks.on_each(self.wait_alone)

    @abc.abstractmethod
    def wait_alone(self) -> None:
        """Waits for this rank's saves with no message to the others, which may have failed."""

    @abc.abstractmethod
    def steps(self) -> list[int]:
        """The numbers of the steps, without those that are set aside."""

    @abc.abstractmethod
    def name_of(self, step: int) -> str:
        """The name under which `parablob.load` opens the step."""

    @abc.abstractmethod
    def finish(self) -> None:
        """Notes that the run came to its end, so that a new one may move it aside."""

    @abc.abstractmethod
    def _latest(self) -> tuple[int | None, bool]:
        """The latest step, and whether its run finished."""

    @abc.abstractmethod
    def _move_aside(self) -> str:
        """Moves all the steps out of the way, and returns where they now are."""

    @abc.abstractmethod
    def _go_on_from(self, start: int | None, *, is_own: bool) -> None: ...


class StoreRun(Run):
    def __init__(self, store: Store, group: Any = None) -> None:
        super().__init__(store.path, group)
        self.store = store

    def resume(self, load: Callable[[_native.File], object]) -> Resumed | None:
        """Finds the highest step on which `load` succeeds. It must fail on all ranks or on none."""
        ranks, native = self.ranks, self.store._settled()
        if ranks.rank > 0:
            # The first rank leads the search. It sends the number of each step to try, and finally
            # the result. It hears of a failure here, since `load` fails on all ranks together.
            while isinstance(order := ranks.on_first(lambda: None), int):
                with contextlib.suppress(Exception):
                    load(ranks.on_each(lambda: native.open(order)))
            return resumed(order) if order else None

        def attempt(file: _native.File) -> None:
            ranks.on_first(lambda: file.step)
            load(ranks.on_each(lambda: file))

        outcome = outcome_of(lambda: native.resume_with(attempt))
        found = ranks.on_first(lambda: results_of([outcome])[0])
        return resumed(found) if found else None

    def newest_whole(self) -> int | None:
        """The highest step that verifies, for a trainer that restores its parts at different times.
        Each rank reads a share of it."""
        ranks = self.ranks
        found = self.resume(lambda file: ranks.on_each(lambda: file.check(ranks.rank, ranks.count)))
        return found.step if found else None

    def save(
        self,
        step: int,
        state: Callable[[], Any],
        metrics: Metrics | None,
        *,
        is_sharded: bool = False,
        limit: StepLimit | None = None,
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

    def wait_alone(self) -> None:
        self.store.wait()

    def steps(self) -> list[int]:
        history = self.ranks.on_first(self.store.history)
        return [each.step for each in history if not each.set_aside]

    def name_of(self, step: int) -> str:
        return f"{self.path}@{step}"

    def finish(self) -> None:
        self.wait()
        if self.ranks.rank == 0 and (latest := self.store.latest()):
            self.store.set_metrics(latest.step, {_FINISHED: 1})

    def _latest(self) -> tuple[int | None, bool]:
        latest = self.store.latest()
        return (latest.step, _FINISHED in latest.metrics) if latest else (None, False)

    def _move_aside(self) -> str:
        def move() -> str:
            path = self.store._settled_location()
            names = (f"{path}.{number}" for number in itertools.count(1))
            os.rename(path, aside := next(name for name in names if not os.path.lexists(name)))
            return aside

        aside = self.ranks.on_first(move)
        # The store is opened afresh, since a handle that has seen roots fails once they vanish.
        self.store.__setstate__(self.store.__getstate__())
        return aside

    def _go_on_from(self, start: int | None, *, is_own: bool) -> None:
        if is_own and start is not None:
            self.ranks.on_each(lambda: self.store._settled().go_on_from(start))
        self.ranks.on_first(self.store._store.create)


class FolderRun(Run):
    """A folder of `checkpoint-N` folders."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.folders = _native.Folders(path)

    def new_staging(self) -> str:
        """Makes one staging folder for all ranks. Only its name is sent, as paths may differ."""
        name = self.ranks.on_first(lambda: os.path.basename(self.folders.staging()))
        return os.path.join(self.folders.location, name)

    def newest_whole(self, read_later: list[str]) -> int | None:
        """The highest step that is whole. Files in `read_later` are verified only when loaded."""

        def search() -> tuple[int | None, list[str]]:
            skipped = []
            for step in reversed(self.folders.steps()):
                try:
                    self.folders.check(self.name_of(step), read_later)
                except DamagedError as damage:
                    skipped.append(f"step {step} is passed over: {damage}")
                else:
                    return step, skipped
            if skipped:
                raise DamagedError(f"{self.path} has no step that is whole; {skipped[0]}")
            return None, []

        step, skipped = self.ranks.on_first(search)
        for reason in skipped:
            warn("Damage", reason)
        return step

    def wait_alone(self) -> None:
        self.folders.wait()

    def steps(self) -> list[int]:
        return self.ranks.on_first(self.folders.steps)

    def name_of(self, step: int) -> str:
        return os.path.join(self.path, f"checkpoint-{step}")

    def finish(self) -> None:
        self.wait()
        if (steps := self.steps()) and self.ranks.rank == 0:
            self.folders.finish(steps[-1])

    def _latest(self) -> tuple[int | None, bool]:
        steps = self.folders.steps()
        return (steps[-1], self.folders.is_finished(steps[-1])) if steps else (None, False)

    def _move_aside(self) -> str:
        return str(self.ranks.on_first(lambda: self.folders.set_aside_after(None)))

    def _go_on_from(self, start: int | None, *, is_own: bool) -> None:
        if is_own and (aside := self.ranks.on_first(lambda: self.folders.set_aside_after(start))):
            warn("Branch", f"the run goes on from step {start}; later ones are moved to {aside}")


def is_sharded(model: Any) -> bool:
    from ._values import shards

    is_managed = any(hasattr(module, "reshard") for module in model.modules())
    return is_managed or any(map(shards.is_sharded, model.parameters()))


def weights_of(model: Any) -> dict[str, Any]:
    return {_native.uncompiled(name): value for name, value in model.state_dict().items()}


def optimizer_state(optimizer: Any, model: Any) -> Any:
    """The optimizer's state. For a sharded model it is keyed by the parameters' names, since those
    mean the same on any number of ranks.
    """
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
