"""Joining a job whose store may still hold the keys of an attempt that died."""

import os
import secrets
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_POLL_SECONDS = 0.01


def _agree_on_token(store: Any, rank: int, size: int, timeout: timedelta) -> str:
    """One that is new to this attempt. torchrun's restart count differs between hosts, so each rank
    asks the first under a name that it has just made up."""
    own = secrets.token_hex(8)
    if rank > 0:
        store.set(f"asks/{rank}", own)
        token: str = store.get(f"answers/{own}").decode()
        store.set(f"knows/{token}/{rank}", "")
        return token
    waiting, deadline = list(range(1, size)), time.monotonic() + timeout.total_seconds()
    while waiting := [other for other in waiting if not store.check([f"knows/{own}/{other}"])]:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"ranks {waiting[:8]} did not join the job within {timeout}")
        for other in waiting:
            if store.check([f"asks/{other}"]):
                store.set(f"answers/{store.get(f'asks/{other}').decode()}", own)
        time.sleep(_POLL_SECONDS)
    return own


def start_process_group(backend: str, timeout: timedelta | None) -> None:
    patience = timeout or dist.default_pg_timeout
    store, rank, size = next(dist.rendezvous("env://", timeout=patience))
    store.set_timeout(patience)
    token = _agree_on_token(dist.PrefixStore("shardwright-join", store), rank, size, patience)
    own_store = dist.PrefixStore(token, store)
    dist.init_process_group(backend, store=own_store, rank=rank, world_size=size, timeout=timeout)


def attempt_name() -> str:
    """For a process group that the program has started, as far as all ranks are sure to agree."""
    is_one_host = os.environ.get("GROUP_WORLD_SIZE", "1") == "1"
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") if is_one_host else "0"
