"""Values that `torch.save` pickled, from the tagged values that the library makes of them.

The tag is `pickle:` and the name that would have been called. A call has up to four parts:
`arguments`, `state`, `items` and `entries`. If it has several, the value is a map of them. If it
has one, the value is that part alone, so that an object's attributes get short flat names. A lone
state is tagged `parablob.state`. For any other lone part the class tells which it is, as it must
for a state too in a file that release 1 converted, or that Python saved from a `Tagged`. A lone
part that could be taken for a map of parts is put in one.
"""

import array
import collections
import datetime
import decimal
import fractions
import functools
import pathlib
import re
import types
import uuid
import zoneinfo
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._native import Tagged
from .._types import Decoders
from . import arrays, classes, standard


@dataclass
class Call:
    arguments: list[Any] = field(default_factory=list)
    state: Any = None
    items: list[Any] = field(default_factory=list)
    entries: dict[Any, Any] = field(default_factory=dict)


DECODERS: Decoders = {"parablob.state": lambda state: Call(state=state)}


def _bare(value: Any) -> Any:
    """The value without the mark of a lone state."""
    return value.state if isinstance(value, Call) else value


def call_of(value: Any, lone: str) -> Call:
    """The parts of a call. `lone` says which part the value is, if the value does not show that."""
    if isinstance(value, Call):
        return value
    if isinstance(value, dict) and len(value) > 1 and value.keys() <= vars(Call()).keys():
        return Call(**value)
    return Call() if value is None else Call(**{lone: value})


Rebuild = tuple[str, Callable[[Call], Any]]


def _called(cls: Callable[..., Any]) -> Rebuild:
    return "arguments", lambda call: cls(*call.arguments)


def _from_state(make: Callable[[Any], Any]) -> Rebuild:
    return "state", lambda call: make(call.state)


def _deque(value: Any) -> Any:
    # An empty deque with a `maxlen` has only its arguments, `((), maxlen)`. One with no `maxlen`
    # has only its items.
    is_bare = isinstance(value, list) and len(value) == 2 and type(value[0]) is tuple
    call = call_of(
        value, "arguments" if is_bare and not value[0] and type(value[1]) is int else "items"
    )
    return collections.deque(call.items, *call.arguments[1:])


def _dtype(call: Call) -> Any:
    """Builds a dtype from its pickled state. Its `__setstate__` is not used, since the flags that
    it takes could pass a file's bytes off as pointers.
    """
    code, (_, order, subarray, names, fields, size, _, _, *more) = call.arguments[0], call.state
    if names is not None:
        formats, offsets = ([fields[name][at] for name in names] for at in (0, 1))
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
    if isinstance(code, Tagged) and code.value.startswith("ml_dtypes."):
        return arrays.described(code.value)
    if subarray is not None:
        return np.dtype(subarray)
    if code in ("M8", "m8"):
        unit, count, *_ = more[0][1]
        code += "" if unit == b"generic" else f"[{count}{unit.decode()}]"
    dtype = np.dtype("O" if code in ("O4", "O8") else code)
    return dtype if dtype.newbyteorder(order).isnative else dtype.newbyteorder(order)


def _plain_array(shape: Any, dtype: Any, is_column_major: bool, data: Any) -> Any:
    if isinstance(data, list):
        return arrays.from_items(dtype, shape, data)
    return arrays.from_bytes(dtype, shape, data, "F" if is_column_major else "C")


def _array(call: Call) -> Any:
    return _plain_array(*call.state[1:])


def _masked(call: Call) -> Any:
    _, shape, dtype, is_column_major, data, mask, fill_value = call.state
    return np.ma.MaskedArray(
        _plain_array(shape, dtype, is_column_major, data),
        _plain_array(shape, np.ma.make_mask_descr(dtype), is_column_major, mask),
        fill_value=fill_value,
    )


def _bit_generator(state: Any) -> Any:
    return arrays.bit_generator(*state) if isinstance(state, tuple) else arrays.bit_generator(state)


def _seed(call: Call) -> Any:
    entropy, spawned, _, size, key = call.state
    return np.random.SeedSequence(
        entropy, spawn_key=key, pool_size=size, n_children_spawned=spawned
    )


def _generator(call: Call) -> Any:
    return np.random.Generator(
        arrays.bit_generator(call.state) if call.state else call.arguments[0]
    )


def _partial(call: Call) -> Any:
    func, args, keywords, _ = call.state
    return standard.DECODERS["parablob.partial"](
        {"func": func, "args": args, "keywords": keywords or {}}
    )


def _config(tag: str) -> Rebuild:
    return _from_state(lambda state: classes.as_data(tag, state["_content"]))


_KNOWN: dict[str, Rebuild] = {
    "builtins.range": _called(range),
    "builtins.xrange": _called(range),
    "builtins.slice": _called(slice),
    "array.array": _called(array.array),
    "collections.ChainMap": _from_state(lambda state: collections.ChainMap(*state["maps"])),
    "collections.UserDict": _from_state(lambda state: collections.UserDict(state["data"])),
    "UserDict.IterableUserDict": _from_state(lambda state: collections.UserDict(state["data"])),
    "UserList.UserList": _from_state(lambda state: collections.UserList(state["data"])),
    "datetime.date": _called(datetime.date),
    "datetime.datetime": _called(datetime.datetime),
    "datetime.time": _called(datetime.time),
    "datetime.timedelta": _called(datetime.timedelta),
    "datetime.timezone": _called(datetime.timezone),
    "zoneinfo.ZoneInfo._unpickle": _called(lambda key, _: zoneinfo.ZoneInfo(key)),
    "decimal.Decimal": _called(decimal.Decimal),
    "fractions.Fraction": _called(fractions.Fraction),
    "functools.partial": ("arguments", _partial),
    "pathlib.PurePosixPath": _called(pathlib.PurePosixPath),
    "pathlib.PureWindowsPath": _called(pathlib.PureWindowsPath),
    "random.Random": _from_state(standard.generator),
    "re._compile": _called(re.compile),
    "types.SimpleNamespace": _from_state(
        lambda state: standard.namespace(types.SimpleNamespace, state or {})
    ),
    "uuid.UUID": _from_state(lambda state: uuid.UUID(int=state["int"])),
    "_io.BytesIO": _from_state(lambda state: standard.bytes_io(*state[:2])),
    "_io.StringIO": _from_state(
        lambda state: standard.DECODERS["parablob.StringIO"](
            {"text": state[0], "position": state[2]}
        )
    ),
    "numpy.ma.core._mareconstruct": ("arguments", _masked),
    "numpy.dtype": ("arguments", _dtype),
    "numpy._core.multiarray._reconstruct": ("arguments", _array),
    "numpy._core.multiarray.scalar": _called(
        lambda dtype, data: arrays.from_bytes(dtype, (), data)[()]
    ),
    "numpy.random._pickle.__bit_generator_ctor": _from_state(_bit_generator),
    "numpy.random._pickle.__generator_ctor": ("arguments", _generator),
    "numpy.random._pickle.__randomstate_ctor": _from_state(arrays.random_state),
    "numpy.random.bit_generator.__pyx_unpickle_SeedSequence": ("arguments", _seed),
    "omegaconf.dictconfig.DictConfig": _config("parablob.mapping:omegaconf.dictconfig.DictConfig"),
    "omegaconf.listconfig.ListConfig": _config("parablob.subclass:omegaconf.listconfig.ListConfig"),
}


def _usual(name: str) -> str:
    return name.replace("__builtin__.", "builtins.").replace("numpy.core.", "numpy._core.")


def is_known(name: str) -> bool:
    is_torchs = name.startswith(("torch._utils._rebuild_", "torch._tensor._rebuild_"))
    is_torchs |= name in ("torch._C.Generator", "torch.serialization._get_layout")
    return (
        is_torchs or _usual(name) in (*_KNOWN, "collections.deque") or name.startswith("omegaconf.")
    )


_BUILT_IN = (tuple, str, int, float, bytes, list, dict)


def _lone_part(cls: type, value: Any) -> str:
    """Which part the value is, if an instance of the class was pickled with only one."""
    if issubclass(cls, tuple | str | int | float | bytes):
        return "arguments"
    # An empty list with attributes has a state and no items.
    if issubclass(cls, list) and not isinstance(value, dict):
        return "items"
    return "entries" if issubclass(cls, dict) else "state"


def _instance(cls: Any, value: Any) -> Any:
    """An instance of a class that the program has registered, made as pickle would make it."""
    if classes.is_enum(cls):
        return cls(*value)
    if cls.__module__.startswith("omegaconf."):
        return cls(_bare(value)["_content"])
    lone = _lone_part(cls, value)
    call = call_of(value, lone)
    is_called = issubclass(cls, set | frozenset)
    obj = (
        cls(*call_of(value, "arguments").arguments)
        if is_called
        else cls.__new__(cls, *call.arguments)
    )
    for item in call.items:
        obj.append(item)
    for key, item in call.entries.items():
        obj[key] = item
    if is_called or (call.state is None and issubclass(cls, _BUILT_IN)):
        return obj
    return classes.set_state(obj, call.state)


def _of_torch(name: str, value: Any) -> Any:
    import torch

    from . import torch_types

    if name == "torch.serialization._get_layout":
        return torch_types.CONSTANTS[value[0].removeprefix("torch.")]
    if name == "torch._C.Generator":
        call = call_of(value, "arguments")
        return torch_types.from_generator({"device": call.arguments[0], "state": call.state[2]})
    if name == "torch._utils._rebuild_sparse_tensor":
        layout, data = value
        keys = ["indices", "values", "shape", "coalesced"]
        keys = keys if layout is torch.sparse_coo else ["starts", *keys[:3]]
        given = dict(zip(keys, data, strict=False))
        return torch_types.from_sparse({"layout": layout, "coalesced": None} | given)
    if name == "torch._utils._rebuild_qtensor":
        storage, offset, shape, strides, (_, *scheme), *_ = value
        dtypes = {torch.int8: torch.qint8, torch.uint8: torch.quint8, torch.int32: torch.qint32}
        parts = dict(zip(("scale", "zero", "axis"), scheme, strict=False))
        parts |= {"values": storage.as_strided(shape, strides, storage.storage_offset() + offset)}
        return torch_types.from_quantized(parts | {"dtype": dtypes[storage.dtype], "shape": shape})
    if name == "torch._utils._rebuild_nested_tensor":
        data, forms = value[0].clone(), value[1:]
        views = zip(*(form.tolist() for form in forms), strict=True)
        return torch.nested.nested_tensor([data.as_strided(*view) for view in views])
    if name == "torch._tensor._rebuild_from_type_v2":
        maker, cls, (_, dtype, shape, strides, *_), state = value
        if maker.value.endswith("._rebuild_wrapper_subclass") and issubclass(cls, torch.Tensor):
            device = next(part for part in state.values() if torch.is_tensor(part)).device
            wrapper = torch.Tensor._make_wrapper_subclass(
                cls, shape, strides, dtype=dtype, device=device
            )
            return classes.set_state(wrapper, state)
    raise LookupError(name)


def decode(name: str, value: Any, cls: Any, uses_torch: Callable[[], bool]) -> Any:
    """Rebuilds a pickled value. If it is not in the form that we know, as when another version of
    its library wrote it, it stays a `Tagged`.
    """
    if isinstance(cls, type):
        return classes.fitting(cls, functools.partial(_instance, cls, value))
    try:
        if name == "collections.deque":
            return _deque(value)
        if _usual(name) in _KNOWN:
            lone, rebuild = _KNOWN[_usual(name)]
            return rebuild(call_of(value, lone))
        if name.startswith("omegaconf.nodes."):
            return _bare(value)["_val"]
        if name.startswith("torch.") and is_known(name) and uses_torch():
            return _of_torch(name, value)
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        RuntimeError,
        ArithmeticError,
        re.error,
    ):
        pass
    return Tagged(f"pickle:{name}", _bare(value))
