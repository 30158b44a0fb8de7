"""Checks saves and loads of tensors on an accelerator, then times them beside the peers.

python accelerator.py [MEBIBYTES] [--device cuda]
"""

import argparse
import importlib.util
import os
import re
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import parablob
import torch
import torch.distributed.checkpoint as dcp

State = dict[str, torch.Tensor]
Work = Callable[[], object]
ROUNDS = 5


def expect_equal(found: State, expected: State) -> None:
    for name, value in expected.items():
        if not torch.equal(found[name].cpu(), value.cpu()):
            raise SystemExit(f"{name} came back different")


def check_views(device: str, folder: Path) -> None:
    matrix = torch.randn(1500, 3000, device=device)
    state = {"plain": matrix, "tied": matrix, "transposed": matrix.T, "gaps": matrix[1:, ::3]}
    state |= {"half": matrix.bfloat16(), "mask": matrix > 0, "empty": matrix[:0].clone()}
    state |= {"scalar": matrix.sum(), "conjugate": torch.complex(matrix, matrix).conj()}
    parablob.save(state, folder / "views.pblob")
    expect_equal(parablob.load(folder / "views.pblob"), state)
    loaded = parablob.load(folder / "views.pblob", device)
    expect_equal(loaded, state)
    if loaded["plain"].data_ptr() != loaded["tied"].data_ptr():
        raise SystemExit("a tie was lost")
    for dtype in (None, torch.complex128):
        target = {name: torch.ones_like(value, dtype=dtype) for name, value in state.items()}
        parablob.load_into(folder / "views.pblob", target, cast=True)
        expect_equal(
            target, {name: value.to(dtype or value.dtype) for name, value in state.items()}
        )


def check_order(device: str, folder: Path) -> None:
    """A save sees the kernels that were launched before it, and none of those after."""
    weight = torch.zeros(16 << 20, device=device)
    with parablob.Store(folder / "order") as store:
        for step in range(1, 5):
            for _ in range(50):
                weight += 1
            (store.save if step % 2 else store.save_async)(step, {"weight": weight})
    for step in store.steps():
        expect_equal(store.load(step), {"weight": torch.full_like(weight, 50 * step)})
    weight += 1
    store.resume_into({"weight": weight})
    expect_equal({"weight": weight + 1}, {"weight": torch.full_like(weight, 201)})


def mebibytes_of(field: str) -> int:
    found = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(found[0]) >> 10


def measure(device: str, works: dict[str, Work]) -> None:
    """The first of the works is ours."""
    times: dict[str, list[float]] = {name: [] for name in works}
    memory = {}
    for _ in range(ROUNDS):
        for name, work in works.items():
            Path("/proc/self/clear_refs").write_text("5")
            before, start = mebibytes_of("VmRSS"), time.perf_counter()
            work()
            torch.get_device_module(device).synchronize()
            times[name].append(time.perf_counter() - start)
            memory.setdefault(name, mebibytes_of("VmHWM") - before)
    ours = statistics.median(next(iter(times.values())))
    for name, each in times.items():
        taken = statistics.median(each)
        print(f"| {name} | {taken * 1000:.0f} ms | {taken / ours:.2f}x | {memory[name]} MiB |")


def synced(save: Callable[[Path], object], path: Path) -> Work:
    def work() -> None:
        save(path)
        with path.open("rb") as file:
            os.fsync(file.fileno())

    return work


def compare(device: str, folder: Path, mebibytes: int) -> None:
    state = {str(at): torch.randn(2 << 20, device=device) for at in range(mebibytes // 8)}

    def fill(loaded: State) -> None:
        for name, value in loaded.items():
            state[name].copy_(value)

    saves: dict[str, Work] = {
        "parablob.save": lambda: parablob.save(state, folder / "a.pblob"),
        "torch.save, synced": synced(lambda path: torch.save(state, path), folder / "a.pt"),
        "dcp.save": lambda: dcp.save(state, checkpoint_id=folder / "dcp"),
    }
    loads: dict[str, Work] = {
        "parablob.load_into": lambda: parablob.load_into(folder / "a.pblob", state),
        "torch.load, mapped": lambda: fill(torch.load(folder / "a.pt", "cpu", mmap=True)),
        "dcp.load": lambda: dcp.load(state, checkpoint_id=folder / "dcp"),
    }
    if importlib.util.find_spec("safetensors"):
        from safetensors.torch import load_file, save_file

        theirs = folder / "a.safetensors"
        saves["safetensors, synced"] = synced(lambda path: save_file(state, path), theirs)
        loads["safetensors"] = lambda: fill(load_file(theirs))
    else:
        print("SKIPPED safetensors: it is not installed")
    print(f"| {mebibytes} MiB on {device} | Median | Over ours | More host memory |")
    print("|---|---|---|---|")
    measure(device, saves)
    measure(device, loads)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mebibytes", type=int, nargs="?", default=1024)
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", module="torch.distributed")
    with tempfile.TemporaryDirectory(dir=".") as folder:
        check_views(arguments.device, Path(folder))
        check_order(arguments.device, Path(folder))
        print(f"The cases pass on {arguments.device}.")
        compare(arguments.device, Path(folder), arguments.mebibytes)


if __name__ == "__main__":
    main()
