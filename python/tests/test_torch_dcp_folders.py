"""Folders that torch.distributed.checkpoint writes, against torch's own readers."""

import os
import shutil
from pathlib import Path

import parablob
import pytest
import ranks
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import assert_same, cli
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

pytestmark = [
    pytest.mark.usefixtures("in_a_new_folder"),
    pytest.mark.filterwarnings("ignore:torch.distributed is"),
]

PLACEMENTS = {
    "rows": [Shard(0), Shard(0)],
    "columns": [Replicate(), Shard(1)],
    "boxes": [Shard(0), Shard(1)],
    "last": [Shard(2), Shard(1)],
    "copies": [Replicate(), Replicate()],
}


def whole_tensors():
    generator = torch.Generator().manual_seed(0)
    tensors = {name: torch.randn(7, 5, 3, generator=generator) for name in PLACEMENTS}
    # Some ranks get nothing of the first, and the second is larger than one read.
    tensors["rows.few"] = torch.arange(2)
    tensors["boxes.large"] = torch.randn(1201, 1103, generator=generator).bfloat16()
    return tensors


def writer(kind, folder):
    if kind == "zstd":
        from torch.distributed.checkpoint._extension import ZStandard

        return dcp.FileSystemWriter(folder, _extensions=[ZStandard()])
    if kind == "safetensors":
        from torch.distributed.checkpoint.filesystem import SerializationFormat

        return dcp.FileSystemWriter(folder, serialization_format=SerializationFormat.SAFETENSORS)
    if kind == "hugging face":
        return dcp.HuggingFaceStorageWriter(folder, save_distributed=True)
    return dcp.FileSystemWriter(folder, single_file_per_rank=kind != "many files", thread_count=2)


KINDS = ["plain", "many files", "zstd", "safetensors", "hugging face", "no collectives"]


def save_each_kind(parent):
    mesh = init_device_mesh("cpu", (2, 2))
    tensors = {
        name: distribute_tensor(tensor, mesh, PLACEMENTS[name.split(".")[0]])
        for name, tensor in whole_tensors().items()
    }
    for kind in KINDS:
        dcp.save(
            tensors,
            storage_writer=writer(kind, f"{parent}/{kind}"),
            use_collectives=kind != "no collectives",
        )

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Linear(7, 3))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(4, 5)).sum().backward()
    optimizer.step()
    state = dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))
    state["run"] = {"epoch": 3, "name": "é", "seen": {1, 2}, "list": [torch.ones(2), 0.5]}
    dcp.save(state, checkpoint_id=f"{parent}/trained")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    parent = tmp_path_factory.mktemp("dcp")
    assert ranks.run(4, save_each_kind, parent) == [0] * 4
    return parent


def in_order(tree):
    if isinstance(tree, dict):
        return {key: in_order(tree[key]) for key in sorted(tree)}
    return [in_order(item) for item in tree] if isinstance(tree, list) else tree


@pytest.mark.filterwarnings("ignore:.*(no whole shapes|several ranks saved)")
@pytest.mark.parametrize("kind", KINDS)
def test_every_sharding_gives_the_whole_tensors(saved, kind):
    expected = in_order(whole_tensors())
    assert_same(expected, in_order(parablob.load(saved / kind, framework="torch")))
    cli("convert", saved / kind, "whole.safetensors")
    assert_same(expected, in_order(safetensors.torch.load_file("whole.safetensors")))
    with parablob.open(saved / kind, framework="torch") as file:
        assert_same(
            expected["boxes.large"][590:610, 540:560], file.lazy("boxes.large")[590:610, 540:560]
        )


def test_a_training_state_equals_what_torchs_converter_gives(saved):
    dcp_to_torch_save(saved / "trained", "theirs.pt")
    theirs = torch.load("theirs.pt", weights_only=False)
    assert_same(in_order(theirs), in_order(parablob.load(saved / "trained")))

    model = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Linear(7, 3))
    parablob.load_into(saved / "trained", model, key="model")
    assert_same(in_order(theirs["model"]), in_order(model.state_dict()))
    cli("convert", saved / "trained", "model.safetensors", "--key", "model")
    assert safetensors.torch.load_file("model.safetensors").keys() == theirs["model"].keys()
    cli("store", "add", "run", saved / "trained", "--step", "1")
    cli("diff", "run@1", saved / "trained")


def test_a_missing_cut_or_damaged_part_is_named(saved):
    shutil.copytree(saved / "plain", "step")
    part = max(Path("step").glob("__2_*"), key=os.path.getsize)
    contents = bytearray(part.read_bytes())
    contents[len(contents) // 2] ^= 1
    part.write_bytes(contents)
    with pytest.raises(parablob.DamagedError, match=part.name) as raised:
        parablob.load("step")
    assert "boxes.large" in str(raised.value)
    part.write_bytes(contents[:-100])
    with pytest.raises(parablob.TruncatedError, match=part.name):
        parablob.open("step")
    part.unlink()
    with pytest.raises(parablob.NotFoundError, match=part.name):
        parablob.open("step")
    os.remove("step/.metadata")
    assert ".metadata" in cli("inspect", "step", status=2)


def test_a_lost_rank_of_the_other_layouts_is_an_error(saved):
    shutil.copytree(saved / "no collectives", "tables")
    for file in Path("tables").glob("__3*"):
        file.unlink()
    with pytest.raises(parablob.DamagedError):
        parablob.open("tables")
    shutil.copytree(saved / "hugging face", "shards")
    next(Path("shards").glob("shard-00002*")).unlink()
    with pytest.raises(parablob.DamagedError, match="shard-00002"):
        parablob.open("shards")


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_nothing_in_a_folder_is_run():
    dcp.save({"value": Payload(), "weight": torch.ones(1)}, checkpoint_id="step")
    with pytest.warns(UserWarning, match="mkdir"):
        assert parablob.load("step")["weight"].tolist() == [1]
    assert not os.path.exists("ran")
