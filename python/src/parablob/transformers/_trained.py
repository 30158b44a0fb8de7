"""Which of a model's tensors a step must hold, and which of them its adapters' files hold."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .._native import uncompiled
from .._values.shards import is_sharded

ADAPTER_WEIGHTS = "adapter_model.safetensors"


def is_peft(model: Any) -> bool:
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def adapters_of(model: Any) -> dict[str, Any]:
    """Each adapter's configuration, whether PEFT wraps the model or `add_adapter` changed it."""
    has_any = is_peft(model) or getattr(model, "_hf_peft_config_loaded", False)
    return dict(model.peft_config) if has_any else {}


def folder_of(adapter: str) -> str:
    return "" if adapter == "default" else f"{adapter}/"


@dataclass
class AdapterFile:
    adapter: str
    name: str
    own: dict[str, str]
    """From a name in the file to the model's name for that tensor."""

    derived: dict[str, Any]
    """The file's tensors that are computed from the model's, as p-tuning's prompt is."""


def adapter_files(model: Any, weights: dict[str, Any]) -> Iterator[AdapterFile]:
    from peft import get_peft_model_state_dict

    names = {id(value): name for name, value in weights.items()}
    prefix = "" if is_peft(model) else "base_model.model."
    for adapter in adapters_of(model):
        file = AdapterFile(adapter, folder_of(adapter) + ADAPTER_WEIGHTS, {}, {})
        for name, value in get_peft_model_state_dict(model, dict(weights), adapter).items():
            if id(value) in names:
                file.own[prefix + name] = names[id(value)]
            else:
                file.derived[prefix + name] = value
        yield file


def trainable(model: Any) -> set[str]:
    return {uncompiled(name) for name, each in model.named_parameters() if each.requires_grad}


def outside_the_model(optimizer: Any, model: Any) -> list[Any]:
    """Parameters that are trained beside the model's, such as those of a loss."""
    own = {id(each) for each in model.parameters()}
    trained = (each for group in optimizer.param_groups for each in group["params"])
    return [each for each in trained if id(each) not in own and not is_sharded(each)]


def _marks(model: Any) -> dict[str, tuple[int, int]]:
    """A mark for each float tensor, which changes when that is replaced or written in place."""
    named = (*model.named_parameters(), *model.named_buffers())
    return {
        name: (id(each), each._version)
        for name, each in named
        if each.is_floating_point() and not each.is_inference() and not is_sharded(each)
    }


def _newly_initialised(model: Any) -> set[str]:
    """The weights that `from_pretrained` did not find in the base model, and drew at random."""
    loaded = {name: hasattr(each, "_is_hf_initialized") for name, each in model.named_parameters()}
    if not any(loaded.values()):
        return set()
    return {name for name, is_loaded in loaded.items() if not is_loaded}


class Trained:
    """Tracks the tensors that a step with adapters must hold, because loading the base model and
    running the script again would not give their values.
    """

    def __init__(self) -> None:
        self.known: set[str] = set()
        self._marks: dict[str, tuple[int, int]] = {}

    def watch(self, model: Any) -> None:
        """Notes the tensors as they are when training begins, so that `names` can tell which
        changed.
        """
        self._marks = _marks(model)
        # Running statistics always count as changed, since their kernels do not raise `_version`.
        for path, module in model.named_modules():
            if getattr(module, "track_running_stats", False):
                self.known |= {uncompiled(name) for name, _ in module.named_buffers(path)}

    def note_new_weights(self, model: Any) -> None:
        """Notes the weights that `from_pretrained` drew at random. Call it before FSDP replaces the
        parameters, which loses the attribute that tells them apart.
        """
        self.known |= set(map(uncompiled, _newly_initialised(model)))

    def names(self, model: Any) -> set[str]:
        marks = self._marks
        changed = (name for name, mark in _marks(model).items() if marks.get(name, mark) != mark)
        self.known |= trainable(model) | set(map(uncompiled, changed))
        return set(self.known)
