"""Draws docs/speed.svg from the first model's table in docs/benchmarks.md."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parent.parent.parent / "docs"
WORKS = ["Save, synced", "Load, warm", "Load, cold"]
LIBRARIES = ["parablob", "safetensors", "zTensor", "torch", "DCP"]

title, _, table = (DOCS / "benchmarks.md").read_text().split("\n### ")[1].partition("\n")
times: dict[tuple[str, str], float] = {}
for row in table.strip().split("\n\n")[0].splitlines()[2:]:
    work, ours, _, ratios = (cell.strip() for cell in row.split("|")[1:5])
    if work in WORKS:
        times[work, "parablob"] = float(ours.split()[0])
        for library, _, ratio in (each.rpartition(" ") for each in ratios.split(", ")):
            times[work, library] = times[work, "parablob"] * float(ratio.removesuffix("x"))

plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "parablob"})
figure, panels = plt.subplots(1, len(WORKS), figsize=(9, 2.4), sharey=True, layout="constrained")
for panel, work in zip(panels, WORKS, strict=True):
    colours = ["#1f6feb"] + ["#afb8c1"] * (len(LIBRARIES) - 1)
    bars = panel.barh(LIBRARIES, [times[work, library] for library in LIBRARIES], color=colours)
    panel.bar_label(bars, fmt="%.0f", padding=3)
    panel.set(title=work, xticks=[], frame_on=False, xmargin=0.2)
    panel.tick_params(left=False)
panels[0].invert_yaxis()
figure.suptitle(f"{title}. Milliseconds; shorter is better.", fontsize=10)
figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})
