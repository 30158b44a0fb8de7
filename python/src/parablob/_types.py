"""Python's types to and from tagged values. docs/python.md lists the tags.

A file chooses only among the decoders here and those that the program has registered, so loading
never imports or calls anything that a file names.
"""

import argparse
import collections
import pathlib
import re
from collections.abc import Callable
from typing import Any, TypeVar

from ._errors import InvalidError
from ._native import Tagged

T = TypeVar("T")

Encoders = dict[type, Callable[[Any], Any]]

ENCODERS: Encoders = {}
DECODERS: dict[str, Callable[[Any], Any]] = {}
REGISTERED: dict[str, str] = {}
"""For each of the program's own tags, the name of its class."""
_RESERVED = re.compile(r"tuple|attribute|requires_grad|(parablob\.|pickle:|numpy\.|torch\.).*")


class RankValues(list[Any]):
    """One value for each of the ranks that saved a step."""


def register(
    cls: type[T], name: str, encode: Callable[[T], Any], decode: Callable[[Any], T]
) -> None:
    """Lets objects of exactly this class be saved and loaded.

    `encode` gives anything that can be saved, and `decode` gets that back. `name` is stored, so
    keep it stable. A program that has not registered it loads a `Tagged`.
    """
    if name not in REGISTERED and (name in DECODERS or _RESERVED.fullmatch(name)):
        raise InvalidError(f"the name {name!r} is one of parablob's own")
    # A notebook defines the same class again and again, so classes are told apart by name.
    owner = f"{cls.__module__}.{cls.__qualname__}"
    if REGISTERED.setdefault(name, owner) != owner:
        raise InvalidError(f"the name {name!r} is that of {REGISTERED[name]}")
    _add(cls, name, encode, decode)


def _add(cls: type[T], name: str, encode: Callable[[T], Any], decode: Callable[[Any], T]) -> None:
    ENCODERS[cls] = lambda obj: Tagged(name, encode(obj))
    DECODERS[name] = decode


def _entries_and_attributes(obj: collections.OrderedDict[Any, Any]) -> dict[Any, Any]:
    attributes = {name: Tagged("attribute", value) for name, value in vars(obj).items()}
    if both := attributes.keys() & obj.keys():
        raise ValueError(f"{both.pop()!r} is both a key and an attribute")
    return {**obj, **attributes}


def _ordered_dict(entries: dict[Any, Any]) -> collections.OrderedDict[Any, Any]:
    result: collections.OrderedDict[Any, Any] = collections.OrderedDict()
    for key, value in entries.items():
        if isinstance(value, Tagged) and value.tag == "attribute":
            vars(result)[key] = value.value
        else:
            result[key] = value
    return result


def _namespace(entries: dict[str, Any]) -> argparse.Namespace:
    result = argparse.Namespace()
    vars(result).update(entries)
    return result


def _in_order(items: set[Any] | frozenset[Any]) -> list[Any]:
    """A set's own order differs between processes."""
    return sorted(items, key=repr)


_add(set, "set", _in_order, set)
_add(frozenset, "frozenset", _in_order, frozenset)
_add(bytearray, "bytearray", bytes, lambda data: bytearray(memoryview(data)))
_add(complex, "complex", lambda number: [number.real, number.imag], lambda parts: complex(*parts))
_add(collections.OrderedDict, "collections.OrderedDict", _entries_and_attributes, _ordered_dict)
_add(collections.Counter, "collections.Counter", dict, collections.Counter)
_add(argparse.Namespace, "argparse.Namespace", vars, _namespace)
_add(type(pathlib.Path()), "pathlib.Path", str, pathlib.Path)
_add(RankValues, "parablob.per_rank", list, RankValues)
