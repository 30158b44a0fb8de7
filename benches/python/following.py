"""A real fine-tuning run at a small learning rate, sent to a follower in three ways."""

import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import parablob
import safetensors.torch
import torch
from convert import PROJECT, run
from peers import Tensors
from race import heading, note, remove, sync

MODEL, UPDATES, LEARNING_RATES = "HuggingFaceTB/SmolLM2-135M-Instruct", 10, (1e-6, 5e-6)


def _fine_tuning(rate: float) -> Iterator[Tensors]:
    """AdamW in float32 on this project's manual. Gives the bfloat16 weights to serve."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    text = "".join(page.read_text() for page in sorted(PROJECT.glob("docs/*.md")))
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text).input_ids)
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0)
    for step, batch in enumerate(tokens.split(256)):
        model(batch[None], labels=batch[None]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        # The first steps start from values that bfloat16 holds exactly, so they change too few.
        if step >= 20:
            yield {name: weight.detach().bfloat16() for name, weight in model.named_parameters()}


def _send_whole(new: Tensors, path: Path) -> int:
    safetensors.torch.save_file(new, path)
    sync(path)
    return path.stat().st_size


def _take_whole(path: Path, model: Tensors) -> None:
    for name, tensor in safetensors.torch.load_file(path).items():
        model[name].copy_(tensor)


def _send_changes(new: Tensors, old: Tensors, path: Path) -> int:
    changes = {}
    for name, tensor in new.items():
        places = (tensor.view(torch.int16) != old[name].view(torch.int16)).view(-1).nonzero()[:, 0]
        changes |= {f"{name}/places": places.int(), f"{name}/values": tensor.view(-1)[places]}
    return _send_whole(changes, path)


def _take_changes(path: Path, model: Tensors) -> None:
    changes = safetensors.torch.load_file(path)
    for name, tensor in model.items():
        tensor.view(-1)[changes[f"{name}/places"]] = changes[f"{name}/values"]


def _send_step(store: parablob.Store, step: int, new: Tensors) -> int:
    return store.save(step, new).added_bytes


def _timed(work: Callable[[], object]) -> tuple[object, float]:
    start = time.perf_counter()
    return work(), (time.perf_counter() - start) * 1e3


def following(folder: Path) -> None:
    for rate in LEARNING_RATES:
        _follow(folder, rate)
        remove(folder / "run")


def _follow(folder: Path, rate: float) -> None:
    steps = _fine_tuning(rate)
    old = next(steps)
    ways = ["parablob", "a safetensors file", "indices and values"]
    models = {way: {name: tensor.clone() for name, tensor in old.items()} for way in ways}
    store = parablob.Store(folder / "run", compress=True, delta=True)
    store.save(0, old)
    turns = store.follow(models["parablob"], timeout=0)
    next(turns)
    rows: dict[str, list[tuple[object, ...]]] = {way: [] for way in ways}
    changes = []
    for step, new in zip(range(1, UPDATES + 1), steps, strict=False):
        changes.append(sum(int((new[name] != old[name]).sum()) for name in new))
        path = folder / f"{step}.safetensors"
        work = [
            (partial(_send_step, store, step, new), partial(next, turns)),
            (partial(_send_whole, new, path), partial(_take_whole, path, models[ways[1]])),
            (partial(_send_changes, new, old, path), partial(_take_changes, path, models[ways[2]])),
        ]
        for way, (send, take) in zip(ways, work, strict=True):
            size, sending = _timed(send)
            rows[way].append((size / 1e6, size / changes[-1], sending, _timed(take)[1]))
            assert all(torch.equal(tensor, models[way][name]) for name, tensor in new.items())
            path.unlink(missing_ok=True)
        old = new
    share = statistics.median(changes) / sum(tensor.numel() for tensor in old.values())
    print(f"\n### Following a run, at a rate of {rate}: {share:.2%} of the weights change\n")
    print(
        "| Sent as | MB | Bytes for a change | Send, synced, ms | Apply, ms |\n"
        "|---|--:|--:|--:|--:|"
    )
    for way in ways:
        size, each, sending, taking = map(statistics.median, zip(*rows[way], strict=True))
        print(f"| {way} | {size:.1f} | {each:.2f} | {sending:.0f} | {taking:.0f} |")


def tools(folder: Path) -> None:
    """The commands' memory, on a run of ten steps of 2 GB."""
    subprocess.run(["cargo", "build", "--quiet", "--release"], cwd=PROJECT, check=True)
    tensors = {f"layers.{number}": torch.randn(10_000, 2000).bfloat16() for number in range(50)}
    store = parablob.Store(source := folder / "run", compress=True, delta=True)
    for step in range(10):
        for tensor in tensors.values():
            tensor.view(torch.int16).view(-1)[torch.randint(tensor.numel(), [200_000])] += 1
        store.save(step, tensors)
    del tensors, store
    heading("Tools on ten steps of 2 GB, stored as deltas")
    for title, line in {
        "store health": ["store", "health", source],
        "report": ["report", source, "--output", folder / "run.html"],
        "average": ["average", source, "--output", folder / "mean.pblob"],
        "store copy": ["store", "copy", source, folder / "mirror"],
    }.items():
        seconds, peak = run([PROJECT / "target/release/parablob", *line])
        note(f"`{title}`", f"{seconds:.0f} s, {peak / 1e6:.0f} MB")
