"""The last step of a run that is stored as deltas, beside the same step compressed alone."""

from functools import partial
from pathlib import Path

import parablob
import safetensors.torch
from race import Entry, heading, note, race, remove, size_of


def history(series: list[Path] | None, folder: Path) -> None:
    if not series:
        print("\nSKIPPED history: there is no --series")
        return
    steps = [
        {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
        for path in series
    ]
    raw = sum(tensor.nbytes for step in steps for tensor in step.values())
    last, stores = len(steps) - 1, {}

    def save_earlier(name: str) -> None:
        stores.pop(name, None)
        remove(folder / name)
        stores[name] = parablob.Store(folder / name, compress=True, delta=name == "deltas")
        for number, step in enumerate(steps[:last]):
            stores[name].save(number, step)

    def save_last(name: str) -> None:
        stores[name].save(last, steps[last])

    names = ["deltas", "compressed alone"]
    heading(f"{len(steps)} steps of {raw / len(steps) / 1e6:.0f} MB, as deltas")
    race(
        "Save the last, synced",
        [Entry(name, partial(save_last, name), partial(save_earlier, name)) for name in names],
    )
    race("Load the last", [Entry(name, partial(stores[name].load, last)) for name in names])
    ours, alone = (size_of(folder / name) / raw for name in names)
    note("Size of all", f"{ours:.1%} of the raw size, and compressed alone {alone:.1%}")
