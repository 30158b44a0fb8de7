"""Calls on all the ranks, and failures that all of them hear of."""

import pickle
import re
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from .._errors import DamagedError, Error, NotFoundError


class Disconnected(Error, RuntimeError):
    """A collective failed, as when a rank has died. torch's own error for it is a RuntimeError."""


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def portable(error: BaseException) -> BaseException:
    """The error, or a stand-in if it could not be sent to another rank."""
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return Error(f"{type(error).__name__}: {error}")
    return error


def of_rank(rank: int, error: BaseException) -> BaseException:
    if isinstance(error, Error) and is_distributed() and not re.match(r"rank \d+: ", str(error)):
        error.args = (f"rank {rank}: {error}",)
    return error


def failure_on_any_rank(
    call: Callable[..., Any], state_dict: Any, group: Any, **plugins: Any
) -> BaseException | None:
    """Returns a failure that all the ranks have heard of. Whatever is raised, they may not have."""
    try:
        call(state_dict, process_group=group, **plugins)
    except dcp.CheckpointException as wrapper:
        # The rank's own failure, since `except Exception` misses torch's wrapper around it.
        failures = {rank: error for rank, (error, _) in sorted(wrapper.failures.items())}
        # Damage makes a resume go on to an older step, so any other failure comes first.
        rank = min(
            failures, key=lambda rank: isinstance(failures[rank], DamagedError | NotFoundError)
        )
        return of_rank(rank, failures[rank])
    return None
