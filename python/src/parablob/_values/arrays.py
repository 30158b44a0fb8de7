"""NumPy's and ml_dtypes' types."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib import format as npy

from .._errors import UnsupportedError
from .._native import Buffer, Memory, Tagged
from .._types import Decoders
from . import cards
from .dtypes import BEYOND_NUMPY, OURS, PLAIN
from .windows import Array, Views, capsule, from_view

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def ours(dtype: np.dtype[Any]) -> str | None:
    """Our name for the type, if a blob can have it."""
    return OURS.get(dtype.name)


def is_plain(array: Array) -> bool:
    return array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative


def memory(array: Array) -> Memory:
    """Lends a plain array's memory. ml_dtypes' types go as integers, as DLPack lacks them here."""
    name = ours(array.dtype)
    known = array.view(f"u{array.itemsize}") if name in BEYOND_NUMPY else array
    return Memory(capsule(known), None, name)


def blob(array: Array, views: Views) -> object:
    if is_plain(array):
        return memory(array)
    size, name = array.itemsize, OURS[array.dtype.name]
    is_odd = array.flags.c_contiguous or any(step < 0 or step % size for step in array.strides)
    strides = None if is_odd else [step // size for step in array.strides]
    read = from_view(array.view(f"u{size}") if name in BEYOND_NUMPY else array)
    key = (array.ctypes.data, array.shape, array.strides, array.dtype)
    return views.once(key, array, lambda: Buffer.computed(name, array.shape, strides, read))


def of_another_library(array: Any, views: Views) -> object:
    """Encodes a GPU array that is neither torch's nor JAX's, such as CuPy's."""
    if capsule := views.loans.capsule(array):
        return capsule
    name = ours(array.dtype) if cards.is_of_cupy(array) else None
    if name is None:
        raise TypeError(
            "the array cannot be lent as it lies; save a contiguous copy, or a host one"
        )
    # The library's threads have streams of their own, which do not wait for this one.
    with array.device:
        sys.modules["cupy"].cuda.get_current_stream().synchronize()
    read = views.from_devices.reader(array, array.itemsize, lambda box: box.get())
    return views.once(id(array), array, lambda: Buffer.computed(name, array.shape, None, read))


def _description(dtype: np.dtype[Any]) -> Any:
    if dtype.type.__module__ == "ml_dtypes":
        return f"ml_dtypes.{dtype.name}"
    if dtype.kind == "T":
        return {
            name: getattr(dtype, name) for name in ("na_object", "coerce") if hasattr(dtype, name)
        }
    if dtype.subdtype:
        return (_description(dtype.base), dtype.shape)
    description = npy.dtype_to_descr(dtype)
    if described(description) != dtype:
        raise TypeError(f"the type {dtype} has no description that NumPy can read back")
    return description


def _extended(name: str) -> np.dtype[Any]:
    if importlib.util.find_spec("ml_dtypes") is None:
        raise UnsupportedError(f"NumPy has no type for {name}; install ml_dtypes, or use torch")
    scalar = vars(importlib.import_module("ml_dtypes"))[name]
    if not issubclass(scalar, np.generic):
        raise TypeError(f"{name} is not a type")
    dtype: np.dtype[Any] = np.dtype(scalar)
    return dtype


def described(description: Any) -> np.dtype[Any]:
    if isinstance(description, dict):
        return np.dtypes.StringDType(**description)
    if isinstance(description, str) and description.startswith("ml_dtypes."):
        return _extended(description.removeprefix("ml_dtypes."))
    return npy.descr_to_dtype(description)


def _array(array: Array, views: Views) -> Tagged:
    if name := ours(array.dtype):
        return Tagged("numpy.ndarray" if name in PLAIN else "numpy.ml_dtypes", blob(array, views))
    form = {"dtype": array.dtype, "shape": list(array.shape)}
    if array.dtype.hasobject:
        return Tagged("numpy.objects", {**form, "items": array.ravel().tolist()})
    data = np.frombuffer(np.ascontiguousarray(array).tobytes(), np.uint8)
    return Tagged("numpy.raw", {**form, "bytes": Tagged("numpy.bytes", memory(data))})


def from_bytes(dtype: np.dtype[Any], shape: Any, data: Any, order: Any = "C") -> Array:
    if dtype.hasobject or memoryview(data).nbytes != dtype.itemsize * np.prod(shape, dtype=object):
        raise ValueError("its bytes do not fit its type and shape")
    return np.ndarray(shape, dtype, bytearray(memoryview(data)), order=order)


def from_items(dtype: np.dtype[Any], shape: Any, items: list[Any]) -> Array:
    array = np.empty(len(items), dtype)
    for at, item in enumerate(items):
        array[at] = item
    return array.reshape(shape)


def _scalar(scalar: Any, views: Views) -> Tagged:
    if isinstance(scalar, np.str_):
        return Tagged("numpy.str_", str.__str__(scalar))
    if isinstance(scalar, np.bytes_):
        return Tagged("numpy.bytes_", bytes(memoryview(scalar)))
    array = np.asarray(scalar)
    if ours(array.dtype) in PLAIN:
        return Tagged("numpy.generic", blob(array, views))
    return Tagged("numpy.scalar", array)


def on_host(value: Any) -> Any:
    """Turns the tensors in a loaded value back into NumPy arrays, from any framework or device."""
    if isinstance(value, dict):
        return {key: on_host(item) for key, item in value.items()}
    if hasattr(value, "cpu"):
        return value.cpu().numpy()
    return np.asarray(value) if hasattr(value, "__array__") else value


def _state(state: Any) -> Any:
    """A generator's state, with no array in it for a framework or a cast to change."""
    if isinstance(state, dict):
        return {key: _state(item) for key, item in state.items()}
    return state.tolist() if isinstance(state, np.ndarray | np.generic) else state


def bit_generator(state: dict[str, Any], seed: Any = None) -> np.random.BitGenerator:
    name = state["bit_generator"]
    if name not in _BIT_GENERATORS:
        raise ValueError(f"NumPy has no generator {name!r}")
    generator: np.random.BitGenerator = getattr(np.random, name)(seed)
    generator.state = on_host(state)
    return generator


def random_state(state: dict[str, Any]) -> np.random.RandomState:
    result = np.random.RandomState(bit_generator(state))
    result.set_state(on_host(state))
    return result


def encoder(cls: type, views: Views) -> Callable[[Any], Any] | None:
    if cls in (np.ndarray, np.memmap):
        return lambda array: _array(array, views)
    if issubclass(cls, np.generic):
        return lambda scalar: _scalar(scalar, views)
    if issubclass(cls, np.dtype):
        return lambda dtype: Tagged("numpy.dtype", _description(dtype))
    if not cls.__module__.startswith("numpy"):
        return None
    if cls in (np.matrix, np.recarray):
        return lambda array: Tagged(f"numpy.{cls.__name__}", np.asarray(array))
    if cls is np.ma.MaskedArray:
        return lambda array: Tagged(
            "numpy.masked", {"data": array.data, "mask": array.mask, "fill_value": array.fill_value}
        )
    if cls.__name__ in _BIT_GENERATORS:
        return lambda bits: Tagged(
            "numpy.BitGenerator", {"state": _state(bits.state), "seed": bits.seed_seq}
        )
    others: dict[type, Callable[[Any], Any]] = {
        np.random.Generator: lambda generator: generator.bit_generator,
        np.random.RandomState: lambda generator: _state(generator.get_state(legacy=False)),
        np.random.SeedSequence: lambda seed: _state(seed.state),
    }
    return (
        (lambda obj: Tagged(f"numpy.{cls.__name__}", others[cls](obj))) if cls in others else None
    )


DECODERS: Decoders = {
    "numpy.dtype": described,
    "numpy.str_": lambda text: np.str_(str.__str__(text)),
    "numpy.bytes_": lambda data: np.bytes_(bytes(memoryview(data))),
    "numpy.scalar": lambda array: array[()],
    "numpy.raw": lambda form: from_bytes(form["dtype"], form["shape"], form["bytes"]),
    "numpy.objects": lambda form: from_items(form["dtype"], form["shape"], form["items"]),
    "numpy.matrix": lambda array: on_host(array).view(np.matrix),
    "numpy.recarray": lambda array: on_host(array).view(np.recarray),
    "numpy.masked": lambda parts: np.ma.MaskedArray(
        on_host(parts["data"]), on_host(parts["mask"]), fill_value=on_host(parts["fill_value"])
    ),
    "numpy.BitGenerator": lambda parts: bit_generator(parts["state"], parts["seed"]),
    "numpy.Generator": lambda bits: np.random.Generator(bits),
    "numpy.RandomState": random_state,
    "numpy.SeedSequence": lambda state: np.random.SeedSequence(**state),
}


def can_hold(buffer: Buffer) -> bool:
    is_extended = buffer.dtype in BEYOND_NUMPY and importlib.util.find_spec("ml_dtypes") is not None
    return buffer.dtype in PLAIN or is_extended


def dtype_of(buffer: Buffer) -> np.dtype[Any]:
    if buffer.dtype in PLAIN:
        return np.dtype(PLAIN[buffer.dtype])
    if buffer.dtype not in BEYOND_NUMPY:
        raise UnsupportedError(f"NumPy has no type for {buffer.dtype}; load it with torch")
    return _extended(BEYOND_NUMPY[buffer.dtype])


def _adopted(buffer: Buffer) -> Array:
    array = np.from_dlpack(buffer)
    if array.flags.writeable:
        return array
    # Before 2.2.5, NumPy marks whatever comes through DLPack as read-only.
    writable = {**array.__array_interface__, "data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=writable, owner=array))


def row_major(buffer: Buffer) -> Array:
    if buffer.dtype in PLAIN:
        return _adopted(buffer)
    dtype = dtype_of(buffer)
    return _adopted(buffer.viewed_as(f"u{8 * dtype.itemsize}")).view(dtype)


class ArrayMaker:
    """Gives arrays the order in memory that they were saved with. Tied ones are copied once."""

    def __init__(self) -> None:
        self._copies: dict[object, tuple[Any, Any]] = {}

    def __call__(self, buffer: Buffer) -> Any:
        array = row_major(buffer)
        strides = buffer.strides
        if strides is None:
            return array
        key = (array.ctypes.data, array.dtype, array.shape, tuple(strides))
        if key not in self._copies:
            outermost_first = np.argsort(strides)[::-1]
            laid_out = np.ascontiguousarray(array.transpose(outermost_first))
            self._copies[key] = (array, laid_out.transpose(np.argsort(outermost_first)))
        return self._copies[key][1]
