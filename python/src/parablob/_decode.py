"""The hook that the native code calls for each tensor and each tagged value."""

import functools
import importlib.util
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from ._errors import DamagedError, Error, InvalidError, warn
from ._native import Buffer, File, Tagged
from ._types import DECODERS, Classes, full_name
from ._values import arrays, classes, pickled, standard
from ._values.dtypes import PLAIN

Framework = Literal["torch", "numpy", "jax"]

_OWN = standard.DECODERS | arrays.DECODERS | pickled.DECODERS
_SCALAR_TYPES = {full_name(cls): cls for cls in (*standard.FACTORIES, *np.sctypeDict.values())}
CLASS_TAG = re.compile(
    r"parablob\.(object|enum|namedtuple|subclass|mapping|keywords):(.*)", re.DOTALL
)


def device_for(map_location: Any) -> Any:
    """The device that torch's `map_location` asks for. Our files do not record devices, so a dict
    or a function is asked where it would put a tensor from the CPU.
    """
    if isinstance(map_location, Mapping):
        return map_location.get("cpu")
    if callable(map_location):
        import torch

        return getattr(map_location(torch.UntypedStorage(1), "cpu"), "device", None)
    return map_location


class Decoder:
    """Turns the library's values into Python's. With no framework, what was saved as a NumPy array
    comes back as one, and other tensors are torch's if torch is installed.
    """

    def __init__(self, framework: Framework | None, device: Any) -> None:
        if framework not in (None, "torch", "numpy", "jax"):
            raise InvalidError(f"the framework is 'torch', 'numpy' or 'jax', not {framework!r}")
        if framework == "numpy" and device is not None and str(device) != "cpu":
            raise InvalidError(f"NumPy has no device {device!r}")
        self._framework, self._device = framework, device
        self._array = arrays.ArrayMaker()

    def anew(self) -> "Decoder":
        """A decoder with the same choices, for another read."""
        return Decoder(self._framework, self._device)

    @functools.cached_property
    def classes(self) -> Classes:
        return Classes()

    @functools.cached_property
    def _uses_torch(self) -> bool:
        if self._framework is None:
            return self._device is not None or importlib.util.find_spec("torch") is not None
        return self._framework == "torch"

    @functools.cached_property
    def _tensor(self) -> Callable[[Buffer], Any]:
        if self._framework == "jax":
            return lambda buffer: self._of_jax("parablob.jax.array", arrays.row_major(buffer))
        if not self._uses_torch:
            return self._array
        from ._values.tensors import tensor_maker

        return tensor_maker(self._device)

    def placer(self) -> Any:
        """A `Placer`, which allocates tensors on an accelerator to be read into, or None."""
        if self._device is None or not self._uses_torch:
            return None
        from ._objects import placing

        return placing.Placer(self._device) if placing.is_accelerator(self._device) else None

    def reads_one_at_a_time(self) -> bool:
        """Whether to read each tensor only when the one before has been moved to its device.

        JAX's arrays cannot be filled in place, so this bounds the memory used on the host.
        """
        if self._framework != "jax":
            return False
        import jax

        return bool(jax.default_backend() != "cpu")

    def _of_jax(self, tag: str, value: Any) -> Any:
        import jax

        from ._values import jax_types

        device = self._device if self._framework == "jax" else None
        return jax_types.decode(
            tag, value, jax.devices(device)[0] if isinstance(device, str) else device
        )

    def warn_of(self, file: File) -> None:
        """Gives the file's warnings, except those about pickled classes that Python can rebuild."""
        for kind, text, name in file.warnings:
            is_unknown_class = kind == "UnknownClass"
            if not (is_unknown_class and name and self._can_rebuild(name)):
                warn(kind, text, name)

    def _can_rebuild(self, name: str) -> bool:
        return pickled.is_known(name) or bool(self.classes.named(name))

    def __call__(self, tag: str | None, value: Any) -> Any:
        if tag is None:
            return self._tensor(value)
        if tag in DECODERS:
            return DECODERS[tag](self._tensor(value) if isinstance(value, Buffer) else value)
        try:
            if not isinstance(value, Buffer):
                return self._built_in(tag, value)
            if tag.startswith(("numpy.", "parablob.jax.")):
                return self._of_array(tag, value)
            return self._built_in(tag, self._tensor(value))
        except Error:
            raise
        except (
            TypeError,
            ValueError,
            LookupError,
            AttributeError,
            ArithmeticError,
            re.error,
        ) as cause:
            raise DamagedError(f"a value tagged {tag!r} is not valid: {cause}") from cause
        except RuntimeError as cause:
            if isinstance(value, Buffer):
                # Making a tensor fails for reasons outside the file, such as a missing device.
                raise
            raise DamagedError(f"a value tagged {tag!r} is not valid: {cause}") from cause

    @property
    def _uses_jax(self) -> bool:
        return self._framework == "jax" or (self._framework is None and "jax" in sys.modules)

    def _of_array(self, tag: str, buffer: Buffer) -> Any:
        if tag == "numpy.bytes":
            return arrays.row_major(buffer)
        if tag.startswith("parablob.jax.") and self._uses_jax:
            return self._of_jax(tag, arrays.row_major(buffer))
        # A cast may have given an array a type that only torch has.
        is_cast = tag in ("numpy.ndarray", "numpy.generic") and buffer.dtype not in PLAIN
        if is_cast or not arrays.can_hold(buffer):
            return self._tensor(buffer)
        if tag == "numpy.generic":
            return arrays.row_major(buffer)[()]
        return self._tensor(buffer) if self._framework in ("torch", "jax") else self._array(buffer)

    def _built_in(self, tag: str, value: Any) -> Any:
        if tag in _OWN:
            return _OWN[tag](value)
        if tag == "class":
            return self._class(value)
        if found := CLASS_TAG.fullmatch(tag):
            return self._instance(tag, found[2], value)
        if tag.startswith("pickle:"):
            name = tag.removeprefix("pickle:")
            return pickled.decode(name, value, self.classes.named(name), lambda: self._uses_torch)
        if tag.startswith("parablob.jax.") and self._uses_jax:
            return self._of_jax(tag, value)
        if (tag == "requires_grad" or tag.startswith("torch.")) and self._uses_torch:
            from ._values import torch_types

            return torch_types.decode(tag, value, self.classes)
        if tag in ("requires_grad", "torch.nn.Parameter", "parablob.jax.other"):
            return value
        return tuple(value) if tag == "torch.Size" else Tagged(tag, value)

    def _class(self, name: str) -> Any:
        usual = name.replace("__builtin__.", "builtins.")
        if cls := self.classes.named(name) or _SCALAR_TYPES.get(usual):
            return cls
        if name.startswith("torch.") and name.count(".") == 1 and self._uses_torch:
            from ._values.torch_types import CONSTANTS

            # Pickle names memory formats and the like as it does classes.
            return CONSTANTS.get(name.removeprefix("torch."), Tagged("class", name))
        return ... if usual == "builtins.Ellipsis" else Tagged("class", name)

    def _instance(self, tag: str, name: str, value: Any) -> Any:
        cls = self.classes.named(name)
        if cls is None and name.startswith("torch.return_types.") and self._uses_torch:
            import torch

            cls = {full_name(each): each for each in torch.return_types.all_return_types}.get(name)
        if isinstance(cls, type):
            return classes.rebuild(cls, tag, value)
        is_fields = isinstance(value, dict) and not tag.startswith("parablob.namedtuple")
        # JAX takes any object but a plain container for a leaf, so it gets the fields as a dict.
        return value if is_fields and self._framework == "jax" else classes.as_data(tag, value)
