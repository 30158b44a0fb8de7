"""Tools for a whole run: its average, its health and a page about it."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from . import _native
from ._decode import Decoder, Framework
from ._errors import InvalidError
from ._types import Limits, PathLike


@runtime_checkable
class _Store(Protocol):
    def _settled_location(self) -> str: ...


Series = PathLike | _Store | Iterable[PathLike | _Store]


@dataclass(frozen=True)
class Gain:
    """A tensor with values that are not finite, and how many it has at that step."""

    step: int
    name: str
    nans: int
    infinities: int


@dataclass(frozen=True)
class Jump:
    """A tensor whose norm grew or shrank fivefold."""

    step: int
    name: str
    before: float
    after: float


@dataclass(frozen=True)
class Health:
    """What went wrong in a run. A file counts as the step of its position, from 0.

    `gains` has the first step at which each tensor gained NaN or infinity, and `last_good` is the
    step before them all. Tensors that had such values `from_the_start`, as masks do, do not count.
    `explosion` is where the weights blew up with no NaN, which also moves `last_good` back.
    """

    steps: list[int]
    gains: list[Gain]
    last_good: int | None
    from_the_start: list[Gain]
    jumps: list[Jump]
    unchanged: list[str]
    damage: list[str]
    explosion: Jump | None = None

    @property
    def first_bad(self) -> Gain | None:
        return self.gains[0] if self.gains else None


def _paths(series: Any) -> list[str]:
    paths = []
    for source in [series] if isinstance(series, str | bytes | os.PathLike | _Store) else series:
        if not isinstance(source, str | bytes | os.PathLike | _Store):
            raise InvalidError(f"a source is a path or a store, not {type(source).__name__}")
        paths.append(source._settled_location() if isinstance(source, _Store) else source)
    return [os.fsdecode(path) for path in paths]


def average(
    sources: Series,
    output: PathLike | None = None,
    *,
    last: int | None = None,
    weights: Sequence[float] | None = None,
    ema: float | None = None,
    key: str | None = None,
    compress: bool = False,
    device: Any = None,
    framework: Framework | None = None,
    limits: Limits | None = None,
) -> Any:
    """The mean of checkpoints, from the oldest. A store stands for all its steps, or the `last`.

    With `weights` it is a weighted mean, and with `ema` a moving average of that decay. Floats are
    summed in f64 and rounded once; all else is the newest's. It is written to `output` in bounded
    memory, in the format of its extension, or else returned as `load` would.
    """
    named: dict[str, Any] = {"last": last, "key": key, "limits": limits, "compress": compress}
    named |= {"weights": None if weights is None else list(map(float, weights)), "ema": ema}
    return _native.average(_paths(sources), output, Decoder(framework, device), named)


def _health(sources: Series, page: PathLike | None, **named: Any) -> Health:
    fields = _native.health(_paths(sources), page, named)
    if fields["explosion"] is not None:
        fields["explosion"] = Jump(**fields["explosion"])
    for name, kind in (("gains", Gain), ("from_the_start", Gain), ("jumps", Jump)):
        fields[name] = [kind(**each) for each in fields[name]]
    return Health(**fields)


def health(
    sources: Series,
    *,
    last: int | None = None,
    key: str | None = None,
    limits: Limits | None = None,
) -> Health:
    """Finds the first step with new NaNs or infinities, jumps in norm, and frozen tensors."""
    return _health(sources, None, last=last, key=key, limits=limits)


def report(
    sources: Series,
    output: PathLike,
    *,
    last: int | None = None,
    key: str | None = None,
    limits: Limits | None = None,
) -> Health:
    """Writes one HTML page about a run or a checkpoint, and returns the health that it shows."""
    return _health(sources, output, last=last, key=key, limits=limits)
