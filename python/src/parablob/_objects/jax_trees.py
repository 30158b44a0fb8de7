"""JAX's arrays, which cannot be filled in place, and trees like a template of them."""

import dataclasses
from typing import Any

import jax
import numpy as np

from .._decode import Decoder
from .._errors import MismatchError
from .._native import Plan, flat_part
from .._values.jax_types import is_key, opened


def _form(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}"


def read_like(plan: Plan, name: str | None, like: Any, *, must_fit: bool = True) -> Any:
    """Reads one saved leaf, and puts it on the devices of `like`, with the same sharding."""
    if not plan.claim(name):
        return like
    is_jax = isinstance(like, jax.Array | jax.ShapeDtypeStruct)
    is_plain = is_jax and not is_key(like) and not like.weak_type
    goes_by_numpy = is_plain or isinstance(like, np.ndarray | np.generic)
    value = plan.read(name, Decoder("numpy" if goes_by_numpy else "jax", None))
    if not hasattr(like, "shape"):
        return value
    # A step that is a plain 0 when a state is made is an array after an update.
    if isinstance(value, int | float | complex):
        value = jax.numpy.asarray(value)
    if hasattr(value, "shape") and _form(value) == _form(like):
        return jax.device_put(value, like.sharding) if is_jax else value
    if must_fit:
        saved = _form(value) if hasattr(value, "shape") else f"a {type(value).__name__}"
        raise MismatchError(f"{name!r} is {_form(like)}, and was saved as {saved}")
    return plan.read(name, Decoder("jax", None))


def tree_like(plan: Plan, name: str | None, like: Any) -> Any:
    """A new tree with the template's structure and static fields, and the saved leaves."""
    if jax.tree_util.all_leaves([like]):
        return read_like(plan, name, like)
    children, structure = opened(like)
    prefix = "" if name is None else f"{name}."
    for field in dataclasses.fields(like) if dataclasses.is_dataclass(like) else ():
        if field.name not in children:
            plan.pass_over(prefix + field.name)
    if not children and not plan.keys(name):
        plan.pass_over(name)
    leaves = [tree_like(plan, prefix + flat_part(key), child) for key, child in children.items()]
    return structure.unflatten(leaves)
