import os
import random
import runpy
import signal
import subprocess
import sys
import threading
import time

import parablob
import pytest
import ranks
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from parablob.dcp import PerRank
from support import EXAMPLES, assert_same, cli, everything
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor


def succeed(count, work, *arguments):
    assert ranks.run(count, work, *arguments) == [0] * count


def spread(tensor, *placements, mesh=None):
    return distribute_tensor(
        tensor,
        init_device_mesh("cpu", mesh or (dist.get_world_size(),)),
        placements,
        src_data_rank=None,
    )


def train(path, steps):
    return runpy.run_path(EXAMPLES / "sharded.py")["train"](str(path), steps)


def load_and_compare(path):
    state, whole = train(path, 10), parablob.load(f"{path}@10")

    def gathered(value):
        if isinstance(value, dict):
            return {key: gathered(item) for key, item in value.items()}
        return value.full_tensor() if isinstance(value, DTensor) else value

    for part in ("model", "optimizer"):
        assert_same(dict(whole[part]), gathered(state[part]))


def test_four_ranks_load_on_others_and_resume_exactly_on_four(tmp_path):
    succeed(4, train, tmp_path / "unbroken", 20)
    succeed(4, train, tmp_path / "broken", 10)
    for count in (2, 3, 1):
        succeed(count, load_and_compare, tmp_path / "broken")
    succeed(4, train, tmp_path / "broken", 20)
    cli("diff", f"{tmp_path}/unbroken@20", f"{tmp_path}/broken@20")
    cli("verify", tmp_path / "broken")
    cli(
        "convert",
        f"{tmp_path}/broken@latest",
        tmp_path / "model.safetensors",
        "--include",
        "model.*",
    )
    assert safetensors.torch.load_file(tmp_path / "model.safetensors")["model.3.weight"].shape == (
        301,
        301,
    )


def small():
    return torch.arange(60.0).view(10, 6)


def large():
    return torch.arange(90_000.0).view(300, 300)


def save_rows(path):
    tied, hybrid = large(), spread(large() + 1, Replicate(), Shard(1), mesh=(2, 2))
    state = {
        "w": spread(small(), Shard(0)),
        "all": everything(),
        "tied": [tied, tied],
        "copy": large() + 2,
        "hybrid": hybrid,
        "rank": PerRank(dist.get_rank()),
    }
    parablob.dcp.save(state, path, step=1)


def load_columns(path):
    state = {
        "w": spread(torch.zeros(10, 6), Shard(1)),
        "hybrid": spread(torch.zeros(300, 300), Shard(0)),
        "all": None,
    }
    dcp.load(
        state, storage_reader=parablob.dcp.StorageReader(path), planner=parablob.dcp.LoadPlanner()
    )
    assert_same(
        [small(), large() + 1, everything()],
        [state["w"].full_tensor(), state["hybrid"].full_tensor(), state["all"]],
    )
    halves = {"w": spread(torch.zeros(10, 6).half(), Shard(1))}
    with pytest.raises(parablob.MismatchError, match="f16"):
        parablob.dcp.load(halves, path)
    assert parablob.dcp.load(halves, path, cast=True) == 1
    assert_same(small().half(), halves["w"].full_tensor())
    for template, words in [
        ({"rank": PerRank()}, "4 ranks"),
        ({"w": torch.zeros(6, 10)}, "shape"),
        ({"absent": 1}, "absent"),
    ]:
        with pytest.raises(parablob.Error, match=words):
            parablob.dcp.load(template, path, step=1)


def test_uneven_row_shards_load_as_columns_and_with_no_template(tmp_path):
    succeed(4, save_rows, tmp_path)
    succeed(3, load_columns, tmp_path)
    whole = parablob.Store(tmp_path).load()
    expected = {
        "w": small(),
        "all": everything(),
        "tied": [large()] * 2,
        "copy": large() + 2,
        "hybrid": large() + 1,
        "rank": parablob.RankValues(range(4)),
    }
    assert_same(expected, whole)
    assert whole["tied"][0] is whole["tied"][1]
    assert parablob.Store(tmp_path).history()[0].added_bytes < 3.2 * large().nbytes


def save_random_states(path):
    torch.manual_seed(dist.get_rank())
    for unmarked in (torch.get_rng_state(), dist.get_rank()):
        with pytest.raises(parablob.MismatchError, match=r"rng.*per rank"):
            parablob.dcp.save({"rng": unmarked}, path, step=1)
    with pytest.raises(parablob.UnsupportedError, match="rank 1"):
        parablob.dcp.save({"x": object() if dist.get_rank() else 0}, path, step=1)
    writer, planner = parablob.dcp.StorageWriter(path, 1), parablob.dcp.SavePlanner()
    dcp.async_save(
        {"rng": PerRank(torch.get_rng_state()), "w": spread(small(), Shard(0))},
        storage_writer=writer,
        planner=planner,
    ).result()
    state = {"rng": PerRank()}
    parablob.dcp.load(state, path, step=1)
    assert_same(torch.get_rng_state(), state["rng"].value)


def test_values_that_differ_between_ranks_must_be_marked(tmp_path):
    succeed(2, save_random_states, tmp_path)


def numbered(step):
    return {
        "w": spread(torch.full((1024, 1024), float(step)), Shard(0))
        + spread(torch.arange(1024.0)[:, None], Shard(0)),
        "step": step,
    }


def save_steps(path, steps):
    for step in steps:
        parablob.dcp.save(numbered(step), path, step=step)


def resume_from(path, expected):
    state = numbered(0)
    with pytest.warns(UserWarning, match="step 2 was skipped"):
        assert parablob.dcp.load(state, path) == expected == state["step"]
    assert torch.equal(state["w"].to_local(), numbered(expected)["w"].to_local())


def test_resume_skips_a_step_that_only_one_rank_cannot_read(tmp_path):
    succeed(2, save_steps, tmp_path, [1, 2])
    [part] = tmp_path.glob("part-*2-1-*")
    part.write_bytes(part.read_bytes()[:100_000])
    succeed(2, resume_from, tmp_path, 1)
    succeed(2, save_steps, tmp_path, [2])
    cli("verify", tmp_path)


def save_until_killed(path, first, victim, fraction):
    save_steps(path, [first])
    start = time.monotonic()
    save_steps(path, [first + 1])
    if dist.get_rank() == victim:
        threading.Timer(
            fraction * (time.monotonic() - start), os.kill, [os.getpid(), signal.SIGKILL]
        ).start()
    save_steps(path, range(first + 2, first + 100))


def test_killing_any_rank_leaves_each_step_absent_or_whole(tmp_path):
    generator = random.Random(0)
    for trial in range(24):
        codes = ranks.run(
            3, save_until_killed, tmp_path, 100 * trial, trial % 3, generator.uniform(0, 1.5)
        )
        assert codes[trial % 3] == -signal.SIGKILL and 0 not in codes and None not in codes
        store = parablob.Store(tmp_path)
        assert 100 * trial + 1 in store.steps()
        for step in store.steps():
            assert torch.equal(store.load(step)["w"][:, 7], torch.arange(1024.0) + step)
        store.prune(keep_last=1)


def test_one_process_needs_no_process_group(tmp_path):
    model = torch.nn.Linear(200, 200)
    optimizer, fresh = torch.optim.AdamW(model.parameters()), torch.optim.AdamW(model.parameters())
    model(torch.ones(200)).sum().backward()
    optimizer.step()
    assert parablob.dcp.load({"model": model}, tmp_path / "run") is None
    parablob.dcp.async_save(
        {"model": model, "optimizer": optimizer}, tmp_path / "run", step=3
    ).result()
    other = torch.nn.Linear(200, 200)
    assert parablob.dcp.load({"model": other, "optimizer": fresh}, tmp_path / "run") == 3
    assert_same(
        [model.state_dict(), optimizer.state_dict()], [other.state_dict(), fresh.state_dict()]
    )


def test_a_template_that_lacks_some_of_a_part_is_warned_of(tmp_path, recwarn):
    parablob.dcp.save({"q": [small(), small()], "own": PerRank(1), "other": 1}, tmp_path, 1)
    parablob.dcp.load({"q": [small(), small()]}, tmp_path)
    assert not [each for each in recwarn if "not loaded" in str(each.message)]
    with pytest.warns(UserWarning, match=r"not loaded: \['q.1'\]"):
        parablob.dcp.load({"q": [small()]}, tmp_path)
    with pytest.raises(parablob.MismatchError, match="PerRank"):
        parablob.dcp.load({"own": 0}, tmp_path)
    with pytest.raises(parablob.InvalidError, match="apart"):
        parablob.dcp.load({}, f"{tmp_path}@1")
    assert parablob.dcp.load({}, tmp_path / "new") is None and not (tmp_path / "new").exists()


def load_into_a_fresh_optimizer(path):
    parablob.dcp.save({"w": spread(small(), Shard(0)), "state": {0: small()}}, path, 1)
    with pytest.raises(parablob.MismatchError, match="get_state_dict"):
        parablob.dcp.load({"w": spread(small(), Shard(0)), "state": {}}, path)


def test_a_sharded_model_needs_its_optimizers_state_made_first(tmp_path):
    succeed(2, load_into_a_fresh_optimizer, tmp_path)


def test_a_background_save_is_waited_for_and_its_failure_raised_once(tmp_path):
    with parablob.Store(tmp_path) as store:
        parablob.dcp.async_save({"w": large()}, store, 1)
    assert store.steps() == [1]
    with pytest.raises(FileExistsError):
        parablob.dcp.async_save({"w": large()}, store, 1).result()
    parablob.dcp.async_save({"w": large()}, tmp_path, 2)
    assert parablob.dcp.load({"w": large()}, tmp_path) == 2
    script = f"import parablob; parablob.dcp.async_save({{}}, '{tmp_path}', 2)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "there already" in done.stderr
