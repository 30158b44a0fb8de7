"""A resume restores whatever was saved into the caller's own objects, or refuses."""

import collections
import dataclasses
import enum
import functools
import io
import random
import types
from argparse import Namespace

import attrs
import jax
import jax.numpy as jnp
import numpy as np
import optax
import parablob
import pydantic
import pytest
import torch
from flax import nnx
from flax.training.train_state import TrainState
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, python, raw
from torch import nn

Pair = collections.namedtuple("Pair", "first second")
Phase = enum.Enum("Phase", "WARM TRAIN COOL")


@dataclasses.dataclass
class Record:
    first: object
    second: object


@dataclasses.dataclass(frozen=True)
class Frozen:
    first: object
    second: object


@attrs.define
class Slotted:
    first: object
    second: object


class Model(pydantic.BaseModel):
    first: object
    second: object


@parablob.register
class Registered:
    def __init__(self, first, second):
        self.first, self.second = first, second


class Coded(Registered):
    pass


parablob.register(Coded, "coded", lambda obj: [obj.first, obj.second], lambda parts: Coded(*parts))


class Stateful(Registered):
    def state_dict(self):
        return {"parts": [self.first, self.second]}

    def load_state_dict(self, state):
        self.first, self.second = state["parts"]


class Labelled(dict):
    pass


def labelled(first, second):
    result = Labelled(first=first)
    result.second = second
    return result


def stepped(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    optimizer = torch.optim.AdamW(model.parameters(), seed / 10)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    for _ in range(seed):
        model(torch.randn(3, 2)).sum().backward()
        optimizer.step()
        scheduler.step()
    return [model, optimizer, scheduler]


def train_state(seed):
    state = TrainState.create(apply_fn=print, params={"w": jnp.full(2, seed / 1)}, tx=ADAM)
    return state.apply_gradients(grads=state.params)


ADAM = optax.adam(0.1)
LEAVES = {
    "number": lambda seed: seed,
    "text": lambda seed: "x" * seed,
    "maybe": lambda seed: [None, 1.5, (1, 2)][seed],
    "enum": lambda seed: Phase(seed),
    "history": lambda seed: [{"loss": at} for at in range(3 - seed)],
    "table": lambda seed: {f"key {seed}": seed},
    "set": lambda seed: {seed, Phase(seed)},
    "counter": lambda seed: collections.Counter({seed: 2}),
    "bytes": lambda seed: bytearray(seed),
    "stream": lambda seed: io.BytesIO(b"x" * seed),
    "function": lambda seed: torch.relu if seed else None,
    "tensor": lambda seed: torch.full((2, 3), float(seed)),
    "strided": lambda seed: torch.arange(12.0).view(3, 4).add(seed).T[::2],
    "unaligned": lambda seed: torch.frombuffer(bytearray(9), dtype=torch.int32, offset=1).add_(
        seed
    ),
    "parameter": lambda seed: nn.Parameter(torch.full((2,), float(seed))),
    "sparse": lambda seed: (torch.eye(3) * seed).to_sparse(),
    "array": lambda seed: np.full((2, 2), seed, ">f4").T,
    "strings": lambda seed: np.array([str(seed)]),
    "masked": lambda seed: np.ma.array([seed, 5], mask=[seed == 1, False]),
    "random": random.Random,
    "numpy random": np.random.default_rng,
    "torch random": lambda seed: torch.Generator().manual_seed(seed),
    "training": stepped,
    "jax": lambda seed: jnp.full(2, seed),
    "key": jax.random.key,
    "nnx": lambda seed: nnx.Linear(2, 2, rngs=nnx.Rngs(seed)),
    "train state": train_state,
}
CONTAINERS = {
    "dict": lambda *parts: dict(enumerate(parts)),
    "ordered": lambda a, b: collections.OrderedDict({"a.b": a, ("c", 1): b}),
    "default": lambda a, b: collections.defaultdict(list, a=a, b=b),
    "list": lambda *parts: list(parts),
    "tuple": lambda *parts: parts,
    "deque": lambda *parts: collections.deque(parts, 5),
    "user dict": lambda a, b: collections.UserDict(a=a, b=b),
    "namespace": lambda a, b: types.SimpleNamespace(a=a, b=b),
    "arguments": lambda a, b: Namespace(a=a, b=b),
    "pydantic": lambda a, b: Model(first=a, second=b),
    "labelled": labelled,
    **{cls.__name__: cls for cls in (Pair, Record, Frozen, Slotted, Registered, Coded, Stateful)},
}
NESTS = st.recursive(
    st.sampled_from(list(LEAVES)),
    lambda inner: st.tuples(st.sampled_from(list(CONTAINERS)), inner, inner),
    max_leaves=6,
)


def build(nest, seed, held, in_state=False):
    """`held` gets what a caller would hold a reference to: every object that can change."""
    if isinstance(nest, str):
        obj = LEAVES[nest](seed)
        held.extend(obj if nest == "training" else ())
    else:
        kind, *inner = nest
        below = kind == "Stateful" or (in_state and kind not in OWNERS)
        obj = CONTAINERS[kind](*(build(each, seed, held, below) for each in inner))
    immutable = (int, float, str, tuple, Phase, Frozen, TrainState, jax.Array, type(torch.relu))
    # A `load_state_dict` is given new containers, and decides for itself what to do with them.
    collection = (dict, list, set, bytearray, collections.deque, collections.UserDict)
    if not isinstance(obj, immutable + (collection if in_state else ())):
        held.append(obj)
    return obj


OWNERS = ("namespace", "arguments", "pydantic", "Record", "Slotted", "Registered", "Coded")


def picture(obj):
    """The types and every bit, read with no help from parablob."""
    if isinstance(obj, torch.Tensor):
        return type(obj), obj.dtype, obj.shape, raw(obj.to_dense())
    if isinstance(obj, jax.Array):
        is_key = jnp.issubdtype(obj.dtype, jax.dtypes.prng_key)
        return str(obj.dtype), (jax.random.key_data(obj) if is_key else obj).tolist()
    if isinstance(obj, nnx.Module | TrainState):
        return type(obj), picture(jax.tree.leaves(obj))
    readers = {
        np.ndarray: lambda: obj.tolist(),
        random.Random: lambda: obj.getstate(),
        np.random.Generator: lambda: obj.bit_generator.state,
        torch.Generator: lambda: obj.get_state(),
        io.BytesIO: lambda: obj.getvalue(),
        Labelled: lambda: [dict(obj), obj.second],
        dict | collections.UserDict: lambda: [[*obj], [*obj.values()]],
        nn.Module | torch.optim.Optimizer | torch.optim.lr_scheduler.StepLR: lambda: (
            obj.state_dict()
        ),
        Record | Frozen | Slotted | Model | Registered: lambda: [obj.first, obj.second],
        types.SimpleNamespace | Namespace: lambda: vars(obj),
    }
    for kind, read in readers.items():
        if isinstance(obj, kind):
            return type(obj), picture(read())
    if isinstance(obj, list | tuple | collections.deque):
        return type(obj), [picture(each) for each in obj]
    return type(obj), obj.copy() if isinstance(obj, set | bytearray) else obj


def check_resume(nest, folder, load):
    saved_held, held = [], []
    saved, fresh = ({"nest": build(nest, seed, to)} for seed, to in ((1, saved_held), (2, held)))
    parablob.Store(folder).save(1, saved)
    load(fresh)
    assert picture(fresh) == picture(saved)
    assert picture(held) == picture(saved_held)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(nest=NESTS)
def test_any_nest_comes_back_through_the_callers_own_references(nest, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    check_resume(nest, folder, parablob.Store(folder).resume_into)


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_kind_of_leaf_in_every_kind_of_container(container, tmp_path):
    for at, leaf in enumerate(LEAVES):
        folder = tmp_path / str(at)
        check_resume(
            (container, leaf, "number"), folder, functools.partial(parablob.dcp.load, path=folder)
        )


def resume(folder, saved, live, **choices):
    store = parablob.Store(folder)
    store.save(1, saved, replace=True)
    return store.resume_into(live, **choices)


class Opaque:
    def state_dict(self):
        return {}


@pytest.mark.parametrize(
    ("saved", "live", "words"),
    [
        (Record(1, 2), None, "register"),
        ([torch.ones(1)] * 2 + [torch.ones(2)], [torch.ones(1)] * 2, r"x\.2"),
        ({"w": torch.ones(1), "best": 1}, {"w": torch.ones(1)}, r"x\.best"),
        ({"w": torch.ones(1)}, {"w": torch.ones(1), "new": 1}, r"x\.new"),
        (1.5, torch.ones(()), "not saved as a tensor"),
        (torch.ones(2), torch.ones(1).expand(2), "repeats"),
        (collections.deque([1], 3), collections.deque([1], 2), "maxlen"),
        ({Phase.WARM: torch.ones(1)}, {Phase.WARM: torch.ones(1)}, "flat name"),
        (Opaque(), Opaque(), "load_state_dict"),
        ({}, object(), "cannot be saved"),
        (jnp.ones(2), jnp.ones(3), r"float32\[3\]"),
    ],
)
def test_what_cannot_be_restored_is_refused_before_anything_is_written(
    saved, live, words, tmp_path
):
    run = {"first": torch.zeros(1), "step": 0, "x": live}
    with pytest.raises(parablob.Error, match=words):
        resume(tmp_path, {"first": torch.ones(1), "step": 1, "x": saved}, run)
    assert (run["first"].item(), run["step"]) == (0, 0)


def test_an_immutable_root_is_refused_and_a_lenient_resume_warns(tmp_path):
    for root in (train_state(1), Frozen(1, 2), (torch.ones(1), 1)):
        with pytest.raises(parablob.UnsupportedError, match="put it in a dict"):
            resume(tmp_path, root, root)
    with pytest.warns(UserWarning, match="new") as said:
        resume(tmp_path, {"old": 1}, {"old": 0, "new": 0}, strict=False)
    assert said[0].message.kind == "NotRestored" and said[0].filename == __file__


def test_one_object_in_two_places_is_parted_only_if_it_was_two(tmp_path):
    shared = []
    resume(tmp_path, {"a": [1], "b": [1], "c": [2]}, run := dict.fromkeys("abc", shared))
    assert run["a"] is run["b"] is shared == [1] and run["c"] == [2]


def test_a_state_dict_may_grow_and_never_overwrites_the_model_that_it_shows(tmp_path):
    model = nn.Linear(1, 1)
    saved = {"best": Stateful(model.weight.detach() + 1, torch.ones(5)), "model": model}
    fresh = nn.Linear(1, 1)
    resume(
        tmp_path,
        saved,
        run := {"best": Stateful(fresh.weight.detach(), torch.ones(0)), "model": fresh},
    )
    assert picture(run) == picture(saved)


def test_a_failure_in_the_midst_says_that_the_objects_are_partly_written(tmp_path):
    store = parablob.Store(tmp_path)
    store.save(1, {"w": torch.arange(9999.0)})
    [file] = tmp_path.glob("step-*")
    file.write_bytes(file.read_bytes().replace(raw(torch.tensor([77.0, 78.0])), bytes(8)))
    with pytest.raises(parablob.DamagedError, match="partly written"):
        store.resume_into({"w": torch.zeros(9999)})


def take_a_step(model, optimizer):
    for at, parameter in enumerate(model.parameters()):
        parameter.grad = torch.full_like(parameter, at + 0.3)
    optimizer.step()


OPTIMIZERS = "Adadelta Adafactor Adagrad Adam AdamW Adamax ASGD NAdam RAdam RMSprop Rprop SGD"


class WithMore(torch.optim.Adam):
    more = 0

    def state_dict(self):
        return super().state_dict() | {"more": self.more}

    def load_state_dict(self, state):
        self.more = state.pop("more")
        super().load_state_dict(state)


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize(
    "kind", [*(getattr(torch.optim, name) for name in OPTIMIZERS.split()), WithMore]
)
def test_an_optimizer_comes_back_exactly_and_keeps_its_tensors(kind, steps_before, tmp_path):
    def start(steps):
        torch.manual_seed(0)
        model = nn.Linear(3, 3).bfloat16()
        optimizer = kind(model.parameters(), torch.tensor(0.1 * (1 + steps)))
        optimizer.more = steps
        for _ in range(steps):
            take_a_step(model, optimizer)
        return {"model": model, "optimizer": optimizer}

    def tensors(optimizer):
        entries = (*optimizer.param_groups, *optimizer.state.values())
        return [each for entry in entries for each in entry.values() if torch.is_tensor(each)]

    saved, run = start(2), start(steps_before)
    before = [(each, each.data_ptr()) for each in tensors(run["optimizer"])]
    resume(tmp_path, saved, run)
    assert_same(run["optimizer"].state_dict(), saved["optimizer"].state_dict())
    now = {id(each): each.data_ptr() for each in tensors(run["optimizer"])}
    assert all(now.get(id(each)) == address for each, address in before)
    for each in (saved, run):
        take_a_step(*each.values())
    assert_same(run["model"].state_dict(), saved["model"].state_dict())


def test_moments_keep_their_own_type_and_follow_their_parameters_names(tmp_path):
    def start(order, names=True):
        model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in order}).bfloat16()
        parameters = model.named_parameters() if names else model.parameters()
        return {"model": model, "optimizer": torch.optim.Adam(parameters)}

    def moments(run):
        return {
            name: run["optimizer"].state[each.weight]["exp_avg"]
            for name, each in sorted(run["model"].items())
        }

    take_a_step(*(saved := start("ab")).values())
    for entry in saved["optimizer"].state.values():
        entry["exp_avg"] = entry["exp_avg"].float() + 1e-6
    for run in (start("ba"), start("ba", names=False)):
        resume(tmp_path, saved, run)
        assert_same(moments(run), moments(saved))
    with pytest.raises(parablob.MismatchError, match=r"c\.weight"):
        resume(tmp_path, {"optimizer": saved["optimizer"]}, {"optimizer": start("ac")["optimizer"]})


def test_a_rollback_to_before_the_first_step_leaves_no_moments(tmp_path):
    model = nn.Linear(1, 1)
    run = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    parablob.Store(tmp_path).save(0, run)
    take_a_step(*run.values())
    parablob.Store(tmp_path).resume_into(run)
    assert not run["optimizer"].state


def test_like_refuses_a_larger_checkpoint_and_key_chooses_a_part(tmp_path):
    path = tmp_path / "a.pblob"
    parablob.save({"params": [jnp.ones(1), jnp.zeros(1)], "epoch": 1}, path)
    for like in ({"params": [jnp.ones(1)] * 2}, {"params": [jnp.ones(1)], "epoch": 0}):
        with pytest.raises(parablob.MismatchError, match="not loaded"):
            parablob.load(path, like=like)
    assert parablob.load(path, like=[jnp.ones(1)] * 2, key="params")[1] == 0


MOMENTS = """
import re, sys, torch, parablob
def start():
    model = torch.nn.ParameterList(torch.ones(5_000_000) for _ in range(20))
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
def kilobytes(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
run, store = start(), parablob.Store(sys.argv[1])
for each in run["model"]:
    each.grad = torch.ones_like(each)
run["optimizer"].step()
store.save(1, run)
for objects, own in ((run, 0), (start(), 800_000_000 >> 10)):
    open("/proc/self/clear_refs", "w").write("5")
    before = kilobytes("VmRSS")
    store.resume_into(objects)
    print((kilobytes("VmHWM") - before - own) >> 10)
"""


@pytest.mark.slow
def test_a_resume_of_800_mb_of_moments_needs_no_second_copy(tmp_path):
    stepped, fresh = map(int, python("-c", MOMENTS, tmp_path).split())
    assert stepped < 128 and fresh < 128
