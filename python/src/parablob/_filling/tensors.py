"""A torch tensor as the target of a transfer."""

from collections import deque
from typing import Any

import torch

from .._errors import UnsupportedError
from .._native import Buffer
from .._values import tensors, windows
from .._values.dtypes import PACKED, THEIRS
from .._values.windows import WINDOW_BYTES, Bounds


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether a blob can fill it."""
    is_special = tensor.is_quantized or tensor.is_nested or tensor.layout is not torch.strided
    has_own_values = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return has_own_values and not is_special and tensors.ours(tensor.dtype) is not None


def form_of(buffer: Buffer) -> tuple[list[int], torch.dtype]:
    """The shape and the type of a tensor with these values."""
    shape = buffer.shape
    if buffer.dtype not in THEIRS or (buffer.dtype == PACKED and (not shape or shape[-1] % 2)):
        raise UnsupportedError(f"no tensor can hold {buffer.dtype}{shape}")
    if buffer.dtype == PACKED:
        shape[-1] //= 2
    return shape, getattr(torch, THEIRS[buffer.dtype])


class InFlight:
    """Bounds the pinned memory that waits for an accelerator. torch reuses each buffer once its
    copy is done."""

    def __init__(self) -> None:
        self._copies: deque[tuple[Any, int]] = deque()
        self._bytes = 0

    def add(self, device: torch.device, size: int) -> None:
        module: Any = torch.get_device_module(device)
        self._copies.append((module.current_stream(device).record_event(), size))
        self._bytes += size
        self.wait(2 * WINDOW_BYTES)

    def wait(self, allowed: int = 0) -> None:
        while self._bytes > allowed:
            copied, size = self._copies.popleft()
            copied.synchronize()
            self._bytes -= size


class TensorTarget:
    """One on the meta device is given memory on `device`, and stays the same object."""

    def __init__(self, tensor: torch.Tensor, in_flight: InFlight, device: Any = None) -> None:
        tensors.expect_memory(tensor)
        # Not detached: the copy into a lazy tensor might then miss the original.
        self._tensor, self._in_flight, self._device = tensor, in_flight, device
        self.dtype, self.shape = tensors.ours(tensor.dtype), tensors.blob_shape(tensor)
        self.view = tensors.view_key(tensor)

    def _real(self) -> torch.Tensor:
        meta = self._tensor
        if meta.is_meta:
            real = torch.empty_like(meta, device=self._device or "cpu")
            real = torch.Tensor._make_subclass(type(meta), real, meta.requires_grad)
            vars(real).update(vars(meta))
            torch.utils.swap_tensors(meta, real)
        return self._tensor

    def memory(self) -> object | None:
        return tensors.capsule(self._tensor) if tensors.is_plain(self._real()) else None

    def stage(self, source: Buffer) -> tuple[object, Any]:
        shape, dtype = form_of(source)
        is_pinned = self._real().device.type in tensors.WITH_STREAMS
        staged = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=is_pinned)
        return tensors.capsule(staged), staged

    def give(self, staged: Any, bounds: Bounds) -> None:
        with torch.no_grad():
            staged.copy_(windows.part(self._tensor, bounds))

    def take(self, staged: Any, bounds: Bounds) -> None:
        is_pinned = self._tensor.device.type in tensors.WITH_STREAMS
        with torch.inference_mode() if self._tensor.is_inference() else torch.no_grad():
            windows.part(self._tensor, bounds).copy_(staged, non_blocking=is_pinned)
        if is_pinned:
            self._in_flight.add(self._tensor.device, staged.nbytes)

    def finish(self) -> None:
        self._in_flight.wait()
        if self._real().is_cpu and not self._tensor.is_inference():
            torch.autograd.graph.increment_version(self._tensor)
