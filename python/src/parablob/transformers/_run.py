"""One call of `train`: its store, the step that it resumes from, and the steps that it saves."""

import dataclasses
import itertools
import json
import os
from typing import Any

from transformers import trainer_utils
from transformers.trainer_callback import ExportableState

from .. import _native
from .._checkpoint import Checkpoint
from .._errors import InvalidError, warn
from .._run import Run, is_sharded, optimizer_state, weights_of
from .._store import Store
from ._batches import Batches
from ._model_files import ModelParts

_ADVICE = "go on with resume_from_checkpoint=True, or remove it, or choose another output_dir"


def _metrics(state: Any) -> dict[str, float]:
    latest = itertools.takewhile(
        lambda entry: entry.get("step") == state.global_step, reversed(state.log_history)
    )
    items = (item for entry in latest for item in entry.items() if item[0] != "step")
    return {name: value for name, value in items if isinstance(value, int | float)}


def _exported(callbacks: list[Any]) -> dict[str, Any]:
    found: dict[str, list[Any]] = {}
    for callback in callbacks:
        if isinstance(callback, ExportableState):
            found.setdefault(type(callback).__name__, []).append(callback.state())
    return {name: states if len(states) > 1 else states[0] for name, states in found.items()}


class Training:
    def __init__(self, trainer: Any, path: str, resume: Any) -> None:
        self._trainer, self._path = trainer, path
        self.run = Run(Store(path, **trainer.store_options))
        self._source = self.run.store
        self.saved: Checkpoint | None = None
        """The step that the run resumes from."""

        self.stock_folder: str | None = None
        """Or else the stock Trainer's checkpoint."""

        self._choose(os.fspath(resume) if isinstance(resume, os.PathLike) else resume)
        start = None if self.saved is None else self.saved.step
        if self.stock_folder:
            with open(os.path.join(self.stock_folder, "trainer_state.json"), "rb") as file:
                start = json.load(file)["global_step"]
        is_own = self.saved is not None and self._source is self.run.store
        self.run.begin(start, is_own=is_own, advice=_ADVICE)
        steps = self.run.ranks.on_first(self.run.store.steps)
        self._steps = {step for step in steps if step <= (start or 0)}
        self._parts: ModelParts | None = None
        self.batches = Batches(self._own_state(), is_resumed=start is not None)

    def _choose(self, resume: Any) -> None:
        if resume is None or resume is False:
            return
        if isinstance(resume, str) and os.path.isfile(os.path.join(resume, "trainer_state.json")):
            self.stock_folder = resume
            return
        if isinstance(resume, str) and resume != "latest" and not resume.isdecimal():
            place, resume = _native.split_step(resume) or (resume, True)
            if os.path.realpath(place) != os.path.realpath(self._path):
                self._source = Store(place, create=False)
        step = Run(self._source).newest_whole() if resume is True else resume
        if step is None and self._source is self.run.store:
            output = os.path.dirname(self._path)
            self.stock_folder = (
                trainer_utils.get_last_checkpoint(output) if os.path.isdir(output) else None
            )
            if self.stock_folder is None:
                warn("NotRestored", f"{self._path} has no step, so training starts afresh")
            return
        self.saved = self._source.open("latest" if step is None else step)
        if "trainer" not in self.saved:
            raise InvalidError(f"{self.saved!r} was not saved by parablob.transformers.Trainer")

    def _own_state(self) -> Any:
        if self.saved is None:
            return None
        if "optimizer" not in self.saved:
            lost = "has only the model, so the optimizer and the schedule start afresh"
            warn("NotRestored", f"{self.saved!r} {lost}")
            return None
        return self.run.own(self.saved["ranks"], "the random state")

    @property
    def _model(self) -> Any:
        trainer = self._trainer
        return trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)

    def parts(self) -> ModelParts:
        if self._parts is None:
            trainer = self._trainer
            processor = trainer.processing_class
            if processor is None:
                processor = getattr(trainer.data_collator, "tokenizer", None)
            self._parts = ModelParts(self._model, processor)
        return self._parts

    def load_model(self, step: str | None = None) -> None:
        """From the step that is resumed, or one that is named `STORE@STEP`."""
        saved, model, kept = self.saved, self._model, self.parts().kept()
        if step is not None:
            self.run.wait()
            place, _, number = step.rpartition("@")
            saved = Checkpoint(Store(place, create=False)._store.peek(int(number)), None, None)
        assert saved is not None
        if kept is not None:
            model = {name: value for name, value in weights_of(model).items() if name in kept}
        self.run.restore(saved, {"model": model}, cast=True)

    def load_optimizer(self) -> None:
        trainer, saved = self._trainer, self.saved
        if saved is None or "optimizer" not in saved:
            return
        objects = {"optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
        if trainer.accelerator.scaler is not None and "scaler" in saved:
            objects["scaler"] = trainer.accelerator.scaler
        self.run.restore(saved, objects, models=[self._model])

    def restore_callbacks(self) -> None:
        """Their counts, such as early stopping's, and not their settings, which may be new."""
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
        """The store may have moved since the best step's name was noted."""
        assert self.saved is not None
        name = json.loads(self.saved["trainer"])["best_model_checkpoint"] or ""
        number = name.rpartition("@")[2]
        if number.isdecimal() and int(number) in self._source.steps():
            self._trainer.state.best_model_checkpoint = f"{self._source.path}@{number}"

    def save(self) -> None:
        trainer, state = self._trainer, self._trainer.state
        step, model = state.global_step, self._model
        if self.saved is not None and self.saved.step == step:
            return
        self._steps.add(step)
        if state.best_global_step in self._steps:
            state.best_model_checkpoint = f"{self._path}@{state.best_global_step}"
        state.stateful_callbacks = _exported([*trainer.callback_handler.callbacks, trainer.control])
        every_rank = self.run.gathered(self.batches.state())

        def contents() -> dict[str, Any]:
            tensors, described = self.parts().state()
            if not trainer.args.save_only_model:
                tensors["optimizer"] = optimizer_state(trainer.optimizer, model)
                described |= {"scheduler": trainer.lr_scheduler, "ranks": every_rank}
                if trainer.accelerator.scaler is not None:
                    described["scaler"] = trainer.accelerator.scaler
            fields = {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
            return tensors | described | {"trainer": json.dumps(fields)} if every_rank else tensors

        count, best = trainer.args.save_total_limit or 0, state.best_model_checkpoint or ""
        is_best_here = best.startswith(f"{self._path}@")
        limit = (
            (count, int(best.rpartition("@")[2]) if is_best_here else None) if count > 0 else None
        )
        self.run.save(step, contents, _metrics(state), is_sharded=is_sharded(model), limit=limit)
