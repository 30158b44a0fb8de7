"""Uses an installed parablob from the current folder: files, a store and the command."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import parablob

assert "site-packages" in Path(parablob.__file__).parts, parablob.__file__

weights = np.arange(1 << 20, dtype=np.float32).reshape(1024, 1024)
parablob.save({"weights": weights, "epoch": 3}, "state.pblob")
loaded = parablob.load("state.pblob")
assert loaded["epoch"] == 3 and np.array_equal(loaded["weights"], weights)
loaded["weights"] += 1

with parablob.Store("run", keep_last=1) as store:
    store.save(1, {"weights": weights})
    store.save_async(2, {"weights": loaded["weights"]})
resumed = parablob.Store("run").resume()
assert resumed.step == 2 and np.array_equal(resumed.state["weights"], weights + 1)

for line, status in [
    ("convert run@2 step.safetensors", 0),
    ("diff run@2 step.safetensors", 0),
    ("diff state.pblob step.safetensors", 1),
    ("verify absent.pblob", 2),
]:
    assert subprocess.run(["parablob", *line.split()]).returncode == status, line
assert "torch" not in sys.modules

if "--torch" in sys.argv:
    import torch

    def trained(steps: int, path: str | None = None) -> dict[str, object]:
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 4).to(torch.bfloat16)
        state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.1)}
        if path:
            parablob.load_into(path, state)
        for _ in range(steps):
            model(torch.ones(4, dtype=torch.bfloat16)).square().sum().backward()
            state["optimizer"].step()
            model.zero_grad()
        return state

    parablob.save(trained(2), "half.pblob")
    assert torch.equal(trained(2, "half.pblob")["model"].weight, trained(4)["model"].weight)
