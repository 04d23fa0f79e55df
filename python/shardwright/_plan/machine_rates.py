"""The rates of the devices and the links at hand. All ranks measure at once, as they train."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from shardwright import _C
from shardwright._job.job import Job
from shardwright._plan.clusters import Cluster, Level


class Stopwatch:
    def __init__(self, everyone: _C.Mesh) -> None:
        self.device, self._everyone = everyone.device, everyone

    def _slowest(self, seconds: float) -> float:
        return float(self._everyone.all_gather(torch.tensor(seconds)).max())

    def _once(self, work: Callable[[], Any], repeats: int) -> float:
        self._slowest(0)
        started = time.perf_counter()
        for _ in range(repeats):
            work()
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
        return self._slowest(time.perf_counter() - started) / repeats

    def seconds_of(
        self, works: Sequence[Callable[[], Any]], rounds: int = 5, least_seconds: float = 0.02
    ) -> list[float]:
        """Times the works in turns, so that a busy moment hits all alike. All ranks agree."""
        for work in works:
            self._once(work, 1)
        repeats = [max(1, min(int(least_seconds / self._once(work, 1)), 1000)) for work in works]
        times = [
            [self._once(*pair) for pair in zip(works, repeats, strict=True)] for _ in range(rounds)
        ]
        # A shared machine runs at one of a few speeds, between which a median would jump.
        return [
            statistics.fmean(sorted(own)[: max(rounds - 1, 1)]) for own in zip(*times, strict=True)
        ]


def product_rate(watch: Stopwatch, dtype: torch.dtype) -> float:
    """Returns a large product's rate. It starts small, because some CPUs emulate bf16."""
    for side in (256, 512, 1024, 2048, 4096, 8192):
        factor = torch.randn(side, side, dtype=dtype, device=watch.device)
        [seconds] = watch.seconds_of([lambda factor=factor: factor @ factor], rounds=3)
        if seconds > 0.01:
            break
    return 2 * side**3 / seconds


def measure_device(watch: Stopwatch, cluster: Cluster) -> Cluster:
    device, is_cpu = watch.device, watch.device.type == "cpu"
    with _C.WideProductsEverywhere():
        rates = {dtype: product_rate(watch, dtype) for dtype in (torch.float32, torch.bfloat16)}
    dtype = torch.float32 if is_cpu else torch.bfloat16
    large = torch.ones(2**23 if is_cpu else 2**27, device=device)
    small = large[: max(int(cluster.device["cache_bytes"]) // 8, 1)]
    heads = torch.randn(
        *((1, 4, 512, 64) if is_cpu else (4, 32, 4096, 128)), dtype=dtype, device=device
    )
    streaming, cached, attention = watch.seconds_of(
        [large.neg_, small.neg_, lambda: F.scaled_dot_product_attention(heads, heads, heads)]
    )
    figures = {
        "fp32_flops_per_second": rates[torch.float32],
        "bf16_flops_per_second": rates[torch.bfloat16],
        "memory_bytes_per_second": 2 * large.nbytes / streaming,
        "cache_bytes_per_second": max(2 * small.nbytes / cached, 2 * large.nbytes / streaming),
        "attention_efficiency": min(
            4 * heads.numel() * heads.shape[2] / attention / rates[dtype], 1
        ),
    }
    if not is_cpu:
        pinned = torch.empty(large.shape, pin_memory=True)
        figures["offload_bytes_per_second"] = (
            large.nbytes / watch.seconds_of([lambda: pinned.copy_(large)])[0]
        )
    return replace(cluster, device={**cluster.device, **figures})


def _measure_level(watch: Stopwatch, job: Job, ranks: list[int], level: Level) -> Level:
    count = len(ranks)
    group = _C.Mesh.get(job.communicator, _C.Grid([count], ranks, []), watch.device)
    tensors = [
        torch.zeros(size, device=watch.device)
        for size in (1024, 2**22 if watch.device.type == "cpu" else 2**26)
    ]
    short, long = watch.seconds_of(
        [functools.partial(group.sum_in_place, tensor) for tensor in tensors]
    )
    # A rank sends all but its own share twice, and latency grows like the depth of a tree.
    sent = 2 * (count - 1) / count * tensors[1].nbytes
    return Level(level.ranks, short / (count - 1).bit_length(), sent / max(long - short, long / 2))


def measure_network(watch: Stopwatch, job: Job, cluster: Cluster) -> Cluster:
    """Measures the links. A level that the job lacks keeps the figures that it was given."""
    within, between, size = *cluster.network, job.ranks_per_host
    if job.rank_count % size == 0 and size > 1:
        first = job.rank - job.rank % size
        within = _measure_level(watch, job, list(range(first, first + size)), within)
    if job.rank_count % size == 0 and job.rank_count > size:
        between = _measure_level(
            watch, job, list(range(job.rank % size, job.rank_count, size)), between
        )
    return replace(cluster, network=(within, between))
