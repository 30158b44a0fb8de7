"""Moving blobs into tensors and arrays that exist, in bounded memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from .. import _native
from .._errors import InvalidError, MismatchError, UnsupportedError
from .._native import Buffer
from .._values import arrays, windows
from .._values.dtypes import PACKED
from .._values.windows import WINDOW_BYTES, Array, Bounds

_CHUNK_BYTES = 1 << 20


class Target(Protocol):
    """Somewhere to load into."""

    dtype: str | None
    shape: list[int]
    view: object
    """The same for targets that are the same view of the same memory."""

    def memory(self) -> object | None:
        """Its own memory, if its bytes are its values, in order, on the host."""

    def stage(self, source: Buffer) -> tuple[object, Any]:
        """Memory for one box of the source, as the native code and as `take` want it."""

    def give(self, staged: Any, bounds: Bounds) -> None:
        """Copies a box of its present values there."""

    def take(self, staged: Any, bounds: Bounds) -> None: ...

    def finish(self) -> None: ...


class ArrayTarget:
    def __init__(self, name: str, array: Array) -> None:
        if not array.flags.writeable:
            raise InvalidError(f"{name!r}: the array is read-only")
        self._array = array
        self.dtype, self.shape = arrays.ours(array.dtype), list(array.shape)
        self.view: object = (array.ctypes.data, array.shape, array.strides, array.dtype)

    def memory(self) -> object | None:
        return arrays.memory(self._array) if arrays.is_plain(self._array) else None

    def stage(self, source: Buffer) -> tuple[object, Any]:
        staged = np.empty(source.shape, arrays.dtype_of(source))
        return arrays.memory(staged), staged

    def give(self, staged: Any, bounds: Bounds) -> None:
        staged[...] = windows.part(self._array, bounds)

    def take(self, staged: Any, bounds: Bounds) -> None:
        windows.part(self._array, bounds)[...] = staged

    def finish(self) -> None:
        pass


@dataclass
class _Pair:
    name: str
    source: Buffer
    target: Target

    def windows(self) -> Iterator[Bounds]:
        count = math.prod(self.source.shape)
        # A box of packed values might start inside a byte.
        is_cut = self.source.size > WINDOW_BYTES and self.source.dtype != PACKED
        step = WINDOW_BYTES * count // self.source.size if is_cut else max(count, 1)
        if is_cut:
            # Where it can, a window is whole rows and whole chunks, so that no chunk is read twice.
            grain = math.lcm(
                count // self.source.shape[0], _CHUNK_BYTES * count // self.source.size
            )
            step = step // grain * grain or step
        for start in range(0, count, step):
            yield from windows.boxes(self.source.shape, start, min(start + step, count))


class Transfer:
    """Checks pairs as they are added, and moves them when it is run."""

    def __init__(self, *, cast: bool, refreshes: bool = False) -> None:
        self._cast = cast
        self._refreshes = refreshes
        self._pairs: list[_Pair] = []
        self._first: dict[object, _Pair] = {}

    def __contains__(self, view: object) -> bool:
        return view in self._first

    def add(self, name: str, source: Buffer, target: Target) -> None:
        if target.dtype is None:
            raise UnsupportedError(f"{name!r}: no blob has the type of its target")
        if source.shape != target.shape:
            raise MismatchError(
                f"{name!r} has the shape {target.shape}, and was saved as {source.shape}"
            )
        if source.dtype != target.dtype and (
            not self._cast or PACKED in (source.dtype, target.dtype)
        ):
            remedy = "" if self._cast else "; pass cast=True to convert it"
            raise MismatchError(
                f"{name!r} is {target.dtype}, and was saved as {source.dtype}{remedy}"
            )
        pair = _Pair(name, source, target)
        first = self._first.setdefault(target.view, pair)
        if first is pair:
            self._pairs.append(pair)
        elif first.source.storage != source.storage and not first.source.has_the_values_of(source):
            raise MismatchError(
                f"{name!r}: its target is tied to that of {first.name!r}, whose saved values differ"
            )

    def run(self) -> None:
        pairs, self._pairs = self._pairs, []
        own = [
            pair.target.memory() if pair.source.dtype == pair.target.dtype else None
            for pair in pairs
        ]
        direct = zip(pairs, own, strict=True)
        _native.fill(
            [(pair.name, pair.source, memory) for pair, memory in direct if memory is not None]
        )
        batch: list[tuple[_Pair, Buffer, Bounds]] = []
        size = 0
        for pair in (pair for pair, memory in zip(pairs, own, strict=True) if memory is None):
            for bounds in pair.windows():
                batch.append((pair, pair.source.slice(bounds) if bounds else pair.source, bounds))
                size += batch[-1][1].size
                if size >= WINDOW_BYTES:
                    self._through_staging(batch)
                    batch, size = [], 0
        self._through_staging(batch)
        for pair in pairs:
            pair.target.finish()

    def _through_staging(self, batch: list[tuple[_Pair, Buffer, Bounds]]) -> None:
        """An accelerator takes this batch while the next one is read."""
        staged = [(pair, box, bounds, *pair.target.stage(box)) for pair, box, bounds in batch]
        for pair, _, bounds, _, values in staged:
            if self._refreshes and pair.source.dtype == pair.target.dtype:
                pair.target.give(values, bounds)
        _native.fill([(pair.name, box, memory) for pair, box, _, memory, _ in staged])
        for pair, _, bounds, _, values in staged:
            pair.target.take(values, bounds)
