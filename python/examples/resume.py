"""Trains a small language model that can be stopped and resumed, bit for bit.

    python resume.py DIR --steps 40

It has what makes resuming hard: tied weights, BatchNorm, dropout, AdamW, a scheduler, and a
shuffled loader whose workers draw random numbers.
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


class Sentences(torch.utils.data.Dataset[torch.Tensor]):
    def __len__(self) -> int:
        return 52

    def __getitem__(self, index: int) -> torch.Tensor:
        return (index + random.randrange(3) + torch.from_numpy(np.random.permutation(8))) % WORDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()

    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [15, 30], gamma=0.5)
    loader = parablob.Resumable(
        torch.utils.data.DataLoader(Sentences(), 4, shuffle=True, num_workers=arguments.workers)
    )
    run = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    run |= {"rng": parablob.GlobalRandom()}

    with parablob.Store(arguments.dir, keep_last=2, keep_best=("loss", "min", 1)) as store:
        step = 0
        if resumed := store.resume_into(run):
            step = resumed.step
            print(f"resumed from step {step}")

        while step < arguments.steps:
            for batch in loader:
                words = batch.flatten()
                loss = torch.nn.functional.cross_entropy(model(words), (words + 1) % WORDS)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                scheduler.step()
                step += 1
                if step % 2 == 0 or step == arguments.steps:
                    store.save_async(step, run, metrics={"loss": loss})
                    print(f"step {step}: loss {loss.item():.3f}", flush=True)
                if step == arguments.steps:
                    break


if __name__ == "__main__":
    main()
