"""The peak of live tensor bytes."""

import gc
from collections.abc import Callable

import torch

from shardwright import _C

CPU = torch.device("cpu")


def peak_of_second_step(
    make_step: Callable[[], Callable[[], object]], device: torch.device = CPU
) -> int:
    """`make_step` must make all the tensors that count, and return a function for one step."""
    # What an earlier measurement has left must not be freed, and subtracted, during this one.
    gc.collect()
    if device.type != "cpu":
        before = torch.accelerator.memory_allocated(device)
        step = make_step()
        step()
        torch.accelerator.reset_peak_memory_stats(device)
        step()
        return torch.accelerator.max_memory_allocated(device) - before
    with _C.HostMemoryMeter() as meter:
        step = make_step()
        step()
        meter.take_peak()
        step()
        return meter.take_peak()
