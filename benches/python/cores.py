"""How saves and loads scale with threads, and how much of their work only one thread can do."""

import itertools
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import parablob
import torch
from race import Entry, note, race, remove, warm

Tensors = dict[str, torch.Tensor]


def serial_share(work: Callable[[int], object]) -> float:
    """The calling thread's share of the processor time of a save.

    With more than four threads it takes no chunk of its own. All that it does is then serial: it
    converts the objects, puts the blocks in order, hashes what is coded, and writes the index.
    """
    shares = []
    for _ in range(5):
        own, whole = time.thread_time(), time.process_time()
        work(8)
        shares.append((time.thread_time() - own) / (time.process_time() - whole))
    return sorted(shares)[2]


def cores(tensors: Tensors, folder: Path) -> None:
    available = len(os.sched_getaffinity(0))
    counts = [1 << power for power in range(8) if 1 << power <= 2 * available]
    targets = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
    for kind, compress in [("raw", False), ("compressed", True)]:
        path = folder / kind

        def save(threads: int, path: Path = path, compress: bool = compress) -> None:
            parablob.save(tensors, path, compress=compress, threads=threads)

        saves = [Entry(f"on {n}", partial(save, n), partial(remove, path)) for n in counts]
        race(f"Save, {kind} and synced, on one thread", saves)
        load = partial(parablob.load_into, path, targets)
        loads = [Entry(f"on {n}", partial(load, threads=n), partial(warm, path)) for n in counts]
        race(f"Load into tensors, {kind}, on one thread", loads)
        note(f"Serial share of a {kind} save", f"{serial_share(save):.1%}")


def frozen(tensors: Tensors, folder: Path) -> None:
    """A base of four times the model, under an adapter that changes."""
    state = {f"{n}.{name}": each + n for n in range(4) for name, each in tensors.items()}
    state["adapter"] = adapter = torch.zeros(1 << 18)
    steps, entries = itertools.count(), []
    choices = {
        "in turns": {},
        "all read back": {"verify_reused": True},
        "in full": {"reuse": False},
    }
    for name, options in choices.items():
        store = parablob.Store(folder / name, keep_last=2, **options)

        def save(store: parablob.Store = store) -> None:
            store.save(next(steps), state)

        for _ in range(3):
            save()
        entries.append(Entry(name, save, lambda: adapter.add_(1)))
    race("Save of a frozen base four times the size", entries)
