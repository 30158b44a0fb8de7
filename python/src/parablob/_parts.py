"""Saving one step from many ranks, in two exchanges of messages.

1. Each rank sends an *offer*, which lists the values that it has. The first rank answers each with
   its *share*, which says which of them it is to write, so that replicas are written only once.
2. Each rank writes its *part* of the step, and sends a *receipt*. The first rank commits them all.
"""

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

Both are held weakly. A gloo group that outlives `destroy_process_group` keeps its threads, and if
one of those frees a tensor while the interpreter ends, the process aborts.
"""


def commit(store: _native.Store, label: Label, outcomes: list[Any]) -> None:
    """Commits the step, or discards its parts. An outcome is a receipt and hashes, or a failure."""
    try:
        store.commit_parts(label, results_of(outcomes))
    except BaseException:
        _discard(store, [each for each in outcomes if not isinstance(each, Exception)])
        raise


def _discard(store: _native.Store, written: list[tuple[bytes, bytes]]) -> None:
    # A failure here is dropped, so that it does not hide the save's own. Parts that stay behind
    # are deleted after a day anyway.
    with contextlib.suppress(Error):
        if written:
            store.discard_parts([receipt for receipt, _ in written])


def _attempt(store: _native.Store, prepared: Any, ranks: Ranks) -> None:
    def offer() -> bytes:
        if isinstance(prepared, Exception):
            raise prepared
        return bytes(prepared[0].offer())

    share = ranks.exchange(offer, lambda offers: _native.Part.divide(results_of(offers)))
    part, label = prepared
    written: list[tuple[bytes, bytes]] = []

    def write() -> Any:
        written.append(store.save_part(part, share, label, ranks.rank, ranks.count))
        return written[0]

    def commit_all(outcomes: list[Any]) -> list[None]:
        commit(store, label, outcomes)
        return [None] * ranks.count

    try:
        ranks.exchange(write, commit_all)
    except Disconnected:
        _discard(store, written)
        raise


def _save(store: _native.Store, prepared: Any, ranks: Ranks) -> None:
    try:
        _attempt(store, prepared, ranks)
    except MissingError:
        # Another process pruned a step that the parts leaned on, so they are written again.
        _attempt(store, prepared, ranks)


def _prepare(store: Store, state: Any, label: Callable[[], Label], overlap: bool = False) -> Any:
    """This rank's part and the step's label, or the failure to make them, which is not raised.

    A rank that has failed must still take part in the save, so that the save fails on all. If it
    stayed away, its next save would be paired with the others' present one.
    """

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
    # `work` runs later, and must not refer to `part`, which would keep the live tensors in memory.
    # It gets a snapshot instead. A rank that has failed snapshots an empty part.
    if has_failed:
        part, label_or_failure = native.part({}, Encoder()), prepared
    else:
        part, label_or_failure = prepared

    def work(snapshot: _native.Part) -> None:
        ranks = Ranks(is_alone=True)
        try:
            ranks = find_group()
            _save(native, label_or_failure if has_failed else (snapshot, label_or_failure), ranks)
        except Disconnected as failure:
            if is_own_group and ranks.group is not None:
                _close(ranks, failure)
            raise

    return _pending.start(native, lambda: native.save_part_async(step, part, work))


def _background_group(given: Any) -> Callable[[], Ranks]:
    """Returns a function that gives the ranks of a background save.

    Collectives from two threads on one process group would be mixed up. So unless the user has
    `given` a group for saves, they use a gloo group of their own.
    """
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
    """Destroys the saves' process group after a rank was lost.

    The ranks that are waiting for this one then fail at once, and no later save can receive the
    messages of the failed one.
    """
    with contextlib.suppress(ValueError, RuntimeError, AttributeError):
        distributed().destroy_process_group(ranks.group)
    # gloo closes its connections only when the last reference to the group goes, and the frames
    # of the failure's traceback hold some.
    ranks.group = None
    while failure is not None:
        traceback.clear_frames(failure.__traceback__)
        failure = failure.__context__
    gc.collect()


@atexit.register
def _close_at_exit() -> None:
    """Closes the saves' groups if the job did not. Its saves have been waited for by now."""
    for reference in list(_GROUPS.values()):
        if distributed() and reference() is not None:
            _close(Ranks(reference()), None)


def _timeout_of(world: Any) -> timedelta | None:
    """The default group's timeout, for which torch has no public getter.

    Without it, a new group would wait for half an hour, whatever the job chose.
    """
    with contextlib.suppress(AttributeError, IndexError, RuntimeError):
        timeout: timedelta = world._get_backend(world._device_types[0]).options._timeout
        return timeout
    return None
