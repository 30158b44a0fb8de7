"""Tools for a whole run: its average, its health and a page about it."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from . import _native
from ._decode import Decoder, Framework
from ._errors import InvalidError
from ._places import PathLike
from ._settings import Limits, optional_number


@runtime_checkable
class _Store(Protocol):
    def _settled_location(self) -> str: ...


Series = PathLike | _Store | Iterable[PathLike | _Store]


@dataclass(frozen=True)
class Gain:
    """A blob with values that are not finite, and how many it has at that step."""

    step: int
    name: str
    nans: int
    infinities: int


@dataclass(frozen=True)
class Jump:
    """A blob whose norm grew or shrank fivefold."""

    step: int
    name: str
    before: float
    after: float


@dataclass(frozen=True)
class Health:
    """What went wrong in a run. A file counts as the step of its position, from 0.

    `gains` has the first time that each blob gained NaN or infinity, and `last_good` is the step
    before them all. Blobs that had such values `from_the_start`, as masks do, are no news.
    """

    steps: list[int]
    gains: list[Gain]
    last_good: int | None
    from_the_start: list[Gain]
    jumps: list[Jump]
    unchanged: list[str]
    damage: list[str]

    @property
    def first_bad(self) -> Gain | None:
        return self.gains[0] if self.gains else None


def _sources(
    series: Series, last: int | None, key: str | None, limits: Limits | None
) -> dict[str, Any]:
    each: Any = [series] if isinstance(series, str | bytes | os.PathLike | _Store) else series
    paths = []
    for source in each:
        if not isinstance(source, str | bytes | os.PathLike | _Store):
            raise InvalidError(f"a source is a path or a store, not {type(source).__name__}")
        paths.append(
            source._settled_location() if isinstance(source, _Store) else os.fsdecode(source)
        )
    last = optional_number(last, "last")
    return {"paths": paths, "last": last, "key": key, "limits": dict(limits or {})}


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
    if weights is not None and ema is not None:
        raise InvalidError("give weights or ema, not both")
    factors = None if weights is None else [float(weight) for weight in weights]
    averaged = _native.average(_sources(sources, last, key, limits), weights=factors, ema=ema)
    if output is None:
        return averaged.load(Decoder(framework, device))
    averaged.export(output, compress=bool(compress))
    return None


def _health(fields: dict[str, Any]) -> Health:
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
    """Finds the first step with new NaNs or infinities, jumps in norm, and unchanging blobs."""
    return _health(_native.health(_sources(sources, last, key, limits), None))


def report(
    sources: Series,
    output: PathLike,
    *,
    last: int | None = None,
    key: str | None = None,
    limits: Limits | None = None,
) -> Health:
    """Writes one HTML page about a run or a checkpoint, and returns the health that it shows."""
    return _health(_native.health(_sources(sources, last, key, limits), output))
