"""A rank's state, with its sharded tensors as plain boxes."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.checkpoint.utils import find_tensor_shard

from .._errors import InvalidError
from .._native import flat_part


@dataclass
class PerRank:
    """Marks a value that differs between ranks, such as a random state.

    A load sets `value` to what this rank saved. On another number of ranks that is an error,
    unless it is `optional`: then it stays as it is.
    """

    value: Any = None
    optional: bool = False


@dataclass
class Sharded:
    """A whole shape, and the origin and values of each box of it that this rank has."""

    shape: list[int]
    dtype: torch.dtype
    boxes: list[tuple[list[int], torch.Tensor]]


def _is_checkpointable(obj: Any) -> bool:
    """torch's CheckpointableTensor: a plain tensor whose attributes say which boxes it holds."""
    fields = ("global_shape", "global_offsets", "local_offsets", "local_sizes")
    return isinstance(obj, torch.Tensor) and all(hasattr(obj, field) for field in fields)


def is_sharded(obj: Any) -> bool:
    is_wrapper = hasattr(obj, "__create_write_items__") or hasattr(obj, "local_shards")
    return is_wrapper or _is_checkpointable(obj)


def _declared_boxes(name: str, tensor: Any) -> list[tuple[Any, torch.Tensor]]:
    lists = (tensor.global_offsets, tensor.local_offsets, tensor.local_sizes)
    if len(set(map(len, lists))) > 1:
        raise InvalidError(f"{name!r} has unequal numbers of offsets and sizes")
    boxes = []
    for origin, offset, size in zip(*lists, strict=True):
        for starts, shape in ((origin, tensor.global_shape), (offset, tensor.shape)):
            if not len(starts) == len(size) == len(shape) or not all(
                0 <= start <= start + length <= whole
                for start, length, whole in zip(starts, size, shape, strict=True)
            ):
                raise InvalidError(f"{name!r}: {size} at {starts} is not inside {tuple(shape)}")
        ranges = (slice(start, start + length) for start, length in zip(offset, size, strict=True))
        boxes.append((origin, tensor.detach()[tuple(ranges)]))
    return boxes


def boxes_of(name: str, tensor: Any) -> Sharded:
    """The boxes of a sharded tensor. Any other tensor is one box."""
    shape = tensor.size()
    if hasattr(tensor, "__create_write_items__"):
        items = tensor.__create_write_items__(name, tensor)
        boxes = [
            (item.tensor_data.chunk.offsets, find_tensor_shard(tensor, item.index))
            for item in items
        ]
    elif hasattr(tensor, "local_shards"):
        boxes = [(shard.metadata.shard_offsets, shard.tensor) for shard in tensor.local_shards()]
    elif _is_checkpointable(tensor):
        shape = tensor.global_shape
        boxes = _declared_boxes(name, tensor)
    else:
        boxes = [([0] * tensor.dim(), tensor)]
    filled = [(list(origin), values.detach()) for origin, values in boxes if values.numel()]
    return Sharded(list(shape), tensor.dtype, filled)


def is_container(obj: Any) -> bool:
    return type(obj) in (dict, OrderedDict, list, tuple)


def children(obj: Any, name: str) -> list[tuple[Any, str, Any]]:
    """The key, the flat name and the value of each item of a container."""
    items = obj.items() if isinstance(obj, dict) else enumerate(obj)
    prefix = f"{name}." if name else ""
    return [(key, prefix + flat_part(key), item) for key, item in items]


def map_leaves(obj: Any, change: Callable[[str, Any], Any], name: str = "") -> Any:
    """A copy of the containers, with `change` of each leaf's flat name and value."""
    if not is_container(obj):
        return change(name, obj)
    changed = [(key, map_leaves(item, change, child)) for key, child, item in children(obj, name)]
    if not isinstance(obj, dict):
        return type(obj)(item for _, item in changed)
    result = copy.copy(obj)
    result.update(changed)
    return result
