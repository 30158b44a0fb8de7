"""Each kind of value comes back as itself, or as readable data."""

import collections
import dataclasses
import datetime
import io
import ipaddress
import sys
import types
import zoneinfo

import hypothesis
import numpy as np
import omegaconf
import parablob
import pytest
import torch
import values
from hypothesis import strategies as st
from support import PROJECT, cli, everything, python
from values import described

KINDS = [values.standard, values.of_numpy, values.of_ml_dtypes, values.of_torch]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.pblob"


@pytest.fixture
def registered():
    with torch.serialization.safe_globals(values.CLASSES):
        yield


def again(value, **arguments):
    stream = io.BytesIO()
    parablob.save(value, stream)
    stream.seek(0)
    return parablob.load(stream, **arguments)


@pytest.mark.parametrize("kind", KINDS)
def test_values_come_back_as_themselves_and_the_command_keeps_them(kind, path):
    saved = kind()
    parablob.save(saved, path)
    cli("convert", path, path.with_name("b.pblob"), "--compress")
    for file in (path, path.with_name("b.pblob")):
        for before, after in zip(saved, parablob.load(file), strict=True):
            assert described(after) == described(before)


def stays_tagged(value):
    """What docs/python-types.md says is not rebuilt from torch's files."""
    if isinstance(value, torch.Tensor):
        return value.layout is torch.jagged or value.dtype in (torch.complex32, torch.quint4x2)
    if isinstance(value, np.ndarray):
        return value.dtype.kind == "T"
    if isinstance(value, datetime.datetime):
        return isinstance(value.tzinfo, zoneinfo.ZoneInfo)
    return isinstance(value, ipaddress.IPv4Network | collections.UserString)


@pytest.mark.parametrize("kind", [*KINDS, values.of_classes])
def test_values_in_torchs_own_files_come_back_too(kind, path, registered):
    plainer = dict | str | torch.TypedStorage | torch.UntypedStorage | np.recarray
    unpicklable = types.MappingProxyType | torch.memory_format | torch.qscheme
    wrong = []
    for value in kind():
        if isinstance(value, plainer | unpicklable):
            continue
        torch.save({"value": value}, path)
        found = parablob.load(path)["value"]
        if stays_tagged(value):
            assert isinstance(found, parablob.Tagged)
        elif described(found) != described(torch.load(path, weights_only=False)["value"]):
            wrong.append(f"{value!r:.40} gave {found!r:.200}".replace("\n", ""))
    assert not wrong, "\n".join(wrong)


def nests():
    leaves = [each for kind in (*KINDS, values.of_classes) for each in kind()]
    leaves += everything().values()
    scalars = st.none() | st.booleans() | st.integers() | st.text() | st.binary()
    keys = scalars | st.tuples(scalars, scalars) | st.frozensets(st.integers(), max_size=1)
    names = st.sampled_from(["a", "b", "0", "a.b"])

    def containers(inner):
        lists, maps = st.lists(inner, max_size=4), st.dictionaries(keys, inner, max_size=4)
        return st.one_of(
            *(lists.map(cls) for cls in (list, tuple, collections.deque)),
            *(maps.map(cls) for cls in (dict, collections.OrderedDict)),
            maps.map(lambda entries: collections.defaultdict(int, entries)),
            st.dictionaries(names, inner).map(lambda entries: types.SimpleNamespace(**entries)),
            inner.map(values.Pair),
        )

    by_number = st.integers(0, len(leaves) - 1).map(leaves.__getitem__)
    return st.recursive(by_number | by_number | scalars | st.floats(), containers, max_leaves=12)


def test_random_nests_come_back(registered):
    @hypothesis.settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=300,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(nests())
    def check(nest):
        assert described(again(nest)) == described(nest)

    check()


@pytest.mark.parametrize("save", [parablob.save, torch.save])
def test_classes_that_are_not_registered_load_as_data_and_are_saved_again(save, path):
    settings = omegaconf.OmegaConf.create({"lr": 0.1, "twice": "${lr}", "sizes": [1, 2]})
    save([*values.of_classes(), torch.nn.ReLU, settings], path)
    pair, _, _, config, _, settings = loaded = parablob.load(path)
    assert pair[0].sum() == 2 and not isinstance(config, values.Config)
    if save is parablob.save:
        assert (pair.count, config.value["rate"]) == (1, 0.1)
    assert settings["lr"] == 0.1 and list(settings["sizes"]) == [1, 2]
    parablob.save(loaded, path)
    if save is parablob.save:
        with torch.serialization.safe_globals(values.CLASSES):
            pair, phase, _, config = values.of_classes()
            assert described(parablob.load(path)[:4]) == described([pair, phase, 3, config])


def test_register_alone_brings_a_class_back_and_a_change_of_it_is_told():
    def define(**fields):
        return parablob.register(dataclasses.make_dataclass("Settings", list(fields.values())))

    stream = io.BytesIO()
    parablob.save(define(a="a")(1), stream)
    grown = define(a="a", b=("b", int, 2))
    assert parablob.load(io.BytesIO(stream.getvalue())) == grown(1, 2)
    define(a="a", b="b")
    with pytest.raises(parablob.MismatchError, match="'b' was not saved"):
        parablob.load(io.BytesIO(stream.getvalue()))


def test_loading_imports_nothing_that_a_file_names(path):
    tags = ["parablob.object:this.X", "parablob.enum:this.X", "torch.flattened:this.X"]
    saved = [parablob.Tagged(tag, {}) for tag in tags] + [parablob.Tagged("class", "this.X")]
    parablob.save(saved, path)
    assert parablob.load(path) == saved and "this" not in sys.modules


def test_a_sparse_index_out_of_range_is_refused(path):
    bad = torch.sparse_coo_tensor([[7]], [1.0], (2,), check_invariants=False)
    parablob.save({"s": bad}, path)
    with pytest.raises(parablob.DamagedError):
        parablob.load(path)
    torch.save({"s": bad}, path)
    assert isinstance(parablob.load(path)["s"], parablob.Tagged)


class Labelled(torch.Tensor):
    pass


def test_a_tensor_subclass_keeps_its_attributes(path):
    tensor = torch.ones(2).as_subclass(Labelled)
    tensor.label = "x"
    parablob.save(tensor, path)
    with torch.serialization.safe_globals([Labelled]):
        loaded = parablob.load(path)
    assert (type(loaded), loaded.label, loaded.tolist()) == (Labelled, "x", [1, 1])


def test_a_model_that_torchao_quantized_gives_the_same_outputs(path):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    def quantized():
        model = torch.nn.Sequential(torch.nn.Linear(32, 32))
        quantize_(model, Int8WeightOnlyConfig())
        return model

    saved, inputs = quantized(), torch.randn(2, 32)
    parablob.save(saved.state_dict(), path)
    assigned, filled = quantized(), quantized()
    assigned.load_state_dict(parablob.load(path), assign=True)
    parablob.load_into(path, filled)
    assert type(assigned[0].weight) is type(saved[0].weight)
    assert torch.equal(assigned(inputs), saved(inputs))
    assert torch.equal(filled(inputs), saved(inputs))


class Pipe(io.RawIOBase):
    """Cannot seek, and takes and gives a little at a time."""

    def __init__(self):
        self.data = bytearray()

    def write(self, data):
        self.data += bytes(data[:1000])
        return min(len(data), 1000)

    def readinto(self, buffer):
        count = min(len(buffer), len(self.data), 1000)
        buffer[:count], self.data = self.data[:count], self.data[count:]
        return count


@pytest.mark.parametrize("save", [parablob.save, torch.save])
def test_file_objects_need_not_start_at_zero(save, path):
    saved = {"w": torch.arange(5000.0), "n": 1}
    stream = io.BytesIO()
    stream.write(b"before")
    save(saved, stream)
    stream.seek(6)
    assert described(parablob.load(stream, "cpu", weights_only=True)) == described(saved)
    with path.open("wb") as file:
        save(saved, f=file)
    with path.open("rb") as file:
        assert described(parablob.load(f=file)) == described(saved)


def test_a_pipe_carries_a_checkpoint_and_a_refusal_writes_nothing():
    pipe = Pipe()
    with pytest.raises(parablob.UnsupportedError, match="register"):
        parablob.save([torch.ones(5000), object()], pipe)
    assert not pipe.data
    parablob.save(torch.arange(5000.0), pipe)
    assert torch.equal(parablob.load(pipe), torch.arange(5000.0))


@pytest.mark.parametrize("where", ["meta", torch.device("meta"), {"cpu": "meta"}])
def test_map_location_places_the_tensors(where):
    assert again([torch.ones(2)], map_location=where)[0].is_meta


def test_slips_work_or_explain_themselves(tmp_path, path):
    store = parablob.Store(tmp_path / "run", keep_best=None)
    store.save(torch.tensor(3), {"w": torch.ones(2)}, metadata={"epoch": 1})
    store.save(np.int64(4), {"w": torch.zeros(2)}, metrics={"loss": torch.tensor(0.5)})
    assert store.load("latest")["w"].sum() == 0
    assert store.open(3).metadata == {"epoch": "1"}
    assert np.asarray(store.open(3).lazy("w")).tolist() == [1, 1]
    slips = [
        lambda: store.save(1.5, {}),
        lambda: store.save({"w": 1}, 5),
        lambda: store.load("newest"),
        lambda: parablob.save(path, {"w": 1}),
        lambda: parablob.save(1, io.StringIO()),
        lambda: parablob.load(None),
        lambda: parablob.load(store.path + "@3", framework="keras"),
        lambda: parablob.load(store.path + "@3", mapped=True),
        lambda: parablob.Store(tmp_path, keep_best="loss"),
        lambda: parablob.Store(tmp_path, keep_last="3"),
    ]
    for slip in slips:
        with pytest.raises(parablob.Error):
            slip()


def test_jax_trees_come_back_through_a_template_and_train_on_alike(path):
    python("-W", "ignore", PROJECT / "python/tests/jax_run.py", path)
