"""Timing on noisy machines: rivals take turns, and each is given its median."""

import gc
import random
import time
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist


def say(text: object) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def interleave(
    rivals: Mapping[str, Callable[[], object]], rounds: int, calls: int = 1, warmup: int = 3
) -> dict[str, float]:
    """Seconds for one call of each rival. A round lasts as long as its slowest rank."""
    seconds = torch.zeros(warmup + rounds, len(rivals), dtype=torch.float64)
    # Keeps collections of the many objects that imports leave out of the measurements.
    gc.collect()
    gc.freeze()
    order = list(enumerate(rivals.values()))
    for turn in range(warmup + rounds):
        # A rival inherits the heap and the caches of the one before, so that must vary.
        random.Random(turn).shuffle(order)
        for index, rival in order:
            dist.barrier()
            started = time.perf_counter()
            for _ in range(calls):
                rival()
            seconds[turn, index] = (time.perf_counter() - started) / calls
    gc.unfreeze()
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    # A slow spell slows a whole round, so each time is taken relative to its round's.
    pace = seconds[warmup:].log().mean(1, keepdim=True).exp()
    medians = (seconds[warmup:] / pace).quantile(0.5, dim=0) * pace.quantile(0.5)
    return dict(zip(rivals, medians.tolist(), strict=True))
