"""Saves whose download from the GPU runs beside the next forward and backward passes.

Only an optimizer's step changes its parameters and its state. So those may be downloaded late, as
long as the stream of the next step waits for that. Every other tensor is copied at once.
"""

import functools
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from . import _native
from ._values import cards

_OPTIMIZERS = weakref.WeakSet[Any]()
"""Those that have been saved or have stepped. A state may show only their `state_dict`s."""

_ORDINALS: set[int] = set()
"""The GPUs from which a download may still be running."""


def _optimizers_in(obj: Any, depth: int = 3) -> Iterator[Any]:
    if isinstance(obj, sys.modules["torch"].optim.Optimizer):
        yield obj
    elif depth and isinstance(obj, Mapping | list | tuple):
        for each in obj.values() if isinstance(obj, Mapping) else obj:
            yield from _optimizers_in(each, depth - 1)


def _tensors_of(optimizer: Any) -> Iterator[Any]:
    torch = sys.modules["torch"]
    for group in optimizer.param_groups:
        # A step that a CUDA graph replays runs no hook, and so would not wait.
        if group.get("capturable"):
            continue
        for parameter in group["params"]:
            for each in (parameter, *optimizer.state.get(parameter, {}).values()):
                # A DTensor's memory is that of this rank's shard.
                local = getattr(each, "_local_tensor", each)
                if type(local) in (torch.Tensor, torch.nn.Parameter):
                    yield local


def steady_addresses(obj: Any) -> frozenset[int]:
    """Those of the tensors that will not change before a step that waits for their download."""
    if "torch" not in sys.modules:
        return frozenset()
    _watch_steps()
    _OPTIMIZERS.update(_optimizers_in(obj))
    addresses = set()
    for tensor in (tensor for optimizer in _OPTIMIZERS for tensor in _tensors_of(optimizer)):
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
        _OPTIMIZERS.add(optimizer)
        wait_for_downloads()

    register_optimizer_step_pre_hook(before_step)
