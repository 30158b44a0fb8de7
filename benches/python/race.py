"""Timing pieces of work in turns, so that all of them meet the same machine."""

import gc
import operator
import os
import shutil
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROUNDS = int(os.environ.get("ROUNDS", "7"))


@dataclass
class Entry:
    """Only `work` is timed. `before` runs first, `ready` just before it, and `after` last."""

    name: str
    work: Callable[[], Any]
    before: Callable[[], Any] = lambda: None
    after: Callable[[Any], Any] = lambda result: None
    ready: Callable[[], Any] = lambda: None
    elsewhere: bool = False
    """Whether the work is another process's, and returns its own seconds and peak memory."""


def files_of(path: Path) -> list[Path]:
    return list(path.iterdir()) if path.is_dir() else [path]


def remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in files_of(path))


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def evict(path: Path) -> None:
    for file in files_of(path):
        with file.open("rb") as opened:
            os.fsync(opened)
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(path: Path) -> None:
    buffer = bytearray(1 << 20)
    for file in files_of(path):
        with file.open("rb", buffering=0) as opened:
            while opened.readinto(buffer):
                pass


def _resident(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) << 10


def measured(work: Callable[[], Any]) -> tuple[Any, float, int]:
    """The result, the seconds, and how far the resident size rose."""
    Path("/proc/self/clear_refs").write_text("5")
    resident, start = _resident("VmRSS"), time.perf_counter()
    result = work()
    seconds = time.perf_counter() - start
    return result, seconds, max(0, _resident("VmHWM") - resident)


def _once(entry: Entry) -> tuple[float, int]:
    entry.before()
    # No entry inherits the garbage or the unwritten pages of the one before.
    gc.collect()
    os.sync()
    entry.ready()
    result, seconds, peak = measured(entry.work)
    entry.after(result)
    return result if entry.elsewhere else (seconds, peak)


def race(title: str, entries: list[Entry], report: bool = True, peaks: bool = False) -> None:
    """Prints a row. The first entry is ours, and the first round warms up.

    A ratio is the median of the rounds' ratios, since the machine's pace drifts between rounds.
    """
    rounds = [[_once(entry) for entry in entries] for _ in range(1 + ROUNDS)][1:]
    times = [[seconds for seconds, _ in results] for results in zip(*rounds, strict=True)]
    low, ours, high = statistics.quantiles(times[0])
    peak = statistics.median(results[0][1] for results in rounds) / 1e6
    ratios = ", ".join(
        f"{entry.name} {statistics.median(map(operator.truediv, seconds, times[0])):.2f}x"
        for entry, seconds in zip(entries[1:], times[1:], strict=True)
    )
    if peaks:
        ratios += f", in {statistics.median(results[1][1] for results in rounds) / 1e6:.0f} MB"
    timing = f"{ours * 1e3:.1f} ±{(high - low) / ours * 50:.0f}%"
    if report:
        print(f"| {title} | {timing} | {peak:.0f} | {ratios} |", flush=True)


def note(title: str, text: str) -> None:
    print(f"| {title} | | | {text} |", flush=True)


def heading(title: str) -> None:
    print(f"\n### {title}\n\n| Work | Our ms | Our peak MB | Their time over ours |")
    print("|---|--:|--:|---|")
