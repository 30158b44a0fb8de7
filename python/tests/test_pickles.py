"""The pickle family, against the readers that run it."""

import collections
import copyreg
import json
import os
import pickle
import random
import warnings
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import parablob
import pytest
import safetensors.torch
import torch
from support import assert_same, cli
from torch import nn

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3, False))
        self.layers[2].weight = self.layers[0].weight
        self.gain = nn.Parameter(torch.randn(3, 4).T[1])
        self.register_buffer("table", torch.arange(3.0).half())

    def forward(self, values):
        return self.layers(values) * self.gain + self.table


def assert_weights(model, path):
    ours = parablob.load(path)
    theirs = model.state_dict()
    assert sorted(ours) == sorted(theirs)
    assert_same(dict(theirs), {name: ours[name].detach() for name in theirs})
    assert ours["layers.0.weight"].data_ptr() == ours["layers.2.weight"].data_ptr()
    fresh = Net()
    parablob.load_into(path, fresh)
    assert_same(model.state_dict(), fresh.state_dict())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("way", ["script", "trace"])
def test_torchscript_gives_the_state_dict(way):
    model = Net().eval()
    if way == "script":
        torch.jit._script.script(model).save("a.pt")
    else:
        torch.jit._trace.trace(model, torch.ones(2, 3)).save("a.pt")
    assert_weights(model, "a.pt")


@pytest.mark.filterwarnings("ignore")
def test_an_exported_program_gives_the_state_dict():
    model = Net().eval()
    torch.export.save(torch.export.export(model, (torch.ones(2, 3),)), "a.pt2")
    assert_weights(model, "a.pt2")
    assert parablob.load("a.pt2").keys() == torch.export.load("a.pt2").state_dict.keys()


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_whole_module_gives_its_state_dict_and_as_a_pickle_its_attributes(is_zip):
    model = Net()
    model.register_buffer("cache", torch.ones(1), persistent=False)
    torch.save(model, "a.pt", _use_new_zipfile_serialization=is_zip)
    with pytest.warns(UserWarning, match="cache"):
        assert_weights(model, "a.pt")
        file = parablob.open("a.pt")
    with pytest.raises(KeyError):
        file["_modules.layers._modules.0._parameters.bias"]
    cli("convert", "a.pt", "a.safetensors", "--from", "pickle", "--include", "_buffers.*")
    assert sorted(safetensors.torch.load_file("a.safetensors")) == [
        "_buffers.cache",
        "_buffers.table",
    ]


def test_a_module_inside_a_checkpoint_gives_its_state_dict():
    model = Net()
    torch.save({"model": model, "epoch": 2}, "a.pt")
    assert_same(dict(model.state_dict()), dict(parablob.load("a.pt")["model"]))


def test_a_parameter_of_torch_0_4_is_a_parameter(monkeypatch):
    weight = nn.Parameter(torch.arange(3.0), requires_grad=False)
    with monkeypatch.context() as patch:
        patch.setitem(copyreg.dispatch_table, nn.Parameter, lambda p: (type(p), (p.data, False)))
        torch.save([weight], "a.pth", _use_new_zipfile_serialization=False)
    assert_same(torch.load("a.pth", weights_only=False), parablob.load("a.pth"))


ARRAYS = {
    "blobs": collections.OrderedDict(w=np.arange(6.0).reshape(2, 3).T, b=np.ones(0, "i2")),
    "list": [np.float32(1.5), np.array(True), "é\n", -(2**70), 0.1, None, (b"\xff",)],
}


@pytest.mark.parametrize("protocol", range(6))
def test_a_plain_pickle_is_what_pickle_loads(protocol):
    Path("a.pkl").write_bytes(pickle.dumps(ARRAYS, protocol))
    assert_same(ARRAYS, parablob.load("a.pkl"))
    Path("a.pkl").write_bytes(pickle.dumps(ARRAYS, protocol)[:-20])
    with pytest.raises(parablob.TruncatedError, match=r"a\.pkl"):
        parablob.load("a.pkl")


def test_a_plain_pickle_of_tensors_is_read():
    weights = {"a": torch.arange(6.0).reshape(2, 3).T, "b": nn.Parameter(torch.ones(2))}
    Path("a.pkl").write_bytes(pickle.dumps(weights))
    assert_same(weights, parablob.load("a.pkl"))


def test_objects_in_numpys_files_are_what_numpy_loads():
    np.save("a.npy", ARRAYS)
    assert_same(np.load("a.npy", allow_pickle=True).item(), parablob.load("a.npy"))
    np.savez_compressed("a.npz", tree=ARRAYS, weight=np.ones(2))
    assert_same({"tree": ARRAYS, "weight": np.ones(2)}, parablob.load("a.npz"))
    layers = np.empty(2, object)
    layers[:] = [np.ones(2), np.zeros((2, 3))]
    np.save("b.npy", layers)
    assert_same(list(layers), parablob.load("b.npy"))


def test_bfloat16_that_numpy_saved_as_void_keeps_its_values():
    np.savez("a.npz", kernel=np.arange(6).reshape(2, 3).astype(ml_dtypes.bfloat16))
    with warnings.catch_warnings(action="ignore"):
        kernel = parablob.load("a.npz", framework="torch")["kernel"]
    assert_same(torch.arange(6).reshape(2, 3).bfloat16(), kernel)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_zip_of_torchs_files_gives_each_under_its_name(compression):
    model = Net()
    parts = {"policy": model.state_dict(), "policy.optimizer": {"state": {0: torch.ones(2)}}}
    with zipfile.ZipFile("agent.zip", "w", compression) as archive:
        for name, part in parts.items():
            with archive.open(f"{name}.pth", "w") as member:
                torch.save(part, member)
        archive.writestr("data", json.dumps({"gamma": 0.99}))
    assert_same(parts | {"data": {"gamma": 0.99}}, parablob.load("agent.zip"))


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("name", ["a.pkl", "a.npy"])
def test_nothing_is_run(name):
    state = {"payload": Payload(), "weight": np.ones(1)}
    np.save(name, state) if name == "a.npy" else Path(name).write_bytes(pickle.dumps(state))
    with pytest.warns(UserWarning, match="mkdir"):
        assert parablob.load(name)["weight"].tolist() == [1]
    assert not os.path.exists("ran")


@parablob.register
class Job:
    def __init__(self):
        self.state, self.arguments = "done", [1, 2]


@parablob.register
class Queue(list):
    pass


def test_a_pickled_object_that_is_only_a_state_resumes():
    torch.save({"job": Job(), "random": random.Random(1)}, "a.pt")
    cli("store", "add", "run", "a.pt", "--step", 1)
    objects = {"job": Job(), "random": random.Random(0)}
    objects["job"].state = "new"
    parablob.Store("run").resume_into(objects)
    assert objects["job"].state == "done"
    assert objects["random"].random() == random.Random(1).random()


@parablob.register
class Table(dict):
    pass


@pytest.mark.parametrize("name", ["a.pt", "a.pblob"])
def test_attributes_are_not_taken_for_the_other_parts_of_a_pickled_call(name):
    queue, table = Queue(), Table()
    queue.owner = table.owner = "me"
    torch.save([Job(), queue, table, Table(owner="me")], "a.pt")
    cli("convert", "a.pt", "a.pblob")
    job, queue, empty, filled = parablob.load(name)
    assert vars(job) == vars(Job())
    assert queue == [] and vars(queue) == {"owner": "me"}
    assert empty == {} and vars(empty) == {"owner": "me"}
    assert filled == {"owner": "me"} and vars(filled) == {}
