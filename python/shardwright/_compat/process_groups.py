"""What torch 2.11 to 2.16 have no public call for in their process groups."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d


def device_types_of(group: Any) -> list[str]:
    return [device.type for device in group._device_types]


def timeout_of(group: Any) -> timedelta:
    """Gives a group's time-out, or the default one if there is no group."""
    backend = group._get_backend(group._device_types[0]) if group and group._device_types else None
    timeout: timedelta = getattr(
        getattr(backend, "options", None), "_timeout", dist.default_pg_timeout
    )
    return timeout


def new_named_group(
    world: Any, ranks: list[int], name: Any, backend: str, device: torch.device | None
) -> Any:
    """Makes a group whose members find each other by `name`. No other rank takes part.

    dist.new_group names a group by how many this rank has made before, so ranks that have made
    different groups so far would never find each other.
    """
    # With a bound device, NCCL would split the world's communicator, which needs every rank.
    bound_device, world.bound_device_id = world.bound_device_id, None
    try:
        group, _ = distributed_c10d._new_process_group_helper(
            len(ranks),
            ranks.index(world.rank()),
            ranks,
            backend,
            world.get_group_store(),
            name,
            timeout=timeout_of(world),
            device_id=device,
        )
    finally:
        world.bound_device_id = bound_device
    positions: Any = distributed_c10d._world.pg_group_ranks
    positions[group] = {rank: position for position, rank in enumerate(ranks)}
    return group
