"""The standard library's plain values and containers."""

import argparse
import array
import collections
import datetime
import decimal
import fractions
import functools
import io
import ipaddress
import pathlib
import random
import re
import types
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any

import numpy as np

from .._native import Tagged
from .._types import Decoders, Encoders, RankValues

ENCODERS: Encoders = {}
DECODERS: Decoders = {}


def _add(cls: type, tag: str, encode: Callable[[Any], Any], decode: Callable[[Any], Any]) -> None:
    ENCODERS[cls] = lambda obj: Tagged(tag, encode(obj))
    DECODERS[tag] = decode


def _own(cls: type, encode: Callable[[Any], Any], decode: Callable[[Any], Any]) -> None:
    _add(cls, f"parablob.{cls.__name__}", encode, decode)


def _by_fields(cls: type, *names: str) -> None:
    """Adds a class whose constructor takes these attributes, in this order."""
    _own(
        cls,
        lambda obj: {name: getattr(obj, name) for name in names},
        lambda fields: cls(*(fields[name] for name in names)),
    )


def with_attributes(entries: Any, attributes: dict[str, Any]) -> dict[Any, Any]:
    if both := attributes.keys() & entries.keys():
        raise ValueError(f"{both.pop()!r} is both a key and an attribute")
    return {**entries, **{name: Tagged("attribute", value) for name, value in attributes.items()}}


def fill_mapping(mapping: Any, entries: dict[Any, Any]) -> Any:
    """The reverse of `with_attributes`. Setting an item may use the attributes."""
    items = {}
    for key, value in entries.items():
        if not (isinstance(value, Tagged) and value.tag == "attribute"):
            items[key] = value
        elif key == "default_factory" and isinstance(mapping, collections.defaultdict):
            mapping.default_factory = value.value if callable(value.value) else None
        else:
            vars(mapping)[key] = value.value
    for key, value in items.items():
        mapping[key] = value
    return mapping


def namespace(cls: type, entries: dict[str, Any]) -> Any:
    result = cls()
    vars(result).update(entries)
    return result


def _in_order(items: set[Any] | frozenset[Any]) -> list[Any]:
    """Sorts a set, whose own order differs between processes, so that it saves the same bytes."""
    return sorted(items, key=repr)


def _default_dict(obj: collections.defaultdict[Any, Any]) -> Tagged:
    factory = getattr(obj.default_factory, "__name__", None)
    if obj.default_factory in FACTORIES:
        return Tagged(f"parablob.defaultdict:{factory}", dict(obj))
    return Tagged(
        "parablob.defaultdict", with_attributes(obj, {"default_factory": obj.default_factory})
    )


def _moment(obj: datetime.datetime | datetime.time) -> dict[str, Any]:
    return {"time": obj.replace(tzinfo=None).isoformat(), "zone": obj.tzinfo, "fold": obj.fold}


def _from_moment(cls: Any, fields: dict[str, Any]) -> Any:
    return cls.fromisoformat(fields["time"]).replace(tzinfo=fields["zone"], fold=fields["fold"])


def _zone_key(zone: zoneinfo.ZoneInfo) -> str:
    if not zone.key:
        raise TypeError("a time zone that was read from a file has no name to save")
    return zone.key


def bytes_io(data: Any, position: int) -> io.BytesIO:
    stream = io.BytesIO(memoryview(data))
    stream.seek(position)
    return stream


def _string_io(fields: dict[str, Any]) -> io.StringIO:
    stream = io.StringIO(fields["text"])
    stream.seek(fields["position"])
    return stream


def generator(state: Any) -> random.Random:
    version, words, gauss = state
    result = random.Random()
    result.setstate((version, tuple(map(int, words)), gauss))
    return result


def _partial(fields: dict[str, Any]) -> Any:
    if not callable(fields["func"]):
        return Tagged("parablob.partial", fields)
    return functools.partial(fields["func"], *fields["args"], **fields["keywords"])


def _as_array(data: Any) -> Tagged:
    """Stores bytes as a tensor, since they may be too many for the index. They load as an array."""
    return Tagged("numpy.bytes", np.frombuffer(data, np.uint8).__dlpack__(max_version=(1, 0)))


FACTORIES: list[type] = [int, float, str, bool, bytes, complex, list, dict, set, frozenset, tuple]
FACTORIES += [collections.OrderedDict, collections.Counter, collections.deque]

_add(set, "set", _in_order, set)
_add(frozenset, "frozenset", _in_order, frozenset)
_add(bytearray, "bytearray", bytes, lambda data: bytearray(memoryview(data)))
_add(complex, "complex", lambda number: [number.real, number.imag], lambda parts: complex(*parts))
_add(
    collections.OrderedDict,
    "collections.OrderedDict",
    lambda obj: with_attributes(obj, vars(obj)),
    lambda entries: fill_mapping(collections.OrderedDict(), entries),
)
_add(collections.Counter, "collections.Counter", dict, collections.Counter)
_add(
    argparse.Namespace, "argparse.Namespace", vars, functools.partial(namespace, argparse.Namespace)
)
_add(type(pathlib.Path()), "pathlib.Path", str, pathlib.Path)
_add(RankValues, "parablob.per_rank", list, RankValues)

# The native code stores all other dicts and strings.
_add(dict, "parablob.pairs", lambda obj: [list(pair) for pair in obj.items()], dict)
_add(
    str,
    "parablob.surrogates",
    lambda text: text.encode("utf-8", "surrogatepass"),
    lambda data: data.decode("utf-8", "surrogatepass"),
)

ENCODERS[collections.defaultdict] = _default_dict
DECODERS["parablob.defaultdict"] = lambda entries: fill_mapping(collections.defaultdict(), entries)
for _factory in FACTORIES:
    DECODERS[f"parablob.defaultdict:{_factory.__name__}"] = functools.partial(
        collections.defaultdict, _factory
    )

_by_fields(range, "start", "stop", "step")
_by_fields(slice, "start", "stop", "step")
_by_fields(datetime.timedelta, "days", "seconds", "microseconds")
_by_fields(fractions.Fraction, "numerator", "denominator")
_own(re.Pattern, lambda obj: [obj.pattern, obj.flags], lambda parts: re.compile(*parts))
_own(types.EllipsisType, lambda _: None, lambda _: ...)
_own(types.NotImplementedType, lambda _: None, lambda _: NotImplemented)
_own(types.SimpleNamespace, vars, functools.partial(namespace, types.SimpleNamespace))
_own(types.MappingProxyType, dict, types.MappingProxyType)
_own(collections.UserDict, dict, collections.UserDict)
_own(collections.UserList, list, collections.UserList)
_own(collections.ChainMap, lambda obj: obj.maps, lambda maps: collections.ChainMap(*maps))
_own(
    collections.deque,
    lambda obj: {"items": list(obj), "maxlen": obj.maxlen},
    lambda fields: collections.deque(fields["items"], fields["maxlen"]),
)
_own(datetime.date, datetime.date.isoformat, datetime.date.fromisoformat)
_own(datetime.datetime, _moment, functools.partial(_from_moment, datetime.datetime))
_own(datetime.time, _moment, functools.partial(_from_moment, datetime.time))
_own(
    datetime.timezone,
    lambda zone: list(zone.__getinitargs__()),
    lambda arguments: datetime.timezone(*arguments),
)
_own(zoneinfo.ZoneInfo, _zone_key, zoneinfo.ZoneInfo)
_own(
    io.BytesIO,
    lambda obj: {"bytes": _as_array(obj.getvalue()), "position": obj.tell()},
    lambda fields: bytes_io(fields["bytes"], fields["position"]),
)
_own(io.StringIO, lambda obj: {"text": obj.getvalue(), "position": obj.tell()}, _string_io)
_own(
    array.array,
    lambda obj: {"typecode": obj.typecode, "bytes": _as_array(obj.tobytes())},
    lambda fields: array.array(fields["typecode"], bytes(memoryview(fields["bytes"]))),
)
_own(random.Random, random.Random.getstate, generator)
_own(
    functools.partial,
    lambda obj: {"func": obj.func, "args": obj.args, "keywords": obj.keywords},
    _partial,
)
for _cls in (
    collections.UserString,
    decimal.Decimal,
    uuid.UUID,
    pathlib.PurePosixPath,
    pathlib.PureWindowsPath,
    ipaddress.IPv4Address,
    ipaddress.IPv6Address,
    ipaddress.IPv4Network,
    ipaddress.IPv6Network,
):
    _own(_cls, str, _cls)
