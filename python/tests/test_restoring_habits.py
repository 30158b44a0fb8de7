"""Objects that save copies of themselves, or load in ways of their own."""

import collections
import copy
import random

import numpy as np
import parablob
import pytest
import torch
from torch import nn


@pytest.fixture
def resume(tmp_path):
    def through_a_store(saved, live, **choices):
        store = parablob.Store(tmp_path)
        store.save(1, saved, replace=True)
        store.resume_into(live, **choices)
        return live

    return through_a_store


@parablob.register
class Buffer:
    def __init__(self, items):
        self.items = collections.deque(items)

    def __getstate__(self):
        return {"items": list(self.items)}

    def __setstate__(self, state):
        self.items = collections.deque(state["items"])


class Words:
    def __init__(self, items):
        self.items = list(items)


class Tagging(list):
    def __init__(self, items):
        super().__init__(items)
        self.tags = {}

    items = property(list)


parablob.register(Words, "words", lambda it: [np.array(it.items)], lambda it: Words(it[0].tolist()))


@pytest.mark.parametrize("cls", [Buffer, Words, Tagging])
def test_an_object_that_saves_a_copy_of_its_contents_is_restored(cls, resume):
    resume({"it": cls([1, 2])}, {"it": (live := cls([0, 0]))})
    assert list(live.items) == [1, 2]


class Counter:
    def __init__(self, start):
        self.counts, self.generator = torch.full((3,), start), random.Random(start)

    def state_dict(self):
        return {"counts": self.counts, "generator": self.generator}

    def load_state_dict(self, state):
        self.counts.zero_().add_(state["counts"])
        self.generator.seed(0)
        self.generator.setstate(state["generator"].getstate())


def test_a_loader_may_clear_its_own_state_before_it_copies(resume):
    live = resume(Counter(5), Counter(1))
    assert live.counts.tolist() == [5] * 3 and live.generator.random() == random.Random(5).random()


class Keeper:
    def __init__(self, model):
        self.weights = model.state_dict()

    def state_dict(self):
        return {"weights": self.weights}

    def load_state_dict(self, state):
        self.weights = state["weights"]


def test_a_state_that_shows_a_models_tensors_does_not_write_to_them(resume):
    model, best = nn.BatchNorm1d(2), Keeper(nn.BatchNorm1d(2))
    best.weights["weight"] += 1
    live = resume({"best": best}, {"best": Keeper(model)})
    assert model.weight.tolist() == [1, 1] and live["best"].weights["weight"].tolist() == [2, 2]


def test_names_are_checked_for_a_module_whose_loader_returns_nothing(resume):
    class Quiet(nn.Linear):
        def load_state_dict(self, state, strict=True):
            super().load_state_dict(state, strict)

    with pytest.raises(parablob.MismatchError, match="bias"):
        resume({"model": nn.Linear(1, 1, bias=False)}, {"model": Quiet(1, 1)})


def trained(model, steps=1):
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        sum(each.sum() for each in model.parameters()).backward()
        optimizer.step()
    return {"model": model, "optimizer": optimizer}


def test_moments_are_not_given_to_parameters_that_have_changed_places(resume):
    def layers(order):
        return nn.ModuleDict({name: nn.Linear(2, 2) for name in order})

    with pytest.raises(parablob.MismatchError, match="another order"):
        resume(trained(layers("ab")), trained(layers("ba"), 0))


def test_a_fresh_optimizer_follows_a_cast_or_lazy_model_and_keeps_its_own_counts(resume):
    saved = trained(nn.Linear(3, 2))
    saved["optimizer"].state["count"] = 3
    for model in (nn.Linear(3, 2).bfloat16(), nn.LazyLinear(2)):
        state = resume(saved, trained(model, 0), cast=True)["optimizer"].state
        moment = state[model.weight]["exp_avg"]
        assert (moment.dtype, moment.shape, state["count"]) == (model.weight.dtype, (2, 3), 3)


def test_the_order_of_an_ordered_dict_is_restored(resume):
    live = collections.OrderedDict((key, torch.zeros(1)) for key in "abc")
    (saved := copy.deepcopy(live)).move_to_end("a")
    assert list(resume({"cache": saved}, {"cache": live})["cache"]) == ["b", "c", "a"]


def test_what_would_be_replaced_behind_the_callers_back_is_refused(resume):
    class Window(collections.deque):
        pass

    for nest in (Window([nn.Linear(1, 1)]), np.array([random.Random(), None])):
        with pytest.raises(parablob.UnsupportedError, match="in place"):
            resume({"it": nest}, {"it": nest})
    with pytest.raises(parablob.MismatchError, match="saved as two"):
        resume({"a": Counter(1), "b": Counter(2)}, dict.fromkeys("ab", Counter(0)))
