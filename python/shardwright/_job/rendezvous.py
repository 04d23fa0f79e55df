"""Joining a job whose store may still hold the keys of an attempt that died."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from shardwright import _C
from shardwright._job.devices import allow_shared_devices, chosen_index, select_device
from shardwright._job.launcher import LOOPBACK, store_on_loopback
from shardwright._job.slurm import is_one_of_several_tasks


def keep_to_loopback() -> None:
    """Keeps a job on one host from listening on the network, which backends do by default."""
    if os.environ.get("LOCAL_WORLD_SIZE", "") == os.environ.get("WORLD_SIZE"):
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo")


def _agreed_device(
    device_type: str, index: int, store: dist.Store, rank_count: int
) -> torch.device:
    """Selects this rank's device. Index 0 counts as a choice only if some rank has another."""
    if device_type == "cpu":
        return torch.device("cpu")
    store.add("devices/chosen", index)
    if store.add("devices/arrived", 1) == rank_count:
        store.set("devices/all", "")
    store.wait(["devices/all"])
    return select_device(device_type, index if store.add("devices/chosen", 0) else None)


def start_process_group(device_type: str, timeout: timedelta | None) -> None:
    index = chosen_index(device_type)
    keep_to_loopback()
    patience = timeout or dist.default_pg_timeout
    is_slurms = is_one_of_several_tasks() and not dist.is_torchelastic_launched()
    hosts_store = is_slurms and os.environ["RANK"] == "0"
    is_on_loopback = hosts_store and os.environ.get("MASTER_ADDR") == LOOPBACK
    # It must live until the rendezvous has taken it over.
    _listener = store_on_loopback(int(os.environ["MASTER_PORT"])) if is_on_loopback else None
    store, rank, size = next(dist.rendezvous("env://", timeout=patience))
    store.set_timeout(patience)
    store = dist.PrefixStore(_C.agree_on_prefix(store, rank, size, patience), store)
    device = _agreed_device(device_type, index, store, size)
    allow_shared_devices(device_type, rank)
    dist.init_process_group(
        dist.get_default_backend_for_device(device),
        store=store,
        rank=rank,
        world_size=size,
        timeout=timeout,
        # NCCL would otherwise guess it from the rank.
        device_id=None if device_type == "cpu" else device,
    )


def attempt_name() -> str:
    """Names this attempt of a job that may be restarted, if all ranks are sure to agree."""
    is_one_host = os.environ.get("GROUP_WORLD_SIZE", "1") == "1"
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") if is_one_host else "0"
