"""Dense torch tensors to and from blobs. This module is imported only when one is met."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

from .._errors import UnsupportedError
from .._native import Buffer, Memory
from . import windows
from .cards import Loans
from .dtypes import OURS, PACKED, THEIRS
from .windows import Array, Read, Views

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
"""For each width, a type that every device copies bit for bit, and that NumPy has."""

_FLOAT8 = {getattr(torch, name, None) for name in OURS if name.startswith("float8")}
"""These cross DLPack as bytes, since torch 2.9 and earlier refuse them there."""

WITH_STREAMS = ("cuda", "xpu")
"""The devices that copy to and from pinned memory in the background. ROCm is among the first."""


def name_of(value: object) -> str:
    return str(value).removeprefix("torch.")


def ours(dtype: torch.dtype) -> str | None:
    return OURS.get(name_of(dtype))


def blob_shape(tensor: torch.Tensor) -> list[int]:
    if ours(tensor.dtype) != PACKED:
        return list(tensor.shape)
    *outer, pairs = tensor.shape or (1,)
    return [*outer, 2 * pairs]


def lies_in_order(tensor: torch.Tensor) -> bool:
    """Whether the tensor's bytes are its values, in row-major order."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def can_lend(tensor: torch.Tensor, loans: Loans) -> bool:
    """Whether the library can use the tensor's own memory. If so, `loans` has noted it."""
    if tensor.is_cpu:
        loans.note_host_tensor(tensor)
    if not (lies_in_order(tensor) and (loans.takes(tensor) or tensor.is_cpu)):
        return False
    # A file that is mapped, as `from_pretrained` maps one, may have its tensors at any offset.
    return tensor.data_ptr() % tensor.itemsize == 0


def expect_memory(tensor: torch.Tensor) -> None:
    """FSDP frees a storage under its views, and using such a view would end the process."""
    count = tensor.numel()
    reach = tensor.storage_offset() + (count if tensor.is_contiguous() else 1)
    if count and tensor.untyped_storage().nbytes() < reach * tensor.itemsize:
        raise UnsupportedError("the tensor's storage has been freed")


def _memory(
    tensor: torch.Tensor, strides: tuple[int, ...] | None = None, *, is_steady: bool = False
) -> object:
    if tensor.dtype in _FLOAT8:
        as_bytes = to_dlpack(tensor.view(torch.uint8))
        return Memory(as_bytes, strides, ours(tensor.dtype), is_steady=is_steady)
    if strides or is_steady:
        return Memory(to_dlpack(tensor), strides, is_steady=is_steady)
    return to_dlpack(tensor)


def capsule(tensor: torch.Tensor) -> object:
    return _memory(tensor.detach())


def _adopted(buffer: Buffer) -> torch.Tensor:
    if not buffer.dtype.startswith("f8"):
        return from_dlpack(buffer.__dlpack__())
    if not hasattr(torch, name := THEIRS[buffer.dtype]):
        raise UnsupportedError(f"this version of torch has no {name}")
    return from_dlpack(buffer.viewed_as("u8").__dlpack__()).view(getattr(torch, name))


class _SameObject:
    """A key that equals only another of the same object, which it keeps alive."""

    def __init__(self, obj: object) -> None:
        self._obj = obj

    def __hash__(self) -> int:
        return id(self._obj)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _SameObject) and other._obj is self._obj


def has_address(tensor: torch.Tensor) -> bool:
    """The storages of lazy and XLA tensors all have the address 0."""
    return tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize


def view_key(tensor: torch.Tensor) -> object:
    """The same for tensors that are the same view of the same memory."""
    if not has_address(tensor):
        return _SameObject(tensor)
    place = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
    return place, tensor.is_conj(), tensor.is_neg()


def _on_host(tensor: torch.Tensor) -> Array:
    host = tensor.cpu().resolve_conj().resolve_neg()
    return host.view(INTEGERS[host.itemsize]).numpy()


def _through_pinned(tensor: torch.Tensor, views: Views) -> Read:
    """Each of the library's threads waits for its own copy, while the others hash and write.

    torch keeps the pinned buffers that are freed, so a few of them go round.
    """
    device, size = tensor.device, tensor.itemsize
    module: Any = torch.get_device_module(device)
    stream = views.once(device, None, lambda: module.Stream(device))
    stream.wait_stream(module.current_stream(device))
    values = tensor.view(-1) if tensor.is_contiguous() else tensor

    def read(start: int, stop: int) -> object:
        with module.device(device), module.stream(stream):
            host = torch.empty(stop - start, dtype=torch.uint8, device="cpu", pin_memory=True)
            for box, place in windows.parts(values, start // size, host.view(values.dtype)):
                place.copy_(box, non_blocking=True)
            copied = stream.record_event()
        copied.synchronize()
        return windows.capsule(host.numpy())

    return read


def _computed(tensor: torch.Tensor, views: Views) -> Buffer:
    if (
        tensor.is_conj()
        or tensor.is_neg()
        or not (tensor.is_cpu or tensor.device.type in WITH_STREAMS)
    ):
        read = views.from_devices.reader(tensor, tensor.itemsize, _on_host)
    elif tensor.is_cpu:
        # On each of the library's threads, torch would start a pool of its own.
        read = windows.from_view(_on_host(tensor))
    else:
        read = _through_pinned(tensor.view(INTEGERS[tensor.itemsize]), views)
    return Buffer.computed(OURS[name_of(tensor.dtype)], blob_shape(tensor), tensor.stride(), read)


def blob(tensor: torch.Tensor, views: Views) -> object:
    """For a dense tensor of one of our types."""
    if tensor.is_meta:
        raise TypeError("a tensor on the meta device has no values to save")
    if tensor._is_zerotensor():
        raise TypeError("a ZeroTensor has no memory; clone it")
    expect_memory(tensor)
    detached = tensor.detach() if tensor.requires_grad else tensor
    if not can_lend(tensor, views.loans):
        return views.once(view_key(tensor), tensor, lambda: _computed(detached, views))
    # A channels-last tensor is also contiguous if it has one channel or one pixel. Its strides are
    # saved, so that it comes back as channels-last.
    strides = tensor.stride() if 1 in tensor.shape else None
    steady = views.loans.steady
    return _memory(detached, strides, is_steady=bool(steady) and tensor.data_ptr() in steady)


def moves_values(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether these strides put the values in another order than the row-major one."""
    usual = 1
    for length, stride in reversed(list(zip(shape, strides, strict=True))):
        if length > 1 and stride != usual:
            return True
        usual *= max(length, 1)
    return False


def tensor_maker(device: Any) -> Callable[[Buffer], torch.Tensor]:
    """Tensors that are tied, even under different shapes, are moved or reordered once."""
    stays = device is None or torch.device(device).type == "cpu"
    copies: dict[object, tuple[torch.Tensor, torch.Tensor]] = {}

    def once(host: torch.Tensor, form: object, copy: Callable[[], torch.Tensor]) -> torch.Tensor:
        key = (host.data_ptr(), host.dtype, form)
        if key not in copies:
            # The original is kept, so that no other gets its address.
            copies[key] = (host, copy() if stays else copy().to(device))
        return copies[key][1]

    def make(buffer: Buffer) -> torch.Tensor:
        if buffer.tensor is not None:
            placed: torch.Tensor = buffer.tensor
            return placed
        host = _adopted(buffer)
        strides = buffer.strides
        if strides and moves_values(host.shape, strides):
            form = (host.shape, tuple(strides))
            return once(host, form, lambda: host.new_empty_strided(*form).copy_(host)).detach()
        tensor = host if stays else once(host, host.numel(), lambda: host).view(host.shape)
        return tensor.as_strided(host.shape, strides) if strides else tensor

    return make
