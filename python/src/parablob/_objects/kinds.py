"""Finding the children of a live object, and giving it a saved value without replacing it."""

import collections
import contextlib
import io
import random
import sys
import types
from argparse import Namespace
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, MutableSet
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._decode import Decoder
from .._encode import Encoder, is_a
from .._native import Tagged
from .._types import ENCODERS
from .._values import cards, classes

SCALARS = (type(None), bool, int, float, str, bytes)
COLLECTIONS = (MutableMapping, MutableSequence, MutableSet)
_NAMESPACES = (types.SimpleNamespace, Namespace)
_IMMUTABLE_TYPE = 1 << 8
"""The flag of the classes that C defines, whose objects hold more than their attributes."""


@dataclass
class Parts:
    """A container's children, under the keys that a save gives them."""

    children: dict[Any, Any]
    is_list: bool
    rebuild: Callable[[Any], Any]
    """Makes a container of this class from a dict or a list of other children."""

    is_fixed: bool = False
    """Whether the container can be rebuilt only with these very keys."""

    are_its_own: bool = True
    """Whether restoring the children restores the container. It does not if they are copies."""


def is_tensor(obj: Any) -> bool:
    return isinstance(obj, np.ndarray) or is_a(obj, "torch", "Tensor") or cards.is_other_array(obj)


def is_generator(obj: Any) -> bool:
    of_numpy = np.random.RandomState | np.random.Generator | np.random.BitGenerator
    return isinstance(obj, random.Random | of_numpy) or is_a(obj, "torch", "Generator")


def _listed(items: Any, rebuild: Callable[[Any], Any]) -> Parts:
    is_list = not isinstance(items, dict)
    return Parts(dict(enumerate(items) if is_list else items), is_list, rebuild)


def parts_of(obj: Any, encoder: Encoder, decoder: Decoder) -> tuple[Parts | None, str | None]:
    """The object's children, or None if it is no container, and the tag that it is saved under."""
    if type(obj) in (dict, list, tuple):
        return _listed(obj, type(obj)), None
    parts, tag = _described(obj, encoder, decoder)
    # The object is described a second time, to see whether it shows the same children or copies.
    if parts is not None and (again := _described(obj, encoder, decoder)[0]) is not None:
        pairs = zip(parts.children.values(), again.children.values(), strict=False)
        are_kept = all(first is second or type(first) in SCALARS for first, second in pairs)
        has_decoder = type(obj) in ENCODERS or classes.own_method(type(obj), "__setstate__")
        parts.are_its_own = are_kept and not has_decoder
    return parts, tag


def _described(obj: Any, encoder: Encoder, decoder: Decoder) -> tuple[Parts | None, str | None]:
    described = obj if isinstance(obj, Tagged) else encoder(obj)
    if not isinstance(described, Tagged):
        return None, None
    tag, inner = described.tag, described.value
    if "jax" in sys.modules and type(obj) not in ENCODERS and tag.startswith("parablob."):
        from .._values import jax_types

        if jax_types.is_node(obj):
            return Parts(inner, False, lambda new: jax_types.rebuilt(obj, new), True), tag
    sequences = (list, tuple, collections.deque, collections.UserList)
    holds_objects = isinstance(obj, (Mapping, Tagged, *sequences, *_NAMESPACES))
    holds_objects |= tag.startswith("parablob.object:") or type(obj) in ENCODERS
    if holds_objects and type(inner) in (dict, list, tuple) and tag != "torch.Size":
        return _listed(inner, lambda new: decoder(tag, type(inner)(new))), tag
    return None, tag


def is_mutable(obj: Any, tag: str | None) -> bool:
    """Whether `assign` can give the object another value. If not, a restore replaces it."""
    cls = type(obj)
    if isinstance(obj, (*COLLECTIONS, *_NAMESPACES, io.BytesIO, io.StringIO)) or is_generator(obj):
        return True
    is_record = cls in ENCODERS or (tag or "").startswith("parablob.object:")
    is_frozen = (
        getattr(getattr(cls, "__dataclass_params__", None), "frozen", False)
        or getattr(cls, "model_config", {}).get("frozen")
        or cls.__setattr__.__name__ == "_frozen_setattrs"
    )
    is_all_attributes = not any(base.__flags__ & _IMMUTABLE_TYPE for base in cls.__mro__[:-1])
    return is_record and is_all_attributes and not (is_frozen or classes.is_enum(cls))


def is_alike(obj: Any, new: Any) -> bool:
    """Whether `assign` can give a mutable object this value."""
    return type(obj) is type(new) or any(
        isinstance(obj, kind) and isinstance(new, kind) for kind in (MutableMapping, list, set)
    )


def _is_same(old: Any, new: Any) -> bool:
    """Whether a write can be skipped. Some configs forbid writes, even of the same value."""
    if old is new:
        return True
    # `repr` tells 0.0 from -0.0, and makes a NaN equal to itself.
    return type(old) is type(new) and type(old) in SCALARS and repr(old) == repr(new)


def _assign_items(obj: Any, new: Any) -> None:
    if isinstance(obj, MutableMapping):
        if list(obj) != list(new):
            obj.clear()
        for key, value in list(new.items()):
            if key not in obj or not _is_same(obj[key], value):
                obj[key] = value
    elif len(obj) != len(new) or isinstance(obj, MutableSet) or not all(map(_is_same, obj, new)):
        items = list(new)
        while obj:
            obj.pop()
        if isinstance(obj, set):
            obj.update(items)
        else:
            obj.extend(items)


def assign(obj: Any, new: Any) -> None:
    """Gives `obj` the value of `new`, in place."""
    if isinstance(obj, random.Random):
        obj.setstate(new.getstate())
    elif isinstance(obj, np.random.RandomState):
        obj.set_state(new.get_state(legacy=False))
    elif isinstance(obj, np.random.Generator | np.random.BitGenerator):
        bits: list[Any] = [getattr(each, "bit_generator", each) for each in (obj, new)]
        # Setting `state` would miss the seed sequence, which counts the generators spawned so far.
        bits[0].__setstate__(bits[1].__getstate__())
    elif is_generator(obj):
        obj.set_state(new.get_state())
    elif isinstance(obj, io.BytesIO | io.StringIO):
        obj.__setstate__(new.__getstate__())  # type: ignore[union-attr]
    elif isinstance(obj, collections.ChainMap):
        obj.maps[:] = new.maps
    else:
        if isinstance(obj, COLLECTIONS):
            _assign_items(obj, new)
        # Any other collection keeps its items in its attributes.
        if isinstance(obj, dict | list | set) or not isinstance(obj, COLLECTIONS):
            _assign_attributes(obj, new)


def _assign_attributes(obj: Any, new: Any) -> None:
    attributes = classes.attributes_of(new)
    # A class that chooses what it saves keeps the attributes that it leaves out.
    if not (type(obj) in ENCODERS or classes.own_method(type(obj), "__getstate__")):
        for name in classes.attributes_of(obj).keys() - attributes.keys():
            with contextlib.suppress(AttributeError):
                object.__delattr__(obj, name)
    classes.set_attributes(obj, attributes)
