"""Saving to and loading from MinIO at a distance, against s5cmd and rclone copying the same bytes.

    micromamba create -p target/buckets -c conda-forge minio-server s5cmd rclone
    PATH=target/buckets/bin:$PATH python benches/python/buckets.py

The peers copy to and from a file in memory, so no disk slows them. Each runs with its defaults, and
with more requests at a time.
"""

import argparse
import contextlib
import ctypes
import itertools
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import parablob
import torch
from race import ROUNDS, Entry, measured

KEY, SECRET, BUCKET = "parablob", "a-secret-for-benchmarks", "bench"
PEERS = {
    "s5cmd": "s5cmd --log error cp",
    "s5cmd, tuned": "s5cmd --log error cp --concurrency 16 --part-size 16",
    "rclone": "rclone copyto --no-check-dest",
    "rclone, tuned": "rclone copyto --no-check-dest --ignore-checksum --s3-disable-checksum"
    " --multi-thread-streams 16 --s3-upload-concurrency 16 --s3-chunk-size 16M",
}
State = dict[str, torch.Tensor]


@contextlib.contextmanager
def running(command: list[Any], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen([str(word) for word in command], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until_ready(port: int) -> None:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(600):
        with contextlib.suppress(OSError):
            opener.open(f"http://127.0.0.1:{port}/minio/health/cluster").close()
            return
        time.sleep(0.1)
    raise TimeoutError("MinIO did not start")


@contextlib.contextmanager
def distant_bucket(milliseconds: float) -> Iterator[None]:
    """Starts MinIO and the proxy, and points this process and its children at them alone."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as home:
        Path(home, "data", BUCKET).mkdir(parents=True)
        settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": home}
        settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "PATH": os.environ["PATH"]}
        server = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", f"{home}/data"]
        proxy = [sys.executable, Path(__file__).with_name("latency.py"), port, milliseconds]
        with (
            running(server, env=settings, stdout=subprocess.DEVNULL),
            running(proxy, stdout=subprocess.PIPE) as relay,
        ):
            assert relay.stdout
            point_at(f"http://127.0.0.1:{int(relay.stdout.readline())}")
            wait_until_ready(port)
            yield


def point_at(endpoint: str) -> None:
    for name in [name for name in os.environ if name.startswith(("AWS_", "RCLONE_"))]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID=KEY,
        AWS_SECRET_ACCESS_KEY=SECRET,
        AWS_REGION="us-east-1",
        AWS_ENDPOINT_URL=endpoint,
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_EC2_METADATA_DISABLED="true",
        S3_ENDPOINT_URL=endpoint,
        RCLONE_CONFIG=os.devnull,
        RCLONE_S3_PROVIDER="Minio",
        RCLONE_S3_ENDPOINT=endpoint,
        RCLONE_S3_ACCESS_KEY_ID=KEY,
        RCLONE_S3_SECRET_ACCESS_KEY=SECRET,
        RCLONE_S3_NO_CHECK_BUCKET="true",
        NO_PROXY="127.0.0.1",
    )


def copies(source: str, destination: str, after: Callable[[Any], Any]) -> list[Entry]:
    def entry(name: str, command: str) -> Entry:
        words = [*command.split(), source, destination]
        if words[0] == "rclone":
            words = [word.replace("s3://", ":s3:") for word in words]
        return Entry(name, lambda: subprocess.run(words, check=True), after=after)

    return [entry(name, command) for name, command in PEERS.items()]


def compare(title: str, size: int, ours: list[Entry], peers: list[Entry]) -> None:
    """As `race`, but several of our calls share the peers' turns, which are long."""
    results: dict[str, list[tuple[float, int]]] = {entry.name: [] for entry in ours + peers}
    for _ in range(ROUNDS):
        for entry in ours + peers:
            entry.before()
            os.sync()
            # Memory that the allocator has kept from an earlier entry would hide this one's peak.
            ctypes.CDLL(None).malloc_trim(0)
            result, seconds, peak = measured(entry.work)
            entry.after(result)
            del result
            results[entry.name].append((seconds, peak))
    rates = {name: [size / 1e6 / seconds for seconds, _ in runs] for name, runs in results.items()}
    best = max(statistics.median(rates[peer.name]) for peer in peers)
    print(f"\n| {title} | MB/s | Range | Of the best peer | Peak MB |\n|---|--:|--:|--:|--:|")
    for entry in ours + peers:
        own = rates[entry.name]
        rate = statistics.median(own)
        peak = f"{max(peak for _, peak in results[entry.name]) / 1e6:.0f}" if entry in ours else ""
        spread = f"{min(own):.0f} to {max(own):.0f}"
        print(f"| {entry.name} | {rate:.0f} | {spread} | {rate / best:.2f}x | {peak} |", flush=True)


def model(size: int, shape: tuple[int, int]) -> State:
    """Random tensors of one shape, no two of them equal."""
    first = torch.rand(shape)
    return {f"layers.{at}.weight": first + at for at in range(size // first.nbytes)}


def saves(state: State, local: Path) -> tuple[list[Entry], list[Entry]]:
    def empty_the_bucket(_: object) -> None:
        subprocess.run(["s5cmd", "--log", "error", "rm", f"s3://{BUCKET}/*"], check=True)

    runs = (f"s3://{BUCKET}/run-{number}" for number in itertools.count())
    calls: dict[str, Callable[[], Any]] = {
        "`save`": lambda: parablob.save(state, f"s3://{BUCKET}/new.pblob"),
        "A store's first `save`": lambda: parablob.Store(next(runs)).save(1, state),
    }
    parablob.save(state, local)
    ours = [Entry(name, call, after=empty_the_bucket) for name, call in calls.items()]
    return ours, copies(str(local), f"s3://{BUCKET}/copy", empty_the_bucket)


def loads(state: State, small: State, local: Path) -> tuple[list[Entry], list[Entry]]:
    file, run, many = (f"s3://{BUCKET}/{name}" for name in ("a.pblob", "run", "small.pblob"))
    stock = f"s3://{BUCKET}/a.safetensors"
    for address, saved in [(file, state), (stock, state), (many, small)]:
        parablob.save(saved, address)
    parablob.Store(run).save(1, state)
    target: State = {}

    def check(loaded: State, saved: State = state) -> None:
        for name, values in saved.items():
            assert torch.equal(loaded[name], values.to(loaded[name].dtype)), name
        target.clear()

    def into(name: str, source: str, make: Callable[[torch.Tensor], torch.Tensor]) -> Entry:
        return Entry(
            name,
            lambda: parablob.load_into(source, target, cast=True),
            before=lambda: target.update({key: make(values) for key, values in state.items()}),
            after=lambda _: check(target),
        )

    ours = [
        Entry("`load`", lambda: parablob.load(file), after=check),
        Entry("`load` of a step", lambda: parablob.Store(run).load(), after=check),
        Entry("`load` of safetensors", lambda: parablob.load(stock), after=check),
        Entry(
            "`load` of 64 KiB tensors",
            lambda: parablob.load(many),
            after=lambda it: check(it, small),
        ),
        into("`load_into`", file, torch.zeros_like),
        into("`load_into` of a step", f"{run}@1", torch.zeros_like),
        into(
            "`load_into`, cast to bfloat16",
            file,
            lambda it: torch.zeros_like(it, dtype=torch.bfloat16),
        ),
        into("`load_into`, with gaps between rows", file, with_gaps),
    ]
    return ours, copies(file, str(local), lambda _: local.unlink())


def with_gaps(like: torch.Tensor) -> torch.Tensor:
    """A target that is not contiguous, and so is filled through a buffer."""
    rows, columns = like.shape
    return torch.zeros(rows, columns + 16)[:, :columns]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["save", "load"])
    parser.add_argument("--megabytes", type=int, default=2048)
    parser.add_argument("--latency", type=float, default=50, help="milliseconds for a round trip")
    arguments = parser.parse_args()
    state = model(arguments.megabytes * 10**6, (2000, 4096))
    size = sum(values.nbytes for values in state.values())
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, distant_bucket(arguments.latency):
        local = Path(folder, "model.pblob")
        if arguments.only != "load":
            compare("Saving", size, *saves(state, local))
            local.unlink()
        if arguments.only != "save":
            compare("Loading", size, *loads(state, model(size, (128, 128)), local))


if __name__ == "__main__":
    main()
