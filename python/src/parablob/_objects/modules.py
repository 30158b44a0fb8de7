"""Restoring a torch module.

If the module's `load_state_dict` would only copy tensors, they are filled by name. Otherwise that
method has to run, and is given *placeholders*: real tensors over pages that were never touched, and
so take no memory. When the module copies a placeholder into a tensor of its own, the saved values
are read straight into that tensor. Any other use of a placeholder first reads the values into it.
"""

import contextlib
import math
import mmap
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from .._errors import MismatchError, UnsupportedError, warn
from .._native import uncompiled
from .._values import tensors
from .._values.dtypes import PACKED, THEIRS
from .targets import is_dense
from .walker import Mode, Walker

_FORM_ONLY = {
    *(
        getattr(torch.Tensor, name).__get__
        for name in ("shape", "dtype", "device", "ndim", "layout")
    ),
    *(getattr(torch.Tensor, name).__get__ for name in ("is_meta", "requires_grad")),
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "is_floating_point")),
}
"""The calls that look only at a tensor's type, shape or place, and so need no values."""


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


def _over(pages: Any, dtype: torch.dtype, shape: list[int]) -> torch.Tensor:
    return torch.from_numpy(pages)[: math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


class _Deferred(TorchFunctionMode):
    """Sees each torch call in a `load_state_dict`, and reads placeholders as they are used."""

    def __init__(self, walker: Walker) -> None:
        super().__init__()
        self._plan, self._targets = walker.plan, walker.targets
        self._unread: dict[int, tuple[str, weakref.ref[Any], torch.dtype, list[int]]] = {}
        """The unread placeholders, by the address of their pages, which a view of one shares."""

        self.used: set[str] = set()
        self.failure: BaseException | None = None
        """The first failure. It is kept here, since torch turns what a copy raises into text."""

    def placeholder(self, name: str, kind: str, shape: list[int]) -> torch.Tensor:
        if kind not in THEIRS or (kind == PACKED and (not shape or shape[-1] % 2)):
            raise UnsupportedError(f"{name!r}: no tensor can hold {kind}{shape}")
        dtype = getattr(torch, THEIRS[kind])
        shape = [*shape[:-1], shape[-1] // 2] if kind == PACKED else shape
        # A placeholder is never empty, so that it has an address of its own. A large one is mapped,
        # since the heap's allocator would touch a page of it.
        size = max(math.prod(shape) * dtype.itemsize, 16)
        pages = (
            np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), np.uint8)
            if size > 1 << 16
            else np.empty(size, np.uint8)
        )
        self._unread[pages.ctypes.data] = (name, weakref.ref(pages), dtype, shape)
        return _over(pages, dtype, shape).detach()

    def _address(self, tensor: torch.Tensor) -> int | None:
        """The address of the unread placeholder that the tensor is a view of, or None."""
        if not (is_dense(tensor) and tensor.is_cpu):
            return None
        address = tensor.untyped_storage().data_ptr()
        return (
            address if address in self._unread and self._unread[address][1]() is not None else None
        )

    def plan_reads(self, addresses: list[int] | None = None) -> None:
        """Plans to read the placeholders at these addresses, or all that are still in use."""
        for address in list(self._unread) if addresses is None else addresses:
            name, reference, dtype, shape = self._unread.pop(address)
            if (pages := reference()) is not None:
                self._fill(name, tensors.capsule(_over(pages, dtype, shape)))

    def _fill(self, name: str, target: object) -> None:
        self._plan.fill(name, target)
        self.used.add(name)

    def _prepare(self, func: Any, args: Any, kwargs: Any) -> bool:
        """Reads what a torch call needs. Returns True for a copy that the plan does instead."""
        if func is torch.Tensor.copy_ and len(args) > 1 and isinstance(args[1], torch.Tensor):
            to, address = args[0], self._address(args[1])
            if address and is_dense(to) and to.shape == args[1].shape and not self._address(to):
                name = self._unread[address][0]
                self._fill(name, self._targets.of(name, to))
                return True
        if used := [
            each for each in _tensors_in([args, kwargs]) if not torch.nn.parameter.is_lazy(each)
        ]:
            addresses = {self._address(tensor) for tensor in used}
            self.plan_reads([address for address in addresses if address])
            self._targets.run()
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
    """Runs `action` before each module's post-load hooks.

    Such a hook may hand the weights to native code, which `_Deferred` does not see, so they must
    have been filled by then.
    """

    def hook(*_: object) -> None:
        with torch._C.DisableTorchFunction():
            action()

    with contextlib.ExitStack() as stack:
        for each in module.modules():
            if hooks := getattr(each, "_load_state_dict_post_hooks", None):
                handle = stack.enter_context(each.register_load_state_dict_post_hook(hook))
                hooks.move_to_end(handle.id, last=False)
        yield


def _own_names(module: torch.nn.Module) -> Callable[[str], str]:
    """Returns a function that gives a saved name exactly the `_orig_mod` parts of this module."""
    compiled = (
        path for path, _ in module.named_modules(remove_duplicate=False) if uncompiled(path) != path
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


def _plain_tensors(walker: Walker, module: torch.nn.Module, prefix: str) -> dict[str, Any] | None:
    """The module's tensors by name, or None if `load_state_dict` would do more than copy them.

    This shortcut matters because that method takes as long as reading a small model does.
    """
    found: dict[str, Any] = {}
    for path, each in module.named_modules(remove_duplicate=False):
        if not _only_copies(each):
            return None
        for name, tensor in (*each._parameters.items(), *each._buffers.items()):
            if tensor is not None and name not in each._non_persistent_buffers_set:
                found[f"{prefix}{path}.{name}" if path else prefix + name] = tensor
    for name, tensor in found.items():
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return None
        # torch lets a scalar take a saved tensor with one element, which the plan would refuse.
        saved_form = walker.plan.form(name) if tensor.dim() == 0 else None
        if saved_form and saved_form[1]:
            return None
    return found


def _load_through_its_own(
    walker: Walker, module: torch.nn.Module, name: str | None, prefix: str
) -> None:
    """Runs the module's own `load_state_dict` on placeholders."""
    plan, mode, own = walker.plan, _Deferred(walker), _own_names(module)
    live, state = module.state_dict(keep_vars=True), OrderedDict[str, Any]()
    # Entries that are no tensors, such as a quantized layer's packed weights, are taken whole.
    whole = [prefix + key for key, value in live.items() if not torch.is_tensor(value)]
    whole = [uncompiled(each) for each in whole if plan.kind(each) and plan.claim(each)]
    names = {
        own(each[len(uncompiled(prefix)) :]): each for each in (*plan.names_left(prefix), *whole)
    }
    for key, each in names.items():
        if (form := plan.form(each)) and not key.endswith("_extra_state"):
            state[key] = mode.placeholder(each, *form)
        else:
            state[key] = walker.read(each)
    paths = (path for path, _ in module.named_modules(remove_duplicate=False))
    notes = (
        (path, plan.module_note((prefix + path).removesuffix("."), walker.survey.decoder))
        for path in paths
    )
    vars(state)["_metadata"] = {path: dict(note) for path, note in notes if note is not None}
    try:
        with contextlib.ExitStack() as stack:
            if any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers())):
                stack.enter_context(warnings.catch_warnings())
                warnings.simplefilter("ignore", UserWarning)
            stack.enter_context(_before_hooks(module, walker.targets.run))
            # An override may return nothing, so the names that differ are also taken from a hook.
            heard: list[Any] = [([], [])]
            if not isinstance(module, torch.jit.ScriptModule):
                hook = module.register_load_state_dict_post_hook(lambda _, keys: heard.append(keys))
                stack.enter_context(hook)
            stack.enter_context(mode)
            missing, unexpected = module.load_state_dict(state, strict=False) or heard[-1]
    except RuntimeError as cause:
        raise mode.failure or MismatchError(" ".join(str(cause).split())) from None
    if mode.failure:
        raise mode.failure
    state.clear()
    mode.plan_reads()

    left = {names[key] for key in unexpected if key in names}
    walker.unused += sorted(left & mode.used)
    for each in set(names.values()) - left:
        walker.has_paired |= plan.claim(each)
    for key in missing:
        # The plan decides what is missing, since a tensor that is tied to a loaded one is not.
        if torch.is_tensor(tensor := live.get(key)) and not torch.nn.parameter.is_lazy(tensor):
            walker.tensor(tensor, prefix + key, Mode.STRICT)
        elif not plan.kind(prefix + key):
            plan.claim(prefix + key)
    plan.pass_over(name)


def restore_module(walker: Walker, module: torch.nn.Module, name: str | None) -> None:
    prefix = "" if name is None else f"{name}."
    if walker.choices.is_resume and not walker.choices.ranks:
        saved = {key: at for at, key in enumerate(walker.plan.keys(name))}
        for at, (key, parameter) in enumerate(module.named_parameters()):
            if key in saved:
                walker.saved_positions.setdefault(id(parameter), (id(module), at, saved[key]))
    if (plain := _plain_tensors(walker, module, prefix)) is not None:
        for each, tensor in plain.items():
            walker.tensor(tensor, each, Mode.STRICT)
        walker.plan.pass_over(name)
    elif any(map(walker.survey.is_sharded, module.parameters())) or hasattr(module, "reshard"):
        walker.through_state(module, name, is_strict=True)
    else:
        walker.module_steps.append(lambda: _load_through_its_own(walker, module, name, prefix))

    def warn_of_meta() -> None:
        saved = module.state_dict(keep_vars=True).keys()
        if left := [
            prefix + key
            for key, each in module.named_buffers()
            if each.is_meta and key not in saved
        ]:
            warn(
                "NotRestored",
                f"these buffers are in no state_dict, and stay on the meta device: {left[:5]}",
            )

    if any(buffer.is_meta for buffer in module.buffers()):
        walker.actions.append(warn_of_meta)
