"""Checking a command's --nproc and --device against this machine and its launcher."""

import torch

from shardwright._job.devices import SHARING_VARIABLE, may_share_devices
from shardwright._job.errors import UsageError
from shardwright._job.launcher import is_in_job, launched_number
from shardwright._job.slurm import is_one_of_several_tasks


def rank_count_for(nproc: int | None) -> int:
    count = launched_number("WORLD_SIZE", 1) if is_in_job() else nproc or 1
    on_host = launched_number("LOCAL_WORLD_SIZE", count)
    if nproc not in (None, count, on_host):
        raise UsageError(f"--nproc is {nproc}, but the launcher has started {on_host} ranks.")
    return count


def _device_type(device: str | None, rank_count: int) -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    available = ["cpu"] if accelerator is None else ["cpu", accelerator.type]
    chosen = device or available[-1]
    if chosen not in available:
        raise UsageError(f"this machine has no '{chosen}' device; --device can be {available}.")
    if chosen == "cpu" or may_share_devices():
        return chosen
    on_host = launched_number("LOCAL_WORLD_SIZE", 1) if is_in_job() else rank_count
    count = torch.accelerator.device_count()
    # Slurm may show each task only its own GPU.
    if on_host > count and not (count == 1 and is_one_of_several_tasks()):
        raise UsageError(
            f"{on_host} ranks need as many {chosen} devices, but this machine has {count}. Start "
            f"fewer, pass --device cpu, or let them share with {SHARING_VARIABLE}=1."
        )
    return chosen


def check_ranks(nproc: int | None, device: str | None) -> tuple[int, str]:
    """Returns the number of ranks and the type of their devices, if this machine has them."""
    rank_count = rank_count_for(nproc)
    return rank_count, _device_type(device, rank_count)
