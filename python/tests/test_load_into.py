"""`load_into` against `load_state_dict`."""

import copy
import inspect
import warnings

import parablob
import pytest
import safetensors.torch
import torch
from support import assert_same, python
from torch import nn
from torch.nn.utils import parametrizations

ARGUMENTS = {
    "in_features in1_features in2_features out_features in_channels out_channels num_features "
    "num_channels num_embeddings embedding_dim input_size hidden_size embed_dim d_model "
    "normalized_shape n_classes num_classes": 8,
    "kernel_size num_groups num_heads nhead num_layers": 2,
    "cutoffs": [2, 4],
}
ARGUMENTS = {name: value for names, value in ARGUMENTS.items() for name in names.split()}
SMALL = {"dim_feedforward": 8, "num_encoder_layers": 1, "num_decoder_layers": 1, "d_model": 8}


def makers():
    """Of each class of torch.nn that has state and whose arguments we can guess."""
    for name, cls in vars(nn).items():
        if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
            continue
        wanted = inspect.signature(cls.__init__).parameters
        given = {key: (ARGUMENTS | SMALL)[key] for key in wanted if key in ARGUMENTS | SMALL}
        if name in ("RNN", "LSTM", "GRU"):
            given = {"input_size": 2, "hidden_size": 3, "bidirectional": True}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                if cls(**given).state_dict():
                    yield name, lambda cls=cls, given=given: cls(**given)
        except (TypeError, ValueError):
            continue


class Hooked(nn.Linear):
    """Has extra state, a buffer that is not saved, and hooks that rename, change and read."""

    def __init__(self):
        super().__init__(2, 2)
        self.note = torch.rand(()).item()
        self.register_buffer("cache", torch.zeros(2), persistent=False)
        self.register_state_dict_post_hook(Hooked.write)
        self.register_load_state_dict_pre_hook(Hooked.read)
        self.register_load_state_dict_post_hook(lambda self, _: self.refresh())

    def write(self, state, prefix, _):
        state[prefix + "halved"] = state.pop(prefix + "weight") / 2

    def read(self, state, prefix, *_):
        state[prefix + "weight"] = state.pop(prefix + "halved") * 2

    def refresh(self):
        self.cache = self.bias.detach() * 2

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


def tied():
    model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4))
    model[1].weight = model[0].weight
    return model


def observed():
    observer = torch.ao.quantization.PerChannelMinMaxObserver()
    observer(torch.randn(int(torch.randint(2, 9, ())), 2))
    return observer


MAKERS = dict(makers()) | {
    "hooked": lambda: nn.Sequential(Hooked()),
    "tied": tied,
    "weight_norm": lambda: parametrizations.weight_norm(nn.Linear(3, 3)),
    "spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(3, 3)),
    "old_spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(3, 3)),
    "lists": lambda: nn.ParameterList([torch.randn(2), torch.randn(3)]),
    "channels_last": lambda: nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last),
    "observer": observed,
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.pblob"


def trained(name):
    model = MAKERS[name.removeprefix("Lazy").replace("Instance", "Batch")]()
    with torch.no_grad():
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.add_(torch.rand(tensor.shape).add(1).to(tensor.dtype))
    return model


def assert_alike(a, b):
    assert_same(a.state_dict(), b.state_dict())
    assert_same(dict(a.named_buffers()), dict(b.named_buffers()))
    assert_same(dict(a.named_parameters()), dict(b.named_parameters()))


def test_most_of_torch_nn_is_covered():
    assert len(MAKERS) > 45 and {"LSTM", "Transformer", "LazyConv2d"} <= MAKERS.keys()


@pytest.mark.parametrize("name", MAKERS)
def test_a_module_ends_as_load_state_dict_leaves_it(name, path):
    state = trained(name).state_dict()
    ours, theirs = MAKERS[name](), MAKERS[name]()
    identities = [id(each) for each in ours.parameters()]
    for save in (parablob.save, torch.save):
        save(state, path)
        theirs.load_state_dict(copy.deepcopy(state))
        parablob.load_into(path, ours)
        assert_alike(ours, theirs)
    assert identities == [id(each) for each in ours.parameters()]


@pytest.mark.parametrize("name", [name for name in MAKERS if "Lazy" not in name])
def test_what_is_missing_or_left_over_is_what_load_state_dict_reports(name, path):
    state = trained(name).state_dict()
    state["stray"] = torch.ones(1)
    if name not in ("hooked", "old_spectral_norm", "observer"):
        del state[next(iter(state))]
    parablob.save(state, path)
    ours = MAKERS[name]()
    theirs, before = copy.deepcopy(ours), copy.deepcopy(ours)
    expected = theirs.load_state_dict(state, strict=False)
    # An observer takes any keys, and the hooks read the weights before all are checked.
    if name not in ("observer", "hooked"):
        with pytest.raises(parablob.MismatchError, match="stray"):
            parablob.load_into(path, ours)
        assert_same(dict(ours.named_parameters()), dict(before.named_parameters()))
    report = parablob.load_into(path, ours, strict=False)
    assert_alike(ours, theirs)
    assert report.unused == expected.unexpected_keys
    assert report.missing == ([] if name == "tied" else expected.missing_keys)


def test_an_old_version_of_a_module_is_upgraded(path):
    state = trained("BatchNorm1d").state_dict()
    del state["num_batches_tracked"]
    state._metadata[""]["version"] = 1
    parablob.save(state, path)
    ours, theirs = MAKERS["BatchNorm1d"](), MAKERS["BatchNorm1d"]()
    parablob.load_into(path, ours)
    theirs.load_state_dict(state)
    assert_alike(ours, theirs)


def test_compiled_and_plain_models_take_each_others_files(path):
    for wrap_saved, wrap_target in [(torch.compile, copy.copy), (copy.copy, torch.compile)]:
        saved, target = trained("tied"), tied()
        parablob.save(wrap_saved(saved).state_dict(), path)
        parablob.load_into(path, wrap_target(target))
        assert_alike(saved, target)


def test_key_rename_and_cast(path):
    saved, target = nn.Linear(3, 3), nn.Linear(3, 3).bfloat16()
    state = {f"module.{name}": value for name, value in saved.state_dict().items()}
    parablob.save({"model": state | {"head": torch.ones(1)}, "epoch": 1}, path)
    choices = {"key": "model", "rename": {"module.": "", "head": None}}
    with pytest.raises(parablob.MismatchError, match="cast"):
        parablob.load_into(path, target, **choices)
    parablob.load_into(path, target, **choices, cast=True)
    assert_alike(saved.bfloat16(), target)


def test_a_meta_model_is_filled_from_a_folder_of_shards_with_its_ties(tmp_path):
    saved = trained("tied")
    safetensors.torch.save_model(saved, tmp_path / "model.safetensors")
    with torch.device("meta"):
        target = tied()
    parablob.load_into(tmp_path, target)
    assert_alike(saved, target)
    assert target[1].weight is target[0].weight
    state = {"0.weight": torch.zeros(4, 2), "1.bias": torch.zeros(4)}
    parablob.dcp.load(state, tmp_path)
    assert torch.equal(state["1.bias"], saved[1].bias)


MEASURE = """
import re, sys, torch, parablob

def grown(work):
    def kilobytes(name):
        return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
    open("/proc/self/clear_refs", "w").write("5")
    before = kilobytes("VmRSS")
    work()
    return (kilobytes("VmHWM") - before) >> 10

path, side = sys.argv[1], 11_000
rows = torch.arange(side, dtype=torch.float32)
matrix = rows[:, None] + rows / side
state = {"transposed": matrix.T, "gaps": matrix[:, ::2]}
assert (extra := grown(lambda: parablob.save(state, path, durable=False))) < 256, extra
halves = {name: torch.ones_like(value, dtype=torch.bfloat16) for name, value in state.items()}
assert (extra := grown(lambda: parablob.load_into(path, halves, cast=True))) < 256, extra
assert all(torch.equal(halves[name], state[name].bfloat16()) for name in state)
"""


@pytest.mark.slow
def test_views_and_casts_of_any_size_need_little_memory(path):
    python("-c", MEASURE, path)


ON_A_DEVICE = """
import sys, torch, torch._lazy.ts_backend, parablob
torch._lazy.ts_backend.init()
largest = 0

def note(method):
    def noted(tensor, *arguments, **named):
        global largest
        result = method(tensor, *arguments, **named)
        if result.device != tensor.device:
            largest = max(largest, result.nbytes)
        return result
    return noted

values = torch.arange(40_000_000, dtype=torch.int32).view(-1, 1000)
afar, target = values.to("lazy"), torch.zeros_like(values).to("lazy")
torch.Tensor.cpu, torch.Tensor.to = note(torch.Tensor.cpu), note(torch.Tensor.to)
parablob.save({"w": afar}, sys.argv[1], durable=False)
parablob.load_into(sys.argv[1], {"w": target})
assert 0 < largest <= 64 << 20, largest
assert torch.equal(target.cpu(), values)
"""


def test_tensors_of_another_device_cross_in_pieces(path):
    python("-c", ON_A_DEVICE, path)
