"""Trains with FSDP2 on any number of ranks, and resumes on the same number or another.

torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 sharded.py DIR --steps 20
"""

import argparse

import parablob
import torch
import torch.distributed as dist
from parablob.dcp import PerRank
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def train(path: str, steps: int) -> dict[str, object]:
    torch.manual_seed(0)
    layers = [
        torch.nn.Linear(10, 301),
        torch.nn.ReLU(),
        torch.nn.Dropout(0.1),
        torch.nn.Linear(301, 301),
        torch.nn.Linear(301, 1),
    ]
    model = torch.nn.Sequential(*layers)
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(1 + dist.get_rank())

    def state() -> dict[str, object]:
        weights, moments = get_state_dict(model, optimizer)
        # On another number of ranks, each keeps the random state that it has.
        return {
            "model": weights,
            "optimizer": moments,
            "rng": PerRank(torch.get_rng_state(), optional=True),
        }

    store, loaded = parablob.Store(path, keep_last=3), state()
    start = parablob.dcp.load(loaded, store) or 0
    set_state_dict(
        model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
    torch.set_rng_state(loaded["rng"].value)

    pending = None
    for step in range(start + 1, steps + 1):
        inputs = torch.randn(16, 10)
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 5 == 0:
            pending = parablob.dcp.async_save(state(), store, step, metrics={"loss": loss.item()})
            if dist.get_rank() == 0:
                print(f"step {step}: loss {loss.item():.3f}")
    if pending:
        pending.result()
    return state()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    train(arguments.dir, arguments.steps)
    dist.destroy_process_group()
