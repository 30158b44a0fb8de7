"""The road to a GPU, under the stand-in driver. `test_card.py` runs these with that on the path."""

import gc
import json
import os
import signal
import subprocess
import sys
import warnings
import weakref

import loop
import numpy as np
import parablob
import pytest
import stand_in
import torch
import xxhash
from parablob._values import cards
from stand_in import Array, driver

MIB = 1 << 20


@pytest.fixture(autouse=True)
def card(monkeypatch):
    stand_in.let_torch_play_the_card(monkeypatch.setattr)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*first-use check")
        yield
    driver.stand_in_stall(0)
    stand_in.stream.synchronize()
    gc.collect()


def same(found, expected):
    def bits(tensor):
        return tensor.detach().resolve_conj().contiguous().view(-1).view(torch.uint8)

    stand_in.stream.synchronize()
    return list(found) == list(expected) and all(
        found[name].dtype == each.dtype
        and found[name].shape == each.shape
        and bits(found[name]).equal(bits(each))
        for name, each in expected.items()
    )


def downloaded(work):
    before = driver.stand_in_downloaded_bytes()
    work()
    return driver.stand_in_downloaded_bytes() - before


@pytest.mark.parametrize("name", ["a.pblob", "a.safetensors", "a.pt"])
def test_any_librarys_array_is_saved_and_filled_after_its_queued_work(tmp_path, name):
    values = np.random.default_rng(0).random((700, 1001), np.float32)
    source, target = Array(values), Array(np.zeros_like(values))
    assert downloaded(lambda: parablob.save({"w": source}, tmp_path / name)) >= values.nbytes
    assert np.array_equal(parablob.load(tmp_path / name, framework="numpy")["w"], values)
    # The zeros are still queued, and would land on top of a load that had not waited for them.
    target.set(0)
    parablob.load_into(tmp_path / name, {"w": target})
    assert np.array_equal(target.values(), values)


def test_the_cards_hashes_are_those_of_the_reference_xxhash(tmp_path):
    lengths = [*range(1, 4097), MIB - 1, MIB, 2 * MIB + 241]
    noise = np.random.default_rng(0).integers(256, size=max(lengths), dtype=np.uint8)
    path = tmp_path / "a.safetensors"
    # A save fails if the host's hash of a chunk differs from the card's, so the file has both.
    parablob.save({str(length): Array(noise[:length]) for length in lengths}, path)
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    found = header.pop("__metadata__")["parablob.hashes"]
    tensors = [noise[: int(name)] for name in header]
    chunks = [each[start : start + MIB] for each in tensors for start in range(0, len(each), MIB)]
    assert len(chunks) == len(lengths) + 2
    assert found == "".join(xxhash.xxh3_128_digest(chunk)[::-1].hex() for chunk in chunks)


def test_an_object_that_holds_such_arrays_resumes_in_place(tmp_path):
    class Average:
        def __init__(self, value):
            self.shadow = Array(np.full(9, value))

        def state_dict(self):
            return {"shadow": self.shadow}

        def load_state_dict(self, state):
            self.shadow = state["shadow"]

    store, average = parablob.Store(tmp_path), Average(0)
    store.save_async(1, {"average": Average(5)})
    shadow = average.shadow
    store.resume_into({"average": average})
    assert average.shadow is shadow and shadow.values().tolist() == [5] * 9


def every_kind():
    generator = torch.Generator().manual_seed(0)
    noise = torch.randint(256, (300, 4096), dtype=torch.uint8, generator=generator)
    names = [
        "bfloat16",
        "float64",
        "float8_e4m3fn",
        "float8_e8m0fnu",
        "complex64",
        "int8",
        "uint16",
    ]
    state = {name: noise.clone().view(getattr(torch, name)) for name in names}
    matrix = torch.randn(700, 500, generator=generator)
    state |= {"matrix": matrix, "tied": matrix, "flat": matrix.view(-1), "odd": matrix.view(-1)[3:]}
    return state | {"mask": matrix > 0, "empty": torch.zeros(0, 3), "scalar": torch.tensor(2.5)}


def test_tensors_of_every_kind_go_both_ways(tmp_path):
    state, expected = every_kind(), every_kind()
    stand_in.delay(*(state[name] for name in state if name not in ("tied", "flat", "odd", "empty")))
    parablob.save(state, tmp_path / "a.pblob")
    assert same(parablob.load(tmp_path / "a.pblob"), expected)

    loaded = parablob.load(tmp_path / "a.pblob", "cpu")
    assert same(loaded, expected)
    assert loaded["tied"] is loaded["matrix"]
    assert loaded["flat"].data_ptr() == loaded["matrix"].data_ptr()

    targets = {name: torch.ones_like(each) for name, each in expected.items()}
    stand_in.delay(targets["matrix"])
    versions = targets["matrix"]._version
    parablob.load_into(tmp_path / "a.pblob", targets)
    assert same(targets, expected) and targets["matrix"]._version > versions


def test_a_load_to_the_card_keeps_layouts_and_leaves_host_values_on_the_host(tmp_path):
    image = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    array = np.arange(6.0)
    state = {"image": image, "weight": torch.nn.Parameter(torch.randn(4, 3).T)}
    state |= {"array": array, "reshaped": array.reshape(2, 3), "sparse": torch.eye(3).to_sparse()}
    parablob.save(state | {"generator": torch.Generator().manual_seed(4)}, tmp_path / "a.pblob")
    loaded = parablob.load(tmp_path / "a.pblob", "cpu")
    for name in ("image", "weight"):
        assert loaded[name].stride() == state[name].stride() and loaded[name].equal(state[name])
    assert type(loaded["weight"]) is torch.nn.Parameter and loaded["weight"].requires_grad
    assert np.array_equal(loaded["array"], array)
    assert np.shares_memory(loaded["array"], loaded["reshaped"])
    assert loaded["sparse"].to_dense().equal(torch.eye(3))
    assert loaded["generator"].initial_seed() == 4


@pytest.mark.parametrize(
    "make",
    [lambda a, b: a, lambda a, b: {1: a, "1": b}, lambda a, b: {"a.b": a, "a": {"b": b}, "": [a]}],
)
def test_any_tree_is_loaded_to_the_card(tmp_path, make):
    state = make(torch.ones(2), torch.zeros(3))
    parablob.save(state, tmp_path / "a.pblob")
    assert repr(parablob.load(tmp_path / "a.pblob", "cpu")) == repr(state)


def test_damage_is_named_in_a_load_to_the_card(tmp_path):
    parablob.save({"layer": {"weight": torch.ones(MIB)}}, path := tmp_path / "a.pblob")
    damaged = bytearray(path.read_bytes())
    damaged[2 * MIB] ^= 1
    path.write_bytes(damaged)
    with pytest.raises(parablob.DamagedError, match=r"a\.pblob.*layer\.weight"):
        parablob.load(path, "cpu")
    for device, name in [(None, "layer"), (None, "layer.weight"), ("cpu", "layer")]:
        with pytest.raises(parablob.DamagedError, match=r'"layer\.weight"'):
            parablob.open(path, device=device)[name]


def test_casts_and_boxes_are_loaded_to_the_card(tmp_path):
    matrix = torch.randn(900, 700)
    parablob.save({"w": matrix}, tmp_path / "a.pblob")
    target = {"w": torch.zeros(900, 700, dtype=torch.bfloat16)}
    parablob.load_into(tmp_path / "a.pblob", target, cast=True)
    assert same(target, {"w": matrix.bfloat16()})
    part = parablob.open(tmp_path / "a.pblob", device="cpu").lazy("w")[100:800, 5:50]
    assert part.equal(matrix[100:800, 5:50])


def test_a_frozen_base_crosses_the_bus_once(tmp_path):
    state = {"base": torch.randn(2 * MIB), "adapter": torch.zeros(1000)}
    store, sizes = parablob.Store(tmp_path), []
    for step in range(1, 5):
        state["adapter"] += 1
        sizes.append(downloaded(lambda: store.save_async(step, state).result()))  # noqa: B023
    assert sizes[1:] == [4000] * 3
    assert same(store.load(4), state)


def test_a_background_save_lets_go_of_the_tensors_when_it_returns(tmp_path):
    """JAX cannot donate an array that is lent out, and torch could not reuse its memory."""
    array = Array(np.zeros(9))
    memory = weakref.ref(array._values)
    with parablob.Store(tmp_path) as store:
        store.save_async(1, {"w": array})
        del array
        assert memory() is None


def test_the_follower_updates_a_model_on_the_card(tmp_path):
    trained, served = torch.nn.Linear(600, 600), torch.nn.Linear(600, 600)
    store = parablob.Store(tmp_path, delta=True)
    turns = store.follow(served, timeout=0)
    for step in (1, 2, 3):
        trained.weight.data[step] += 1
        store.save(step, trained)
        assert next(turns) == step and same(served.state_dict(), trained.state_dict())


def test_dcp_saves_and_loads_through_the_card(tmp_path):
    state = {"w": torch.randn(500, 500)}
    expected = {"w": state["w"].clone()}
    stand_in.delay(state["w"])
    save = parablob.dcp.async_save
    assert downloaded(lambda: save(state, tmp_path, 1, overlap=True).result()) == 1_000_000
    state["w"].zero_()
    stand_in.delay(state["w"])
    assert parablob.dcp.load(state, tmp_path) == 1 and same(state, expected)


def test_a_pinned_tensor_waits_for_the_copy_that_is_queued_on_it(tmp_path, monkeypatch):
    monkeypatch.setattr(cards, "ordinal_of", lambda tensor: None)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: True)
    offloaded = torch.full((1000,), 5.0)
    stand_in.delay(offloaded)
    parablob.save({"moment": offloaded}, tmp_path / "a.pblob")
    assert parablob.load(tmp_path / "a.pblob")["moment"].eq(5).all()
    stand_in.delay(offloaded.fill_(1))
    parablob.load_into(tmp_path / "a.pblob", {"moment": offloaded})
    assert same({"moment": offloaded}, {"moment": torch.full((1000,), 5.0)})


def test_a_full_card_and_a_capture_on_another_thread_are_no_obstacle(tmp_path):
    state = {"w": torch.randn(MIB)}
    parablob.save(state, tmp_path / "first.pblob")
    driver.stand_in_fill_the_card(1)
    # The stand-in now ends the process at any call that would spoil a capture.
    driver.stand_in_capture(1)
    try:
        with parablob.Store(tmp_path / "run") as store:
            store.save_async(1, state)
            store.save_async(2, state)
        loaded = store.load(2, device="cpu")
    finally:
        driver.stand_in_fill_the_card(0)
        driver.stand_in_capture(0)
    assert same(loaded, state)
    assert driver.stand_in_contexts() == 1 << stand_in.ORDINAL


def test_a_save_inside_a_capture_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(cards, "is_capturing", lambda: True)
    with pytest.raises(parablob.InvalidError, match="graph"):
        parablob.save({"w": torch.ones(3)}, tmp_path / "a.pblob")


def stepped():
    model = torch.nn.Sequential(torch.nn.Linear(600, 600), torch.nn.BatchNorm1d(600))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    optimizer.register_step_pre_hook(lambda *_: stand_in.stream.synchronize())
    model(torch.randn(4, 600)).square().sum().backward()
    # The first save with overlap starts to watch the optimizers' steps.
    parablob._overlap.steady_addresses()
    optimizer.step()
    return model, optimizer


@pytest.mark.parametrize("then", ["step", "load"])
def test_overlap_returns_before_the_download_and_what_writes_next_waits(tmp_path, then):
    model, optimizer = stepped()
    parablob.save(stepped()[0], tmp_path / "other.pblob")
    expected = {name: each.clone() for name, each in model.state_dict().items()}
    store = parablob.Store(tmp_path / "run")
    # From here on, no copy runs until this thread's own streams wait for it.
    driver.stand_in_stall(1)
    save = store.save_async(1, {"model": model, "optimizer": optimizer}, overlap=True)
    model(torch.randn(4, 600)).square().sum().backward()
    assert not save.done()
    optimizer.step() if then == "step" else parablob.load_into(tmp_path / "other.pblob", model)
    driver.stand_in_stall(0)
    save.result()
    assert same(store.load(1)["model"], expected)


@pytest.mark.parametrize("is_seen_capturing", [False, True])
def test_a_step_that_a_graph_replays_gets_no_overlap(tmp_path, monkeypatch, is_seen_capturing):
    model, optimizer = stepped()
    if is_seen_capturing:
        with monkeypatch.context() as inside:
            inside.setattr(cards, "is_capturing", lambda: True)
            optimizer.step()
        optimizer.step()
    else:
        model = torch.nn.Sequential(torch.nn.Linear(600, 600))
        optimizer = torch.optim.SGD(model.parameters())
    store, expected = parablob.Store(tmp_path), model[0].weight.detach().clone()
    driver.stand_in_stall(1)
    save = store.save_async(1, {"model": model, "optimizer": optimizer}, overlap=True)
    # A replay changes the weights, and runs no hook.
    model[0].weight.data += 1
    driver.stand_in_stall(0)
    save.result()
    assert store.load(1)["model"]["0.weight"].equal(expected)


def test_a_broken_promise_fails_that_save_alone(tmp_path):
    model, optimizer = stepped()
    store, objects = parablob.Store(tmp_path), {"model": model, "optimizer": optimizer}
    driver.stand_in_stall(1)
    save = store.save_async(1, objects, overlap=True)
    model[0].weight.data[0] += 1
    driver.stand_in_stall(0)
    with pytest.raises(parablob.Error, match=r"model\.0\.weight.*was changed"):
        save.result()
    assert store.steps() == []
    store.save_async(1, objects, overlap=True).result()
    assert same(store.load(1)["model"], model.state_dict())


def run_the_loop(folder, killed_after, **variables):
    command = [sys.executable, loop.__file__, folder, str(killed_after)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == -signal.SIGKILL, done.stderr
    return done.stderr


def test_a_loop_that_is_killed_resumes_bit_for_bit(tmp_path):
    expected = loop.train(None, 12, overlap=False)[0].state_dict()
    assert "first-use" not in run_the_loop(tmp_path, 7)
    ended = []
    assert downloaded(lambda: ended.extend(loop.train(tmp_path, 12, overlap=True))) > 4 * MIB
    model, store, resumed = ended
    assert 3 <= resumed.step <= 7 and store.verify()
    assert same(model.state_dict(), expected) and same(store.load(12)["model"], expected)


def test_a_driver_that_refuses_to_pin_gives_the_same_run(tmp_path):
    assert "first-use" not in run_the_loop(tmp_path, 7, STAND_IN_NO_PINNING="1")
    step = parablob.Store(tmp_path).resume()
    assert same(step.state["model"], loop.train(None, step.step, overlap=False)[0].state_dict())


def test_a_card_that_hashes_wrongly_is_left_to_the_framework(tmp_path):
    script = """
import sys, torch, parablob, stand_in
stand_in.let_torch_play_the_card()
for _ in range(2):
    parablob.save({"w": torch.arange(3e5)}, sys.argv[1])
assert parablob.load(sys.argv[1], "cpu")["w"].equal(torch.arange(3e5))
"""
    done = subprocess.run(
        [sys.executable, "-W", "always", "-c", script, tmp_path / "a.pblob"],
        env=os.environ | {"STAND_IN_WRONG_HASH": "1"},
        cwd=os.path.dirname(__file__),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("failed its first-use check: the hashing kernel gave a wrong") == 1
