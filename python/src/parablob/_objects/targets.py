"""Arrays and tensors as the targets of a plan.

Plain host memory is lent to the library. Any other target is staged: the library reads a window of
its values into host memory, and the target's own framework copies them from there.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from .._errors import InvalidError, UnsupportedError
from .._native import Plan
from .._values import arrays, windows

_MOST_IN_FLIGHT = 2 * windows.WINDOW_BYTES


def is_dense(tensor: Any) -> bool:
    """Whether a blob can fill it."""
    if isinstance(tensor, np.ndarray):
        return type(tensor) in (np.ndarray, np.memmap) and arrays.ours(tensor.dtype) is not None
    import torch

    from .._values.tensors import ours

    is_special = tensor.is_quantized or tensor.is_nested or tensor.layout is not torch.strided
    has_own_values = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return has_own_values and not is_special and ours(tensor.dtype) is not None


class _StagedArray:
    def __init__(self, values: Any, dtype: str | None, shape: list[int], identity: int) -> None:
        self._values, self.dtype, self.shape, self.identity = values, dtype, shape, identity
        self.address: tuple[int, int] | None = None
        self._window: Any = None
        self._first = 0

    def _allocate(self, count: int) -> object:
        self._window = np.empty(count, self._values.dtype.newbyteorder("="))
        return arrays.memory(self._window)

    def _copy(self, to: Any, values: Any) -> None:
        to[...] = values

    def stage(self, start: int, stop: int, with_values: bool) -> object:
        self._first = start // self._values.itemsize
        memory = self._allocate((stop - start) // self._values.itemsize)
        for box, staged in (
            windows.parts(self._values, self._first, self._window) if with_values else ()
        ):
            self._copy(staged, box)
        return memory

    def take(self) -> None:
        for box, staged in windows.parts(self._values, self._first, self._window):
            self._copy(box, staged)
        self._window = None


class _StagedTensor(_StagedArray):
    """An accelerator takes one pinned window while the next is read."""

    in_flight: deque[tuple[Any, int]]
    """The events of the copies that are queued, and their sizes."""

    def _allocate(self, count: int) -> object:
        import torch

        from .._values.tensors import WITH_STREAMS, capsule

        self._is_pinned = self._values.device.type in WITH_STREAMS
        dtype = self._values.dtype
        self._window = torch.empty(count, dtype=dtype, device="cpu", pin_memory=self._is_pinned)
        return capsule(self._window)

    def _copy(self, to: Any, values: Any) -> None:
        import torch

        with torch.inference_mode() if self._values.is_inference() else torch.no_grad():
            to.copy_(values, non_blocking=self._is_pinned and not to.is_cpu)

    def take(self) -> None:
        import torch

        size, device = self._window.nbytes, self._values.device
        super().take()
        if self._is_pinned:
            module: Any = torch.get_device_module(device)
            self.in_flight.append((module.current_stream(device).record_event(), size))
            while sum(size for _, size in self.in_flight) > _MOST_IN_FLIGHT:
                self.in_flight.popleft()[0].synchronize()


class Targets:
    """One plan's targets. A tensor on the meta device gets memory on `device`, or the CPU."""

    def __init__(self, plan: Plan, device: Any) -> None:
        self._plan, self._device = plan, device
        self._numbers: dict[object, int] = {}
        """A number for each view of memory, and for each device."""

        self._for_meta: dict[int, Any] = {}
        self._after_run: list[Callable[[], object]] = []
        self._in_flight: deque[tuple[Any, int]] = deque()
        self.has_written = False

    def _number(self, key: object) -> int:
        return self._numbers.setdefault(key, len(self._numbers) + 1)

    def of(self, name: str, tensor: Any) -> object:
        """For a dense array or tensor."""
        is_array = isinstance(tensor, np.ndarray)
        strides = tensor.strides if is_array else tensor.stride()
        axes = zip(strides, tensor.shape, strict=True)
        repeats = 0 not in tensor.shape and any(not step and length > 1 for step, length in axes)
        if repeats or (is_array and not tensor.flags.writeable):
            raise InvalidError(f"{name!r} is read-only, or repeats its elements; give it a copy")
        if not is_array:
            return self._of_tensor(name, tensor)
        if arrays.is_plain(tensor):
            return arrays.memory(tensor)
        view = self._number((tensor.ctypes.data, tensor.shape, strides, tensor.dtype))
        staged = _StagedArray(tensor, arrays.ours(tensor.dtype), list(tensor.shape), view)
        if tensor.flags.c_contiguous and tensor.dtype.isnative:
            staged.address = (0, tensor.ctypes.data)
        return staged

    def _of_tensor(self, name: str, tensor: Any) -> object:
        import torch

        from .._values import tensors

        if tensor.is_meta:
            tensor = self._memory_for(name, tensor)
        tensors.expect_memory(tensor)
        if tensors.is_plain(tensor):
            if not tensor.is_inference():
                self._after_run.append(lambda: torch.autograd.graph.increment_version(tensor))
            return tensors.capsule(tensor)
        # It is not detached, since a copy into a lazy tensor might then miss the original.
        view = self._number(tensors.view_key(tensor))
        staged = _StagedTensor(tensor, tensors.ours(tensor.dtype), tensors.blob_shape(tensor), view)
        staged.in_flight = self._in_flight
        is_ordered = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
        if is_ordered and tensors.has_address(tensor):
            device = 0 if tensor.is_cpu else self._number(tensor.device)
            staged.address = (device, tensor.data_ptr())
        return staged

    def _memory_for(self, name: str, meta: Any) -> Any:
        """The tensor stays the same object, and gets this memory once that is filled."""
        import torch

        if meta._base is not None:
            raise UnsupportedError(f"{name!r} is a view on the meta device, and has no memory")
        if id(meta) not in self._for_meta:
            self._for_meta[id(meta)] = torch.empty_like(meta, device=self._device or "cpu").detach()
        memory = self._for_meta[id(meta)]

        def swap() -> None:
            if meta.is_meta:
                real = torch.Tensor._make_subclass(type(meta), memory, meta.requires_grad)
                vars(real).update(vars(meta))
                torch.utils.swap_tensors(meta, real)

        if self._plan.kind(name):
            self._after_run.append(swap)
        return memory

    def run(self) -> None:
        """Fills the targets that have been planned so far."""
        self.has_written = True
        self._plan.run()
        while self._in_flight:
            self._in_flight.popleft()[0].synchronize()
        while self._after_run:
            self._after_run.pop()()
