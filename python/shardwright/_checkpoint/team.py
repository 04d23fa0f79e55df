"""The ranks that save or load together, and fail together."""

import json
from collections.abc import Callable
from typing import Any

from shardwright import _C
from shardwright._job.job import current_job


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved or loaded. Every rank raises it, with the same text."""


def _attempt(work: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return work(), None
    except Exception as error:
        return None, error


def _text_of(error: Exception) -> str:
    is_ours = isinstance(error, CheckpointError | ValueError | OSError)
    return str(error) if is_ours else f"{type(error).__name__}: {error}"


class Team:
    def __init__(self, activity: str) -> None:
        """`activity` completes "cannot ...", as in "save run/step-3"."""
        job = current_job("cpu")
        self.rank, self.size = job.rank, job.rank_count
        self._communicator, self._activity = job.communicator, activity
        # A group is made while all ranks are here, and not later by a background thread.
        self.agree(lambda: None)

    def agree(
        self, work: Callable[[], Any], decide: Callable[[list[Any]], list[Any]] | None = None
    ) -> Any:
        """Every rank works, the first decides from all results, and each gets its entry of that.

        Results and decisions are what JSON can hold. If anything raises, all ranks do.
        """
        use = f"the agreement to {self._activity}"
        result, cause = _attempt(work)
        own = json.dumps([result, cause and _text_of(cause)])
        letters = [json.loads(one) for one in _C.collect_letters(self._communicator, own, use)]
        replies = []
        if self.rank == 0:
            failed = {rank: text for rank, (_, text) in enumerate(letters) if text is not None}
            problem = next(iter(failed.values()), None)
            if 0 < len(failed) < self.size:
                problem = f"{problem} (on rank {min(failed)})"
            decisions = None
            if decide is not None and not failed:
                decisions, cause = _attempt(lambda: decide([result for result, _ in letters]))
                problem = cause and _text_of(cause)
            replies = [json.dumps([one, problem]) for one in decisions or [None] * self.size]
        decision, problem = json.loads(_C.deal_letters(self._communicator, replies, use))
        if problem is not None:
            raise CheckpointError(f"cannot {self._activity}: {problem}") from cause
        return decision

    def from_first(self, work: Callable[[], Any]) -> Any:
        return self.agree(lambda: None, lambda _: [work()] * self.size)
