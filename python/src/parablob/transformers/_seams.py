"""All that we override of the stock Trainer's private methods."""

import inspect
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
import transformers

from .._errors import DamagedError, UnsupportedError
from ._folder_training import FolderTraining
from ._hub import without_stores
from ._overrides import overrides
from ._sources import FolderStep, StoreStep
from ._store_training import StoreTraining, needs_a_store
from ._timing import Preempted, Timing
from ._training import Training, check_model

_SEAMS = {
    "_get_output_dir": ["trial"],
    "_save_checkpoint": ["model", "trial"],
    "_save_optimizer_and_scheduler": ["output_dir"],
    "_push_from_checkpoint": ["checkpoint_folder"],
    "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
    "_load_optimizer_and_scheduler": ["checkpoint"],
    "_load_callback_state": [],
    "_load_rng_state": ["checkpoint"],
    "_load_best_model": [],
    "get_batch_samples": ["epoch_iterator", "num_batches", "device"],
}


def _check_seams(cls: type) -> None:
    for name, arguments in _SEAMS.items():
        method = getattr(transformers.Trainer, name, None)
        if method is None or list(inspect.signature(method).parameters)[1:] != arguments:
            raise UnsupportedError(
                f"Trainer.{name} has changed in transformers {transformers.__version__}; "
                "this parablob cannot save its runs"
            )
    bases = cls.__mro__
    if transformers.Trainer not in bases[bases.index(TrainerMixin) :]:
        raise UnsupportedError(f"TrainerMixin must come first among the bases of {cls.__name__}")


def _check_arguments(args: Any) -> None:
    refusals = {
        "DeepSpeed writes checkpoints of its own": args.deepspeed,
        "save_on_each_node: all ranks must see one output folder": args.save_on_each_node,
        "XLA is not served": args.device.type == "xla",
    }
    for reason, applies in refusals.items():
        if applies:
            raise UnsupportedError(f"parablob's Trainer cannot serve this run: {reason}")


def _check_trainer(trainer: Any) -> None:
    is_fsdp1 = trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2
    if is_fsdp1 or trainer.is_deepspeed_enabled:
        raise UnsupportedError("parablob's Trainer serves DDP and FSDP2, not FSDP1 or DeepSpeed")


def _training_for(trainer: Any, output: str) -> Training:
    check_model(trainer.model)
    if needs_a_store(trainer, output):
        return StoreTraining(trainer, output)
    return FolderTraining(trainer, output)


class _InPlaceOfStock(transformers.Trainer):
    """Our saves and loads. `TrainerMixin` puts this class just before the stock one among the
    bases, so an override in a subclass reaches these methods when it calls `super()`.
    """

    _training: Training | None = None

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        stock = super()._save_checkpoint
        if self._training:
            self._training.save(lambda: stock(model, trial))
            return
        # Some scripts save a last checkpoint after `train` has returned.
        training = self._training = _training_for(self, self._get_output_dir(trial))
        try:
            training.run.last_step = self.state.global_step
            training.save(lambda: stock(model, trial))
            training.run.wait()
        finally:
            self._training = None

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        staging = self._training and self._training.staging
        if staging and self.args.should_save:
            at_once = any(overrides(self, "_save_optimizer_and_scheduler"))
            path = os.path.join(output_dir, "optimizer.pt")
            if staging.write(path, self.optimizer.state_dict(), at_once=at_once):
                torch.save(self.lr_scheduler.state_dict(), os.path.join(output_dir, "scheduler.pt"))
                return
        super()._save_optimizer_and_scheduler(output_dir)

    def _load_folder(self, training: Training, step: FolderStep, stock: Any) -> None:
        is_shared = any(overrides(self, "_load_from_checkpoint", "_save", "save_model"))
        if self.is_fsdp_enabled or not step.load_model(training.model, is_shared=is_shared):
            step.verify()
            stock()
            step.load_the_rest(training.model)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        training, stock = self._training, super()._load_from_checkpoint
        step = training and training.source
        if training and isinstance(step, FolderStep) and step.folder == resume_from_checkpoint:
            self._load_folder(training, step, lambda: stock(resume_from_checkpoint, model))
        else:
            stock(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        training = self._training
        if training and isinstance(step := training.best(), FolderStep):
            self._load_folder(training, step, super()._load_best_model)
        else:
            super()._load_best_model()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        training = self._training
        step = training and training.source
        if training and isinstance(step, StoreStep):
            step.load_optimizer(self, training.model)
            return
        if training and isinstance(step, FolderStep) and step.folder == checkpoint:
            if not self.is_fsdp_enabled and step.load_optimizer(self, training.model):
                return
            step.verify()
        super()._load_optimizer_and_scheduler(checkpoint)


_Base = _InPlaceOfStock if TYPE_CHECKING else object


class TrainerMixin(_Base):  # type: ignore[misc,valid-type]
    """Makes a Trainer save in the background and verify a resume. List it as the first base."""

    _training: Training | None
    store_options: Mapping[str, Any] | None = None
    """Arguments of `parablob.Store`. Any dict puts the steps in `OUTPUT_DIR/checkpoints`."""

    def __init_subclass__(cls, **named: Any) -> None:
        super().__init_subclass__(**named)
        if issubclass(cls, transformers.Trainer) and not issubclass(cls, _InPlaceOfStock):
            others = (base for base in cls.__bases__ if base is not transformers.Trainer)
            order = cls.__mro__
            if order.index(TrainerMixin) < order.index(transformers.Trainer):
                cls.__bases__ = (*others, _InPlaceOfStock)

    def __init__(self, *arguments: Any, **named: Any) -> None:
        _check_seams(type(self))
        # The arguments are checked first, since the stock constructor may make a repository on the
        # Hub for a run that we then refuse.
        for given in (*arguments, *named.values()):
            if isinstance(given, transformers.TrainingArguments):
                _check_arguments(given)
        super().__init__(*arguments, **named)
        _check_trainer(self)
        callbacks = self.callback_handler.callbacks
        for at, callback in enumerate(callbacks):
            if type(callback).__name__ == "JITCheckpointCallback":
                callbacks[at] = Preempted(self, callback.jit_manager)
        self.add_callback(Timing(self))
        self._trial: Any = None

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *rest: Any, **named: Any
    ) -> Any:
        """`resume_from_checkpoint` may also be a step's number, a run, or `RUN@STEP`."""
        if trial is not None and getattr(self.hp_search_backend, "value", None) != "optuna":
            raise UnsupportedError("of the searches, parablob's Trainer serves only Optuna's")
        self._trial = trial
        training = self._training = _training_for(self, self._get_output_dir(trial))
        reads_weights = not self._has_another("_load_from_checkpoint")

        def attempt(*, verifies_first: bool) -> Any:
            start = training.start_from(
                resume_from_checkpoint, verifies_first=verifies_first, reads_weights=reads_weights
            )
            return super(TrainerMixin, self).train(start, trial, *rest, **named)

        try:
            try:
                # The step is verified as it is loaded, so that its bytes are read once.
                result = attempt(verifies_first=False)
            except DamagedError:
                if training.is_loaded:
                    raise
                # The failed try has left NEFTune's hook on the model, and the next adds another.
                if hook := getattr(self, "neftune_hook_handle", None):
                    hook.remove()
                result = attempt(verifies_first=True)
            is_finished = self._is_over() or not self.control.should_training_stop
            if is_finished and not training.is_cut_short and training.run.last_step is not None:
                training.run.finish()
            return result
        finally:
            self._training = None
            training.run.wait_alone()

    def _get_output_dir(self, trial: Any) -> str:
        """Where the stock code saves. During a save that is the staging folder. At the end of
        training it looks here for steps to delete, the newest among them, so it is then given a
        folder that does not exist.
        """
        training, output = self._training, super()._get_output_dir(trial)
        if training and training.staging:
            return training.staging.root
        return os.path.join(output, "_none") if training and training.is_ending else output

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._training and self._training.staging:
            strategy = getattr(self.args.hub_strategy, "value", self.args.hub_strategy)
            is_idle = self.push_in_progress is None or self.push_in_progress.is_done()
            wants = strategy != "end" and (is_idle or self.args.hub_always_push)
            self._training.staging.wants_push = wants and self.is_world_process_zero()
            return
        with without_stores():
            super()._push_from_checkpoint(checkpoint_folder)

    def push_to_hub(self, *arguments: Any, **named: Any) -> Any:
        with without_stores():
            return super().push_to_hub(*arguments, **named)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """Loads a store's step before any other library's override is reached, since that would
        look for files which such a step does not have.
        """
        training = self._training
        step = training and training.source
        if training and isinstance(step, StoreStep) and step.folder == resume_from_checkpoint:
            step.load_model(training.model)
        elif model is None:
            super()._load_from_checkpoint(resume_from_checkpoint)
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        training = self._training
        step = training.best() if training else None
        if training and isinstance(step, StoreStep):
            step.load_model(training.model)
            return
        if isinstance(step, FolderStep) and self._has_another("_load_best_model"):
            step.verify()
        super()._load_best_model()

    def _has_another(self, method: str) -> bool:
        """Whether a class other than ours and the stock one defines the method. Such a class may
        read the step's files by itself, without verifying them.
        """
        owners = {cls for cls in type(self).__mro__ if method in vars(cls)}
        return not owners <= {TrainerMixin, _InPlaceOfStock, transformers.Trainer}

    def _load_callback_state(self) -> None:
        super()._load_callback_state()
        if self._training and self._training.source:
            self._training.restore_callbacks()
            self._training.find_best()

    def _load_rng_state(self, checkpoint: str | None) -> None:
        training = self._training
        if training is None or not training.batches.is_exact:
            super()._load_rng_state(checkpoint)
        if training:
            training.batches.restore_rng()

    def _is_over(self) -> bool:
        """Whether the run has reached its last step or has stopped early. A resume must check this,
        since the stock loop would take one more step.
        """
        stoppers = (
            each
            for each in self.callback_handler.callbacks
            if isinstance(each, transformers.EarlyStoppingCallback)
        )
        return self.state.global_step >= self.state.max_steps or any(
            each.early_stopping_patience_counter >= max(each.early_stopping_patience, 1)
            for each in stoppers
        )

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        if training := self._training:
            if training.source and self._is_over():
                self.control.should_training_stop = True
                return [], None
            if self.args.save_strategy != "no":
                training.begin()
            with training.batches.fetching(epoch_iterator, num_batches, self) as iterator:
                return super().get_batch_samples(iterator, num_batches, device)
        return super().get_batch_samples(epoch_iterator, num_batches, device)


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer`, with checkpoints that are saved in the background and verified."""


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer`, with checkpoints as our `Trainer` has them."""
