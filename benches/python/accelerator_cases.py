"""Checks saves and loads of tensors on an accelerator.

python accelerator_cases.py [--device cuda]
"""

import argparse
import multiprocessing
import os
import signal
import tempfile
import warnings
from pathlib import Path

import parablob
import torch

State = dict[str, torch.Tensor]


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


def train(device: str, folder: Path, killed_after: int | None) -> None:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    layers = torch.nn.Linear(512, 4096), torch.nn.BatchNorm1d(4096), torch.nn.Dropout()
    model = torch.nn.Sequential(*layers, torch.nn.Linear(4096, 1)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    objects = {"model": model, "optimizer": optimizer, "rng": parablob.GlobalRandom()}
    with parablob.Store(folder, keep_last=2) as store:
        resumed = store.resume_into(objects)
        for step in range(resumed.step + 1 if resumed else 1, 13):
            optimizer.zero_grad()
            model(torch.randn(8, 512, device=device)).square().mean().backward()
            optimizer.step()
            store.save_async(step, objects, overlap=True)
            if step == killed_after:
                os.kill(os.getpid(), signal.SIGKILL)


def check_a_killed_run(device: str, folder: Path) -> None:
    for name, killed_after in [("whole", None), ("killed", 8), ("killed", None)]:
        arguments = (device, folder / name, killed_after)
        process = multiprocessing.get_context("spawn").Process(target=train, args=arguments)
        process.start()
        process.join()
        if process.exitcode != (-signal.SIGKILL if killed_after else 0):
            raise SystemExit(f"the run ended with the status {process.exitcode}")
    whole, killed = (parablob.load(f"{folder / name}@12")["model"] for name in ("whole", "killed"))
    expect_equal(killed, whole)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    device = parser.parse_args().device
    # The cases would pass on the portable road too, and say nothing of this one.
    warnings.filterwarnings("error", ".*first-use check")
    with tempfile.TemporaryDirectory(dir=".") as folder:
        for check in (check_views, check_order, check_a_killed_run):
            check(device, Path(folder))
            print(f"{check.__name__} passes on {device}")


if __name__ == "__main__":
    main()
