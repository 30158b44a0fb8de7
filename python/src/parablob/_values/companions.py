"""The files that lay beside the weights in a Trainer's folder, such as the optimizer.

`load` gives these *companions* as attributes of the state dict. As keys, they would make the
model's `load_state_dict` fail.
"""

import functools
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from .standard import ENCODERS, fill_mapping


def as_attributes(state: Any, companions: list[str]) -> Any:
    """Turns companions that have been read with the weights from keys into attributes."""
    if type(state) not in (dict, OrderedDict):
        return state
    weights = state if isinstance(state, OrderedDict) else OrderedDict(state)
    for name in companions:
        setattr(weights, name, weights.pop(name).value)
    return weights


class Weights(OrderedDict[Any, Any]):
    """A state dict that reads each companion when it is first used, since Adam's moments alone are
    twice the size of the weights.
    """

    __slots__ = ("_companions", "_read")

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._companions: list[str] = []
        self._read: Callable[[str], Any]

    @classmethod
    def beside(
        cls, entries: dict[Any, Any], companions: list[str], read: Callable[[str], Any]
    ) -> "Weights":
        if "torch" in sys.modules:
            _register_with_torch()
        if "jax" in sys.modules:
            _register_with_jax()
        weights = cls()
        fill_mapping(weights, entries)
        weights._companions, weights._read = companions, read
        return weights

    def __getattr__(self, name: str) -> Any:
        if name not in self._companions:
            raise AttributeError(f"the state dict has no attribute {name!r}")
        return vars(self).setdefault(name, self._read(name))

    def __delattr__(self, name: str) -> None:
        if name in self._companions:
            self._companions.remove(name)
            vars(self).pop(name, None)
        else:
            super().__delattr__(name)

    def __dir__(self) -> list[str]:
        return list({*super().__dir__(), *self._companions})

    def _whole(self) -> OrderedDict[Any, Any]:
        """A plain `OrderedDict` with every companion read, so that a copy or a save loses none."""
        whole = OrderedDict(self)
        vars(whole).update({name: getattr(self, name) for name in self._companions} | vars(self))
        return whole

    def __reduce__(self) -> Any:
        return self._whole().__reduce__()


ENCODERS[Weights] = lambda weights: ENCODERS[OrderedDict](weights._whole())


# The tree functions of torch and JAX would take an unknown subclass of a dict for one leaf.
@functools.cache
def _register_with_torch() -> None:
    from torch.utils import _pytree

    node = _pytree.SUPPORTED_NODES[OrderedDict]
    _pytree.register_pytree_node(
        Weights, node.flatten_fn, node.unflatten_fn, flatten_with_keys_fn=node.flatten_with_keys_fn
    )


@functools.cache
def _register_with_jax() -> None:
    from jax import tree_util

    # The tree is rebuilt as a plain `OrderedDict`, which JAX's annotations do not allow for.
    cls: Any = Weights
    tree_util.register_pytree_with_keys(
        cls,
        lambda state: ([(tree_util.DictKey(key), it) for key, it in state.items()], tuple(state)),
        lambda keys, values: OrderedDict(zip(keys, values, strict=True)),
    )
