"""The hook that the native code calls for each object that is not of a built-in type."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ._native import Strided, Tagged
from ._types import ENCODERS, Encoders


def array_capsule(array: np.ndarray[Any, Any]) -> object:
    return array.__dlpack__(max_version=(1, 0))


class Encoder:
    """One save's hook. It remembers the copies that it made, so that tied views stay tied."""

    def __init__(self) -> None:
        self._encoders: Encoders = dict(ENCODERS)
        self._copies: dict[object, tuple[Any, Any]] = {}

    def __call__(self, obj: Any) -> Any:
        encode = self._encoders.get(type(obj))
        if encode is None:
            encode = self._encoders[type(obj)] = self._choose(type(obj))
        return encode(obj)

    def _choose(self, cls: type) -> Callable[[Any], Any]:
        if cls in (np.ndarray, np.memmap):
            return lambda array: Tagged("numpy.ndarray", self._array(array))
        if issubclass(cls, np.number | np.bool_):
            return lambda scalar: Tagged("numpy.generic", self._array(np.asarray(scalar)))
        # If torch has not been imported, the object cannot be one of its.
        if "torch" in sys.modules:
            from ._torch import encoders

            if encode := encoders(self._copy_once).get(cls):
                return encode
        remedy = "dcp" if hasattr(cls, "__create_write_items__") else "register"
        raise TypeError(
            f"{cls.__module__}.{cls.__qualname__} cannot be saved; see parablob.{remedy}"
        )

    def _copy_once(self, key: object, original: Any, copy: Callable[[], Any]) -> Any:
        if key not in self._copies:
            # The original is kept, so that no other gets its address.
            self._copies[key] = (original, copy())
        return self._copies[key][1]

    def _array(self, array: np.ndarray[Any, Any]) -> object:
        if array.dtype.kind not in "biufc" or array.dtype.char in "gG":
            raise TypeError(f"an array of {array.dtype} cannot be saved")
        if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
            return array_capsule(array)
        native = array.dtype.newbyteorder("=")
        key = (array.ctypes.data, array.shape, array.strides, array.dtype)
        values = array_capsule(self._copy_once(key, array, lambda: array.astype(native, order="C")))
        size = array.itemsize
        if array.flags.c_contiguous or any(stride < 0 or stride % size for stride in array.strides):
            return values
        return Strided(values, [stride // size for stride in array.strides])
