"""Our safetensors and .pt files, as their own libraries read them."""

import collections
import importlib.util
import io
import os
import zipfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import parablob
import pytest
import s3_server
import safetensors.torch
import torch
import values
from support import assert_same, cli, everything
from values import described

pytestmark = pytest.mark.usefixtures("in_a_new_folder")

stock_names = pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
torch_loads = pytest.mark.parametrize("mmap", [False, True])


def theirs(saved, mmap=False):
    parablob.save(saved, "a.pt")
    return torch.load("a.pt", weights_only=True, mmap=mmap)


@stock_names
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "kind", [values.standard, values.of_numpy, values.of_ml_dtypes, values.of_torch]
)
def test_every_value_comes_back_as_itself_and_the_stock_reader_opens_the_file(name, kind):
    saved = kind()
    parablob.save(saved, name)
    for before, after in zip(saved, parablob.load(name), strict=True):
        assert described(after) == described(before)
    if name == "a.pt":
        assert len(torch.load(name, weights_only=True)) == len(saved)
    else:
        with safetensors.safe_open(name, "pt") as file:
            assert file.metadata()["format"] == "pt"


@torch_loads
def test_torch_gets_back_all_that_its_safe_reader_has_a_name_for(mmap):
    saved = everything()
    loaded = theirs(saved, mmap)
    assert_same(saved, parablob.load("a.pt"))
    assert_same(saved.pop("others")[2:], loaded["others"][2:])
    assert loaded.pop("others")[:2] == ["/a/b", {"lr": 0.1, "tags": ["x"]}]
    assert_same([*map(torch.tensor, saved["numpy"][:3]), 1.0, True, 0.1], loaded.pop("numpy"))
    del saved["numpy"]
    saved["containers"][4] = set(saved["containers"][4])
    assert_same(saved, loaded)
    assert zipfile.ZipFile("a.pt").testzip() is None


@pytest.mark.filterwarnings("ignore")
def test_torch_gets_back_sparse_quantized_and_packed_tensors():
    tensors = [each for each in values.of_torch() if torch.is_tensor(each) and not each.is_nested]
    tensors = [each for each in tensors if each.dtype != torch.quint4x2]
    assert described(theirs(tensors)) == described(tensors)
    sparse = [each for each in tensors if each.layout != torch.strided]
    torch.save(sparse, "theirs.pt")
    cli("convert", "theirs.pt", "again.pt")
    assert described(torch.load("again.pt", weights_only=True)) == described(sparse)


@torch_loads
def test_torch_gets_the_ties_and_the_strides(mmap):
    images = torch.randn(9, 70, 31, 33).contiguous(memory_format=torch.channels_last)
    matrix = torch.randn(600, 500)
    thin = torch.randn(2, 3, 1, 1).contiguous(memory_format=torch.channels_last)
    saved = [images, images, matrix, matrix.view(-1), torch.randn(700, 501).T, thin]
    for loaded in (theirs(saved, mmap), parablob.load("a.pt", mmap=mmap)):
        assert_same(saved, loaded)
        assert [each.stride() for each in loaded] == [each.stride() for each in saved]
        assert loaded[0].data_ptr() == loaded[1].data_ptr()
        assert loaded[2].data_ptr() == loaded[3].data_ptr()
    assert os.path.getsize("a.pt") < 1.01 * sum(saved[at].nbytes for at in (0, 2, 4))


def test_values_that_torch_would_refuse_are_plain_data_to_it():
    Pair = collections.namedtuple("Pair", "first second")
    saved = [
        Pair(1, 2),
        2**4000,
        {frozenset({1})},
        collections.defaultdict(Namespace, a=1),
        parablob.Tagged("torch.device", "abacus:0"),
        parablob.Tagged("torch.dtype", "load"),
        parablob.Tagged("pickle:os.system", ["true"]),
    ]
    assert theirs(saved) == [
        (1, 2),
        "0x01" + "0" * 1000,
        [{1}],
        {"a": 1},
        "abacus:0",
        "load",
        ["true"],
    ]
    assert parablob.open("a.pt")["1"] == 2**4000


def test_an_optimizer_resumes_from_our_file_with_torch_alone():
    def trained(steps, state=None):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
        optimizer = torch.optim.AdamW(model.parameters())
        if state:
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.eye(3)).pow(3).sum().backward()
            optimizer.step()
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    assert_same(trained(4), trained(2, theirs(trained(2))))


@stock_names
def test_a_file_object_gets_the_same_file(name):
    weights = {"w": torch.randn(3, 1 << 18), "b": torch.ones(3, dtype=torch.uint8)}
    parablob.save(weights, name)
    parablob.save(weights, stream := io.BytesIO(), format=Path(name).suffix[1:])
    assert stream.getvalue() == Path(name).read_bytes()


@stock_names
def test_load_into_finds_damage(name):
    model = torch.nn.Linear(600, 600)
    parablob.save(model, name)
    parablob.load_into(name, fresh := torch.nn.Linear(600, 600))
    assert_same(model.state_dict(), fresh.state_dict())
    data = bytearray(Path(name).read_bytes())
    data[len(data) // 2] ^= 1
    Path(name).write_bytes(data)
    with pytest.raises(parablob.DamagedError, match="weight"):
        parablob.load_into(name, fresh)


def test_safetensors_reads_a_nested_state_and_its_rewriting_is_no_damage():
    shared = torch.randn(4, 4)
    parablob.save(
        {"model": {"a": shared, "b": shared}, "best": np.ones(2), "epoch": 3}, "a.safetensors"
    )
    flat = safetensors.torch.load_file("a.safetensors")
    assert flat.keys() == {"model.a", "model.b", "best"} and flat["model.b"].equal(shared)
    with safetensors.safe_open("a.safetensors", "pt") as file:
        edited = {name: each + 1 for name, each in flat.items()}
        safetensors.torch.save_file(edited, "b.safetensors", file.metadata())
    with pytest.warns(UserWarning, match="not verified"):
        assert parablob.load("b.safetensors")["model.a"].equal(shared + 1)


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="it needs transformers")
@pytest.mark.parametrize(
    "output",
    [["model.safetensors"], ["model.safetensors", "--shard-size", "2kB"], ["pytorch_model.bin"]],
)
def test_transformers_loads_what_convert_writes(output):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=1))
    model.config.save_pretrained("model")
    parablob.save(model, "a.pblob")
    cli("convert", "a.pblob", f"model/{output[0]}", *output[1:])
    assert_same(model.state_dict(), GPT2LMHeadModel.from_pretrained("model").state_dict())
    assert "structure only" not in cli("verify", "model")


@pytest.mark.slow
def test_torch_reads_an_archive_past_four_gibibytes_or_of_very_many_storages():
    large = torch.zeros((1 << 32) + 3, dtype=torch.uint8)
    large[:: 1 << 28] = torch.arange(17, dtype=torch.uint8)
    loaded = theirs({"large": large, "after": torch.arange(5)}, mmap=True)
    assert loaded["large"].equal(large) and loaded["after"].tolist() == [0, 1, 2, 3, 4]
    assert zipfile.ZipFile("a.pt").testzip() is None
    assert torch.load("a.pt", weights_only=True)["large"].equal(large)
    assert cli("verify", "a.pt").startswith("ok: 2 blobs")
    many = [torch.tensor(at) for at in range(70_000)]
    assert torch.stack(theirs(many)).equal(torch.stack(parablob.load("a.pt")))


@pytest.mark.skipif("PARABLOB_MINIO" not in os.environ, reason="there is no S3 server")
def test_a_bucket_gets_the_same_files_in_parts(tmp_path_factory, monkeypatch):
    state = {"w": torch.randn(5 << 20), "epoch": 3}
    with s3_server.serve(os.environ["PARABLOB_MINIO"], tmp_path_factory.mktemp("s3")) as server:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in s3_server.variables(server).items():
            monkeypatch.setenv(name, value)
        for name in ("a.pt", "a.safetensors"):
            parablob.save(state, url := f"s3://{s3_server.BUCKET}/stock/{name}")
            assert_same(state, parablob.load(url))
            assert cli("verify", url) == "ok: 1 blob, 20.0 MiB\n"
            assert "the source reads" in cli("convert", url, url, "--dtype", "f16", status=2)
