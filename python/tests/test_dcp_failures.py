"""Saves and loads of many ranks, where something goes wrong."""

import os
import threading
import time

import parablob
import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from parablob._encode import Encoder
from parablob.dcp import PerRank
from support import assert_same
from test_dcp import large, small, spread, succeed
from torch.distributed.tensor import Shard


class Uncopyable:
    def state_dict(self):
        raise MemoryError("no room to stage")


def fail_in_each_way(path):
    rank = dist.get_rank()
    state = {"w": spread(small(), Shard(0))}
    parablob.dcp.save(state, path, 1)
    with pytest.raises(FileExistsError):
        parablob.dcp.save(state, path, 1)
    with pytest.raises(parablob.UnsupportedError, match=r"^rank 1: [^:]*x"):
        parablob.dcp.save(state | {"x": object() if rank else 0}, path, 2)
    with pytest.raises(ValueError, match="not one number"):
        parablob.dcp.save(state, path, 2, metrics={"loss": "high" if rank else 1})
    with pytest.raises(MemoryError, match="stage"):
        parablob.dcp.async_save(state | {"x": Uncopyable() if rank else 0}, path, 2).result()
    parablob.dcp.async_save(state, path, 3).result()
    # There is no NCCL here, so a gloo group is made to describe itself as one.
    dist.get_backend_config = lambda group: "cuda:nccl"
    with pytest.raises(parablob.InvalidError, match="gloo"):
        parablob.dcp.async_save(state, path, 4, process_group=dist.group.WORLD)


def test_a_failure_on_one_rank_reaches_all_and_leaves_no_parts(tmp_path):
    succeed(2, fail_in_each_way, tmp_path)
    assert parablob.Store(tmp_path).steps() == [1, 3]
    assert len(list(tmp_path.glob("part-*"))) == 4


def outlive_a_peer(path):
    parablob.dcp.async_save({"w": large()}, path / "run", 1).result()
    dist.barrier()
    if dist.get_rank() == 2:
        os._exit(3)
    for step in (2, 3):
        with pytest.raises(parablob.Error, match=r"rank is lost|lost a rank"):
            parablob.dcp.async_save({"w": large()}, path / "run", step).result(20)
    # Neither ends before both have heard, since its end would tell the other.
    (path / f"heard-{dist.get_rank()}").touch()
    deadline = time.monotonic() + 30
    while len(list(path.glob("heard-*"))) < 2 and time.monotonic() < deadline:
        time.sleep(0.01)
    os._exit(0)


def test_a_background_save_fails_on_every_rank_that_outlives_a_peer(tmp_path):
    assert ranks.run(3, outlive_a_peer, tmp_path) == [0, 0, 3]


def end_the_group_too_early(path):
    store, has_ended = parablob.Store(path), threading.Event()
    # A save that is ahead of it in the store's queue holds this one back.
    empty = store._store.part({}, Encoder())
    ahead = store._store.save_part_async(0, empty, lambda _: has_ended.wait())
    pending = parablob.dcp.async_save({"rank": PerRank(dist.get_rank())}, store, 1)
    dist.barrier()
    dist.destroy_process_group()
    has_ended.set()
    ahead.wait()
    with pytest.raises(parablob.Error, match="group has ended"):
        pending.result()
    os._exit(0)


def test_a_save_that_outlives_its_group_is_not_one_ranks_alone(tmp_path):
    succeed(2, end_the_group_too_early, tmp_path)
    assert parablob.Store(tmp_path).steps() == []


def test_a_load_looks_again_when_its_step_is_pruned_under_it(tmp_path):
    trainer = parablob.Store(tmp_path, keep_last=1)
    trainer.save(1, {"model": {"w": small()}})

    class Overtaken:
        def state_dict(self):
            if trainer.steps() == [1]:
                trainer.save(2, {"model": {"w": small() + 1}})
            return {"w": torch.zeros(10, 6)}

        def load_state_dict(self, state):
            self.loaded = state["w"]

    model = Overtaken()
    assert parablob.dcp.load({"model": model}, tmp_path) == 2
    assert_same(small() + 1, model.loaded)


def test_a_folder_that_is_no_store_is_left_as_it_is(tmp_path):
    assert parablob.dcp.load({}, tmp_path) is None
    (tmp_path / "train.log").touch()
    with pytest.warns(UserWarning, match="no store"):
        assert parablob.dcp.load({}, tmp_path) is None
    dcp.save({"w": small()}, checkpoint_id=tmp_path / "step-5")
    template = {"w": small() + 1}
    with pytest.raises(parablob.FormatError, match="not a store"):
        parablob.dcp.load(template, tmp_path)
    assert parablob.dcp.load(template, tmp_path / "step-5") == 0
    assert_same(small(), template["w"])
    assert not list(tmp_path.rglob("*.pbroot"))


def load_from_unshared_folders(path):
    with pytest.raises(parablob.InvalidError, match="same folder"):
        parablob.dcp.load({"w": small()}, path / str(dist.get_rank()))


def test_a_rank_that_cannot_see_the_store_condemns_no_step(tmp_path):
    parablob.dcp.save({"w": small()}, tmp_path / "0", 1)
    succeed(2, load_from_unshared_folders, tmp_path)
    with pytest.raises(FileExistsError):
        parablob.dcp.save({"w": small()}, tmp_path / "0", 1)
