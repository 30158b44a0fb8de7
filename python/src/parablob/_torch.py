"""torch's types. This module is imported only when one of them is met."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

from ._errors import UnsupportedError
from ._native import Buffer, Strided, Tagged
from ._types import Encoders

_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor's bytes are its values, in order, on the host."""
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def _expect_memory(tensor: torch.Tensor) -> None:
    """FSDP frees a storage under its views, and using such a view would end the process."""
    count = tensor.numel()
    reach = tensor.storage_offset() + (count if tensor.is_contiguous() else 1)
    if count and tensor.untyped_storage().nbytes() < reach * tensor.itemsize:
        raise UnsupportedError("the tensor's storage has been freed")


def capsule(tensor: torch.Tensor) -> object:
    return to_dlpack(tensor.detach())


class _Itself:
    """A key that equals only another of the same object, which it keeps alive."""

    def __init__(self, obj: object) -> None:
        self._obj = obj

    def __hash__(self) -> int:
        return id(self._obj)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and other._obj is self._obj


def has_address(tensor: torch.Tensor) -> bool:
    """The storages of lazy and XLA tensors all have the address 0."""
    return tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize


def view_key(tensor: torch.Tensor) -> object:
    """The same for tensors that are the same view of the same memory."""
    if not has_address(tensor):
        return _Itself(tensor)
    place = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
    return place, tensor.is_conj(), tensor.is_neg()


def dense_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """The tensor's strides if it has no gaps or repeats, and otherwise the row-major ones."""
    filled = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length != 1 and stride != filled:
            return torch.empty(tensor.shape, device="meta").stride()
        filled *= length
    return tensor.stride()


def _plain_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.resolve_conj().resolve_neg().contiguous().cpu().contiguous()


def encoders(copy_once: Callable[[object, Any, Callable[[], Any]], Any]) -> Encoders:
    def values(tensor: torch.Tensor) -> object:
        if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
            raise TypeError("a sparse, quantized or nested tensor cannot be saved")
        _expect_memory(tensor)
        needs_grad = tensor.requires_grad
        detached = tensor.detach() if needs_grad else tensor
        blob: object
        if is_plain(tensor):
            blob = to_dlpack(detached)
            # A channels-last tensor with such an axis is contiguous too.
            if 1 in tensor.shape:
                blob = Strided(blob, tensor.stride())
        elif tensor.is_meta:
            raise TypeError("a tensor on the meta device has no values to save")
        else:
            plain = copy_once(view_key(tensor), tensor, lambda: _plain_copy(detached))
            blob = Strided(to_dlpack(plain), tensor.stride())
        return Tagged("requires_grad", blob) if needs_grad else blob

    return {
        torch.Tensor: values,
        torch.nn.Parameter: lambda parameter: Tagged("torch.nn.Parameter", values(parameter)),
        torch.Size: lambda size: Tagged("torch.Size", list(size)),
        torch.dtype: lambda dtype: Tagged("torch.dtype", str(dtype).removeprefix("torch.")),
        torch.device: lambda device: Tagged("torch.device", str(device)),
        type(torch.__version__): str.__str__,
    }


def _moves_values(row_major: torch.Tensor, strides: Sequence[int]) -> bool:
    axes = zip(row_major.shape, row_major.stride(), strides, strict=True)
    return any(length > 1 and usual != stride for length, usual, stride in axes)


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
        host = from_dlpack(buffer.__dlpack__())
        strides = buffer.strides
        if strides and _moves_values(host, strides):
            form = (host.shape, tuple(strides))
            return once(host, form, lambda: host.new_empty_strided(*form).copy_(host)).detach()
        tensor = host if stays else once(host, host.numel(), lambda: host).view(host.shape)
        return tensor.as_strided(host.shape, strides) if strides else tensor

    return make


def decode(tag: str, value: Any) -> Any:
    if tag == "requires_grad":
        return value.detach().requires_grad_()
    if tag == "torch.nn.Parameter":
        return torch.nn.Parameter(value, requires_grad=value.requires_grad)
    if tag == "torch.dtype":
        return _DTYPES.get(value) or Tagged(tag, value)
    return torch.Size(value) if tag == "torch.Size" else torch.device(value)


class Target:
    """A tensor to load into: directly if its bytes are its values, or else through a copy."""

    def __init__(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> None:
        _expect_memory(tensor)
        # Not detached: the copy into a lazy tensor might then miss the original.
        self._tensor = self._staged = tensor
        if not is_plain(tensor) or dtype not in (None, tensor.dtype):
            self._staged = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="cpu")
        self.capsule = capsule(self._staged)

    def finish(self) -> None:
        if self._staged is not self._tensor:
            with torch.no_grad():
                self._tensor.copy_(self._staged)
        elif not self._tensor.is_inference():
            torch.autograd.graph.increment_version(self._tensor)
