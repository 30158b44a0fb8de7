"""The hook that the native code calls for each object that it cannot store as it is."""

import sys
from collections.abc import Callable
from typing import Any

from ._native import Tagged
from ._types import ENCODERS, Classes, Encoders, PerRank, full_name
from ._values import arrays, cards, classes, standard
from ._values.windows import Views


def is_a(obj: Any, module: str, name: str) -> bool:
    """`isinstance` that imports nothing. A module that is not imported can have no objects."""
    return module in sys.modules and isinstance(obj, getattr(sys.modules[module], name))


def is_stateful(obj: Any) -> bool:
    """Whether the object is saved through its `state_dict`."""
    return not isinstance(obj, type) and callable(getattr(type(obj), "state_dict", None))


class Encoder:
    """Converts the objects of one save to values that the library can store.

    With `is_part`, the save is one rank's part of a step, so it may hold shards and `PerRank`
    values. `steady` has the addresses of the GPU tensors whose download may overlap with training.
    """

    def __init__(self, *, is_part: bool = False, steady: frozenset[int] = frozenset()) -> None:
        self._is_part = is_part
        self._encoders: Encoders = standard.ENCODERS | ENCODERS
        if is_part:
            self._encoders[PerRank] = lambda marked: Tagged("parablob.own", marked.value)
        self._views = Views(cards.Loans(steady))
        self._classes = Classes()

    def __call__(self, obj: Any) -> Any:
        if self._is_part and is_a(obj, "torch", "Tensor"):
            from ._values import shards

            if shards.is_sharded(obj):
                return shards.encode(obj)
        encode = self._encoders.get(type(obj))
        if encode is None:
            encode = self._encoders[type(obj)] = self._choose(obj)
        return encode(obj)

    def finish(self) -> None:
        """The native code calls this after the last object, and before it reads any tensor."""
        self._views.loans.order()

    def _choose(self, obj: Any) -> Callable[[Any], Any]:
        cls = type(obj)
        if encode := arrays.encoder(cls, self._views):
            return encode
        if "torch" in sys.modules:
            from ._values import torch_types

            if encode := torch_types.encoder(cls, self._views):
                return encode
        if cards.is_other_array(obj):
            return lambda array: arrays.of_another_library(array, self._views)
        if is_stateful(obj):
            return lambda each: each.state_dict()
        if "jax" in sys.modules:
            from ._values import jax_types

            if encode := jax_types.encoder(obj, self._views):
                return encode
        if encode := classes.encoder(cls, self._classes):
            return encode
        if any(full_name(base).endswith(".dataloader.DataLoader") for base in cls.__mro__):
            raise TypeError("a DataLoader has no state to save; wrap it in parablob.Resumable")
        raise TypeError(
            f"{full_name(cls)} cannot be saved; leave it out, give it a state_dict, "
            "or see parablob.register"
        )
