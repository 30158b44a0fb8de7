"""All that we override of the stock Trainer's private methods."""

import inspect
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import transformers

from .._errors import UnsupportedError
from ._run import Training

_SEAMS = {
    "_get_output_dir": ["trial"],
    "_save_checkpoint": ["model", "trial"],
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
    each_step = getattr(args.hub_strategy, "value", args.hub_strategy) != "end"
    refusals = {
        "DeepSpeed writes checkpoints of its own": args.deepspeed,
        "push_to_hub uploads checkpoint folders; set hub_strategy='end'": args.push_to_hub
        and each_step,
        "save_on_each_node: all ranks must see one store": args.save_on_each_node,
        "XLA is not served": args.device.type == "xla",
    }
    if reason := next((reason for reason, applies in refusals.items() if applies), None):
        raise UnsupportedError(f"parablob's Trainer cannot serve this run: {reason}")


def _check_trainer(trainer: Any) -> None:
    is_fsdp1 = trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2
    if is_fsdp1 or trainer.is_deepspeed_enabled:
        raise UnsupportedError("parablob's Trainer serves DDP and FSDP2, not FSDP1 or DeepSpeed")


class _Timing(transformers.TrainerCallback):
    def __init__(self, trainer: "TrainerMixin") -> None:
        self._trainer = trainer
        self._is_due = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """What cannot be saved fails now, and not at the first checkpoint."""
        if (run := self._trainer._run) and args.save_strategy != "no":
            run.parts().state()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """A resume from an epoch's last step would skip its evaluation, so the save waits."""
        if control.should_save and args.eval_strategy == "epoch" and state.epoch % 1 == 0:
            control.should_save, self._is_due = False, True

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save |= self._is_due
        self._is_due = False


_Base = transformers.Trainer if TYPE_CHECKING else object


class TrainerMixin(_Base):  # type: ignore[misc,valid-type]
    """Makes a Trainer keep a store in `OUTPUT_DIR/checkpoints`. List it first among the bases."""

    store_options: Mapping[str, Any] = MappingProxyType({})
    """Arguments of `parablob.Store`, such as `compress`."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        _check_seams(type(self))
        self._run: Training | None = None
        # The stock constructor would already make a repository on the Hub.
        for given in (*arguments, *named.values()):
            if isinstance(given, transformers.TrainingArguments):
                _check_arguments(given)
        super().__init__(*arguments, **named)
        _check_trainer(self)
        self.add_callback(_Timing(self))

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *rest: Any, **named: Any
    ) -> Any:
        """`resume_from_checkpoint` may also be a step's number, a store, or `STORE@STEP`."""
        if trial is not None and getattr(self.hp_search_backend, "value", None) != "optuna":
            raise UnsupportedError("of the searches, parablob's Trainer serves only Optuna's")
        run = self._run = Training(self, self._get_output_dir(trial), resume_from_checkpoint)
        try:
            with tempfile.TemporaryDirectory() as folder:
                # The stock code reads this file by itself, and no other that is absent.
                if run.saved is not None:
                    Path(folder, "trainer_state.json").write_text(run.saved["trainer"], "utf-8")
                start = run.stock_folder if run.saved is None else folder
                result = super().train(start, trial, *rest, **named)
            run.run.finish()
            return result
        finally:
            self._run = None
            run.run.store.wait()

    def _resumed(self) -> Training | None:
        return self._run if self._run and self._run.saved is not None else None

    def _get_output_dir(self, trial: Any) -> str:
        """The stock code also looks here for folders to delete, and finds none."""
        return os.path.join(super()._get_output_dir(trial), "checkpoints")

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._run is None:
            raise UnsupportedError("checkpoints are saved during train(); see save_model")
        if trial is None:
            self.store_flos()
        self._run.save()

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if run := self._resumed():
            run.load_model()
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if run := self._resumed():
            run.load_optimizer()
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_callback_state(self) -> None:
        super()._load_callback_state()
        if self._run:
            self._run.restore_callbacks()
        if run := self._resumed():
            run.find_best()

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._run:
            self._run.batches.restore_rng()
        if not self._resumed():
            super()._load_rng_state(checkpoint)

    def _load_best_model(self) -> None:
        best = self.state.best_model_checkpoint
        if self._run and not os.path.isdir(best):
            self._run.load_model(best)
        else:
            super()._load_best_model()

    def _is_over(self) -> bool:
        """The stock loop takes one more step after a resume from its last."""
        patient = (
            each
            for each in self.callback_handler.callbacks
            if isinstance(each, transformers.EarlyStoppingCallback)
        )
        return self.state.global_step >= self.state.max_steps or any(
            each.early_stopping_patience_counter >= max(each.early_stopping_patience, 1)
            for each in patient
        )

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        if self._resumed() and self._is_over():
            self.control.should_training_stop = True
            return [], None
        if self._run:
            epoch_iterator = self._run.batches.source(epoch_iterator, num_batches, self)
        return super().get_batch_samples(epoch_iterator, num_batches, device)


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer`, whose checkpoints are the steps of a store."""


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer`, whose checkpoints are the steps of a store."""
