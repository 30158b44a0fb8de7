"""Two real ranks, each with half the rows of every tensor."""

import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import parablob
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from peers import Tensors
from race import Entry, evict, race, warm
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor


def ranks(tensors: Tensors, folder: Path) -> None:
    torch.save(tensors, folder / "model")
    torch.multiprocessing.spawn(_rank, (folder,), nprocs=2)


def _rank(rank: int, folder: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // 2))
    dist.init_process_group("gloo", f"file://{folder.absolute()}/meeting", world_size=2, rank=rank)
    mesh, ours, theirs = init_device_mesh("cpu", (2,)), folder / "ours", folder / "theirs"
    state = {
        name: distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None)
        for name, tensor in torch.load(folder / "model").items()
    }

    def entry(name: str, work: Callable[[], Any], prepare: Callable[[], Any]) -> Entry:
        """From when both ranks are ready until both are done."""
        return Entry(
            name, lambda: (work(), dist.barrier()), lambda: rank or prepare(), ready=dist.barrier
        )

    saves = [
        partial(parablob.dcp.save, state, ours, 1),
        partial(dcp.save, state, checkpoint_id=theirs),
    ]
    loads = [
        partial(parablob.dcp.load, state, ours, 1),
        partial(dcp.load, state, checkpoint_id=theirs),
    ]
    for title, calls, prepare in [
        ("Two ranks save, synced", saves, partial(shutil.rmtree, ignore_errors=True)),
        ("Two ranks load, cold", loads, evict),
        ("Two ranks load, warm", loads, warm),
    ]:
        cases = zip(["parablob", "DCP"], calls, [ours, theirs], strict=True)
        race(
            title,
            [entry(name, call, partial(prepare, path)) for name, call, path in cases],
            rank == 0,
        )
    dist.destroy_process_group()
