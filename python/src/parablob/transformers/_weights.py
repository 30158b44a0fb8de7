"""Restoring a model from the weights in a `checkpoint-N`, which are not always its `state_dict`."""

import copy
import os
from pathlib import Path
from typing import Any

import torch
import transformers

from .._checkpoint import Checkpoint
from .._errors import MismatchError
from .._files import open
from .._native import uncompiled
from .._objects.restore import LoadReport
from .._run import Run, weights_of
from ._trained import ADAPTER_WEIGHTS, adapter_files, adapters_of, is_peft

WHOLE = ("model.safetensors", "model.safetensors.index.json")
_PICKLED = ("pytorch_model.bin", "pytorch_model.bin.index.json")


AdapterNames = dict[str, dict[str, str | None]]
"""For each file, from its names to the model's. A tensor that is computed from others has None."""


def written_adapters(model: Any) -> AdapterNames:
    """The adapter files that `save_pretrained` writes, with their names. For a model that was
    changed by `add_adapter`, that is only the active adapter's.
    """
    found: AdapterNames = {}
    for file in adapter_files(model, weights_of(model)) if adapters_of(model) else ():
        if is_peft(model) or file.adapter in model.active_adapters():
            name = file.name if is_peft(model) else ADAPTER_WEIGHTS
            found[name] = dict.fromkeys(file.derived) | file.own
    return found


def _own_names(model: Any) -> dict[str, str] | None:
    """A map from the names in the saved file to the model's. It is None if `save_pretrained` does
    more than rename tensors, as when it splits those of a mixture of experts.
    """
    if not isinstance(model, transformers.PreTrainedModel):
        return {}
    revert = getattr(transformers.modeling_utils, "revert_weight_conversion", None)
    if revert is None:
        return None if getattr(model, "_checkpoint_conversion_mapping", None) else {}
    forms = {
        name: torch.empty(each.shape, dtype=each.dtype, device="meta")
        for name, each in model.state_dict().items()
        if torch.is_tensor(each)
    }
    names = {id(form): name for name, form in forms.items()}
    saved = revert(model, dict(forms))
    if any(id(form) not in names for form in saved.values()):
        return None
    return {name: names[id(form)] for name, form in saved.items()}


class Weights:
    """Fills a model from one file after another, and notes what none of them had."""

    def __init__(self, run: Run, model: Any) -> None:
        self._run, self._model = run, model
        self.missing = set(weights_of(model))
        self.unused: list[str] = []
        self.was_cast = False

    def fill(self, saved: Checkpoint, **choices: Any) -> None:
        choices |= {"strict": False, "is_resume": False}
        try:
            report = self._run.restore(saved, self._model, **choices)
        except MismatchError:
            report = self._run.restore(saved, self._model, cast=True, **choices)
            self.was_cast = True
        self._note(report)

    def _note(self, report: LoadReport) -> None:
        self.missing &= set(map(uncompiled, report.missing))
        self.unused += report.unused

    def fill_from_folder(self, folder: str, rest: Checkpoint | None) -> bool:
        """Fills the model from a step's folder. Returns False if the weights are in a form that we
        do not know. `rest` is our own file in the folder, which has the trained tensors from which
        those of an adapter's file were computed.
        """
        paths = (os.path.join(folder, name) for name in (*WHOLE, *_PICKLED))
        if path := next(filter(os.path.isfile, paths), None):
            self._fill_whole(folder, open(path))
            return True
        # The names that we saved are preferred, since asking PEFT for them takes longer than the
        # load, and may call the Hub.
        files = (rest and rest.get("adapters")) or written_adapters(self._model)
        there = {each.relative_to(folder).as_posix() for each in Path(folder).rglob("*")}
        if not files or not files.keys() <= there:
            return False
        if rest is None and any(None in names.values() for names in files.values()):
            return False
        for file, names in files.items():
            self.fill(open(os.path.join(folder, file)), rename=names)
        return True

    def _fill_whole(self, folder: str, saved: Checkpoint) -> None:
        model = self._model
        if (names := _own_names(model)) is not None:
            self.fill(saved, rename=lambda name: names.get(name, name))
            return
        ranks = self._run.ranks
        ranks.on_each(lambda: saved._file.check(ranks.rank, ranks.count))
        types = {each.dtype for each in model.parameters() if each.is_floating_point()}
        self.was_cast = len(types) == 1 and _saved_type(folder) not in (None, *types)
        loaded, found = type(model).from_pretrained(
            folder,
            config=copy.deepcopy(model.config),
            dtype=types.pop() if len(types) == 1 else torch.float32,
            output_loading_info=True,
        )
        absent = set(found["missing_keys"])
        state = {name: each for name, each in loaded.state_dict().items() if name not in absent}
        left = model.load_state_dict(state, strict=False)
        self._note(
            LoadReport(left.missing_keys, [*left.unexpected_keys, *found["unexpected_keys"]])
        )


def _saved_type(folder: str) -> torch.dtype | None:
    name = transformers.PretrainedConfig.get_config_dict(folder)[0].get("dtype")
    return getattr(torch, name or "", None)
