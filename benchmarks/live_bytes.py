"""The peak of live tensor bytes on the CPU."""

import gc
import itertools
from collections.abc import Callable
from typing import Any

from torch import profiler


def peak_of_second_step(make_step: Callable[[], Callable[[], object]]) -> int:
    """`make_step` must make all the tensors that count, and return a function for one step."""
    # What an earlier measurement has left must not be freed, and subtracted, during this one.
    gc.collect()
    with profiler.profile(activities=[profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        step = make_step()
        step()
        with profiler.record_function("second step"):
            step()
    recorded: Any = run.profiler
    events = sorted(recorded.kineto_results.events(), key=lambda event: event.start_ns())
    start = next(event.start_ns() for event in events if event.name() == "second step")
    changes = [event for event in events if event.name() == "[memory]"]
    levels = itertools.accumulate(event.nbytes() for event in changes)
    return int(
        max(
            level for level, event in zip(levels, changes, strict=True) if event.start_ns() >= start
        )
    )
