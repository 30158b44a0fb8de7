"""What the calls of a store return."""

from dataclasses import dataclass
from typing import Any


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
    set_aside: bool = False
    """Whether the run has gone back to an earlier step, and left this one."""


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
    off_branch: list[int]
    """The steps that are set aside, because an adopted step's run had gone back from them."""


@dataclass(frozen=True)
class CopyReport:
    """What `Store.copy_to` did.

    `steps` are the mirror's steps afterwards, `added` and `dropped` those that it gained and lost,
    and `held` those that it keeps although the source lacks them. `files` and `bytes` were copied.
    """

    steps: list[int]
    added: list[int]
    dropped: list[int]
    files: int
    bytes: int
    held: list[int]


@dataclass(frozen=True)
class Verification:
    """What `Store.verify` found: each step's damage, that of the roots, and unlisted steps."""

    steps: dict[int, list[str]]
    roots: list[str]
    strays: list[str]

    @property
    def is_whole(self) -> bool:
        return not self.roots and not any(self.steps.values())

    def __bool__(self) -> bool:
        return self.is_whole
