"""A store of training steps."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from . import _native, _pending
from ._decode import Decoder, Framework
from ._encode import Encoder
from ._files import Checkpoint, PathLike, warn_of
from ._settings import Best, Limits, Metrics, StoreSettings, label, rules, step_number


@dataclass(frozen=True)
class Step:
    """A step that a store holds. `time` is in seconds since 1970."""

    step: int
    time: float
    metrics: dict[str, float]
    bytes: int
    added_bytes: int
    pinned: bool
    ranks: int


@dataclass(frozen=True)
class Resumed:
    """The highest step that verifies, what it holds, and why higher ones were passed over."""

    step: int
    state: Any
    skipped: list[str]


@dataclass(frozen=True)
class RepairReport:
    """What `Store.repair` did. `set_aside` gives the reason for each file that was not adopted."""

    root: int | None
    other_roots: list[int]
    adopted: list[int]
    forgotten: list[int]
    damaged: list[int]
    set_aside: dict[str, str]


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
    """

    def __init__(
        self,
        path: PathLike,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: Best | Sequence[Best] = (),
        compress: bool = False,
        delta: bool = False,
        reuse: bool = True,
        memory_budget: int | None = None,
        create: bool = True,
        verify_reused: bool | None = None,
        limits: Limits | None = None,
    ) -> None:
        self.path = os.fspath(path)
        is_address = "://" in self.path or self.path.startswith("s3:/")
        # A later change of folder must not move the store.
        location = self.path if is_address or not self.path else os.path.abspath(self.path)
        settings = StoreSettings(
            location=location,
            rules=rules(last=keep_last, every=keep_every, best=keep_best),
            create=create,
            compress=compress,
            delta=delta,
            reuse=reuse,
            verify_reused=verify_reused,
            memory_budget=memory_budget,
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
        replace: bool = False,
        pin: bool = False,
    ) -> Step:
        """Saves a step durably. A number that a good step has is refused, unless `replace`."""
        named = label(step, metrics=metrics, replace=replace, pin=pin)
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
        replace: bool = False,
        pin: bool = False,
    ) -> PendingSave:
        """Copies the values into buffers that are reused, and saves them on another thread."""
        named = label(step, metrics=metrics, replace=replace, pin=pin)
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

    def load(
        self, step: int | None = None, *, device: Any = None, framework: Framework | None = None
    ) -> Any:
        """What a step holds. With no step it resumes, and gives None for an empty store."""
        if step is not None:
            file = self._settled().open(step_number(step))
            warn_of(file.warnings)
            return file.load(Decoder(framework, device))
        resumed = self.resume(device=device, framework=framework)
        return resumed and resumed.state

    def open(
        self, step: int, *, device: Any = None, framework: Framework | None = None
    ) -> Checkpoint:
        """Opens a step, reading only its index."""
        return Checkpoint(self._settled().open(step_number(step)), framework, device)

    def prune(
        self,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: Best | Sequence[Best] = (),
    ) -> list[int]:
        """Drops the steps that these rules do not keep, and returns their numbers."""
        return self._settled().prune(rules(last=keep_last, every=keep_every, best=keep_best))

    def rewind(self, step: int) -> list[int]:
        """Drops every step above this one, and returns their numbers."""
        return self._settled().rewind(step_number(step))

    def remove(self, step: int) -> None:
        """Drops one step."""
        self._settled().remove(step_number(step))

    def pin(self, step: int, pinned: bool = True) -> None:
        """Sets whether a step is kept whatever the rules say."""
        self._settled().pin(step_number(step), pinned=pinned)

    def export(self, step: int, path: PathLike) -> None:
        """Writes a step as a file that stands alone, in the format that the extension names.

        It warns of what that format cannot hold.
        """
        warn_of(self._settled().export(step_number(step), path))

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *exception: object) -> None:
        self.wait()

    def __repr__(self) -> str:
        return f"Store({self.path!r})"
