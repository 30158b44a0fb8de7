"""Whole objects in a store, and runs that end as if they had not been stopped."""

import os
import random
import signal
import subprocess
import sys

import numpy as np
import parablob
import pytest
import ranks
import safetensors.torch
import torch
from support import EXAMPLES, assert_same, cli, python
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import runs


def kill_after(line, *arguments):
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as child:
        seen = any(printed.startswith(line) for printed in child.stdout)
        os.killpg(child.pid, signal.SIGKILL)
    assert seen and child.returncode == -signal.SIGKILL


def test_the_example_killed_three_times_in_mid_epoch_ends_like_an_unbroken_run(tmp_path):
    example = (EXAMPLES / "resume.py", "--steps", 120)
    python(*example, tmp_path / "unbroken")
    for step in (8, 34, 60):
        kill_after(f"step {step}:", *example, tmp_path / "broken")
    assert "resumed from step" in python(*example, tmp_path / "broken")
    assert "identical" in cli("diff", f"{tmp_path}/unbroken@120", f"{tmp_path}/broken@120")


class Noisy(torch.utils.data.Dataset):
    def __init__(self, noise):
        self.noise = noise

    def __len__(self):
        return 10

    def __getitem__(self, index):
        drawn = random.random() + np.random.rand() + torch.rand(()).item() if self.noise else 0.0
        return torch.tensor([index + drawn])


LOADERS = {
    "plain": lambda workers: parablob.Resumable(
        DataLoader(Noisy(True), 3, shuffle=True, num_workers=workers)
    ),
    "own generator": lambda workers: parablob.Resumable(
        DataLoader(Noisy(True), 3, True, num_workers=workers, generator=torch.Generator())
    ),
    # It does not keep its workers' random states.
    "stateful": lambda workers: StatefulDataLoader(
        Noisy(workers == 0), 3, shuffle=True, num_workers=workers
    ),
}


def train(store, loader, until):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout())
    optimizer = torch.optim.Adam(model.parameters())
    run = {"model": model, "optimizer": optimizer, "loader": loader(), "step": 0}
    run["rng"] = parablob.GlobalRandom()
    store.resume_into(run)
    while True:
        for batch in run["loader"]:
            optimizer.zero_grad()
            model(batch).square().sum().backward()
            optimizer.step()
            run["step"] += 1
            if run["step"] == until:
                store.save(until, run)
                return model.state_dict()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_run_can_stop_at_any_batch(kind, workers, tmp_path):
    def loader():
        return LOADERS[kind](workers)

    expected = train(parablob.Store(tmp_path / "unbroken"), loader, 13)
    for stops in [(2, 3, 7), (4, 8, 9)]:
        store = parablob.Store(tmp_path / str(stops[0]))
        for stop in stops:
            train(store, loader, stop)
        assert_same(train(store, loader, 13), expected)


def test_resume_into_passes_over_a_damaged_step(tmp_path):
    store, model = parablob.Store(tmp_path), torch.nn.Linear(100, 100)
    assert store.resume_into({"model": model}) is None
    store.save(1, {"model": model})
    expected = {name: value.clone() for name, value in model.state_dict().items()}
    before = set(tmp_path.rglob("*.pblob"))
    torch.nn.init.ones_(model.weight)
    store.save(2, {"model": model})
    newest = max(set(tmp_path.rglob("*.pblob")) - before, key=lambda file: file.stat().st_size)
    with newest.open("r+b") as file:
        file.seek(20_000)
        file.write(b"wrong")
    with pytest.warns(UserWarning, match="step 2"):
        assert store.resume_into({"model": model}).step == 1
    assert_same(dict(model.state_dict()), expected)
    found = store.verify()
    assert not found and found.steps[2] and not found.steps[1]
    with pytest.raises(parablob.MismatchError):
        store.resume_into({"model": torch.nn.Linear(2, 2)})


def test_a_store_offers_what_the_command_does(tmp_path):
    store = parablob.Store(tmp_path / "run", keep_last=1, keep_best=("loss", "min", 1))
    for step, loss in enumerate([3, 1, 1, 2]):
        store.save(step, {"w": torch.full((2,), step)}, metrics={"loss": loss}, metadata={"a": "b"})
    assert store.steps() == [1, 2, 3] and store.best("loss").step == 1 and store.verify()
    store.set_metrics(2, {"accuracy": 0.9})
    assert parablob.load(f"{store.path}@best:accuracy:max")["w"][0] == 2
    assert store.open("best:loss:max").metadata == {"a": "b"}
    assert [(each.name, each.count, each.max) for each in store.diff(1, 3)] == [("w", 2, 2)]
    store.export(1, tmp_path / "model.safetensors")
    assert safetensors.torch.load_file(tmp_path / "model.safetensors")["w"].tolist() == [1, 1]
    assert "no step has" in cli("inspect", f"{store.path}@best:speed:max", status=2)


def test_accelerate_resumes_all_that_it_has_prepared(tmp_path):
    def stop(step):
        if step == 7:
            raise InterruptedError

    expected = runs.accelerated("", str(tmp_path / "stock"), False, lambda _: None)
    with pytest.raises(InterruptedError):
        runs.accelerated("", str(tmp_path), True, stop)
    seen = []
    resumed = runs.accelerated("", str(tmp_path), True, seen.append)
    assert seen[0] == 7
    assert_same(resumed.state_dict(), expected.state_dict())


def shuffle_on_two_ranks(path):
    os.environ |= {"RANK": str(torch.distributed.get_rank()), "WORLD_SIZE": "2"}
    os.environ |= {"LOCAL_RANK": os.environ["RANK"], "LOCAL_WORLD_SIZE": "2"}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    import accelerate

    def start():
        torch.manual_seed(0)
        accelerator = accelerate.Accelerator(cpu=True)
        return accelerator, accelerator.prepare(torch.utils.data.DataLoader(range(16), 2, True))

    accelerator, loader = start()
    with parablob.Store(path) as store:
        for _ in loader:
            with pytest.warns(UserWarning, match="shuffle the loader anew"):
                parablob.accelerate.save_state(accelerator, store, 1)
            break
        list(loader)
        parablob.accelerate.save_state(accelerator, store, 2)
    wanted = torch.cat(list(loader))
    accelerator, loader = start()
    assert accelerator.num_processes == 2
    parablob.accelerate.load_state(accelerator, parablob.Store(path))
    assert torch.cat(list(loader)).equal(wanted)
    with parablob.Preemption() as notice:
        assert not notice.has_come()
        if accelerator.process_index == 1:
            signal.raise_signal(signal.SIGTERM)
        assert notice.has_come()


def test_two_ranks_go_on_with_the_next_shuffle_and_share_a_notice(tmp_path):
    assert ranks.run(2, shuffle_on_two_ranks, tmp_path) == [0, 0]
