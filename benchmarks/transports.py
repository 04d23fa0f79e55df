"""Shared memory beside Gloo, in one process, and their all-reduce."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

import shardwright as sw
from shardwright._job import job
from timing import interleave, say

# The bytes, and the calls in a round.
SIZES = {"4 B": (4, 50), "64 KiB": (64 << 10, 50), "4 MiB": (4 << 20, 4), "16 MiB": (16 << 20, 2)}


@functools.cache
def _job_on_gloo() -> job.Job:
    return job.Job(dist.group.WORLD, shares_memory=False)


@contextlib.contextmanager
def on_gloo() -> Iterator[None]:
    """Meshes that are made inside it stay on Gloo, as under SHARDWRIGHT_TRANSPORT=c10d."""
    usual, job._job = job.current_job("cpu"), _job_on_gloo()
    try:
        yield
    finally:
        job._job = usual


def _our_all_reduce(local: torch.Tensor) -> Callable[[], object]:
    mesh = sw.init_device_mesh("cpu", (dist.get_world_size(),))
    whole = [sw.Replicate()]

    def run() -> object:
        # A tensor would remember its sum, so each call wraps a new one.
        pending: Any = sw.DTensor.from_local(local, mesh, [sw.Partial()], shape=local.shape)
        return pending.redistribute(mesh, whole)

    return run


def all_reduces() -> dict[str, float]:
    say(f"\n{'all-reduce, us':<16}{'Gloo':>10}{'ours on Gloo':>14}{'shared memory':>15}{'gain':>8}")
    gains = {}
    for name, (size, calls) in SIZES.items():
        local = torch.zeros(size // 4)
        rivals = {"Gloo": functools.partial(dist.all_reduce, local)}
        with on_gloo():
            ours_on_gloo = _our_all_reduce(local)
        gloo, messages, shared = interleave(
            {**rivals, "on Gloo": ours_on_gloo, "shared": _our_all_reduce(local)}, 25, calls
        ).values()
        gains[f"all_reduce_{name.replace(' ', '_')}_speedup"] = gain = gloo / shared
        times = f"{gloo * 1e6:>10.0f}{messages * 1e6:>14.0f}{shared * 1e6:>15.1f}"
        say(f"{name:<16}{times}{gain:>7.1f}x")
    return gains
