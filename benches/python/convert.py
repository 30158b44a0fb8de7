"""The command line, converting 2 GB from each of four formats to .pblob."""

import subprocess
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from race import Entry, heading, race, warm

PROJECT = Path(__file__).resolve().parent.parent.parent


def run(command: list[str | Path]) -> tuple[float, int]:
    """The seconds and the peak memory, by GNU time: a child of ours would inherit our peak."""
    timed = subprocess.run(["time", "-f%e %M", *command], check=True, capture_output=True)
    *_, seconds, kibibytes = timed.stderr.split()
    return float(seconds), int(kibibytes) << 10


def _convert(source: Path, destination: Path) -> tuple[float, int]:
    return run([PROJECT / "target/release/parablob", "convert", source, destination])


def convert(folder: Path) -> None:
    subprocess.run(["cargo", "build", "--quiet", "--release"], cwd=PROJECT, check=True)
    tensors = {f"layers.{number}": torch.randn(5000, 2000) for number in range(50)}
    sources = [folder / f"a.{kind}" for kind in ("safetensors", "pt", "npz", "params")]
    safetensors.torch.save_file(tensors, sources[0])
    torch.save(tensors, sources[1])
    del tensors
    for path in sources[2:]:
        _convert(sources[0], path)

    def prepare(source: Path) -> None:
        (folder / "out.pblob").unlink(missing_ok=True)
        warm(source)

    heading("Converting 2 GB")
    race(
        "To .pblob, synced",
        [
            Entry(
                f"from {path.suffix}",
                partial(_convert, path, folder / "out.pblob"),
                partial(prepare, path),
                elsewhere=True,
            )
            for path in sources
        ],
    )
    for path in [*sources, folder / "out.pblob"]:
        path.unlink()
