"""Lending arrays that are on a CUDA GPU to the library, through DLPack.

The library reads and writes them on a stream of its own. That stream must first wait for the work
that their framework has queued, even for a load: memory from a caching allocator may still be in
use by the tensor that had it before.
"""

import contextlib
import sys
from typing import Any

from .. import _native
from .._errors import Error, InvalidError, OutOfMemoryError, warn

_DLPACK_CUDA = 2

_STREAMS: dict[int, int | None] = {}
"""For each GPU, the library's stream, or None if the GPU has failed its first-use check."""


def ordinal_of(tensor: Any) -> int | None:
    """That of a torch tensor's CUDA GPU. ROCm's devices are also called cuda."""
    is_cuda = tensor.is_cuda and sys.modules["torch"].version.hip is None
    return tensor.get_device() if is_cuda else None


def ordinals_in_use() -> list[int]:
    """The GPUs on which this process has a context. Waiting for any other would give it one."""
    torch = sys.modules["torch"]
    return list(filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))


def is_lent_from(ordinal: int) -> bool:
    return _STREAMS.get(ordinal) is not None


def current_stream(ordinal: int) -> Any:
    return sys.modules["torch"].cuda.current_stream(ordinal)


def is_capturing() -> bool:
    cuda = sys.modules["torch"].cuda
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())


def _expect_no_capture() -> None:
    if is_capturing():
        raise InvalidError("tensors cannot be saved or loaded while a CUDA graph is captured")


class Loans:
    """The arrays that one save or load borrows, and the work that it must wait for."""

    def __init__(self, steady: frozenset[int] = frozenset()) -> None:
        self.steady = steady
        """The addresses of the tensors that a save with `overlap` may download later."""

        self._full: set[int] = set()
        self._of_torch: set[int] = set()
        self._has_pinned = False

    def _stream(self, ordinal: int) -> int | None:
        if ordinal not in _STREAMS and ordinal not in self._full:
            try:
                _STREAMS[ordinal] = _native.transfer_stream(ordinal)
            except Error as cause:
                # A card that is too full for the check now may have room at the next save.
                if isinstance(cause, OutOfMemoryError):
                    self._full.add(ordinal)
                else:
                    _STREAMS[ordinal] = None
                warn("Slow", f"{cause}; its tensors go through their framework's own copies")
        return _STREAMS.get(ordinal)

    def takes(self, tensor: Any) -> bool:
        """Whether a torch tensor that lies in order is on a GPU that the library can use."""
        ordinal = ordinal_of(tensor)
        if ordinal is None or not tensor.numel():
            return False
        if ordinal not in self._of_torch:
            _expect_no_capture()
            if self._stream(ordinal) is None:
                return False
            self._of_torch.add(ordinal)
        return True

    def note_host_tensor(self, tensor: Any) -> None:
        """A copy to or from pinned memory may be queued, as an offloading optimizer's are."""
        if not self._has_pinned and sys.modules["torch"].cuda.is_initialized():
            self._has_pinned = tensor.is_pinned()

    def capsule(self, array: Any) -> object | None:
        """For any other library's array, if it can be lent. Its library orders the stream."""
        if not is_on_a_card(array) or 0 in array.shape:
            return None
        stream = self._stream(array.__dlpack_device__()[1])
        if stream is None:
            return None
        try:
            # CuPy exports only from its current device.
            with array.device if is_of_cupy(array) else contextlib.nullcontext():
                capsule: object = array.__dlpack__(stream=stream)
        except (BufferError, RuntimeError, TypeError):
            # DLPack has no code for some types.
            return None
        return capsule if _native.can_borrow(capsule) else None

    def order(self) -> None:
        """Call this after the last work on the arrays is queued, and before they are used."""
        if self._has_pinned:
            _expect_no_capture()
        for ordinal in self._of_torch:
            _native.follow_stream(ordinal, current_stream(ordinal).cuda_stream)
        for ordinal in ordinals_in_use() if self._has_pinned else ():
            current_stream(ordinal).synchronize()


def is_of_cupy(obj: Any) -> bool:
    return "cupy" in sys.modules and isinstance(obj, sys.modules["cupy"].ndarray)


def is_on_a_card(obj: Any) -> bool:
    """Whether DLPack says that it is an array on one CUDA GPU."""
    if not hasattr(type(obj), "__dlpack_device__"):
        return False
    try:
        return bool(obj.__dlpack_device__()[0] == _DLPACK_CUDA)
    except BufferError:
        # JAX says so of an array that lies on several devices.
        return False


def is_other_array(obj: Any) -> bool:
    """Whether it is on a CUDA GPU and is neither torch's nor JAX's, as CuPy's arrays are."""
    if not hasattr(type(obj), "__dlpack_device__"):
        return False
    known = (("torch", "Tensor"), ("jax", "Array"), ("numpy", "ndarray"))
    classes = [
        getattr(sys.modules[module], name) for module, name in known if module in sys.modules
    ]
    return not isinstance(obj, tuple(classes)) and is_on_a_card(obj)
