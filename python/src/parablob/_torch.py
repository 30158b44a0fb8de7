"""torch's types. This module is imported only when one of them is met."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

from ._errors import UnsupportedError
from ._native import Buffer, Tagged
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


def view_key(tensor: torch.Tensor) -> object:
    """The same for tensors that are the same view of the same memory."""
    place = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
    return place, tensor.is_conj(), tensor.is_neg()


def encoders(copy_once: Callable[[object, Any, Callable[[], Any]], Any]) -> Encoders:
    def values(tensor: torch.Tensor) -> object:
        if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
            raise TypeError("a sparse, quantized or nested tensor cannot be saved")
        _expect_memory(tensor)
        needs_grad = tensor.requires_grad
        if needs_grad:
            tensor = tensor.detach()
        if not is_plain(tensor):
            if tensor.is_meta:
                raise TypeError("a tensor on the meta device has no values to save")
            view = tensor
            tensor = copy_once(
                view_key(view), view, lambda: view.resolve_conj().resolve_neg().contiguous().cpu()
            )
        return Tagged("requires_grad", to_dlpack(tensor)) if needs_grad else to_dlpack(tensor)

    return {
        torch.Tensor: values,
        torch.nn.Parameter: lambda parameter: Tagged("torch.nn.Parameter", values(parameter)),
        torch.Size: lambda size: Tagged("torch.Size", list(size)),
        torch.dtype: lambda dtype: Tagged("torch.dtype", str(dtype).removeprefix("torch.")),
        torch.device: lambda device: Tagged("torch.device", str(device)),
        type(torch.__version__): str.__str__,
    }


def tensor_maker(device: Any) -> Callable[[Buffer], torch.Tensor]:
    if device is None or torch.device(device).type == "cpu":
        return lambda buffer: from_dlpack(buffer.__dlpack__())
    moved: dict[object, tuple[torch.Tensor, torch.Tensor]] = {}

    def move(buffer: Buffer) -> torch.Tensor:
        """Tensors that are tied under different shapes are moved once."""
        host = from_dlpack(buffer.__dlpack__())
        key = (host.data_ptr(), host.dtype, host.numel())
        if key not in moved:
            moved[key] = (host, host.to(device))
        return moved[key][1].view(host.shape)

    return move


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
        self._tensor = self._staged = tensor.detach()
        if not is_plain(tensor) or dtype not in (None, tensor.dtype):
            self._staged = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="cpu")
        self.capsule = capsule(self._staged)

    def finish(self) -> None:
        if self._staged is not self._tensor:
            self._tensor.copy_(self._staged)
        elif not self._tensor.is_inference():
            torch.autograd.graph.increment_version(self._tensor)
