"""A module's own `load_state_dict`, given tensors that have not been read.

Each is a real tensor over pages that were never touched, and so take no memory. When the module
copies one into a tensor of its own, the blob is sent straight there. Any other use reads it first.
"""

import contextlib
import mmap
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from .. import _native
from .._errors import MismatchError
from .._native import Buffer
from .._values import tensors
from .tensors import InFlight, TensorTarget, form_of, is_dense
from .transfer import Transfer

_FORM_ONLY = {
    *(
        getattr(torch.Tensor, name).__get__
        for name in ("shape", "dtype", "device", "ndim", "layout")
    ),
    *(getattr(torch.Tensor, name).__get__ for name in ("is_meta", "requires_grad")),
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "is_floating_point")),
}
_COMPILED = "_orig_mod"


@dataclass
class _Unread:
    name: str
    source: Buffer
    pages: "weakref.ref[Any]"
    """Alive for as long as any tensor is over them."""


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


class _Deferred(TorchFunctionMode):
    def __init__(self, transfer: Transfer, device: Any) -> None:
        super().__init__()
        self._transfer, self._device = transfer, device
        self._in_flight = InFlight()
        self._unread: dict[int, _Unread] = {}
        self.failure: BaseException | None = None
        """torch turns whatever a copy raises into text."""

    def placeholder(self, name: str, source: Buffer) -> torch.Tensor:
        shape, dtype = form_of(source)
        # Never empty, so that each has an address. The heap would touch a page of each large one.
        size = max(source.size, 16)
        pages = (
            np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), np.uint8)
            if size > 1 << 16
            else np.empty(size, np.uint8)
        )
        self._unread[pages.ctypes.data] = _Unread(name, source, weakref.ref(pages))
        return torch.from_numpy(pages)[: source.size].view(dtype).view(shape).detach()

    def _address(self, tensor: torch.Tensor) -> int | None:
        """That of the unread pages under the tensor, if there are any."""
        if not (is_dense(tensor) and tensor.is_cpu):
            return None
        address = tensor.untyped_storage().data_ptr()
        return (
            address
            if address in self._unread and self._unread[address].pages() is not None
            else None
        )

    def _read(self, addresses: list[int]) -> None:
        work: list[tuple[str, Buffer, object]] = []
        for unread in (self._unread.pop(address) for address in addresses):
            if (pages := unread.pages()) is not None:
                shape, dtype = form_of(unread.source)
                values = torch.from_numpy(pages)[: unread.source.size].view(dtype).view(shape)
                work.append((unread.name, unread.source, tensors.capsule(values)))
        _native.fill(work)

    def read_those_kept(self) -> None:
        self._read(list(self._unread))

    def _defer(self, to: Any, values: Any) -> bool:
        if not isinstance(values, torch.Tensor) or (address := self._address(values)) is None:
            return False
        if not is_dense(to) or to.shape != values.shape or self._address(to) is not None:
            return False
        unread = self._unread[address]
        self._transfer.add(
            unread.name, unread.source, TensorTarget(to, self._in_flight, self._device)
        )
        return True

    def _prepare(self, func: Any, args: Any, kwargs: Any) -> bool:
        """Whether the call is a copy that has been taken over."""
        if func is torch.Tensor.copy_ and len(args) > 1 and self._defer(*args[:2]):
            return True
        if used := [
            tensor
            for tensor in _tensors_in([args, kwargs])
            if not torch.nn.parameter.is_lazy(tensor)
        ]:
            self._transfer.run()
            self._read(list({self._address(tensor) or 0 for tensor in used} - {0}))
        return False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            if func not in _FORM_ONLY and self._prepare(func, args, kwargs):
                return args[0]
        except BaseException as failure:
            self.failure = self.failure or failure
            raise
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _before_hooks(module: torch.nn.Module, action: Callable[[], None]) -> Iterator[None]:
    """A hook may hand the weights to native code, which no mode sees."""

    def hook(*_: object) -> None:
        with torch._C.DisableTorchFunction():
            action()

    with contextlib.ExitStack() as stack:
        for each in module.modules():
            if hooks := getattr(each, "_load_state_dict_post_hooks", None):
                handle = stack.enter_context(each.register_load_state_dict_post_hook(hook))
                hooks.move_to_end(handle.id, last=False)
        yield


def uncompiled(name: str) -> str:
    if _COMPILED not in name:
        return name
    return ".".join(part for part in name.split(".") if part != _COMPILED)


def own_names(module: torch.nn.Module) -> Callable[[str], str]:
    """Gives a saved name the `_orig_mod` parts that this module's has, and no others."""
    compiled = (
        path for path, _ in module.named_modules(remove_duplicate=False) if _COMPILED in path
    )
    paths = {"": ""} | {uncompiled(path): path for path in compiled}
    if paths == {"": ""}:
        return uncompiled

    def own(name: str) -> str:
        path = name = uncompiled(name)
        while path not in paths:
            path = path.rpartition(".")[0]
        return ".".join(part for part in (paths[path], name[len(path) :].removeprefix(".")) if part)

    return own


def _only_copies(module: torch.nn.Module) -> bool:
    """Whether loading this module, without its children, is torch's own copy of each tensor."""
    methods = ("load_state_dict", "_load_from_state_dict", "set_extra_state")
    return not (module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks) and all(
        getattr(type(module), name) is getattr(torch.nn.Module, name) and name not in vars(module)
        for name in methods
    )


def _plain_targets(module: torch.nn.Module, entries: dict[str, Any]) -> dict[str, Any] | None:
    """The tensor for each entry, if `load_state_dict` would do no more than copy them all.

    Driving it takes as long as reading a small model does.
    """
    found: dict[str, Any] = {}
    for path, each in module.named_modules(remove_duplicate=False):
        if not _only_copies(each):
            return None
        for name, tensor in (*each._parameters.items(), *each._buffers.items()):
            if tensor is not None and name not in each._non_persistent_buffers_set:
                found[f"{path}.{name}" if path else name] = tensor
    fits = found.keys() == entries.keys() and all(
        isinstance(entries[key], Buffer)
        and type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and is_dense(tensor)
        and list(tensor.shape) == list(form_of(entries[key])[0])
        for key, tensor in found.items()
    )
    return found if fits else None


def load(
    module: torch.nn.Module,
    prefix: str,
    entries: dict[str, Any],
    versions: dict[str, Any],
    transfer: Transfer,
    device: Any,
) -> tuple[list[str], list[str]]:
    """Gives the missing and the unexpected keys. Copies may be left in `transfer`.

    `entries` holds buffers, and other values as they are to be given.
    """
    if targets := _plain_targets(module, entries):
        in_flight = InFlight()
        for key, tensor in targets.items():
            transfer.add(prefix + key, entries[key], TensorTarget(tensor, in_flight, device))
        return [], []
    mode = _Deferred(transfer, device)
    state: Any = OrderedDict(
        (key, mode.placeholder(prefix + key, value) if isinstance(value, Buffer) else value)
        for key, value in entries.items()
    )
    state._metadata = versions
    try:
        with contextlib.ExitStack() as stack:
            if any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers())):
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
            stack.enter_context(_before_hooks(module, transfer.run))
            stack.enter_context(mode)
            outcome = module.load_state_dict(state, strict=False)
    except RuntimeError as cause:
        if mode.failure is None and str(cause).startswith("Error(s) in loading"):
            raise MismatchError(" ".join(str(cause).split())) from None
        raise mode.failure or cause from None
    if mode.failure:
        raise mode.failure
    state.clear()
    mode.read_those_kept()
    missing, unexpected = outcome or ([], [])
    return list(missing), list(unexpected)
