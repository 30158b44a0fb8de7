"""Files that hold less than they seem to, or more than may be read."""

import io
import os
import pickle
import resource
import struct
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import parablob
import pytest
import safetensors.torch
import torch
from support import PROJECT, cli, python

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


def test_an_archive_that_is_cut_anywhere_never_opens_as_a_member():
    with zipfile.ZipFile("whole.zip", "w") as archive:
        for name in ("policy", "critic"):
            torch.save({name: torch.ones(2)}, member := io.BytesIO())
            archive.writestr(f"{name}.pth", member.getvalue())
    whole = Path("whole.zip").read_bytes()
    assert list(parablob.load("whole.zip")) == ["policy", "critic"]
    for length in range(4, len(whole) - 2):
        with pytest.raises(parablob.Error):
            parablob.open(io.BytesIO(whole[:length]))


def test_a_lower_count_of_entries_hides_none():
    np.savez("a.npz", a=np.ones(1), b=np.ones(1), c=np.ones(1))
    data = bytearray(Path("a.npz").read_bytes())
    data[-14:-10] = struct.pack("<HH", 2, 2)
    with pytest.raises(parablob.DamagedError, match="lists 3 entries"):
        parablob.open(io.BytesIO(data))


def test_a_legacy_storage_that_is_a_slice_of_another_is_that_slice():
    whole, part = object(), object()

    class Writer(pickle.Pickler):
        def persistent_id(self, obj):
            view = {id(whole): None, id(part): ("2", 3, 2)}.get(id(obj), False)
            return None if view is False else ("storage", torch.FloatStorage, "1", "cpu", 5, view)

    with open("old.pt", "wb") as file:
        for each in (torch.serialization.MAGIC_NUMBER, 1001, {"little_endian": True}):
            pickle.dump(each, file, 2)
        Writer(file, 2).dump([whole, part])
        pickle.dump(["1"], file, 2)
        file.write(struct.pack("<q5f", 5, 10, 11, 12, 13, 14))
    assert [each.tolist() for each in parablob.load("old.pt")] == [[10, 11, 12, 13, 14], [13, 14]]


ONE_RANK = """
import torch, torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
shared = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (1,)), [Shard(0)])
torch.save({"model": {"w": shared, "p": torch.nn.Parameter(shared), "b": torch.ones(1)}}, "0.pt")
"""


def test_one_ranks_file_is_not_taken_for_the_model(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    python("-c", ONE_RANK)
    said = cli("convert", "0.pt", "model.safetensors")
    assert "one rank's share" in said and ": model.w, model.p\n" in said
    name = "shard-00001-model-00001-of-00001.safetensors"
    safetensors.torch.save_file({"w": torch.ones(2)}, name)
    assert "one rank's share" in cli("inspect", name)


@pytest.mark.parametrize(
    "body",
    [
        b"]" + (b"(" + b"N" * 1000 + b"e") * 17_000,
        b"]" + (b"(" + b"\x8c\x01a" * 1000 + b"e") * 17_000,
        # One list of 400,000 values, fifty times.
        b"(](" + b"N" * 400_000 + b"e" + b"2" * 49 + b"t",
    ],
    ids=["nones", "strings", "references"],
)
def test_a_pickle_past_the_limit_is_refused_in_little_memory(body):
    Path("a.pkl").write_bytes(b"\x80\x04" + body + b".")
    program = os.environ.get("PARABLOB_CLI", PROJECT / "target/debug/parablob")
    done = subprocess.run(
        [program, "inspect", "a.pkl"],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (1 << 29, 1 << 29)),
    )
    assert done.returncode == 2 and "entries limit" in done.stderr
