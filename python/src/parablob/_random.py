"""The global random states, as something that can be saved."""

import random
import sys
from typing import Any

import numpy as np

from ._values.arrays import on_host

_LAZY_DEVICES = ("cuda", "xpu")
"""The modules of torch that start on first use, and have a generator for each device."""


def capture_rng(*, devices: bool = True) -> dict[str, Any]:
    """The states of Python's, NumPy's and, if it is in use, torch's global generators.

    Without `devices` it has only those of the host, from which a data loader draws.
    """
    state = peek_rng(devices=devices)
    # cuDNN's dropout in RNNs has a state that cannot be read, and that it seeds anew whenever a
    # CUDA generator is set. A resume sets them, so the run that saves must set them too, or the
    # two would draw different masks from here on.
    for device, each in enumerate(state.get("cuda", ())):
        sys.modules["torch"].cuda.set_rng_state(each, device)
    return state


def peek_rng(*, devices: bool = True) -> dict[str, Any]:
    """As `capture_rng`, but leaves cuDNN alone, so it may be called at steps that are not saved."""
    version, words, gauss = random.getstate()
    state = {
        "python": (version, np.array(words, dtype=np.uint32), gauss),
        "numpy": np.random.get_state(legacy=False),
    }
    if torch := sys.modules.get("torch"):
        state["torch"] = torch.get_rng_state()
        for name in _LAZY_DEVICES if devices else ():
            if (module := getattr(torch, name, None)) and module.is_initialized():
                state[name] = module.get_rng_state_all()
        if devices and torch.backends.mps.is_available():
            state["mps"] = torch.mps.get_rng_state()
    return state


def restore_rng(state: dict[str, Any]) -> None:
    """Sets the generators to a state from `capture_rng`, loaded to any device or framework."""
    version, words, gauss = state["python"]
    random.setstate((version, tuple(np.asarray(on_host(words)).tolist()), gauss))
    np.random.set_state(on_host(state["numpy"]))
    if state.get("torch") is not None:
        import torch

        def as_tensor(value: Any) -> torch.Tensor:
            return torch.tensor(on_host(value), device="cpu")

        torch.set_rng_state(as_tensor(state["torch"]))
        for name in _LAZY_DEVICES:
            if (
                state.get(name)
                and (devices := getattr(torch, name, None))
                and devices.is_available()
            ):
                # Until the device has started, torch queues these calls. It then runs any queued
                # `manual_seed` last, which would undo them.
                devices.init()
                for device, each in enumerate(state[name][: devices.device_count()]):
                    devices.set_rng_state(as_tensor(each), device)
        if "mps" in state and torch.backends.mps.is_available():
            torch.mps.set_rng_state(as_tensor(state["mps"]))


def is_captured(value: Any) -> bool:
    """Whether the value is a state that `capture_rng` made."""
    known = {"python", "numpy", "torch", "mps", *_LAZY_DEVICES}
    return (
        type(value) is dict
        and {"python", "numpy"} <= value.keys() <= known
        and type(value["python"]) is tuple
    )


class GlobalRandom:
    """Stands for the global generators among the objects of a save or a `resume_into`."""

    def state_dict(self) -> dict[str, Any]:
        return capture_rng()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        restore_rng(state)
