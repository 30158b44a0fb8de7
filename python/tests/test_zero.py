"""Checkpoints that DeepSpeed writes, against its zero_to_fp32.py. `.ci/full peers` installs it."""

import importlib.util
import os
import shutil
from pathlib import Path

import parablob
import pytest
import safetensors.torch
import torch
from support import assert_same, cli, python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("in_a_new_folder"),
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="there is no deepspeed"),
]

THEIRS = """
import os, sys, torch
os.environ["DS_ACCELERATOR"] = "cpu"
sys.path.insert(0, "run")
from zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as convert
torch.save({name: weight.detach().clone() for name, weight in convert("run").items()}, "theirs.pt")
"""


def train(*settings):
    python(Path(__file__).with_name("zero_run.py"), "run", *settings)
    return Path("run", Path("run/latest").read_text())


@pytest.mark.parametrize(
    "settings", [(2, 1, "f32"), (3, 2, "bf16"), (3, 3, "bf16"), (1, 3, "f32")], ids=str
)
def test_the_weights_and_the_moments_are_deepspeeds_own(settings):
    tag = train(*settings)
    python("-c", THEIRS)
    theirs, ours = torch.load("theirs.pt"), parablob.load("run")
    assert_same(theirs, dict(ours["model"]))
    assert ours["model"]["head.weight"].data_ptr() == ours["model"]["words.weight"].data_ptr()
    assert ours["epoch"] == 5
    assert "frozen.weight" in ours["module" if settings[1] == 1 else "model"]
    with parablob.open(tag) as file:
        for name, moment in torch.load("run.moments.pt").items():
            assert_same(moment, file[f"optimizer.state.{name}"])
    cli("convert", "run", "model.safetensors", "--key", "model")
    converted = safetensors.torch.load_file("model.safetensors")
    assert_same(theirs, {name: converted.pop(name) for name in theirs} | converted)


def test_what_cannot_be_read_whole_is_refused_by_name():
    tag = train(2, 2, "bf16")
    for name, kind in [
        ("mp_rank_01_model_states.pt", "tensor-parallel"),
        ("layer_00-model_states.pt", "pipeline-parallel"),
    ]:
        shutil.copy(tag / "mp_rank_00_model_states.pt", tag / name)
        with pytest.raises(parablob.UnsupportedError, match=kind):
            parablob.open("run")
        os.remove(tag / name)

    part = next(tag.glob("*zero_pp_rank_1_*"))
    whole = part.read_bytes()
    weights = parablob.load(part)["optimizer_state_dict"]["single_partition_of_fp32_groups"][0]
    part.write_bytes(whole.replace(weights[:8].numpy().tobytes(), bytes(32)))
    assert part.name in cli("convert", "run", "model.safetensors", "--key", "model", status=2)
    part.write_bytes(whole[:-30])
    assert part.name in cli("inspect", "run", status=2)
    part.unlink()
    assert part.name in cli("inspect", "run", status=2)
