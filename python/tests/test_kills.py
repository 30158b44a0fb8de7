"""Runs that are killed twice, once during a save, end like the stock tool's unbroken one."""

import subprocess
import sys

import parablob
import pytest
import torch
from support import PROJECT, assert_same

import runs


def run(ranks, *arguments):
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node"
    start = [*torchrun.split(), ranks] if ranks > 1 else []
    command = [sys.executable, *start, PROJECT / "python/tests/runs.py", *arguments]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)


def finish(ranks, kind, folder, tool):
    done = run(ranks, kind, folder, tool)
    assert done.returncode == 0, done.stderr[-3000:]
    return torch.load(folder / "final.pt"), done.stderr


def kill(ranks, kind, folder, step, when):
    done = run(ranks, kind, folder, "ours", step, when)
    assert done.returncode == -9 or "SIGKILL" in done.stderr, done.stderr[-3000:]


RUNS = [("full", 1), ("lora", 1), ("sft", 1), ("full", 2), ("fsdp", 2), ("accelerate", 1)]
RUNS += [("accelerate", 2), ("lightning", 1), ("pytorch_lightning-epochs", 1)]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "ranks"), RUNS)
def test_a_run_that_is_killed_twice_ends_the_same(kind, ranks, tmp_path):
    expected, _ = finish(ranks, kind, tmp_path / "stock", "stock")
    kill(ranks, kind, tmp_path / "ours", 7 if kind.endswith("epochs") else 3, "after")
    kill(ranks, kind, tmp_path / "ours", 8, "during")
    assert 2 <= runs.steps(tmp_path / "ours")[-1] <= 8
    assert_same(finish(ranks, kind, tmp_path / "ours", "ours")[0], expected)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "ranks"), [("fsdp", 3), ("full", 1)])
def test_a_sharded_run_goes_on_with_another_number_of_ranks(kind, ranks, tmp_path):
    kill(2, "fsdp", tmp_path, 3, "after")
    weights, warnings = finish(ranks, kind, tmp_path, "ours")
    last = parablob.load(f"{tmp_path}/checkpoints@12")
    assert "saved by each of 2 ranks" in warnings
    assert {float(state["step"]) for state in last["optimizer"]["state"].values()} == {12}
    assert all(torch.equal(last["model"][name], each) for name, each in weights.items())
