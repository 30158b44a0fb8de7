"""Files that torch.save and NumPy write for objects that people really have."""

import collections
import enum

import numpy as np
import parablob
import pytest
import torch
from support import assert_same, cli

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


def through_torch(obj, **options):
    torch.save(obj, "a.pt", **options)
    return parablob.load("a.pt")


class Colour(enum.Enum):
    RED = 1


class Attributes(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


class Node:
    pass


def test_a_renamed_state_dict_loads_into_its_module():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(2))
    torch.save({"model": model.state_dict(), "epoch": 1}, "a.pt")
    cli("convert", "a.pt", "a.pblob", "--include", "model.*", "--rename", "model.*=*")
    model.load_state_dict(parablob.load("a.pblob"))
    cli("convert", "a.pt", "b.pblob", "--include", "model.*")
    assert_same(model.state_dict(), parablob.load("b.pblob")["model"])
    assert "_metadata" not in cli("convert", "b.pblob", "a.safetensors")


def test_numpy_values_load_after_a_cast_to_a_type_that_numpy_lacks():
    torch.save([np.float64(0.5), np.ones(2)], "a.pt")
    cli("convert", "a.pt", "a.pblob", "--dtype", "bf16")
    expected = [torch.tensor(0.5).bfloat16(), torch.ones(2).bfloat16()]
    assert_same(expected, parablob.load("a.pblob"))


def test_numpy_scalars_and_enums_are_keys():
    keys = [np.int64(-10), np.uint64(2**63), np.float32(0.1), np.str_("é"), np.False_]
    state = dict(zip(keys, range(5), strict=True))
    parablob.save(state, "a.pblob")
    assert parablob.load("a.pblob") == through_torch(state) == state
    with pytest.warns(UserWarning):
        assert through_torch({Colour.RED: "a", 1: "b"}) == {1: "a", ("object", 1): "b"}


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("axes", [(1, 0, 2), (1, 2, 0), (2, 1, 0)])
def test_transposed_arrays_give_their_logical_values(protocol, axes):
    array = np.arange(24.0).reshape(2, 3, 4).transpose(axes)
    assert_same(array, through_torch(array, pickle_protocol=protocol))


@pytest.mark.filterwarnings("ignore")
def test_odd_objects_leave_the_tensors_readable():
    ordered, nodes = collections.OrderedDict(a=torch.ones(1)), [Node() for _ in range(30)]
    ordered.a = 2
    for node in nodes:
        node.others, node.weight = list(nodes), torch.ones(1)
    parameter = torch.nn.Parameter(torch.ones(1))
    parameter.master = 1
    half = torch.zeros(2, dtype=torch.complex32)
    torch.save([ordered, Attributes(w=torch.ones(1)), half, parameter, nodes], "a.pt")
    file = parablob.open("a.pt")
    assert "0.a" in file and "1.w" in file and "3" in file
    assert sum(name.endswith("weight") for name in file) == 30
    output = cli("inspect", "a.pt")
    assert "complex32" in output and "attributes of its own" in output


def test_archives_that_differ_in_an_unread_entry_or_a_name_are_told_apart(tmp_path):
    np.savez("a.npz", weight=np.ones(1), labels=np.array(["cat", "dog"]))
    np.savez("b.npz", weight=np.ones(1), labels=np.array(["dog", "cat"]))
    assert "labels" in cli("diff", "a.npz", "b.npz", status=1)
    before, _, after = (tmp_path / "a.npz").read_bytes().rpartition(b"weight")
    (tmp_path / "a.npz").write_bytes(before + b"height" + after)
    assert "another name" in cli("verify", "a.npz", status=1)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_part_of_torchs_distributed_checkpoint_does_not_pass_for_a_whole_file():
    import torch.distributed.checkpoint as dcp

    dcp.save({"a": torch.ones(3), "b": torch.ones(50), "n": 1}, checkpoint_id="several")
    with pytest.raises(parablob.UnsupportedError, match="open its folder"):
        parablob.load("several/__0_0.distcp")
    dcp.save({"a": torch.ones(3)}, checkpoint_id="one")
    with pytest.warns(UserWarning, match="one part"):
        parablob.load("one/__0_0.distcp")
