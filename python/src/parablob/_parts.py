"""One step from many ranks. Each writes its part, and the first commits them."""

import atexit
import contextlib
import gc
import traceback
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from . import _native, _pending
from ._encode import Encoder
from ._errors import Error, InvalidError, MissingError
from ._overlap import steady_addresses
from ._pending import PendingSave
from ._ranks import Disconnected, Ranks, distributed, outcome_of, results_of
from ._store import Store

Label = dict[str, Any]

_GROUPS = weakref.WeakKeyDictionary[Any, Callable[[], Any]]()
"""For each default process group, the gloo group of its background saves.

Only torch holds either. A gloo group that outlives `destroy_process_group` keeps its threads, and
one of those that frees a tensor while the interpreter ends aborts the process.
"""


def commit(store: _native.Store, label: Label, outcomes: list[Any]) -> None:
    """Each outcome is a rank's receipt and hashes, or its failure."""
    try:
        store.commit_parts(label, results_of(outcomes))
    except BaseException:
        _discard(store, [each for each in outcomes if not isinstance(each, Exception)])
        raise


def _discard(store: _native.Store, written: list[tuple[bytes, bytes]]) -> None:
    # The save's failure is the one to tell. Parts that stay are collected after a day.
    with contextlib.suppress(Error):
        if written:
            store.discard_parts([receipt for receipt, _ in written])


def _attempt(store: _native.Store, prepared: Any, ranks: Ranks) -> None:
    def offer() -> bytes:
        if isinstance(prepared, Exception):
            raise prepared
        return bytes(prepared[0].offer())

    share = ranks.exchange(offer, lambda offers: _native.Part.divide(results_of(offers)))
    (part, label), written = prepared, []

    def write() -> Any:
        written.append(store.save_part(part, share, label, ranks.rank, ranks.count))
        return written[0]

    try:
        ranks.exchange(write, lambda each: [commit(store, label, each)] * ranks.count)  # type: ignore[func-returns-value]
    except Disconnected:
        _discard(store, written)
        raise


def _save(store: _native.Store, prepared: Any, ranks: Ranks) -> None:
    try:
        _attempt(store, prepared, ranks)
    except MissingError:
        # Another process pruned a step that the parts leaned on.
        _attempt(store, prepared, ranks)


def _prepare(store: Store, state: Any, label: Callable[[], Label], overlap: bool = False) -> Any:
    """A rank that cannot prepare its part still takes part in the save, so that it fails on all.
    If it stayed away, its next save would be paired with the others' present one."""

    def prepare() -> tuple[_native.Part, Label]:
        steady = steady_addresses() if overlap else frozenset()
        return store._store.part(state, Encoder(is_part=True, steady=steady)), label()

    return outcome_of(prepare)


def save(store: Store, state: Any, label: Callable[[], Label], group: Any) -> None:
    try:
        _save(store._settled(), _prepare(store, state, label), Ranks(group))
    except BaseException:
        # The first rank's commit has told every rank of an earlier failure, if there was one.
        with contextlib.suppress(Error):
            store._store.wait(held_too=False)
        raise
    store._store.wait(held_too=False)


def save_async(
    store: Store,
    state: Any,
    step: int,
    label: Callable[[], Label],
    group: Any,
    *,
    overlap: bool = False,
) -> PendingSave:
    native, prepared = store._store, _prepare(store, state, label, overlap)
    has_failed = isinstance(prepared, Exception)
    if has_failed and not distributed():
        raise prepared
    find_group, is_own_group = _background_group(group), group is None
    # The live tensors must not be held until the save is over.
    part, rest = (native.part({}, Encoder()), prepared) if has_failed else prepared

    def work(snapshot: _native.Part) -> None:
        ranks = Ranks(is_alone=True)
        try:
            ranks = find_group()
            _save(native, rest if has_failed else (snapshot, rest), ranks)
        except Disconnected as failure:
            if is_own_group and ranks.group is not None:
                _close(ranks, failure)
            raise

    return _pending.start(native, lambda: native.save_part_async(step, part, work))


def _background_group(given: Any) -> Callable[[], Ranks]:
    """Collectives from two threads on one group would be mixed up, so saves have their own."""
    if not (dist := distributed()):
        return lambda: Ranks(is_alone=True)
    if given is not None and "cpu:" not in (backends := dist.get_backend_config(given)):
        raise InvalidError(
            f"a background save needs a process group for the CPU, and this is {backends}; "
            'pass none, or one from new_group(backend="gloo")'
        )
    if given is None and dist.group.WORLD not in _GROUPS:
        own = dist.new_group(backend="gloo", timeout=_timeout_of(dist.group.WORLD))
        _GROUPS[dist.group.WORLD] = weakref.ref(own)
    reference = _GROUPS[dist.group.WORLD] if given is None else weakref.ref(given)

    def find() -> Ranks:
        # With no group, this rank would take itself for the only one, and commit its share.
        if not distributed():
            raise Disconnected("the process group has ended")
        if (group := reference()) is None:
            raise Disconnected("an earlier background save lost a rank; restart the job")
        return Ranks(group)

    return find


def _close(ranks: Ranks, failure: BaseException | None) -> None:
    """Ranks that wait for this one then fail at once, and no later save meets what is left."""
    with contextlib.suppress(ValueError, RuntimeError, AttributeError):
        distributed().destroy_process_group(ranks.group)
    # gloo closes its connections only when the last reference to the group goes.
    ranks.group = None
    while failure is not None:
        traceback.clear_frames(failure.__traceback__)
        failure = failure.__context__
    gc.collect()


@atexit.register
def _close_at_exit() -> None:
    """For a job that ends without `destroy_process_group`. Its saves have been waited for."""
    for reference in list(_GROUPS.values()):
        if distributed() and reference() is not None:
            _close(Ranks(reference()), None)


def _timeout_of(world: Any) -> timedelta | None:
    """A new group would wait for half an hour, whatever the job chose. torch has no getter."""
    with contextlib.suppress(AttributeError, IndexError, RuntimeError):
        timeout: timedelta = world._get_backend(world._device_types[0]).options._timeout
        return timeout
    return None
