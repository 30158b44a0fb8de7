"""Finding what a nest of objects holds, and filling it from a checkpoint."""

import random
import sys
import warnings
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _native
from .._decode import Decoder
from .._encode import is_stateful
from .._errors import InvalidError, MismatchError, MissingError, UnsupportedError
from .._random import GlobalRandom, is_captured, restore_rng
from .._values.arrays import ours
from .saved import Rename, Saved, buffer_of, buffers, joined, unread, without_companions
from .transfer import ArrayTarget, Transfer


@dataclass(frozen=True)
class LoadReport:
    """The names that a load that is not strict could not pair up."""

    missing: list[str]
    unused: list[str]


@dataclass(frozen=True, kw_only=True)
class Choices:
    strict: bool = True
    key: str | None = None
    rename: Rename | None = None
    cast: bool = False
    device: Any = None
    is_resume: bool = False
    """Plain values are replaced, and saved parts that the nest lacks at its top are left out."""
    refreshes: bool = False
    """The targets most likely hold an earlier step, so staging starts from their values."""


def _is_a(obj: Any, module: str, name: str) -> bool:
    """If a framework has not been imported, the object cannot be one of its."""
    return module in sys.modules and isinstance(obj, getattr(sys.modules[module], name))


def _restorer(obj: Any) -> Callable[[Any], object] | None:
    """For an object that takes its saved value whole."""
    if isinstance(obj, random.Random):
        return lambda saved: obj.setstate(saved.getstate())
    if isinstance(obj, np.random.RandomState):
        return lambda saved: obj.set_state(saved.get_state(legacy=False))
    if isinstance(obj, np.random.Generator):
        return lambda saved: setattr(obj.bit_generator, "state", saved.bit_generator.state)
    if _is_a(obj, "torch", "Generator"):
        return lambda saved: obj.set_state(saved.get_state())
    if _is_a(obj, "torchdata.stateful_dataloader", "StatefulDataLoader"):
        # Asked for its state, it makes its iterator now, and draws from the global generators
        # before they are restored.
        return lambda saved: (obj.load_state_dict(saved), obj.state_dict())
    return (
        obj.load_state_dict if is_stateful(obj) and not _is_a(obj, "torch.nn", "Module") else None
    )


def _items(obj: Any) -> list[tuple[Any, Any]]:
    if isinstance(obj, Mapping):
        return list(obj.items())
    if isinstance(obj, tuple) and hasattr(obj, "_fields"):
        return list(zip(obj._fields, obj, strict=True))
    return list(enumerate(obj)) if isinstance(obj, list | tuple) else []


def _is_filled_in_place(obj: Any) -> bool:
    is_tensor = isinstance(obj, np.ndarray) or _is_a(obj, "torch", "Tensor")
    is_object = is_stateful(obj) or _restorer(obj) is not None
    return is_tensor or is_object or any(_is_filled_in_place(item) for _, item in _items(obj))


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(f'"{name}"' for name in map(_escaped, names[:5])) + more


def _escaped(name: str) -> str:
    return name if name.isprintable() else repr(name)[1:-1]


class Nest:
    def __init__(self, target: Any, choices: Choices) -> None:
        self._choices = choices
        self._tensors: list[tuple[str, Any]] = []
        self._modules: list[tuple[str | None, Any, dict[str, Any]]] = []
        self._objects: list[tuple[str, Callable[[Any], object]]] = []
        self._last: list[tuple[str, Callable[[Any], object]]] = []
        """The global generators, from which the others may draw as they are restored."""
        self._parts = [_native.flat_part(key) for key, _ in _items(target)]
        self._visit(target, None)

    def _visit(self, obj: Any, name: str | None) -> None:
        if isinstance(obj, np.ndarray) or _is_a(obj, "torch", "Tensor"):
            self._tensors.append(("blob" if name is None else name, obj))
        elif _is_a(obj, "torch.nn", "Module"):
            self._modules.append((name, obj, obj.state_dict(keep_vars=True)))
        elif restore := _restorer(obj):
            (self._last if isinstance(obj, GlobalRandom) else self._objects).append(
                (name or "", restore)
            )
        elif _is_a(obj, "jax", "Array"):
            raise UnsupportedError(
                f"{name!r}: JAX's arrays cannot change; use load(..., like=tree)"
            )
        elif self._choices.is_resume and isinstance(obj, dict) and "param_groups" in obj:
            raise InvalidError(f"{name!r}: pass the optimizer itself, not its state_dict")
        else:
            for key, item in _items(obj):
                self._child(obj, key, item, joined(name, _native.flat_part(key)))

    def _child(self, parent: Any, key: Any, item: Any, name: str) -> None:
        if not self._choices.is_resume:
            self._visit(item, name)
        elif is_captured(item):
            self._last.append((name, lambda saved: restore_rng(item.update(saved) or saved)))
        elif _is_filled_in_place(item) or (isinstance(item, dict) and "param_groups" in item):
            self._visit(item, name)
        elif type(item).__name__ == "DataLoader":
            raise UnsupportedError(f"{name!r}: wrap the DataLoader in parablob.Resumable")
        elif isinstance(parent, MutableMapping | list):
            self._objects.append((name, lambda saved: parent.__setitem__(key, saved)))
        else:
            raise UnsupportedError(f"{name!r} cannot be replaced; put it in a list or a dict")

    def _implied_key(self, tree: Any) -> str | None:
        """A lone module follows the "model" of a training state."""
        choices = self._choices
        if (
            not choices.refreshes
            or choices.rename
            or [name for name, *_ in self._modules] != [None]
        ):
            return choices.key
        own = {name.replace("_orig_mod.", "") for name in self._modules[0][2]}
        names = {name.replace("_orig_mod.", "") for name in Saved(tree, lambda _: False).values}
        return (
            "model" if len({f"model.{name}" for name in own} & names) > len(own & names) else None
        )

    def _saved(self, file: _native.File) -> Saved:
        tree = file.tree(unread)
        key, rename = self._choices.key or self._implied_key(tree), self._choices.rename
        objects = {
            joined(key, name) if name else key or "" for name, _ in self._objects + self._last
        }
        # A module's entries that are not tensors, such as a quantized layer's packed weights.
        endings = {"_extra_state"} | {
            name.rpartition(".")[2]
            for _, _, state in self._modules
            for name, value in state.items()
            if not _is_a(value, "torch", "Tensor")
        }
        saved = Saved(
            without_companions(tree) if key is None else tree,
            lambda name: name in objects or name.rpartition(".")[2] in endings,
        )
        if key is not None:
            tops = list(dict.fromkeys(name.partition(".")[0] for name in saved.values))
            saved.keep_under(key)
            if not saved.values:
                raise MissingError(f"{file.path}: there is no {key!r}; it holds {_listed(tops)}")
            if "" in saved.values and not self._objects:
                saved.values["blob"] = saved.values.pop("")
        if rename is not None:
            saved.rename(rename)
        return saved

    def fill(self, file: _native.File) -> LoadReport:
        saved, load = self._saved(file), _Load(self._choices)
        try:
            wanted = [name for name, _ in self._objects + self._last]
            values = load.decode(
                {name: saved.values.pop(name) for name in wanted if name in saved.values}
            )
            load.missing += [name for name in wanted if name not in values]
            for name, tensor in self._tensors:
                load.tensor(name, tensor, saved)
            for prefix, module, state in self._modules:
                load.module(prefix, module, state, saved)
            report = self._report(load, saved)
        except MismatchError as error:
            error.file = error.file or file.path
            text = str(error) if str(error).startswith(file.path) else f"{file.path}: {error}"
            if any(getattr(node, "tag", "").startswith("gguf.") for node in load.given.values()):
                text += "; it has quantized tensors, which `parablob convert --dtype` expands"
            error.args = (text,)
            raise
        load.finish()
        for name, restore in self._objects + self._last:
            if name in values:
                restore(values[name])
        self._warn_of_meta()
        return report

    def _report(self, load: "_Load", saved: Saved) -> LoadReport:
        left = load.unexpected | saved.values
        if self._choices.is_resume and self._parts:
            starts = tuple(f"{part}." for part in self._parts)
            left = {name: node for name, node in left.items() if name.startswith(starts)}
        # A second name for a storage that is loaded anyway is not left out.
        used = {
            blob.storage
            for name, node in load.given.items()
            if name not in left
            for blob in buffers(node)
        }
        unused = [
            name
            for name, node in left.items()
            if any(blob.storage not in used for blob in buffers(node))
        ]
        report = LoadReport(load.missing + load.untied(), unused)
        lists = (
            ("missing from the state", report.missing),
            ("in the state but not loaded", unused),
        )
        # A follower that took nothing would go on serving its old weights.
        is_strict = self._choices.strict or (self._choices.refreshes and not used)
        if is_strict and (report.missing or unused):
            raise MismatchError(
                "; ".join(f"{what}: {_listed(names)}" for what, names in lists if names)
            )
        return report

    def _warn_of_meta(self) -> None:
        for prefix, module, state in self._modules:
            unsaved = (
                name
                for name, buffer in module.named_buffers()
                if buffer.is_meta and name not in state
            )
            if names := [joined(prefix, name) for name in unsaved]:
                message = "these buffers are in no state_dict, and stay on the meta device"
                warnings.warn(f"{message}: {_listed(names)}", stacklevel=4)


class _Load:
    """One attempt to fill a nest. Values are taken out of `saved` as they find their place."""

    def __init__(self, choices: Choices) -> None:
        self._choices = choices
        self._transfer = Transfer(cast=choices.cast, refreshes=choices.refreshes)
        self._copies: list[Callable[[], object]] = []
        self._absent: list[tuple[str, object]] = []
        """Tensors that have no saved value, and their views. One may be tied to one that has."""
        self._in_flight: Any = None
        self.missing: list[str] = []
        self.given: dict[str, Any] = {}
        self.unexpected: dict[str, Any] = {}

    def decode(self, nodes: dict[str, Any]) -> dict[str, Any]:
        values: dict[str, Any] = _native.decode(nodes, Decoder(None, None))
        return values

    def _target(self, name: str, tensor: Any) -> Any:
        """None for one that no blob can fill, such as a sparse tensor."""
        if isinstance(tensor, np.ndarray):
            return ArrayTarget(name, tensor) if ours(tensor.dtype) else None
        from .tensors import InFlight, TensorTarget, is_dense

        _refuse_shards(name, tensor)
        self._in_flight = self._in_flight or InFlight()
        return (
            TensorTarget(tensor, self._in_flight, self._choices.device)
            if is_dense(tensor)
            else None
        )

    def tensor(self, name: str, tensor: Any, saved: Saved) -> None:
        target = self._target(name, tensor)
        if name not in saved.values:
            self._absent.append((name, target and target.view))
            return
        node = self.given[name] = saved.values.pop(name)
        if target and (source := buffer_of(node)):
            self._transfer.add(name, source, target)
            return
        value = self.decode({name: node})[name]
        is_alike = isinstance(value, np.ndarray) == isinstance(tensor, np.ndarray) and hasattr(
            value, "dtype"
        )
        if (
            not is_alike
            or value.shape != tensor.shape
            or (value.dtype != tensor.dtype and not self._choices.cast)
        ):
            raise MismatchError(f"{name!r} was not saved as a tensor of this type and shape")
        if isinstance(tensor, np.ndarray):
            self._copies.append(lambda: np.copyto(tensor, value))
        else:
            self._copies.append(sys.modules["torch"].no_grad()(lambda: tensor.copy_(value)))

    def module(self, prefix: str | None, module: Any, state: dict[str, Any], saved: Saved) -> None:
        import torch

        from .._values.tensors import view_key
        from . import modules
        from .tensors import is_dense

        start, own = "" if prefix is None else f"{prefix}.", modules.own_names(module)
        views = {}
        for key, value in state.items():
            if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
                _refuse_shards(start + key, value)
                views[key] = view_key(value) if is_dense(value) else None
        names = {own(name[len(start) :]): name for name in saved.values if name.startswith(start)}
        nodes = {key: saved.values.pop(name) for key, name in names.items()}
        self.given |= {names[key]: node for key, node in nodes.items()}
        blobs = {
            key: None if key.endswith("_extra_state") else buffer_of(node)
            for key, node in nodes.items()
        }
        others = self.decode({key: node for key, node in nodes.items() if blobs[key] is None})
        versions = {
            own(path[len(start) :]): dict(version)
            for path, version in self.decode(saved.versions).items()
            if f"{path}.".startswith(start)
        }
        entries = {key: blob or others[key] for key, blob in blobs.items()}
        missing, unexpected = modules.load(
            module, start, entries, versions, self._transfer, self._choices.device
        )
        self._absent += [(start + key, views.get(key)) for key in missing]
        self.unexpected |= {names[key]: nodes[key] for key in unexpected if key in nodes}

    def untied(self) -> list[str]:
        return [name for name, view in self._absent if view not in self._transfer]

    def finish(self) -> None:
        self._transfer.run()
        for copy in self._copies:
            copy()


def _refuse_shards(name: str, tensor: Any) -> None:
    if hasattr(tensor, "__create_write_items__") or hasattr(tensor, "local_shards"):
        raise UnsupportedError(f"{name!r} is one rank's share; see parablob.dcp.load")
