"""Lightning runs that stop at each step in turn, compared with the run that never stopped."""

import functools

import lightning
import parablob
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, GradientAccumulationScheduler
from lightning.pytorch.utilities import CombinedLoader
from support import assert_same, python
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}
QUIET |= {"enable_model_summary": False}


class Stop(Exception):
    pass


class Rows(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, at):
        return torch.full((4,), at / 10) + torch.randn(4) / 10


class Stream(IterableDataset):
    def __iter__(self):
        return (Rows()[at] for at in torch.randperm(10).tolist())


def plateau(interval, monitor):
    def schedule(module, optimizer):
        inner = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.8, patience=0, threshold=0.3)
        return {"scheduler": inner, "interval": interval, "monitor": monitor, "strict": False}

    return schedule


def one_cycle(module, optimizer):
    inner = lr_scheduler.OneCycleLR(optimizer, 0.05, module.trainer.estimated_stepping_batches)
    return {"scheduler": inner, "interval": "step"}


def by_epoch(module, optimizer):
    return lr_scheduler.ExponentialLR(optimizer, 0.5)


class Module(lightning.LightningModule):
    def __init__(self, loader, schedule, stop):
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
        )
        self.train_dataloader, self.schedule, self.stop, self.seen = loader, schedule, stop, []

    def val_dataloader(self):
        return DataLoader(Rows(), 5)

    def training_step(self, batch):
        self.stop(self)
        rate = self.trainer.optimizers[0].param_groups[0]["lr"]
        self.seen.append((self.current_epoch, self.global_step, batch.sum().item(), rate))
        self.log("train", loss := self.net(batch).square().mean(), on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val", self.net(batch).square().mean())

    def on_train_epoch_end(self):
        self.seen.append(float(self.trainer.callback_metrics["train_epoch"]))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.02)
        return {"optimizer": optimizer, "lr_scheduler": self.schedule(self, optimizer)}


def shuffled(**more):
    return DataLoader(Rows(), 2, shuffle=True, **more)


def with_own_generator():
    return shuffled(generator=torch.Generator().manual_seed(1))


def with_seeded_epochs():
    return DataLoader(Rows(), 2, sampler=torch.utils.data.DistributedSampler(Rows(), 1, 0))


SETTINGS = {
    "by epoch": {},
    "plateau on validation": {"schedule": plateau("epoch", "val"), "check_val_every_n_epoch": 2},
    "plateau on training": {"schedule": plateau("epoch", "train_epoch")},
    "plateau by step": {"schedule": plateau("step", "val"), "val_check_interval": 2},
    "one cycle": {"schedule": one_cycle},
    "accumulating": {"schedule": one_cycle, "accumulate_grad_batches": 2},
    "limited": {"limit_train_batches": 3, "loader": with_seeded_epochs},
    "max_steps": {"max_epochs": -1, "max_steps": 12, "loader": with_seeded_epochs},
    "stream": {"loader": lambda: DataLoader(Stream(), 2)},
    "own generator": {"loader": with_own_generator},
    "growing accumulation": {"more": lambda: [GradientAccumulationScheduler({1: 2})]},
    "reloading": {"reload_dataloaders_every_n_epochs": 1},
    "workers": {"loader": functools.partial(shuffled, num_workers=1), "max_epochs": 2},
}


def fit(folder, every, stop=lambda module: None, loader=shuffled, schedule=by_epoch, **settings):
    torch.manual_seed(0)
    more = settings.pop("more", list)()
    make = (lambda: parablob.Resumable(loader())) if every else loader
    module = Module(make, schedule, stop)
    savers = (
        [parablob.lightning.StoreCheckpoint(folder, every_n_train_steps=every, keep_last=1)]
        if folder
        else []
    )
    settings = {"max_epochs": 3, "enable_checkpointing": bool(savers)} | QUIET | settings
    lightning.Trainer(callbacks=more + savers, **settings).fit(
        module, ckpt_path=savers[0].resume_path() if savers else None
    )
    return module


def crash_at(step, module):
    if module.global_step == step:
        raise Stop


def ask_to_stop_after(step, module):
    module.trainer.should_stop |= module.global_step == step - 1


@pytest.mark.parametrize("how", ["crash", "crash, saving by epoch", "should_stop"])
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name == "workers")) for name in SETTINGS],
)
def test_a_run_that_stops_at_every_step_sees_the_same_batches_and_rates(name, how, tmp_path):
    every, settings = None if "epoch" in how else 1, SETTINGS[name]
    whole = fit(None, every, **settings)
    for step in range(1, whole.global_step, 1 if every else 2):
        if how == "should_stop":
            fit(tmp_path, every, functools.partial(ask_to_stop_after, step), **settings)
            continue
        with pytest.raises(Stop):
            fit(tmp_path, every, functools.partial(crash_at, step), **settings)
    resumed = fit(tmp_path, every, **settings)
    assert 0 < len(resumed.seen) < 8 and resumed.seen == whole.seen[-len(resumed.seen) :]
    assert_same(resumed.state_dict(), whole.state_dict())


def test_a_run_that_early_stopping_ended_trains_no_more(tmp_path):
    patient = {"more": lambda: [EarlyStopping("val", min_delta=9, patience=1)], "max_epochs": 9}
    assert fit(tmp_path, None, **patient).global_step == 10
    assert fit(tmp_path, None, **patient).seen == []


def test_a_shorter_loader_that_has_run_out_stays_so(tmp_path):
    class Pairs(Module):
        def training_step(self, batch):
            return super().training_step(torch.cat([each for each in batch if each is not None]))

    def run(folder, stop=lambda module: None):
        torch.manual_seed(0)
        loaders = [parablob.Resumable(DataLoader(Rows(), size)) for size in (5, 2)]
        module = Pairs(lambda: CombinedLoader(loaders, "max_size"), by_epoch, stop)
        saver = parablob.lightning.StoreCheckpoint(folder, every_n_train_steps=1)
        trainer = lightning.Trainer(max_epochs=2, callbacks=[saver], **QUIET)
        trainer.fit(module, ckpt_path=saver.resume_path())
        return module.state_dict()

    with pytest.raises(Stop):
        run(tmp_path / "a", functools.partial(crash_at, 4))
    assert_same(run(tmp_path / "a"), run(tmp_path / "b"))


def test_what_cannot_be_exact_is_said_before_training(tmp_path):
    loader = functools.partial(shuffled, num_workers=1, persistent_workers=True)
    with pytest.warns(UserWarning, match="persistent"), pytest.raises(Stop):
        fit(tmp_path, None, functools.partial(crash_at, 0), loader)


SPAWNING = """
import sys, lightning, parablob.lightning, torch
from lightning.pytorch.demos.boring_classes import BoringModel

if __name__ == "__main__":
    model, saver = BoringModel(), parablob.lightning.StoreCheckpoint(sys.argv[1])
    lightning.Trainer(accelerator="cpu", devices=2, strategy=sys.argv[2], max_epochs=1,
        logger=False, limit_train_batches=2, callbacks=[saver]).fit(model)
    saved = parablob.load(saver.best_model_path)["state_dict"]
    assert saved["layer.weight"].equal(model.layer.weight)
"""


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_notebook"])
def test_fit_returns_under_a_strategy_that_starts_its_own_ranks(strategy, tmp_path):
    (tmp_path / "script.py").write_text(SPAWNING)
    python(tmp_path / "script.py", tmp_path / "run", strategy)
