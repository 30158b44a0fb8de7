"""One step's folder while the stock code writes it. Its large files are left for the background."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from .. import _native
from .._encode import Encoder
from .._errors import UnsupportedError

_WRITERS = {
    "transformers.modeling_utils": "safe_save_file",
    "peft.peft_model": "safe_save_file",
    "safetensors.torch": "save_file",
}
"""The functions through which models write their weights, by module. Weights that are written in
any other way are still in the step, but as an ordinary file that training waits for.
"""


@contextlib.contextmanager
def replaced(module: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    original = getattr(module, name)
    setattr(module, name, wrap(original))
    try:
        yield
    finally:
        setattr(module, name, original)


class Staging:
    def __init__(self, root: str, step: int) -> None:
        self.root = root
        """The stock code is given this in the place of the output folder."""
        self.folder = os.path.join(root, f"checkpoint-{step}")
        self.files: dict[str, _native.Contents] = {}
        """The large files, which are held back to be written in the background."""
        self.wants_push = False
        """Whether the stock code asked to push the folder, which must wait until it is whole."""
        self._thread = threading.get_ident()

    def write(self, path: Any, value: Any, metadata: Any = None, *, at_once: bool) -> bool:
        """Takes a file over from the stock code, to write now or in the background. Returns False
        if the stock code must write it: it is outside this step, comes from another thread, or
        holds a value that we cannot save.
        """
        path = os.path.join(os.getcwd(), path)
        name = os.path.relpath(path, self.folder).replace(os.sep, "/")
        if threading.get_ident() != self._thread or name.startswith("../"):
            return False
        self.files.pop(name, None)
        try:
            contents = _native.Contents(value, Encoder(), metadata)
        except UnsupportedError:
            return False
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if at_once:
            contents.save(path)
        else:
            self.files[name] = contents
        return True

    @contextlib.contextmanager
    def taking_weights(self, *, at_once: bool) -> Iterator[None]:
        def wrap(stock: Any) -> Any:
            def save_file(tensors: Any, filename: Any, metadata: Any = None) -> None:
                is_ours = os.fspath(filename).endswith(".safetensors")
                if not (is_ours and self.write(filename, dict(tensors), metadata, at_once=at_once)):
                    stock(tensors, filename, metadata=metadata)

            return save_file

        with contextlib.ExitStack() as stack:
            for module, name in _WRITERS.items():
                if hasattr(sys.modules.get(module), name):
                    stack.enter_context(replaced(sys.modules[module], name, wrap))
            yield
