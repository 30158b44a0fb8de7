"""What the adapters for other people's trainers share: one step from any number of ranks.

A run that is replicated is saved by its first rank. One that is sharded goes through `dcp`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict as by_name

from . import _native, dcp
from ._checkpoint import Checkpoint, warn_of
from ._errors import DamagedError, Error, MismatchError, NotFoundError
from ._filling.modules import uncompiled
from ._filling.saved import Saved, buffers, unread
from ._settings import Metrics
from ._store import Store
from .dcp._ranks import is_distributed, portable
from .dcp._resuming import resume
from .dcp._tree import is_sharded

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def ranks() -> int:
    return dist.get_world_size() if is_distributed() else 1


def gathered(value: T) -> list[T]:
    values = [value] * ranks()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def on_first_rank(work: Callable[[], T]) -> T:
    """Every rank gets the result, or the failure, and none goes on sooner."""
    result = failure = None
    try:
        result = work() if rank() == 0 else None
    except Exception as error:
        failure = portable(error)
    result, failure = gathered((result, failure))[0]
    if failure:
        raise failure
    return result  # type: ignore[return-value]


def has_shards(model: torch.nn.Module) -> bool:
    is_managed = any(hasattr(module, "reshard") for module in model.modules())
    return is_managed or any(map(is_sharded, model.parameters()))


def weights_of(model: torch.nn.Module) -> dict[str, Any]:
    return {uncompiled(name): value for name, value in model.state_dict().items()}


def _unwrapped(optimizer: Any) -> Any:
    """From accelerate's wrapper."""
    return optimizer.optimizer if type(optimizer).__name__ == "AcceleratedOptimizer" else optimizer


def optimizer_state(model: torch.nn.Module, optimizer: Any, is_split: bool) -> Any:
    if is_split:
        return by_name.get_optimizer_state_dict(model, _unwrapped(optimizer))
    return optimizer.state_dict()


def save(
    store: Store, step: int, state: dict[str, Any], metrics: Metrics | None, is_split: bool
) -> Any:
    """Starts a background save, in the place of any step of that number. It gives the handle."""
    if is_split:
        return dcp.async_save(state, store, step, metrics=metrics, replace=True)
    if rank() == 0:
        return store.save_async(step, state, metrics=metrics, replace=True)
    return None


def _damage(store: Store, step: int | None) -> BaseException | None:
    """Each rank reads a share of the step."""
    failure = None
    try:
        assert step is not None
        values = Saved(store.open(step)._file.tree(unread), lambda _: False).values
        blobs = [
            (f"{name}#{at}" if at else name, blob)
            for name, node in values.items()
            for at, blob in enumerate(buffers(node))
        ]
        _native.check(blobs[rank() :: ranks()])
    except Error as error:
        failure = portable(error)
    failures = [each for each in gathered(failure) if each]
    # Damage makes a resume go on to an older step, so any other failure comes first.
    return min(
        failures, key=lambda each: isinstance(each, DamagedError | NotFoundError), default=None
    )


def newest_whole(store: Store) -> int | None:
    """The highest step that verifies, with a warning for each that is passed over.

    A trainer restores its parts at different times, so the step is chosen before any is read.
    """
    on_first_rank(store.wait)
    verdict = resume(store, lambda step: _damage(store, step), None)
    warn_of(verdict.warnings)
    return verdict.step


def load_model(
    store: Store, saved: Checkpoint, key: str, model: torch.nn.Module, wanted: set[str] | None
) -> None:
    """`wanted` names the tensors that are saved, if that is not all."""
    if has_shards(model):
        weights = weights_of(model)
        own = {name: value for name, value in weights.items() if wanted is None or name in wanted}
        dcp.load({key: own}, store, saved.step)
    elif wanted is None:
        saved.load_into(model, key=key)
    else:
        weights = weights_of(model)
        saved.load_into({name: weights[name] for name in wanted}, key=key)


def load_optimizer(
    store: Store, saved: Checkpoint, key: str, model: torch.nn.Module, optimizer: Any
) -> None:
    is_by_name = any(
        isinstance(name, str) for group in saved[f"{key}.param_groups"] for name in group["params"]
    )
    if not has_shards(model) and not is_by_name:
        optimizer.load_state_dict(saved[key])
        return
    if not is_by_name:
        raise MismatchError(
            f"{saved!r}: the optimizer of a run that was not sharded cannot be split"
        )
    state = {key: optimizer_state(model, optimizer, True)}
    dcp.load(state, store, saved.step)
    # A parameter that never had a gradient has no state.
    lenient = by_name.StateDictOptions(strict=False)
    by_name.set_optimizer_state_dict(model, _unwrapped(optimizer), state[key], options=lenient)
