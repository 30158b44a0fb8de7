"""JAX's arrays, keys and trees. This module is imported only when one of them is met."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from .._native import Buffer, Tagged
from . import arrays, classes
from .windows import Views


def is_key(value: Any) -> bool:
    return bool(jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key))


def _array(array: Any, views: Views) -> Tagged:
    if not array.is_fully_addressable:
        raise TypeError("the array lies on other processes too; gather it with process_allgather")
    if is_key(array):
        return Tagged(f"parablob.jax.key:{jax.random.key_impl(array)}", jax.random.key_data(array))
    name = arrays.ours(array.dtype)
    if name is None:
        return Tagged("parablob.jax.other", np.asarray(array))
    if array.weak_type and not array.shape:
        return Tagged("parablob.jax.weak", arrays.blob(np.asarray(array), views))
    if [device.platform for device in array.devices()] == ["cpu"]:
        return Tagged("parablob.jax.array", arrays.blob(np.asarray(array), views))
    whole = array.addressable_data(0) if array.is_fully_replicated else array
    if capsule := views.loans.capsule(whole):
        return Tagged("parablob.jax.array", capsule)
    # JAX caches the host copy of an array for as long as that array lives. Fetching a temporary
    # copy keeps the whole model from staying on the host.
    read = views.from_devices.reader(array, array.itemsize, lambda box: np.asarray(box.copy()))
    values = views.once(id(array), array, lambda: Buffer.computed(name, array.shape, None, read))
    return Tagged("parablob.jax.array", values)


def part_of(entry: Any) -> Any:
    """The key, the position or the attribute's name in one step of a path."""
    return next(getattr(entry, name) for name in ("key", "idx", "name") if hasattr(entry, name))


def _is_code(value: Any) -> bool:
    return callable(value) or (isinstance(value, tuple) and any(map(_is_code, value)))


def opened(obj: Any) -> tuple[dict[Any, Any], Any]:
    """A node's children by key, and the structure that puts them together again."""
    found, structure = jax.tree_util.tree_flatten_with_path(obj, lambda node: node is not obj)
    return {part_of(path[0]): child for path, child in found}, structure


def is_node(obj: Any) -> bool:
    return not isinstance(obj, tuple | list | dict) and not jax.tree_util.all_leaves([obj])


def rebuilt(obj: Any, parts: dict[Any, Any]) -> Any:
    """The reverse of `_node`. The static fields that are functions stay those of `obj`."""
    children, structure = opened(obj)
    new = structure.unflatten([parts[key] for key in children])
    if static := {key: value for key, value in parts.items() if key not in children}:
        classes.set_attributes(new, static)
    return new


def _node(obj: Any) -> Tagged:
    """Encodes a tree's node as its children, and its static fields that are not functions."""
    children, _ = opened(obj)
    for field in dataclasses.fields(obj) if dataclasses.is_dataclass(obj) else ():
        if not _is_code(value := getattr(obj, field.name)):
            children.setdefault(field.name, value)
    return classes.tagged("mapping" if isinstance(obj, Mapping) else "object", type(obj), children)


def encoder(obj: Any, views: Views) -> Callable[[Any], Any] | None:
    if isinstance(obj, jax.Array):
        return lambda array: _array(array, views)
    return _node if is_node(obj) else None


def to_device(array: Any, device: Any) -> Any:
    """Moves an array to JAX. One that JAX would narrow from 64 bits stays a NumPy array."""
    is_kept = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
    return jax.device_put(array, device) if is_kept else array


def decode(tag: str, value: Any, device: Any) -> Any:
    kind, _, name = tag.partition(":")
    if kind == "parablob.jax.key":
        return jax.random.wrap_key_data(value, impl=name)
    if kind == "parablob.jax.weak":
        weak = jax.numpy.asarray(value.item())
        value = weak if weak.dtype == value.dtype else value
    return to_device(value, device)
