"""Arrays and tensors as the targets of a plan.

Memory that lies in order, on the host or on a CUDA GPU, is lent to the library. Any other target is
staged: the library reads a window of its values into host memory, and the target's own framework
copies them from there.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .. import _overlap
from .._errors import InvalidError, UnsupportedError
from .._native import Plan
from .._values import arrays, cards, windows

_MOST_IN_FLIGHT = 64 << 20
_LARGEST_COPY = 8 << 20
"""A copy into a view with gaps first takes as much memory on the view's device. Other targets get
a whole window at once, since a lazy device rebuilds the whole tensor for each copy."""


def is_dense(tensor: Any) -> bool:
    """Whether a blob can fill it."""
    if isinstance(tensor, np.ndarray):
        return type(tensor) in (np.ndarray, np.memmap) and arrays.ours(tensor.dtype) is not None
    if cards.is_other_array(tensor):
        return True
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
        self.has_gaps = True

    def _allocate(self, count: int) -> object:
        self._window = np.empty(count, self._values.dtype.newbyteorder("="))
        return arrays.memory(self._window)

    def _copy(self, to: Any, values: Any) -> None:
        to[...] = values

    def stage(self, start: int, stop: int, with_values: bool) -> object:
        self._first = start // self._values.itemsize
        memory = self._allocate((stop - start) // self._values.itemsize)
        for box, staged in self._parts() if with_values else ():
            self._copy(staged, box)
        return memory

    def _parts(self) -> Iterator[tuple[Any, Any]]:
        """Pairs the target's boxes with their places in the window."""
        if not self.has_gaps:
            yield from windows.parts(self._values, self._first, self._window)
            return
        count = _LARGEST_COPY // self._values.itemsize
        for start in range(0, len(self._window), count):
            piece = self._window[start : start + count]
            yield from windows.parts(self._values, self._first + start, piece)

    def transfer(self) -> None:
        for box, staged in self._parts():
            self._copy(box, staged)
        self._window = None


class _StagedCupyArray(_StagedArray):
    def _copy(self, to: Any, values: Any) -> None:
        with self._values.device:
            to[...] = (
                values.get() if isinstance(to, np.ndarray) else sys.modules["cupy"].asarray(values)
            )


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

    def transfer(self) -> None:
        import torch

        size, device = self._window.nbytes, self._values.device
        super().transfer()
        if self._is_pinned:
            module: Any = torch.get_device_module(device)
            self.in_flight.append((module.current_stream(device).record_event(), size))
            while sum(size for _, size in self.in_flight) > _MOST_IN_FLIGHT:
                self.in_flight.popleft()[0].synchronize()


class Describer:
    """Describes the targets of one load to the library, and orders that load among their work."""

    def __init__(self) -> None:
        self._loans = cards.Loans()
        self._numbers: dict[object, int] = {}
        """A number for each view of memory, and for each device."""

        self._after_run: list[Callable[[], object]] = []
        self._in_flight: deque[tuple[Any, int]] = deque()

    def _number(self, key: object) -> int:
        return self._numbers.setdefault(key, len(self._numbers) + 1)

    def of(self, name: str, tensor: Any) -> object:
        """For a dense array or tensor."""
        if cards.is_other_array(tensor):
            return self._of_another_library(name, tensor)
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

    def _of_another_library(self, name: str, array: Any) -> object:
        if capsule := self._loans.capsule(array):
            return capsule
        if not cards.is_of_cupy(array):
            raise UnsupportedError(f"{name!r} cannot be lent as it lies; load a contiguous array")
        view = self._number((array.data.ptr, array.shape, array.strides, array.dtype))
        return _StagedCupyArray(array, arrays.ours(array.dtype), list(array.shape), view)

    def _of_tensor(self, name: str, tensor: Any) -> object:
        import torch

        from .._values import tensors

        tensors.expect_memory(tensor)
        if tensors.can_lend(tensor, self._loans):
            if not tensor.is_inference():
                self._after_run.append(lambda: torch.autograd.graph.increment_version(tensor))
            return tensors.capsule(tensor)
        # It is not detached, since a copy into a lazy tensor might then miss the original.
        view = self._number(tensors.view_key(tensor))
        staged = _StagedTensor(tensor, tensors.ours(tensor.dtype), tensors.blob_shape(tensor), view)
        staged.in_flight = self._in_flight
        staged.has_gaps = not tensor.is_contiguous()
        if tensors.lies_in_order(tensor) and tensors.has_address(tensor):
            device = 0 if tensor.is_cpu else self._number(tensor.device)
            staged.address = (device, tensor.data_ptr())
        return staged

    def before_filling(self) -> None:
        # A save with `overlap` may not have read the targets yet.
        _overlap.wait_for_downloads()
        self._loans.order()

    def after_filling(self) -> None:
        while self._in_flight:
            self._in_flight.popleft()[0].synchronize()
        while self._after_run:
            self._after_run.pop()()


class Targets(Describer):
    """One plan's targets. A tensor on the meta device gets memory on `device`, or the CPU."""

    def __init__(self, plan: Plan, device: Any) -> None:
        super().__init__()
        self._plan, self._device = plan, device
        self._for_meta: dict[int, Any] = {}
        self.has_written = False

    def _of_tensor(self, name: str, tensor: Any) -> object:
        return super()._of_tensor(
            name, self._memory_for(name, tensor) if tensor.is_meta else tensor
        )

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
        self.before_filling()
        self.has_written = True
        self._plan.run()
        self.after_filling()
