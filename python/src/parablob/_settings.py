"""The records that the native code takes."""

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


@dataclass(frozen=True, kw_only=True)
class StoreSettings:
    location: str
    rules: Rules
    create: bool
    compress: bool
    delta: bool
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
class Label:
    step: int
    metrics: dict[str, float]
    replace: bool
    pin: bool


@dataclass(frozen=True, kw_only=True)
class Loss:
    """Why a step did not load."""

    message: str
    is_cut_short: bool
    """A file is missing or ends early, as in a store that was copied in part."""


def rules(*, last: int | None, every: int | None, best: Best | Sequence[Best]) -> Rules:
    several: Any = [best] if best and isinstance(best[0], str) else best
    if any(len(rule) != 3 or rule[1] not in ("min", "max") for rule in several):
        raise InvalidError("a rule for keep_best is as in ('loss', 'min', 3)")
    chosen = [
        BestRule(metric=name, higher_is_better=goal == "max", count=count)
        for name, goal, count in several
    ]
    return Rules(last=last, every=every, best=chosen)


def step_number(step: int) -> int:
    if not 0 <= step < 1 << 64:
        raise InvalidError(f"a step cannot be negative or past 64 bits, as {step} is")
    return step


def label(step: int, *, metrics: Metrics | None, replace: bool, pin: bool) -> Label:
    figures = {name: float(value) for name, value in (metrics or {}).items()}
    return Label(step=step_number(step), metrics=figures, replace=replace, pin=pin)
