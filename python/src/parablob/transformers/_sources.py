"""The step that a Trainer starts from, which is in a store or is a `checkpoint-N` folder."""

import abc
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch

from .. import _native
from .._checkpoint import Checkpoint
from .._errors import AbsentError, DamagedError, InvalidError, UnsupportedError, warn
from .._files import open
from .._run import FolderRun, Run, StoreRun, step_of_folder
from .._store import Store
from ._trained import adapters_of, outside_the_model, trainable
from ._weights import Weights

STORE = "checkpoints"
_STATE = "trainer_state.json"
_RANDOM = "the random state"


class Source(abc.ABC):
    step: int
    best_name: str | None
    folder: str
    """The folder that the stock code is told to resume from. It reads `trainer_state.json` there by
    itself.
    """

    def __init__(self, run: Run, name: str) -> None:
        self.run, self.name = run, name
        self.extra_names: set[str] = set()
        """Tensors that the step holds though the model's files would not."""
        self._was_cast = False

    @abc.abstractmethod
    def own_state(self) -> Any:
        """This rank's random states and place in the data, if the step has them."""

    def _check_weights(self, weights: Weights, model: Any, *, is_shared: bool = False) -> None:
        """Fails if the step lacked a weight that is trained, and warns of other differences.
        `is_shared` says that the user's own code restores part of the model, so nothing counts as
        lacking.
        """
        self._was_cast = weights.was_cast
        lost = sorted(weights.missing & trainable(model))
        if lost and not is_shared:
            raise AbsentError(f"{self.name} lacks {len(lost)} trained weights, such as {lost[0]!r}")
        absent = lost if adapters_of(model) else sorted(weights.missing)
        if absent and not is_shared:
            warn("NotRestored", f"{self.name} lacks {len(absent)} tensors, such as {absent[0]!r}")
        if unused := weights.unused:
            warn("NotRestored", f"the model has no place for {unused[0]!r} of {self.name}")

    def _load_outside(self, saved: Checkpoint | None, optimizer: Any, model: Any) -> None:
        found = outside_the_model(optimizer, model)
        if saved is not None and "outside" in saved:
            self.run.restore(saved, {"outside": found}, cast=True)
        elif found:
            lost = f"{len(found)} parameters that are trained beside the model's"
            warn("NotRestored", f"{self.name} lacks {lost}")

    def _match_types(self, optimizer: Any) -> None:
        """If the weights were cast to another type, the optimizer's moments must follow. torch's
        own `load_state_dict` casts them to their parameters' type.
        """
        if self._was_cast:
            optimizer.load_state_dict(optimizer.state_dict())

    def _warn_of_only_a_model(self) -> None:
        lost = "has only the model, so the optimizer and the schedule start afresh"
        warn("NotRestored", f"{self.name} {lost}")


class StoreStep(Source):
    def __init__(self, run: StoreRun, saved: Checkpoint) -> None:
        if "trainer" not in saved or saved.step is None:
            raise InvalidError(f"{saved!r} was not saved by parablob.transformers.Trainer")
        super().__init__(run, run.name_of(saved.step))
        self.step, self._saved = saved.step, saved
        self._temporary = tempfile.TemporaryDirectory()
        self.folder = self._temporary.name
        state = json.loads(saved["trainer"])
        self.best_name = state["best_model_checkpoint"]
        # The best step's name is no folder, so the stock code would take that step for deleted.
        # It is hidden here, and `Training.find_best` puts it back.
        Path(self.folder, _STATE).write_text(json.dumps(state | {"best_model_checkpoint": None}))

    def own_state(self) -> Any:
        if "optimizer" in self._saved:
            return self.run.own(self._saved["ranks"], _RANDOM)
        self._warn_of_only_a_model()
        return None

    def load_model(self, model: Any) -> None:
        weights = Weights(self.run, model)
        weights.fill(self._saved, key="model")
        self._check_weights(weights, model)
        if adapters_of(model):
            self.extra_names = set(model.state_dict()) - weights.missing

    def load_optimizer(self, trainer: Any, model: Any) -> None:
        if "optimizer" in self._saved:
            objects = {"optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
            if trainer.accelerator.scaler is not None and "scaler" in self._saved:
                objects["scaler"] = trainer.accelerator.scaler
            self.run.restore(self._saved, objects, models=[model])
            self._load_outside(self._saved, trainer.optimizer, model)
            self._match_types(trainer.optimizer)


class FolderStep(Source):
    def __init__(self, run: Run, folder: str) -> None:
        super().__init__(run, folder)
        self.folder = folder
        state = json.loads(Path(folder, _STATE).read_bytes())
        self.step, self.best_name = state["global_step"], state.get("best_model_checkpoint")
        rest = os.path.join(folder, _native.Folders.RESUME_FILE)
        self._rest = open(rest) if os.path.exists(rest) else None
        """Our own file in the folder, which has what the stock Trainer does not save."""

    def _count_files(self, pattern: str) -> int:
        return len(list(Path(self.folder).glob(pattern)))

    def own_state(self) -> Any:
        if not self._count_files("optimizer*"):
            self._warn_of_only_a_model()
        elif self._rest is not None and "ranks" in self._rest:
            return self.run.own(self._rest["ranks"], _RANDOM)
        else:
            self.run.ranks.fit(self._count_files("rng_state*.pth"), _RANDOM, is_optional=True)
        return None

    def verify(self) -> None:
        """Verifies every file. This is needed before other code reads them, since only our own
        loads verify as they read.
        """
        self.run.ranks.on_first(lambda: _native.Folders.check(self.folder, []))

    def load_model(self, model: Any, *, is_shared: bool) -> bool:
        """Restores the model. Returns False, having done nothing, if the weights are in a form that
        only the stock code can read.
        """
        weights = Weights(self.run, model)
        if not weights.fill_from_folder(self.folder, self._rest):
            return False
        self._load_the_rest(weights)
        if self._rest is None:
            weights.missing -= set(getattr(model, "_keys_to_ignore_on_save", None) or ())
        self._check_weights(weights, model, is_shared=is_shared)
        return True

    def load_the_rest(self, model: Any) -> None:
        self._load_the_rest(Weights(self.run, model))

    def _load_the_rest(self, weights: Weights) -> None:
        if self._rest is not None and "model" in self._rest:
            before = set(weights.missing)
            weights.fill(self._rest, key="model")
            self.extra_names = before - weights.missing

    def load_optimizer(self, trainer: Any, model: Any) -> bool:
        """Restores the optimizer and the schedule. Returns False if the stock code has to, as when
        the file holds a class of the optimizer's own.
        """
        path = os.path.join(self.folder, "optimizer.pt")
        if not os.path.isfile(path):
            return False
        self._load_outside(self._rest, trainer.optimizer, model)
        try:
            saved = open(path)
            if any(kind == "UnknownClass" for kind, *_ in saved._file.warnings):
                return False
            self.run.restore(saved, trainer.optimizer, models=[model])
        except UnsupportedError:
            return False
        self._match_types(trainer.optimizer)
        schedule = torch.load(os.path.join(self.folder, "scheduler.pt"), weights_only=True)
        trainer.lr_scheduler.load_state_dict(schedule)
        return True


def run_at(path: str, own: Run) -> Run:
    """The run in an output folder or a store. It is `own` if that is where `own` saves."""
    inner = os.path.join(path, STORE)
    path = inner if not _native.is_address(path) and _native.is_store(inner) else path
    if os.path.realpath(path) == os.path.realpath(own.path):
        return own
    if _native.is_address(path) or _native.is_store(path):
        return StoreRun(Store(path, create=False))
    if not os.path.isdir(path):
        # This raises the error that says what is wrong with the name.
        open(f"{path}@latest")
    return FolderRun(path)


def _newest(run: Run, read_later: list[str] | None) -> Source | None:
    if isinstance(run, StoreRun):
        if read_later is None:
            step = run.newest_whole()
        else:
            found = run.resume(lambda file: None)
            step = found.step if found else None
        return None if step is None else StoreStep(run, run.store.open(step))
    assert isinstance(run, FolderRun)
    step = run.newest_whole(read_later or [])
    return None if step is None else FolderStep(run, run.name_of(step))


def _named_folder(folder: str, own: Run, read_later: list[str] | None) -> Source | None:
    parent = os.path.dirname(folder) or "."
    is_own = os.path.realpath(parent) == os.path.realpath(own.path)
    run = own if is_own and isinstance(own, FolderRun) else FolderRun(parent)
    try:
        run.ranks.on_first(lambda: _native.Folders.check(folder, read_later or []))
    except DamagedError as damage:
        # A script that names the newest folder, as `get_last_checkpoint` does, wants the newest
        # step that it can have. Damage in any other folder is an error.
        number, steps = step_of_folder(folder), run.steps()
        if number is None or not steps:
            raise
        is_newest, has_older = number >= steps[-1], steps[0] < number
        if not (is_newest and has_older):
            raise
        if number not in steps:
            warn("Damage", f"step {number} is passed over: {damage}")
        return _newest(run, read_later)
    return FolderStep(run, folder)


def choose(resume: Any, own: Run, output: str, read_later: list[str] | None) -> Source | None:
    """The step that `resume_from_checkpoint` means, or None to start from the beginning.

    `read_later` names the files that will be verified as they are loaded. With None, every file is
    verified now.
    """
    text = os.fspath(resume) if isinstance(resume, os.PathLike) else str(resume)
    if text.lower() in ("none", "false", ""):
        return None
    if text.lower() in ("true", "latest"):
        found = _newest(own, read_later)
        if found is None and isinstance(own, StoreRun):
            found = _newest(FolderRun(output), read_later)
        if found is None:
            warn("NotRestored", f"{output} has no step, so training starts afresh")
        return found
    if text.isdecimal() or text.startswith("best:"):
        text = f"{own.path}@{text}"
    elif not _native.is_address(text):
        text = os.path.normpath(text)
    is_step = step_of_folder(text) is not None and os.path.isdir(text)
    if is_step or (os.path.isfile(os.path.join(text, _STATE)) and not _is_output(text)):
        return _named_folder(text, own, read_later)
    place, name = _native.split_step(text) or (text, "latest")
    run = run_at(place, own)
    if name != "latest":
        if isinstance(run, StoreRun):
            return StoreStep(run, run.store.open(name))
        return _named_folder(run.name_of(open(text).step or 0), own, read_later)
    if run is own:
        return choose(True, own, output, read_later)
    if (found := _newest(run, read_later)) is None:
        raise AbsentError(f"{text} has no step to resume from")
    return found


def _is_output(folder: str) -> bool:
    """Whether a folder with a `trainer_state.json` is a whole run, and not one step. `save_state`
    leaves that file in the output folder too, beside the final model.
    """
    return bool(_native.Folders(folder).steps()) or _native.is_store(os.path.join(folder, STORE))
