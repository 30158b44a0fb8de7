"""The new tensors that an object's `load_state_dict` is given in the place of its own.

It cannot be given its own, filled: it may clear them before it copies, or share them with objects
that are not being restored. But one that keeps what it is given would let go of tensors that the
caller still holds. So those are filled afterwards, and given to it in a second call.
"""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._values.cards import is_other_array
from .kinds import is_tensor


def _tensors_in(value: Any, depth: int = 32) -> Iterator[int]:
    if is_tensor(value):
        yield id(value)
    elif isinstance(value, dict | list | tuple) and depth:
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(each, depth - 1)


def _has_memory_to_itself(tensor: Any) -> bool:
    if isinstance(tensor, np.ndarray):
        # A loaded array has a base too, which is no array.
        return bool(tensor.flags.writeable) and not isinstance(tensor.base, np.ndarray)
    if tensor.is_meta or tensor.is_inference() or tensor._base is not None:
        return False
    # The storage is counted once for the tensor, and once for this call's own handle.
    storage = tensor.untyped_storage()
    return bool(sys.modules["torch"]._C._storage_Use_Count(storage._cdata) <= 2)


class StandIns:
    """Those of one object."""

    def __init__(self) -> None:
        self._pairs: dict[int, list[Any]] = {}
        """By its id: the object's own tensor, and what the object is given for it."""

    @staticmethod
    def can_stand_in_for(tensor: Any) -> bool:
        """A parameter is filled in place, and so is an array such as CuPy's."""
        return not (getattr(tensor, "requires_grad", False) or is_other_array(tensor))

    def given_for(self, tensor: Any) -> Any:
        if id(tensor) not in self._pairs:
            library = np if isinstance(tensor, np.ndarray) else sys.modules["torch"]
            self._pairs[id(tensor)] = [tensor, library.empty_like(tensor)]
        return self._pairs[id(tensor)][1]

    def take_back(self, obj: Any) -> bool:
        """After the first call. Gives whether a second is needed."""
        if not self._pairs:
            return False
        shown = set(_tensors_in(obj.state_dict()))
        still_held = set(_tensors_in(getattr(obj, "__dict__", {})))
        kept = [
            pair
            for key, pair in self._pairs.items()
            if id(pair[1]) in shown and key not in still_held and _has_memory_to_itself(pair[0])
        ]
        for pair in kept:
            pair[0][...] = pair[1]
            pair[1] = pair[0]
        return bool(kept)
