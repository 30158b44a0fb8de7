"""Trains a small language model that can be stopped and resumed, bit for bit.

    python resume.py DIR --steps 40

It has what makes resuming hard: tied weights, BatchNorm, dropout, AdamW and a scheduler.
"""

import argparse
import random

import numpy as np
import parablob
import torch

WORDS, WIDTH = 50, 32


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(WORDS, WIDTH)
        self.body = torch.nn.Sequential(
            torch.nn.Linear(WIDTH, WIDTH),
            torch.nn.BatchNorm1d(WIDTH),
            torch.nn.GELU(),
            torch.nn.Dropout(0.2),
        )
        self.head = torch.nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, words: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(self.embedding(words)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir")
    parser.add_argument("--steps", type=int, default=40)
    arguments = parser.parse_args()

    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [15, 30], gamma=0.5)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    with parablob.Store(arguments.dir, keep_last=2, keep_best=("loss", "min", 1)) as store:
        start = 0
        if resumed := store.resume():
            for name, part in parts.items():
                part.load_state_dict(resumed.state[name])
            parablob.restore_rng(resumed.state["rng"])
            start = resumed.step
            print(f"resumed from step {start}")

        for step in range(start + 1, arguments.steps + 1):
            words = torch.from_numpy(np.random.randint(WORDS, size=random.randint(32, 64)))
            loss = torch.nn.functional.cross_entropy(model(words), (words + 1) % WORDS)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            if step % 10 == 0 or step == arguments.steps:
                state = {name: part.state_dict() for name, part in parts.items()}
                store.save_async(
                    step, state | {"rng": parablob.capture_rng()}, metrics={"loss": loss.item()}
                )
                print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
