"""A store of training steps."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

from . import _native, _pending
from ._checkpoint import Checkpoint, load_whole, warn_of
from ._decode import Decoder, Framework
from ._encode import Encoder
from ._errors import DamagedError, Error, InvalidError, MissingError, NotFoundError, TruncatedError
from ._files import Difference, diff
from ._filling.nest import Choices, Nest
from ._filling.saved import Rename
from ._places import PathLike, is_address
from ._reports import CopyReport, RepairReport, Resumed, Step, Verification
from ._series import Health, health
from ._settings import (
    Best,
    Limits,
    Loss,
    Metrics,
    StoreSettings,
    figures,
    is_higher_better,
    label,
    rules,
    step_number,
    whole_number,
)


def _loss(failure: Error) -> Loss:
    """What a failed load says of its step. One that says nothing of it is raised."""
    # Without a file, it is a value that cannot be rebuilt, and that loses no step.
    if failure.file is None or isinstance(failure, MissingError):
        raise failure
    is_cut_short = isinstance(failure, TruncatedError) or not isinstance(failure, DamagedError)
    return Loss(message=str(failure), is_cut_short=is_cut_short)


class PendingSave:
    """A background save. Unless its result is asked for, the store raises its failure."""

    def __init__(self, pending: _native.Pending, owner: object) -> None:
        self._pending = pending
        self._save = _pending.Save((owner,), pending.done, lambda: pending.outcome()["warnings"])
        _pending.enter(self._save, self)

    def done(self) -> bool:
        return self._pending.done()

    def result(self, timeout: float | None = None) -> Step:
        """Waits until the step is committed and durable, or raises why it is not."""
        _pending.wait_for(self._save, timeout)
        _pending.claim(self._save)
        return Step(**self._pending.outcome()["step"])


class Store:
    """A folder or an S3 prefix of steps. It survives any crash, and shares what did not change.

    The `keep_` rules are applied at each save. A step stays if any of them keeps it; with none,
    all stay. `keep_best` is one rule such as `("loss", "min", 3)`, or a list of them.
    `keep_finite` also keeps the last step from before any blob gained NaN or infinity.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: Best | Sequence[Best] | None = (),
        keep_finite: bool = False,
        compress: bool = False,
        delta: bool = False,
        max_deltas: int | None = None,
        reuse: bool = True,
        memory_budget: int | None = None,
        create: bool = True,
        verify_reused: bool | None = None,
        limits: Limits | None = None,
    ) -> None:
        if not isinstance(path, str | bytes | os.PathLike):
            raise InvalidError(f"a store is a folder or an address, not {path!r}")
        self.path = os.fsdecode(path)
        # A later change of folder must not move the store.
        location = (
            self.path if is_address(self.path) or not self.path else os.path.abspath(self.path)
        )
        settings = StoreSettings(
            location=location,
            rules=rules(last=keep_last, every=keep_every, best=keep_best, finite=keep_finite),
            create=create,
            compress=compress,
            delta=delta,
            max_deltas=max_deltas and whole_number(max_deltas, "max_deltas"),
            reuse=reuse,
            verify_reused=verify_reused,
            memory_budget=memory_budget and whole_number(memory_budget, "memory_budget"),
            limits=dict(limits or {}),
        )
        self.__setstate__((self.path, settings))

    def __getstate__(self) -> Any:
        return self.path, self._settings

    def __setstate__(self, state: Any) -> None:
        self.path, self._settings = state
        self._store = _native.Store(self._settings)
        # Stands for this store in the ledger, which must not keep it alive.
        self._owner = object()

    def _settled(self) -> _native.Store:
        """The native store, once the background saves are done and reported on."""
        _pending.wait_for_all(self._owner)
        _pending.report(self._owner)
        return self._store

    def _settled_location(self) -> str:
        self._settled()
        return str(self._settings.location)

    @staticmethod
    def repair(
        path: PathLike,
        *,
        root: int | None = None,
        dry_run: bool = False,
        limits: Limits | None = None,
    ) -> RepairReport:
        """Adopts the whole steps that no root lists, and forgets those whose files are missing.

        It deletes nothing. Of several runs in the folder it goes on with the one that saved last,
        or the one that has the root numbered `root`.
        """
        fields = _native.repair(path, root=root, dry_run=dry_run, limits=dict(limits or {}))
        return RepairReport(**fields)

    def save(
        self,
        step: int,
        obj: Any,
        *,
        metrics: Metrics | None = None,
        metadata: Mapping[str, Any] | None = None,
        replace: bool = False,
        pin: bool = False,
    ) -> Step:
        """Saves a step durably. A number that a good step has is refused, unless `replace`."""
        named = label(step, metrics=metrics, metadata=metadata, replace=replace, pin=pin)
        _pending.wait_for_all(self._owner)
        saved = self._store.save(obj, Encoder(), named)
        warn_of(saved["warnings"])
        _pending.report(self._owner, despite=f"step {step} is saved")
        return Step(**saved["step"])

    def save_async(
        self,
        step: int,
        obj: Any,
        *,
        metrics: Metrics | None = None,
        metadata: Mapping[str, Any] | None = None,
        replace: bool = False,
        pin: bool = False,
    ) -> PendingSave:
        """Copies the values into buffers that are reused, and saves them on another thread."""
        named = label(step, metrics=metrics, metadata=metadata, replace=replace, pin=pin)
        pending = PendingSave(self._store.save_async(obj, Encoder(), named), self._owner)
        _pending.report(self._owner, despite=f"step {step} is being saved")
        return pending

    def wait(self) -> None:
        """Waits for all the background saves, and raises the failures that nobody has asked for."""
        _pending.settle(self._owner)

    def steps(self) -> list[int]:
        """The numbers of the committed steps, in ascending order."""
        return [step.step for step in self.history()]

    def history(self) -> list[Step]:
        """The committed steps, in ascending order."""
        warn_of(self._store.warnings())
        return [Step(**fields) for fields in self._store.steps()]

    def resume(self, *, device: Any = None, framework: Framework | None = None) -> Resumed | None:
        """Loads the highest step that verifies. No steps give None; only damaged ones raise."""
        found = self._settled().resume(Decoder(framework, device))
        if found is None:
            return None
        warn_of(found["skipped"] + found["warnings"])
        return Resumed(found["step"], found["state"], found["skipped"])

    def resume_into(
        self, objects: Any, *, strict: bool = True, cast: bool = False, device: Any = None
    ) -> Resumed | None:
        """Restores, in place, the objects that `save` was given. No steps give None.

        Modules and tensors are filled as by `load_into`, other objects through `load_state_dict`,
        and the global generators last. Plain values are replaced in their dict or list. The
        result's `state` is the step, open, for whatever else it holds.
        """
        nest = Nest(objects, Choices(strict=strict, cast=cast, device=device, is_resume=True))

        def fill(file: _native.File) -> _native.File:
            nest.fill(file)
            return file

        found = self._resume_with(fill)
        return found and Resumed(found.step, Checkpoint(found.state, None, None), found.skipped)

    def _resume_with(self, load: Callable[[_native.File], Any]) -> Resumed | None:
        """`load` is tried on each step from the highest down, while it meets damage."""
        native, state = self._settled(), None

        def attempt(step: int) -> Loss | None:
            nonlocal state
            file = None
            try:
                state = load(file := native.open(step))
            except (DamagedError, NotFoundError, MissingError) as failure:
                if file is None and isinstance(failure, MissingError):
                    return Loss(message=str(failure), is_cut_short=True)
                return _loss(failure)
            return None

        found = native.resume_with(attempt)
        if found is None:
            return None
        warn_of(found["skipped"] + found["warnings"])
        return Resumed(found["step"], state, found["skipped"])

    def follow(
        self,
        target: Any,
        *,
        timeout: float | None = None,
        key: str | None = None,
        rename: Rename | None = None,
        strict: bool = True,
        cast: bool = False,
        device: Any = None,
    ) -> Iterator[int]:
        """Brings a model to the newest step in place, yields its number, and waits for the next.

        It reads only what has changed, and checks the whole model against the step's hashes. The
        target is as for `resume_into`, and the other choices as for `load_into`. The loop ends
        when no step has come for `timeout` seconds.
        """
        if timeout is not None and not timeout >= 0:
            raise InvalidError(f"a timeout is a number of seconds, not {timeout!r}")
        choices = Choices(
            strict=strict,
            key=key,
            rename=rename,
            cast=cast,
            device=device,
            is_resume=True,
            refreshes=True,
        )
        follower = self._settled().follow()

        def attempt(file: _native.File) -> Loss | None:
            try:
                # The model may have been given new tensors since the last turn.
                Nest(target, choices).fill(file)
            except (DamagedError, NotFoundError) as failure:
                return _loss(failure)
            return None

        def turns() -> Iterator[int]:
            while found := follower.next_with(math.inf if timeout is None else timeout, attempt):
                warn_of(found["skipped"] + found["warnings"])
                yield found["step"]

        return turns()

    def _number(self, step: int | str) -> int:
        """Of a step that is named as after the `@` of `STORE@STEP`."""
        if not isinstance(step, str):
            return step_number(step)
        if step.isdecimal():
            return step_number(int(step))
        if step == "latest":
            self._settled()
            if steps := self.steps():
                return steps[-1]
            raise MissingError(f"{self.path}: the store has no steps")
        if not step.startswith("best:"):
            raise InvalidError(f"a step is a number, 'latest' or 'best:METRIC:min', not {step!r}")
        metric, _, goal = step.removeprefix("best:").rpartition(":")
        if best := self._best(metric, goal):
            return best.step
        raise MissingError(f"{self.path}: no step has the metric {metric!r}")

    def load(
        self,
        step: int | str | None = None,
        *,
        device: Any = None,
        framework: Framework | None = None,
        like: Any = None,
    ) -> Any:
        """What a step holds. With no step it resumes, and gives None for an empty store.

        Here and below, a step may be named "latest" or, say, "best:loss:min".
        """
        if step is None and like is None:
            resumed = self.resume(device=device, framework=framework)
            return resumed and resumed.state
        if step is None:
            resumed = self._resume_with(lambda file: load_whole(file, Decoder(None, None), like))
            return resumed and resumed.state
        file = self._settled().open(self._number(step))
        warn_of(file.warnings)
        return load_whole(file, Decoder(framework, device), like)

    def open(
        self, step: int | str, *, device: Any = None, framework: Framework | None = None
    ) -> Checkpoint:
        """Opens a step, reading only its index."""
        return Checkpoint(self._settled().open(self._number(step)), framework, device)

    def _best(self, metric: str, goal: str) -> Step | None:
        fields = self._settled().best(metric, higher_is_better=is_higher_better(goal))
        return None if fields is None else Step(**fields)

    def best(self, metric: str, goal: Literal["min", "max"] = "min") -> Step | None:
        """The step with the best value of a metric, and of equals the earliest."""
        return self._best(metric, goal)

    def set_metrics(self, step: int | str, metrics: Metrics) -> None:
        """Adds figures to a step, such as those of a later evaluation."""
        self._settled().set_metrics(self._number(step), figures(metrics))

    def verify(self) -> Verification:
        """Reads and checks every step. The result is true if nothing is damaged."""
        return Verification(**self._settled().verify())

    def health(self, *, key: str | None = None) -> Health:
        """Finds the first step with new NaNs or infinities, and the one to rewind to."""
        return health(self, key=key, limits=self._settings.limits)

    def copy_to(self, path: "PathLike | Store") -> CopyReport:
        """Mirrors the store, which may be in use: only what is missing, and verified.

        Steps that this store has dropped go from the mirror too.
        """
        place = path._settled_location() if isinstance(path, Store) else path
        return CopyReport(**self._settled().copy_to(place))

    def diff(self, a: int | str, b: int | str) -> list[Difference]:
        """How two steps differ."""
        return diff(self.open(a), self.open(b))

    def prune(
        self,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: Best | Sequence[Best] | None = (),
        keep_finite: bool = False,
    ) -> list[int]:
        """Drops the steps that these rules do not keep, and returns their numbers."""
        return self._settled().prune(
            rules(last=keep_last, every=keep_every, best=keep_best, finite=keep_finite)
        )

    def rewind(self, step: int | str) -> list[int]:
        """Drops every step above this one, and returns their numbers."""
        return self._settled().rewind(self._number(step))

    def remove(self, step: int | str) -> None:
        """Drops one step."""
        self._settled().remove(self._number(step))

    def pin(self, step: int | str, pinned: bool = True) -> None:
        """Sets whether a step is kept whatever the rules say."""
        self._settled().pin(self._number(step), pinned=pinned)

    def export(self, step: int | str, path: PathLike) -> None:
        """Writes a step as a file that stands alone, in the format that the extension names.

        It warns of what that format cannot hold.
        """
        warn_of(self._settled().export(self._number(step), path))

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *exception: object) -> None:
        self.wait()

    def __repr__(self) -> str:
        return f"Store({self.path!r})"


def can_hold_a_store(place: object) -> bool:
    return not is_address(place) or str(place).startswith(("s3:", "gs:", "az:"))
