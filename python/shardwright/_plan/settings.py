"""The auto-parallel settings, under MindSpore's names. Each `parallelize` reads them."""

from typing import Any

from shardwright import _C
from shardwright._job.job import place_in_job


def set_auto_parallel_context(**settings: Any) -> None:
    """Changes the given settings for the whole process. A call that fails changes nothing."""
    _C.update_settings(settings)


def get_auto_parallel_context(name: str) -> Any:
    """Returns a setting's value, or None if it is not set and has no default."""
    value = _C.Settings()[name]
    if value is None and name in ("device_num", "global_rank"):
        rank, rank_count = place_in_job()
        return rank if name == "global_rank" else rank_count
    return value


def is_auto_parallel_context_set(name: str) -> bool:
    """Returns whether the program has given this setting a value."""
    return _C.Settings().is_set(name)


def reset_auto_parallel_context() -> None:
    _C.reset_settings()
