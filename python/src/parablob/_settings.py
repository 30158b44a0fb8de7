"""Checking the user's arguments, and making them the plain values that the native code takes."""

import math
import numbers
import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, SupportsFloat

from ._errors import InvalidError

Best = tuple[str, Literal["min", "max"], int]
Metrics = Mapping[str, SupportsFloat]
Limits = Mapping[str, int]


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


def optional_number(value: Any, what: str) -> int | None:
    return None if value is None else whole_number(value, what)


def rules(
    *, last: int | None, every: int | None, best: Best | Sequence[Best] | None, finite: bool
) -> dict[str, Any]:
    is_one = not isinstance(best, Sequence | None) or (best and isinstance(best[0], str))
    several: Any = [best] if is_one else best or []
    if any(
        not isinstance(rule, tuple | list) or len(rule) != 3 or rule[1] not in ("min", "max")
        for rule in several
    ):
        raise InvalidError("a rule for keep_best is as in ('loss', 'min', 3)")
    return {
        "last": optional_number(last, "keep_last"),
        "every": optional_number(every, "keep_every"),
        "best": [(str(name), end == "max", whole_number(n, "a count")) for name, end, n in several],
        "finite": bool(finite),
    }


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
    metrics: Metrics | None,
    *,
    replace: bool,
    pin: bool = False,
    metadata: Mapping[str, Any] | None = None,
    limit: tuple[int, int | None] | None = None,
) -> dict[str, Any]:
    """`limit` is the number of steps that a trainer keeps, and its best step."""
    named = {"step": whole_number(step, "a step"), "metrics": figures(metrics), "limit": limit}
    return named | {"metadata": texts(metadata), "replace": bool(replace), "pin": bool(pin)}
