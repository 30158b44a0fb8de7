import pickle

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
    with pytest.raises(FileExistsError):
        store.save(4, 0)
    assert_same(everything(), store.load(1))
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
