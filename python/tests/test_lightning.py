import lightning
import parablob
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.cli import LightningCLI
from support import assert_same

import runs

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}


class Regression(lightning.LightningModule):
    def __init__(self, rate=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, index):
        loss = (self.layer(batch) - batch.sum(1, keepdim=True)).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.rate)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [3])]


@pytest.mark.parametrize("first_uses_plugin", [True, False])
def test_a_lightning_trainer_saves_and_resumes(tmp_path, first_uses_plugin):
    def fit(name, epochs, resume=None, uses_plugin=True):
        torch.manual_seed(0)
        model, data = Regression(), torch.utils.data.DataLoader(torch.randn(32, 4), batch_size=8)
        saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path / name, monitor="loss")
        plugins = [parablob.lightning.CheckpointIO()] if uses_plugin else []
        trainer = lightning.Trainer(
            max_epochs=epochs,
            accelerator="cpu",
            plugins=plugins,
            callbacks=[saver],
            logger=False,
            enable_progress_bar=False,
        )
        trainer.fit(model, data, ckpt_path=resume)
        trainer.save_checkpoint(tmp_path / f"{name}.ckpt")
        return model.state_dict()

    fit("first", 2, uses_plugin=first_uses_plugin)
    assert_same(fit("unbroken", 5), fit("second", 5, tmp_path / "first.ckpt"))
    [kept] = (tmp_path / "unbroken").iterdir()
    assert Regression.load_from_checkpoint(kept).hparams.rate == 0.1
    model = parablob.lightning.load_from_checkpoint(Regression, tmp_path / "second.ckpt", rate=2)
    assert model.hparams.rate == 2
    assert_same(parablob.load(tmp_path / "second.ckpt")["state_dict"], model.state_dict())


class Stop(Exception):
    pass


@pytest.mark.parametrize("kind", ["lightning", "pytorch_lightning", "lightning-epochs"])
def test_the_callback_resumes_exactly_and_keeps_few_steps(kind, tmp_path):
    expected = runs.lit(kind, str(tmp_path / "stock"), False, lambda _: None)
    for stop in (3, 5, 7, 8):

        def after_step(step, stop=stop):
            if step == stop:
                raise Stop

        with pytest.raises(Stop):
            runs.lit(kind, str(tmp_path), True, after_step)
    seen = []
    assert_same(
        runs.lit(kind, str(tmp_path), True, seen.append).state_dict(), expected.state_dict()
    )
    steps = parablob.Store(tmp_path / "checkpoints").steps()
    assert seen[0] == 8 and steps[-1] == 12 and len(steps) <= 3


def test_the_callback_refuses_what_would_not_be_exact(tmp_path):
    def fit(**settings):
        saver = parablob.lightning.StoreCheckpoint(tmp_path, **settings)
        data = torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=4)
        lightning.Trainer(max_epochs=1, callbacks=[saver], **QUIET).fit(Regression(), data)

    with pytest.raises(parablob.UnsupportedError, match="Resumable"):
        fit(every_n_train_steps=1)
    fit()
    with pytest.raises(FileExistsError, match="resume_path"):
        fit()
    assert parablob.lightning.load_from_checkpoint(Regression, f"{tmp_path}@2").hparams.rate == 0.1


def test_the_plugin_serves_fabric_and_the_older_package(tmp_path):
    plugins, path = [parablob.lightning.CheckpointIO()], tmp_path / "a.ckpt"
    assert pytorch_lightning.Trainer(plugins=plugins, **QUIET).strategy.checkpoint_io is plugins[0]
    fabric = lightning.Fabric(accelerator="cpu", plugins=plugins)
    saved, other = (fabric.setup(torch.nn.Linear(2, 2)) for _ in range(2))
    fabric.save(path, {"model": saved, "step": 3})
    state = {"model": other, "step": 0}
    fabric.load(path, state)
    assert state["step"] == 3 and torch.load(path)["step"] == 3
    assert_same(saved.state_dict(), other.state_dict())


class WithData(Regression):
    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(8, 4), batch_size=4)


class CLI(LightningCLI):
    def _parse_ckpt_path(self): ...


def test_the_command_line_resumes_from_a_step_or_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train"])

    def fit(cls, epochs, *arguments):
        saver = parablob.lightning.StoreCheckpoint(tmp_path / "run")
        return cls(
            WithData,
            args=["fit", f"--trainer.max_epochs={epochs}", *arguments],
            trainer_defaults=QUIET | {"callbacks": [saver]},
            save_config_callback=None,
        ).trainer

    fit(LightningCLI, 1)
    fit(LightningCLI, 2, f"--ckpt_path={tmp_path}/run@latest").save_checkpoint(tmp_path / "a.ckpt")
    fit(LightningCLI, 3, f"--ckpt_path={tmp_path}/a.ckpt")
    # Release 1.1 wrote our own format under such a name.
    parablob.save(parablob.load(f"{tmp_path}/run@6"), tmp_path / "b.ckpt", format="pblob")
    fit(CLI, 4, f"--ckpt_path={tmp_path}/b.ckpt")
    assert parablob.Store(tmp_path / "run").steps() == [2, 4, 6, 8]


class Validated(WithData):
    val_dataloader = test_dataloader = WithData.train_dataloader

    def validation_step(self, batch):
        self.log("val", self.global_step)

    def test_step(self, batch):
        self.log("weight", self.layer.weight[0, 0])


def test_a_step_has_only_the_figures_that_it_earned(tmp_path):
    def trainer(**settings):
        saver = parablob.lightning.StoreCheckpoint(tmp_path, monitor="val", keep_last=9)
        return lightning.Trainer(max_epochs=5, callbacks=[saver], **QUIET, **settings)

    with pytest.raises(parablob.UnsupportedError, match="val_check_interval"):
        trainer(val_check_interval=1).fit(Validated())
    run = trainer(check_val_every_n_epoch=2)
    run.fit(Validated())
    figures = [step.metrics.get("val") for step in parablob.Store(tmp_path).history()]
    assert figures == [None, 4, None, 8, None]
    best = parablob.load(f"{tmp_path}@4")["state_dict"]["layer.weight"][0, 0]
    assert run.test(ckpt_path="best") == [{"weight": pytest.approx(best.item())}]


def test_a_fit_from_an_earlier_step_sets_the_later_ones_aside(tmp_path):
    def fit(epochs, resume=None):
        saver = parablob.lightning.StoreCheckpoint(tmp_path)
        trainer = lightning.Trainer(max_epochs=epochs, callbacks=[saver], **QUIET)
        trainer.fit(WithData(), ckpt_path=resume)
        return saver

    fit(4)
    with pytest.warns(UserWarning, match="set aside"):
        saver = fit(2, f"{tmp_path}@2")
    history = {each.step: each.set_aside for each in saver.store.history()}
    assert history == {2: False, 4: False, 6: True, 8: True}
    assert saver.resume_path() == f"{tmp_path}@4"
