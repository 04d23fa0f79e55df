"""The auto-parallel settings, under MindSpore's names. Each `parallelize` reads them."""

import os
from typing import Any

from shardwright import _C
from shardwright._job.job import place_in_job
from shardwright._job.paths import local_path


def set_auto_parallel_context(**settings: Any) -> None:
    """Changes settings for the whole process, which each later `parallelize` reads.

    A call that fails changes nothing.

    Args:
        **settings: The names and their values, which docs/reference/settings.md lists.

    Example: docs/reference/settings.md
    """
    for name, value in settings.items():
        if name.endswith("_file") and isinstance(value, str | os.PathLike):
            local_path(value)
    _C.update_settings(settings)


def get_auto_parallel_context(name: str) -> Any:
    """Returns a setting's value, or None if it is not set and has no default.

    Args:
        name: The name of the setting.

    Example: docs/reference/settings.md
    """
    value = _C.Settings()[name]
    if value is None and name in ("device_num", "global_rank"):
        rank, rank_count = place_in_job()
        return rank if name == "global_rank" else rank_count
    return value


def is_auto_parallel_context_set(name: str) -> bool:
    """Returns whether the program has given a setting a value.

    Args:
        name: The name of the setting.

    Example: docs/reference/settings.md
    """
    return _C.Settings().is_set(name)


def reset_auto_parallel_context() -> None:
    """Puts all settings back to their defaults.

    Example: docs/reference/settings.md
    """
    _C.reset_settings()
