"""A sum over two new ranks on loopback, made in the way that a job makes it."""

import logging
import os
import re
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException, spawn

import shardwright
from shardwright._cli.doctor.devices import accelerators
from shardwright._cli.doctor.finding import Finding
from shardwright._job.launcher import LOOPBACK, store_on_loopback
from shardwright._job.local_ranks import end_with_parent

_RANKS = 2
_SHARES_MEMORY = "doctor/shares memory"


def _sum_on_rank(rank: int, device_type: str, port: int) -> None:
    end_with_parent()
    # All are set, since the doctor itself may run under torchrun or Slurm.
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(_RANKS),
        LOCAL_WORLD_SIZE=str(_RANKS),
        GROUP_WORLD_SIZE="1",
        MASTER_ADDR=LOOPBACK,
        MASTER_PORT=str(port),
        TORCHELASTIC_USE_AGENT_STORE="True",
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
    )
    mesh = shardwright.init_device_mesh(device_type, (_RANKS,))
    term = torch.full((1024,), rank + 1.0, device=device_type)
    total: Any = shardwright.DTensor.from_local(term, mesh, [shardwright.Partial()])
    if not total.full_tensor().eq(sum(range(1, _RANKS + 1))).all():
        raise ArithmeticError("the sum is wrong")
    if mesh._handle.shares_memory():
        dist.TCPStore(LOOPBACK, port).set(_SHARES_MEMORY, "")


def _run_ranks(device_type: str, timeout: float) -> bool:
    """Says whether the ranks shared memory."""
    deadline, store = time.monotonic() + timeout, store_on_loopback()
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    ranks = spawn(_sum_on_rank, (device_type, store.port), _RANKS, join=False)
    try:
        while not ranks.join(max(deadline - time.monotonic(), 0), grace_period=1):
            if time.monotonic() >= deadline:
                raise TimeoutError(f"they had not finished after {timeout:g} seconds")
    finally:
        for process in ranks.processes:
            process.kill()
            process.join()
    return bool(store.check([_SHARES_MEMORY]))


def _try_sum(device_type: str, timeout: float) -> Finding:
    ranks = f"Two ranks on {device_type}"
    try:
        shares_memory = _run_ranks(device_type, timeout)
    except (OSError, RuntimeError, ProcessException) as error:
        remedy = "Raise --timeout if the host is busy. " * isinstance(error, TimeoutError)
        remedy += (
            "See that the interface lo is up and not behind a firewall, and try "
            "SHARDWRIGHT_TRANSPORT=c10d."
            if device_type == "cpu"
            else "Run again with NCCL_DEBUG=INFO, and try NCCL_P2P_DISABLE=1."
        )
        # The message of a rank's error is a whole traceback.
        causes = re.findall(r"^[\w.]+Error: .*", str(error), re.MULTILINE) or [str(error).strip()]
        return Finding("fault", f"{ranks} could not sum a tensor: {causes[-1]}", remedy)
    if device_type == "cpu" and not shares_memory:
        return Finding(
            "warning",
            f"{ranks} summed a tensor through Gloo, which is slower than shared memory.",
            "Unset SHARDWRIGHT_TRANSPORT, raise ulimit -f, and see that /proc is mounted.",
        )
    way = "shared memory" if shares_memory else dist.get_default_backend_for_device(device_type)
    return Finding("ok", f"{ranks} summed a tensor through {way}")


def check_collective(timeout: float) -> Iterator[Finding]:
    yield _try_sum("cpu", timeout)
    device_type, count = accelerators()
    if count >= _RANKS:
        yield _try_sum(device_type, timeout)
    elif count:
        yield Finding("ok", f"None was tried on {device_type}, which takes two devices")
