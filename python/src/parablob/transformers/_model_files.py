"""What makes a step a model: the small files of `save_pretrained`, and the weights' names in it.

A step has `files`, from a file's name to its bytes, and `weights`, from the name of a safetensors
file to a map from each name in it to a flat name of the step.
"""

import copy
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from .._native import uncompiled
from .._run import weights_of
from ._trained import Trained, adapter_files, adapters_of, folder_of, is_peft

WEIGHTS = "model.safetensors"


def _written(write: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        write(folder)
        files = sorted(file for file in Path(folder).rglob("*") if file.is_file())
        return {file.relative_to(folder).as_posix(): np.fromfile(file, np.uint8) for file in files}


def _write_adapter_configs(model: Any, folder: str) -> None:
    base = model.get_base_model() if is_peft(model) else model
    for name, config in adapters_of(model).items():
        config = copy.deepcopy(config)
        config.inference_mode = True
        config.base_model_name_or_path = config.base_model_name_or_path or getattr(
            base, "name_or_path", None
        )
        origin = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
        config.save_pretrained(
            str(Path(folder, folder_of(name))),
            auto_mapping_dict=None if config.task_type else origin,
        )


def _write_configs(model: Any, folder: str) -> None:
    if adapters_of(model):
        _write_adapter_configs(model, folder)
    elif isinstance(model, transformers.PreTrainedModel):
        config = copy.deepcopy(model.config)
        config.dtype = str(model.dtype).removeprefix("torch.")
        config.architectures = [type(model).__name__.removeprefix("FSDP")]
        if model._auto_class is not None:
            transformers.dynamic_module_utils.custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.to_json_file(str(Path(folder, "generation_config.json")))


def _whole_names(model: Any, weights: dict[str, Any]) -> dict[str, str]:
    """The names that `model.safetensors` gets, each with its flat name in the step. Weights that
    the model ties again when it is loaded are left out, as `save_pretrained` does.
    """
    declared = getattr(model, "all_tied_weights_keys", None) or {}
    parameters = {
        uncompiled(name): each for name, each in model.named_parameters(remove_duplicate=False)
    }
    left_out = set(getattr(model, "_keys_to_ignore_on_save", None) or ()) | {
        name
        for name, source in declared.items()
        if name in parameters and parameters[name] is parameters.get(source)
    }
    return {name: f"model.{name}" for name in weights if name not in left_out}


class ModelParts:
    """One run's model, as parts of a step. Its files are written again only if a config changes."""

    def __init__(self, model: Any, processor: Any, trained: Trained) -> None:
        self._model, self._trained = model, trained
        self._processor_files = _written(processor.save_pretrained) if processor is not None else {}
        self._settings: str | None = None
        self._files: dict[str, Any] = {}

    def _refresh_files(self) -> None:
        model = self._model
        configs = [getattr(model, name, None) for name in ("config", "generation_config")]
        configs += adapters_of(model).values()
        settings = repr([getattr(each, "__dict__", None) for each in configs])
        if settings != self._settings:
            self._files = self._processor_files | _written(lambda at: _write_configs(model, at))
            self._settings = settings

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Two parts of a step: the tensors, and the `files` and `weights` that describe them. In a
        sharded run every rank saves the first part, and only the first rank the second.
        """
        self._refresh_files()
        model, weights = self._model, weights_of(self._model)
        if not adapters_of(model):
            whole = {WEIGHTS: _whole_names(model, weights)}
            return {"model": weights}, {"files": self._files, "weights": whole}
        kept, derived = self._trained.names(model), dict[str, Any]()
        names: dict[str, dict[str, str]] = {}
        for file in adapter_files(model, weights):
            kept |= set(file.own.values())
            derived |= {f"{file.adapter}.{name}": each for name, each in file.derived.items()}
            names[file.name] = {name: f"model.{own}" for name, own in file.own.items()}
            names[file.name] |= {name: f"derived.{file.adapter}.{name}" for name in file.derived}
        tensors = {"model": {name: value for name, value in weights.items() if name in kept}}
        tensors |= {"derived": derived} if derived else {}
        return tensors, {"files": self._files, "weights": names}
