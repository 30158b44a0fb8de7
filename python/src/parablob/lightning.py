"""Lightning's checkpoints as .pblob files, or as the steps of a store.

The classes serve `lightning`, `pytorch_lightning` and Fabric, whichever are installed.
"""

import contextlib
import dataclasses
import importlib
import importlib.util
import io
import os
from collections.abc import Callable
from typing import Any, Literal

import torch

from . import _native
from ._errors import UnsupportedError
from ._files import load, save
from ._random import capture_rng, restore_rng
from ._run import Run
from ._store import Store
from ._types import PathLike, register

__all__ = ["CheckpointIO", "StoreCheckpoint", "load_from_checkpoint"]


def _installed(*names: str) -> list[Any]:
    present = [name for name in names if importlib.util.find_spec(name.partition(".")[0])]
    return [importlib.import_module(name) for name in present or names[:1]]


_FABRICS = _installed("lightning.fabric", "lightning_fabric")
_PLUGINS: Any = [fabric.plugins.CheckpointIO for fabric in _FABRICS]
_CALLBACKS: Any = [
    each.callbacks.Checkpoint for each in _installed("lightning.pytorch", "pytorch_lightning")
]

_AttributeDict = _FABRICS[0].utilities.AttributeDict
register(_AttributeDict, "lightning.AttributeDict", dict, _AttributeDict)


@dataclasses.dataclass
class _ToStore:
    save: Callable[[dict[str, Any]], object]


class CheckpointIO(*_PLUGINS):  # type: ignore[misc]
    """Each checkpoint is a file that stands alone. Those of `torch.save` load too."""

    def __init__(self, *, compress: bool = False) -> None:
        super().__init__()
        self._compress = compress

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None, **others: Any
    ) -> None:
        if isinstance(storage_options, _ToStore):
            storage_options.save(checkpoint)
            return
        if not _native.is_address(path):
            os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
        save(checkpoint, path, self._compress, format="pblob")

    def load_checkpoint(
        self,
        path: PathLike,
        map_location: Any = None,
        weights_only: bool | None = None,
        **others: Any,
    ) -> dict[str, Any]:
        checkpoint: dict[str, Any] = load(path, map_location)
        return checkpoint

    def remove_checkpoint(self, path: PathLike, **others: Any) -> None:
        filesystem = _FABRICS[0].utilities.cloud_io.get_filesystem(os.fspath(path))
        with contextlib.suppress(FileNotFoundError):
            filesystem.rm(os.fspath(path))


class StoreCheckpoint(*_CALLBACKS):  # type: ignore[misc]
    """Keeps a store, in the place of `ModelCheckpoint`'s files. Steps are saved in the background.

    It saves after each epoch, and after every so many steps if asked. The best step by `monitor` is
    kept too. Other arguments are those of `parablob.Store`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        every_n_train_steps: int | None = None,
        monitor: str | None = None,
        mode: Literal["min", "max"] = "min",
        **store_options: Any,
    ) -> None:
        best: dict[str, Any] = {"keep_best": (monitor, mode, 1)} if monitor else {}
        self.store = Store(path, **best | store_options)
        self._every, self._monitor, self._mode = every_n_train_steps, monitor, mode
        self._before_validation: set[str] = set()
        self._validated_at: dict[str, int] = {}
        self._run = Run(self.store)
        self._state: dict[str, Any] = {}
        self._saved: dict[str, Any] = {}

    def resume_path(self) -> str | None:
        """The highest step that verifies, for `fit(..., ckpt_path=)`. No steps give None."""
        step = self._run.newest_whole()
        return None if step is None else f"{self.store.path}@{step}"

    @property
    def best_model_path(self) -> str:
        """For `ckpt_path="best"`. With nothing monitored it is the last step, as in Lightning."""
        self.store.wait()
        best = self.store.best(self._monitor, self._mode) if self._monitor else None
        chosen = best or self.store.latest()
        return f"{self.store.path}@{chosen.step}" if chosen else ""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        strategy = trainer.strategy
        kinds = {cls.__name__ for cls in type(strategy).__mro__}
        if not kinds & {"SingleDeviceStrategy", "DDPStrategy"} or "DeepSpeedStrategy" in kinds:
            raise UnsupportedError(f"{type(strategy).__name__} writes checkpoints of its own")
        if type(strategy.checkpoint_io).__name__ == "TorchCheckpointIO":
            strategy.checkpoint_io = CheckpointIO()
        if not isinstance(strategy.checkpoint_io, CheckpointIO):
            raise UnsupportedError("StoreCheckpoint works only with parablob's CheckpointIO")

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        """This is the last hook before Lightning starts the loader, which draws."""
        if self._saved.get("rng"):
            self._saved["own"] = self._run.own(self._saved["rng"], "the random state")
        if self._saved.get("own"):
            restore_rng(self._saved["own"])

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        loaders = trainer.fit_loop._combined_loader.flattened
        if self._every and not all(hasattr(loader, "state_dict") for loader in loaders):
            raise UnsupportedError(
                "Lightning would start a plain loader's epoch again; to save every n steps, "
                "wrap it in parablob.Resumable"
            )
        is_mid_epoch = trainer.val_check_batch not in (trainer.num_training_batches, float("inf"))
        if self._monitor and trainer.enable_validation and is_mid_epoch:
            raise UnsupportedError(
                "no step is saved after a validation in mid-epoch, so the best would be missed; "
                "leave out monitor or val_check_interval"
            )
        self._begin(trainer)
        # In mid-epoch, the loader had made its draws before the save.
        if self._saved.get("is_mid_epoch") and self._saved.get("own"):
            restore_rng(self._saved["own"])
        self._saved = {}

    def _begin(self, trainer: Any) -> None:
        step, path = trainer.global_step, trainer.ckpt_path
        named = _native.split_step(path) if path else None
        is_own = named is not None and Store(named[0])._store.location == self.store._store.location
        advice = "pass ckpt_path=callback.resume_path() to fit, or choose another folder"
        self._run.begin(step if path or step else None, is_own=is_own, advice=advice)

    def _save(self, trainer: Any, *, is_mid_epoch: bool) -> None:
        if trainer.fast_dev_run:
            return
        step = self._run.last_step = trainer.global_step
        metrics = {
            name: value
            for name, value in trainer.callback_metrics.items()
            if value.numel() == 1 and self._validated_at.get(name, step) == step
        }
        self._state = {"rng": self._run.gathered(capture_rng()), "is_mid_epoch": is_mid_epoch}
        to_store = _ToStore(lambda state: self._run.save(step, lambda: state, metrics))
        try:
            trainer.save_checkpoint(
                f"{self.store.path}@{step}", weights_only=False, storage_options=to_store
            )
        finally:
            self._state = {}

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._before_validation = set(trainer.callback_metrics)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        """Lightning goes on showing these figures, which later weights have not earned."""
        for name in trainer.callback_metrics:
            if name in self._validated_at or name not in self._before_validation:
                self._validated_at[name] = trainer.global_step

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        is_due = self._every and self._run.is_due(trainer.global_step, self._every)
        if is_due and not trainer.is_last_batch:
            self._save(trainer, is_mid_epoch=True)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._save(trainer, is_mid_epoch=not trainer.is_last_batch)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._run.wait()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.store.wait()


def load_from_checkpoint(cls: Any, path: PathLike, **arguments: Any) -> Any:
    """As `cls.load_from_checkpoint`, which bypasses plugins and reads only pickles.

    It is given one in memory, made from the inert values that parablob has loaded.
    """
    pickled = io.BytesIO()
    torch.save(load(path), pickled)
    pickled.seek(0)
    return cls.load_from_checkpoint(pickled, weights_only=False, **arguments)
