"""Folders as transformers, PEFT and diffusers leave them."""

import copy
import importlib.util
import json
import os
from collections import OrderedDict
from pathlib import Path

import parablob
import pytest
import safetensors.torch
import torch
from support import assert_same, cli

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


def gpt():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    return GPT2LMHeadModel(config)


def test_a_sharded_variant_opens_and_several_candidates_are_listed():
    model = gpt()
    model.save_pretrained("whole")
    model.save_pretrained("model", variant="fp16", max_shard_size=2000)
    assert len(os.listdir("model")) > 4
    assert parablob.diff("whole", "model") == []
    model.save_pretrained("model", variant="ema")
    with pytest.raises(parablob.InvalidError, match=r"model\.ema\.safetensors.*fp16"):
        parablob.open("model")


def test_an_adapter_in_either_format_opens():
    import peft

    model = peft.get_peft_model(gpt(), peft.LoraConfig(r=2, fan_in_fan_out=True))
    model.save_pretrained("safe")
    model.save_pretrained("pickled", safe_serialization=False)
    assert parablob.load("pickled").keys() == peft.load_peft_weights("safe").keys()
    assert parablob.diff("safe", "pickled") == []


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_a_trainers_checkpoint_is_one_state_that_still_loads_into_the_model():
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments("out", max_steps=2, save_steps=2, use_cpu=True, report_to=[])
    rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
    Trainer(gpt(), arguments, train_dataset=rows).train()
    folder = Path("out/checkpoint-2")
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    with parablob.open(folder) as file:
        assert file["trainer_state.global_step"] == 2
        theirs = torch.load(folder / "optimizer.pt")["state"][0]["exp_avg"]
        assert_same(theirs, file["optimizer.state.0.exp_avg"])
    state = parablob.load(folder)
    assert state.keys() == weights.keys()
    assert_same(torch.load(folder / "scheduler.pt"), state.scheduler)
    parablob.load_into(folder, {name: tensor.clone() for name, tensor in weights.items()})

    cli("convert", folder, "model.safetensors")
    assert parablob.diff("model.safetensors", folder / "model.safetensors") == []
    cli("store", "add", "run", folder, "--step", "2")
    cli("convert", "run@2", "optimizer.pblob", "--key", "optimizer")
    assert_same(torch.load(folder / "optimizer.pt"), parablob.load("optimizer.pblob"))


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("diffusers"), reason="there is no diffusers")
def test_a_pipeline_gives_each_component_under_its_name():
    from diffusers import DDIMScheduler, LDMPipeline, UNet2DModel, VQModel

    sizes = {"block_out_channels": (4,), "norm_num_groups": 2}
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    parts = {
        "unet": UNet2DModel(attention_head_dim=2, **sizes, **blocks),
        "vqvae": VQModel(**sizes),
    }
    LDMPipeline(scheduler=DDIMScheduler(), **parts).save_pretrained("pipeline", variant="fp16")
    ours = parablob.load("pipeline")
    assert ours.keys() == parts.keys()
    for name, part in parts.items():
        assert_same(sorted(part.state_dict().items()), sorted(ours[name].items()))
    next(Path("pipeline/vqvae").glob("*.safetensors")).unlink()
    with pytest.raises(parablob.FormatError, match="vqvae"):
        parablob.open("pipeline")


def weights(path, value=1.0):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file({"w": torch.tensor([value])}, path)


def test_no_model_of_a_pipeline_is_passed_over():
    classes = {"controlnet": "MultiControlNetModel", "audio": "AudioTokenizer", "t": "Tokenizer"}
    for name in ("controlnet", "controlnet_1", "audio"):
        weights(f"{name}/diffusion_pytorch_model.safetensors")
        Path(name, "config.json").write_text("{}")
    index = {name: ["diffusers", kind] for name, kind in classes.items()}
    Path("model_index.json").write_text(json.dumps(index))
    assert list(parablob.load(".")) == ["audio", "controlnet", "controlnet_1"]


@pytest.mark.filterwarnings("ignore:.*other models")
def test_other_models_in_a_folder_are_named():
    for name in ("a/model", "a/model_1", "b/projector", "b/model-00001-of-00002"):
        weights(f"{name}.safetensors")
    with pytest.warns(UserWarning, match="model_1"):
        parablob.load("a")
    with pytest.raises(parablob.NotFoundError, match="no index"):
        parablob.load("b")
    for folder, value in [("c/mine", 2.0), ("c", 3.0)]:
        weights(f"{folder}/adapter_model.safetensors", value)
        Path(folder, "adapter_config.json").write_text("{}")
        assert parablob.load(folder if value == 3 else "c")["w"] == value
    assert "mine" in cli("inspect", "c", "--json")


@pytest.mark.filterwarnings("ignore:.*torch.distributed")
def test_sharded_checkpoints_of_trainers_keep_their_other_parts():
    import torch.distributed.checkpoint as dcp

    model = torch.nn.Linear(2, 2)
    dcp.save({"model": model.state_dict()}, checkpoint_id="hf/pytorch_model_fsdp_0")
    dcp.save({"optimizer": {"moment": torch.ones(2)}}, checkpoint_id="hf/optimizer_0")
    Path("hf/trainer_state.json").write_text("{}")
    parablob.load_into("hf", model)
    assert_same(torch.ones(2), parablob.load("hf").optimizer["moment"])

    dcp.save({"state_dict": model.state_dict()}, checkpoint_id="lightning")
    torch.save({"epoch": 3}, "lightning/meta.pt")
    assert parablob.load("lightning")["epoch"] == 3


def trainer_folder(weights_name="model.safetensors"):
    os.mkdir("hf")
    model = torch.nn.BatchNorm1d(2)
    save = torch.save if weights_name.endswith(".bin") else safetensors.torch.save_file
    save(model.state_dict(), f"hf/{weights_name}")
    torch.save({"moment": torch.full((64,), 7, dtype=torch.uint8)}, "hf/optimizer.pt")
    Path("hf/trainer_state.json").write_text('{"global_step": 2}')
    return model


def test_a_trainers_optimizer_is_read_only_when_it_is_used():
    model = trainer_folder()
    path = Path("hf/optimizer.pt")
    path.write_bytes(path.read_bytes().replace(b"\7" * 64, b"\6" * 64))
    state = parablob.load("hf")
    model.load_state_dict(state)
    assert state.trainer_state == {"global_step": 2} and "optimizer" in dir(state)
    assert state.trainer_state is state.trainer_state and not hasattr(state, "scheduler")
    with pytest.raises(parablob.DamagedError, match=r"optimizer\.pt"):
        _ = state.optimizer


@pytest.mark.parametrize("weights_name", ["model.safetensors", "pytorch_model.bin"])
def test_a_copy_or_a_save_of_a_trainers_weights_keeps_the_files_beside_them(weights_name):
    model = trainer_folder(weights_name)
    torch.save(parablob.load("hf"), "theirs.pt")
    parablob.save(parablob.load("hf"), "ours.pblob")
    copies = [torch.load("theirs.pt"), parablob.load("ours.pblob")]
    for state in [*copies, copy.deepcopy(parablob.load("hf"))]:
        assert type(state) is OrderedDict and state.keys() == model.state_dict().keys()
        assert state.optimizer["moment"].tolist() == [7] * 64
        assert hasattr(state, "_metadata") == weights_name.endswith(".bin")


def test_a_trainers_weights_are_a_tree_and_can_be_parted_from_the_other_files():
    import jax
    from torch.utils import _pytree

    count = len(trainer_folder().state_dict())
    state = parablob.load("hf")
    assert len(_pytree.tree_leaves(state)) == len(jax.tree.leaves(state)) == count
    del state.optimizer
    parablob.save(state, "a.pblob")
    assert not hasattr(state, "optimizer") and not hasattr(parablob.load("a.pblob"), "optimizer")


def test_a_step_or_a_file_object_is_read_with_the_files_beside_its_weights():
    trainer_folder()
    cli("convert", "hf", "hf.pblob")
    with open("hf.pblob", "rb") as file:
        state = parablob.load(file)
    assert state.optimizer["moment"].tolist() == [7] * 64

    for step in (1, 2):
        cli("store", "add", "run", "hf", "--step", step)
    newest = max(Path("run").glob("step*"))
    newest.write_bytes(newest.read_bytes().replace(b"\7" * 64, b"\6" * 64))
    with pytest.warns(UserWarning, match="optimizer"):
        resumed = parablob.Store("run").resume()
    assert resumed.step == 1 and "optimizer" in resumed.state


def test_a_whole_module_names_the_tensors_that_its_state_dict_lacks():
    model = torch.nn.Linear(2, 2)
    model.statistics = {"means": [torch.ones(2)]}
    torch.save(model, "whole.pt")
    with pytest.warns(UserWarning, match="statistics"):
        parablob.load("whole.pt")


def test_what_stays_out_is_named():
    for folder, file, word in [("a", "tf_model.h5", "HDF5"), ("b", "_METADATA", "Orbax")]:
        os.mkdir(folder)
        Path(folder, file).write_bytes(b"")
        with pytest.raises(parablob.UnsupportedError, match=word):
            parablob.open(folder)


@pytest.mark.parametrize(
    "source", ["m", "m/model.safetensors.index.json", "m/model-00001-of-00002.safetensors"]
)
def test_convert_never_removes_the_shards_that_it_reads(source):
    weights = {"a": torch.ones(100), "b": torch.zeros(100)}
    parablob.save(weights, "whole.pblob")
    os.mkdir("m")
    cli("convert", "whole.pblob", "m/model.safetensors", "--shard-size", "400")
    assert "are kept" in cli("convert", source, "m/model.safetensors", "--include", "a")
    assert_same(weights, parablob.load("m/model.safetensors.index.json"))
    cli("convert", "whole.pblob", "m/model.safetensors")
    assert os.listdir("m") == ["model.safetensors"]


@pytest.mark.filterwarnings("ignore")
def test_the_stock_trainer_resumes_exactly_from_a_stores_step():
    import transformers

    def trainer(cls, folder):
        torch.manual_seed(0)
        settings = {"max_steps": 5, "save_steps": 3, "per_device_train_batch_size": 2}
        arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[], **settings)
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(20, (16, 4))]
        # GPT-2 has dropout, so the random state matters.
        return cls(gpt(), arguments, train_dataset=rows)

    ours = trainer(parablob.transformers.Trainer, "ours")
    ours.store_options = {}
    ours.train()
    cli("convert", "ours@3", "checkpoint-3", "--to", "trainer")
    (stock := trainer(transformers.Trainer, "stock")).train("checkpoint-3")
    assert_same(ours.model.state_dict(), stock.model.state_dict())
