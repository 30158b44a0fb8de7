"""Sharded tensors. Each rank has only some *boxes* of one, which are rectangular pieces."""

from typing import Any

import torch

from .._errors import InvalidError
from .._native import Boxes

_DECLARED = ("global_shape", "global_offsets", "local_offsets", "local_sizes")
"""torch's CheckpointableTensor is a plain tensor whose attributes say which boxes it holds."""

Box = tuple[list[int], torch.Tensor]
"""The position of a box's first element in the whole tensor, and the box's values."""


def is_wrapper(obj: Any) -> bool:
    """Whether it is a DTensor or a ShardedTensor, or the class of one."""
    return hasattr(obj, "__create_write_items__") or hasattr(obj, "local_shards")


def is_sharded(tensor: Any) -> bool:
    return is_wrapper(tensor) or all(hasattr(tensor, field) for field in _DECLARED)


def _declared_boxes(tensor: Any) -> list[Box]:
    lists = (tensor.global_offsets, tensor.local_offsets, tensor.local_sizes)
    if len(set(map(len, lists))) > 1:
        raise InvalidError("a sharded tensor has unequal numbers of offsets and sizes")
    boxes = []
    for origin, offset, size in zip(*lists, strict=True):
        for starts, shape in ((origin, tensor.global_shape), (offset, tensor.shape)):
            if not len(starts) == len(size) == len(shape) or not all(
                0 <= start <= start + length <= whole
                for start, length, whole in zip(starts, size, shape, strict=True)
            ):
                raise InvalidError(f"the box {size} at {starts} is not inside {tuple(shape)}")
        ranges = (slice(start, start + length) for start, length in zip(offset, size, strict=True))
        boxes.append((origin, tensor.detach()[tuple(ranges)]))
    return boxes


def boxes_of(tensor: Any) -> tuple[list[int], list[Box]]:
    """The whole shape, and this rank's boxes that are not empty."""
    if hasattr(tensor, "__create_write_items__"):
        from torch.distributed.checkpoint.utils import find_tensor_shard

        boxes = [
            (item.tensor_data.chunk.offsets, find_tensor_shard(tensor, item.index))
            for item in tensor.__create_write_items__("", tensor)
        ]
    elif hasattr(tensor, "local_shards"):
        boxes = [(shard.metadata.shard_offsets, shard.tensor) for shard in tensor.local_shards()]
    else:
        boxes = _declared_boxes(tensor)
    shape = tensor.size() if is_wrapper(tensor) else tensor.global_shape
    return list(shape), [(list(at), values.detach()) for at, values in boxes if values.numel()]


def encode(tensor: Any) -> Boxes:
    """This rank's boxes. A rank with none gives an empty one, so that the type is still known."""
    shape, boxes = boxes_of(tensor)
    zeros = [0] * len(shape)
    return Boxes(shape, boxes or [(zeros, torch.empty(zeros, dtype=tensor.dtype, device="cpu"))])
