import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import parablob
import pytest
import safetensors.numpy
import torch
from support import PROJECT, assert_same, bytes_read, cli

pytestmark = pytest.mark.usefixtures("in_a_new_folder")

# Step N is all zeros, but for N at every Nth place of each array.
WRITER = """
import itertools, numpy as np, parablob
store = parablob.Store("run", keep_last=1, compress=True, delta=True, max_deltas=3)
for step in itertools.count(max(store.steps(), default=99) + 1):
    values = np.zeros(600_000, "f4")
    values[::step] = step
    store.save(step, {"a": values, "b": -values})
"""


def assert_is_step(step, arrays):
    values = np.zeros(600_000, "f4")
    values[::step] = step
    assert np.array_equal(arrays["a"], values) and np.array_equal(arrays["b"], -values)


@contextlib.contextmanager
def killed_afterwards(*command):
    with subprocess.Popen(command) as process:
        try:
            yield process
        finally:
            process.kill()


def network():
    model = torch.nn.Sequential(torch.nn.Embedding(1000, 700), torch.nn.Linear(700, 1000))
    model[1].weight = model[0].weight
    return model.bfloat16()


def test_a_module_is_brought_to_each_step_in_place_from_its_deltas():
    trained, served = network(), network()
    address = served[0].weight.data_ptr()
    optimizer = torch.optim.SGD(trained.parameters(), lr=1e-4)
    store = parablob.Store("run", compress=True, delta=True)
    turns = parablob.Store("run").follow(served, key="model", timeout=0)
    for step in range(5):
        trained[0].weight.grad = torch.randn_like(trained[0].weight)
        optimizer.step()
        added = store.save(step, {"model": trained, "optimizer": optimizer}).added_bytes
        if step == 3:
            served[0].weight.data[7] = 0
        before = bytes_read()
        assert next(turns) == step
        assert step in (0, 3) or bytes_read() - before < 2 * added + 30_000 < 500_000
        assert_same(served.state_dict(), trained.state_dict())
    assert list(turns) == [] and served[0].weight.data_ptr() == address


@pytest.mark.parametrize("make", [np.zeros, torch.zeros])
def test_a_target_that_is_staged_is_followed_from_its_deltas_too(make):
    weight = np.random.default_rng(0).random((4000, 1152), np.float32)
    served = make((1152, 4000), dtype=np.float32 if make is np.zeros else torch.float32).T
    store = parablob.Store("run", delta=True)
    turns = store.follow({"w": served}, timeout=0)
    for step in range(2):
        weight[::7, 3] += 1
        store.save(step, {"w": weight})
        before = bytes_read()
        assert next(turns) == step and np.array_equal(served, weight)
    assert bytes_read() - before < 100_000


def test_a_model_that_does_not_fit_is_an_error_and_ctrl_c_ends_a_wait():
    store = parablob.Store("run")
    store.save(1, {"w": np.ones(3)})
    with pytest.raises(parablob.MismatchError, match="'w'"):
        next(store.follow({"w": np.ones(4)}))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        list(store.follow({"w": np.ones(3)}, timeout=60))
    signal.signal(signal.SIGINT, previous)


def test_a_follower_never_gives_a_mix_while_the_writer_prunes_and_is_killed():
    arrays = {name: np.zeros(600_000, "f4") for name in "ab"}
    turns, steps = parablob.Store("run").follow(arrays, timeout=60), []
    for _ in range(3):
        with killed_afterwards(sys.executable, "-c", WRITER):
            for _ in range(6):
                steps.append(next(turns))
                assert_is_step(steps[-1], arrays)
    assert steps == sorted(set(steps))


def test_a_mirror_is_valid_wherever_a_copy_of_a_live_store_is_killed():
    chance, source = random.Random(0), parablob.Store("run")
    with killed_afterwards(sys.executable, "-c", WRITER):
        next(source.follow({name: np.zeros(600_000, "f4") for name in "ab"}, timeout=60))
        for _ in range(4):
            start = time.monotonic()
            cli("store", "copy", "run", "mirror")
            usual = time.monotonic() - start
            for _ in range(3):
                time.sleep(0.2)
                with killed_afterwards(
                    PROJECT / "target/debug/parablob", "store", "copy", "run", "mirror"
                ):
                    time.sleep(usual * chance.random())
                mirror = parablob.Store("mirror")
                found = mirror.verify()
                [step] = found.steps
                assert found.is_whole
                assert_is_step(step, mirror.load(step))
    source.pin("latest")
    # A warning follows the JSON if the writer was killed between its file and its commit.
    report, _ = json.JSONDecoder().raw_decode(cli("store", "copy", "run", "mirror", "--json"))
    assert report["steps"] == list(source.verify().steps)
    assert not parablob.Store("mirror").verify().strays


def test_the_command_keeps_a_file_at_the_newest_step():
    parablob.Store("run").save(7, {"model": {"w": np.ones(2, "f4")}, "epoch": 1})
    line = ["store", "follow", "run", "--timeout", 0.1, "--key", "model", "--json"]
    assert json.loads(cli(*line, "--output", "now.safetensors"))["step"] == 7
    assert safetensors.numpy.load(Path("now.safetensors").read_bytes())["w"].tolist() == [1, 1]


def test_a_lone_module_follows_the_model_and_never_nothing(tmp_path, capfd):
    trained, served = torch.nn.Linear(40, 20), torch.nn.Linear(40, 20)
    store = parablob.Store(tmp_path)
    store.save(1, {"model": trained, "optimizer": torch.optim.AdamW(trained.parameters())})
    turns = store.follow(served, timeout=0)
    assert next(turns) == 1 and torch.equal(served.weight, trained.weight)
    with pytest.raises(parablob.MismatchError):
        next(store.follow(torch.nn.Sequential(served), strict=False))

    store.save(2, {"model": torch.nn.Linear(40, 20)})
    next(tmp_path.glob("step-*02-*")).write_bytes(b"")
    assert list(turns) == [] and "step 2 was skipped" in capfd.readouterr().err


def test_a_mirror_is_mended_and_never_taken_over_by_another_branch(tmp_path):
    source = parablob.Store(tmp_path / "source")
    source.save(1, {"w": torch.ones(1)})
    source.copy_to(tmp_path / "fork")
    source.save(2, {"w": torch.zeros(1)})
    source.copy_to(tmp_path / "mirror")
    next(tmp_path.glob("mirror/step-*02-*")).write_bytes(b"cut")
    source.copy_to(tmp_path / "mirror")
    assert parablob.Store(tmp_path / "mirror").verify()

    fork = parablob.Store(tmp_path / "fork", keep_last=1)
    for step in range(3, 75):
        fork.save(step, {})
        source.save(step, {})
    with pytest.raises(parablob.MismatchError):
        fork.copy_to(tmp_path / "mirror")
    assert source.copy_to(tmp_path / "mirror").steps == source.steps()
