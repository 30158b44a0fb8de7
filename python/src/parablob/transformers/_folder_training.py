"""A call of `train` whose steps are stock `checkpoint-N` folders.

The stock code writes each step into a staging folder, with its large files held back. We add one
file for an exact resume, and the library writes the rest and renames the folder in the background.
"""

import os
from collections.abc import Callable
from typing import Any

from .. import _native
from .._encode import Encoder
from .._errors import warn
from .._run import FolderRun, StepLimit, weights_of
from ._overrides import reader_of_folder, reader_of_weights
from ._staging import Staging
from ._trained import adapters_of
from ._training import Training
from ._weights import AdapterNames, written_adapters


class FolderTraining(Training):
    run: FolderRun

    def __init__(self, trainer: Any, output: str) -> None:
        super().__init__(trainer, output, FolderRun(output))
        self.run.ranks.on_first(self.run.folders.recover)
        self._adapter_names: AdapterNames = {}
        self._adapter_names_are_for: object = None
        """The adapters and the trained tensors for which PEFT was last asked, which is slow."""
        self._causes_of_waits: set[str] = set()

    def _write(self, limit: StepLimit | None, write_stock_folder: Callable[[], None]) -> None:
        trainer, state, run = self._trainer, self._trainer.state, self.run
        own, best = self.batches.state(), state.best_model_checkpoint
        staging = self._stage(write_stock_folder)
        # If this step is the best, the stock code has recorded the staging folder's path as that.
        is_best_misnamed = state.best_model_checkpoint != best
        state.best_model_checkpoint = best
        every_rank = run.gathered(own)

        def commit() -> None:
            if is_best_misnamed:
                state.save_to_json(os.path.join(staging.folder, "trainer_state.json"))
            rest: dict[str, Any] = {} if trainer.args.save_only_model else {"ranks": every_rank}
            rest |= self._outside() | self._omitted()
            staging.files[run.folders.RESUME_FILE] = _native.Contents(rest, Encoder(), None)
            run.folders.save_async(staging.folder, list(staging.files.items()), limit)

        run.ranks.on_first(commit)
        run.last_step = state.global_step
        reader = "push_to_hub" if staging.wants_push else reader_of_folder(trainer)
        if reader:
            self._warn_of_a_wait(reader, "the checkpoint's folder")
        if run.ranks.any(reader is not None):
            run.wait()
        if staging.wants_push:
            trainer._push_from_checkpoint(run.name_of(state.global_step))

    def _stage(self, write_stock_folder: Callable[[], None]) -> Staging:
        """Lets the stock code save the step, into a new staging folder."""
        staging = Staging(self.run.new_staging(), self._trainer.state.global_step)
        if reader := reader_of_weights(self._trainer):
            self._warn_of_a_wait(reader, "the weights")
        self.staging = staging
        try:
            with staging.taking_weights(at_once=reader is not None):
                write_stock_folder()
        finally:
            self.staging = None
        return staging

    def _omitted(self) -> dict[str, Any]:
        """What a resume of the model needs, and `save_pretrained` leaves out."""
        model, found = self.model, dict[str, Any]()
        if adapters := adapters_of(model):
            names = self.trained.names(model)
            if self._adapter_names_are_for != (list(adapters), names):
                self._adapter_names = written_adapters(model)
                self._adapter_names_are_for = (list(adapters), names)
            found["adapters"] = self._adapter_names
            written = {name for file in self._adapter_names.values() for name in file.values()}
            names = names - written
        else:
            names = set(getattr(model, "_keys_to_ignore_on_save", None) or ())
        if names:
            found["model"] = {
                name: each for name, each in weights_of(model).items() if name in names
            }
        return found

    def _warn_of_a_wait(self, cause: str, what: str) -> None:
        """Warns once for each cause, on the first rank."""
        if cause not in self._causes_of_waits and self.run.ranks.rank == 0:
            warn("Wait", f"{cause} may read {what}, so training waits until that is written")
        self._causes_of_waits.add(cause)
