"""Timing pieces of work in turns, so that all of them meet the same machine."""

import ctypes
import gc
import mmap
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROUNDS = int(os.environ.get("ROUNDS", "7"))
TOUCHED_BYTES = int(os.environ.get("TOUCHED_MIB", "1536")) << 20


@dataclass
class Entry:
    """Only `work` is timed. `before` runs first, `ready` just before it, and `after` last."""

    name: str
    work: Callable[[], Any]
    before: Callable[[], Any] = lambda: None
    after: Callable[[Any], Any] = lambda result: None
    ready: Callable[[], Any] = lambda: None
    returns_peak: bool = False
    """Whether the work is another process's, and returns its peak memory."""


def files_of(path: Path) -> list[Path]:
    return list(path.iterdir()) if path.is_dir() else [path]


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


def _touch_free_memory() -> None:
    """A virtual machine may hand idle memory back to its host, and pay dearly to have it again.

    Without this, an entry's time depends on how much memory the one before it happened to free.
    """
    with mmap.mmap(-1, TOUCHED_BYTES + 1, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        for offset in range(0, TOUCHED_BYTES, 1 << 20):
            memory[offset] = 1


def _once(entry: Entry) -> tuple[float, int]:
    """The seconds, and how far the resident size rose."""
    entry.before()
    # No entry inherits the heap or the unwritten pages of the one before.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    os.sync()
    _touch_free_memory()
    entry.ready()
    Path("/proc/self/clear_refs").write_text("5")
    resident, start = _resident("VmRSS"), time.perf_counter()
    result = entry.work()
    seconds, peak = time.perf_counter() - start, _resident("VmHWM")
    entry.after(result)
    return seconds, result if entry.returns_peak else max(0, peak - resident)


def race(title: str, entries: list[Entry], report: bool = True) -> None:
    """Prints a row for each entry. The first entry is ours, and the first round warms up."""
    rounds = [[_once(entry) for entry in entries] for _ in range(1 + ROUNDS)][1:]
    ours = statistics.median(results[0][0] for results in rounds)
    for entry, results in zip(entries, zip(*rounds, strict=True), strict=True) if report else ():
        low, median, high = statistics.quantiles(seconds for seconds, _ in results)
        timing = f"{median * 1e3:.1f} ±{(high - low) / median * 50:.0f}%"
        peak = statistics.median(peak for _, peak in results) / 1e6
        work, ratio = (title, "") if entry is entries[0] else ("", f"{median / ours:.2f}x")
        print(f"| {work} | {entry.name} | {timing} | {peak:.0f} | {ratio} |", flush=True)


def heading(title: str) -> None:
    print(f"\n### {title}\n\n| Work | By | ms | Peak MB | Our speed |\n|---|---|--:|--:|--:|")
