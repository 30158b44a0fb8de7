"""Times saves and loads of tensors on an accelerator beside the peers.

python accelerator.py [MEBIBYTES] [--device cuda]
"""

import argparse
import itertools
import os
import re
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import parablob
import torch
import torch.distributed.checkpoint as dcp

State = dict[str, torch.Tensor]
Work = Callable[[], object]
ROUNDS = 3


def mebibytes_of(field: str) -> int:
    found = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(found[0]) >> 10


def timed(device: str, work: Work) -> float:
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    work()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start


def measure(title: str, device: str, works: dict[str, Work], before: Work = lambda: None) -> None:
    """The first of the works is ours. A peer that is not installed, or that fails, is skipped."""
    times: dict[str, list[float]] = {name: [] for name in works}
    memory: dict[str, int] = {}
    for _ in range(ROUNDS):
        for name in list(times):
            before()
            Path("/proc/self/clear_refs").write_text("5")
            resident = mebibytes_of("VmRSS")
            try:
                times[name].append(timed(device, works[name]))
            except Exception as failure:
                if name.startswith("parablob"):
                    raise
                print(f"SKIPPED {name}: {failure!r:.150}")
                del times[name]
            memory.setdefault(name, mebibytes_of("VmHWM") - resident)
    print(f"\n| {title} | Median | Over ours | More host memory |\n|---|--:|--:|--:|")
    ours = statistics.median(next(iter(times.values())))
    for name, each in times.items():
        taken = statistics.median(each)
        print(f"| {name} | {taken * 1000:.0f} ms | {taken / ours:.2f}x | {memory[name]} MiB |")


def sync(folder: Path, *, evict: bool = False) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            if evict:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(folder: Path) -> None:
    buffer = bytearray(1 << 20)
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def peers_that_load(path: Path, device: str) -> dict[str, Work]:
    """None of them verifies what it loads."""

    def safetensors() -> Any:
        from safetensors.torch import load_file

        return load_file(path, device=device)

    def instant_tensor() -> Any:
        import instanttensor

        with instanttensor.safe_open(str(path), framework="pt", device=0) as file:
            return [tensor.clone() for _, tensor in file.tensors()]

    def fast_safetensors() -> Any:
        from fastsafetensors import fastsafe_open

        with fastsafe_open(filenames=[str(path)], nogds=True, device="cuda:0") as file:
            return list(map(file.get_tensor, file.keys()))

    def run_ai() -> Any:
        from runai_model_streamer import SafetensorsStreamer

        with SafetensorsStreamer() as streamer:
            streamer.stream_file(str(path), device="cuda:0")
            return list(streamer.get_tensors())

    fast = {"InstantTensor": instant_tensor, "fastsafetensors": fast_safetensors, "Run:ai": run_ai}
    return {"safetensors": safetensors, **fast}


def files(device: str, folder: Path, state: State) -> None:
    def empty() -> None:
        shutil.rmtree(folder)
        folder.mkdir()

    def safetensors() -> None:
        from safetensors.torch import save_file

        save_file(state, folder / "a")
        sync(folder)

    saves: dict[str, Work] = {
        "parablob.save": lambda: parablob.save(state, folder / "a.pblob"),
        "safetensors": safetensors,
        "torch.save": lambda: (torch.save(state, folder / "a"), sync(folder)),
        "dcp.save": lambda: dcp.save(state, checkpoint_id=folder / "a"),
    }
    measure("Save, synced", device, saves, empty)
    empty()
    for name in ("a.pblob", "a.safetensors"):
        parablob.save(state, folder / name)
    loads: dict[str, Work] = {
        "parablob.load": lambda: parablob.load(folder / "a.pblob", device),
        "parablob.load_into": lambda: parablob.load_into(folder / "a.pblob", state),
        "parablob.load, sealed": lambda: parablob.load(folder / "a.safetensors", device),
        **peers_that_load(folder / "a.safetensors", device),
    }
    measure("Load, warm", device, loads, lambda: warm(folder))
    measure("Load, cold", device, loads, lambda: sync(folder, evict=True))
    empty()


def frozen(device: str, folder: Path, state: State) -> None:
    steps, trained = itertools.count(), next(iter(state.values()))
    reusing = parablob.Store(folder / "frozen", keep_last=2)
    rewriting = parablob.Store(folder / "full", keep_last=1, reuse=False)
    # The two copies of the base are written, and then each is read back whole once.
    for _ in range(4):
        reusing.save(next(steps), state)
    works: dict[str, Work] = {
        "parablob, frozen": lambda: reusing.save(next(steps), state),
        "parablob, in full": lambda: rewriting.save(next(steps), state),
    }
    size = sum(each.numel() for each in state.values()) // 1000
    measure("Save, 0.1% trained", device, works, lambda: trained[:size].add_(1))


def time_lost(device: str, folder: Path, state: State) -> None:
    """What a background save adds to the steps that run until it is durable."""
    weights = [torch.nn.Parameter(each.view(2048, -1)) for each in list(state.values())[::3]]
    optimizer = torch.optim.AdamW(weights, 1e-4)
    batch = torch.randn(8192 if device == "cuda" else 8, 2048, device=device)

    def step() -> None:
        for weight in weights:
            (batch @ weight).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        weights[0][0, 0].item()

    def objects() -> dict[str, Any]:
        return {"model": dict(enumerate(weights)), "optimizer": optimizer}

    def flat() -> dict[str, Any]:
        return {"model": weights, "optimizer": optimizer.state_dict()}

    store, steps = parablob.Store(folder / "run", keep_last=1), itertools.count()
    savers: dict[str, Callable[[], Any]] = {
        "parablob": lambda: store.save_async(next(steps), objects()),
        "parablob, overlap": lambda: store.save_async(next(steps), objects(), overlap=True),
        "DCP": lambda: dcp.async_save(flat(), checkpoint_id=folder / "dcp"),
    }

    def lost_by(start: Callable[[], Any]) -> float:
        usual = statistics.median(timed(device, step) for _ in range(5))
        count, began = 0, time.perf_counter()
        save = start()
        while count < 2 or not save.done():
            step()
            count += 1
        save.result()
        return time.perf_counter() - began - count * usual

    print("\n| Time lost to a background save | The first | Then |\n|---|--:|--:|")
    for name, start in savers.items():
        first, *later = (lost_by(start) * 1000 for _ in range(1 + ROUNDS))
        print(f"| {name} | {first:.0f} ms | {statistics.median(later):.0f} ms |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mebibytes", type=int, nargs="?", default=4096)
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", module="torch.distributed")
    device, count = arguments.device, max(1, arguments.mebibytes // 16)
    state = {str(at): torch.randn(4 << 20, device=device) for at in range(count)}
    print(f"{16 * count} MiB on {device}")
    for section in (files, frozen, time_lost):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            section(device, Path(folder), state)


if __name__ == "__main__":
    main()
