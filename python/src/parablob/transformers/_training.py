"""One call of `train`: its run, the step that it resumes from, and which step is the best.

How a step is written is left to `FolderTraining` and `StoreTraining`.
"""

import abc
import os
from collections.abc import Callable
from typing import Any

from .. import _native
from .._checkpoint import Checkpoint
from .._errors import UnsupportedError, warn
from .._run import Run, StepLimit, StoreRun, is_sharded, step_of_folder
from ._batches import Batches
from ._sources import FolderStep, Source, StoreStep, choose, run_at
from ._staging import Staging
from ._trained import Trained, outside_the_model
from ._weights import WHOLE

_ADVICE = "go on with resume_from_checkpoint=True, or remove it, or choose another output_dir"


def _sides_of(name: str) -> tuple[str, str]:
    """The store and the step of `STORE@STEP`. Any other name has no step."""
    return _native.split_step(name) or (name, "")


def _number_in(name: str | None) -> int | None:
    """The step's number in a name such as `STORE@500` or `OUTPUT/checkpoint-500`."""
    if name is None:
        return None
    _, step = _sides_of(name)
    return int(step) if step.isdecimal() else step_of_folder(name)


def check_model(model: Any) -> None:
    if (getattr(model, "_tp_size", None) or 1) > 1 and not is_sharded(model):
        raise UnsupportedError(
            "the model is split by tensor parallelism into plain tensors, so no rank can save it"
        )


class Training(abc.ABC):
    def __init__(self, trainer: Any, output: str, run: Run) -> None:
        self._trainer, self._output = trainer, output
        self.run = run
        self.source: Source | None = None
        """The step that the run resumes from."""
        self.batches = Batches(None, is_resumed=False)
        self.trained = Trained()
        self.trained.note_new_weights(self.model)
        self.staging: Staging | None = None
        """The folder that the stock code is writing at this moment. A store never has one."""
        self.is_loaded = False
        """Whether all that a resume reads has been read."""
        self.is_ending = False
        """Whether the stock code is tidying up after the last step."""
        self.is_cut_short = False
        """Whether the run was stopped in mid-epoch, and so is not finished."""
        self._steps: set[int] = set()
        """The steps that this run has saved, even if they have been pruned since."""

    @property
    def model(self) -> Any:
        trainer = self._trainer
        return trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)

    def start_from(self, resume: Any, *, verifies_first: bool, reads_weights: bool) -> str | None:
        """Chooses the step to resume from, and returns the folder for the stock code to read.

        Unless `verifies_first`, the optimizer is verified only as we load it, and so are the
        weights if it is we who read them (`reads_weights`).
        """
        later = ["optimizer.pt", *(WHOLE if reads_weights else ())]
        source = self.source = choose(
            resume, self.run, self._output, None if verifies_first else later
        )
        self.batches = Batches(
            source.own_state() if source else None, is_resumed=source is not None
        )
        if source is None and self._trainer.args.save_strategy != "no":
            self.begin()
        return source.folder if source else None

    def begin(self) -> None:
        """Makes way for new steps. A resumed run does so only once it has something to train."""
        if self.run.last_step is not None:
            return
        source = self.source
        start, is_own = (source.step, source.run is self.run) if source else (None, False)
        may_overwrite = getattr(self._trainer.args, "overwrite_output_dir", False)
        self.run.begin(start, is_own=is_own, advice=None if may_overwrite else _ADVICE)
        self._steps = {step for step in self.run.steps() if step <= (start or 0)}

    def on_train_begin(self) -> None:
        self.is_loaded, step = True, self._trainer.state.global_step
        # When memory runs out, `auto_find_batch_size` starts training again from the same step as
        # before. The steps that the failed try saved are then of a run that has been left.
        if (self.run.last_step or 0) > step:
            self.run.begin(step, is_own=True, advice=_ADVICE)
            self._steps = {each for each in self._steps if each <= step}
        self.trained.known |= self.source.extra_names if self.source else set()
        self.trained.watch(self.model)
        if getattr(self._trainer.args, "sync_ref_model", False):
            warn("NotRestored", "sync_ref_model changes the reference model, which is in no step")

    def restore_callbacks(self) -> None:
        """Restores the callbacks' counts, such as early stopping's. Their settings are left as they
        are, since the user may have changed them for this start.
        """
        trainer = self._trainer
        for name, states in trainer.state.stateful_callbacks.items():
            alike = (
                each for each in trainer.callback_handler.callbacks if type(each).__name__ == name
            )
            for callback, state in zip(
                alike, states if isinstance(states, list) else [states], strict=False
            ):
                vars(callback).update(state.get("attributes", {}))

    def find_best(self) -> None:
        """Names the best step anew after a resume, since the run's folder may have been moved since
        the old name was saved.
        """
        assert self.source is not None
        name, run, state = self.source.best_name, self.source.run, self._trainer.state
        if (number := _number_in(name)) in run.steps():
            state.best_model_checkpoint = run.name_of(number)
        elif name and (os.path.isdir(name) or _native.is_store(_sides_of(name)[0])):
            state.best_model_checkpoint = name

    def best(self) -> Source:
        self.run.wait()
        name = self._trainer.state.best_model_checkpoint
        if os.path.isdir(name):
            return FolderStep(self.run, name)
        place, number = _sides_of(name)
        run = run_at(place, self.run)
        assert isinstance(run, StoreRun)
        return StoreStep(run, Checkpoint(run.store._store.peek(int(number)), None, None))

    def name_the_best(self) -> None:
        state = self._trainer.state
        if state.best_global_step in self._steps:
            state.best_model_checkpoint = self.run.name_of(state.best_global_step)

    def save(self, write_stock_folder: Callable[[], None]) -> None:
        state = self._trainer.state
        if self.source is not None and self.source.step == state.global_step:
            return
        self.begin()
        self._steps.add(state.global_step)
        self.name_the_best()
        self._write(self._limit(), write_stock_folder)

    def _limit(self) -> StepLimit | None:
        count = self._trainer.args.save_total_limit or 0
        if count <= 0:
            return None
        best = self._trainer.state.best_model_checkpoint
        number = _number_in(best)
        is_of_this_run = number is not None and best == self.run.name_of(number)
        return count, number if is_of_this_run else None

    @abc.abstractmethod
    def _write(self, limit: StepLimit | None, write_stock_folder: Callable[[], None]) -> None:
        """Starts the background save of the current step."""

    def _outside(self) -> dict[str, Any]:
        """A step's entry for any parameters that are trained beside the model's."""
        optimizer = self._trainer.optimizer
        found = outside_the_model(optimizer, self.model) if optimizer else []
        return {"outside": found} if found else {}
