"""Faults of real file systems, through a preloaded library, and the limits."""

import os
import subprocess
import sys

import numpy as np
import parablob
import pytest
import torch
from support import PROJECT, cli


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    """Makes the processes that are started from now on meet one of faulty_disk.c's faults."""
    library = tmp_path / "faulty.so"
    source = PROJECT / "python/tests/faulty_disk.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    monkeypatch.setenv("LD_PRELOAD", str(library))
    return monkeypatch.setenv


def test_an_error_at_close_fails_an_unsynced_save_and_keeps_the_old_file(tmp_path, faulty):
    path = tmp_path / "over-quota/model.pblob"
    path.parent.mkdir()
    parablob.save("old", path)
    faulty("FAIL_CLOSE", "over-quota")
    code = "import parablob, sys; parablob.save('new', sys.argv[1], durable=False)"
    done = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert "quota exceeded" in done.stderr
    assert (parablob.load(path), os.listdir(path.parent)) == ("old", ["model.pblob"])


def test_a_bad_sector_costs_its_own_blob_and_never_its_step(tmp_path, faulty):
    store = parablob.Store(tmp_path / "run")
    for step in (1, 2):
        store.save(step, {"hit": np.full(1 << 15, step), "whole": np.full(1 << 15, -step)})
    faulty("FAIL_READ", "step-0000000002")
    assert "1 of 2 steps verified" in cli("verify", store.path, status=1)
    cli("convert", f"{store.path}@2", tmp_path / "rescued.pblob", "--salvage")
    assert list(parablob.load(tmp_path / "rescued.pblob")) == ["whole"]
    # The fault may pass, so the step is not taken for one that may be saved over.
    assert "cannot be read" in cli(
        "store", "add", store.path, f"{store.path}@1", "--step", 2, status=2
    )


def test_a_state_past_a_limit_is_refused_before_it_is_copied_and_limits_can_be_changed(tmp_path):
    path = tmp_path / "state.pblob"
    for state, name in [
        ([[0] * 10**4] * 10**5, "entries"),
        ([bytes(1 << 20)] * 10**5, "index_bytes"),
    ]:
        with pytest.raises(parablob.LimitError, match=name):
            parablob.save(state, path, limits={name: 100_000})
    deep = np.ones([1] * 40)
    with pytest.raises(parablob.LimitError, match="rank"):
        parablob.save(deep, path)
    parablob.Store(tmp_path / "run", limits={"rank": 40}).save(1, deep)
    cli("convert", tmp_path / "run@1", path, status=2)
    cli("convert", tmp_path / "run@1", path, "--limit", "rank=40")
    assert parablob.load(path, limits={"rank": 40}).ndim == 40
    with pytest.raises(parablob.InvalidError, match="no limit"):
        parablob.load(path, limits={"ranks": 40})


def test_a_lost_root_is_warned_of_and_repaired(tmp_path):
    store = parablob.Store(tmp_path)
    for step in (1, 2):
        store.save(step, step)
    max(tmp_path.glob("root-*")).unlink()
    with pytest.warns(UserWarning, match="repair"):
        assert store.resume().step == 1
    assert parablob.Store.repair(tmp_path).adopted == [2]
    assert store.load() == 2


def test_views_of_one_buffer_are_loaded_unless_their_saved_values_disagree(tmp_path):
    def views(flat):
        return {"flat": flat, "head": flat[:700_000], "bytes": flat[5:].view(torch.uint8)}

    saved = views(torch.arange(1e6))
    parablob.save(saved, tmp_path / "agree")
    parablob.save(saved | {"head": saved["head"] + 1}, tmp_path / "disagree")
    target = torch.zeros(10**6)
    with pytest.raises(parablob.MismatchError, match="overlaps"):
        parablob.load_into(tmp_path / "disagree", views(target))
    assert not target.any()
    parablob.load_into(tmp_path / "agree", views(target))
    assert torch.equal(target, saved["flat"])
