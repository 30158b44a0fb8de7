"""A call of `train` whose steps go into a store. docs/trainers.md lists the keys of such a step."""

import dataclasses
import functools
import itertools
import json
import os
from collections.abc import Callable
from typing import Any

from transformers.trainer_callback import ExportableState

from .. import _native
from .._errors import UnsupportedError
from .._ranks import Ranks
from .._run import StepLimit, StoreRun, is_sharded, optimizer_state
from .._store import Store
from ._model_files import ModelParts
from ._overrides import overrides
from ._sources import STORE
from ._training import Training


def needs_a_store(trainer: Any, output: str) -> bool:
    """Whether the user asks for one, each rank has to save its shards, or the run has one."""
    if trainer.store_options is not None or trainer.is_fsdp_enabled or is_sharded(trainer.model):
        return True
    return Ranks().on_first(lambda: _native.is_store(os.path.join(output, STORE)))


def _refuse_what_needs_folders(trainer: Any) -> None:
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


def _metrics(state: Any) -> dict[str, float]:
    """The numbers that were logged at the current step."""
    latest = itertools.takewhile(
        lambda entry: entry.get("step") == state.global_step, reversed(state.log_history)
    )
    items = (item for entry in latest for item in entry.items() if item[0] != "step")
    return {name: value for name, value in items if isinstance(value, int | float)}


def _callback_states(callbacks: list[Any]) -> dict[str, Any]:
    """The callbacks' states as `TrainerState` holds them: a list only if a class has several."""
    found: dict[str, list[Any]] = {}
    for callback in callbacks:
        if isinstance(callback, ExportableState):
            found.setdefault(type(callback).__name__, []).append(callback.state())
    return {name: states if len(states) > 1 else states[0] for name, states in found.items()}


class StoreTraining(Training):
    run: StoreRun

    def __init__(self, trainer: Any, output: str) -> None:
        _refuse_what_needs_folders(trainer)
        store = Store(os.path.join(output, STORE), **trainer.store_options or {})
        super().__init__(trainer, output, StoreRun(store))

    @functools.cached_property
    def _model_parts(self) -> ModelParts:
        processor = self._trainer.processing_class
        if processor is None:
            processor = getattr(self._trainer.data_collator, "tokenizer", None)
        return ModelParts(self.model, processor, self.trained)

    def on_train_begin(self) -> None:
        super().on_train_begin()
        if self._trainer.args.save_strategy != "no":
            # A model that cannot be saved fails now, and not at the first checkpoint.
            self._model_parts.state()

    def _write(self, limit: StepLimit | None, write_stock_folder: Callable[[], None]) -> None:
        trainer, state, model = self._trainer, self._trainer.state, self.model
        if not state.is_hyper_param_search:
            trainer.store_flos()
        callbacks = [*trainer.callback_handler.callbacks, trainer.control]
        state.stateful_callbacks = _callback_states(callbacks)
        every_rank = self.run.gathered(self.batches.state())

        def contents() -> dict[str, Any]:
            tensors, described = self._model_parts.state()
            if not trainer.args.save_only_model:
                tensors["optimizer"] = optimizer_state(trainer.optimizer, model)
                described |= {"scheduler": trainer.lr_scheduler, "ranks": every_rank}
                described |= self._outside()
                if trainer.accelerator.scaler is not None:
                    described["scaler"] = trainer.accelerator.scaler
            if self.run.ranks.rank > 0:
                # The other ranks of a sharded run save only their shards.
                return tensors
            fields = {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
            return tensors | described | {"trainer": json.dumps(fields)}

        step = state.global_step
        self.run.save(step, contents, _metrics(state), is_sharded=is_sharded(model), limit=limit)
