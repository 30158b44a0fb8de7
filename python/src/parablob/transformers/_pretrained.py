"""Models and tokenizers from a step."""

import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from .. import _native
from .._errors import FormatError, InvalidError
from .._files import open
from .._types import PathLike
from ._model_files import WEIGHTS


def _from_weights(cls: Any, name: str, folder: str, state: Any, arguments: dict[str, Any]) -> Any:
    is_auto = not issubclass(cls, transformers.PreTrainedModel)
    trust = {key: arguments[key] for key in ("trust_remote_code",) if key in arguments}
    if (config := arguments.pop("config", None)) is None:
        maker = transformers.AutoConfig if is_auto else cls.config_class
        types: dict[str, Any] = {
            key: arguments.pop(key) for key in ("dtype", "torch_dtype") if key in arguments
        }
        config, arguments = maker.from_pretrained(folder, return_unused_kwargs=True, **arguments)
        arguments |= types
    if is_auto:
        with torch.device("meta"):
            cls = type(cls.from_config(type(config).from_dict(config.to_dict()), **trust))
    arguments.pop("name_or_path", None)
    given = arguments.pop("generation_config", None)
    loaded = cls.from_pretrained(None, config=config, state_dict=state, **arguments)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    model.name_or_path = model.config.name_or_path = name
    if model.can_generate() and Path(folder, "generation_config.json").exists():
        model.generation_config = given or transformers.GenerationConfig.from_pretrained(folder)
    return loaded


def from_pretrained(cls: Any, source: PathLike, **arguments: Any) -> Any:
    """As `cls.from_pretrained`, from a step of our Trainer, such as `"run@latest"`.

    `cls` is a class of model, tokenizer, processor or config, or an Auto class. A step with
    adapters loads its base from where that came, as a folder of PEFT's does.
    """
    with open(source) as step, tempfile.TemporaryDirectory() as folder:
        stock = Path(step._file.path).parent if step.step is not None else Path(os.fsdecode(source))
        if (stock / "trainer_state.json").is_file() and "weights" not in step:
            _native.Folders.check(stock, ["optimizer.pt"])
            return cls.from_pretrained(str(stock), **arguments)
        if "weights" not in step:
            name = step._file.path  # `source` may hold a signature.
            raise FormatError(f"{name} was not saved by parablob.transformers.Trainer")
        is_model = issubclass(cls, transformers.PreTrainedModel) or "Model" in cls.__name__
        names = step["weights"].get(WEIGHTS) if is_model else None
        try:
            step._file.write_model(folder, with_weights=is_model and not names)
        except InvalidError as cause:
            raise FormatError(str(cause)) from None
        if not names:
            return cls.from_pretrained(folder, **arguments)
        weights = {f"model.{name}": each for name, each in step["model"].items()}
        state = {name: weights[flat] for name, flat in names.items()}
        return _from_weights(cls, os.fsdecode(source), folder, state, arguments)
