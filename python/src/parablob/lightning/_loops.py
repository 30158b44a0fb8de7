"""All that we use of Lightning's private loops.

Its hooks come too early for an exact resume: validation and the plateau schedulers follow them. So
a step is saved after the loop's own end of a batch or an epoch. A resume then puts the loops into
the state of a run that never stopped, in place of Lightning's handling of a restart.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._errors import UnsupportedError, warn
from .._loader import Resumable, generator_states, set_generator_states
from .._random import capture_rng, restore_rng


@contextlib.contextmanager
def around(loop: Any, method: str, wrapper: Callable[..., None]) -> Iterator[None]:
    """Replaces a loop's method by `wrapper`, which is given a function that calls the original."""
    if (stock := getattr(loop, method, None)) is None:
        raise UnsupportedError(f"this Lightning has no {type(loop).__name__}.{method}")
    setattr(loop, method, lambda *arguments: wrapper(lambda: stock(*arguments)))
    try:
        yield
    finally:
        delattr(loop, method)


def _stop_restarting(loop: Any) -> None:
    loop._restarting = loop._loaded_from_state_dict = loop._resuming_from_checkpoint = False
    if hasattr(loop, "reset_restart_stage"):
        loop.reset_restart_stage()
    for inner in vars(loop).values():
        if hasattr(type(inner), "restarting"):
            _stop_restarting(inner)


class Loops:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.fit, self.epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._before_fetch: list[Any] = []
        self._sums: dict[str, Any] = {}
        self._replaced: dict[str, Any] = {}

    @property
    def loaders(self) -> list[Any]:
        return list(self.fit._combined_loader.flattened)

    @property
    def is_epoch_over(self) -> bool:
        return bool(self.epoch._num_ready_batches_reached())

    def _starts_epochs(self) -> Iterator[str]:
        """The classes whose `on_train_epoch_start` may set something that a step does not hold."""
        for each in (self._trainer.lightning_module, *self._trainer.callbacks):
            module = type(each).on_train_epoch_start.__module__
            is_lightnings = module.partition(".")[0] in ("lightning", "pytorch_lightning")
            if not is_lightnings or module.endswith(("stochastic_weight_avg", "finetuning")):
                yield type(each).__name__

    def has_stopped_early(self) -> bool:
        stoppers = self._trainer.early_stopping_callbacks
        return any(each.wait_count >= max(each.patience, 1) for each in stoppers)

    def warn_of_what_cannot_be_exact(self, *, saves_in_mid_epoch: bool) -> None:
        if saves_in_mid_epoch and (owner := next(self._starts_epochs(), None)):
            lost = f"a resume in mid-epoch does not run {owner}.on_train_epoch_start again"
            warn("NotRestored", f"{lost}; what that sets must be in a state_dict")
        validation = getattr(self.epoch.val_loop._combined_loader, "flattened", [])
        if any(getattr(each, "persistent_workers", False) for each in self.loaders + validation):
            lost = "persistent workers keep random states that no step can hold"
            warn("NotRestored", f"{lost}, so a resumed run may draw other numbers")
        if getattr(self._trainer, "_val_check_time_interval", None) is not None:
            warn("NotRestored", "validation goes by the clock, so no two runs need be the same")

    def is_validating_only_to_stop(self) -> bool:
        trainer = self._trainer
        if not (trainer.should_stop and self.epoch._should_check_val_fx(self.fit._data_fetcher)):
            return False
        trainer.should_stop = False
        is_due = self.epoch._should_check_val_fx(self.fit._data_fetcher)
        trainer.should_stop = True
        return not is_due

    def validate(self) -> None:
        """Runs the validation that was put off. The random states and the earlier metrics are kept,
        so it leaves no trace in the step that the end of the epoch saves.
        """
        trainer, drawn = self._trainer, capture_rng()
        before = dict(trainer.callback_metrics)
        trainer.validating = True
        self.epoch.val_loop.run()
        trainer.training = True
        restore_rng(drawn)
        after = trainer.callback_metrics.items()
        self._replaced = {
            name: before.get(name) for name, each in after if each is not before.get(name)
        }

    def _gradients(self) -> dict[str, Any]:
        """The gradients that have been accumulated, if the run is stopped between two updates."""
        if not self.epoch._should_accumulate():
            return {}
        named = self._trainer.lightning_module.named_parameters()
        return {name: each.grad.cpu() for name, each in named if each.grad is not None}

    def _loader_states(self) -> list[Any]:
        return [each.state_dict() for each in self.loaders if hasattr(each, "state_dict")]

    def _is_reading_ahead(self) -> bool:
        """Lightning fetches one batch ahead from a loader that has no length."""
        return bool(getattr(self.fit._data_fetcher, "batches", None))

    def note_loader_states(self) -> None:
        """Notes the loaders' states while a batch lies ready. That batch is trained on next, and by
        its end the loaders will have read one further, so a save then must use these states.
        """
        if self._is_reading_ahead():
            self._before_fetch = copy.deepcopy(self._loader_states())

    def _running_metrics(self) -> dict[str, Any]:
        results = self.epoch._results.items()
        return {name: each for name, each in results if each.is_tensor and each.meta.on_epoch}

    def own_state(self, *, is_mid_epoch: bool) -> dict[str, Any]:
        is_ahead = is_mid_epoch and self._is_reading_ahead()
        running = self._running_metrics() if is_mid_epoch else {}
        metrics = self._trainer.callback_metrics | self._replaced
        return capture_rng() | {
            "loop": {
                "places": self._before_fetch if is_ahead else self._loader_states(),
                "generators": [generator_states(each) for each in self.loaders],
                "gradients": self._gradients() if is_mid_epoch else {},
                "accumulation": self._trainer.accumulate_grad_batches,
                "reloaded_at": self.fit._last_train_dl_reload_epoch,
                "metrics": {name: each for name, each in metrics.items() if each is not None},
                "sums": {
                    name: (each.value, getattr(each, "cumulated_batch_size", 0))
                    for name, each in running.items()
                },
            }
        }

    def _restore_loaders(self, saved: dict[str, Any]) -> None:
        for loader, states in zip(self.loaders, saved.get("generators", ()), strict=False):
            set_generator_states(loader, states)
        # A plateau scheduler may need the metric of a validation that ran some epochs ago.
        self._trainer.callback_metrics.update(saved.get("metrics", {}))

    def _stateful(self, loader_states: list[Any]) -> Iterator[tuple[Any, Any]]:
        stateful = [each for each in self.loaders if hasattr(each, "state_dict")]
        return zip(stateful, loader_states, strict=False)

    def go_on_after_an_epoch(self, own: dict[str, Any] | None, loader_states: list[Any]) -> None:
        """Resumes from a step that was saved at an epoch's end. Call it before the next epoch
        starts.
        """
        saved = own.get("loop", {}) if own else {}
        for count in (self.fit.epoch_progress.total, self.fit.epoch_progress.current):
            count.completed = count.processed
        _stop_restarting(self.fit)
        self.fit._last_train_dl_reload_epoch = saved.get("reloaded_at", self._trainer.current_epoch)
        self._restore_loaders(saved)
        for loader, loader_state in self._stateful(saved.get("places", loader_states)):
            if isinstance(loader, Resumable):
                loader.load_state_dict(loader_state)
                loader._leave_the_pass()
        if own:
            restore_rng(own)

    def go_on_in_mid_epoch(
        self, own: dict[str, Any] | None, loader_states: list[Any], start: Callable[[], None]
    ) -> None:
        """Resumes from a step that was saved in mid-epoch. It is called in the place of `start`,
        Lightning's start of the loop over batches, by when the samplers have been told the epoch.
        """
        saved = own.get("loop", {}) if own else {}
        self.fit._last_train_dl_reload_epoch = saved.get("reloaded_at", self._trainer.current_epoch)
        self._restore_loaders(saved)
        for loader, loader_state in self._stateful(saved.get("places", loader_states)):
            loader.load_state_dict(loader_state)
        if not all(hasattr(loader, "state_dict") for loader in self.loaders):
            lost = "the step was saved in mid-epoch, and the loader starts its epoch again"
            warn("NotRestored", f"{lost}; wrap it in parablob.Resumable")
        iter(self.fit._data_fetcher)
        # Of several loaders, a shorter one may have ended its pass, and must not begin the next.
        for at, loader in enumerate(self.loaders):
            if isinstance(loader, Resumable) and loader._start is None:
                self.fit._combined_loader._iterator.iterators[at] = iter(())
        trainer = self._trainer
        trainer.accumulate_grad_batches = saved.get("accumulation", trainer.accumulate_grad_batches)
        start()
        _stop_restarting(self.fit)
        for name, gradient in saved.get("gradients", {}).items():
            parameter = self._trainer.lightning_module.get_parameter(name)
            parameter.grad = gradient.to(parameter.device)
        self._sums = dict(saved.get("sums", {}))
        if own:
            restore_rng(own)

    def add_earlier_sums(self) -> None:
        """Adds the sums from before a resume to the metrics that Lightning reduces over the epoch.
        Each such metric exists again only once a batch has logged it, so this runs after each
        batch.
        """
        if not self._sums:
            return
        for name, metric in self._running_metrics().items():
            if (earlier := self._sums.pop(name, None)) is None:
                continue
            meta, value = metric.meta, earlier[0].to(metric.value.device)
            if meta.is_max_reduction:
                metric.value = torch.max(metric.value, value)
            elif meta.is_min_reduction:
                metric.value = torch.min(metric.value, value)
            else:
                metric.value = value + metric.value
            if meta.is_mean_reduction:
                metric.cumulated_batch_size = metric.cumulated_batch_size + int(earlier[1])
            metric._computed = None
