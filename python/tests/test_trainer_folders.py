"""The Trainer's checkpoint-N folders, and the scripts that lean on them."""

import functools
import json
import os
import shutil
import signal
import warnings
from pathlib import Path
from types import SimpleNamespace

import parablob
import peft
import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub.utils import filter_repo_objects
from parablob.transformers import Trainer, TrainerMixin
from support import assert_same, cli
from transformers.trainer_utils import get_last_checkpoint

import runs
from runs import StoreTrainer, hook, steps, stopped, trained, weights

pytestmark = pytest.mark.filterwarnings("ignore")
short = functools.partial(runs.trainer, max_steps=6)
BEST = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return weights(trained(short, transformers.Trainer, tmp_path_factory.mktemp("stock")))


@pytest.fixture(scope="module")
def at_step_4(tmp_path_factory):
    stopped(short, Trainer, folder := tmp_path_factory.mktemp("ours"), 5, None)
    return folder


@pytest.fixture
def out(at_step_4, tmp_path):
    return Path(shutil.copytree(at_step_4, tmp_path / "out"))


def first_step(folder, resume, **settings):
    seen = []
    begin = hook(on_train_begin=lambda args, state, control, **_: seen.append(state.global_step))
    trainer = short(Trainer, folder, callbacks=[begin], **settings)
    trainer.train(resume)
    return seen[0], weights(trainer)


def test_a_step_has_the_stock_files_and_the_stock_trainer_resumes_from_it(out, expected, tmp_path):
    stock = trained(short, transformers.Trainer, tmp_path / "stock", str(out / "checkpoint-4"))
    assert_same(weights(stock), expected)
    ours, theirs = (
        set(os.listdir(out / "checkpoint-4")),
        os.listdir(tmp_path / "stock/checkpoint-6"),
    )
    assert ours == {*theirs, "parablob_resume.pblob"}
    assert sorted(os.listdir(out)) == ["checkpoint-2", "checkpoint-4"]
    assert transformers.pipeline("text-generation", str(out / "checkpoint-4"))(
        "w1", max_new_tokens=1
    )
    cli("verify", f"{out}@4")
    found = [
        parablob.transformers.from_pretrained(transformers.AutoModelForCausalLM, f"{out}@latest"),
        transformers.AutoModelForCausalLM.from_pretrained(out / "checkpoint-4"),
    ]
    assert_same(*(each.state_dict() for each in found))
    in_the_file = parablob.load(out / "checkpoint-4/model.safetensors")
    assert_same(dict(parablob.load(f"{out}@latest", key="model")), dict(in_the_file))


FILES = ["model.safetensors", "optimizer.pt", "scheduler.pt", "parablob_resume.pblob"]


@pytest.mark.parametrize(
    "harm",
    [f"flip {name}" for name in FILES]
    + ["cut optimizer.pt", "cut trainer_state.json", "zero model.safetensors"]
    + ["remove scheduler.pt", "remove model.safetensors", "remove config.json"],
)
def test_a_resume_passes_over_a_folder_that_is_not_whole_and_keeps_it(harm, out, expected):
    verb, name = harm.split()
    data = bytearray((path := out / "checkpoint-4" / name).read_bytes())
    if verb == "flip":
        saved = parablob.load(path)
        moment = (
            saved["state"][0]["exp_avg"].numpy().tobytes() if "state" in saved else b"last_epoch"
        )
        data[data.index(moment) if name.endswith(".pt") else len(data) - 900] ^= 2
    changed = {"flip": data, "cut": data[: len(data) // 2], "zero": bytes(len(data))}
    path.write_bytes(changed[verb]) if verb in changed else path.unlink()
    with pytest.warns(UserWarning, match="step 4 is passed over"):
        start, got = first_step(out, True if verb == "flip" else get_last_checkpoint(out))
    assert start == 2 and (out / "_set-aside.1/checkpoint-4").is_dir()
    assert_same(got, expected)


def test_damage_is_an_error_where_no_other_step_will_do(out):
    (out / "checkpoint-2/optimizer.pt").unlink()
    with pytest.raises(parablob.DamagedError, match="lacks optimizer"):
        first_step(out, str(out / "checkpoint-2"))
    (out / "checkpoint-4/scheduler.pt").unlink()
    (out / "checkpoint-4/parablob_resume.pblob").unlink()
    with pytest.raises(parablob.DamagedError, match="no step that is whole"):
        first_step(out, True)


def test_files_that_were_edited_on_purpose_are_taken(out):
    folder = out / "checkpoint-4"
    state = json.loads((folder / "trainer_state.json").read_text())
    (folder / "trainer_state.json").write_text(json.dumps(state | {"logging_steps": 3}))
    torch.save(torch.load(folder / "scheduler.pt") | {"base_lrs": [0, 0]}, folder / "scheduler.pt")
    assert first_step(out, True)[0] == 4


@pytest.mark.parametrize(
    ("form", "start"),
    [
        ("True", 4),
        (2, 2),
        ("2", 2),
        ("{}", 4),
        ("{}/checkpoint-2/", 2),
        ("{}@2", 2),
        ("{}@latest", 4),
    ],
)
def test_what_people_pass_to_resume_from(form, start, out, expected):
    # `save_state` leaves this in the output folder, which does not make that a step.
    shutil.copy(out / "checkpoint-2/trainer_state.json", out)
    found, got = first_step(out, form.format(out) if isinstance(form, str) else form)
    assert found == start and steps(out) == [2, 4, 6]
    assert (out / "_set-aside.1/checkpoint-4").is_dir() == (start == 2)
    assert_same(got, expected)


def test_a_name_that_is_no_step_is_an_error(out):
    with pytest.raises(parablob.Error, match="@STEP"):
        first_step(out, f"{out}/checkpoints@4")
    for name in (3, f"{out}/checkpoint-3", f"{out}/elsewhere"):
        with pytest.raises(parablob.Error):
            first_step(out, name)
    assert steps(out) == [2, 4]


def test_two_runs_never_mix_in_one_folder(out, tmp_path):
    with pytest.raises(FileExistsError, match="resume_from_checkpoint=True"):
        first_step(out, None)
    first_step(out, None, save_strategy="no")
    first_step(out, True)
    with pytest.warns(UserWarning, match="moved"):
        first_step(out, None, max_steps=2)
    assert (steps(out), steps(out / "_set-aside.1")) == ([2], [2, 4, 6])
    other = shutil.copytree(out / "_set-aside.1/checkpoint-4", tmp_path / "checkpoint-4")
    first_step(out, other)
    assert (steps(out), steps(out / "_set-aside.2")) == ([6], [2])


def test_what_a_killed_process_left_is_mended(out):
    os.rename(out / "checkpoint-4", out / "_replaced-4")
    shutil.copytree(out / "checkpoint-2", out / "_saving-0/checkpoint-6")
    assert first_step(out, True)[0] == 4
    assert sorted(os.listdir(out)) == ["checkpoint-2", "checkpoint-4", "checkpoint-6"]


def test_the_last_finite_step_outlasts_the_limit(tmp_path):
    def spoil(args, state, control, model, **_):
        if state.global_step == 3:
            model.lm_head.weight.data[0, 0] = torch.nan

    with pytest.warns(UserWarning, match="step 2 is kept"):
        runs.trainer(
            Trainer, tmp_path, callbacks=[hook(on_step_end=spoil)], save_total_limit=1
        ).train()
    assert steps(tmp_path) == [2, 12]


def test_the_best_step_is_named_by_its_place_even_after_a_move(tmp_path):
    make = functools.partial(short, metric_for_best_model="loss", greater_is_better=True, **BEST)
    stopped(make, Trainer, tmp_path / "a", 3)
    state = json.loads((tmp_path / "a/checkpoint-2/trainer_state.json").read_text())
    assert state["best_model_checkpoint"] == str(tmp_path / "a/checkpoint-2")
    os.rename(tmp_path / "a", tmp_path / "b")
    ours = trained(functools.partial(make, save_total_limit=1), Trainer, tmp_path / "b", True)
    stock = trained(make, transformers.Trainer, tmp_path / "stock")
    best = stock.state.best_global_step
    assert ours.state.best_model_checkpoint == str(tmp_path / f"b/checkpoint-{best}")
    assert steps(tmp_path / "b") == sorted({best, 6})
    assert_same(weights(ours), weights(stock))


def test_callbacks_find_the_folder_and_what_they_add_stays(tmp_path):
    def before(args, state, control, **_):
        if control.should_save:
            (folder := tmp_path / f"checkpoint-{state.global_step}/notes").mkdir(parents=True)
            (folder / "before.txt").touch()

    def after(args, state, control, model, **_):
        folder = tmp_path / f"checkpoint-{state.global_step}"
        saved = safetensors.torch.load_file(folder / "model.safetensors")
        assert saved["model.norm.weight"].equal(model.model.norm.weight)
        (folder / "notes/after.txt").touch()

    with pytest.warns(UserWarning, match="Hook.on_save") as said:
        short(
            Trainer,
            tmp_path,
            callbacks=[hook(on_step_end=before, on_save=after)],
            save_total_limit=1,
        ).train()
    assert sum(getattr(each.message, "kind", "") == "Wait" for each in said) == 1
    assert sorted(tmp_path.rglob("*.txt")) == [
        tmp_path / f"checkpoint-6/notes/{name}.txt" for name in ("after", "before")
    ]


def test_with_no_overrides_nothing_waits_or_warns(tmp_path):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        stopped(short, Trainer, tmp_path, 3, None)
        trained(short, Trainer, tmp_path, True)
    assert not [each.message for each in said if hasattr(each.message, "kind")]


@pytest.mark.parametrize("method", ["_save", "save_model", "_save_checkpoint"])
def test_overrides_run_and_what_they_write_is_part_of_the_step(method, tmp_path):
    class Averaging(transformers.Trainer):
        average = torch.zeros(16)

        def training_step(self, model, *rest):
            self.average = self.average.lerp(model.model.norm.weight.detach(), 0.1)
            return super().training_step(model, *rest)

        def _load_from_checkpoint(self, folder, model=None):
            super()._load_from_checkpoint(folder, model)
            self.average = torch.load(Path(folder, "average.pt"))

    def save_more(self, first, *rest, **named):
        getattr(super(Averaging, self), method)(first, *rest, **named)
        in_place = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        folder = in_place if method == "_save_checkpoint" else Path(first)
        assert safetensors.torch.load_file(folder / "model.safetensors")
        torch.save(self.average, folder / "average.pt")

    setattr(Averaging, method, save_more)
    ours = type("Ours", (TrainerMixin, Averaging), {})
    whole = trained(short, Averaging, tmp_path / "stock")
    stopped(short, ours, tmp_path / "ours", 5)
    if method != "_save_checkpoint":
        (tmp_path / "ours/checkpoint-4/average.pt").unlink()
    assert_same(trained(short, ours, tmp_path / "ours", True).average, whole.average)
    ours.store_options = {}
    with pytest.raises(parablob.UnsupportedError, match="Averaging"):
        trained(short, ours, tmp_path / "store")


def experts():
    sizes = {"num_local_experts": 2, "num_experts_per_tok": 1}
    return runs.language_model("Mixtral", **sizes)


def with_ignored_weights():
    model = runs.language_model()
    model._keys_to_ignore_on_save = ["model.norm.weight"]
    return model


def with_prompt_encoder():
    config = peft.PromptEncoderConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=4
    )
    return peft.get_peft_model(runs.language_model(), config)


def with_two_adapters():
    model = runs.with_lora(runs.language_model())
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["v_proj"]))
    model.base_model.set_adapter(["default", "other"])
    return model


@pytest.mark.parametrize(
    ("build", "first"),
    [
        (each, Trainer)
        for each in (experts, with_ignored_weights, with_prompt_encoder, with_two_adapters)
    ]
    + [(experts, transformers.Trainer), (with_two_adapters, transformers.Trainer)],
)
def test_a_resume_restores_what_the_weights_file_lacks_or_rearranges(build, first, tmp_path):
    def make(cls, folder):
        return short(cls, folder, build())

    whole = trained(make, transformers.Trainer, tmp_path / "stock")
    stopped(make, first, tmp_path / "ours", 5, None)
    assert_same(weights(trained(make, Trainer, tmp_path / "ours", True)), weights(whole))


@pytest.mark.parametrize("cls", [Trainer, StoreTrainer])
def test_an_adapters_step_holds_what_the_base_and_the_script_would_not_give(cls, tmp_path):
    if transformers.__version__.startswith("4."):
        pytest.skip("transformers 4 does not mark the weights that it has loaded")
    runs.language_model().save_pretrained(tmp_path / "base")

    def thaw(args, state, control, model, **_):
        if state.global_step == 1:
            model.base_model.model.model.norm.weight.add_(1)

    def make(cls, folder, seed=0):
        torch.manual_seed(seed)
        model = transformers.AutoModelForTokenClassification.from_pretrained(
            tmp_path / "base", num_labels=runs.WORDS
        )
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
        return short(cls, folder, model, callbacks=[hook(on_step_end=thaw)], label_names=["labels"])

    whole = trained(make, transformers.Trainer, tmp_path / "stock")
    stopped(make, cls, tmp_path / "ours", 3)
    stopped(functools.partial(make, seed=1), cls, tmp_path / "ours", 5)
    ours = trained(functools.partial(make, seed=2), cls, tmp_path / "ours", True)
    assert_same(weights(ours), weights(whole))
    saved = (
        f"{tmp_path}/ours@6"
        if cls.store_options == {}
        else tmp_path / "ours/checkpoint-6/parablob_resume.pblob"
    )
    assert not any("mlp" in name for name in parablob.open(saved)["model"])


@pytest.mark.parametrize("cls", [Trainer, StoreTrainer])
def test_a_model_in_another_float_type_resumes_as_under_the_stock_trainer(cls, tmp_path):
    def in_bf16(cls, folder):
        return short(cls, folder, runs.language_model().bfloat16())

    found = []
    for name, each in (("stock", transformers.Trainer), ("ours", cls)):
        stopped(short, each, tmp_path / name, 5, None)
        found.append(weights(trained(in_bf16, each, tmp_path / name, True)))
    assert_same(*found)


def test_a_model_that_has_more_to_train_than_the_step_is_refused(out):
    model = runs.language_model()
    model.extra = torch.nn.Parameter(torch.ones(1))
    with pytest.raises(parablob.MismatchError, match="extra"):
        short(Trainer, out, model).train(True)


@pytest.fixture
def hub(monkeypatch):
    """Each upload's place in the repository, and the files that were there to be sent."""
    uploads = []

    def upload_folder(folder_path, ignore_patterns=None, path_in_repo="", **_):
        files = (each for each in Path(folder_path).rglob("*") if each.is_file())
        names = [each.relative_to(folder_path).as_posix() for each in files]
        uploads.append(
            (path_in_repo, set(filter_repo_objects(names, ignore_patterns=ignore_patterns)))
        )
        return SimpleNamespace(done=lambda: True)

    client = SimpleNamespace(upload_folder=upload_folder)
    if hasattr(transformers.trainer, "hf_api"):
        monkeypatch.setattr(transformers.trainer, "hf_api", lambda: client)
    else:
        monkeypatch.setattr(transformers.trainer, "upload_folder", upload_folder)

    def init_hf_repo(self, **_):
        self.hub_model_id, self.push_in_progress = "someone/model", None

    monkeypatch.setattr(transformers.Trainer, "init_hf_repo", init_hf_repo)
    monkeypatch.setattr(transformers.Trainer, "create_model_card", lambda *_, **__: None)
    return uploads


@pytest.mark.parametrize(
    ("strategy", "places"),
    [
        ("end", [""]),
        ("every_save", ["", "", ""]),
        ("checkpoint", ["", "last-checkpoint", "", "last-checkpoint", ""]),
        ("all_checkpoints", ["", "checkpoint-2", "", "checkpoint-4", ""]),
    ],
)
def test_every_hub_strategy_sends_whole_files_and_nothing_private(strategy, places, hub, tmp_path):
    trained(short, Trainer, tmp_path)
    parablob.Store(tmp_path / "ema[1]").save(1, {"w": torch.ones(1)})
    trainer = short(Trainer, tmp_path, max_steps=4, push_to_hub=True, hub_strategy=strategy)
    trainer.train()
    trainer.push_to_hub()
    assert [place for place, _ in hub] == places
    for place, names in hub:
        assert "model.safetensors" in names and ("optimizer.pt" in names) == bool(place)
        assert not any("/" in name for name in names)


def test_a_push_has_no_store_and_no_run_that_was_moved_aside(hub, tmp_path):
    with pytest.raises(parablob.UnsupportedError, match="hub_strategy"):
        short(StoreTrainer, tmp_path, push_to_hub=True).train()
    for _ in range(2):
        trainer = short(StoreTrainer, tmp_path, max_steps=2, push_to_hub=True, hub_strategy="end")
        trainer.train()
    trainer.push_to_hub()
    [(_, names)] = hub
    assert (tmp_path / "checkpoints.1").is_dir() and not any("/" in name for name in names)


def with_running_statistics():
    model = runs.language_model()
    model.model.norm = torch.nn.BatchNorm1d(8)
    return model


@pytest.mark.parametrize(
    ("moment", "cls", "build", "saved"),
    [
        ("on_optimizer_step", Trainer, runs.language_model, 4),
        ("on_step_begin", Trainer, runs.language_model, 3),
        ("on_step_begin", StoreTrainer, runs.language_model, 3),
        ("on_step_begin", Trainer, with_running_statistics, 4),
        ("on_step_end", Trainer, runs.language_model, 3),
    ],
)
def test_a_preempted_run_loses_no_batch_and_is_not_finished(moment, cls, build, saved, tmp_path):
    if not hasattr(transformers.TrainingArguments, "enable_jit_checkpoint"):
        pytest.skip("this transformers has no enable_jit_checkpoint")

    def make(cls, folder, **more):
        collator = transformers.DataCollatorForLanguageModeling(
            runs.tokenizer(), mlm_probability=0.5
        )
        more |= BEST | {"eval_steps": 5 - (moment == "on_optimizer_step"), "save_total_limit": 1}
        return short(cls, folder, build(), collator=collator, save_steps=more["eval_steps"], **more)

    def give_notice(args, state, control, **_):
        listener.jit_manager.is_checkpoint_requested |= state.global_step == 3

    whole = trained(make, transformers.Trainer, tmp_path / "stock")
    handler = signal.getsignal(signal.SIGTERM)
    try:
        trainer = make(cls, tmp_path / "ours", enable_jit_checkpoint=True)
        [listener] = (
            each for each in trainer.callback_handler.callbacks if hasattr(each, "jit_manager")
        )
        trainer.add_callback(hook(**{moment: give_notice}))
        trainer.train()
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert steps(tmp_path / "ours") == [saved]
    with pytest.raises(FileExistsError):
        trained(make, cls, tmp_path / "ours")
    assert_same(weights(trained(make, cls, tmp_path / "ours", True)), weights(whole))


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_a_run_that_a_callback_stops_in_mid_epoch_goes_on_exactly(strategy, tmp_path):
    def wall_time(args, state, control, **_):
        if state.global_step == 3:
            control.should_save = control.should_training_stop = True

    plateau = {"factor": 0.5, "patience": 0, "threshold": 0.9}
    make = functools.partial(
        runs.trainer,
        eval_strategy="epoch",
        save_strategy=strategy,
        lr_scheduler_type="reduce_lr_on_plateau",
        lr_scheduler_kwargs=plateau,
    )
    whole = trained(make, transformers.Trainer, tmp_path / "stock")
    make(Trainer, tmp_path / "ours", callbacks=[hook(on_step_end=wall_time)]).train()
    with pytest.raises(FileExistsError):
        trained(make, Trainer, tmp_path / "ours")
    assert_same(weights(trained(make, Trainer, tmp_path / "ours", True)), weights(whole))


def test_a_checkpoint_can_be_saved_after_training(tmp_path):
    trainer = trained(functools.partial(short, save_strategy="no"), Trainer, tmp_path)
    trainer._save_checkpoint(trainer.model, None)
    assert steps(tmp_path) == [6] and first_step(tmp_path, True)[0] == 6


def test_a_stop_between_the_batches_of_one_step_loses_none_of_them(tmp_path):
    def stop(args, state, control, **_):
        control.should_training_stop |= state.global_step == 1

    make = functools.partial(short, save_strategy="epoch", gradient_accumulation_steps=2)
    whole = trained(make, transformers.Trainer, tmp_path / "stock")
    make(Trainer, tmp_path / "ours", callbacks=[hook(on_step_begin=stop)]).train()
    assert steps(tmp_path / "ours") == [1]
    assert_same(weights(trained(make, Trainer, tmp_path / "ours", True)), weights(whole))


class Weighted:
    def _get_train_sampler(self, *_):
        return torch.utils.data.WeightedRandomSampler([1.0] * 20, 20)


class RarelyDrawing:
    def get_train_dataloader(self):
        def collate(rows):
            if rows[0]["input_ids"] in odd_rows:
                rows = [rows[at] for at in torch.randint(len(rows), [len(rows)])]
            return transformers.default_data_collator(rows)

        odd_rows = [row["input_ids"] for row in self.train_dataset[1:]]
        self.data_collator = collate
        return super().get_train_dataloader()


@pytest.mark.parametrize("habit", [Weighted, RarelyDrawing])
def test_data_that_draws_where_a_probe_does_not_look_resumes_exactly(habit, tmp_path):
    def make(cls, folder):
        return runs.trainer(type("WithHabit", (habit, cls), {}), folder, max_steps=10)

    whole = trained(make, transformers.Trainer, tmp_path / "stock")
    stopped(make, Trainer, tmp_path / "ours", 7)
    assert_same(weights(trained(make, Trainer, tmp_path / "ours", True)), weights(whole))


def test_an_output_folder_may_be_named_through_its_parent(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    short(Trainer, "../out", max_steps=2).train()
    assert b"parablob" in (tmp_path / "out/checkpoint-2/model.safetensors").read_bytes()[:200]


def test_a_run_whose_epochs_were_cut_short_is_finished(tmp_path):
    def cut(args, state, control, **_):
        control.should_epoch_stop = True

    for _ in range(2):
        short(Trainer, tmp_path, callbacks=[hook(on_step_end=cut)]).train()
    assert steps(tmp_path / "_set-aside.1") == [2]


def test_the_best_step_is_verified_even_if_other_code_loads_it(tmp_path):
    class Loading(transformers.Trainer):
        def _load_best_model(self):
            raise AssertionError("the damaged weights would be loaded")

    def spoil(args, state, control, **_):
        path = tmp_path / "checkpoint-2/model.safetensors"
        path.write_bytes(path.read_bytes()[:-4] + b"\1" * 4)

    ours = type("Ours", (TrainerMixin, Loading), {})
    with pytest.raises(parablob.DamagedError):
        short(ours, tmp_path, max_steps=2, callbacks=[hook(on_save=spoil)], **BEST).train()


@pytest.mark.parametrize("cls", [Trainer, StoreTrainer])
def test_a_parameter_of_the_loss_is_restored(cls, tmp_path):
    def make(cls, folder):
        model, scale = runs.language_model(), torch.nn.Parameter(torch.ones(()))

        class Scaling(cls):
            def compute_loss(self, *arguments, **named):
                scale.grad = None
                return super().compute_loss(*arguments, **named) * scale

        trainer = short(Scaling, folder, model)
        trainer.optimizer = torch.optim.SGD([*model.parameters(), scale], 0.1)
        return trainer

    whole = trained(make, transformers.Trainer, tmp_path / "stock")
    stopped(make, cls, tmp_path / "ours", 5)
    assert_same(weights(trained(make, cls, tmp_path / "ours", True)), weights(whole))


@pytest.mark.slow
@pytest.mark.parametrize("cls", [Trainer, StoreTrainer])
def test_a_search_for_the_batch_size_leaves_the_steps_of_its_failed_try(cls, tmp_path):
    def run(cls, folder):
        def run_out_of_memory(args, state, control, **_):
            if state.global_step == 5 and state.train_batch_size == 4:
                raise RuntimeError("CUDA out of memory.")

        callbacks = [hook(on_step_begin=run_out_of_memory)]
        trainer = short(cls, folder, callbacks=callbacks, auto_find_batch_size=True)
        trainer.train()
        assert trainer.state.train_batch_size < 4
        return weights(trainer)

    expected = run(transformers.Trainer, tmp_path / "stock")
    assert_same(run(cls, tmp_path / "ours"), expected)
    assert steps(tmp_path / "ours") == [2, 4, 6]
    for step in (2, 4, 6):
        ours = parablob.transformers.from_pretrained(
            transformers.AutoModelForCausalLM, f"{tmp_path}/ours@{step}"
        )
        stock = type(ours).from_pretrained(tmp_path / f"stock/checkpoint-{step}")
        assert_same(ours.state_dict(), stock.state_dict())
    if cls is Trainer:
        assert steps(tmp_path / "ours/_set-aside.1") == [2, 4]
