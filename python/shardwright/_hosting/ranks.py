"""The ranks that together stand for a script's one process."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from shardwright._job.agreement import agree, from_first
from shardwright._job.job import current_job, place_in_job


def is_first_rank() -> bool:
    return place_in_job()[0] == 0


def rank_count() -> int:
    return place_in_job()[1]


def on_any_rank(use: str, flags: Sequence[bool]) -> list[bool]:
    """Returns for each flag whether any rank has raised it. All ranks call it."""
    job = current_job("cpu")
    joined = agree(job.communicator, range(job.rank_count), use, flags=list(map(int, flags)))
    return list(map(bool, joined.flags))


def from_first_rank(use: str, work: Callable[[], Any]) -> Any:
    job = current_job("cpu")
    return from_first(job.communicator, range(job.rank_count), use, work)


def first_ranks_path(path: str | os.PathLike[str]) -> str:
    """A script that puts the time into a path has another on each rank."""
    own = os.fsdecode(path)
    first: str = from_first_rank("a path", lambda: own)
    return first


def wait_for_all_ranks(use: str) -> None:
    on_any_rank(use, ())
