"""Finding the tensors of a nest that a load is to fill."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from ._encode import array_capsule
from ._errors import UnsupportedError
from ._native import flat_part


class _ArrayTarget:
    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        is_plain = array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative
        self._array = array
        self._staged = array if is_plain else np.empty(array.shape, array.dtype.newbyteorder("="))
        self.capsule = array_capsule(self._staged)

    def finish(self) -> None:
        if self._staged is not self._array:
            self._array[...] = self._staged


class Targets:
    def __init__(self, nest: Any) -> None:
        self._named: list[tuple[str, Any]] = []
        self._by_view: dict[object, Any] = {}
        self._copied_states: list[tuple[Any, Any]] = []
        self._visit(nest, None)

    def _visit(self, obj: Any, name: str | None) -> None:
        torch, label = sys.modules.get("torch"), "blob" if name is None else name
        if isinstance(obj, np.ndarray):
            self._named.append((label, _ArrayTarget(obj)))
        elif torch and isinstance(obj, torch.Tensor):
            self._named.append((label, self._tensor(obj, label)))
        elif torch and isinstance(obj, torch.nn.Module):
            state = obj.state_dict(keep_vars=True)
            own = {id(tensor) for tensor in [*obj.parameters(), *obj.buffers()]}
            # Extra state and hooks may give copies, which only load_state_dict takes back.
            if not own.issuperset(map(id, state.values())):
                self._copied_states.append((obj, state))
            self._visit(state, name)
        elif isinstance(obj, Mapping | list | tuple):
            for key, item in obj.items() if isinstance(obj, Mapping) else enumerate(obj):
                self._visit(item, flat_part(key) if name is None else f"{name}.{flat_part(key)}")
        elif hasattr(obj, "state_dict"):
            raise UnsupportedError(
                f"{label!r}: a {type(obj).__name__} has more state than tensors; "
                "give its load_state_dict what parablob.load returns"
            )

    def _tensor(self, tensor: Any, name: str) -> Any:
        import torch

        from ._torch import Target, view_key

        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta:
            raise UnsupportedError(f"{name!r} has no plain memory to load into")
        # Tied tensors share their staging too, so that unequal saved values are noticed.
        if (key := view_key(tensor)) not in self._by_view:
            self._by_view[key] = Target(tensor)
        return self._by_view[key]

    def capsules(self) -> list[tuple[str, object]]:
        return [(name, target.capsule) for name, target in self._named]

    def finish(self, missing: set[str]) -> None:
        for name, target in self._named:
            if name not in missing:
                target.finish()
        for module, state in self._copied_states:
            module.load_state_dict(state)
