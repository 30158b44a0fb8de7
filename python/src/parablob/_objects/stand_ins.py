"""The new tensors that an object's `load_state_dict` is given in the place of its own.

We cannot fill the object's own tensors and pass those, since it may clear them before it copies, or
share them with objects that are not being restored. So it gets *stand-ins*. An object that keeps
what it is given has then dropped its old tensors, to which the program may still refer. In that
case the old tensors are filled too, and given back to the object in a second call.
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
        # A view's base is another array. An array that parablob loaded has a base that is not.
        return bool(tensor.flags.writeable) and not isinstance(tensor.base, np.ndarray)
    if tensor.is_meta or tensor.is_inference() or tensor._base is not None:
        return False
    # The storage is counted once for the tensor, and once for this call's own handle.
    storage = tensor.untyped_storage()
    return bool(sys.modules["torch"]._C._storage_Use_Count(storage._cdata) <= 2)


class StandIns:
    """The stand-ins for one object's tensors."""

    def __init__(self) -> None:
        self._pairs: dict[int, list[Any]] = {}
        """By a tensor's id: that tensor, and the one that the object is given in its place."""

    @staticmethod
    def can_stand_in_for(tensor: Any) -> bool:
        """Parameters, and arrays such as CuPy's, get no stand-in, and are filled in place."""
        return not (getattr(tensor, "requires_grad", False) or is_other_array(tensor))

    def given_for(self, tensor: Any) -> Any:
        if id(tensor) not in self._pairs:
            library = np if isinstance(tensor, np.ndarray) else sys.modules["torch"]
            self._pairs[id(tensor)] = [tensor, library.empty_like(tensor)]
        return self._pairs[id(tensor)][1]

    def take_back(self, obj: Any) -> bool:
        """Call this after the first `load_state_dict`. It returns whether a second is needed.

        For each stand-in that the object has kept, the old tensor is filled, and is what
        `given_for` returns from then on.
        """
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
