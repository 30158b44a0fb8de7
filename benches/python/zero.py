"""Has DeepSpeed save 500 million parameters from two ranks at stage 3: zero.py FOLDER"""

import os
import sys
import tempfile

import deepspeed
import torch


def save(rank: int, meeting: str, folder: str) -> None:
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    # That one needs a compiler.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    model = torch.nn.Sequential(*[torch.nn.Linear(3162, 3162) for _ in range(50)])
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": 3},
        "zero_allow_untested_optimizer": True,
    }
    # Neither tool reads an optimizer's moments, so there need be none.
    optimizer = torch.optim.SGD(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.save_checkpoint(folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as place:
        torch.multiprocessing.spawn(save, (f"{place}/meeting", sys.argv[1]), 2)
