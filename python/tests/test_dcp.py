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
from support import EXAMPLES, assert_same, cli, everything, python
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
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


@pytest.mark.slow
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


def test_a_template_that_lacks_some_of_a_part_is_refused_or_warned_of(tmp_path, recwarn):
    parablob.dcp.save({"q": [small(), small()], "own": PerRank(1), "other": 1}, tmp_path, 1)
    parablob.dcp.load({"q": [small(), small()]}, tmp_path)
    assert not [each for each in recwarn if "not loaded" in str(each.message)]
    short = {"q": [torch.zeros(10, 6)]}
    with pytest.raises(parablob.MismatchError, match=r"\['q.1'\]; pass strict=False"):
        parablob.dcp.load(short, tmp_path)
    assert not short["q"][0].any()
    with pytest.warns(UserWarning, match=r"not loaded: \['q.1'\]"):
        parablob.dcp.load(short, tmp_path, strict=False)
    assert_same([small()], short["q"])
    with pytest.raises(parablob.MismatchError, match="PerRank"):
        parablob.dcp.load({"own": 0}, tmp_path)
    by_name = {"q": [torch.zeros_like(small())]}
    with pytest.warns(UserWarning, match="not loaded"):
        assert parablob.dcp.load(by_name, f"{tmp_path}@1", strict=False) == 1
    assert_same([small()], by_name["q"])
    assert parablob.dcp.load({}, tmp_path / "new") is None and not (tmp_path / "new").exists()


def load_into_a_fresh_optimizer(path):
    parablob.dcp.save({"w": spread(small(), Shard(0)), "state": {0: small()}}, path, 1)
    with pytest.raises(parablob.MismatchError, match="get_state_dict"):
        parablob.dcp.load({"w": spread(small(), Shard(0)), "state": {}}, path)
    model = fully_shard(torch.nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,)))
    stepped, fresh = torch.optim.AdamW(model.parameters()), torch.optim.AdamW(model.parameters())
    model(torch.ones(4)).sum().backward()
    stepped.step()
    parablob.dcp.save({"model": model, "optimizer": stepped}, path, 2)
    for template in ({"optimizer": fresh}, {"model": model, "optimizer": fresh.state_dict()}):
        with pytest.raises(parablob.MismatchError, match="get_state_dict"):
            parablob.dcp.load(template, path)
    assert not fresh.state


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


def declared(values, starts, length):
    """Rows of `small`, after a row of padding, as torch's CheckpointableTensor has them."""
    values.global_shape = (10, 6)
    values.global_offsets = tuple((start, 0) for start in starts)
    values.local_offsets = tuple((1 + at * length, 0) for at in range(len(starts)))
    values.local_sizes = ((length, 6),) * len(starts)
    return values


def save_and_load_declared_shards(path):
    rank = dist.get_rank()
    own = declared(torch.cat([torch.ones(1, 6), small()[rank::2]]), range(rank, 10, 2), 1)
    parablob.dcp.save({"w": own}, path, 1)
    parablob.dcp.async_save({"w": own}, path, 2).result()
    half = declared(torch.zeros(6, 6), [5 * rank], 5)
    assert parablob.dcp.load({"w": half}, path) == 2
    assert torch.equal(half[1:], small()[5 * rank :][:5]) and not half[0].any()
    with pytest.raises(parablob.InvalidError, match="not inside"):
        parablob.dcp.save({"w": declared(torch.zeros(3, 6), [5 * rank], 5)}, path, 3)


def test_plain_tensors_that_declare_their_boxes_are_shards(tmp_path):
    succeed(2, save_and_load_declared_shards, tmp_path)
    for step in (1, 2):
        assert_same(small(), parablob.load(f"{tmp_path}@{step}")["w"])


def save_turned(path):
    parablob.dcp.save({"large": large().T, "small": small().T}, path, 1)
    parablob.dcp.async_save({"large": large(), "small": small()}, path, 2)
    parablob.dcp.async_save({"large": large().T, "small": small().T}, path, 3).result()


def test_replicated_tensors_keep_their_strides(tmp_path):
    succeed(2, save_turned, tmp_path)
    for step in (1, 3):
        state = {"large": None, "small": None}
        parablob.dcp.load(state, tmp_path, step)
        assert_same({"large": large().T, "small": small().T}, state)
        assert (state["large"].stride(), state["small"].stride()) == ((1, 300), (1, 6))


@pytest.mark.parametrize("steps", [0, 2])
def test_a_parameter_that_never_had_a_gradient_gets_no_state(tmp_path, steps):
    def start(*names):
        model = torch.nn.ParameterDict({name: torch.ones(2) for name in names})
        return model, torch.optim.Adam(model.parameters())

    model, optimizer = start("busy", "idle")
    model.busy.sum().backward()
    for _ in range(steps):
        optimizer.step()
    parablob.dcp.save({"optimizer": get_state_dict(model, optimizer)[1]}, tmp_path, 1)
    model, fresh = start("busy", "idle")
    weights, moments = get_state_dict(model, fresh)
    parablob.dcp.load({"optimizer": moments}, tmp_path)
    lax = StateDictOptions(strict=False)
    set_state_dict(model, fresh, model_state_dict=weights, optim_state_dict=moments, options=lax)
    assert_same(optimizer.state_dict()["state"], fresh.state_dict()["state"])
    with pytest.raises(parablob.MissingError, match="new"):
        parablob.dcp.load({"optimizer": get_state_dict(*start("busy", "new"))[1]}, tmp_path)


def keep_each_ranks_statistics(path):
    def state_of(module):
        return {
            "parameters": dict(module.named_parameters()),
            "buffers": PerRank(dict(module.named_buffers())),
        }

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(2))
    model(torch.randn(4, 2) + dist.get_rank()).sum().backward()
    with pytest.raises(parablob.MismatchError, match="running_mean"):
        parablob.dcp.save({"model": model.module}, path, 1)
    parablob.dcp.save(state_of(model.module), path, 1)
    fresh = torch.nn.BatchNorm1d(2)
    state = state_of(fresh)
    parablob.dcp.load(state, path)
    fresh.load_state_dict(state["buffers"].value, strict=False)
    assert_same(model.module.state_dict(), fresh.state_dict())
    for buffer in model.buffers():
        dist.broadcast(buffer, 0)
    parablob.dcp.save({"model": model.module}, path, 2)


def test_batch_norm_under_ddp_is_saved_per_rank_or_after_a_broadcast(tmp_path):
    succeed(2, keep_each_ranks_statistics, tmp_path)


def save_experts(path):
    rank = dist.get_rank()
    for wrap in (torch.clone, torch.Tensor.numpy, torch.nn.Parameter):
        values = large()
        values[-1, -1] = rank
        with pytest.raises(parablob.MismatchError, match=r"expert.*per rank"):
            parablob.dcp.async_save({"expert": wrap(values)}, path, 1).result()
    tied = torch.nn.Parameter(torch.ones(2))
    parablob.dcp.async_save({"a": tied, "b": tied}, path, 1).result()


def test_large_replicas_are_compared_and_small_ties_are_kept(tmp_path):
    succeed(2, save_experts, tmp_path)
    state = parablob.Store(tmp_path).load()
    assert state["a"] is state["b"] and len(list(tmp_path.glob("part-*"))) == 2


def resume_a_nest_of_shards(path):
    def start(steps):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 1))
        model.idle = torch.nn.Parameter(torch.ones(4))
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        optimizer, generator = torch.optim.AdamW(model.parameters()), random.Random(dist.get_rank())
        run = {"train": [model, optimizer], "rng": PerRank(generator)}
        return run, [go_on(run) for _ in range(steps)]

    def go_on(run):
        model, optimizer = run["train"]
        (loss := model(torch.full((3,), run["rng"].value.random())).sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    parablob.dcp.save(start(2)[0], path, 2)
    fresh, _ = start(0)
    parablob.dcp.load(fresh, path)
    assert [go_on(fresh) for _ in range(2)] == start(4)[1][2:]


def test_a_nested_model_and_its_fresh_optimizer_resume_as_shards(tmp_path):
    succeed(2, resume_a_nest_of_shards, tmp_path)


ENDING = """
import os, sys, torch, torch.distributed as dist, parablob.dcp
folder, runs = sys.argv[1], int(sys.argv[2])
for run in range(runs):
    children = []
    for rank in range(2):
        if child := os.fork():
            children.append(child)
            continue
        dist.init_process_group("gloo", f"file://{folder}/meeting-{run}", rank=rank, world_size=2)
        parablob.dcp.async_save({"w": torch.ones(99_999)}, f"{folder}/run", run).result()
        if run % 2 == 0:
            dist.destroy_process_group()
            assert "gloo" not in os.popen(f"cat /proc/{os.getpid()}/task/*/comm").read()
        sys.exit()
    assert [os.waitpid(child, 0)[1] for child in children] == [0, 0], run
"""


@pytest.mark.parametrize("runs", [2, pytest.param(50, marks=pytest.mark.slow)])
def test_a_rank_ends_cleanly_and_leaves_no_thread_of_gloo(runs, tmp_path, monkeypatch):
    """Such a thread aborts the process if it frees a tensor while the interpreter ends."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    for done in range(0, runs, 10):
        (folder := tmp_path / str(done)).mkdir()
        python("-c", ENDING, folder, min(runs, 10))


def resume_as_the_trainers_do(path):
    def start():
        mesh = init_device_mesh("cpu", (2,))
        shards = {name: distribute_tensor(torch.ones(5), mesh, [Shard(0)]) for name in "ab"}
        model = torch.nn.ParameterDict(shards)
        return model, torch.optim.Adam(model.parameters())

    model, optimizer = start()
    model.a.grad = torch.ones_like(model.a)
    optimizer.step()
    store = parablob.Store(path)
    parablob.dcp.save({"optimizer": parablob._run.optimizer_state(optimizer, model)}, store, 1)
    other, fresh = start()
    parablob._run.StoreRun(store).restore(store.open(1), {"optimizer": fresh}, models=[other])
    assert len(fresh.state) == 1
    moments = (fresh.state[other.a]["exp_avg"], optimizer.state[model.a]["exp_avg"])
    assert_same(*(each.to_local() for each in moments))


def test_a_trainers_sharded_optimizer_resumes_with_a_parameter_that_was_never_used(tmp_path):
    succeed(2, resume_as_the_trainers_do, tmp_path)
