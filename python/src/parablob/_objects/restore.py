"""Restoring live objects from a checkpoint, on one rank or many, in four phases.

1. *Plan:* each rank pairs its objects with the saved names. Only a hook makes it write yet.
2. *Judge:* the first rank decides whether the names that were not paired are an error.
3. *Fill:* the library reads the tensors into their targets.
4. *Finish:* everything else is restored, such as plain values and calls of `load_state_dict`.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .. import _native
from .._encode import is_a
from .._errors import AbsentError, Error, MismatchError, warn
from .._ranks import Ranks
from .survey import Survey
from .walker import Walker

Rename = Callable[[str], str | None] | Mapping[str, str | None]


@dataclass(frozen=True)
class LoadReport:
    """The names that a load that is not strict could not pair up."""

    missing: list[str]
    unused: list[str]


@dataclass
class _Unpaired:
    """The objects of one rank that have no saved value, and the saved values with no object."""

    missing: list[str]
    unused: list[str]
    parts: list[str] | None
    """The top-level keys of the rank's objects. Saved keys that no rank has may go unused."""

    is_strict: bool
    has_own_values: bool


def _listed(names: list[str]) -> str:
    return f"{names[:5]} and {len(names) - 5} more" if len(names) > 5 else f"{names}"


def _complaint(report: LoadReport) -> str:
    lists = {"missing from the state": report.missing, "in the state but not loaded": report.unused}
    return "; ".join(f"{what}: {_listed(names)}" for what, names in lists.items() if names)


def judge(every_rank: Sequence[_Unpaired]) -> LoadReport:
    """Joins the ranks' findings, and raises if strict. A value is unused if no rank uses it."""
    unused = set.intersection(*(set(each.unused) for each in every_rank))
    if all(each.parts is not None for each in every_rank):
        parts = tuple(f"{part}." for each in every_rank for part in each.parts or ())
        unused = {name for name in unused if f"{name}.".startswith(parts)}
    missing = dict.fromkeys(name for each in every_rank for name in each.missing)
    report = LoadReport(list(missing), [name for name in every_rank[0].unused if name in unused])
    if (missing or unused) and any(each.is_strict for each in every_rank):
        kind = AbsentError if missing else MismatchError
        raise kind(f"{_complaint(report)}; pass strict=False to load the rest")
    return report


@contextlib.contextmanager
def _in_file(file: _native.File) -> Iterator[None]:
    """Adds the file's name to a mismatch that is raised within the block."""
    try:
        yield
    except MismatchError as error:
        if error.file is None:
            error.file, error.args = file.path, (f"{file.path}: {error}",)
        if file.format == "gguf" and not isinstance(error, AbsentError):
            error.args = (f"{error}; `parablob convert --dtype` expands quantized tensors",)
        raise


def load_like(file: _native.File, like: Any, key: str | None) -> Any:
    from .jax_trees import tree_like

    with _in_file(file):
        plan = _native.Plan(file, key=key, rename=None, cast=False)
        tree = tree_like(plan, None, like)
        missing, blobs, values = plan.report()
        if complaint := _complaint(LoadReport(missing, blobs + values)):
            raise MismatchError(f"{complaint}; key= chooses one part of a checkpoint")
    return tree


@dataclass(kw_only=True)
class Restore:
    """Restores objects from a checkpoint, or from one after another. Use it in a `with` block."""

    objects: Any
    strict: bool = True
    key: str | None = None
    rename: Rename | None = None
    cast: bool = False
    device: Any = None
    is_resume: bool = True
    """Whether plain values are restored too, and saved parts that a dict lacks are left out."""

    is_follower: bool = False
    fills_states: bool = False
    """Whether `load_state_dict` is given the object's own tensors, filled, as under torch's DCP."""

    ranks: Ranks | None = None
    """The ranks that load together. If given, the objects may hold an optimizer's `state_dict`."""

    models: Sequence[Any] = ()
    """Modules that are not restored, but give the names of the optimizers' parameters."""

    def __post_init__(self) -> None:
        self._walker: Walker | None = None
        self._survey: Survey | None = None
        self._has_written = False

    def survey(self) -> Survey:
        """Examines the objects, and raises if no checkpoint could restore them.

        The result is kept until a restore has finished, since that changes the objects.
        """
        if self._survey is None:
            survey = Survey(is_resume=self.is_resume, takes_state_dicts=self.ranks is not None)
            for model in self.models:
                survey.add_module(model)
            survey.of(self.objects, None)
            self._survey = survey
        return self._survey

    def _plan_for(self, file: _native.File) -> _native.Plan:
        rename = dict(self.rename) if isinstance(self.rename, Mapping) else self.rename
        plan = _native.Plan(file, key=self.key, rename=rename, cast=self.cast)
        if (
            self.is_follower
            and not (self.key or rename)
            and is_a(self.objects, "torch.nn", "Module")
        ):
            # A step usually holds a whole training state. A module that follows it is filled from
            # the step's "model", if more of the module's names are there than at the top.
            names = list(self.objects.state_dict(keep_vars=True))
            at_top = sum(bool(plan.kind(name)) for name in names)
            under_model = sum(bool(plan.kind(f"model.{name}")) for name in names)
            if under_model > at_top:
                return _native.Plan(file, key="model", rename=None, cast=self.cast)
        return plan

    def plan(self, file: _native.File) -> _Unpaired:
        with _in_file(file):
            plan = self._plan_for(file)
            self._walker = walker = Walker(plan, self.survey(), self)
            try:
                walker.walk(self.objects)
            finally:
                self._has_written |= walker.targets.has_written
            missing, blobs, values = plan.report()
        has_parts = self.is_resume and isinstance(self.objects, Mapping)
        return _Unpaired(
            missing,
            blobs + walker.unused + (values if self.is_resume else []),
            [_native.flat_part(key) for key in self.objects] if has_parts else None,
            # A follower that paired nothing must fail, or it would serve its old weights.
            self.strict or (self.is_follower and not walker.has_paired),
            walker.has_own_values,
        )

    def fill(self) -> None:
        assert self._walker is not None
        self._has_written = True
        self._walker.targets.run()

    def finish(self, report: LoadReport) -> None:
        walker, self._walker, self._survey = self._walker, None, None
        assert walker is not None
        for action in (*walker.actions, *walker.last_actions):
            action()
        self._has_written = False
        walker.plan.warn()
        if self.is_resume and not self.is_follower and (complaint := _complaint(report)):
            warn("NotRestored", complaint)

    def __call__(self, file: _native.File) -> LoadReport:
        ranks = self.ranks or Ranks(is_alone=True)
        # The tensors that an earlier attempt made are let go before this one makes its own.
        self._walker = None
        with _in_file(file):
            report = ranks.agree(lambda: self.plan(file), judge)
        ranks.on_each(self.fill)
        ranks.on_each(lambda: self.finish(report))
        return report

    def __enter__(self) -> "Restore":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Error) and self._has_written:
            error.args = (f"{error}; the objects are partly written",)
