"""A notice of preemption, for a training loop that is written by hand."""

import signal
from collections.abc import Iterable
from typing import Any

from ._errors import InvalidError
from ._ranks import Ranks

_USUAL = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name))


class Preemption:
    """Catches SIGTERM and SIGUSR1, or the given signals, while its `with` block runs.

    The process goes on, so that the loop can save and leave. Enter it on the main thread.
    """

    def __init__(self, signals: Iterable[int] = _USUAL, *, process_group: Any = None) -> None:
        self._signals, self._group = tuple(signals), process_group
        self._earlier: dict[int, Any] | None = None
        self._has_come = False

    def _note(self, number: int, frame: object) -> None:
        self._has_come = True

    def has_come(self) -> bool:
        """Whether any rank has had a signal. Every rank must ask at the same point of the loop."""
        if self._earlier is None:
            raise InvalidError("a Preemption hears signals only inside its `with` block")
        return Ranks(self._group).any(self._has_come)

    def __enter__(self) -> "Preemption":
        self._earlier = {number: signal.signal(number, self._note) for number in self._signals}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in (self._earlier or {}).items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._earlier = None
