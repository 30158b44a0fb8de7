"""Saves whose download from the GPU runs beside the next forward and backward passes.

Only an optimizer's step changes its parameters and its state. So those may be downloaded late, as
long as the stream of the next step waits for that. A hook on every optimizer makes it wait. Any
other tensor is copied at once.
"""

import functools
import os
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from . import _native
from ._values import cards

_RUNS_THE_HOOK = weakref.WeakKeyDictionary[Any, bool]()
"""For each optimizer that the hook has seen, whether its next step will run the hook too.

A step that a CUDA graph replays does not. An optimizer that has not been seen may be such a one.
"""

_ORDINALS: set[int] = set()
"""The GPUs from which a download may still be running."""

if hasattr(os, "register_at_fork"):
    # A forked child has no downloads, and torch would refuse to give it a stream.
    os.register_at_fork(after_in_child=_ORDINALS.clear)


def _tensors_of(optimizer: Any) -> Iterator[Any]:
    torch = sys.modules["torch"]
    for group in optimizer.param_groups:
        # A graph may have captured this group's step before the hook was there to see it.
        if group.get("capturable"):
            continue
        for parameter in group["params"]:
            for each in (parameter, *optimizer.state.get(parameter, {}).values()):
                # A DTensor's memory is that of this rank's shard.
                local = getattr(each, "_local_tensor", each)
                if type(local) in (torch.Tensor, torch.nn.Parameter):
                    yield local


def steady_addresses() -> frozenset[int]:
    """Those of the tensors that will not change before a step that waits for their download."""
    if "torch" not in sys.modules:
        return frozenset()
    _watch_steps()
    addresses = set()
    for optimizer, runs_the_hook in _RUNS_THE_HOOK.items():
        for tensor in _tensors_of(optimizer) if runs_the_hook else ():
            ordinal = cards.ordinal_of(tensor)
            if ordinal is not None and tensor.layout is sys.modules["torch"].strided:
                _ORDINALS.add(ordinal)
                addresses.add(tensor.data_ptr())
    return frozenset(addresses)


def wait_for_downloads() -> None:
    """Puts torch's current streams behind the downloads. The host does not wait for those."""
    for ordinal in list(filter(cards.is_lent_from, _ORDINALS)):
        # A stream that is being captured cannot wait for work outside its graph.
        stream = None if cards.is_capturing() else cards.current_stream(ordinal).cuda_stream
        _native.wait_for_saves(ordinal, stream)


@functools.cache
def _watch_steps() -> None:
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    def before_step(optimizer: Any, arguments: Any, keywords: Any) -> None:
        has_been_captured = cards.is_capturing() or not _RUNS_THE_HOOK.get(optimizer, True)
        _RUNS_THE_HOOK[optimizer] = not has_been_captured
        wait_for_downloads()

    register_optimizer_step_pre_hook(before_step)
