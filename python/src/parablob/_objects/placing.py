"""The new tensors of a load to an accelerator. torch makes them, and the library fills them."""

from typing import Any

import torch

from .._native import Buffer
from .._values.dtypes import PACKED, THEIRS
from .._values.tensors import moves_values
from .targets import Describer


def is_accelerator(device: Any) -> bool:
    """XLA compiles a program for each copy into a part of a tensor, so it is given whole ones."""
    return torch.device(device).type not in ("cpu", "meta", "xla")


class Placer(Describer):
    def __init__(self, device: Any) -> None:
        super().__init__()
        self._device = device
        self._made: dict[object, torch.Tensor] = {}
        """By storage, and by layout where that is not the row-major one."""

    def place(self, tag: str | None, buffer: Buffer) -> tuple[torch.Tensor, object] | None:
        """Gives the tensor and its target, unless the values are to be loaded on the host.

        A tensor that is tied to an earlier one has no target.
        """
        dtype = getattr(torch, THEIRS.get(buffer.dtype, ""), None)
        shape, strides = buffer.shape, buffer.strides
        if dtype is None or (tag or "").startswith(("numpy.", "parablob.jax.")):
            return None
        if buffer.dtype == PACKED:
            if not shape or shape[-1] % 2:
                return None
            shape[-1] //= 2
        layout = (
            (tuple(shape), tuple(strides)) if strides and moves_values(shape, strides) else None
        )
        if (first := self._made.get((buffer.storage_id, layout))) is not None:
            tied = first.detach() if layout else first.view(shape)
            return tied.as_strided(shape, strides) if strides else tied, None
        if strides:
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=self._device)
        else:
            tensor = torch.empty(shape, dtype=dtype, device=self._device)
        self._made[buffer.storage_id, layout] = tensor
        return tensor, self.of("", tensor)
