import collections
import os
import re
import struct
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import torch

PROJECT = Path(__file__).parent.parent.parent
EXAMPLES = PROJECT / "python/examples"


def cli(*arguments, status=0):
    program = os.environ.get("PARABLOB_CLI", PROJECT / "target/debug/parablob")
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def python(*arguments):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def raw(tensor):
    values = (
        tensor.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    )
    return values.reshape(-1).view(torch.uint8).numpy().tobytes() if values.numel() else b""


def assert_same(a, b):
    """Types, order, keys and every bit."""
    assert type(a) is type(b), (a, b)
    if isinstance(a, torch.Tensor):
        assert (a.dtype, a.shape, a.requires_grad, raw(a)) == (
            b.dtype,
            b.shape,
            b.requires_grad,
            raw(b),
        )
    elif isinstance(a, np.ndarray | np.generic):
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    elif isinstance(a, dict):
        assert_same(list(a.items()), list(b.items()))
        assert_same(getattr(a, "_metadata", None), getattr(b, "_metadata", None))
    elif isinstance(a, list | tuple):
        assert len(a) == len(b)
        for pair in zip(a, b, strict=True):
            assert_same(*pair)
    elif isinstance(a, float):
        assert struct.pack("d", a) == struct.pack("d", b)
    else:
        assert a == b


def everything():
    torch.manual_seed(0)
    matrix, waves = torch.randn(5, 7), torch.randn(4, dtype=torch.complex64)
    names = (
        "float16 bfloat16 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64 "
        "complex128 float8_e4m3fn float8_e5m2 float8_e4m3fnuz "
        "float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2"
    )
    noise = torch.randint(256, (2, 32), dtype=torch.uint8)
    return {
        "model": torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).state_dict(),
        "types": [
            noise.clone().view(getattr(torch, name))
            for name in names.split()
            if hasattr(torch, name)
        ],
        "views": (
            matrix.T,
            matrix[1:, ::2],
            matrix[2],
            matrix[0, 0].expand(3, 2),
            waves.conj(),
            waves.clone().conj().imag,
            matrix > 0,
        ),
        "edges": [torch.tensor(1.5), torch.zeros(0, 3), torch.ones(2, requires_grad=True)],
        "parameters": [torch.nn.Parameter(matrix + 1), torch.nn.Parameter(matrix + 2, False)],
        "numpy": [
            np.arange(6).reshape(2, 3).T,
            np.array(2.5),
            np.zeros((0, 2), "f2"),
            np.float32(1),
            np.bool_(True),
            np.float64(0.1),
        ],
        "plain": [
            None,
            True,
            0,
            -(2**200),
            2**127,
            float("nan"),
            -0.0,
            1 + 2j,
            "é\n",
            b"\0\xff",
            bytearray(b"a"),
        ],
        "containers": [
            (),
            [],
            {},
            {1, "a"},
            frozenset({(1, 2)}),
            collections.Counter({2: 1}),
            collections.OrderedDict(b=1, a=2),
        ],
        "keys": {
            1: "int",
            "1": "str",
            (1, ("a", None)): "tuple",
            0.5: "float",
            b"b": "bytes",
            None: "none",
            False: "bool",
        },
        "others": [
            Path("/a/b"),
            Namespace(lr=0.1, tags=["x"]),
            torch.Size([2, 3]),
            torch.bfloat16,
            torch.device("cuda:1"),
            torch.device("cpu"),
        ],
    }


def pass_the_rust_suite(address, filters, *options):
    """Runs those of the Rust tests that the filters name, with their stores in a bucket."""
    command = ["cargo", "test", "--workspace", "--all-features", "--test", "suite", "--"]
    done = subprocess.run(
        [*command, *options, *filters],
        cwd=PROJECT,
        env=os.environ | {"PARABLOB_TEST_S3": address},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    # cargo succeeds when a filter matches nothing.
    for start in filters:
        assert re.search(rf"^test {start}.* ok$", done.stdout, re.MULTILINE), done.stdout
