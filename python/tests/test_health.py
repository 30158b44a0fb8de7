import json
import os
import pickle
import re
import shutil
import subprocess
import warnings
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import parablob
import pytest
import torch
from support import PROJECT, bytes_read, cli

CLI = os.environ.get("PARABLOB_CLI", PROJECT / "target/debug/parablob")
pytestmark = pytest.mark.usefixtures("in_a_new_folder")


def state(step):
    random = np.random.default_rng(step)
    weight = random.standard_normal(400_000, np.float32) * (30 if step >= 40 else 1)
    late = torch.ones(4, dtype=torch.bfloat16) * (1 + step / 100)
    weight[-step:] = np.nan if step >= 50 else weight[-step:]
    late[0] = torch.inf if step >= 60 else late[0]
    mask = np.triu(np.full((9, 9), -np.inf, "f2"), 1)
    return {"mask": mask, "late": late, "fc": {"weight": weight}, "seen": np.array(step)}


def save(store, steps):
    for step in steps:
        store.save(step, state(step), metrics={"loss": 1 / step if step < 50 else float("nan")})
    return store


def test_health_names_the_first_bad_blob_and_the_last_good_step():
    store = save(parablob.Store("run", compress=True, delta=True), range(20, 80, 10))
    found = store.health()
    assert found.gains == [parablob.Gain(50, "fc.weight", 50, 0), parablob.Gain(60, "late", 0, 1)]
    assert (found.last_good, found.unchanged) == (40, ["mask"])
    assert found.from_the_start == [parablob.Gain(20, "mask", 0, 36)]
    [jump] = found.jumps
    norms = [np.linalg.norm(state(step)["fc"]["weight"].astype("f8")) for step in (30, 40)]
    assert (jump.step, jump.name) == (40, "fc.weight")
    assert [jump.before, jump.after] == pytest.approx(norms, rel=1e-12)

    printed = json.loads(cli("store", "health", "run", "--json", status=1))
    assert (printed["first_bad"], printed["last_good"]) == ({"step": 50, "name": "fc.weight"}, 40)
    assert "--step 40" in cli("store", "health", "run", status=1)
    store.rewind(found.last_good)
    assert json.loads(cli("store", "health", "run", "--json"))["first_bad"] is None


def test_a_mask_that_gains_a_nan_is_news_and_so_is_a_new_blob_with_one():
    mask = np.array([0, -np.inf], "f4")
    parablob.save({"mask": mask}, "0")
    parablob.save({"mask": mask, "another": mask.copy()}, "1")
    parablob.save({"mask": mask * 0, "moment": mask * 0}, "2")
    gains = parablob.health(["0", "1", "2"]).gains
    assert [(gain.step, gain.name) for gain in gains] == [(2, "mask"), (2, "moment")]


def test_reused_chunks_are_read_once():
    store, frozen = parablob.Store("run"), np.random.default_rng(0).random(2 << 20, np.float32)
    for step in range(10):
        store.save(step, {"frozen": frozen, "w": np.full(9, step + 10.0)})
    for tool in (store.health, lambda: parablob.report(store, "run.html")):
        before = bytes_read()
        assert tool().unchanged == ["frozen"]
        # The two newest steps share no file, so the store holds two copies.
        assert bytes_read() - before < 2.2 * frozen.nbytes


def test_a_damaged_step_is_reported_and_is_not_the_one_to_rewind_to():
    store = save(parablob.Store("run"), [30, 40, 50])
    [file] = Path("run").glob("step-*40-*")
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    found = store.health()
    assert (found.steps, found.last_good) == ([30, 50], 30)
    assert len(found.damage) == 1 and "run@40" in found.damage[0]


def test_a_diverged_run_cannot_push_out_its_last_clean_step():
    def reopened():
        return parablob.Store("run", keep_last=2, keep_finite=True)

    assert save(reopened(), [10, 20, 30, 40, 50]).steps() == [40, 50]
    with (
        pytest.warns(UserWarning, match=r"fc\.weight.*gained NaN or infinity, so step 40 is kept"),
        pytest.warns(UserWarning, match="late.*so step 50 is kept"),
    ):
        assert save(reopened(), [60, 70, 80]).steps() == [40, 50, 70, 80]
    cli("store", "prune", "run", "--keep-last", 1, "--keep-finite")
    assert reopened().steps() == [40, 50, 80] and reopened().health().last_good == 40
    with warnings.catch_warnings(action="ignore"):
        store = reopened()
        for step in (90, 91):
            store.save(step, state(30))
    assert store.steps() == [90, 91]


@pytest.mark.filterwarnings("ignore:.*is kept")
def test_a_harmless_gain_costs_no_clean_step():
    store = parablob.Store("run", keep_last=2, keep_finite=True)
    for step in range(1, 21):
        blobs = {
            "mask": torch.full((step + 1, step + 1), -torch.inf).triu(1),
            "history": torch.tensor([torch.inf if step >= 5 else 0.0]),
            "w": torch.tensor([torch.nan if step >= 15 else 1.0]),
        }
        store.save(step, blobs)
    assert store.steps() == [4, 14, 19, 20]
    assert [(gain.step, gain.name) for gain in store.health().gains] == [(14, "history"), (19, "w")]


def test_a_blob_that_overflows_in_a_new_type_has_gained():
    parablob.save({"w": torch.tensor([1e6])}, "0")
    parablob.save({"w": torch.tensor([1e6]).half()}, "1")
    assert parablob.health(["0", "1"]).last_good == 0
    assert "rewind" not in cli("store", "health", "0", "1", status=1)


def test_a_run_with_no_clean_step_left_is_not_called_healthy():
    save(parablob.Store("run", keep_last=1, keep_finite=False), [40, 50])
    assert "NaNs from the start" in cli("store", "health", "run")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, text):
        self.text += f" {text}"


def test_a_report_stands_alone_and_keeps_names_as_text():
    name = '</title></svg><script>alert(1)</script>" onload="x'
    store = parablob.Store("run")
    weights = [np.array([3.0, 4.0]), np.array([3.0, 4.5])]
    for step, weight in enumerate(weights):
        store.save(step, {name: weight, "note": name}, metrics={name: 1.0}, metadata={name: name})
    for source in ("run", "run@1"):
        cli("report", source, "--output", "page.html")
        page = Page("page.html")
        assert name in page.text and "svg" in page.tags
        assert not {"script", "link", "img"} & set(page.tags)
        assert not {"src", "href", "onload"} & page.attributes
        figures = [np.linalg.norm(weights[1]), 0.5 / 5] if source == "run" else [3.75, 0.75]
        assert all(f"{figure:#.4g}" in page.text for figure in figures)
    assert "end its name in .html" in cli("report", "run", "--output", "model.pblob", status=2)


def test_a_report_counts_layers_in_order_whatever_the_file_does():
    names = [f"net.{layer}.w" for layer in (1, 10, 2)]
    for step in (1, 2):
        parablob.save({name: np.full(1, len(name) * step, "f4") for name in names}, str(step))
    parablob.report(["1", "2"], "run.html")
    rows = re.findall(r"net\.(\d+)\.w", Page("run.html").text)
    assert list(dict.fromkeys(rows)) == ["1", "2", "10"]
    parablob.report("2", "file.html")
    assert re.findall(r"(\d+)\.w", Page("file.html").text) == ["1", "2", "10"]
    assert "net.10" in Page("file.html").text


@pytest.mark.slow
def test_a_report_of_a_thousand_steps_and_tensors_stays_small():
    store, random = parablob.Store("run"), np.random.default_rng(0)
    values = random.standard_normal((1000, 8), np.float32)
    for step in range(1000):
        values += 0.01 * random.standard_normal(values.shape, np.float32)
        store.save(step, {f"layers.{at // 5}.w{at % 5}": row for at, row in enumerate(values)})
    assert len(parablob.report(store, "run.html").steps) == 1000
    assert Path("run.html").stat().st_size < 1 << 20


def verdict(scales, losses=None, name="model.w"):
    """The explosion's step and the last good one, for a run whose one blob has these scales."""
    shutil.rmtree("run", ignore_errors=True)
    store, frozen = parablob.Store("run"), np.full(9, 1e6)
    for step, scale in enumerate(scales, 1):
        metrics = {"train_loss": losses[step - 1]} if losses else {}
        blobs = {
            name: np.full(4, float(scale)),
            "frozen": frozen,
            "other": np.full(4, 9 + step / 9),
        }
        store.save(step, blobs, metrics=metrics)
    done = subprocess.run([CLI, "store", "health", "run", "--json"], capture_output=True)
    found = json.loads(done.stdout)
    assert done.returncode == (found["explosion"] is not None)
    return (found["explosion"] or {}).get("step"), found["last_good"]


def test_weights_that_explode_without_a_nan_make_a_run_bad():
    assert verdict([1, 1, 500, 600]) == (3, 2)
    assert "exploded, model.w most" in cli("store", "health", "run", status=1)
    cli("report", "run", "--output", "run.html")
    assert "exploded" in Page("run.html").text
    assert verdict([1, 1, 8, 8], [0.5, 0.4, 9, 9]) == (3, 2)
    assert verdict([9, 27, 81, 243], [1, 3, 9, 27]) == (3, 2)
    assert verdict([1, 500, np.nan]) == (2, 1)


def test_ordinary_jumps_are_no_explosion():
    assert verdict([1, 500, 1, 1]) == (None, 4)
    assert verdict([0.01, 1, 2], [2, 1, 3]) == (None, 3)
    assert verdict([1, 500, 600], [2, 1, 0.5]) == (None, 3)
    assert verdict([1, 1, 1], [0.001, 0.1, 0.1]) == (None, 3)
    assert verdict([1, 500, 600], name="optimizer.state.0.exp_avg") == (None, 3)


def test_a_report_does_not_replace_its_source():
    Path("model.pkl").write_bytes(contents := pickle.dumps({"w": np.ones(2)}))
    with pytest.raises(parablob.InvalidError, match="the source reads"):
        parablob.report("model.pkl", "./model.pkl")
    assert Path("model.pkl").read_bytes() == contents


@pytest.mark.parametrize("tool", [parablob.health, parablob.average])
def test_a_tool_reads_the_list_of_steps_once(tool):
    store, costs = parablob.Store("run"), []
    for steps in (range(20), range(20, 160)):
        for step in steps:
            store.save(step, {"w": np.full(4, step + 100.0)})
        tool("run")
        before = bytes_read()
        tool("run")
        costs.append(bytes_read() - before)
    assert costs[1] < 12 * costs[0]
