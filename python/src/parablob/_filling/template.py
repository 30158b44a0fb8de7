"""Loading a tree like one of JAX's, whose arrays cannot be filled in place."""

from typing import Any

import jax
import numpy as np

from .. import _native
from .._decode import Decoder
from .._errors import MismatchError
from .._values.jax_types import flat_name, is_key
from .saved import Saved, buffers, unread


def _form(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}"


def _leaf(name: str, node: Any, like: Any, path: str) -> Any:
    is_jax = isinstance(like, jax.Array | jax.ShapeDtypeStruct)
    wants_jax = not isinstance(like, np.ndarray | np.generic) and not (
        is_jax and not is_key(like) and not like.weak_type
    )
    value = _native.decode(node, Decoder("jax" if wants_jax else "numpy", None))
    if not hasattr(like, "shape"):
        return value
    # A step that is a plain 0 when a state is made is an array after an update.
    if not hasattr(value, "shape"):
        value = jax.numpy.asarray(value)
    if _form(value) != _form(like):
        raise MismatchError(f"{path}: {name!r} is {_form(like)}, and was saved as {_form(value)}")
    return jax.device_put(value, like.sharding) if is_jax else value


def load_like(file: _native.File, template: Any) -> Any:
    """One leaf is read at a time, and goes where the template's lies."""
    leaves, structure = jax.tree_util.tree_flatten_with_path(template)
    names = [flat_name(path) for path, _ in leaves]
    saved = Saved(file.tree(unread), set(names).__contains__).values
    if missing := [name for name in names if name not in saved]:
        raise MismatchError(f"{file.path}: missing from the state: {missing[:5]}")
    # Leaving out a whole part is a choice. Leaving out some of one is most likely a mistake.
    parts, wanted = {name.partition(".")[0] for name in names}, set(names)
    left = (name for name in saved if name not in wanted and name.partition(".")[0] in parts)
    if unused := [name for name in left if any(buffers(saved[name]))]:
        raise MismatchError(f"{file.path}: in the state but not loaded: {unused[:5]}")
    pairs = zip(names, leaves, strict=True)
    return jax.tree_util.tree_unflatten(
        structure, [_leaf(name, saved[name], like, file.path) for name, (_, like) in pairs]
    )
