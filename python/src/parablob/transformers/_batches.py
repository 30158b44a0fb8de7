"""Batches that are the same after a resume, though the data draws random numbers.

The stock Trainer jumps over the batches that were seen. That loses the workers' random states, and
the batch that its loader had fetched ahead. So if fetching data draws random numbers, as a collator
for masked words does, a resume reads the epoch again from the random states that it started with.

A *position* says how far an epoch has got. It is saved under the key `place`, and is a dict of:
`start`, the random states at the epoch's start; `fetched`, the batches since then; `last`, how many
of those the last fetch took; `before_last`, the random states before that fetch; and `sizes`, the
settings that decide what a batch is.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from .._loader import drawing_from
from .._random import capture_rng, peek_rng, restore_rng

_SAMPLES_PROBED = 16


def _fingerprint(streams: dict[str, Any]) -> object:
    (_, words, gauss), numpy = streams["python"], streams["numpy"]
    return words.tobytes(), gauss, repr(numpy), streams["torch"].numpy().tobytes()


def _draws(loader: Any) -> bool:
    """Whether fetching may draw from a global generator, judging by a few samples. An iterable
    dataset cannot be sampled, but the stock Trainer reads it again anyway.
    """
    data = loader.dataset
    if isinstance(data, torch.utils.data.IterableDataset):
        return True
    streams = capture_rng(devices=False)
    before = _fingerprint(streams)
    with drawing_from(streams):
        loader.collate_fn(
            [data[at] for at in range(0, len(data), len(data) // _SAMPLES_PROBED + 1)]
        )
    return _fingerprint(streams) != before


class Batches:
    """Stands between the Trainer and the iterator of each epoch."""

    def __init__(self, saved: dict[str, Any] | None, *, is_resumed: bool) -> None:
        self._is_skipping = is_resumed
        """Whether the next iterator may start in mid-epoch."""
        self._saved = saved
        """This rank's state, until it is restored."""
        self.is_exact = saved is not None
        self._stock: Iterator[Any] = iter(())
        self._iterator = self._stock
        self._position: dict[str, Any] = {}
        self._before_step: dict[str, Any] | None = None
        self._held: dict[str, Any] | None = None
        self.fetched_at: int | None = None
        """The step that had been reached at the last fetch."""
        self._has_drawn = bool(saved and saved.get("has_drawn"))
        """Whether a fetch has drawn random numbers. An epoch's first fetch does not count, since it
        draws the order of the samples.
        """

    def state(self) -> dict[str, Any]:
        state = self._held or {"rng": capture_rng(), "place": dict(self._position)}
        return state | {"has_drawn": self._has_drawn}

    @contextlib.contextmanager
    def before_the_step(self, is_mid_step: bool) -> Iterator[None]:
        """Makes `state` give the position from before the current step. A save in mid-step holds
        the weights from before that step, so its batches must count as not yet seen.
        """
        self._held = self._before_step if is_mid_step else None
        try:
            yield
        finally:
            self._held = None

    def restore_rng(self) -> None:
        """Restores the saved random states. The Trainer calls this before an epoch if it resumes at
        that epoch's start, and otherwise just after its first fetch.
        """
        if self._saved:
            restore_rng(self._saved["rng"])
        self._saved, self._is_skipping = None, False

    def _replay(self, loader: Any, epoch: int, position: dict[str, Any]) -> None:
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(epoch)
        self._iterator = iter(loader)
        earlier = position["fetched"] - position["last"]
        for streams, count in (
            (position["start"], earlier),
            (position["before_last"], position["last"]),
        ):
            restore_rng(streams)
            for _ in itertools.islice(self._iterator, count):
                pass
        self.restore_rng()

    def _go_on(self, loader: Any, epoch: int) -> None:
        """Goes to the saved position in the epoch. That position is usable only if we counted it
        from the epoch's start, with batches of the same size. Otherwise the stock Trainer's own
        skipping holds, and no position is known for the rest of this epoch.
        """
        position = self._saved["place"] if self._saved else {}
        if position.get("start") is None or position["sizes"] != self._position["sizes"]:
            self._position["start"] = None
            return
        self._position = position
        if self._has_drawn or _draws(loader):
            self._replay(loader, epoch, position)
        else:
            # The sampler draws the epoch's order in the first fetch.
            restore_rng(position["start"])

    @contextlib.contextmanager
    def fetching(self, stock: Iterator[Any], count: int, trainer: Any) -> Iterator[Iterator[Any]]:
        """Gives the iterator from which to take `count` batches."""
        self.fetched_at = trainer.state.global_step
        if is_first := stock is not self._stock:
            loader = trainer.callback_handler.train_dataloader
            length = len(loader) if transformers.trainer_utils.has_length(loader) else None
            sizes = [
                length,
                trainer.args.train_batch_size,
                trainer.args.gradient_accumulation_steps,
            ]
            self._stock = self._iterator = stock
            self._position = {"start": capture_rng(devices=False), "fetched": 0, "sizes": sizes}
            if self._is_skipping:
                self._go_on(loader, int(trainer.state.epoch or 0))
            self._is_skipping = False
        now = peek_rng()
        self._before_step = {
            "rng": self._saved["rng"] if self._saved else now,
            "place": self._position,
        }
        fetched = self._position["fetched"] + count
        self._position = self._position | {"before_last": now, "fetched": fetched, "last": count}
        yield self._iterator
        if not (is_first or self._has_drawn):
            self._has_drawn = _fingerprint(peek_rng(devices=False)) != _fingerprint(now)
