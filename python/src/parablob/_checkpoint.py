"""An open checkpoint."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _native
from ._decode import Decoder, Framework
from ._errors import InvalidError, MissingError, UnsupportedError
from ._objects.restore import LoadReport, Rename, Restore, load_like
from ._values import companions


def load_whole(
    file: _native.File,
    decoder: Decoder,
    like: Any,
    key: str | None,
    *,
    defers_companions: bool = False,
) -> Any:
    if like is not None:
        return load_like(file, like, key)
    if key is not None:
        return file.load_part(decoder, key)
    names = file.companion_names()
    if not names:
        return file.load(decoder)
    if not defers_companions:
        return companions.as_attributes(file.load(decoder), names)
    weights = file.load_without_companions(decoder)
    return companions.Weights.beside(weights, names, lambda it: file.load_part(decoder.anew(), it))


class Checkpoint(Mapping[str, Any]):
    """An open checkpoint: a mapping from flat names to values, which are read when asked for.

    A flat name is a path in the tree, joined by dots. Iteration gives the leaves; the name of a
    subtree can be looked up too.
    """

    def __init__(self, file: _native.File, framework: Framework | None, device: Any) -> None:
        self._opened: _native.File | None = file
        self._decoder = Decoder(framework, device)
        self._decoder.warn_of(file)

    @property
    def _file(self) -> _native.File:
        if self._opened is None:
            raise InvalidError("the checkpoint is closed")
        return self._opened

    @property
    def format(self) -> str:
        return self._file.format

    @property
    def metadata(self) -> dict[str, str]:
        return self._file.metadata

    @property
    def step(self) -> int | None:
        """Its number, if it is a step of a store."""
        return self._file.step

    def __getitem__(self, name: str) -> Any:
        if not isinstance(name, str):
            raise MissingError(f"a flat name is a string, such as {str(name)!r}")
        return self._read(name, None)

    def _read(self, name: str, bounds: list[tuple[int, int]] | None) -> Any:
        return self._file.read(self._decoder.anew(), name, bounds)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._file

    def __iter__(self) -> Iterator[str]:
        return iter(self._file.names())

    def __len__(self) -> int:
        return len(self._file.names())

    def lazy(self, name: str) -> "LazyTensor":
        """A tensor's type and shape, and a way to read a part of it."""
        dtype, shape = self._file.describe(name)
        return LazyTensor(self, name, dtype, tuple(shape))

    def load_into(
        self,
        target: Any,
        *,
        strict: bool = True,
        key: str | None = None,
        rename: Rename | None = None,
        cast: bool = False,
        device: Any = None,
    ) -> LoadReport:
        """Fills modules, tensors, arrays and whatever has `load_state_dict`, by flat name.

        `key` picks a part of the checkpoint. `rename` is a function of each saved name, or a table
        of prefixes; None drops a value. With `cast`, values take their targets' types. Tensors on
        the meta device are given memory on `device`, or the CPU. Plain values are left as they are.

        Types and shapes are checked before any tensor is written; so are the names, if `strict`.
        Only a hook that reads the weights has them written sooner.
        """
        choices = {"strict": strict, "key": key, "rename": rename, "cast": cast, "device": device}
        with Restore(objects=target, is_resume=False, **choices) as restore:
            return restore(self._file)

    def close(self) -> None:
        """Lets go of the file. What has been read stays valid."""
        self._opened = None

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return (
            f"<Checkpoint: {self.format}, {len(self)} values>"
            if self._opened
            else "<Checkpoint: closed>"
        )


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """A saved tensor. Indexing it with integers, slices and `...` reads only what is needed."""

    _checkpoint: Checkpoint
    name: str
    dtype: str
    shape: tuple[int, ...]

    def __len__(self) -> int:
        if not self.shape:
            raise UnsupportedError(f"{self.name!r} has no axes, and so no length")
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        values = self._checkpoint._file.read(Decoder("numpy", None), self.name, [])
        return np.asarray(values, dtype)

    def __getitem__(self, index: Any) -> Any:
        parts = list(index) if isinstance(index, tuple) else [index]
        for at, part in enumerate(parts):
            if part is ...:
                parts[at : at + 1] = [slice(None)] * (len(self.shape) - len(parts) + 1)
                break
        if len(parts) > len(self.shape):
            raise IndexError(f"{len(parts)} indices for the shape {self.shape}")
        # The library reads the box within `bounds`. Indexing that by `within` then applies the
        # slices' steps, and drops the axes that an integer chose.
        bounds: list[tuple[int, int]] = []
        within: list[int | slice] = []
        for part, length in zip(parts, self.shape, strict=False):
            is_integer = hasattr(part, "__index__") and not np.ndim(part)
            if not (is_integer or isinstance(part, slice)):
                raise IndexError(
                    "only integers, slices and ... choose what is read; read [...] first"
                )
            chosen = range(length)[part]
            if isinstance(chosen, int):
                bounds.append((chosen, chosen + 1))
                within.append(0)
            elif chosen.step > 0:
                bounds.append((chosen[0], chosen[-1] + 1) if chosen else (0, 0))
                within.append(slice(None, None, chosen.step))
            else:
                raise IndexError("a slice's step must be positive")
        return self._checkpoint._read(self.name, bounds)[(*within, ...)]
