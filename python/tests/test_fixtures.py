"""What each release wrote from Python still opens. The files are never regenerated.

Each Trainer's run was stopped after step 4 of 6. Its `expected.safetensors`, which the safetensors
package wrote, has the live weights and Adam's moments at that step.
"""

import collections
import shutil

import numpy as np
import parablob
import pytest
import safetensors.torch
import torch
import transformers
from parablob.transformers import Trainer, from_pretrained
from support import PROJECT, assert_same, cli

import runs

FIXTURES = PROJECT / "tests/fixtures"


def small_model(seed):
    transformers.set_seed(seed)
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1}
    sizes |= {"vocab_size": runs.WORDS, "num_attention_heads": 1, "num_key_value_heads": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))


def live_tensors(trainer):
    found = {}
    for name, parameter in trainer.model.named_parameters():
        found[name] = parameter.detach().clone()
        for moment in ("exp_avg", "exp_avg_sq"):
            found[f"{name}/{moment}"] = trainer.optimizer.state[parameter][moment].clone()
    return found


def python_values():
    weight = torch.arange(6.0).reshape(2, 3)
    return {
        "model": collections.OrderedDict(embedding=weight, head=weight),
        "parameter": torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16)),
        "array": np.arange(4, dtype=np.int16),
        "scalar": np.float32(0.5),
        "plain": [(1, 2.5), {3}, b"bytes", None, 2**70],
        7: torch.Size([2, 3]),
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("release", "steps", "name"),
    [
        ("release-1.1-python", "checkpoints", "checkpoints"),
        ("release-1.1-python", "mirror", "checkpoints"),
        ("release-2.0", "checkpoint-4", "checkpoint-4"),
    ],
)
def test_a_trainer_resumes_from_the_run_of_each_release(release, steps, name, tmp_path):
    shutil.copytree(FIXTURES / release / steps, tmp_path / name)
    expected = safetensors.torch.load_file(FIXTURES / release / "expected.safetensors")
    cli("verify", tmp_path)
    model = from_pretrained(transformers.AutoModelForCausalLM, f"{tmp_path}@4")
    assert all(torch.equal(each, expected[key]) for key, each in model.named_parameters())

    at_the_start = {}

    def look(args, state, control, **_):
        if not at_the_start:
            assert (state.global_step, trainer.lr_scheduler.last_epoch) == (4, 4)
            at_the_start.update(live_tensors(trainer))

    callbacks = [runs.hook(on_step_begin=look)]
    trainer = runs.trainer(Trainer, tmp_path, small_model(1), callbacks=callbacks, max_steps=6)
    trainer.train(True)
    assert_same(dict(sorted(at_the_start.items())), dict(sorted(expected.items())))
    assert runs.steps(tmp_path)[-2:] == [4, 6]


def test_the_extra_file_of_a_trainers_folder_lists_the_others(tmp_path):
    folder = shutil.copytree(FIXTURES / "release-2.0/checkpoint-4", tmp_path / "checkpoint-4")
    [own] = parablob.load(folder / "parablob_resume.pblob")["ranks"]
    assert own["place"]["fetched"] == 4
    (folder / "tokenizer.json").unlink()
    assert "tokenizer.json" in cli("verify", tmp_path, status=1)


def test_the_python_values_of_release_1_1_load_as_they_were():
    # That release wrote our own format under any name.
    loaded = parablob.load(FIXTURES / "release-1.1-python/values.pt")
    assert_same(loaded, python_values())
    assert loaded["model"]["head"].data_ptr() == loaded["model"]["embedding"].data_ptr()
    arrays = parablob.load(FIXTURES / "release-1.1-python/arrays.safetensors")
    assert_same(dict(arrays), {"array": python_values()["array"]})
