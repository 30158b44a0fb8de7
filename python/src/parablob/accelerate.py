"""accelerate's `save_state` and `load_state`, on a store. Call them on every rank."""

import weakref
from typing import Any

import accelerate
import torch

from ._errors import MismatchError, UnsupportedError, warn
from ._loader import Resumable, generator_states, parts_of, set_generator_states
from ._native import whole_number
from ._random import capture_rng, restore_rng
from ._run import StoreRun, is_sharded, optimizer_state, weights_of
from ._store import Store
from ._types import Metrics

__all__ = ["load_state", "save_state"]

_LISTS = ("_models", "_optimizers", "_schedulers", "_dataloaders", "_custom_objects")
_HOOKS = ("_save_model_state_pre_hook", "_load_model_state_pre_hook")
_ADVICE = "call load_state first to go on with it, or choose another folder"
_BEGUN = weakref.WeakSet[Store]()
"""The stores that this process has loaded from or saved to. Only a first save is checked."""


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
        self.is_sharded = any(map(is_sharded, self.models))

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

    def loses_its_order(self, accelerator: Any) -> bool:
        """Whether a loader is in mid-epoch, in an order that a resume could not draw again."""
        kept = [getattr(each, "loader", each) for each in self.of_this_rank()]
        loader = accelerator.gradient_state.active_dataloader
        if loader is None or loader.end_of_dataloader or any(loader is each for each in kept):
            return False
        return any(type(part) is torch.utils.data.RandomSampler for part in parts_of(loader))


def save_state(
    accelerator: Any, store: Store, step: int, *, metrics: Metrics | None = None
) -> None:
    """Saves, in the background, all that the accelerator has prepared or registered.

    A step of the same number is replaced. End the run with `store.wait()`, or in `with store`.
    """
    prepared, run = _Prepared(accelerator), StoreRun(store)
    if store not in _BEGUN:
        # A first save below the latest step would overwrite a run, so `begin` refuses it. One at
        # or above that step is allowed, since the script may have loaded it by other means.
        latest = run.ranks.on_first(store.latest)
        if latest is None or latest.step > whole_number(step, "a step"):
            run.begin(None, is_own=False, advice=_ADVICE)
        _BEGUN.add(store)
    own = [each.state_dict() for each in prepared.of_this_rank()]
    generators = [generator_states(each) for each in prepared.loaders]
    every_rank = run.gathered({"rng": capture_rng(), "states": own, "generators": generators})
    if prepared.loses_its_order(accelerator):
        cure = "wrap it in parablob.Resumable and register that, or set use_seedable_sampler"
        warn("NotRestored", f"a resume in mid-epoch would shuffle the loader anew; {cure}")

    def state() -> dict[str, Any]:
        found: dict[str, Any] = {}
        for at, each in enumerate(prepared.models):
            found[_key("model", at)] = weights_of(each)
        for at, each in enumerate(prepared.optimizers):
            found[_key("optimizer", at)] = optimizer_state(each, prepared.model_of(each))
        shared = {
            "counts": prepared.counts(),
            "step": accelerator.step,
            "scaler": accelerator.scaler,
            "schedulers": prepared.schedulers,
            "epochs": [getattr(each, "iteration", 0) for each in prepared.loaders],
            "objects": prepared.objects,
        }
        # Only the first rank has `every_rank`. The others save nothing but their shards.
        if every_rank:
            found |= {"ranks": every_rank, "accelerator": shared}
        return found

    run.save(step, state, metrics, is_sharded=prepared.is_sharded)


def _key(kind: str, at: int) -> str:
    return f"{kind}_{at}" if at else kind


def load_state(accelerator: Any, store: Store, step: int | str | None = None) -> int | None:
    """Restores a step, or the highest that verifies, and gives its number. No steps give None."""
    prepared, run = _Prepared(accelerator), StoreRun(store)
    run.wait()
    if step is None:
        step = run.newest_whole()
    if step is None:
        return None
    saved = run.ranks.on_each(lambda: store.open(step))
    if "accelerator" not in saved:
        raise MismatchError(f"{saved!r} was not written by save_state")
    if (counts := saved["accelerator.counts"]) != prepared.counts():
        raise MismatchError(f"{saved!r} has {counts}, and the run {prepared.counts()}")
    run.begin(saved.step, is_own=True, advice=_ADVICE)
    _BEGUN.add(store)

    # A `Resumable` differs between ranks, so the first rank's copy is skipped here. Each rank
    # restores its own below.
    objects = [None if isinstance(each, Resumable) else each for each in prepared.objects]
    scaler = accelerator.scaler if saved["accelerator.scaler"] else None
    shared: dict[str, Any] = dict.fromkeys(("counts", "step", "epochs"))
    shared |= {"scaler": scaler, "schedulers": list(prepared.schedulers), "objects": objects}
    whole = {_key("model", at): each for at, each in enumerate(prepared.models)}
    whole |= {_key("optimizer", at): each for at, each in enumerate(prepared.optimizers)}
    run.restore(saved, whole | {"accelerator": shared})
    accelerator.step = shared["step"]
    for loader, epoch in zip(prepared.loaders, shared["epochs"], strict=True):
        loader.set_epoch(epoch)
    if own := run.own(saved["ranks"], "the random state, with the loaders' places,"):
        # The steps of release 1.1 have no generators.
        for loader, states in zip(prepared.loaders, own.get("generators", ()), strict=False):
            set_generator_states(loader, states)
        for each, state in zip(prepared.of_this_rank(), own["states"], strict=True):
            each.load_state_dict(state)
        restore_rng(own["rng"])
    return saved.step
