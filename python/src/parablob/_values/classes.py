"""Objects of the program's own classes: saved as data under the class's name, and rebuilt only if
that class is registered."""

import collections
import copyreg
import dataclasses
import enum
import functools
import inspect
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._errors import MismatchError
from .._native import Tagged
from .._types import Classes, full_name, stored_name
from .standard import fill_mapping, with_attributes

BASE = "__value__"
"""For an object whose class derives from a plain type, the key of its value as that type."""

_BASES: dict[type, Callable[[Any], Any]] = {
    str: str.__str__,
    int: int.__index__,
    float: float.__float__,
    complex: lambda number: complex(number.real, number.imag),
    bytes: lambda data: bytes(memoryview(data)),
    bytearray: bytearray,
    tuple: tuple,
    list: list,
    set: set,
    frozenset: frozenset,
    collections.deque: lambda items: collections.deque(items, items.maxlen),
    np.ndarray: np.asarray,
}


class Record(dict[Any, Any]):
    """A saved mapping whose class is not registered. Its entries can be read as attributes too."""

    __slots__ = ("__dict__", "_tag")
    _tag: str

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name not in self:
            raise AttributeError(f"the saved mapping has no {name!r}")
        return self[name]


def tagged(kind: str, cls: type, value: Any) -> Tagged:
    return Tagged(f"parablob.{kind}:{stored_name(cls)}", value)


def attributes_of(obj: Any) -> dict[str, Any]:
    found = dict(vars(obj)) if type(obj).__dictoffset__ else {}
    for cls in type(obj).__mro__:
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if isinstance(slot, types.MemberDescriptorType) and hasattr(obj, name):
                found[name] = getattr(obj, name)
    return found


def own_method(cls: type, name: str) -> Any:
    """The method, if the class's author wrote it, and not Python or `dataclass`. Else None."""
    method = getattr(cls, name, None)
    return method if inspect.isfunction(method) and method.__module__ != "dataclasses" else None


def _object(obj: Any) -> Tagged:
    get_state = own_method(type(obj), "__getstate__")
    return tagged("object", type(obj), get_state(obj) if get_state else attributes_of(obj))


def _registered_object(obj: Any) -> Tagged:
    rebuild, arguments, *_ = obj.__reduce_ex__(2)
    if rebuild is not vars(copyreg)["__newobj__"] or len(arguments) > 1:
        raise TypeError(
            f"{full_name(type(obj))} has more to it than attributes; "
            "give parablob.register an encode and a decode for it"
        )
    return _object(obj)


def subclass(obj: Any, base: Any, attributes: dict[str, Any]) -> Tagged:
    if attributes:
        return tagged("object", type(obj), {BASE: base, **attributes})
    return tagged("subclass", type(obj), base)


def _mapping(obj: Any) -> Tagged:
    entries = dict(obj.items())
    # A mapping that is no dict keeps its entries in its attributes, which would save them twice.
    attributes = attributes_of(obj) if isinstance(obj, dict) else {}
    if isinstance(obj, collections.defaultdict):
        attributes["default_factory"] = obj.default_factory
    own = {name: value for name, value in attributes.items() if entries.get(name, obj) is not value}
    kind = "mapping" if len(own) == len(attributes) else "keywords"
    return tagged(kind, type(obj), with_attributes(entries, own))


def _config(obj: Any) -> Tagged:
    """Encodes a config of OmegaConf's, with its references resolved where they can be."""
    omegaconf = sys.modules["omegaconf"]

    def item(key: Any) -> Any:
        try:
            return obj[key]
        except omegaconf.errors.OmegaConfBaseException:
            return omegaconf.OmegaConf.to_container(obj)[key]

    if isinstance(obj, Mapping):
        return tagged("mapping", type(obj), {key: item(key) for key in obj})
    return tagged("subclass", type(obj), [item(at) for at in range(len(obj))])


def _name(obj: Any) -> Tagged:
    is_bound = not isinstance(getattr(obj, "__self__", None), types.ModuleType | None)
    is_local = inspect.isfunction(obj) and "<" in obj.__qualname__
    if is_local or (is_bound and not isinstance(obj, type)):
        raise TypeError(
            f"{obj.__qualname__} is a lambda, a closure or a method, which no name stands for; "
            "leave it out, or use a function of a module"
        )
    return Tagged("class", stored_name(obj))


def _fields(cls: Any) -> tuple[str, ...] | None:
    """The fields of a named tuple's class, whether Python or C defines it. Else None."""
    if issubclass(cls, tuple) and hasattr(cls, "n_sequence_fields"):
        names = getattr(cls, "__match_args__", ())
        return names if len(names) == cls.n_sequence_fields else None
    return getattr(cls, "_fields", None) if issubclass(cls, tuple) else None


def _base_of(cls: type) -> type | None:
    return next((base for base in _BASES if issubclass(cls, base)), None)


def is_enum(cls: type) -> bool:
    """Whether the class is an enum. Those that pybind11 makes do not derive from `Enum`."""
    return issubclass(cls, enum.Enum) or ("__members__" in vars(cls) and hasattr(cls, "value"))


def encoder(cls: type, classes: Classes) -> Callable[[Any], Any] | None:
    if issubclass(
        cls, type | types.FunctionType | types.BuiltinFunctionType | types.MethodType | np.ufunc
    ):
        return _name
    if cls is Record:
        return lambda obj: Tagged(obj._tag, with_attributes(obj, vars(obj)))
    if is_enum(cls):
        kind = "subclass" if _base_of(cls) else "enum"
        return lambda member: tagged(kind, cls, member.value)
    if (fields := _fields(cls)) is not None:
        return lambda obj: tagged("namedtuple", cls, dict(zip(fields, obj, strict=True)))
    if full_name(cls) in ("omegaconf.dictconfig.DictConfig", "omegaconf.listconfig.ListConfig"):
        return _config
    if issubclass(cls, Mapping):
        return _mapping
    if base := _base_of(cls):
        return lambda obj: subclass(obj, _BASES[base](obj), attributes_of(obj))
    namespaces = (types.SimpleNamespace, sys.modules["argparse"].Namespace)
    is_record = dataclasses.is_dataclass(cls) or issubclass(cls, namespaces)
    # attrs and pydantic.
    if is_record or hasattr(cls, "__attrs_attrs__") or hasattr(cls, "__pydantic_fields__"):
        return _object
    return _registered_object if cls in classes else None


def _rebuilt_tuple(name: str, fields: dict[str, Any]) -> Any:
    return _stand_in(name, tuple(fields))(*fields.values())


@functools.cache
def _stand_in(name: str, fields: tuple[str, ...]) -> Any:
    """A class for a named tuple that is not registered. Saving it again keeps the stored name."""
    make: Any = collections.namedtuple
    cls = make("Saved", fields, rename=True)
    cls.__module__, _, cls.__qualname__ = name.rpartition(".")
    cls.__name__ = cls.__qualname__
    # Pickle would try to import the class by that name, so it is told how to make one instead.
    cls.__reduce__ = lambda obj: (_rebuilt_tuple, (name, dict(zip(fields, obj, strict=True))))
    return cls


def as_data(tag: str, value: Any) -> Any:
    """What an object loads as when its class is not registered."""
    kind, _, name = tag.partition(":")
    if kind == "parablob.namedtuple":
        return _rebuilt_tuple(name, value)
    if kind in ("parablob.mapping", "parablob.keywords"):
        record = fill_mapping(Record(), value)
        record._tag = tag
        return record
    return value if kind == "parablob.subclass" else Tagged(tag, value)


def from_base(cls: Any, value: Any) -> Any:
    if is_enum(cls) or (base := _base_of(cls)) is None:
        if (torch := sys.modules.get("torch")) and issubclass(cls, torch.Tensor):
            return torch.Tensor._make_subclass(cls, value, value.requires_grad)
        return cls(value)
    if base is np.ndarray:
        return np.asarray(value).view(cls)
    if base in (list, set, bytearray, collections.deque):
        obj = cls.__new__(cls)
        base.__init__(obj, value, *([value.maxlen] if base is collections.deque else []))
        return obj
    return base.__new__(cls, value)


def _with_defaults(cls: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Adds the defaults of the fields that a dataclass has gained since it was saved."""
    for field in dataclasses.fields(cls):
        if field.name in state or own_method(cls, "__getstate__"):
            continue
        if field.default_factory is not dataclasses.MISSING:
            state[field.name] = field.default_factory()
        elif field.default is not dataclasses.MISSING:
            state[field.name] = field.default
        elif field.init:
            raise ValueError(f"its field {field.name!r} was not saved")
    return state


def set_state(obj: Any, state: Any) -> Any:
    cls = type(obj)
    if own_method(cls, "__setstate__") or (
        isinstance(state, list) and hasattr(cls, "__setstate__")
    ):
        obj.__setstate__(state)
        return obj
    if isinstance(state, tuple):
        # Pickle gives an object with slots as a pair: its `__dict__`, and its slots.
        state = {**(state[0] or {}), **state[1]}
    state = dict(state or {})
    set_attributes(obj, _with_defaults(cls, state) if dataclasses.is_dataclass(cls) else state)
    return obj


def set_attributes(obj: Any, attributes: dict[str, Any]) -> None:
    """The reverse of `attributes_of`. No property and no `__setattr__` runs."""
    for name, value in attributes.items():
        if isinstance(getattr(type(obj), name, None), types.MemberDescriptorType):
            object.__setattr__(obj, name, value)
        else:
            vars(obj)[name] = value


def _rebuild(cls: Any, kind: str, value: Any) -> Any:
    if _fields(cls) is not None:
        return cls(value.values()) if hasattr(cls, "n_sequence_fields") else cls(**value)
    if kind == "parablob.keywords":
        record = fill_mapping(Record(), value)
        obj = cls(**record)
        vars(obj).update(vars(record))
        return obj
    if kind == "parablob.mapping":
        return fill_mapping(cls.__new__(cls), value) if issubclass(cls, dict) else cls(value)
    if kind in ("parablob.subclass", "parablob.enum"):
        return from_base(cls, value)
    if isinstance(value, dict) and BASE in value:
        obj = from_base(cls, value.pop(BASE))
        for name, attribute in value.items():
            object.__setattr__(obj, name, attribute)
        return obj
    return set_state(cls.__new__(cls), value)


def fitting(cls: type, rebuild: Callable[[], Any]) -> Any:
    """Calls `rebuild`. A failure is a mismatch and not damage, since the class may have changed."""
    try:
        return rebuild()
    except (TypeError, ValueError, KeyError, AttributeError) as cause:
        raise MismatchError(f"a saved {full_name(cls)} does not fit that class: {cause}") from cause


def rebuild(cls: type, tag: str, value: Any) -> Any:
    return fitting(cls, lambda: _rebuild(cls, tag.partition(":")[0], value))
