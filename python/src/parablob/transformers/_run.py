"""One call of `train`: its store, the step that it resumes from, and the steps that it saves."""

import dataclasses
import itertools
import json
import os
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from transformers import trainer_utils
from transformers.trainer_callback import ExportableState

from .. import _training
from .._checkpoint import Checkpoint
from .._errors import ExistsError, InvalidError
from .._places import STEP_OF_A_STORE
from .._store import Store
from ._batches import Batches
from ._model_files import ModelParts

_FINISHED = "run_finished"
"""A metric of the last step of a run that came to its end."""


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


def _make_room(path: str, above: int) -> None:
    """Steps of two runs must not mix, since a resume takes the highest."""
    store = Store(path)
    if not (steps := store.steps()) or steps[-1] <= above:
        return
    if _FINISHED not in store.history()[-1].metrics:
        raise ExistsError(
            f"{path} has a run that stopped at step {steps[-1]}; go on with "
            "resume_from_checkpoint=True, or remove that folder, or choose another output_dir"
        )
    names = (f"{path}.{number}" for number in itertools.count(1))
    aside = next(name for name in names if not os.path.lexists(name))
    os.rename(path, aside)
    warnings.warn(f"the steps of an earlier run are moved to {aside}", stacklevel=2)


class Run:
    def __init__(self, trainer: Any, path: str, resume: Any) -> None:
        self._trainer, self._path, self._options = trainer, path, trainer.store_options
        self.saved: Checkpoint | None = None
        """The step that the run resumes from."""
        self.stock_folder: str | None = None
        """Or else the stock Trainer's checkpoint."""
        self._choose(resume)
        self._parts: ModelParts | None = None
        self._tidier = ThreadPoolExecutor(1, "parablob-trainer")
        self._tidying: Future[None] | None = None
        self._steps = set(_training.on_first_rank(self._store.steps))
        self._is_first_save = True
        self.batches = Batches(
            self._own_state(), is_resumed=self.saved is not None or bool(self.stock_folder)
        )

    def _choose(self, resume: Any) -> None:
        path = self._path
        if isinstance(resume, os.PathLike):
            resume = os.fspath(resume)
        if resume is None or resume is False:
            _training.on_first_rank(lambda: _make_room(path, -1))
        elif isinstance(resume, str) and os.path.isfile(os.path.join(resume, "trainer_state.json")):
            self.stock_folder = resume
            with open(os.path.join(resume, "trainer_state.json"), encoding="utf-8") as file:
                step = json.load(file)["global_step"]
            _training.on_first_rank(lambda: _make_room(path, step))
        _training.on_first_rank(lambda: bool(Store(path)))
        self._store = self._source = Store(path, **self._options)
        if resume is None or resume is False or self.stock_folder:
            return
        if isinstance(resume, str) and resume != "latest" and not resume.isdecimal():
            named = not os.path.isdir(resume) and STEP_OF_A_STORE.fullmatch(resume)
            place, resume = (named[1], named[2]) if named else (resume, True)
            self._source = Store(place, create=False)
        step = _training.newest_whole(self._source) if resume is True else resume
        if step is None and self._source is self._store:
            self.stock_folder = trainer_utils.get_last_checkpoint(os.path.dirname(path))
            if self.stock_folder is None:
                warnings.warn(f"{path} has no step, so training starts afresh", stacklevel=4)
            return
        self.saved = self._source.open("latest" if step is None else step)
        if "trainer" not in self.saved:
            raise InvalidError(f"{self.saved!r} was not saved by parablob.transformers.Trainer")
        if not (os.path.isdir(self._source.path) and os.path.samefile(self._source.path, path)):
            _training.on_first_rank(lambda: _make_room(path, -1))
            self._store = Store(path, **self._options)

    def _own_state(self) -> dict[str, Any] | None:
        if self.saved is None:
            return None
        if not self._has("optimizer"):
            lost = "has only the model, so the optimizer and the schedule start afresh"
        elif len(every_rank := self.saved["ranks"]) != _training.ranks():
            lost = f"was saved by {len(every_rank)} ranks, so random states are not restored"
        else:
            own: dict[str, Any] = every_rank[_training.rank()]
            return own
        warnings.warn(f"{self.saved!r} {lost}", stacklevel=4)
        return None

    def _has(self, part: str) -> bool:
        assert self.saved is not None
        return any(name == part or name.startswith(f"{part}.") for name in self.saved)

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
        store, saved = self._source, self.saved
        if step is not None:
            self.settle()
            place, _, number = step.rpartition("@")
            store = Store(place, create=False)
            saved = store.open(number)
        assert saved is not None
        _training.load_model(store, saved, "model", self._model, self.parts().kept())

    def load_optimizer(self) -> None:
        trainer, saved = self._trainer, self.saved
        if saved is None or not self._has("optimizer"):
            return
        _training.load_optimizer(self._source, saved, "optimizer", self._model, trainer.optimizer)
        trainer.lr_scheduler.load_state_dict(saved["scheduler"])
        if trainer.accelerator.scaler is not None and self._has("scaler"):
            trainer.accelerator.scaler.load_state_dict(saved["scaler"])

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
        is_split, is_first = _training.has_shards(model), _training.rank() == 0
        if self._is_first_save and self.saved is not None:
            self._steps = {each for each in self._steps if each <= (self.saved.step or 0)}
        self._steps.add(step)
        if state.best_global_step in self._steps:
            state.best_model_checkpoint = f"{self._path}@{state.best_global_step}"
        every_rank = _training.gathered(self.batches.state())
        if not (is_split or is_first):
            return
        tensors, described = self.parts().state()
        if not trainer.args.save_only_model:
            tensors["optimizer"] = _training.optimizer_state(model, trainer.optimizer, is_split)
            described |= {"scheduler": trainer.lr_scheduler.state_dict(), "ranks": every_rank}
            if trainer.accelerator.scaler is not None:
                described["scaler"] = trainer.accelerator.scaler.state_dict()
        state.stateful_callbacks = _exported([*trainer.callback_handler.callbacks, trainer.control])
        fields = {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
        described["trainer"] = json.dumps(fields)
        self._raise_failure(wait=False)
        contents = tensors | described if is_first else tensors
        if self._is_first_save and is_first:
            self._leave_later_steps()
        handle = _training.save(self._store, step, contents, _metrics(state), is_split)
        self._is_first_save = False
        earlier, best = self._tidying, state.best_model_checkpoint
        self._tidying = self._tidier.submit(self._tidy, earlier, handle, step, best)

    def _leave_later_steps(self) -> None:
        """They are of the branch that this run has left, or damaged."""
        if self.saved is not None and self.saved.step in self._store.steps():
            assert self.saved.step is not None
            if dropped := self._store.rewind(self.saved.step):
                warnings.warn(f"{self._path}: the later steps {dropped} are dropped", stacklevel=2)

    def _tidy(
        self, earlier: "Future[None] | None", handle: Any, step: int, best: str | None
    ) -> None:
        """Once a step is durable, drops the oldest as the stock Trainer does."""
        handle.result()
        if earlier:
            earlier.result()
        limit = self._trainer.args.save_total_limit
        if _training.rank() or not limit or limit < 0:
            return
        # The other object would first wait for any later save.
        store = Store(self._path)
        steps = [each for each in store.history() if each.step <= step and not each.pinned]
        spare = [
            each.step for each in steps if each.step != step and best != f"{self._path}@{each.step}"
        ]
        for number in spare[: max(len(steps) - limit, 0)]:
            store.remove(number)

    def _raise_failure(self, *, wait: bool) -> None:
        if self._tidying and (wait or self._tidying.done()):
            tidying, self._tidying = self._tidying, None
            tidying.result()

    def settle(self) -> None:
        """Every rank waits until the steps are durable."""
        _training.on_first_rank(lambda: self._raise_failure(wait=True))
        self._raise_failure(wait=True)

    def finish(self) -> None:
        self.settle()
        if _training.rank() == 0 and self._store.steps():
            self._store.set_metrics("latest", {_FINISHED: 1})

    def close(self) -> None:
        """After a failure too, so it uses no collective."""
        self._tidier.shutdown()
        self._raise_failure(wait=True)
