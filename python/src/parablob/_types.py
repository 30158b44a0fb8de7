"""The types in our signatures, and the classes that the program has registered.

A file chooses only among our own decoders and these, so loading never imports or calls anything
that a file names.
"""

import io
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import IO, Any, Literal, SupportsFloat, TypeVar

from ._errors import InvalidError
from ._native import Tagged

C = TypeVar("C", bound=Callable[..., Any])

Encoders = dict[type, Callable[[Any], Any]]
Decoders = dict[str, Callable[[Any], Any]]

PathLike = str | os.PathLike[str]
PathOrFile = str | bytes | os.PathLike[Any] | IO[bytes] | io.IOBase
Best = tuple[str, Literal["min", "max"], int]
Metrics = Mapping[str, SupportsFloat]
Limits = Mapping[str, int]

ENCODERS: Encoders = {}
DECODERS: Decoders = {}
"""The conversions that the program has given to `register`. They come before ours."""
_OWNERS: dict[str, str] = {}
"""For each name that is stored in files, the full name of the class that has taken it."""
_CLASSES: dict[str, Any] = {}
"""Each registered class, under both its stored name and its full name."""
_STORED_NAMES: dict[str, str] = {}
"""The reverse of `_OWNERS`."""
_RESERVED = re.compile(
    r"tuple|set|frozenset|bytearray|complex|attribute|requires_grad|argparse\.Namespace"
    r"|collections\.(OrderedDict|Counter)|pathlib\.Path|(parablob\.|pickle:|numpy\.|torch\.).*"
)
_SCRIPTS = ("__main__.", "__mp_main__.")


class RankValues(list[Any]):
    """One value for each of the ranks that saved a step."""


@dataclass
class PerRank:
    """Marks a value that differs between ranks, such as a random state.

    A load restores `value` to what this rank saved. On another number of ranks that is an error,
    unless it is `optional`: then it stays as it is, with a warning.
    """

    value: Any = None
    optional: bool = False


def full_name(cls: Any) -> str:
    module = getattr(cls, "__module__", None) or type(cls).__module__
    return f"{module}.{getattr(cls, '__qualname__', cls.__name__)}"


def stored_name(cls: Any) -> str:
    return _STORED_NAMES.get(full_name(cls), full_name(cls))


def register(
    cls: C,
    name: str | None = None,
    encode: Callable[[Any], Any] | None = None,
    decode: Callable[[Any], Any] | None = None,
) -> C:
    """Lets objects of exactly this class, and the class itself, load as themselves.

    An object is rebuilt from its attributes, as pickle would. For one that has more to it,
    `encode` gives anything that can be saved, and `decode` gets that back. `name` is stored, so
    give one if the class may move. The class is returned, so this can be a decorator.
    """
    if not callable(cls) or (encode is None) != (decode is None):
        raise InvalidError("register takes a class, and either both encode and decode or neither")
    # A notebook defines the same class again and again, so classes are told apart by name.
    owner = full_name(cls)
    if (name or encode) and _RESERVED.fullmatch(name or owner):
        raise InvalidError(f"the name {name or owner!r} is one of parablob's own")
    name = name or owner
    if _OWNERS.setdefault(name, owner) != owner:
        raise InvalidError(f"the name {name!r} is that of {_OWNERS[name]}")
    _CLASSES[name] = _CLASSES[owner] = cls
    _STORED_NAMES[owner] = name
    if encode and decode and isinstance(cls, type):
        ENCODERS[cls] = lambda obj: Tagged(name, encode(obj))
        DECODERS[name] = decode
    return cls


class Classes:
    """The classes that are registered now, by `register` or by torch's `add_safe_globals`."""

    def __init__(self) -> None:
        serialization = sys.modules.get("torch.serialization")
        self._by_name: dict[str, Any] = {}
        for entry in serialization.get_safe_globals() if serialization else ():
            cls, name = entry if isinstance(entry, tuple) else (entry, None)
            if hasattr(cls, "__name__"):
                self._by_name[name or full_name(cls)] = cls
        self._by_name |= _CLASSES

    def __contains__(self, cls: type) -> bool:
        return full_name(cls) in self._by_name

    def add(self, cls: Any) -> None:
        """Counts a class, or a function, that the program has handed us as registered."""
        self._by_name[stored_name(cls)] = cls

    def named(self, name: str) -> Any:
        """The registered class that a file means by this name, or None.

        A class in a script is named `__main__.X`, and gets another name when the script is
        imported. So if either name is a script's, a single class with the same `X` is taken.
        """
        if name not in self._by_name:
            alike = {
                cls
                for known, cls in _CLASSES.items()
                if name.endswith(f".{getattr(cls, '__qualname__', '')}")
                and (name.startswith(_SCRIPTS) or known.startswith(_SCRIPTS))
            }
            self._by_name[name] = alike.pop() if len(alike) == 1 else None
        return self._by_name[name]
