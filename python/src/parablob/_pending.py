"""The handle of a background save, and waiting for saves as the process ends.

The Rust library decides whether a failure goes to the handle or to the store's next call. This
module starts a Python thread that waits for each save, for two reasons. Ctrl-C can interrupt a wait
for a Python thread, but not a wait inside the library. And the interpreter does not end while such
a thread runs.
"""

import atexit
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from . import _native
from ._errors import Error
from ._reports import Step

_WAITERS = weakref.WeakKeyDictionary[_native.Store, threading.Thread]()
"""The thread that waits for each store's last save."""


class PendingSave(Future[Any]):
    """A background save. Unless its result is asked for, the store raises its failure."""

    def __init__(self, pending: _native.Pending) -> None:
        super().__init__()
        self._pending = pending
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> Any:
        """Waits until the step is committed and durable, or raises why it is not."""
        super().result(timeout)
        fields = self._pending.claim()
        return None if fields is None else Step(**fields)

    def exception(self, timeout: float | None = None) -> Error | None:
        try:
            self.result(timeout)
        except Error as failure:
            return failure
        return None


def start(store: _native.Store, begin: Callable[[], _native.Pending]) -> PendingSave:
    """Calls `begin`, which starts a save, and starts the thread that waits for that save.

    `begin` may raise an earlier save's failure after it has started its own. There is then no
    handle, but still a save to wait for, so the thread is started in either case.
    """
    handle, earlier = None, _WAITERS.get(store)
    try:
        handle = PendingSave(begin())
        return handle
    finally:
        _WAITERS[store] = waiter = threading.Thread(target=_wait, args=(store, handle, earlier))
        waiter.daemon = False
        if threading.main_thread().is_alive():
            waiter.start()
            _watch_worker(os.getpid())
        else:
            # The interpreter is ending, and would not wait for a new thread.
            _wait(store, handle, None)
            _settle_at_exit()


def _wait(store: _native.Store, handle: PendingSave | None, earlier: Any) -> None:
    if earlier and earlier.is_alive():
        earlier.join()
    if handle is None:
        store.wait_until_idle()
    else:
        handle._pending.wait()
        handle.set_result(None)


def wait_for(store: _native.Store) -> None:
    """Waits for the store's saves, and raises none of their failures."""
    waiter = _WAITERS.get(store)
    # Only the main thread hears Ctrl-C. Any other waits in the library, as its next call does.
    if waiter and waiter.is_alive() and threading.current_thread() is threading.main_thread():
        waiter.join()


@atexit.register
def _settle_at_exit() -> None:
    for store in list(_WAITERS):
        try:
            store.wait(held_too=True)
        except Error as failure:
            _native.lose_a_save(f"{type(failure).__name__}: {failure}")


def _settle_in_worker() -> None:
    _settle_at_exit()
    if _native.has_lost_a_save():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


@functools.cache
def _watch_worker(process: int) -> None:
    """Makes a worker of multiprocessing wait for its saves as it ends.

    Such a worker may end with `os._exit`, which skips `atexit`, so this uses multiprocessing's own
    hook. The argument is only the cache's key, so that the hook is added once in each process.
    """
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():
        from multiprocessing.util import Finalize

        Finalize(None, _settle_in_worker, exitpriority=-sys.maxsize)
