"""The rules for background saves, whichever thread runs them. docs/python.md states them.

A save stays in the ledger until somebody has been told how it ended.
"""

import atexit
import os
import sys
import time
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from . import _native
from ._errors import Error


@dataclass(eq=False)
class Save:
    """One background save. `finish` gives its warnings, or raises its failure, once it is done."""

    owners: tuple[object, ...]
    """Whose calls wait for it and report on it."""
    done: Callable[[], bool]
    finish: Callable[[], list[str]]
    handle: Callable[[], object] = lambda: None
    """The user's handle, unless that is gone."""


_LEDGER: dict[Save, None] = {}
_watched_process: int | None = None
_is_exiting = False


def enter(save: Save, handle: object) -> None:
    """Records a save that has started."""
    save.handle = weakref.ref(handle)
    _LEDGER[save] = None
    _watch_worker()
    if _is_exiting:
        _settle_at_exit()


def wait_for(save: Save, timeout: float | None = None) -> None:
    """Polls, so that Ctrl-C is heard."""
    start = time.monotonic()
    while not save.done():
        if timeout is not None and time.monotonic() - start >= timeout:
            raise TimeoutError("the save is still running")
        time.sleep(0.001)


def claim(save: Save) -> None:
    """For a handle that is asked for its result: warns once, or raises the save's failure."""
    is_first = _take(save)
    messages = save.finish()
    if is_first:
        _warn(messages)


def wait_for_all(owner: object) -> None:
    """Waits, and reports nothing."""
    for save in _of(owner):
        wait_for(save)


def report(owner: object, *, held_too: bool = False, despite: str = "") -> None:
    """Gives the finished saves' warnings, and raises the failures whose handles are gone.

    `despite` says what the present call has achieved all the same.
    """
    failures: list[BaseException] = []
    messages: list[str] = []
    for save in _of(owner):
        if not save.done():
            continue
        try:
            found = save.finish()
        except BaseException as failure:
            if (held_too or save.handle() is None) and _take(save):
                failures.append(failure)
        else:
            messages += found if _take(save) else []
    try:
        _warn(messages)
    finally:
        if failures:
            raise _joined(failures, despite)


def settle(owner: object) -> None:
    """Waits for every save, and then raises the failures that nobody has asked for."""
    wait_for_all(owner)
    report(owner, held_too=True)


def _of(owner: object) -> list[Save]:
    return [save for save in list(_LEDGER) if owner is None or owner in save.owners]


def _take(save: Save) -> bool:
    """True for one caller, whatever the threads."""
    return _LEDGER.pop(save, False) is None


def _warn(messages: list[str]) -> None:
    for message in dict.fromkeys(messages):
        warnings.warn(message, stacklevel=4)


def _joined(failures: list[BaseException], despite: str) -> BaseException:
    first, *later = failures
    text = "; and ".join(map(str, failures))
    if isinstance(first, Error):
        first.args = (f"{despite}, but {text}" if despite else text,)
    elif later:
        _warn([str(failure) for failure in later])
    return first


def _has_failed_at_exit() -> bool:
    try:
        settle(None)
    except BaseException as failure:
        print(f"parablob: {type(failure).__name__}: {failure}", file=sys.stderr)
        return not isinstance(failure, Warning)
    return False


@atexit.register
def _settle_at_exit() -> None:
    """A scheduler must not take a job whose last checkpoint was lost for a success."""
    global _is_exiting
    _is_exiting = True
    if _has_failed_at_exit():
        _native.fail_at_exit()


def _settle_in_worker() -> None:
    if _has_failed_at_exit():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


def _watch_worker() -> None:
    """A worker of multiprocessing may end with `os._exit`, after only that library's own hooks."""
    global _watched_process
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process() and _watched_process != os.getpid():
        from multiprocessing.util import Finalize

        _watched_process = os.getpid()
        Finalize(None, _settle_in_worker, exitpriority=-sys.maxsize)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_LEDGER.clear)
