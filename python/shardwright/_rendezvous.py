"""Joining a job whose store may still hold the keys of an attempt that died."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from shardwright import _C


def keep_to_loopback() -> None:
    """A job on one host has no need to listen on the network, which backends do by default."""
    if os.environ.get("LOCAL_WORLD_SIZE", "") == os.environ.get("WORLD_SIZE"):
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo")


def start_process_group(device: torch.device, timeout: timedelta | None) -> None:
    keep_to_loopback()
    patience = timeout or dist.default_pg_timeout
    store, rank, size = next(dist.rendezvous("env://", timeout=patience))
    store.set_timeout(patience)
    dist.init_process_group(
        dist.get_default_backend_for_device(device),
        store=dist.PrefixStore(_C.agree_on_prefix(store, rank, size, patience), store),
        rank=rank,
        world_size=size,
        timeout=timeout,
        # NCCL would otherwise guess it from the rank.
        device_id=device if device.type == "cuda" else None,
    )


def attempt_name() -> str:
    """For a process group that the program has started, as far as all ranks are sure to agree."""
    is_one_host = os.environ.get("GROUP_WORLD_SIZE", "1") == "1"
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") if is_one_host else "0"
