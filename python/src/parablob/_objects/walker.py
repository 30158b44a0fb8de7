"""The one walk over live objects. It names their tensors to the plan, and lists the actions that
restore the rest. Nothing is written until every name, type and shape has been checked.

A tensor keeps its memory, and a mutable object its identity. Any other value is replaced in its
parent. A container is *firm* if it holds a tensor, a generator or an object with a `state_dict`, at
any depth. A firm container must have the saved keys, and any other takes those that were saved.
"""

import collections
import enum
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from .._decode import CLASS_TAG, Decoder
from .._encode import is_a, is_stateful
from .._errors import Error, InvalidError, MismatchError, UnsupportedError
from .._native import Plan, Tagged, flat_part
from .._random import GlobalRandom, is_captured, restore_rng
from .._ranks import Ranks
from .._types import ENCODERS, PerRank, RankValues
from . import kinds
from .kinds import SCALARS
from .stand_ins import StandIns
from .survey import Found, Survey, is_optimizer_state, is_stateful_loader
from .targets import Targets, is_dense

if TYPE_CHECKING:
    from .restore import Restore

Later = Callable[[], Any] | None
"""Gives the value that takes an object's place in its parent. None means that the object stays."""


class Mode(enum.Flag):
    """How the part of the objects that is being walked is restored."""

    STRICT = 0
    """A firm container must have the saved keys, and a tensor the saved type and shape."""

    AS_SAVED = enum.auto()
    """Even a firm container takes the saved keys, and a tensor that does not fit is replaced."""

    IN_STATE = enum.auto()
    """The walk is inside an object's `state_dict`. The object is given new containers to keep."""

    FRESH = enum.auto()
    """The object is given new tensors too, except for parameters and shards. See `stand_ins`."""

    STATE = AS_SAVED | IN_STATE


def joined(parent: str | None, key: Any) -> str:
    return flat_part(key) if parent is None else f"{parent}.{flat_part(key)}"


class Walker:
    """One attempt to restore objects from one checkpoint."""

    def __init__(self, plan: Plan, survey: Survey, choices: "Restore") -> None:
        self.plan, self.survey, self.targets = plan, survey, Targets(plan, choices.device)
        self.choices, self._ranks, self._is_resume = choices, choices.ranks, choices.is_resume
        self._stand_ins = StandIns()
        self.saved_positions: dict[int, tuple[int, int, int]] = {}
        """By a parameter's id: its module's id, its position there now, and its saved position."""

        self.actions: list[Callable[[], object]] = []
        self.last_actions: list[Callable[[], object]] = []
        """These restore generators. They run last, since other actions may draw numbers."""

        self.unused: list[str] = []
        """Values that were read for a module, which then had no place for them."""

        self.module_steps: list[Callable[[], object]] = []
        """Loads of modules with hooks. A hook may force tensors to be written, so they run last."""

        self._state_steps: list[Callable[[], object]] | None = []
        """Walks of `state_dict`s that are put off. It is None once they are no longer put off."""

        self._names: dict[int, str | None] = {}
        """By an object's id, the first name under which the walk met it."""

        self.left_out: set[str] = set()
        """The names of entries that are to go from their containers."""

        self.has_paired = False
        """Whether any object has been paired with a saved value."""

        self.has_own_values = False
        """Whether the objects include a `PerRank`."""

    def walk(self, root: Any) -> None:
        if self._container_or_leaf(root):
            raise UnsupportedError(
                f"a {type(root).__name__} cannot be changed in place; put it in a dict, "
                "or for a tree of JAX's use load(..., like=tree)"
            )
        # An object's `state_dict` may show tensors that are really a module's. So those were put
        # off until now, when the plain modules have been planned.
        steps, self._state_steps = self._state_steps or [], None
        for step in steps:
            step()
        for step in self.module_steps:
            step()

    def _container_or_leaf(self, root: Any) -> Later:
        found = self.survey.of(root, None)
        if isinstance(root, Mapping) and found.parts and not is_captured(root):
            return self._container(root, None, Mode.STRICT, found, is_strict=True)
        return self.restore(root, None, Mode.STRICT)

    def restore(self, obj: Any, name: str | None, mode: Mode) -> Later:
        """Plans the restore of one object from the value with this flat name, or the root."""
        is_wanted = self._is_resume or Mode.AS_SAVED in mode
        if type(obj) in SCALARS:
            return self._value(obj, name, mode) if is_wanted else None
        found = self.survey.of(obj, name, in_state=Mode.IN_STATE in mode)
        if not (is_wanted or found.is_firm):
            return None
        if type(obj) not in ENCODERS:
            if kinds.is_tensor(obj):
                return self.tensor(obj, "blob" if name is None else name, mode)
            if is_a(obj, "jax", "Array"):
                return self._jax_array(obj, name, mode)
            if is_stateful(obj):
                self._stateful(obj, name)
                return None
        if isinstance(obj, PerRank) and self._ranks:
            self._own(obj, name or "", self._ranks)
            return None
        if is_captured(obj) and self._is_resume and Mode.IN_STATE not in mode:
            self.last_actions.append(lambda: restore_rng(obj))
            return self._value(obj, name, mode)
        if isinstance(obj, Tagged) and not found.parts:
            return self._tagged(obj, name, mode)
        if found.parts is None:
            return self._value(obj, name, mode, found.tag)
        is_strict = found.parts.is_fixed or (found.is_firm and Mode.AS_SAVED not in mode)
        return self._container(obj, name, mode, found, is_strict=is_strict)

    def read(self, name: str | None, device: Any = None) -> Any:
        """A saved value as a new object. A resume refuses one that would come back only as data."""
        decoder = self.survey.decoder
        if device is not None:
            decoder = Decoder(None, device)
            decoder.classes = self.survey.decoder.classes

        def decode(tag: str | None, value: Any) -> Any:
            result, of_class = decoder(tag, value), CLASS_TAG.fullmatch(tag or "")
            is_data = isinstance(result, Tagged) or (
                of_class
                and not of_class[2].startswith("torch.")
                and not decoder.classes.named(of_class[2])
            )
            if is_data and self._is_resume and tag not in self.survey.tags:
                what = value if tag == "class" else tag
                raise UnsupportedError(f"{name!r} holds a {what!r}; see parablob.register")
            return result

        return self.plan.read(name, decode)

    def _value(self, obj: Any, name: str | None, mode: Mode, tag: str | None = None) -> Later:
        if not self.plan.claim(name):
            return None
        self.has_paired = True
        if self._ranks and self.plan.kind(name) == "ranks" and not isinstance(obj, RankValues):
            raise MismatchError(f"{name!r} was saved as a value per rank; wrap it in PerRank")
        if (
            obj.__class__ is dict
            and not obj
            and self.survey.has_shards
            and self.plan.has_blobs(name)
        ):
            raise cannot_be_sharded(name)
        value = self.read(name)
        if (
            type(obj) not in SCALARS
            and self._stays(obj, name, mode, tag)
            and kinds.is_alike(obj, value)
        ):
            assign = functools.partial(kinds.assign, obj, value)
            self.actions.append(assign)
            if Mode.FRESH in mode and kinds.is_generator(obj):
                # The owner's `load_state_dict` may reseed its generator before copying the state
                # from the one it is given. They are one object, so it is set again at the end.
                self.last_actions.append(assign)
            return None
        return lambda: value

    def _stays(self, obj: Any, name: str | None, mode: Mode, tag: str | None) -> bool:
        """Whether the object itself takes the saved value, and its parent goes on holding it."""
        if Mode.IN_STATE in mode and isinstance(obj, kinds.COLLECTIONS):
            return False
        # An object that is in two places now may have been two objects when it was saved. If their
        # values differ, it takes the first, and the second place gets a new object.
        first = self._names.setdefault(id(obj), name)
        return kinds.is_mutable(obj, tag) and (first == name or self.plan.are_equal(first, name))

    def _tagged(self, obj: Tagged, name: str | None, mode: Mode) -> Later:
        later = self.restore(obj.value, name, mode)
        if later is None:
            return None

        def rebuild() -> Tagged:
            new = later()
            return new if isinstance(new, Tagged) else Tagged(obj.tag, new)

        return rebuild

    def _container(
        self, obj: Any, name: str | None, mode: Mode, found: Found, *, is_strict: bool
    ) -> Later:
        parts, plan = found.parts, self.plan
        assert parts is not None
        is_saved_alike = plan.kind(name) == ("list" if parts.is_list else "map")
        is_flat = all(type(child) in SCALARS for child in parts.children.values())
        if not is_strict and (is_flat or not is_saved_alike):
            if found.is_firm and plan.has_blobs(name) and not is_saved_alike:
                raise UnsupportedError(f"{name!r} holds tensors under keys that have no flat names")
            return self._value(obj, name, mode, found.tag)
        if isinstance(obj, collections.deque) and is_saved_alike:
            if self.read(joined(name, "maxlen")) != obj.maxlen:
                raise MismatchError(f"{name!r} was saved with another maxlen")
        elif is_optimizer_state(obj) and is_strict:
            from .optimizers import leave_out_idle

            leave_out_idle(self, obj, name)
        if is_saved_alike and not plan.keys(name):
            plan.pass_over(name)

        is_copied = Mode.IN_STATE in mode and isinstance(obj, kinds.COLLECTIONS)
        stays = self._stays(obj, name, mode, found.tag)
        if not (stays or is_copied or is_strict) and kinds.is_mutable(obj, found.tag):
            return self._value(None, name, mode)
        inner = mode & ~(Mode.IN_STATE | Mode.FRESH) if stays else mode
        children, changes = {}, {}
        keys = list(parts.children) if is_strict else plan.keys(name)
        if isinstance(obj, collections.OrderedDict) and self._is_resume and not self._ranks:
            places = {key: at for at, key in enumerate(plan.keys(name))}
            keys.sort(key=lambda key: places.get(key, len(places)))
        for key in keys:
            child, child_name = parts.children.get(key), joined(name, key)
            if child_name in self.left_out:
                continue
            children[key] = child
            # torch's notes of its modules' versions have no flat name.
            if key == "_metadata" and plan.kind(child_name) is None:
                children[key] = child or Tagged("attribute", {})
            elif later := self.restore(child, child_name, inner):
                changes[key] = later
        is_done = not changes and list(children) == list(parts.children) and parts.are_its_own
        if is_done and not is_copied:
            return None

        def rebuild() -> Any:
            new = children | {key: later() for key, later in changes.items()}
            return parts.rebuild(list(new.values()) if parts.is_list else new)

        if not stays:
            return rebuild
        self.actions.append(lambda: kinds.assign(obj, rebuild()))
        return None

    def tensor(self, tensor: Any, name: str, mode: Mode) -> Later:
        plan = self.plan
        self.has_paired |= plan.kind(name) is not None
        if self.survey.is_sharded(tensor) and (self._ranks or type(tensor).__name__ != "Tensor"):
            self._shards(tensor, name)
        elif Mode.FRESH in mode and self._stand_ins.can_stand_in_for(tensor):
            if not is_dense(tensor):
                return self._value(None, name, mode)
            stand_ins = self._stand_ins
            later = self.tensor(stand_ins.given_for(tensor), name, mode & ~Mode.FRESH)
            return later or (lambda: stand_ins.given_for(tensor) if plan.kind(name) else tensor)
        elif is_dense(tensor) and (plan.form(name) or not plan.kind(name)):
            target = self.targets.of(name, tensor)
            if Mode.AS_SAVED in mode and not plan.fits(name, target):
                return self._value(None, name, mode)
            plan.fill(name, target)
        elif plan.claim(name):
            value = self.read(name)
            form = [getattr(value, field, None) for field in ("dtype", "shape")]
            if isinstance(value, type(tensor)) and form == [tensor.dtype, tensor.shape]:
                self.actions.append(functools.partial(_copy, tensor, value))
            elif Mode.AS_SAVED in mode:
                return lambda: value
            else:
                raise MismatchError(f"{name!r} was not saved as a tensor of this type and shape")
        return None

    def _shards(self, tensor: Any, name: str) -> None:
        from .._values.shards import boxes_of

        if self._ranks is None:
            raise UnsupportedError(f"{name!r} is one rank's share; see parablob.dcp.load")
        shape, boxes = boxes_of(tensor)
        for origin, values in boxes:
            if values.is_meta:
                raise InvalidError(
                    f"{name!r} is on the meta device, and has no memory to load into"
                )
            self.plan.fill(name, self.targets.of(name, values), (shape, origin))
        if not boxes and self.plan.kind(name):
            self.plan.claim(name)

    def _jax_array(self, array: Any, name: str | None, mode: Mode) -> Later:
        from .jax_trees import read_like

        value = read_like(self.plan, name, array, must_fit=Mode.AS_SAVED not in mode)
        self.has_paired |= value is not array
        return lambda: value

    def _own(self, marked: PerRank, name: str, ranks: Ranks) -> None:
        self.has_own_values = True
        if not self.plan.claim(name):
            return
        if self.plan.kind(name) != "ranks":
            raise MismatchError(f"{name!r} was not saved as a value per rank")
        if ranks.fit(len(self.plan.keys(name)), repr(name), is_optional=marked.optional):
            later = self.restore(marked.value, joined(name, ranks.rank), Mode.AS_SAVED)
            if later:
                self.actions.append(lambda: setattr(marked, "value", later()))

    def _stateful(self, obj: Any, name: str | None) -> None:
        if not hasattr(obj, "load_state_dict"):
            raise UnsupportedError(f"{name!r} has a state_dict and no load_state_dict")
        if is_a(obj, "torch.nn", "Module"):
            from .modules import restore_module

            restore_module(self, obj, name)
            return
        first = self._names.setdefault(id(obj), name)
        if first != name and self.plan.kind(name) and not self.plan.are_equal(first, name):
            raise MismatchError(f"{first!r} and {name!r} are one object, and were saved as two")
        restore: Callable[[Walker, Any, str | None], None] = Walker.through_state
        if is_a(obj, "torch.optim", "Optimizer"):
            from .optimizers import restore_optimizer as restore
        if self._state_steps is None:
            restore(self, obj, name)
        else:
            self._state_steps.append(lambda: restore(self, obj, name))

    def through_state(self, obj: Any, name: str | None, *, is_strict: bool = False) -> None:
        """Plans a call of the object's `load_state_dict` with the saved state.

        The objects that its present `state_dict` shows are restored in place where they can be.
        """
        if not self.plan.kind(name) and not self.plan.names_left(f"{name}."):
            self.plan.claim(name)
            return
        state = self.survey.state_of(obj)
        is_firm = state is not None and self.survey.of(state, name, in_state=True).is_firm
        # Among several ranks, a state may show only this rank's share of what was saved.
        is_strict |= is_firm and (
            not self.plan.kind(name) or bool(self._ranks and self._ranks.count > 1)
        )
        mode = Mode.IN_STATE if is_strict else Mode.STATE
        is_filled = self.choices.fills_states or is_a(obj, "torch.nn", "Module")
        outer, stand_ins = self._stand_ins, StandIns()
        self._stand_ins = stand_ins
        later = self.restore(state, name, mode if is_filled else mode | Mode.FRESH)
        self._stand_ins = outer

        def load() -> None:
            try:
                obj.load_state_dict(later() if later else state)
                if later and stand_ins.take_back(obj):
                    obj.load_state_dict(later())
            except RuntimeError as cause:
                if isinstance(cause, Error):
                    raise
                raise MismatchError(f"{name!r}: {' '.join(str(cause).split())}") from cause

        actions = self.last_actions if isinstance(obj, GlobalRandom) else self.actions
        actions.append(load)
        if is_stateful_loader(obj):
            # Asking for its state makes the loader start its iterator, which draws random numbers.
            # That must happen before the global generators are restored.
            actions.append(obj.state_dict)


def cannot_be_sharded(name: str | None) -> MismatchError:
    return MismatchError(
        f"{name!r} is empty, so its saved tensors cannot be sharded; pass the model beside its "
        "optimizer, or get the optimizer's state from torch's get_state_dict"
    )


def _copy(tensor: Any, value: Any) -> None:
    """Restores a tensor that is not saved as a single blob, such as a sparse one."""
    if isinstance(tensor, np.ndarray):
        tensor[...] = value
    else:
        import torch

        with torch.no_grad():
            tensor.copy_(value)
    if type(tensor).__module__.partition(".")[0] not in ("numpy", "torch") and is_dense(tensor):
        vars(tensor).update(vars(value))
