"""The global random states, as something that can be saved."""

import random
import sys
from typing import Any

import numpy as np


def capture_rng() -> dict[str, Any]:
    """The states of Python's, NumPy's and, if it is in use, torch's global generators."""
    version, words, gauss = random.getstate()
    state = {
        "python": (version, np.array(words, dtype=np.uint32), gauss),
        "numpy": np.random.get_state(legacy=False),
    }
    if torch := sys.modules.get("torch"):
        state["torch"] = torch.get_rng_state()
        if torch.cuda.is_initialized():
            state["cuda"] = torch.cuda.get_rng_state_all()
    return state


def restore_rng(state: dict[str, Any]) -> None:
    """Goes back to what `capture_rng` gave, whatever device or framework it was loaded to."""

    def on_host(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: on_host(item) for key, item in value.items()}
        return value.cpu().numpy() if hasattr(value, "cpu") else value

    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(on_host(state["numpy"]))
    if "torch" in state:
        import torch

        torch.set_rng_state(torch.tensor(on_host(state["torch"]), device="cpu"))
        for device, each in enumerate(state.get("cuda", [])[: torch.cuda.device_count()]):
            torch.cuda.set_rng_state(torch.tensor(on_host(each), device="cpu"), device)
