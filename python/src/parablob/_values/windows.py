"""Saving tensors that the library cannot read directly, since they are strided or on a device.

Their values are copied to the host a *window* at a time, which is a stretch of them in row-major
order. A window is copied as a few *boxes*, each of which is one slice of the tensor.
"""

import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._native import boxes
from .cards import Loans

Array = np.ndarray[Any, Any]
Read = Callable[[int, int], object]
"""Gives a capsule of the bytes from a start to an end. The library calls it on several threads."""

WINDOW_BYTES = 16 << 20


def capsule(array: Array) -> object:
    return array.__dlpack__(max_version=(1, 0))


def parts(values: Any, start: int, flat: Any) -> Iterator[tuple[Any, Any]]:
    """Pairs each box of the window that begins at `start` with its place in the buffer `flat`."""
    for bounds in boxes(values.shape, start, start + len(flat)):
        box = values[tuple(slice(*pair) for pair in bounds)] if bounds else values
        count = math.prod(box.shape)
        yield box, flat[:count].reshape(box.shape)
        flat = flat[count:]


def gather(values: Any, start: int, to: Array, fetch: Callable[[Any], Array] = np.asarray) -> Array:
    """Fills a flat array with the values from a row-major position on."""
    for box, place in parts(values, start, to):
        place[...] = fetch(box)
    return to


def from_view(array: Array) -> Read:
    size, native = array.itemsize, array.dtype.newbyteorder("=")

    def read(start: int, stop: int) -> object:
        return capsule(gather(array, start // size, np.empty((stop - start) // size, native)))

    return read


class DeviceWindows:
    """Reads tensors from devices on which each transfer is slow to start, or needs one thread.

    The library asks for small chunks, on several threads. This fetches large, aligned windows
    instead, one at a time, and keeps the last few to serve those chunks from.
    """

    _KEPT = 4

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._windows: dict[tuple[int, int], Array] = {}

    def reader(self, values: Any, itemsize: int, fetch: Callable[[Any], Array]) -> Read:
        """`fetch` gives a part of the values as an array of any type of their width."""
        total, raw = math.prod(values.shape) * itemsize, np.dtype(f"V{itemsize}")

        def window(start: int) -> Array:
            key = (id(values), start)
            with self._lock:
                if key not in self._windows:
                    if len(self._windows) == self._KEPT:
                        del self._windows[next(iter(self._windows))]
                    to = np.empty(min(WINDOW_BYTES, total - start) // itemsize, raw)
                    gather(values, start // itemsize, to, lambda box: fetch(box).view(raw))
                    self._windows[key] = to.view(np.uint8)
                return self._windows[key]

        def read(start: int, stop: int) -> object:
            starts = range(start - start % WINDOW_BYTES, stop, WINDOW_BYTES)
            parts = [window(at)[max(start - at, 0) : stop - at] for at in starts]
            return capsule(parts[0] if len(parts) == 1 else np.concatenate(parts))

        return read


class Views:
    """Remembers one save's windowed tensors, so that tied ones are saved only once."""

    def __init__(self, loans: Loans) -> None:
        self.loans = loans
        self.from_devices = DeviceWindows()
        self._made: dict[object, tuple[Any, Any]] = {}

    def once(self, key: object, original: Any, make: Callable[[], Any]) -> Any:
        if key not in self._made:
            # The original is kept, so that no other tensor gets its address.
            self._made[key] = (original, make())
        return self._made[key][1]
