"""What makes a step a model: the small files of `save_pretrained`, and the weights' names in it.

A step has `files`, from a file's name to its bytes, and `weights`, from the name of a safetensors
file to a map from each name in it to a flat name of the step.
"""

import copy
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from .._native import uncompiled
from .._run import weights_of

WEIGHTS = "model.safetensors"
ADAPTER_WEIGHTS = "adapter_model.safetensors"


def _is_peft(model: Any) -> bool:
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def adapters_of(model: Any) -> dict[str, Any]:
    """The configuration of each, whether PEFT wraps the model or `add_adapter` changed it."""
    has_any = _is_peft(model) or getattr(model, "_hf_peft_config_loaded", False)
    return dict(model.peft_config) if has_any else {}


def _folder_of(adapter: str) -> str:
    return "" if adapter == "default" else f"{adapter}/"


def _written(write: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        write(folder)
        files = sorted(file for file in Path(folder).rglob("*") if file.is_file())
        return {file.relative_to(folder).as_posix(): np.fromfile(file, np.uint8) for file in files}


def _write_adapter_configs(model: Any, folder: str) -> None:
    base = model.get_base_model() if _is_peft(model) else model
    for name, config in adapters_of(model).items():
        config = copy.deepcopy(config)
        config.inference_mode = True
        config.base_model_name_or_path = config.base_model_name_or_path or getattr(
            base, "name_or_path", None
        )
        origin = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
        config.save_pretrained(
            str(Path(folder, _folder_of(name))),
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
    """All but those that the model ties again when it is loaded."""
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
    """One run's model, as parts of a step. What takes time is redone only when a config changes."""

    def __init__(self, model: Any, processor: Any) -> None:
        self._model = model
        self._processor_files = _written(processor.save_pretrained) if processor is not None else {}
        self._settings: str | None = None
        self._files: dict[str, Any] = {}
        self._names: dict[str, dict[str, str]] = {}
        self._kept: set[str] | None = None
        self._has_derived = False

    def _name_adapters(self, weights: dict[str, Any]) -> dict[str, Any]:
        """Gives the tensors of the adapters' files that are none of the model's."""
        from peft import get_peft_model_state_dict

        model, derived = self._model, {}
        own = {id(value): name for name, value in weights.items()}
        # With the adapters goes whatever else training changes.
        kept = {uncompiled(name) for name, each in model.named_parameters() if each.requires_grad}
        for path, module in model.named_modules():
            if getattr(module, "track_running_stats", False):
                kept |= {uncompiled(name) for name, _ in module.named_buffers(path)}
        prefix = "" if _is_peft(model) else "base_model.model."
        for adapter in adapters_of(model):
            names = self._names[_folder_of(adapter) + ADAPTER_WEIGHTS] = {}
            for name, value in get_peft_model_state_dict(model, dict(weights), adapter).items():
                if id(value) in own:
                    kept.add(own[id(value)])
                    names[prefix + name] = f"model.{own[id(value)]}"
                else:
                    derived[f"{adapter}.{name}"] = value
                    names[prefix + name] = f"derived.{adapter}.{name}"
        self._kept = kept & weights.keys()
        return derived

    def _refresh(self, weights: dict[str, Any]) -> dict[str, Any]:
        model, derived = self._model, {}
        configs = [getattr(model, name, None) for name in ("config", "generation_config")]
        trained = sum(each.requires_grad for each in model.parameters())
        settings = repr(
            [
                getattr(each, "__dict__", None)
                for each in configs + list(adapters_of(model).values())
            ]
            + [trained]
        )
        if settings != self._settings or self._has_derived:
            self._files = self._processor_files | _written(
                lambda folder: _write_configs(model, folder)
            )
            self._names = {}
            if adapters_of(model):
                derived = self._name_adapters(weights)
            else:
                self._names[WEIGHTS] = _whole_names(model, weights)
        self._settings, self._has_derived = settings, bool(derived)
        return derived

    def kept(self) -> set[str] | None:
        """The names of the model's tensors that a step holds, or None for all."""
        self._refresh(weights_of(self._model))
        return self._kept

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The tensors, and what describes them."""
        weights = weights_of(self._model)
        derived = self._refresh(weights)
        if self._kept is not None:
            weights = {name: value for name, value in weights.items() if name in self._kept}
        tensors = {"model": weights} | ({"derived": derived} if derived else {})
        return tensors, {"files": self._files, "weights": self._names}
