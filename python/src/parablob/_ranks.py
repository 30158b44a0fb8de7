"""Running work on the ranks of torch.distributed, so that a failure on one is raised on all."""

import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ._errors import DamagedError, Error, MismatchError, NotFoundError, warn

T = TypeVar("T")
U = TypeVar("U")


class Disconnected(Error, RuntimeError):
    """A collective failed, as when a rank has died. torch's own error for it is a RuntimeError."""


def distributed() -> Any:
    """The module torch.distributed if it has a process group, and otherwise None."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def outcome_of(work: Callable[[], T]) -> T | Exception:
    """Runs `work`, and returns its *outcome*: its result, or its failure in a picklable form."""
    try:
        return work()
    except Exception as failure:
        try:
            pickle.loads(pickle.dumps(failure))
        except Exception:
            return Error(f"{type(failure).__name__}: {failure}")
        return failure


def results_of(outcomes: Sequence[Any]) -> list[Any]:
    """The results among the ranks' outcomes. If any rank has failed, its failure is raised."""
    failures = [(rank, each) for rank, each in enumerate(outcomes) if isinstance(each, Exception)]
    if not failures:
        return list(outcomes)
    # Damage makes a resume go on to an older step, so any other failure comes first.
    rank, failure = min(failures, key=lambda at: isinstance(at[1], DamagedError | NotFoundError))
    if isinstance(failure, Error) and len(outcomes) > 1 and "rank" not in vars(failure):
        # The attribute keeps a failure that comes here twice from naming its rank twice.
        vars(failure)["rank"] = rank
        failure.args = (f"rank {rank}: {failure}",)
    raise failure


class Ranks:
    """Every rank makes the same calls. Each call returns on all of them, or raises on all."""

    def __init__(self, group: Any = None, *, is_alone: bool = False) -> None:
        self._dist = None if is_alone else distributed()
        self.group = group
        self.rank: int = self._dist.get_rank(group) if self._dist else 0
        self.count: int = self._dist.get_world_size(group) if self._dist else 1

    def exchange(self, own: Callable[[], Any], decide: Callable[[list[Any]], Sequence[U]]) -> U:
        """Each rank runs `own`. The first is given all their outcomes, and answers each rank."""
        if self.count == 1:
            return decide([own()])[0]
        outcomes: Any = [None] * self.count if self.rank == 0 else None
        self._call("gather_object", outcome_of(own), outcomes, group_dst=0)
        answers: Any = outcome_of(lambda: decide(outcomes)) if self.rank == 0 else None
        if isinstance(answers, Exception):
            answers = [answers] * self.count
        answer: list[Any] = [None]
        self._call("scatter_object_list", answer, answers, group_src=0)
        if isinstance(answer[0], Exception):
            raise answer[0]
        return answer[0]  # type: ignore[no-any-return]

    def _call(self, collective: str, *arguments: Any, **named: Any) -> None:
        try:
            getattr(self._dist, collective)(*arguments, group=self.group, **named)
        except (RuntimeError, ValueError) as cause:
            raise Disconnected(f"a rank is lost: {cause}") from None

    def agree(self, own: Callable[[], Any], decide: Callable[[list[Any]], U]) -> U:
        """As `exchange`, with one answer for all, which is given only if no rank has failed."""
        return self.exchange(own, lambda outcomes: [decide(results_of(outcomes))] * self.count)

    def on_first(self, work: Callable[[], T]) -> T:
        """Runs `work` on the first rank only, and gives its result to every rank."""
        return self.agree(lambda: None, lambda _: work())

    def on_each(self, work: Callable[[], T]) -> T:
        """Runs `work` on every rank, and returns this rank's result once all have succeeded."""
        result: list[T] = []
        self.agree(lambda: result.append(work()), lambda _: None)
        return result[0]

    def any(self, flag: bool) -> bool:
        """Whether any rank has the flag. This is cheap enough for every step of training."""
        if self._dist is None or self.count == 1:
            return flag
        device = self._dist.distributed_c10d._get_object_coll_device(self.group)
        total = sys.modules["torch"].tensor([int(flag)], device=device)
        self._call("all_reduce", total)
        return bool(total.item())

    def fit(self, saved: int, what: str, *, is_optional: bool) -> bool:
        """Whether a per-rank value that `saved` ranks wrote can be restored on these ranks.

        If not, it raises, or only warns if the value is optional. `what` names the value.
        """
        if saved == self.count:
            return True
        text = f"{what} was saved by each of {saved} ranks, and there are now {self.count}"
        if not is_optional:
            raise MismatchError(f"{text}; leave it out, or mark it optional")
        warn("NotRestored", f"{text}, so it is not restored")
        return False
