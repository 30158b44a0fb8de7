"""The callback that keeps a store."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, Literal

from .. import _native
from .._errors import UnsupportedError
from .._run import StoreRun
from .._store import Store
from ._files import CheckpointIO, ReadingSteps, installed
from ._loops import Loops, around

_CALLBACKS: Any = [
    each.callbacks.Checkpoint for each in installed("lightning.pytorch", "pytorch_lightning")
]
_Call = Callable[[], None]


def _and_then(stock: _Call, save: _Call) -> None:
    """Runs Lightning's end of a batch or an epoch, and then saves. Lightning answers SIGTERM by
    raising from there. The batch is complete by then, so it is saved in that case too.
    """
    try:
        stock()
    except SystemExit as leaving:
        if type(leaving).__name__ == "SIGTERMException":
            save()
        raise
    save()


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
        self._run = StoreRun(self.store)
        self._state: dict[str, Any] = {}
        self._saved: dict[str, Any] = {}
        self._loader_states: list[Any] = []
        """The first rank's loaders' states, as Lightning saved them."""
        self._hooks: contextlib.ExitStack | None = None

    def resume_path(self) -> str | None:
        """The highest step that verifies, for `fit(..., ckpt_path=)`. No steps give None."""
        step = self._run.newest_whole()
        return None if step is None else self._run.name_of(step)

    @property
    def best_model_path(self) -> str:
        """For `ckpt_path="best"`. With nothing monitored it is the last step, as in Lightning."""
        self.store.wait()
        best = self.store.best(self._monitor, self._mode) if self._monitor else None
        chosen = best or self.store.latest()
        return self._run.name_of(chosen.step) if chosen else ""

    @best_model_path.setter
    def best_model_path(self, path: str) -> None:
        """Ignores the value. A strategy that spawns its ranks assigns theirs here, and the store
        knows the best step already.
        """

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        strategy = trainer.strategy
        kinds = {cls.__name__ for cls in type(strategy).__mro__}
        if not kinds & {"SingleDeviceStrategy", "DDPStrategy"} or "DeepSpeedStrategy" in kinds:
            raise UnsupportedError(f"{type(strategy).__name__} writes checkpoints of its own")
        if not isinstance(strategy.checkpoint_io, CheckpointIO | ReadingSteps):
            strategy.checkpoint_io = ReadingSteps(strategy.checkpoint_io)
        self._saved = {}

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        loop = checkpoint.get("loops", {}).get("fit_loop", {})
        self._loader_states = loop.get("state_dict", {}).get("combined_loader", [])

    def _check(self, trainer: Any, loops: Loops) -> None:
        if self._every and not all(hasattr(loader, "state_dict") for loader in loops.loaders):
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
        loops.warn_of_what_cannot_be_exact(saves_in_mid_epoch=bool(self._every))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.fast_dev_run:
            return
        loops = Loops(trainer)
        self._check(trainer, loops)
        self._begin(trainer)
        saved, self._saved = self._saved, {}
        trainer.should_stop |= bool(saved) and loops.has_stopped_early()
        self._validated_at |= saved.get("validated_at", {})
        own = self._run.own(saved["rng"], "the random state") if saved else None

        def start_epoch(stock: _Call) -> None:
            if saved and not saved["is_mid_epoch"]:
                saved.clear()
                loops.go_on_after_an_epoch(own, self._loader_states)
            stock()

        def start_batches(stock: _Call) -> None:
            if saved:
                saved.clear()
                loops.go_on_in_mid_epoch(own, self._loader_states, stock)
            else:
                stock()
            loops.note_loader_states()

        def end_epoch(stock: _Call) -> None:
            if loops.is_epoch_over:
                _and_then(stock, lambda: self._save(trainer, loops, is_mid_epoch=False))
            else:
                stock()

        hooks = self._hooks = contextlib.ExitStack()
        hooks.enter_context(around(loops.fit, "on_advance_start", start_epoch))
        hooks.enter_context(around(loops.epoch, "on_run_start", start_batches))
        hooks.enter_context(around(loops.fit, "on_advance_end", end_epoch))
        hooks.enter_context(
            around(
                loops.epoch, "on_advance_end", lambda stock: self._end_batch(trainer, loops, stock)
            )
        )

    def _end_batch(self, trainer: Any, loops: Loops, stock: _Call) -> None:
        loops.add_earlier_sums()
        # Lightning validates when a run is stopped, which an unbroken run would not do at this
        # step. That validation is put off until after the save, so that it leaves no trace in it.
        validates_later = loops.is_validating_only_to_stop()

        def end_batch() -> None:
            if validates_later:
                trainer.should_stop = False
            stock()
            if validates_later:
                trainer.should_stop = True

        def save() -> None:
            is_due = self._every and self._run.is_due(trainer.global_step, self._every)
            if (is_due or loops.epoch.done) and not loops.is_epoch_over:
                self._save(trainer, loops, is_mid_epoch=True)

        _and_then(end_batch, save)
        loops.note_loader_states()
        if validates_later:
            loops.validate()
            self._run.wait()
            if trainer.is_global_zero and trainer.global_step == self._run.last_step:
                self.store.set_metrics(trainer.global_step, self._metrics_of_this_step(trainer))

    def _begin(self, trainer: Any) -> None:
        step, path = trainer.global_step, trainer.ckpt_path
        named = _native.split_step(path) if path else None
        is_own = named is not None and Store(named[0])._store.location == self.store._store.location
        advice = "pass ckpt_path=callback.resume_path() to fit, or choose another folder"
        self._run.begin(step if path or step else None, is_own=is_own, advice=advice)

    def _metrics_of_this_step(self, trainer: Any) -> dict[str, Any]:
        """The logged metrics, without those of a validation at an earlier step."""
        step = trainer.global_step
        return {
            name: value
            for name, value in trainer.callback_metrics.items()
            if value.numel() == 1 and self._validated_at.get(name, step) == step
        }

    def _save(self, trainer: Any, loops: Loops, *, is_mid_epoch: bool) -> None:
        every_rank = self._run.gathered(loops.own_state(is_mid_epoch=is_mid_epoch))
        self._state = {"rng": every_rank, "is_mid_epoch": is_mid_epoch}
        self._state["validated_at"] = dict(self._validated_at)
        try:
            checkpoint = trainer._checkpoint_connector.dump_checkpoint(False)
        finally:
            self._state = {}
        self._run.save(trainer.global_step, lambda: checkpoint, self._metrics_of_this_step(trainer))

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._before_validation = set(trainer.callback_metrics)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        """Notes the step at which each validation metric was measured. Lightning goes on showing
        such a metric at later steps, whose weights have not earned it.
        """
        for name in trainer.callback_metrics:
            if name in self._validated_at or name not in self._before_validation:
                self._validated_at[name] = trainer.global_step

    def _unhook(self) -> None:
        if self._hooks:
            self._hooks.close()
        self._hooks = None

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._unhook()
        self._run.wait()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._unhook()
        self._run.wait_alone()
