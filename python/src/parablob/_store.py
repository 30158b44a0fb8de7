"""A store of training steps."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

from . import _native, _pending
from ._checkpoint import Checkpoint, load_whole
from ._decode import Decoder, Framework
from ._encode import Encoder
from ._errors import InvalidError, warn
from ._files import Difference, diff
from ._native import label
from ._objects.restore import Rename, Restore
from ._overlap import steady_addresses
from ._pending import PendingSave
from ._reports import CopyReport, RepairReport, Resumed, Step, Verification
from ._series import Health, health
from ._types import Best, Limits, Metrics, PathLike


def resumed(found: dict[str, Any]) -> Resumed:
    """Gives the warnings of the library's resume, and converts its result."""
    for warning in found["warnings"]:
        warn(*warning)
    return Resumed(found["step"], found["state"], found["skipped"])


class Store:
    """Steps in a folder or a bucket. It survives any crash, and shares what did not change.

    The `keep_` rules are applied at each save. A step stays if any of them keeps it; with none,
    all stay. `keep_best` is one rule such as `("loss", "min", 3)`, or a list of them.
    With `keep_finite`, the last step from before a tensor gained NaN or infinity stays too.
    `threads` is the most to work on. docs/store.md explains the other arguments.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: Best | Sequence[Best] | None = (),
        keep_finite: bool = True,
        compress: bool = False,
        delta: bool = False,
        max_deltas: int | None = None,
        reuse: bool = True,
        memory_budget: int | None = None,
        create: bool = True,
        verify_reused: bool | None = None,
        limits: Limits | None = None,
        threads: int | None = None,
    ) -> None:
        # The native store takes these arguments by their names.
        settings = {name: value for name, value in locals().items() if name not in ("self", "path")}
        self.__setstate__((path, path, settings))

    def __getstate__(self) -> Any:
        return self.path, self._store.location, self._settings

    def __setstate__(self, state: tuple[PathLike, PathLike, dict[str, Any]]) -> None:
        path, location, self._settings = state
        self._store = _native.Store(location, self._settings)
        self.path = os.fsdecode(path)

    def _settled(self) -> _native.Store:
        """Waits for the background saves. The native store's next call raises their failures."""
        _pending.wait_for(self._store)
        return self._store

    def _settled_location(self) -> str:
        """The store's path, for code that opens it anew and so must see every save finished."""
        self._settled().wait(held_too=False)
        return self._store.location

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
        fields = _native.repair(path, root=root, dry_run=dry_run, limits=limits)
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
        return Step(**self._settled().save(obj, Encoder(), named))

    def save_async(
        self,
        step: int,
        obj: Any,
        *,
        metrics: Metrics | None = None,
        metadata: Mapping[str, Any] | None = None,
        replace: bool = False,
        pin: bool = False,
        overlap: bool = False,
    ) -> PendingSave:
        """Copies the values into buffers that are reused, and saves them on another thread.

        `overlap` promises that only an optimizer's next step will change its parameters and state.
        Their download from a GPU then runs beside the forward and backward passes, and that step
        waits for it on the GPU. If the promise is broken, the save fails.
        """
        encoder = Encoder(steady=steady_addresses()) if overlap else Encoder()
        named = label(step, metrics=metrics, metadata=metadata, replace=replace, pin=pin)
        return _pending.start(self._store, lambda: self._store.save_async(obj, encoder, named))

    def wait(self) -> None:
        """Waits for all the background saves, and raises the failures that nobody has asked for."""
        self._settled().wait(held_too=True)

    def steps(self) -> list[int]:
        """The numbers of the committed steps, in ascending order."""
        return [step.step for step in self.history()]

    def latest(self) -> Step | None:
        """The step that the run has reached. After it has gone back, that is not the highest."""
        fields = self._settled().latest()
        return None if fields is None else Step(**fields)

    def history(self) -> list[Step]:
        """The committed steps, in ascending order."""
        return [Step(**fields) for fields in self._store.steps()]

    def resume(self, *, device: Any = None, framework: Framework | None = None) -> Resumed | None:
        """Loads the highest step that verifies. No steps give None; only damaged ones raise."""
        return self._resume_with(lambda file: file.load(Decoder(framework, device)))

    def resume_into(
        self, objects: Any, *, strict: bool = True, cast: bool = False, device: Any = None
    ) -> Resumed | None:
        """Restores, in place, the objects that `save` was given. No steps give None.

        Tensors keep their memory and mutable objects their identity, at any depth; any other value
        is replaced in its parent. What cannot be restored so is an error. The global generators
        come last. The result's `state` is the step, open, for whatever else it holds.
        """
        with Restore(objects=objects, strict=strict, cast=cast, device=device) as restore:
            # Objects that no step could restore are refused on a run's first start too.
            restore.survey()

            def load(file: _native.File) -> Checkpoint:
                restore(file)
                return Checkpoint(file, None, None)

            return self._resume_with(load)

    def _resume_with(self, load: Callable[[_native.File], Any]) -> Resumed | None:
        """`load` is tried on each step from the highest down, while it meets damage."""
        found = self._settled().resume_with(load)
        return resumed(found) if found else None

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
        choices: Any = {
            "strict": strict,
            "key": key,
            "rename": rename,
            "cast": cast,
            "device": device,
        }
        follower = self._settled().follow()
        seconds = math.inf if timeout is None else timeout

        def turns() -> Iterator[int]:
            with Restore(objects=target, is_follower=True, **choices) as restore:
                while found := follower.next_with(seconds, restore):
                    yield resumed(found).step

        return turns()

    def load(
        self,
        step: int | str | None = None,
        *,
        device: Any = None,
        framework: Framework | None = None,
        like: Any = None,
        key: str | None = None,
    ) -> Any:
        """What a step holds. With no step it resumes, and gives None for an empty store.

        Here and below, a step may be named "latest" or, say, "best:loss:min".
        """
        decoder = Decoder(framework, device)
        if step is None:
            found = self._resume_with(lambda file: load_whole(file, decoder, like, key))
            return None if found is None else found.state
        return load_whole(self.open(step)._file, decoder, like, key)

    def open(
        self, step: int | str, *, device: Any = None, framework: Framework | None = None
    ) -> Checkpoint:
        """Opens a step, reading only its index."""
        return Checkpoint(self._settled().open(step), framework, device)

    def best(self, metric: str, goal: Literal["min", "max"] = "min") -> Step | None:
        """The step with the best value of a metric, and of equals the earliest."""
        fields = self._settled().best(metric, goal)
        return None if fields is None else Step(**fields)

    def set_metrics(self, step: int | str, metrics: Metrics) -> None:
        """Adds metrics to a step, such as those of a later evaluation."""
        self._settled().set_metrics(step, metrics)

    def verify(self) -> Verification:
        """Reads and checks every step. The result is true if nothing is damaged."""
        return Verification(**self._settled().verify())

    def health(self, *, key: str | None = None) -> Health:
        """Finds the first step with new NaNs or infinities, and the one to rewind to."""
        return health(self, key=key, limits=self._settings["limits"])

    def copy_to(self, path: "PathLike | Store") -> CopyReport:
        """Makes a mirror of the store at `path`, or brings that mirror up to date.

        Only missing files are copied, each new step is verified, and the store may be in use
        meanwhile. Steps that this store has dropped go from the mirror too.
        """
        place = path._settled_location() if isinstance(path, Store) else path
        return CopyReport(**self._settled().copy_to(place))

    def diff(self, a: int | str, b: int | str) -> list[Difference]:
        """How two steps differ."""
        return diff(*(Checkpoint(self._settled().peek(n), None, None) for n in (a, b)))

    def prune(
        self,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: Best | Sequence[Best] | None = (),
        keep_finite: bool = True,
    ) -> list[int]:
        """Drops the steps that these rules do not keep, and returns their numbers."""
        rules = {"keep_last": keep_last, "keep_every": keep_every, "keep_best": keep_best}
        return self._settled().prune(rules | {"keep_finite": keep_finite})

    def rewind(self, step: int | str) -> list[int]:
        """Drops every step above this one, and returns their numbers."""
        return self._settled().rewind(step)

    def remove(self, step: int | str) -> None:
        """Drops one step."""
        self._settled().remove(step)

    def pin(self, step: int | str, pinned: bool = True) -> None:
        """Sets whether a step is kept whatever the rules say."""
        self._settled().pin(step, pinned=pinned)

    def export(self, step: int | str, path: PathLike) -> None:
        """Writes a step as a file that stands alone, in the format that the extension names.

        It warns of what that format cannot hold.
        """
        self._settled().export(step, path)

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *exception: object) -> None:
        self.wait()

    def __repr__(self) -> str:
        return f"Store({self.path!r})"
