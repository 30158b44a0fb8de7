"""Draws docs/report.png: trains a small network until it diverges, and photographs its report."""

import os
import subprocess
import tempfile
from pathlib import Path

import parablob
import torch

PROJECT = Path(__file__).resolve().parent.parent

torch.manual_seed(0)
text = torch.tensor(list((PROJECT / "LICENSE-APACHE").read_bytes()))
layers = [torch.nn.Linear(64, 64) if at % 2 == 0 else torch.nn.ReLU() for at in range(12)]
model = torch.nn.Sequential(torch.nn.Embedding(256, 64), *layers, torch.nn.Linear(64, 256))
model[0].requires_grad_(False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

with tempfile.TemporaryDirectory() as folder:
    store = parablob.Store(f"{folder}/run")
    for step in range(1, 901):
        rate = optimizer.param_groups[0]["lr"] = 0.1 * 1.02 ** max(step - 600, 0)
        at = torch.randint(len(text) - 1, [256])
        loss = torch.nn.functional.cross_entropy(model(text[at]), text[at + 1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            store.save(step, {"model": model}, metrics={"loss": loss, "learning rate": rate})
    os.chdir(folder)
    parablob.report("run", "run.html")
    quiet = ["disable-background-networking", "disable-component-update", "disable-sync"]
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "hide-scrollbars", *quiet]
    flags += [f"user-data-dir={folder}/browser", "window-size=1000,1005"]
    flags += [f"screenshot={PROJECT}/docs/report.png", *["no-sandbox"] * (os.geteuid() == 0)]
    subprocess.run(["chromium", *(f"--{flag}" for flag in flags), "run.html"], check=True)
