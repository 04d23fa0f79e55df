"""What torchrun or Slurm has told this process. It needs no torch until a store is made."""

import os
import socket
from typing import Any

from shardwright._job.slurm import adopt_slurm_variables

LOOPBACK = "127.0.0.1"


def is_in_job() -> bool:
    adopt_slurm_variables()
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def launched_number(name: str, default: int) -> int:
    """Reads one of torchrun's variables, such as LOCAL_RANK."""
    adopt_slurm_variables()
    return int(os.environ.get(name, default))


def is_first_rank() -> bool:
    return launched_number("RANK", 0) == 0


def store_on_loopback(port: int = 0) -> Any:
    """Starts a store on loopback alone. Given its port, torch uses it in place of its own."""
    from torch.distributed import TCPStore

    listener = socket.create_server((LOOPBACK, port))
    return TCPStore(
        LOOPBACK,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
