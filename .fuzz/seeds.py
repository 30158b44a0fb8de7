"""Seeds that other libraries write. ZeRO's needs DeepSpeed, which `.ci/full peers` installs."""

import importlib.util
import pickle
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np
import torch
import torch.distributed.checkpoint as dcp

SEEDS = Path("target/tmp/seeds")
MODEL = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).eval()


def seed(name: str, write: Callable[[Path], object]) -> None:
    """In the form that `folder` in checks.rs takes."""
    records = []
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        for file in Path(folder).rglob("*"):
            if file.suffix in (".pt", ".pt2", ".zip") and "moments" not in file.name:
                with zipfile.ZipFile(file) as archive:
                    for entry in archive.namelist():
                        records += [f"{file.name}!{entry}".encode(), archive.read(entry)]
            elif file.suffix in (".distcp", ".safetensors", ".pkl") or file.name == ".metadata":
                records += [file.name.encode(), file.read_bytes()]
    (SEEDS / "folder" / name).write_bytes(b"".join(b"\n====\n" + record for record in records))


def zero(stage: int) -> Callable[[Path], object]:
    run = [sys.executable, "python/tests/zero_run.py"]
    return lambda to: subprocess.run([*run, to / "run", "2", str(stage), "f32", "2"], check=True)


for target in ("folder", "gguf"):
    (SEEDS / target).mkdir(parents=True, exist_ok=True)
state = {"model": MODEL.state_dict(), "steps": [1, 2]}
seed("dcp", lambda to: dcp.save(state, checkpoint_id=to))
seed(
    "sharded", lambda to: dcp.save(state["model"], storage_writer=dcp.HuggingFaceStorageWriter(to))
)
seed("module", lambda to: torch.save(MODEL, to / "a.pt"))
seed("script", lambda to: torch.jit._script.script(MODEL).save(to / "a.pt"))
program = torch.export.export(MODEL, (torch.ones(2, 2),))
seed("exported", lambda to: torch.export.save(program, to / "a.pt2"))
seed("pickle", lambda to: (to / "a.pkl").write_bytes(pickle.dumps([np.ones(2), torch.ones(2)])))
if importlib.util.find_spec("deepspeed"):
    seed("zero-2", zero(2))
    seed("zero-3", zero(3))
else:
    print("SKIPPED the seeds of ZeRO: there is no deepspeed")

writer = gguf.GGUFWriter(SEEDS / "gguf/small", "llama")
writer.add_array("words", ["a", "b"])
writer.add_tensor("plain", np.ones((2, 3), np.float32))
writer.add_tensor("blocks", np.ones((1, 144), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q4_K)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
