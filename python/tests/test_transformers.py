"""Our Trainer beside the stock one, in one process."""

import functools
import json
import os

import parablob
import peft
import pytest
import torch
import transformers
from parablob.transformers import Trainer, from_pretrained
from support import assert_same, cli
from transformers import AutoModelForCausalLM

import runs
from runs import StoreTrainer, stopped, trained, weights

pytestmark = pytest.mark.filterwarnings("ignore")


def masking():
    return transformers.DataCollatorForLanguageModeling(runs.tokenizer(), mlm_probability=0.5)


def with_added_adapter():
    model = runs.language_model()
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    return model


def lora_and_norm():
    model = runs.with_lora(runs.language_model())
    model.base_model.model.model.norm.weight.requires_grad_()
    return model


BEST = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
SETTINGS = {
    "plain": dict,
    "accumulating": lambda: {"gradient_accumulation_steps": 2, "save_steps": 1},
    "by epoch": lambda: {"save_strategy": "epoch", "eval_strategy": "epoch"},
    "evaluating by epoch": lambda: {"save_steps": 1, "eval_strategy": "epoch"},
    "masking": lambda: {"collator": masking(), "save_steps": 1} | BEST | {"eval_steps": 1},
    "masking in workers": lambda: {"collator": masking(), "dataloader_num_workers": 2},
    "lora": lambda: {"model": lora_and_norm()},
    "added adapter": lambda: {"model": with_added_adapter()},
    "best": lambda: BEST | {"save_total_limit": 2, "learning_rate": 0.05},
    "early": lambda: (
        BEST | {"learning_rate": 0.05, "callbacks": [transformers.EarlyStoppingCallback(4, 9.0)]}
    ),
}


@pytest.mark.parametrize(
    ("name", "cls"),
    [(name, Trainer) for name in SETTINGS]
    + [(name, StoreTrainer) for name in ("masking", "lora", "added adapter", "best")],
)
def test_a_run_that_stops_ends_like_the_stock_trainers_unbroken_one(name, cls, tmp_path):
    def make(cls, folder):
        return runs.trainer(cls, folder, **SETTINGS[name]())

    stock = trained(make, transformers.Trainer, tmp_path / "stock")
    for step in (3, 5, 8):
        stopped(make, cls, tmp_path / "ours", step)
    # The second time there is nothing left to do.
    for _ in range(2):
        ours = trained(make, cls, tmp_path / "ours", True)
        assert_same(weights(ours), weights(stock))
        assert ours.state.global_step == stock.state.global_step
    assert runs.steps(tmp_path / "ours") == runs.steps(tmp_path / "stock")
    assert (tmp_path / "ours/checkpoints").exists() == (cls is StoreTrainer)
    assert ours.state.best_global_step == stock.state.best_global_step


def test_a_run_moves_over_from_the_stock_trainer_or_goes_back_to_a_step(tmp_path):
    expected = weights(trained(runs.trainer, transformers.Trainer, tmp_path / "stock"))
    stopped(runs.trainer, transformers.Trainer, tmp_path / "ours", 5, None)
    starts = [("ours", True), ("ours", 8), ("b", tmp_path / "stock/checkpoint-4")]
    starts += [("c", f"{tmp_path}/ours/checkpoints@6"), ("d", str(tmp_path / "ours/checkpoints"))]
    for folder, start in starts:
        assert_same(
            weights(trained(runs.trainer, StoreTrainer, tmp_path / folder, start)), expected
        )
    assert parablob.Store(tmp_path / "c/checkpoints").steps() == [8, 10, 12]
    parablob.Store(tmp_path / "ours/checkpoints").set_metrics(8, {"recall@5": 1.0})
    trained(
        runs.trainer, StoreTrainer, tmp_path / "e", f"{tmp_path}/ours/checkpoints@best:recall@5:max"
    )
    assert parablob.Store(tmp_path / "e/checkpoints").steps() == [10, 12]


def test_a_damaged_newest_step_is_skipped_with_a_warning(tmp_path):
    expected = weights(trained(runs.trainer, StoreTrainer, tmp_path / "unbroken"))
    stopped(runs.trainer, StoreTrainer, tmp_path, 7)
    moment = parablob.load(f"{tmp_path}/checkpoints@6")["optimizer"]["state"][0]["exp_avg"]
    for file in (tmp_path / "checkpoints").rglob("*.pblob"):
        found = moment.numpy().tobytes()
        file.write_bytes(file.read_bytes().replace(found, found[::-1]))
    with pytest.warns(UserWarning, match="step 6"):
        assert_same(weights(trained(runs.trainer, StoreTrainer, tmp_path, True)), expected)


def test_two_runs_never_mix_in_one_store(tmp_path):
    stopped(runs.trainer, StoreTrainer, tmp_path, 5)
    # A run goes on in its store, whatever the later scripts say.
    stopped(runs.trainer, Trainer, tmp_path, 7)
    assert parablob.Store(tmp_path / "checkpoints").steps() == [2, 4, 6]
    with pytest.raises(FileExistsError, match="resume_from_checkpoint=True"):
        trained(runs.trainer, StoreTrainer, tmp_path)
    trained(runs.trainer, StoreTrainer, tmp_path, True)
    with pytest.warns(UserWarning, match="moved"):
        runs.trainer(StoreTrainer, tmp_path, max_steps=2).train()
    assert parablob.Store(tmp_path / "checkpoints").steps() == [2]
    assert parablob.Store(tmp_path / "checkpoints.1").steps()[-1] == 12


@pytest.mark.parametrize("first", ["stock", "smaller batches", "own loader"])
def test_no_sample_is_repeated_after_a_change_of_tool_or_of_batches(first, tmp_path):
    if first == "smaller batches" and transformers.__version__.startswith("4."):
        pytest.skip("the stock Trainer of transformers 4 resumes with the saved batch size")
    seen = []

    class Noting:
        def training_step(self, model, inputs, *rest):
            words = inputs["input_ids"].where(inputs["labels"] < 0, inputs["labels"])
            seen.extend(map(tuple, words.tolist()))
            return super().training_step(model, inputs, *rest)

        def get_train_dataloader(self):
            if first == "own loader":
                return torch.utils.data.DataLoader(self.train_dataset, 4, collate_fn=masking())
            return super().get_train_dataloader()

    def make(cls, folder, **settings):
        settings |= {"collator": masking(), "save_steps": 1, "max_steps": 5}
        return runs.trainer(type("Noted", (Noting, cls), {}), folder, **settings)

    stopped(make, transformers.Trainer if first == "stock" else Trainer, tmp_path, 2, None)
    smaller = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    later = functools.partial(make, **smaller) if first == "smaller batches" else make
    stopped(later, Trainer, tmp_path, 3)
    trained(later, Trainer, tmp_path, True)
    assert len(seen) == len(set(seen)) == 20


def test_a_finished_run_can_be_run_again_and_made_longer(tmp_path):
    for steps in (7, 7, 12):
        trainer = runs.trainer(StoreTrainer, tmp_path, max_steps=steps, save_strategy="epoch")
        assert trainer.train(True).global_step == steps
    best = BEST | {"save_strategy": "best", "metric_for_best_model": "loss"}
    for _ in range(2):
        runs.trainer(StoreTrainer, tmp_path / "best", greater_is_better=True, **best).train()
    assert parablob.Store(tmp_path / "best/checkpoints.1").steps()


def test_save_only_model_and_the_metrics_of_a_step(tmp_path):
    runs.trainer(StoreTrainer, tmp_path, max_steps=2, save_only_model=True, **BEST).train()
    [step] = parablob.Store(tmp_path / "checkpoints").history()
    assert "eval_loss" in step.metrics
    assert "optimizer" not in parablob.load(f"{tmp_path}/checkpoints@2")
    with pytest.warns(UserWarning, match="only the model"):
        runs.trainer(StoreTrainer, tmp_path, max_steps=4).train(True)


def test_a_failed_save_stops_the_run(tmp_path):
    class Spoil(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            os.rename(tmp_path / "checkpoints", tmp_path / "gone")
            (tmp_path / "checkpoints").touch()

    with pytest.raises(parablob.Error):
        runs.trainer(StoreTrainer, tmp_path, max_steps=2, callbacks=[Spoil()]).train()


def test_what_cannot_be_served_is_refused_at_the_start(tmp_path, monkeypatch):
    with pytest.raises(parablob.UnsupportedError, match="save_on_each_node"):
        runs.trainer(Trainer, tmp_path, save_on_each_node=True)
    split = runs.trainer(Trainer, tmp_path)
    split.model._tp_size = 2
    with pytest.raises(parablob.UnsupportedError, match="tensor parallelism"):
        split.train()
    monkeypatch.setattr(transformers.Trainer, "_load_rng_state", lambda self: None)
    with pytest.raises(parablob.UnsupportedError, match="_load_rng_state"):
        runs.trainer(Trainer, tmp_path)


def assert_alike(model, expected):
    words = torch.arange(3, 11)[None]
    assert torch.equal(model.eval()(words).logits, expected.eval()(words).logits)


EXPERTS = {"num_experts_per_tok": 1, "moe_intermediate_size": 8}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Llama", {}),
        ("GPTNeoX", {}),
        ("Mixtral", {"num_local_experts": 2} | EXPERTS),
        ("Qwen2Moe", {"num_experts": 2, "shared_expert_intermediate_size": 8} | EXPERTS),
    ],
)
def test_a_step_is_a_model(kind, settings, tmp_path):
    model = runs.language_model(kind, **settings)
    model.generation_config.max_new_tokens = 7
    runs.trainer(StoreTrainer, tmp_path, model, max_steps=2).train()
    step = f"{tmp_path}/checkpoints@latest"
    cli("convert", step, tmp_path / "whole", "--to", "transformers")
    cli("convert", step, tmp_path / "shards", "--to", "transformers", "--shard-size", "8KB")
    loads = [lambda cls, **named: from_pretrained(cls, step, **named)]
    for folder in (tmp_path / "whole", tmp_path / "shards"):
        loads.append(lambda cls, folder=folder, **named: cls.from_pretrained(folder, **named))
    for load in loads:
        loaded, found = load(AutoModelForCausalLM, output_loading_info=True)
        assert not any(found.values()) and loaded.generation_config.max_new_tokens == 7
        assert loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight
        assert_alike(loaded, model)
        assert load(transformers.AutoTokenizer)("w1 w2").input_ids == [4, 5]
    assert from_pretrained(type(model), step, dtype=torch.bfloat16).dtype == torch.bfloat16
    cli("convert", step, tmp_path / "half", "--to", "transformers", "--dtype", "bf16")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "half", dtype="auto").dtype.itemsize == 2
    assert "instead" in cli("convert", step, tmp_path / "shards", "--to", "transformers", status=2)


def test_a_step_with_an_adapter_has_no_base_and_opens_in_peft(tmp_path):
    runs.language_model().save_pretrained(tmp_path / "base")
    model = runs.with_lora(AutoModelForCausalLM.from_pretrained(tmp_path / "base"))
    runs.trainer(StoreTrainer, tmp_path, model, max_steps=2).train()
    step = f"{tmp_path}/checkpoints@latest"
    assert all("lora_" in name for name in parablob.open(step)["model"])
    cli("convert", step, tmp_path / "adapter", "--to", "transformers")
    base = runs.language_model()
    assert_alike(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), model)
    assert_alike(from_pretrained(AutoModelForCausalLM, step), model)
    assert_alike(from_pretrained(peft.AutoPeftModelForCausalLM, step), model)
    model.save_pretrained(tmp_path / "stock")
    ours, theirs = (tmp_path / name / "adapter_config.json" for name in ("adapter", "stock"))
    assert json.loads(ours.read_text()) == json.loads(theirs.read_text())


@pytest.mark.parametrize("name", ["../out", "/tmp/out", "a/../../out", "c:out", "..\\out", ""])
@pytest.mark.parametrize("part", ["files", "weights"])
def test_a_files_name_never_leaves_the_folder(name, part, tmp_path):
    contents = {"files": torch.zeros(1, dtype=torch.uint8), "weights": {}}[part]
    parablob.save({"files": {}, "weights": {}} | {part: {name: contents}}, tmp_path / "a.pblob")
    arguments = ("convert", tmp_path / "a.pblob", tmp_path / "folder", "--to", "transformers")
    assert "would leave" in cli(*arguments, status=2) and os.listdir(tmp_path) == ["a.pblob"]
    with pytest.raises(parablob.FormatError, match="would leave"):
        from_pretrained(AutoModelForCausalLM, tmp_path / "a.pblob")


def test_convert_takes_one_part(tmp_path):
    parablob.save({"model": {"w": torch.ones(1)}, "ema.w": torch.zeros(1)}, tmp_path / "a.pblob")
    for key, value in (("model", 1), ("ema", 0)):
        cli("convert", tmp_path / "a.pblob", tmp_path / "b.safetensors", "--key", key)
        assert parablob.load(tmp_path / "b.safetensors") == {"w": value}
    cli("convert", tmp_path / "a.pblob", tmp_path / "c.pblob", "--key", "other", status=2)
