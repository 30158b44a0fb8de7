"""Models and tokenizers from a step."""

import os
import tempfile
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import torch
import transformers

from .._errors import FormatError
from .._files import open, save
from .._places import PathLike
from .._values.arrays import on_host
from ._model_files import WEIGHTS


def _inside(folder: str, name: Any, source: object) -> Path:
    parts = PurePosixPath(name).parts if isinstance(name, str) else ()
    if not parts or ".." in parts or PureWindowsPath(name).anchor or {*name} & {*"\\:\0"}:
        raise FormatError(f"{source}: the file name {name!r} would leave the folder")
    path = Path(folder, *parts)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _from_weights(cls: Any, name: str, folder: str, read: Any, arguments: dict[str, Any]) -> Any:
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
    loaded = cls.from_pretrained(None, config=config, state_dict=read(), **arguments)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    model.name_or_path = model.config.name_or_path = name
    if model.can_generate() and Path(folder, "generation_config.json").exists():
        model.generation_config = given or transformers.GenerationConfig.from_pretrained(folder)
    return loaded


def from_pretrained(cls: Any, source: PathLike, **arguments: Any) -> Any:
    """As `cls.from_pretrained`, from a step of our Trainer, such as `"run/checkpoints@latest"`.

    `cls` is a class of model, tokenizer, processor or config, or an Auto class. A step with
    adapters loads its base from where that came, as a folder of PEFT's does.
    """
    with open(source) as step, tempfile.TemporaryDirectory() as folder:
        try:
            files, weights = step["files"], step["weights"]
        except KeyError:
            raise FormatError(f"{source} was not saved by parablob.transformers.Trainer") from None
        for name, data in files.items():
            on_host(data).tofile(_inside(folder, name, source))

        def tensors(file: str) -> dict[str, Any]:
            parts = {flat.partition(".")[0] for flat in weights[file].values()}
            found = {f"{part}.{name}": each for part in parts for name, each in step[part].items()}
            return {name: found[flat] for name, flat in weights[file].items()}

        is_model = issubclass(cls, transformers.PreTrainedModel) or "Model" in cls.__name__
        if is_model and WEIGHTS in weights:
            return _from_weights(
                cls, os.fsdecode(source), folder, lambda: tensors(WEIGHTS), arguments
            )
        for file in weights if is_model else ():
            path = _inside(folder, file, source)
            save(
                tensors(file), path, durable=False, format="safetensors", metadata={"format": "pt"}
            )
        return cls.from_pretrained(folder, **arguments)
