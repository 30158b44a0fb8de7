"""What `load` returns for a Trainer's folder."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from .standard import ENCODERS, fill_mapping


class Weights(OrderedDict[Any, Any]):
    """A state dict whose attributes are the files that lay beside it, such as the optimizer.

    As keys, those *companions* would make the model's `load_state_dict` fail. Each is read when it
    is first used, since Adam's moments alone are twice the size of the weights.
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
        weights = cls()
        fill_mapping(weights, entries)
        weights._companions, weights._read = companions, read
        return weights

    def __getattr__(self, name: str) -> Any:
        if name not in self._companions:
            raise AttributeError(f"the state dict has no attribute {name!r}")
        return vars(self).setdefault(name, self._read(name))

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
