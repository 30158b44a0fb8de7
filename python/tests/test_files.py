import contextlib
import dataclasses
import json
import os
import pickle
import random
import signal
import threading
import warnings

import numpy as np
import parablob
import pytest
import safetensors.torch
import torch
from support import assert_same, cli, everything, python


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.pblob"


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("mmap", [False, True])
def test_every_type_comes_back_without_pickle(path, monkeypatch, compress, mmap):
    for module, name in [(pickle, "load"), (pickle, "loads"), (pickle, "dumps"), (torch, "load")]:
        monkeypatch.setattr(module, name, None)
    parablob.save(everything(), path, compress)
    assert_same(everything(), parablob.load(path, mmap=mmap))


@pytest.mark.parametrize("root", [None, 3, torch.ones(2), [np.ones(1)]])
def test_the_root_may_be_anything(path, root):
    parablob.save(root, path)
    assert_same(root, parablob.load(path))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_what_torch_saves_loads_with_its_types(tmp_path, protocol, zipped):
    torch.save(
        everything(),
        tmp_path / "a",
        pickle_protocol=protocol,
        _use_new_zipfile_serialization=zipped,
    )
    assert_same(everything(), parablob.load(tmp_path / "a"))
    cli("convert", tmp_path / "a", tmp_path / "b.pblob")
    assert_same(everything(), parablob.load(tmp_path / "b.pblob"))


def test_the_command_line_reads_the_same_tree(path):
    parablob.save({"w": (torch.ones(2, 3).bfloat16(),), "epoch": 3}, path, metadata={"a": "b"})
    found = json.loads(cli("inspect", path, "--json"))
    assert [found["blobs"][0][key] for key in ("name", "dtype", "shape")] == ["w.0", "bf16", [2, 3]]
    assert (found["values"], found["metadata"]) == ([{"name": "epoch", "value": 3}], {"a": "b"})


def test_ties_are_stored_once_and_come_back(path):
    weight, array = torch.nn.Parameter(torch.randn(100, 100)), np.ones((100, 100), "f4").T
    parablob.save(
        [weight, weight, weight.detach().view(-1), weight.detach().clone(), array, array], path
    )
    first, second, flat, equal, left, right = parablob.load(path)
    assert first is second and left is right and path.stat().st_size < 121_000
    assert flat.data_ptr() == first.data_ptr() != equal.data_ptr()


def test_arrays_of_any_order_keep_their_logical_values(path):
    values = np.arange(6.0).reshape(2, 3)
    odd = np.frombuffer(b"x" + values.tobytes(), offset=1).reshape(2, 3)
    parablob.save(
        [
            np.asfortranarray(values),
            values.astype(">f8"),
            odd,
            np.frombuffer(values.tobytes()).reshape(2, 3),
        ],
        path,
    )
    for found in parablob.load(path):
        assert_same(values, found)
        found += 1


def test_the_framework_and_the_device_can_be_chosen(path):
    parablob.save([torch.nn.Parameter(torch.ones(1)), np.ones(1, "f4")], path)
    assert_same([np.ones(1, "f4")] * 2, parablob.load(path, framework="numpy"))
    assert type(parablob.load(path, framework="torch")[1]) is torch.Tensor
    assert parablob.load(path, device="meta")[0].is_meta
    parablob.save(torch.ones(1).bfloat16(), path)
    assert str(parablob.load(path, framework="numpy").dtype) == "bfloat16"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_gpu_tensors_save_their_logical_values(path):
    tensor = torch.randn(30, 40, device="cuda").T
    parablob.save(tensor, path)
    assert torch.equal(parablob.load(path, device="cuda"), tensor)


def test_torch_is_imported_only_when_needed(path):
    script = """import sys, numpy, parablob
parablob.save({'a': numpy.ones(2), 'r': parablob.capture_rng()}, sys.argv[1])
parablob.restore_rng(parablob.load(sys.argv[1])['r'])
print('torch' in sys.modules)"""
    assert python("-c", script, path) == "False\n"


def test_a_mapped_tensor_is_copied_when_written(path):
    parablob.save(torch.zeros(100_000), path)
    mapped = parablob.load(path, mmap=True).add_(1)
    with open("/proc/self/maps") as maps:
        assert str(path) in maps.read()
    assert parablob.load(path).sum() == 0
    parablob.save(torch.zeros(1), path)
    assert mapped.sum() == 100_000


def test_open_is_a_lazy_mapping_with_slices(tmp_path):
    cube = torch.randn(4, 5, 6)
    safetensors.torch.save_file({"a.b": cube}, tmp_path / "a", {"note": "x"})
    with parablob.open(tmp_path / "a") as file:
        assert (list(file), file.metadata, file.format) == (["a.b"], {"note": "x"}, "safetensors")
        assert (file.lazy("a.b").shape, file.lazy("a.b").dtype, file.get("c")) == (
            (4, 5, 6),
            "f32",
            None,
        )
        for index in [
            np.s_[1],
            np.s_[-1, 1:4],
            np.s_[..., ::4],
            np.s_[:, 9:],
            np.s_[0, ..., 2],
            np.s_[1, 2, 3],
        ]:
            assert_same(cube[index], file.lazy("a.b")[index])
    with pytest.raises(parablob.InvalidError, match="closed"):
        file["a.b"]


def test_load_into_fills_in_place_and_checks_first(path):
    model, other = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    parablob.save(
        {"model": model.state_dict(), "x": [torch.arange(6.0).view(2, 3), np.ones(2)], "epoch": 1},
        path,
    )
    extra = [torch.zeros(3, 2).T, np.zeros(4)[::2]]
    with pytest.raises(parablob.MismatchError, match=r"x\.0"):
        parablob.load_into(path, {"model": other})
    assert not torch.equal(model.weight, other.weight)
    parablob.load_into(path, {"model": other, "x": extra})
    assert_same(
        [model.state_dict(), torch.arange(6.0).view(2, 3), np.ones(2)], [other.state_dict(), *extra]
    )
    absent = torch.ones(2, 2).T
    assert parablob.load_into(
        path, {"model": other, "y": absent}, strict=False
    ) == parablob.LoadReport(["y"], ["x.0", "x.1"])
    assert absent.sum() == 4


def test_an_optimizer_that_never_stepped_gets_its_moments_or_an_error(path):
    weight = torch.nn.Parameter(torch.ones(3))
    stepped, fresh = torch.optim.AdamW([weight]), torch.optim.AdamW([weight])
    weight.sum().backward()
    stepped.step()
    parablob.save(stepped.state_dict(), path)
    with pytest.raises(parablob.MismatchError, match="exp_avg"):
        parablob.load_into(path, fresh.state_dict())
    fresh.load_state_dict(parablob.load(path))
    assert_same(stepped.state_dict(), fresh.state_dict())


@pytest.mark.parametrize("framework", [None, "torch", "numpy"])
def test_random_states_give_the_same_next_draws(path, framework):
    generator = np.random.default_rng(1)

    def draws():
        return [
            (random.gauss(0, 1), np.random.randn(), torch.randn(1).item(), generator.random())
            for _ in range(101)
        ]

    draws()
    parablob.save([parablob.capture_rng(), generator.bit_generator.state], path)
    expected = draws()
    state, generator.bit_generator.state = parablob.load(path, framework=framework)
    parablob.restore_rng(state)
    assert draws() == expected


@dataclasses.dataclass
class Point:
    x: int


def test_registered_types_come_back_and_unknown_names_stay_data(path):
    parablob.register(Point, "tests.Point", dataclasses.asdict, lambda fields: Point(**fields))
    saved = [
        Point(1),
        parablob.Tagged("os.system", "exit 1"),
        parablob.Tagged("torch.dtype", "load"),
    ]
    parablob.save(saved, path)
    assert parablob.load(path) == saved
    with pytest.raises(parablob.InvalidError):
        parablob.register(Point, "set", str, str)
    parablob.save(parablob.Tagged("complex", None), path)
    with pytest.raises(parablob.DamagedError, match="complex"):
        parablob.load(path)


def test_what_cannot_be_saved_is_named_and_the_file_is_untouched(path):
    parablob.save(1, path)
    cycle, deep = [], []
    cycle.append({"again": cycle})
    for _ in range(10_000):
        deep = [deep]
    cases = [
        object(),
        lambda: 1,
        [].append,
        torch.utils.data.DataLoader([1]),
        torch._efficientzerotensor(3),
        torch.ones(1, device="meta"),
        {object(): 1},
        cycle,
        deep,
    ]
    for bad in cases:
        with pytest.raises(parablob.Error, match=r'^"a\.1'):
            parablob.save({"a": [0, bad]}, path)
    assert parablob.load(path) == 1 and os.listdir(path.parent) == [path.name]


def test_failures_are_the_exceptions_that_users_expect(path):
    with pytest.raises(FileNotFoundError, match=r"a\.pblob"):
        parablob.load(path)
    path.write_text("<html>404</html>")
    with pytest.raises(parablob.FormatError, match="web page"):
        parablob.load(path)
    parablob.save({"w": torch.full((1000,), 1234.5)}, path)
    data = bytearray(path.read_bytes())
    data[2000] ^= 1
    path.write_bytes(data)
    with pytest.raises(parablob.DamagedError) as caught:
        parablob.load(path)
    assert (caught.value.name, pickle.loads(pickle.dumps(caught.value)).file) == ("w", str(path))


def test_ctrl_c_stops_a_save_and_leaves_the_old_file(path):
    parablob.save(1, path)
    large, is_over = torch.randn(1 << 20).repeat(200), threading.Event()

    def interrupt_once_writing():
        # This can run only if the save has let go of the GIL.
        while not is_over.wait(0.001):
            for descriptor in os.listdir("/proc/self/fd"):
                with contextlib.suppress(FileNotFoundError):
                    if os.readlink(f"/proc/self/fd/{descriptor}").startswith(f"{path.parent}/"):
                        return os.kill(os.getpid(), signal.SIGINT)

    # A shell starts its background jobs with this signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt_once_writing).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            parablob.save(large, path, compress=True)
    finally:
        is_over.set()
    assert parablob.load(path) == 1 and os.listdir(path.parent) == [path.name]


def test_load_into_restores_extra_state_and_refuses_what_it_cannot_restore(path):
    class Counting(torch.nn.Linear):
        seen = 0

        def get_extra_state(self):
            return torch.tensor(self.seen)

        def set_extra_state(self, state):
            self.seen = int(state)

    saved, model = Counting(2, 2), Counting(2, 2)
    saved.seen = 5
    parablob.save({"model": saved.state_dict()}, path)
    parablob.load_into(path, {"model": model})
    assert_same(saved.state_dict(), model.state_dict())
    with pytest.raises(parablob.MismatchError, match="sgd"):
        parablob.load_into(path, {"model": model, "sgd": torch.optim.SGD(model.parameters())})
    parablob.save([torch.zeros(2, 2), torch.ones(2, 2)], path)
    with pytest.raises(parablob.MismatchError, match="tied"):
        parablob.load_into(path, [torch.zeros(2, 2).T] * 2)


def test_a_view_of_a_freed_storage_is_an_error(path):
    view = torch.ones(1 << 20)[1024:]
    parablob.save(view, path)
    view.untyped_storage().resize_(0)
    for call in (lambda: parablob.save(view, path), lambda: parablob.load_into(path, view)):
        with pytest.raises(parablob.UnsupportedError, match="freed"):
            call()


def test_a_parameter_stays_one_object_around_a_detached_view(path):
    parameter = torch.nn.Parameter(torch.ones(2))
    parablob.save([parameter, parameter.detach(), parameter], path)
    first, _, last = parablob.load(path)
    assert first is last


def test_a_name_is_registered_for_one_class_and_unknown_ones_fit_in_sets(path):
    one, other = type("One", (), {}), type("Other", (), {})
    parablob.register(one, "tuple_like", vars, lambda _: one())
    with pytest.raises(parablob.InvalidError, match="One"):
        parablob.register(other, "tuple_like", vars, lambda _: other())
    parablob.save({parablob.Tagged("unknown", [1])}, path)
    assert parablob.load(path) == {parablob.Tagged("unknown", [1])}


def test_tensors_with_no_address_are_tied_only_to_themselves(tmp_path):
    script = """import sys, torch, torch._lazy.ts_backend, parablob
torch._lazy.ts_backend.init()
def lazy(*values): return [torch.full((2,), float(value)).to("lazy") for value in values]
def firsts(tensors): return [each.cpu()[0].item() for each in tensors]
a, b = lazy(1, 2)
parablob.save([a, b, a], sys.argv[1] + "/a")
loaded = parablob.load(sys.argv[1] + "/a")
targets = lazy(0, 0, 0)
parablob.load_into(sys.argv[1] + "/a", targets)
parablob.dcp.async_save({"w": [a, b]}, sys.argv[1] + "/run", 1).result()
staged = parablob.load(sys.argv[1] + "/run@1")["w"]
print(firsts(loaded), loaded[0] is loaded[2], firsts(targets), firsts(staged))"""
    assert python("-c", script, tmp_path) == "[1.0, 2.0, 1.0] True [1.0, 2.0, 1.0] [1.0, 2.0]\n"


class MockDevices:
    """Stands for torch.cuda or torch.xpu, whose start runs the queued calls and then the seeds."""

    def __init__(self, is_started):
        self.is_started = is_started
        self.states = [torch.tensor([1], dtype=torch.uint8), torch.tensor([2], dtype=torch.uint8)]
        self.is_initialized = lambda: self.is_started
        self.is_available = lambda: True
        self.device_count = lambda: 2
        self.get_rng_state_all = lambda: self.states

    def init(self):
        if not self.is_started:
            self.is_started = True
            self.states = ["seeded", "seeded"]

    def set_rng_state(self, state, device):
        self.states[device] = state


@pytest.mark.parametrize("name", ["cuda", "xpu"])
def test_a_restored_state_outlasts_a_queued_seed_on_mock_devices(path, monkeypatch, name):
    """No accelerator is used: the mocks follow the lazy start in torch's source."""
    saved = MockDevices(is_started=True)
    fresh = MockDevices(is_started=False)
    on_mps = [torch.tensor([3], dtype=torch.uint8)]
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda: on_mps[0])
    monkeypatch.setattr(torch.mps, "set_rng_state", on_mps.append)
    monkeypatch.setattr(torch, name, saved)
    parablob.save(parablob.capture_rng(), path)
    monkeypatch.setattr(torch, name, fresh)
    parablob.restore_rng(parablob.load(path))
    fresh.init()
    assert_same([saved.states, on_mps[:1] * 2], [fresh.states, on_mps])


def test_another_formats_extension_gets_that_format_and_a_save_loses_nothing(tmp_path):
    path = tmp_path / "model.safetensors"
    weights = torch.nn.BatchNorm1d(2).state_dict()
    arrays = {"b": np.ones(2), "a": np.arange(3)}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        parablob.save(weights, path)
        assert_same(sorted(weights.items()), sorted(safetensors.torch.load_file(path).items()))
        parablob.save(arrays, path, metadata={"note": "x"})
        assert_same(arrays, parablob.load(path))
        assert parablob.open(path).metadata == {"format": "pt", "note": "x"}
        parablob.save(arrays, tmp_path / "a.npz")
        assert_same(arrays, dict(np.load(tmp_path / "a.npz")))
        parablob.save(weights, tmp_path / "a.ckpt", format="pblob")
    mixed = {"a": np.ones(1), "b": torch.ones(1)}
    for richer in (mixed, {"w": torch.ones(2, 3).T}, {"w": torch.nn.Parameter(torch.ones(1))}):
        parablob.save(richer, path)
        assert safetensors.torch.load_file(path).keys() == richer.keys()
        assert_same(richer, parablob.load(path))
    with pytest.raises(parablob.UnsupportedError, match="no place for epoch"):
        parablob.save({"epoch": 1}, tmp_path / "a.npz")
    store = parablob.Store(tmp_path / "run")
    store.save(1, {"w": torch.ones(1), "epoch": 1})
    for write in (
        lambda: store.export(1, path),
        lambda: parablob.save(store.load(), path, format="safetensors"),
    ):
        with pytest.warns(UserWarning, match="left out.*epoch"):
            write()
        assert list(safetensors.torch.load_file(path)) == ["w"]
