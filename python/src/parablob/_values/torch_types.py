"""Encoding torch's types as dense tensors and plain values. It is imported only when needed."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter

from .._native import Tagged
from .._types import Classes, Encoders, full_name, stored_name
from . import classes, shards
from .tensors import INTEGERS, blob, name_of, ours
from .windows import Views

_NAMED = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)
CONSTANTS = {name: value for name, value in vars(torch).items() if isinstance(value, _NAMED)}
_BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)


def _sparse(tensor: torch.Tensor) -> Tagged:
    parts: dict[str, Any] = {"layout": tensor.layout, "shape": list(tensor.shape)}
    if tensor.layout is torch.sparse_coo:
        parts |= {"indices": tensor._indices(), "values": tensor._values()}
        return Tagged("torch.sparse", parts | {"coalesced": tensor.is_coalesced()})
    by_rows = tensor.layout in _BY_ROWS
    parts["starts"] = tensor.crow_indices() if by_rows else tensor.ccol_indices()
    parts["indices"] = tensor.col_indices() if by_rows else tensor.row_indices()
    return Tagged("torch.sparse", parts | {"values": tensor.values().detach()})


def from_sparse(parts: dict[str, Any]) -> torch.Tensor:
    """Rebuilds a sparse tensor. Its indices are checked, or a file could reach any memory."""
    common = (parts["indices"], parts["values"], parts["shape"])
    if parts["layout"] is torch.sparse_coo:
        return torch.sparse_coo_tensor(
            *common, is_coalesced=parts["coalesced"], check_invariants=True
        )
    return torch.sparse_compressed_tensor(
        parts["starts"], *common, layout=parts["layout"], check_invariants=True
    )


def _quantized(tensor: torch.Tensor) -> Tagged:
    parts = {"dtype": tensor.dtype, "shape": list(tensor.shape), "values": tensor.int_repr()}
    if tensor.qscheme() is torch.per_tensor_affine:
        return Tagged(
            "torch.quantized", parts | {"scale": tensor.q_scale(), "zero": tensor.q_zero_point()}
        )
    channels = {
        "scale": tensor.q_per_channel_scales(),
        "zero": tensor.q_per_channel_zero_points(),
        "axis": tensor.q_per_channel_axis(),
    }
    return Tagged("torch.quantized", parts | channels)


def from_quantized(parts: dict[str, Any]) -> torch.Tensor:
    values, shape, scale, zero = (parts[name] for name in ("values", "shape", "scale", "zero"))
    if torch.Size(shape).numel() > 4 * values.numel():
        raise ValueError("its values do not fit its shape")
    place = {"dtype": parts["dtype"], "device": values.device}
    if "axis" not in parts:
        tensor = torch._empty_affine_quantized(shape, scale=scale, zero_point=zero, **place)
    elif parts["axis"] >= 0 and scale.shape == zero.shape == (shape[parts["axis"]],):
        tensor = torch._empty_per_channel_affine_quantized(
            shape, scales=scale, zero_points=zero, axis=parts["axis"], **place
        )
    else:
        raise ValueError("its scales do not fit its shape")
    data = _bytes_of(tensor.untyped_storage())
    data.copy_(values.contiguous().view(-1).view(torch.uint8).view(data.shape))
    return tensor


def _bytes_of(storage: Any) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _nested(tensor: Any) -> Tagged:
    if tensor.layout is not torch.jagged:
        return Tagged("torch.nested", list(tensor.detach().unbind()))
    parts = {
        "values": tensor.values().detach(),
        "offsets": tensor.offsets(),
        "lengths": tensor.lengths(),
    }
    return Tagged("torch.jagged", parts | {"jagged_dim": tensor._ragged_idx})


def _flattened(tensor: Any) -> Tagged:
    names, context = tensor.__tensor_flatten__()
    parts = {
        "tensors": {name: getattr(tensor, name) for name in names},
        "context": context,
        "shape": tensor.shape,
        "strides": tensor.stride(),
    }
    return Tagged(f"torch.flattened:{stored_name(type(tensor))}", parts)


def _from_flattened(cls: Any, parts: dict[str, Any]) -> Any:
    arguments = (parts[name] for name in ("tensors", "context", "shape", "strides"))
    return classes.fitting(cls, lambda: cls.__tensor_unflatten__(*arguments))


def _graded(tensor: torch.Tensor, value: object) -> object:
    value = Tagged("requires_grad", value) if tensor.requires_grad else value
    return Tagged("torch.nn.Parameter", value) if isinstance(tensor, torch.nn.Parameter) else value


def _tensor(tensor: torch.Tensor, views: Views) -> object:
    if tensor.is_nested:
        return _nested(tensor)
    if tensor.is_quantized:
        return _quantized(tensor)
    if tensor.is_mkldnn:
        raise TypeError("an MKL-DNN tensor cannot be saved; call its to_dense")
    if tensor.layout is not torch.strided:
        return _sparse(tensor.detach())
    if ours(tensor.dtype):
        return blob(tensor, views)
    bits = tensor.detach().resolve_conj().resolve_neg().view(INTEGERS[tensor.itemsize])
    return Tagged(f"torch.view:{name_of(tensor.dtype)}", blob(bits, views))


def _subclass(tensor: torch.Tensor) -> Tagged:
    with torch._C.DisableTorchFunctionSubclass():
        base = tensor.detach().as_subclass(torch.Tensor).requires_grad_(tensor.requires_grad)
    return classes.subclass(tensor, base, classes.attributes_of(tensor))


def _tensor_encoder(cls: Any, views: Views) -> Callable[[Any], Any]:
    if cls in (torch.Tensor, torch.nn.Parameter) or cls.__module__.startswith("torch.nested."):
        return lambda tensor: _graded(tensor, _tensor(tensor, views))
    if cls in (UninitializedParameter, UninitializedBuffer):
        return lambda lazy: Tagged(
            f"torch.{cls.__name__}", {"requires_grad": lazy.requires_grad, "dtype": lazy.dtype}
        )
    if shards.is_wrapper(cls):
        raise TypeError(f"{full_name(cls)} is one rank's share; see parablob.dcp")
    if hasattr(cls, "__tensor_flatten__"):
        return lambda tensor: _graded(tensor, _flattened(tensor))
    if cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return _subclass
    raise TypeError(
        f"{full_name(cls)} keeps its values elsewhere and has no __tensor_flatten__; "
        "give parablob.register an encode and a decode for it"
    )


_ENCODERS: Encoders = {
    torch.Size: lambda size: Tagged("torch.Size", list(size)),
    torch.device: lambda device: Tagged("torch.device", str(device)),
    torch.Generator: lambda generator: Tagged(
        "torch.Generator", {"device": generator.device, "state": generator.get_state()}
    ),
    torch.UntypedStorage: lambda storage: Tagged("torch.UntypedStorage", _bytes_of(storage)),
    torch.TypedStorage: lambda storage: Tagged(
        "torch.TypedStorage", {"dtype": storage.dtype, "bytes": storage._untyped_storage}
    ),
    type(torch.__version__): str.__str__,
}


def encoder(cls: type, views: Views) -> Callable[[Any], Any] | None:
    if issubclass(cls, torch.Tensor):
        return _tensor_encoder(cls, views)
    if cls in _NAMED:
        return lambda value: Tagged(f"torch.{cls.__name__}", name_of(value))
    return _ENCODERS.get(cls)


def from_generator(parts: dict[str, Any]) -> Any:
    device = parts["device"]
    if not torch.get_device_module(device).is_available():
        return Tagged("torch.Generator", parts)
    return torch.Generator(device).set_state(parts["state"].cpu())


def _parameter(value: Any) -> Any:
    # The tensor may be of a class that is not registered.
    if isinstance(value, Tagged):
        return Tagged("torch.nn.Parameter", value)
    return torch.nn.Parameter(value, requires_grad=value.requires_grad)


def _needing_grad(value: Any) -> Any:
    return (
        Tagged("requires_grad", value)
        if isinstance(value, Tagged)
        else value.detach().requires_grad_()
    )


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "requires_grad": _needing_grad,
    "torch.nn.Parameter": _parameter,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "torch.sparse": from_sparse,
    "torch.quantized": from_quantized,
    "torch.nested": torch.nested.nested_tensor,
    "torch.jagged": lambda parts: torch.nested.nested_tensor_from_jagged(**parts),
    "torch.Generator": from_generator,
    "torch.UntypedStorage": lambda data: data.clone().untyped_storage(),
    "torch.TypedStorage": lambda parts: torch.TypedStorage(
        wrap_storage=parts["bytes"], dtype=parts["dtype"], _internal=True
    ),
    "torch.UninitializedParameter": lambda form: UninitializedParameter(**form),
    "torch.UninitializedBuffer": lambda form: UninitializedBuffer(**form),
}


def decode(tag: str, value: Any, known: Classes) -> Any:
    kind, _, name = tag.partition(":")
    if tag in _DECODERS:
        return _DECODERS[tag](value)
    if tag in (f"torch.{cls.__name__}" for cls in _NAMED) and value in CONSTANTS:
        return CONSTANTS[value]
    if kind == "torch.view" and name in CONSTANTS and not name.startswith("q"):
        return value.view(CONSTANTS[name])
    if kind == "torch.flattened" and (cls := known.named(name)):
        return _from_flattened(cls, value)
    return Tagged(tag, value)
