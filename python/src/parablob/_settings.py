"""The records that the native code takes."""

import math
import numbers
import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, SupportsFloat

from ._errors import InvalidError

Best = tuple[str, Literal["min", "max"], int]
Metrics = Mapping[str, SupportsFloat]
Limits = Mapping[str, int]


@dataclass(frozen=True, kw_only=True)
class BestRule:
    metric: str
    higher_is_better: bool
    count: int


@dataclass(frozen=True, kw_only=True)
class Rules:
    last: int | None
    every: int | None
    best: list[BestRule]
    finite: bool = False


@dataclass(frozen=True, kw_only=True)
class StoreSettings:
    location: str
    rules: Rules
    create: bool
    compress: bool
    delta: bool
    max_deltas: int | None = None
    reuse: bool
    verify_reused: bool | None
    memory_budget: int | None
    limits: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class SaveSettings:
    format: str | None
    metadata: dict[str, str]
    compress: bool
    durable: bool
    limits: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class Sources:
    paths: list[str]
    last: int | None
    key: str | None
    limits: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class Label:
    step: int
    metrics: dict[str, float]
    metadata: dict[str, str]
    replace: bool
    pin: bool


@dataclass(frozen=True, kw_only=True)
class Loss:
    """Why a step did not load."""

    message: str
    is_cut_short: bool
    """A file is missing or ends early, as in a store that was copied in part."""


def whole_number(value: Any, what: str) -> int:
    """Takes a tensor or a float too, if it holds one."""
    plain = value.item() if hasattr(value, "item") and math.prod(value.shape) == 1 else value
    try:
        number = (
            int(plain) if isinstance(plain, float) and plain.is_integer() else operator.index(plain)
        )
    except TypeError:
        raise InvalidError(f"{what} is a whole number, not {value!r}") from None
    if not 0 <= number < 1 << 64:
        raise InvalidError(f"{what} cannot be negative or past 64 bits, as {number} is")
    return number


def step_number(step: Any) -> int:
    return whole_number(step, "a step")


def is_higher_better(goal: Any) -> bool:
    if goal not in ("min", "max"):
        raise InvalidError(f"the best is 'min' or 'max', not {goal!r}")
    return bool(goal == "max")


def rules(
    *, last: int | None, every: int | None, best: Best | Sequence[Best] | None, finite: bool
) -> Rules:
    is_one = not isinstance(best, Sequence | None) or (best and isinstance(best[0], str))
    several: Any = [best] if is_one else best or []
    if any(
        not isinstance(rule, tuple | list) or len(rule) != 3 or rule[1] not in ("min", "max")
        for rule in several
    ):
        raise InvalidError("a rule for keep_best is as in ('loss', 'min', 3)")
    chosen = [
        BestRule(
            metric=str(name),
            higher_is_better=is_higher_better(goal),
            count=whole_number(count, "a count"),
        )
        for name, goal, count in several
    ]
    return Rules(
        last=None if last is None else whole_number(last, "keep_last"),
        every=None if every is None else whole_number(every, "keep_every"),
        best=chosen,
        finite=bool(finite),
    )


def texts(metadata: Mapping[str, Any] | None) -> dict[str, str]:
    """Metadata is text. A number or a path is stored as it prints."""
    if not isinstance(metadata, Mapping | None):
        raise InvalidError("metadata is a dict of strings")
    for name, value in (metadata or {}).items():
        if not isinstance(value, str | numbers.Number | os.PathLike | None):
            raise InvalidError(
                f"the metadata {name!r} is not text; put it in the state, or use json.dumps"
            )
    return {
        str(name): value if isinstance(value, str) else str(value)
        for name, value in (metadata or {}).items()
    }


def figures(metrics: Metrics | None) -> dict[str, float]:
    if not isinstance(metrics, Mapping | None):
        raise InvalidError("metrics are a dict of numbers, as in {'loss': 0.3}")
    found = {}
    for name, value in (metrics or {}).items():
        try:
            found[str(name)] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError):
            raise InvalidError(f"the metric {name!r} is not one number, but {value!r}") from None
    return found


def label(
    step: int,
    *,
    metrics: Metrics | None,
    replace: bool,
    pin: bool,
    metadata: Mapping[str, Any] | None = None,
) -> Label:
    return Label(
        step=step_number(step),
        metrics=figures(metrics),
        metadata=texts(metadata),
        replace=bool(replace),
        pin=bool(pin),
    )
