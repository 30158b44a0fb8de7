"""Callbacks that keep a save at a moment from which a resume is exact."""

from typing import Any

import transformers

from .._ranks import Ranks


class Timing(transformers.TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._is_due = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if training := self._trainer._training:
            training.on_train_begin()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Puts off a save at an epoch's last step until its evaluation, which a resume skips."""
        if control.should_save and args.eval_strategy == "epoch" and state.epoch % 1 == 0:
            control.should_save, self._is_due = False, True

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save |= self._is_due
        self._is_due = False
        trainer, training = self._trainer, self._trainer._training
        if not training or not control.should_training_stop or trainer._is_over():
            return
        # The stock loop now evaluates a run that was stopped in mid-epoch, which an unbroken run
        # would not do. An evaluation draws random numbers, and may change the learning rate and the
        # best step, so the step is saved before it.
        is_mid_step = training.batches.fetched_at == state.global_step
        training.is_cut_short = is_mid_step or (state.epoch or 0) % 1 != 0
        if not training.is_cut_short:
            return
        if control.should_save and training.run.last_step != state.global_step:
            with training.batches.before_the_step(is_mid_step):
                trainer._save_checkpoint(trainer.model, trainer._trial)
            trainer.callback_handler.on_save(args, state, control)
        control.should_save = False

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        """Notices the end of training by the run's summary, which is logged before `on_train_end`
        and before the stock code deletes old checkpoints.
        """
        if "train_runtime" in (logs or {}) and (training := self._trainer._training):
            training.is_ending = True
            training.name_the_best()
            training.run.wait()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if training := self._trainer._training:
            training.is_ending = False


class Preempted(transformers.TrainerCallback):
    """Takes the place of `enable_jit_checkpoint`'s callback, whose ranks may save different steps.

    The stock manager still hears the signal.
    """

    def __init__(self, trainer: Any, jit_manager: Any) -> None:
        self._trainer, self.jit_manager = trainer, jit_manager

    def _save_if_asked(self, state: Any, control: Any, *, is_mid_step: bool) -> bool:
        trainer = self._trainer
        if not trainer._training or not Ranks().any(self.jit_manager.is_checkpoint_requested):
            return False
        self.jit_manager.is_checkpoint_requested = False
        control.should_training_stop = True
        with trainer._training.batches.before_the_step(is_mid_step):
            trainer._save_checkpoint(trainer.model, trainer._trial)
        trainer._training.run.wait()
        return True

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._save_if_asked(state, control, is_mid_step=True)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        """Saves in mid-step, unless the model has buffers. The forward pass may have changed those,
        so such a model finishes its step first.
        """
        modules = named["model"].modules()
        if not any(each._buffers.keys() - each._non_persistent_buffers_set for each in modules):
            self._save_if_asked(state, control, is_mid_step=True)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Saves at once, since the process may be killed before an evaluation ends. If one is due,
        the step is saved again after it, with its results.
        """
        if self._save_if_asked(state, control, is_mid_step=False):
            is_epochs_end = args.eval_strategy == "epoch" and state.epoch % 1 == 0
            control.should_save = control.should_evaluate or is_epochs_end

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._save_if_asked(state, control, is_mid_step=False):
            control.should_save = control.should_evaluate
