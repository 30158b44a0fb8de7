"""Has torch and safetensors read our stock files, in an environment that need not have parablob.

python .ci/stock_readers.py write FOLDER    with parablob
python .ci/stock_readers.py read FOLDER     with any torch and safetensors
"""

import argparse
import collections
import sys
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch

TYPES = (
    "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool float8_e4m3fn float8_e5m2"
)
TYPES_OF_TORCH_ALONE = "uint16 uint32 uint64 complex64 complex128 float8_e4m3fnuz"


def counting(*shape: int) -> torch.Tensor:
    """The same values under every version, which random ones need not be."""
    return (torch.arange(int(np.prod(shape))) % 101).float().reshape(shape)


def of_types(names: str) -> dict[str, torch.Tensor]:
    return {name: counting(3, 5).to(getattr(torch, name)) for name in names.split()}


def weights() -> dict[str, torch.Tensor]:
    tied = counting(700, 501)
    images = counting(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    edges = {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3)}
    return {"tied": tied, "again": tied, "images": images, **edges, **of_types(TYPES)}


def whole_state() -> dict[str, Any]:
    plain = [None, True, -(2**70), 0.5, 1j, "é", b"", b"\0\xff", bytearray(b"a"), (1,), {1, 2}]
    return {
        "weights": weights(),
        "types": of_types(TYPES_OF_TORCH_ALONE),
        "model": torch.nn.BatchNorm1d(2).state_dict(),
        "parameter": torch.nn.Parameter(counting(2)),
        "sparse": [counting(3, 3).to_sparse(), counting(3, 3).to_sparse_csr()],
        "quantized": torch.quantize_per_tensor(counting(4), 0.5, 1, torch.qint8),
        "plain": [*plain, collections.Counter({2: 1}), {(1, "a"): 2}],
        "torch": [torch.Size([2]), torch.bfloat16, torch.device("cuda:1")],
    }


def described(value: Any) -> Any:
    if isinstance(value, dict):
        entries = [(key, described(item)) for key, item in value.items()]
        return type(value), entries, getattr(value, "_metadata", None)
    if isinstance(value, list):
        return [described(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return type(value), value
    dense = value.dequantize() if value.is_quantized else value.detach().to_dense()
    values = dense.to(torch.complex128).tolist()
    return type(value), value.dtype, value.layout, value.shape, value.requires_grad, values


def write(folder: Path) -> None:
    import parablob

    others = {"args": argparse.Namespace(lr=0.1), "best": np.float64(0.5), "array": np.ones(2)}
    parablob.save(whole_state() | others, folder / "a.pt")
    parablob.save({"model": weights(), "args": others["args"]}, folder / "a.safetensors")


def read(folder: Path) -> None:
    others = {"args": {"lr": 0.1}, "best": 0.5, "array": torch.ones(2, dtype=torch.float64)}
    for options in ({"weights_only": True}, {"mmap": True}, {"weights_only": False}):
        found = torch.load(folder / "a.pt", **options)
        assert described(found) == described(whole_state() | others), options
        assert found["weights"]["tied"].data_ptr() == found["weights"]["again"].data_ptr()
        assert found["weights"]["images"].stride() == weights()["images"].stride()
    flat = safetensors.torch.load_file(folder / "a.safetensors")
    found = {name: flat.pop(f"model.{name}") for name in weights()}
    assert described(found) == described(weights()) and not flat
    print(f"torch {torch.__version__} and safetensors {safetensors.__version__} read the same")


{"write": write, "read": read}[sys.argv[1]](Path(sys.argv[2]))
