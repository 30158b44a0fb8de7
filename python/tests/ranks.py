"""Real processes on gloo, over loopback."""

import datetime
import multiprocessing
import os
import sys
import tempfile
import time

import torch
import torch.distributed as dist

# Forking from a server that has torch loaded starts a rank in milliseconds.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "torch.distributed.fsdp",
        "torch.distributed.checkpoint.state_dict",
        "parablob.dcp",
        "torch._dynamo",
    ]
)


def _rank(rank, ranks, meeting, environment, work, arguments):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{meeting}/file", datetime.timedelta(seconds=60), ranks, rank
    )
    work(*arguments)
    dist.barrier()
    sys.stdout.flush()
    os._exit(0)


def run(ranks, work, *arguments):
    """Runs `work` on every rank, and returns their exit codes."""
    with tempfile.TemporaryDirectory() as meeting:
        processes = [
            CONTEXT.Process(
                target=_rank, args=(rank, ranks, meeting, dict(os.environ), work, arguments)
            )
            for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + 180
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
        return [process.exitcode for process in processes]
