"""Trains with DeepSpeed on the CPU, and saves a ZeRO checkpoint beside what it should hold.

zero_run.py FOLDER RANKS STAGE PRECISION [WIDTH]
"""

import os
import sys
import tempfile

os.environ |= {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "TORCHDYNAMO_DISABLE": "1"}

import deepspeed
import torch
from deepspeed.utils import safe_get_full_optimizer_state
from torch import nn


class Model(nn.Module):
    """No size divides by the number of ranks."""

    def __init__(self, width):
        super().__init__()
        self.words = nn.Embedding(41, width)
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.hidden = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.head = nn.Linear(width, 41)
        self.head.weight = self.words.weight
        self.register_buffer("angles", torch.linspace(0, 1, 7))
        self.register_buffer("count", torch.tensor(3))

    def forward(self, tokens):
        logits = self.head(self.hidden(self.frozen(self.words(tokens)))) * self.gain
        return nn.functional.cross_entropy(logits.float(), tokens)


def train(rank, meeting, folder, ranks, stage, precision, width):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
    torch.distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=ranks)
    # That one needs a compiler.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    torch.manual_seed(0)
    model = Model(width)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    groups = [
        {"params": [weight for weight in trained.values() if (weight.dim() == 2) == decays]}
        for decays in (True, False)
    ]
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "bf16": {"enabled": precision == "bf16"},
        # Stage 3 then splits a group into several vectors.
        "zero_optimization": {"stage": stage, "sub_group_size": 20 * width},
    }
    optimizer = torch.optim.AdamW(groups)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    torch.manual_seed(rank)
    for _ in range(2):
        engine.backward(engine(torch.randint(41, (4,))))
        engine.step()
    engine.save_checkpoint(folder, client_state={"epoch": 5})
    if stage < 3:
        # By itself it finds the moments of the first group only.
        engine.optimizer._relink_hp_params_optimizer_state()
    moments = {
        f"{name}.{kind}": safe_get_full_optimizer_state(weight, kind).clone()
        for name, weight in trained.items()
        for kind in ("exp_avg", "exp_avg_sq")
    }
    if rank == 0:
        torch.save(moments, f"{folder}.moments.pt")


if __name__ == "__main__":
    folder, ranks, stage, precision, *width = sys.argv[1:]
    settings = (folder, int(ranks), int(stage), precision, int(width[0]) if width else 11)
    with tempfile.TemporaryDirectory() as place:
        torch.multiprocessing.spawn(train, (f"{place}/meeting", *settings), int(ranks))
