"""Lightning's checkpoints as verified files, or as the steps of a store.

The classes serve `lightning`, `pytorch_lightning` and Fabric, whichever are installed.
"""

from ._callback import StoreCheckpoint
from ._files import CheckpointIO, load_from_checkpoint

__all__ = ["CheckpointIO", "StoreCheckpoint", "load_from_checkpoint"]
