"""accelerate's `save_state` and `load_state`, on a store. Call them on every rank."""

import warnings
from typing import Any

import accelerate

from . import _training
from ._errors import MismatchError, MissingError, UnsupportedError
from ._loader import Resumable
from ._random import capture_rng, restore_rng
from ._settings import Metrics
from ._store import Store

__all__ = ["load_state", "save_state"]

_LISTS = ("_models", "_optimizers", "_schedulers", "_dataloaders", "_custom_objects")
_HOOKS = ("_save_model_state_pre_hook", "_load_model_state_pre_hook")


class _Prepared:
    """All that we take from the accelerator's private attributes."""

    def __init__(self, accelerator: Any) -> None:
        if absent := [name for name in _LISTS + _HOOKS if not hasattr(accelerator, name)]:
            raise UnsupportedError(f"accelerate {accelerate.__version__} has no {absent[0]}")
        if any(getattr(accelerator, name) for name in _HOOKS):
            raise UnsupportedError(
                "save_state's hooks want a folder; use register_for_checkpointing in their place"
            )
        kind = accelerator.distributed_type.value
        if kind in ("DEEPSPEED", "MEGATRON_LM", "XLA") or (
            kind == "FSDP" and not accelerator.is_fsdp2
        ):
            raise UnsupportedError(f"{kind} has checkpoints of its own; DDP and FSDP2 are served")
        models, self.optimizers, self.schedulers, self.loaders, self.objects = (
            getattr(accelerator, name) for name in _LISTS
        )
        self.models = [accelerator.unwrap_model(model) for model in models]
        self.is_split = any(map(_training.has_shards, self.models))

    def counts(self) -> dict[str, int]:
        names = ("models", "optimizers", "schedulers", "loaders", "objects")
        return {name: len(getattr(self, name)) for name in names}

    def model_of(self, optimizer: Any) -> Any:
        first = optimizer.param_groups[0]["params"][0]
        owners = (
            model for model in self.models if any(first is each for each in model.parameters())
        )
        return next(owners, self.models[0])

    def of_this_rank(self) -> list[Any]:
        """The objects whose state differs between ranks."""
        loaders = [each for each in self.loaders if getattr(each, "use_stateful_dataloader", False)]
        return loaders + [each for each in self.objects if isinstance(each, Resumable)]


def save_state(
    accelerator: Any, store: Store, step: int, *, metrics: Metrics | None = None
) -> None:
    """Saves, in the background, all that the accelerator has prepared or registered.

    A step of the same number is replaced. End the run with `store.wait()`, or in `with store`.
    """
    prepared = _Prepared(accelerator)
    own = {
        "rng": capture_rng(),
        "states": [each.state_dict() for each in prepared.of_this_rank()],
    }
    every_rank = _training.gathered(own)
    state: dict[str, Any] = {}
    if prepared.is_split or _training.rank() == 0:
        for at, model in enumerate(prepared.models):
            state[_key("model", at)] = _training.weights_of(model)
        for at, optimizer in enumerate(prepared.optimizers):
            model = prepared.model_of(optimizer)
            state[_key("optimizer", at)] = _training.optimizer_state(
                model, optimizer, _training.has_shards(model)
            )
    if _training.rank() == 0:
        state["ranks"] = every_rank
        state["accelerator"] = {
            "counts": prepared.counts(),
            "step": accelerator.step,
            "scaler": accelerator.scaler and accelerator.scaler.state_dict(),
            "schedulers": [each.state_dict() for each in prepared.schedulers],
            "epochs": [getattr(each, "iteration", 0) for each in prepared.loaders],
            "objects": [each.state_dict() for each in prepared.objects],
        }
    _training.save(store, step, state, metrics, prepared.is_split)


def _key(kind: str, at: int) -> str:
    return f"{kind}_{at}" if at else kind


def load_state(accelerator: Any, store: Store, step: int | str | None = None) -> int | None:
    """Restores a step, or the highest that verifies, and gives its number. No steps give None."""
    prepared = _Prepared(accelerator)
    _training.on_first_rank(store.wait)
    step = _training.newest_whole(store) if step is None else step
    if step is None:
        return None
    saved = store.open(step)
    try:
        shared = saved["accelerator"]
    except MissingError:
        raise MismatchError(f"{saved!r} was not written by save_state") from None
    if shared["counts"] != prepared.counts():
        raise MismatchError(f"{saved!r} has {shared['counts']}, and the run {prepared.counts()}")
    for at, model in enumerate(prepared.models):
        _training.load_model(store, saved, _key("model", at), model, None)
    for at, optimizer in enumerate(prepared.optimizers):
        model = prepared.model_of(optimizer)
        _training.load_optimizer(store, saved, _key("optimizer", at), model, optimizer)
    states = shared["schedulers"] + shared["objects"]
    for each, state in zip(prepared.schedulers + prepared.objects, states, strict=True):
        each.load_state_dict(state)
    for loader, epoch in zip(prepared.loaders, shared["epochs"], strict=True):
        loader.set_epoch(epoch)
    if accelerator.scaler and shared["scaler"]:
        accelerator.scaler.load_state_dict(shared["scaler"])
    accelerator.step = shared["step"]
    _restore_own(prepared, saved["ranks"])
    return saved.step


def _restore_own(prepared: _Prepared, every_rank: list[Any]) -> None:
    if len(every_rank) != _training.ranks():
        message = "so the random states and the loaders' places are not restored"
        warnings.warn(f"the step was saved by {len(every_rank)} ranks, {message}", stacklevel=3)
        return
    own = every_rank[_training.rank()]
    for each, state in zip(prepared.of_this_rank(), own["states"], strict=True):
        each.load_state_dict(state)
    restore_rng(own["rng"])
