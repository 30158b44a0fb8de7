"""Examining the live objects before any checkpoint is opened. `walker.py` defines *firm*."""

import collections
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._decode import Decoder
from .._encode import Encoder, is_a, is_stateful
from .._errors import InvalidError, UnsupportedError
from .._native import Tagged
from .._random import GlobalRandom
from .._types import ENCODERS, PerRank, stored_name
from . import kinds
from .kinds import SCALARS, Parts


def is_stateful_loader(obj: Any) -> bool:
    return is_a(obj, "torchdata.stateful_dataloader", "StatefulDataLoader")


def is_optimizer_state(obj: Any) -> bool:
    return isinstance(obj, dict) and isinstance(obj.get("state"), dict) and "param_groups" in obj


@dataclass
class Found:
    """What the survey has learnt of one object."""

    obj: Any
    """The object is kept alive here, so that no other object gets its id."""

    parts: Parts | None = None
    tag: str | None = None
    is_firm: bool = False


class Survey:
    def __init__(self, *, is_resume: bool, takes_state_dicts: bool) -> None:
        self._is_resume, self._takes_state_dicts = is_resume, takes_state_dicts
        self._encoder, self.decoder = Encoder(), Decoder(None, None)
        self._found: dict[int, Found] = {}
        self._states: dict[int, Any] = {}
        self.tags = {"attribute"}
        """Tags that the live objects have too. A resume lets such values load as plain data."""

        self.parameter_names: dict[int, str] = {}
        self.has_shards = False

    def add_module(self, module: Any) -> None:
        for name, parameter in module.named_parameters():
            self.parameter_names.setdefault(id(parameter), name)
            self.has_shards |= self.is_sharded(parameter)

    def is_sharded(self, obj: Any) -> bool:
        if not is_a(obj, "torch", "Tensor"):
            return False
        from .._values import shards

        return shards.is_sharded(obj)

    def of(self, obj: Any, name: str | None, *, in_state: bool = False) -> Found:
        if id(obj) in self._found:
            return self._found[id(obj)]
        found = self._found[id(obj)] = Found(obj, is_firm=True)
        if is_a(obj, "torch.nn", "Module"):
            self.add_module(obj)
        is_own = type(obj) in ENCODERS
        if not is_own and (kinds.is_tensor(obj) or is_a(obj, "jax", "Array") or is_stateful(obj)):
            self.has_shards |= self.is_sharded(obj)
            self.decoder.classes.add(type(obj))
            if isinstance(obj, np.ndarray) and obj.dtype == object:
                self._expect_only_values(obj, obj.flat, name)
            return found
        if (
            self._is_resume
            and is_optimizer_state(obj)
            and not (self._takes_state_dicts or in_state)
        ):
            raise InvalidError(f"{name!r}: pass the optimizer itself, not its state_dict")
        try:
            found.parts, found.tag = kinds.parts_of(obj, self._encoder, self.decoder)
        except TypeError as cause:
            if self._is_resume and not in_state:
                raise UnsupportedError(f"{name!r}: {cause}") from None
        self._learn(obj, found.tag)
        if isinstance(obj, collections.deque) and found.parts is None:
            self._expect_only_values(obj, obj, name)
        children = found.parts.children if found.parts else {}
        # The members of a set and the keys of a map are only looked at for their classes.
        for each in obj if isinstance(obj, set | frozenset | dict) else ():
            if type(each) not in SCALARS:
                self.of(each, name, in_state=True)
        holds_firm = [
            self.of(child, f"{key}" if name is None else f"{name}.{key}", in_state=in_state).is_firm
            for key, child in children.items()
            if type(child) not in SCALARS
        ]
        found.is_firm = any(holds_firm) or kinds.is_generator(obj) or isinstance(obj, PerRank)
        found.is_firm |= is_own and kinds.is_tensor(obj)
        return found

    def _expect_only_values(self, obj: Any, members: Iterable[Any], name: str | None) -> None:
        """Refuses live objects in a container that is restored whole, which would replace them."""
        held = (each for each in members if not isinstance(each, (np.ndarray, *SCALARS)))
        if self._is_resume and any(self.of(each, name).is_firm for each in held):
            kind = type(obj).__name__
            raise UnsupportedError(f"{name!r}: the objects in a {kind} cannot be restored in place")

    def state_of(self, obj: Any) -> Any:
        """The object's `state_dict`, or None if it must be restored without asking for that."""
        if id(obj) not in self._states:
            # Asked for its state, such a loader starts its workers and draws random numbers.
            is_opaque = is_stateful_loader(obj) or isinstance(obj, GlobalRandom)
            self._states[id(obj)] = None if is_opaque else obj.state_dict()
        return self._states[id(obj)]

    def ask_for_states(self) -> None:
        """Calls each `state_dict` now, on all ranks together, since one may use collectives."""
        for obj in [found.obj for found in self._found.values() if is_stateful(found.obj)]:
            if not (is_a(obj, "torch.nn", "Module") or is_a(obj, "torch.optim", "Optimizer")):
                self.state_of(obj)

    def _learn(self, obj: Any, tag: str | None) -> None:
        """Counts the object's class as registered, since the program itself has handed it over."""
        if tag == "class" and not isinstance(obj, Tagged):
            self.decoder.classes.add(obj)
        elif tag and tag.partition(":")[2] == stored_name(type(obj)):
            self.decoder.classes.add(type(obj))
        elif tag:
            self.tags.add(tag)
