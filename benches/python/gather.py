"""The command line against each format's own tool, on 2 GB of DCP, ZeRO and GGUF."""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from convert import PROJECT, run
from race import Entry, heading, race, remove, warm

# The package has a reader and no command.
DEQUANTIZE = """
import sys, gguf, safetensors.numpy
reader = gguf.GGUFReader(sys.argv[1])
tensors = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in reader.tensors}
safetensors.numpy.save_file(tensors, sys.argv[2])
"""


def _write_gguf(path: Path) -> None:
    writer, kind = gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(np.random.default_rng(0).standard_normal((4096, 4096), np.float32), kind)
    for number in range(30):
        writer.add_tensor(f"blk.{number}", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _race(title: str, source: Path, out: Path, flags: list[str], theirs: list[str | Path]) -> None:
    def prepare() -> None:
        remove(out)
        warm(source)

    command: list[str | Path] = [PROJECT / "target/release/parablob", "convert", source, out]
    ours = [*command, "--to", "safetensors", *flags]
    entries = [("parablob", ours), ("its own tool", [sys.executable, *theirs])]
    race(
        title,
        [Entry(name, partial(run, line), prepare, elsewhere=True) for name, line in entries],
        peaks=True,
    )
    remove(out)
    remove(source)


def gather(folder: Path) -> None:
    subprocess.run(["cargo", "build", "--quiet", "--release"], cwd=PROJECT, check=True)
    os.environ["DS_ACCELERATOR"] = "cpu"
    source, out = folder / "source", folder / "out"
    heading("Gathering 2 GB")

    dcp.save({f"layers.{n}": torch.randn(5000, 2000) for n in range(50)}, checkpoint_id=source)
    tool = ["-m", "torch.distributed.checkpoint.format_utils", "dcp_to_torch"]
    _race("DCP", source, out, [], [*tool, source, out])

    train = [sys.executable, Path(__file__).with_name("zero.py"), source]
    subprocess.run(train, check=True, capture_output=True)
    tag = source / (source / "latest").read_text()
    theirs: list[str | Path] = [source / "zero_to_fp32.py", source, out, "--safe_serialization"]
    _race("ZeRO 3", tag, out, ["--key", "model"], theirs)
    shutil.rmtree(source)

    _write_gguf(source)
    _race("GGUF, Q8_0 to f32", source, out, ["--dtype", "f32"], ["-c", DEQUANTIZE, source, out])
