"""A data loader that can go on from the middle of an epoch."""

import contextlib
import hashlib
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np

from ._errors import InvalidError, MismatchError
from ._random import capture_rng, restore_rng

T = TypeVar("T")
_END: Any = object()


@contextlib.contextmanager
def drawing_from(streams: dict[str, Any]) -> Iterator[None]:
    """Runs a block with the global generators set to `streams`. Afterwards the generators are as
    they were before, and `streams` holds the states that the block reached.
    """
    outer = capture_rng(devices=False)
    restore_rng(streams)
    try:
        yield
    finally:
        streams.update(capture_rng(devices=False))
        restore_rng(outer)


def _derived(epoch: int) -> dict[str, Any]:
    """New random states for an epoch's later fetches. They are seeded from the global generators,
    without advancing those.
    """
    streams = capture_rng(devices=False)
    with drawing_from(streams):
        torch = sys.modules.get("torch")
        drawn = (
            epoch,
            random.random(),
            np.random.random(),
            torch and torch.rand((), device="cpu").item(),
        )
        seed = int.from_bytes(hashlib.sha256(repr(drawn).encode()).digest()[:4], "little")
        random.seed(seed)
        np.random.seed(seed ^ 1)
        if torch:
            torch.default_generator.manual_seed(seed ^ 2)
    return streams


def parts_of(loader: Any) -> list[Any]:
    """The loader, its samplers and its dataset. Some may be None."""
    owners = [loader]
    while (batches := getattr(owners[-1], "batch_sampler", None)) is not None:
        owners.append(batches)
    samplers = (getattr(owner, "sampler", None) for owner in owners)
    return [*owners, *samplers, getattr(loader, "dataset", None)]


def _generators(loader: Any) -> list[Any]:
    # accelerate's seedable sampler makes its generator late, and seeds it for each epoch.
    parts = (part for part in parts_of(loader) if not hasattr(part, "initial_seed"))
    found = (getattr(part, "generator", None) for part in parts)
    return [generator for generator in found if type(generator).__module__ == "torch._C"]


def generator_states(loader: Any) -> list[Any]:
    """The states of the generators that a loader has for itself, such as one for its shuffle."""
    return [generator.get_state() for generator in _generators(loader)]


def set_generator_states(loader: Any, states: list[Any]) -> None:
    if len(states) != len(generators := _generators(loader)):
        raise MismatchError("the saved loader had another number of generators of its own")
    for generator, state in zip(generators, states, strict=True):
        generator.set_state(state.cpu())


class Resumable(Generic[T]):
    """Gives any loader a `state_dict`. Iterate over this in its place.

    It notes the random states from which an epoch started. To resume, it starts that epoch again
    and discards the batches already seen, so that even the workers' augmentations are the same.
    `epoch` counts the passes that are over; a sampler with `set_epoch` is told of it.
    """

    def __init__(self, loader: Iterable[T]) -> None:
        if getattr(loader, "persistent_workers", False):
            raise InvalidError(
                "persistent workers carry random state between epochs; turn them off"
            )
        self.loader = loader
        self.epoch = 0
        self._start: dict[str, Any] | None = None
        """The random states at the start of the pass that is under way."""
        self._batches = 0
        self._is_restored = False

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def _begin(self) -> tuple[Iterator[T], T, dict[str, Any]]:
        """Starts a pass. Returns its iterator, its first batch, and the random states for the later
        fetches. The order is drawn from the global generators, as it would be without this wrapper.
        """
        for part in parts_of(self.loader):
            if hasattr(part, "set_epoch"):
                part.set_epoch(self.epoch)
        batches = iter(self.loader)
        return batches, next(batches, _END), _derived(self.epoch)

    def __iter__(self) -> Iterator[T]:
        seen = self._batches if self._is_restored else 0
        if self._start is not None and self._is_restored:
            set_generator_states(self.loader, self._start["own"])
            with drawing_from(dict(self._start["global"])):
                batches, batch, streams = self._begin()
        else:
            # If the loop over the last pass was left early, that pass still counts as an epoch.
            if self._start is not None:
                self.epoch += 1
            self._start = {
                "global": capture_rng(devices=False),
                "own": generator_states(self.loader),
            }
            batches, batch, streams = self._begin()
        self._is_restored, self._batches = False, 0
        while batch is not _END:
            self._batches += 1
            if self._batches > seen:
                yield batch
            # The later fetches draw from states of their own. A resume can then repeat them without
            # repeating what the training drew in between.
            with drawing_from(streams):
                batch = next(batches, _END)
        if self._batches < seen:
            raise MismatchError(
                f"the saved run had {seen} batches of this epoch, and there are {self._batches}"
            )
        self.epoch, self._start, self._batches = self.epoch + 1, None, 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "batches": self._batches,
            "start": self._start,
            "own": generator_states(self.loader),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_generator_states(self.loader, state["own"])
        self.epoch, self._batches, self._start = state["epoch"], state["batches"], state["start"]
        self._is_restored = True

    def _leave_the_pass(self) -> None:
        """The next iteration is a new pass, and not the rest of the one that was restored."""
        self._is_restored = False
