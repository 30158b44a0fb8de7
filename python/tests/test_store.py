import pickle

import lightning
import parablob
import pytest
import torch
from support import assert_same, everything, python


def test_steps_are_saved_kept_and_resumed(tmp_path):
    store = parablob.Store(tmp_path / "run", keep_last=2, keep_best=("loss", "min", 1))
    assert store.load() is None
    for step, loss in enumerate([3, torch.tensor(1.0), 2, 2, 2]):
        store.save(step, everything(), metrics={"loss": loss})
    assert pickle.loads(pickle.dumps(store)).steps() == [1, 3, 4]
    assert_same(everything(), store.load(1))
    with pytest.raises(FileExistsError):
        store.save(4, 0)
    with pytest.raises(KeyError, match="no step 2"):
        store.load(2)
    max((tmp_path / "run").glob("step-*")).write_bytes(b"")
    with pytest.warns(UserWarning, match="step 4"):
        assert store.resume().step == 3


def test_a_background_save_has_the_values_of_its_call(tmp_path):
    store, weight = parablob.Store(tmp_path), torch.zeros(1 << 22)
    pending = []
    for step in range(5):
        pending.append(store.save_async(step, {"w": weight}))
        weight += 1
    assert [each.result().step for each in pending] == list(range(5))
    assert [store.load(step)["w"].unique().item() for step in range(5)] == list(range(5))
    with pytest.raises(parablob.ExistsError):
        store.save_async(0, None).result()
    store.save_async(0, None)
    with pytest.raises(parablob.ExistsError, match="background"):
        store.wait()


def test_a_save_in_flight_at_exit_is_finished(tmp_path):
    python(
        "-c",
        "import sys, numpy, parablob; s = parablob.Store(sys.argv[1]);"
        "s.save_async(1, numpy.ones(1 << 24))",
        tmp_path,
    )
    assert parablob.Store(tmp_path).steps() == [1]


class FromCheckpoints(torch.utils.data.Dataset):
    def __init__(self, store):
        self.store, self.file = store, store.open(0)

    def __len__(self):
        return 4

    def __getitem__(self, row):
        self.store.save_async(10 + row, row).result()
        return self.file.lazy("w")[row] + self.store.load(0)["w"][row]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_forked_workers_can_read_and_save_while_the_parent_saves(tmp_path):
    store, weight = parablob.Store(tmp_path), torch.randn(4, 1 << 20)
    store.save(0, {"w": weight})
    dataset = FromCheckpoints(store)
    pending = store.save_async(1, torch.randn(1 << 25))
    loader = torch.utils.data.DataLoader(
        dataset, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    assert torch.equal(torch.cat(list(loader)), 2 * weight)
    pending.result()
    assert store.steps() == [0, 1, 10, 11, 12, 13]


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


@pytest.mark.filterwarnings("ignore")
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
    assert parablob.open(kept).format == "pblob"
    model = parablob.lightning.load_from_checkpoint(Regression, tmp_path / "second.ckpt", rate=2)
    assert model.hparams.rate == 2
    assert_same(parablob.load(tmp_path / "second.ckpt")["state_dict"], model.state_dict())


def test_leaving_a_store_raises_the_failure_of_a_handle_that_is_still_held(tmp_path):
    with pytest.raises(FileExistsError), parablob.Store(tmp_path) as store:
        store.save(1, 0)
        held = store.save_async(1, 0)
    store.wait()
    assert held.done()


def test_an_address_that_a_path_object_has_folded_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in (parablob.Store, lambda path: parablob.save(0, path)):
        with pytest.raises(parablob.InvalidError, match="both slashes"):
            call(type(tmp_path)("s3://bucket/run"))
    assert not list(tmp_path.iterdir())
