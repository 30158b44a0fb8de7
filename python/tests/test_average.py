import json
from pathlib import Path

import numpy as np
import parablob
import pytest
import safetensors.torch
import torch
from support import assert_same, cli

pytestmark = pytest.mark.usefixtures("in_a_new_folder")

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn]


def state(step):
    torch.manual_seed(step)
    tied = torch.randn(300, 1000)
    return {
        "floats": [torch.randn(5000).to(dtype) for dtype in FLOATS],
        "model": {"embed": tied, "head": tied, "waves": torch.randn(9, dtype=torch.complex64)},
        "mask": torch.tensor([0.0, -0.0, -torch.inf]),
        "seen": torch.tensor([step]),
        "step": torch.tensor(float(step)),
        "note": f"at {step}",
    }


def rounded_once(wide, dtype):
    """torch narrows through float32, and so rounds twice. This searches the type's values."""
    if dtype in (torch.float64, torch.float32, torch.complex64):
        return wide.to(dtype)
    bits = {1: torch.uint8, 2: torch.int16}[dtype.itemsize]
    values = torch.arange(1 << 8 * dtype.itemsize - 1).to(bits).view(dtype).double()
    values = values[values.isfinite()]
    above = torch.searchsorted(values, wide.abs()).clamp(min=1)
    excess = (values[above] - wide.abs()) - (wide.abs() - values[above - 1])
    code = above - ((excess > 0) | (excess == 0) & (above % 2 == 1)).long()
    return values[code].copysign(wide).to(dtype)


def ema(values):
    average = values[0]
    for each in values[1:]:
        average = 0.75 * average + 0.25 * each
    return average


@pytest.mark.parametrize(
    ("flags", "choices", "expected"),
    [
        ([], {}, lambda values: sum(values) / 4),
        (["--last", 3], {"last": 3}, lambda values: sum(values[1:]) / 3),
        (["--ema", 0.75], {"ema": 0.75}, ema),
        (["--ema", 0], {"ema": 0}, lambda values: values[-1]),
        (
            ["--weights", "1,0,2,4"],
            {"weights": [1, 0, 2, 4]},
            lambda values: (values[0] + 2 * values[2] + 4 * values[3]) / 7,
        ),
    ],
)
def test_an_average_is_the_one_in_float64_rounded_once(flags, choices, expected):
    states = [state(step) for step in range(4)]
    store = parablob.Store("run", compress=True, delta=True)
    for step, each in enumerate(states):
        store.save_async(step, each)
    found = parablob.average(store, **choices)

    def of(pick):
        dtype = pick(states[0]).dtype
        return rounded_once(expected([pick(each).double() for each in states]), dtype)

    for at in range(len(FLOATS)):
        assert_same(found["floats"][at], of(lambda each, at=at: each["floats"][at]))
    assert_same(found["model"]["embed"], of(lambda each: each["model"]["embed"]))
    waves = of(lambda each: torch.view_as_real(each["model"]["waves"]))
    assert_same(torch.view_as_real(found["model"]["waves"]), waves)
    assert found["model"]["head"].data_ptr() == found["model"]["embed"].data_ptr()
    for name in ("mask", "seen", "step", "note"):
        assert_same(found[name], states[-1][name])

    torch.save(states[0], "first.pt")
    cli("average", "first.pt", "run@1", "run@2", "run@latest", "--output", "mean.pblob", *flags)
    assert_same(parablob.load("mean.pblob"), found)


def test_a_part_of_the_last_steps_becomes_a_file_for_another_library():
    store = parablob.Store("run")
    for step in range(4):
        store.save(step, {"model": {"w": torch.full([3], float(step))}, "extra": torch.ones(step)})
    line = ["average", "run", "--last", 2, "--key", "model", "--output", "a.safetensors", "--json"]
    assert json.loads(cli(*line))["sources"] == ["run@2", "run@3"]
    parablob.average("run", "b.safetensors", last=2, key="model")
    for name in ("a.safetensors", "b.safetensors"):
        assert safetensors.torch.load_file(name)["w"].tolist() == [2.5] * 3


@pytest.mark.parametrize(
    "other",
    [
        {"w": np.ones(3, "f4")},
        {"w": np.ones(2, "f2")},
        {},
        {"w": np.ones(2, "f4"), "w2": np.ones(1)},
    ],
)
def test_sources_that_do_not_match_are_an_error_that_names_the_blob(other):
    parablob.save({"w": np.ones(2, "f4")}, "a.pblob")
    parablob.save(other, "b.pblob")
    for order in (["a.pblob", "b.pblob"], ["b.pblob", "a.pblob"]):
        with pytest.raises(parablob.MismatchError, match=f'{order[0]}.*"w2?"'):
            parablob.average(order)


def test_quantized_weights_pass_only_if_they_have_not_changed():
    for name, code in [("a", 1), ("b", 1), ("c", 2)]:
        layer = {"weight": np.full((2, 2), code, "i1"), "weight_scale": np.ones(1, "f4")}
        parablob.save({"fc": layer}, name)
    assert parablob.average(["a", "b"])["fc"]["weight"].tolist() == [[1, 1], [1, 1]]
    with pytest.raises(parablob.UnsupportedError, match=r"fc\.weight.*quantized"):
        parablob.average(["a", "c"])


@pytest.mark.parametrize(
    "choices", [{"last": 3}, {"last": 0}, {"ema": 1.5}, {"weights": [1]}, {"weights": [1, -1]}]
)
def test_choices_that_make_no_sense_are_refused(choices):
    parablob.save(np.ones(2), "a")
    with pytest.raises(parablob.InvalidError):
        parablob.average(["a", "a"], **choices)


@pytest.mark.parametrize("scale", ["fc.SCB", "fc.weight.absmax"])
def test_the_weights_of_bitsandbytes_are_known_as_quantized(scale):
    for code in (1, 2):
        parablob.save(
            {"fc.weight": np.full((2, 2), code, "u1"), scale: np.ones(2, "f4")}, f"{code}"
        )
    with pytest.raises(parablob.UnsupportedError, match="quantized"):
        parablob.average(["1", "2"])


def test_what_is_the_same_in_all_stays_the_same():
    values = np.append(np.random.default_rng(0).normal(size=100_000), [np.finfo("f8").min, -np.inf])
    parablob.save(values, "a")
    assert np.array_equal(parablob.average(["a"] * 3, weights=[-1, 3, 1]), values)


def test_a_damaged_root_is_not_passed_over_in_silence():
    store = parablob.Store("run")
    for step in range(3):
        store.save(step, {"w": torch.full((2,), float(step))})
    max(Path("run").glob("root-*")).write_bytes(b"torn")
    assert "root-" in cli("average", "run", "--output", "mean.pblob")
    with pytest.warns(UserWarning, match="root-"):
        parablob.average("run")


def test_numbered_names_are_taken_from_the_oldest_whatever_the_shell_says():
    names = [f"checkpoint-{step}" for step in (1000, 1500, 500)]
    for name in names:
        step = int(name.split("-")[1])
        parablob.save({"w": np.array([float(step)]), "step": step}, name)
    assert cli("average", *names, "--last", 2, "-o", "mean.pblob") == "averaged 2 checkpoints\n"
    assert_same({"w": np.array([1250.0]), "step": 1500}, parablob.load("mean.pblob"))
    assert parablob.average(names, ema=0.5)["w"] == 1125
    with pytest.warns(UserWarning, match="checkpoint-500 by 2, checkpoint-1000 by 1"):
        assert parablob.average(names, weights=[1, 1, 2])["w"] == 875
    with pytest.warns(UserWarning, match="checkpoint-1000 as the newest"):
        assert parablob.average(names[::-1], last=1)["step"] == 1000
