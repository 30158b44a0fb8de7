"""A training loop whose tensors are on the stand-in. It kills itself after the step it is told."""

import os
import signal
import sys

import parablob
import stand_in
import torch


def train(folder, until, *, overlap, killed_after=None):
    """With no folder it neither saves nor uses the stand-in."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 5000), torch.nn.BatchNorm1d(5000), torch.nn.Dropout()
    model = torch.nn.Sequential(*layers, torch.nn.Linear(5000, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    # torch computes at once, so the work that a card would run first has to be run by hand.
    optimizer.register_step_pre_hook(lambda *_: stand_in.stream.synchronize())
    objects = {"model": model, "optimizer": optimizer, "rng": parablob.GlobalRandom()}
    store = folder and parablob.Store(folder, keep_last=3)
    resumed = store and store.resume_into(objects)
    for step in range(resumed.step + 1 if resumed else 1, until + 1):
        stand_in.stream.synchronize()
        optimizer.zero_grad()
        model(torch.randn(8, 64)).square().mean().backward()
        optimizer.step()
        if store:
            moments = [each for state in optimizer.state.values() for each in state.values()]
            stand_in.delay(*model.state_dict().values(), *moments)
            store.save_async(step, objects, overlap=overlap)
        if step == killed_after:
            os.kill(os.getpid(), signal.SIGKILL)
    return model, store, resumed


if __name__ == "__main__":
    stand_in.let_torch_play_the_card()
    train(sys.argv[1], 12, overlap=True, killed_after=int(sys.argv[2]))
