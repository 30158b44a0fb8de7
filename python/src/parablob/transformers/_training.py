"""One call of `train`: its run, the step that it resumes from, and the steps that it saves."""

import dataclasses
import itertools
import json
import os
import re
from collections.abc import Callable
from typing import Any

from transformers.trainer_callback import ExportableState

from .. import _native
from .._checkpoint import Checkpoint
from .._encode import Encoder
from .._errors import UnsupportedError, warn
from .._run import FolderRun, Run, StoreRun, is_sharded, optimizer_state, weights_of
from .._store import Store
from ._batches import Batches
from ._model_files import ModelParts
from ._overrides import overrides, reader_of_folder, reader_of_weights
from ._sources import STORE, FolderStep, Source, StoreStep, choose, run_at
from ._staging import Staging
from ._trained import Trained, adapters_of, outside_the_model
from ._weights import WHOLE, AdapterNames, written_adapters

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


def _number_in(name: str | None) -> int | None:
    found = re.search(r"(?:@|checkpoint-)(\d+)$", name or "")
    return int(found[1]) if found else None


def _check_for_a_store(trainer: Any) -> None:
    """A store has no folder for the user's code to write to, read or upload."""
    args = trainer.args
    found = list(overrides(trainer, "_save", "save_model", "_load_from_checkpoint"))
    if args.push_to_hub and getattr(args.hub_strategy, "value", args.hub_strategy) != "end":
        found.append("push_to_hub, unless hub_strategy='end',")
    if found:
        raise UnsupportedError(
            f"{found[0]} needs checkpoint-N folders, and this run keeps a store, since it has "
            f"store_options, a sharded model or {os.path.join(args.output_dir, STORE)}"
        )


def _check_model(model: Any) -> None:
    if (getattr(model, "_tp_size", None) or 1) > 1 and not is_sharded(model):
        raise UnsupportedError(
            "the model is split by tensor parallelism into plain tensors, so no rank can save it"
        )


def _run_for(trainer: Any, output: str) -> Run:
    path, options = os.path.join(output, STORE), trainer.store_options
    is_split = trainer.is_fsdp_enabled or is_sharded(trainer.model)
    folders = FolderRun(output)
    if (
        options is None
        and not is_split
        and not folders.ranks.on_first(lambda: _native.is_store(path))
    ):
        folders.ranks.on_first(folders.folders.recover)
        return folders
    _check_for_a_store(trainer)
    return StoreRun(Store(path, **options or {}))


class Training:
    def __init__(self, trainer: Any, output: str) -> None:
        _check_model(trainer.model)
        self._trainer, self._output = trainer, output
        self.run = _run_for(trainer, output)
        self.source: Source | None = None
        self.batches = Batches(None, is_resumed=False)
        self.trained = Trained()
        self.trained.note_new_weights(self.model)
        self.staging: Staging | None = None
        """The folder that is being written."""
        self.wants_push = False
        self.is_loaded = False
        """Whether all that a resume reads has been read."""
        self.is_ending = False
        self.is_cut_short = False
        self._steps: set[int] = set()
        self._parts: ModelParts | None = None
        self._adapters: tuple[object, AdapterNames] = (None, {})
        self._said: set[str] = set()

    @property
    def model(self) -> Any:
        trainer = self._trainer
        return trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)

    def start_from(self, resume: Any, *, verifies_first: bool, reads_weights: bool) -> str | None:
        """Gives the folder for the stock code to resume from."""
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
        """What cannot be saved fails now, and not at the first checkpoint."""
        self.is_loaded, step = True, self._trainer.state.global_step
        # `auto_find_batch_size` starts again when memory runs out.
        if (self.run.last_step or 0) > step:
            self.run.begin(step, is_own=True, advice=_ADVICE)
            self._steps = {each for each in self._steps if each <= step}
        self.trained.known |= self.source.extra_names if self.source else set()
        self.trained.watch(self.model)
        if getattr(self._trainer.args, "sync_ref_model", False):
            warn("NotRestored", "sync_ref_model changes the reference model, which is in no step")
        if isinstance(self.run, StoreRun) and self._trainer.args.save_strategy != "no":
            self._model_parts().state()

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
        """The run may have moved since the best step's name was noted."""
        assert self.source is not None
        name, run, state = self.source.best_name, self.source.run, self._trainer.state
        if (number := _number_in(name)) in run.steps():
            state.best_model_checkpoint = run.name_of(number)
        elif name and (os.path.isdir(name) or _native.is_store(name.rpartition("@")[0] or name)):
            state.best_model_checkpoint = name

    def best(self) -> Source:
        self.run.wait()
        name = self._trainer.state.best_model_checkpoint
        if os.path.isdir(name):
            return FolderStep(self.run, name)
        place, _, number = name.rpartition("@")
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
        count, best = self._trainer.args.save_total_limit or 0, state.best_model_checkpoint
        number = _number_in(best)
        is_here = number is not None and best == self.run.name_of(number)
        limit = (count, number if is_here else None) if count > 0 else None
        if isinstance(self.run, StoreRun):
            self._save_to_store(self.run, limit)
        elif isinstance(self.run, FolderRun):
            self._save_folder(self.run, limit, write_stock_folder)

    def _model_parts(self) -> ModelParts:
        if self._parts is None:
            processor = self._trainer.processing_class
            if processor is None:
                processor = getattr(self._trainer.data_collator, "tokenizer", None)
            self._parts = ModelParts(self.model, processor, self.trained)
        return self._parts

    def _save_to_store(self, run: StoreRun, limit: Any) -> None:
        trainer, state, model = self._trainer, self._trainer.state, self.model
        if not state.is_hyper_param_search:
            trainer.store_flos()
        state.stateful_callbacks = _exported([*trainer.callback_handler.callbacks, trainer.control])
        every_rank = run.gathered(self.batches.state())

        def contents() -> dict[str, Any]:
            tensors, described = self._model_parts().state()
            if not trainer.args.save_only_model:
                tensors["optimizer"] = optimizer_state(trainer.optimizer, model)
                described |= {"scheduler": trainer.lr_scheduler, "ranks": every_rank}
                described |= self._outside()
                if trainer.accelerator.scaler is not None:
                    described["scaler"] = trainer.accelerator.scaler
            fields = {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
            return tensors | described | {"trainer": json.dumps(fields)} if every_rank else tensors

        step = state.global_step
        run.save(step, contents, _metrics(state), is_sharded=is_sharded(model), limit=limit)

    def _outside(self) -> dict[str, Any]:
        optimizer = self._trainer.optimizer
        found = outside_the_model(optimizer, self.model) if optimizer else []
        return {"outside": found} if found else {}

    def _omitted(self) -> dict[str, Any]:
        """What a resume of the model needs, and `save_pretrained` leaves out."""
        model, found = self.model, dict[str, Any]()
        if not (adapters := adapters_of(model)):
            names = set(getattr(model, "_keys_to_ignore_on_save", None) or ())
        else:
            names = self.trained.names(model)
            if self._adapters[0] != (key := (list(adapters), names)):
                self._adapters = key, written_adapters(model)
            found["adapters"] = files = self._adapters[1]
            names = names - {name for file in files.values() for name in file.values()}
        if names:
            found["model"] = {
                name: each for name, each in weights_of(model).items() if name in names
            }
        return found

    def _say_once(self, cause: str, what: str) -> None:
        if cause not in self._said and self.run.ranks.rank == 0:
            warn("Wait", f"{cause} may read {what}, so training waits until that is written")
        self._said.add(cause)

    def _save_folder(self, run: FolderRun, limit: Any, write_stock: Callable[[], None]) -> None:
        trainer, state, ranks = self._trainer, self._trainer.state, run.ranks
        own, best = self.batches.state(), state.best_model_checkpoint
        staging = Staging(run.new_staging(), state.global_step)
        if reader := reader_of_weights(trainer):
            self._say_once(reader, "the weights")
        self.staging, self.wants_push = staging, False
        try:
            with staging.taking_weights(at_once=reader is not None):
                write_stock()
        finally:
            self.staging = None
        # The stock code names the staging folder when this step is the best.
        is_misnamed, state.best_model_checkpoint = state.best_model_checkpoint != best, best
        every_rank = run.gathered(own)

        def commit() -> None:
            if is_misnamed:
                state.save_to_json(os.path.join(staging.folder, "trainer_state.json"))
            rest: dict[str, Any] = {} if trainer.args.save_only_model else {"ranks": every_rank}
            rest |= self._outside() | self._omitted()
            staging.files[run.folders.RESUME_FILE] = _native.Contents(rest, Encoder(), None)
            run.folders.save_async(staging.folder, list(staging.files.items()), limit)

        ranks.on_first(commit)
        run.last_step = state.global_step
        if reader := "push_to_hub" if self.wants_push else reader_of_folder(trainer):
            self._say_once(reader, "the checkpoint's folder")
        if ranks.any(reader is not None):
            run.wait()
        if self.wants_push:
            trainer._push_from_checkpoint(run.name_of(state.global_step))
