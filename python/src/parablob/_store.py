"""A store of training steps."""

import atexit
import contextlib
import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, SupportsFloat

from . import _native
from ._decode import Decoder, Framework
from ._encode import Encoder
from ._errors import InvalidError
from ._files import Checkpoint, PathLike, warn_of

Best = tuple[str, Literal["min", "max"], int]
Metrics = Mapping[str, SupportsFloat]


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


def _rules(last: int | None, every: int | None, best: Best | Sequence[Best]) -> Any:
    several: Any = [best] if best and isinstance(best[0], str) else best
    if any(len(rule) != 3 or rule[1] not in ("min", "max") for rule in several):
        raise InvalidError("a rule for keep_best is as in ('loss', 'min', 3)")
    return last, every, [(name, goal == "max", count) for name, goal, count in several]


def _number(step: int) -> int:
    if not 0 <= step < 1 << 64:
        raise InvalidError(f"a step cannot be negative or past 64 bits, as {step} is")
    return step


def label(step: int, metrics: Metrics | None, replace: bool, pin: bool) -> Any:
    figures = {name: float(value) for name, value in (metrics or {}).items()}
    return _number(step), figures, replace, pin


class PendingSave:
    """A background save. Unless its result is asked for, the store raises its failure."""

    def __init__(self, pending: _native.Pending) -> None:
        self._pending, self._is_claimed = pending, False

    def done(self) -> bool:
        return self._pending.done()

    def result(self, timeout: float | None = None) -> Step:
        """Waits until the step is committed and durable, or raises why it is not."""
        try:
            fields, messages = self._pending.result(timeout)
        finally:
            self._is_claimed = self.done()
        warn_of(messages)
        return Step(*fields)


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
    ) -> None:
        self.path = os.fspath(path)
        is_address = "://" in self.path or self.path.startswith("s3:/")
        # A later change of folder must not move the store.
        location = self.path if is_address or not self.path else os.path.abspath(self.path)
        rules = _rules(keep_last, keep_every, keep_best)
        self.__setstate__(
            (self.path, (location, rules, (create, compress, delta, reuse), memory_budget))
        )

    def __getstate__(self) -> Any:
        return self.path, self._arguments

    def __setstate__(self, state: Any) -> None:
        self.path, self._arguments = state
        self._store = _native.Store(*self._arguments)
        # The native store has the failures of handles that are gone.
        self._handles: weakref.WeakSet[Any] = weakref.WeakSet()
        _OPEN.add(self)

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
        fields, messages = self._store.save(obj, Encoder(), label(step, metrics, replace, pin))
        warn_of(messages)
        return Step(*fields)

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
        pending = PendingSave(
            self._store.save_async(obj, Encoder(), label(step, metrics, replace, pin))
        )
        self._handles.add(pending)
        return pending

    def wait(self) -> None:
        """Waits for the background saves, and raises a failure that nobody has asked for."""
        for handle in list(self._handles):
            if not handle._is_claimed:
                handle.result()
        self._store.wait()

    def steps(self) -> list[int]:
        """The numbers of the committed steps, in ascending order."""
        return [step.step for step in self.history()]

    def history(self) -> list[Step]:
        """The committed steps, in ascending order."""
        steps, messages = self._store.steps()
        warn_of(messages)
        return [Step(*fields) for fields in steps]

    def resume(self, *, device: Any = None, framework: Framework | None = None) -> Resumed | None:
        """Loads the highest step that verifies. No steps give None; only damaged ones raise."""
        found = self._store.resume(Decoder(framework, device))
        if found is None:
            return None
        (fields, skipped), state = found
        warn_of(skipped)
        return Resumed(fields[0], state, skipped)

    def load(
        self, step: int | None = None, *, device: Any = None, framework: Framework | None = None
    ) -> Any:
        """What a step holds. With no step it resumes, and gives None for an empty store."""
        if step is not None:
            return self._store.open(_number(step)).load(Decoder(framework, device))
        resumed = self.resume(device=device, framework=framework)
        return resumed and resumed.state

    def open(
        self, step: int, *, device: Any = None, framework: Framework | None = None
    ) -> Checkpoint:
        """Opens a step, reading only its index."""
        return Checkpoint(self._store.open(_number(step)), framework, device)

    def prune(
        self,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: Best | Sequence[Best] = (),
    ) -> list[int]:
        """Drops the steps that these rules do not keep, and returns their numbers."""
        return self._store.prune(_rules(keep_last, keep_every, keep_best))

    def rewind(self, step: int) -> list[int]:
        """Drops every step above this one, and returns their numbers."""
        return self._store.rewind(_number(step))

    def remove(self, step: int) -> None:
        """Drops one step."""
        self._store.remove(_number(step))

    def pin(self, step: int, pinned: bool = True) -> None:
        """Sets whether a step is kept whatever the rules say."""
        self._store.pin(_number(step), pinned)

    def export(self, step: int, path: PathLike) -> None:
        """Writes a step as a file that stands alone."""
        self._store.export(_number(step), path)

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *exception: object) -> None:
        self.wait()

    def __repr__(self) -> str:
        return f"Store({self.path!r})"


_OPEN: weakref.WeakSet[Store] = weakref.WeakSet()


@atexit.register
def _finish_saves() -> None:
    """The interpreter need not destroy its objects at exit, so a save could be cut off."""
    with contextlib.ExitStack() as stack:
        for store in list(_OPEN):
            stack.callback(store.wait)


def _forget_the_parents_saves() -> None:
    for store in _OPEN:
        store._handles.clear()


os.register_at_fork(after_in_child=_forget_the_parents_saves)
