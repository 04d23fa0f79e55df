"""Runs Python's steps of a save or a load so that all ranks fail together."""

from collections.abc import Callable
from typing import TypeVar

from shardwright import _C
from shardwright._job.job import current_job

Result = TypeVar("Result")


def checkpoint_ranks(activity: str) -> _C.CheckpointRanks:
    """Returns the job's ranks. `activity` completes "cannot ...", as in "save run/step-3"."""
    return _C.CheckpointRanks(current_job("cpu").communicator, _printable(activity))


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _failure_of(error: Exception) -> str:
    is_expected = isinstance(error, _C.CheckpointError | ValueError | OSError)
    return _printable(str(error) if is_expected else f"{type(error).__name__}: {error}")


def run_on_all(ranks: _C.CheckpointRanks, use: str, work: Callable[[], Result]) -> Result:
    """Returns this rank's result. If `work` raises on any rank, all raise a CheckpointError."""
    try:
        result = work()
    except Exception as error:
        ranks.agree(use, [], _failure_of(error))  # It raises.
        raise
    ranks.agree(use, [], None)
    return result


def run_on_first(ranks: _C.CheckpointRanks, use: str, work: Callable[[], bytes | None]) -> bytes:
    """Gives all ranks the first one's result, or raises its failure as a CheckpointError."""
    try:
        result = work() if ranks.rank == 0 else None
    except Exception as error:
        return ranks.from_first(use, b"", _failure_of(error))  # It raises.
    return ranks.from_first(use, result or b"", None)
