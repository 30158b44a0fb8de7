"""One or more values of each kind that a script hands to `torch.save`."""

import array
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import io
import ipaddress
import pathlib
import random
import re
import types
import typing
import uuid
import warnings
import zoneinfo

import ml_dtypes
import numpy as np
import support
import torch

NOON = datetime.datetime(2020, 2, 29, 12, 0, 1, 5)


def standard():
    return [
        collections.deque([1, (2,)], maxlen=3),
        collections.defaultdict(list, a=[1]),
        collections.defaultdict(None, a=1),
        collections.ChainMap({"a": 1}, {"a": 2}),
        collections.UserDict(a=1),
        collections.UserList([1]),
        collections.UserString("a"),
        types.SimpleNamespace(a=1),
        types.MappingProxyType({"a": 1}),
        range(1, 10**30, 3),
        slice(None, 2),
        ...,
        NOON,
        NOON.replace(tzinfo=datetime.timezone(datetime.timedelta(hours=2), "east"), fold=1),
        NOON.replace(tzinfo=zoneinfo.ZoneInfo("UTC")),
        NOON.date(),
        NOON.time(),
        datetime.timedelta(-1, 2, 3),
        decimal.Decimal("-0.10"),
        fractions.Fraction(1, 3),
        uuid.UUID(int=5),
        pathlib.PureWindowsPath("c:/a"),
        pathlib.PurePosixPath("a/b"),
        ipaddress.ip_network("10.0.0.0/8"),
        re.compile("a+", re.IGNORECASE),
        array.array("h", [1, -2]),
        io.BytesIO(b"abc"),
        io.StringIO("abc"),
        random.Random(1),
        "\ud800",
        {frozenset({1}): 1, pathlib.Path("a"): 2, torch.float16: 3, 1j: 4},
    ]


def of_numpy():
    kinds = [*"bhilBHILefdFD?gG", "M8[ms]", "m8[D]", "U3", "S3"]
    arrays = [np.arange(6).reshape(2, 3).astype(kind) for kind in kinds]
    table = np.array([(1, "a", [1, 2])], dtype=[("n", "i2"), ("s", "U2"), ("v", "f4", 2)])
    return [
        *arrays,
        *(each[1, 1] for each in arrays),
        *(each.dtype for each in arrays),
        table,
        table.dtype,
        table.view(np.recarray),
        np.array([None, "a", [1]], dtype=object),
        np.array(["a", "é" * 40], dtype=np.dtypes.StringDType()),
        np.ma.masked_array([1.0, 2.0], [True, False]),
        np.random.default_rng(1),
        np.random.Generator(np.random.Philox(2)),
        np.random.RandomState(3),
        np.random.SeedSequence(4),
    ]


def of_ml_dtypes():
    names = [name for name in ml_dtypes.__all__ if re.match(r"b?float|u?int\d", name)]
    arrays = [np.arange(6).reshape(2, 3).astype(getattr(ml_dtypes, name)) for name in names]
    return [*arrays, *(each[0, 1] for each in arrays), *(each.dtype for each in arrays)]


def of_torch():
    dense = torch.arange(16.0).reshape(4, 4) % 3
    scales, zeros = torch.tensor([0.1, 0.2, 0.3, 0.4]), torch.arange(4)
    named = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [
            *{value for value in vars(torch).values() if isinstance(value, named)},
            torch.Generator().manual_seed(1),
            dense.to_sparse(),
            dense.to_sparse(1),
            torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (2,)),
            dense.to_sparse_csr(),
            dense.to_sparse_csc(),
            dense.to_sparse_bsr((2, 2)),
            dense.to_sparse_bsc((2, 2)),
            *(
                torch.quantize_per_tensor(dense, 0.1, 2, kind)
                for kind in (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2)
            ),
            torch.quantize_per_channel(dense, scales, zeros, 1, torch.qint8),
            dense.to(torch.complex32),
            torch.nested.nested_tensor([dense[0], dense[1, :2]]),
            torch.nested.nested_tensor([dense[:1], dense[1:]], layout=torch.jagged),
            dense.clone().untyped_storage(),
            dense.clone().storage(),
        ]


class Pair(typing.NamedTuple):
    weight: object
    count: int = 0


class Phase(enum.Enum):
    WARM = "warm"


class Level(enum.IntFlag):
    LOW = 1
    HIGH = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Config:
    rate: float
    phase: Phase
    shapes: list = dataclasses.field(default_factory=list)


CLASSES = (Pair, Phase, Level, Config)


def of_classes():
    return [
        Pair(torch.ones(2), 1),
        Phase.WARM,
        Level.LOW | Level.HIGH,
        Config(0.1, Phase.WARM, [1]),
    ]


def _of_tensor(tensor):
    if tensor.is_nested:
        return tensor.layout, list(tensor.unbind())
    if tensor.is_quantized:
        scheme = tensor.qscheme()
        return tensor.dtype, scheme, tensor.int_repr(), tensor.dequantize()
    if tensor.layout is torch.sparse_coo:
        return tensor.shape, tensor.is_coalesced(), tensor._indices(), tensor._values()
    if tensor.layout is not torch.strided:
        return tensor.layout, tensor.values(), tensor.to_dense()
    return tensor.dtype, tuple(tensor.shape), tensor.requires_grad, support.raw(tensor)


def _of_array(values):
    if isinstance(values, np.ma.MaskedArray):
        return values.data, values.mask, values.fill_value
    # A long double has padding.
    is_opaque = values.dtype.hasobject or values.dtype.char in "gG"
    return values.dtype, values.shape, repr(values.tolist()) if is_opaque else values.tobytes()


_PARTS = {
    torch.Tensor: _of_tensor,
    np.ndarray | np.generic: _of_array,
    np.random.Generator: lambda generator: generator.bit_generator.state,
    np.random.RandomState: lambda generator: generator.get_state(),
    random.Random: lambda generator: generator.getstate(),
    torch.Generator: lambda generator: generator.get_state(),
    torch.UntypedStorage: lambda storage: storage.tolist(),
    torch.TypedStorage: lambda storage: (storage.dtype, storage.tolist()),
    io.BytesIO | io.StringIO: lambda stream: (stream.getvalue(), stream.tell()),
    set | frozenset: lambda items: sorted(map(repr, items)),
    dict: lambda entries: (list(entries.items()), getattr(entries, "default_factory", None)),
    functools.partial: lambda call: (call.func, call.args, call.keywords),
    collections.deque: lambda items: (list(items), items.maxlen),
    types.SimpleNamespace: vars,
}


def described(value):
    """Equal for two values only if their types and all their bits are."""
    if isinstance(value, np.dtype):
        return value.descr, value.name
    for kind, parts in _PARTS.items():
        if isinstance(value, kind):
            return type(value), described(parts(value))
    if isinstance(value, list | tuple):
        return type(value), [described(item) for item in value]
    return type(value), repr(value)
