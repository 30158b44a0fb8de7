"""Finding code of the user's own that takes part in a save, and may look for its files at once."""

from collections.abc import Iterator
from typing import Any

import transformers

_KNOWN = {"parablob", "transformers", "peft", "trl", "sentence_transformers"}
"""The libraries whose overrides are known not to open the files that they have just saved."""

_LOGGING_MODELS = {"WandbCallback": "_log_model", "MLflowCallback": "_log_artifacts"}


def overrides(owner: Any, *methods: str) -> Iterator[str]:
    """Names each definition of these methods that is in no library that we know."""
    for method in methods:
        if method in vars(owner):
            yield f"{type(owner).__name__}.{method}"
        for cls in type(owner).__mro__:
            if method in vars(cls) and cls.__module__.partition(".")[0] not in _KNOWN:
                yield f"{cls.__name__}.{method}"


def reader_of_weights(trainer: Any) -> str | None:
    """The name of a method that may read the weights as soon as they are saved, if there is one."""
    found = list(overrides(trainer, "save_model", "_save"))
    for module in trainer.model.modules():
        if hasattr(module, "save_pretrained"):
            found += overrides(module, "save_pretrained")
    return next(iter(found), None)


def _reads_folders(callback: Any) -> bool:
    hook = getattr(callback, "on_save", None)
    hook = getattr(hook, "__func__", hook)
    if hook in (None, transformers.TrainerCallback.on_save):
        return False
    owner = getattr(hook, "__qualname__", "").partition(".")[0]
    if owner in _LOGGING_MODELS and hook.__module__.startswith("transformers."):
        setting = getattr(callback, _LOGGING_MODELS[owner], False)
        return bool(setting == "checkpoint" if owner == "WandbCallback" else setting)
    return True


def reader_of_folder(trainer: Any) -> str | None:
    """The name of a method that may read the step's folder as soon as it is saved, or None."""
    found = list(overrides(trainer, "_save_checkpoint"))
    callbacks = filter(_reads_folders, trainer.callback_handler.callbacks)
    found += (f"{type(callback).__name__}.on_save" for callback in callbacks)
    return next(iter(found), None)
