"""The hook that the native code calls for each tensor and each tagged value."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from ._errors import DamagedError, Error, InvalidError, UnsupportedError
from ._native import Buffer, Tagged
from ._types import DECODERS, REGISTERED

Framework = Literal["torch", "numpy"]

_TORCH_TAGS = ("requires_grad", "torch.nn.Parameter", "torch.Size", "torch.dtype", "torch.device")


def _suits_numpy(buffer: Buffer) -> bool:
    return not buffer.dtype.startswith(("bf16", "f4", "f6_", "f8_"))


def _array(buffer: Buffer) -> Any:
    if not _suits_numpy(buffer):
        raise UnsupportedError(f"NumPy has no type for {buffer.dtype}; load it with torch")
    return np.from_dlpack(buffer)


class _ArrayMaker:
    """Gives arrays the order in memory that they were saved with. Tied ones are copied once."""

    def __init__(self) -> None:
        self._copies: dict[object, tuple[Any, Any]] = {}

    def __call__(self, buffer: Buffer) -> Any:
        array = _array(buffer)
        strides = buffer.strides
        if strides is None:
            return array
        key = (array.ctypes.data, array.dtype, array.shape, tuple(strides))
        if key not in self._copies:
            outermost_first = np.argsort(strides)[::-1]
            laid_out = np.ascontiguousarray(array.transpose(outermost_first))
            self._copies[key] = (array, laid_out.transpose(np.argsort(outermost_first)))
        return self._copies[key][1]


class Decoder:
    """With no framework, arrays stay arrays, and other tensors are torch's if it is there."""

    def __init__(self, framework: Framework | None, device: Any) -> None:
        if framework not in (None, "torch", "numpy"):
            raise InvalidError(f"the framework is 'torch' or 'numpy', not {framework!r}")
        if framework == "numpy" and device is not None and str(device) != "cpu":
            raise InvalidError(f"NumPy has no device {device!r}")
        self._framework, self._device = framework, device
        self._array = _ArrayMaker()

    @functools.cached_property
    def _uses_torch(self) -> bool:
        if self._framework is None:
            return self._device is not None or importlib.util.find_spec("torch") is not None
        return self._framework == "torch"

    @functools.cached_property
    def _tensor(self) -> Callable[[Buffer], Any]:
        if not self._uses_torch:
            return self._array
        from ._torch import tensor_maker

        return tensor_maker(self._device)

    def __call__(self, tag: str | None, value: Any) -> Any:
        if tag is None:
            return self._tensor(value)
        if isinstance(value, Buffer):
            # A cast may have given an array a type that only torch has.
            if tag in ("numpy.generic", "numpy.ndarray") and not _suits_numpy(value):
                return self._tensor(value)
            if tag == "numpy.generic":
                return _array(value)[()]
            if tag == "numpy.ndarray":
                return self._tensor(value) if self._framework == "torch" else self._array(value)
            value = self._tensor(value)
        if tag in REGISTERED:
            return DECODERS[tag](value)
        try:
            return self._built_in(tag, value)
        except Error:
            raise
        except (TypeError, ValueError, AttributeError, RuntimeError, OverflowError) as cause:
            raise DamagedError(f"a value tagged {tag!r} is not valid: {cause}") from cause

    def _built_in(self, tag: str, value: Any) -> Any:
        if tag in DECODERS:
            return DECODERS[tag](value)
        if tag in _TORCH_TAGS and self._uses_torch:
            from ._torch import decode

            return decode(tag, value)
        if tag in ("requires_grad", "torch.nn.Parameter"):
            return value
        return tuple(value) if tag == "torch.Size" else Tagged(tag, value)
