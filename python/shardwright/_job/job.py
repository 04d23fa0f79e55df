"""This process's place in a torch.distributed job, and the process groups that meshes use."""

import atexit
import collections
import contextlib
import hashlib
import itertools
import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shardwright import _C
from shardwright._compat.process_groups import device_types_of, new_named_group, timeout_of
from shardwright._compat.processor import types_without_fast_products
from shardwright._job.devices import default_device_type, local_device
from shardwright._job.gloo import patient_network_threads
from shardwright._job.launcher import is_in_job, launched_number
from shardwright._job.rendezvous import attempt_name, keep_to_loopback, start_process_group

_ABORT_SECONDS = 3
_READING_SECONDS = 2
_job_numbers = itertools.count()


def _checks_from_environment() -> bool:
    value = os.environ.get("SHARDWRIGHT_CHECK", "")
    if value not in ("", "0", "1"):
        raise ValueError(f"SHARDWRIGHT_CHECK must be 0 or 1, not {value!r}")
    return value == "1"


def _shares_memory_from_environment() -> bool:
    value = os.environ.get("SHARDWRIGHT_TRANSPORT") or "auto"
    if value not in ("auto", "c10d"):
        raise ValueError(f"SHARDWRIGHT_TRANSPORT must be auto or c10d, not {value!r}")
    return value == "auto"


def _timeout_from_environment() -> timedelta | None:
    value = os.environ.get("SHARDWRIGHT_TIMEOUT")
    if not value:
        return None
    try:
        seconds = float(value)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < 1e9:
        raise ValueError(f"SHARDWRIGHT_TIMEOUT must be a positive number of seconds, not {value!r}")
    return timedelta(seconds=seconds)


def _own_store(world: Any, job_number: int) -> Any:
    """Connects to the job's store anew, under a prefix that no earlier attempt has used."""
    store: Any = world.get_group_store()
    with contextlib.suppress(RuntimeError):  # Not every store can be cloned.
        store = store.clone()
    return dist.PrefixStore(f"shardwright/{attempt_name()}/{job_number}", store)


class Job:
    """Makes and holds the groups under one default process group, or of a process alone."""

    def __init__(self, world: Any, shares_memory: bool = True) -> None:
        self.world = world
        self._number = next(_job_numbers) if world and world.size() > 1 else 0
        self.rank: int = 0 if world is None else world.rank()
        self.rank_count: int = 1 if world is None else world.size()
        keep_to_loopback()
        self._groups: dict[tuple[tuple[int, ...], bool], Any] = {}
        self._private_counts: collections.Counter[tuple[int, ...]] = collections.Counter()
        # Gloo's groups are cheap, and we tune the threads of those that are our own.
        if world is None or dist.get_backend() != "gloo":
            self._groups[tuple(range(self.rank_count)), False] = world
        _C.set_checking(_checks_from_environment())
        # Every rank must come to the same figure, which LOCAL_WORLD_SIZE does not promise.
        self.ranks_per_host = ranks_per_host = -(
            -self.rank_count // launched_number("GROUP_WORLD_SIZE", 1)
        )
        store = _own_store(world, self._number) if self.rank_count > 1 else None
        self.communicator = _C.Communicator(
            self.rank,
            self.rank_count,
            ranks_per_host,
            timeout_of(world),
            store,
            shares_memory and _shares_memory_from_environment(),
            self.group,
        )

    def group(self, ranks: list[int], on_host: bool = False) -> Any:
        """Gives the process group of `ranks`, on Gloo if `on_host`. Only they need to ask."""
        key = tuple(sorted(ranks)), on_host
        if key not in self._groups:
            self._groups[key] = self._create_group(sorted(ranks), on_host)
        return self._groups[key]

    def store_for(self, use: str) -> dist.Store:
        """Gives a part of the ranks' store, which still works when their collectives do not."""
        store = dist.HashStore() if self.world is None else self.world.get_group_store()
        return dist.PrefixStore(f"shardwright/{use}", store)

    def is_on_accelerators(self) -> bool:
        is_alive = self.world is not None and self.world is dist.group.WORLD
        return is_alive and default_device_type() != "cpu"

    def carries_cpu_tensors(self) -> bool:
        device_types = device_types_of(self.world)
        return not device_types or "cpu" in device_types

    def made_groups(self) -> list[tuple[tuple[int, ...], str]]:
        """Lists the ranks and the backend of each process group that this rank is in."""
        return [
            (ranks, "gloo" if on_host else dist.get_backend())
            for ranks, on_host in self._groups
            if self.world
        ]

    def private_group(self, ranks: list[int], on_host: bool) -> tuple[Any, int]:
        """Makes a group that nothing else uses, and numbers it among those of the same ranks."""
        self._private_counts[tuple(ranks)] += 1
        number = self._private_counts[tuple(ranks)]
        return self._create_group(ranks, on_host, number), number

    def _create_group(self, ranks: list[int], on_host: bool, number: int = 0) -> Any:
        identity = repr((ranks, on_host, number, attempt_name(), self._number))
        name = "shardwright-" + hashlib.sha256(identity.encode()).hexdigest()[:32]
        # Without a device, NCCL guesses one from the rank, or connects only when first used.
        has_device = not on_host and self.is_on_accelerators()
        device = local_device(default_device_type()) if has_device else None
        backend = dist.Backend("gloo") if on_host else dist.get_backend()
        with patient_network_threads():
            return new_named_group(self.world, ranks, name, backend, device)

    def close(self) -> None:
        self.communicator.close()
        self._groups.clear()
        self.world = None


class _RehearsedJob(Job):
    """One rank of a job whose other ranks do not exist."""

    def __init__(self, rank: int, rank_count: int, ranks_per_host: int) -> None:
        super().__init__(None)
        self.rank, self.rank_count, self.ranks_per_host = rank, rank_count, ranks_per_host
        self.communicator = _C.Communicator.rehearsing(rank, rank_count, ranks_per_host)

    def carries_cpu_tensors(self) -> bool:
        return True


_job: Job | None = None
_started_process_group = False


def current_job(device_type: str) -> Job:
    """Joins the job that torchrun or Slurm describes, unless the program has done so already."""
    global _job, _started_process_group
    if not dist.is_initialized() and is_in_job():
        start_process_group(device_type, _timeout_from_environment())
        _started_process_group = True
    if _started_process_group and device_type != "cpu" and dist.get_backend() == "gloo":
        raise RuntimeError(
            f"the job was joined for CPUs, so '{device_type}' tensors would go through the host. "
            "Make the mesh, or call init_process_group, before any checkpoint or loader."
        )
    world = dist.group.WORLD if dist.is_initialized() else None
    if _job is None or _job.world is not world:
        if _job is not None:
            _job.close()
        _job = Job(world)
        _C.widen_products_of(types_without_fast_products())
    return _job


@contextlib.contextmanager
def rehearsing(rank: int, rank_count: int, ranks_per_host: int) -> Iterator[None]:
    """Makes a process that runs alone this rank of a job, whose collectives move nothing."""
    global _job
    alone, _job = current_job("cpu"), _RehearsedJob(rank, rank_count, ranks_per_host)
    try:
        yield
    finally:
        _job = alone


def place_in_job() -> tuple[int, int]:
    """Gives this rank and the number of ranks, without joining the job."""
    if isinstance(_job, _RehearsedJob):
        return _job.rank, _job.rank_count
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return launched_number("RANK", 0), launched_number("WORLD_SIZE", 1)


def announce_failure(reason: str) -> None:
    """Tells the other ranks that this one is ending, so that none waits for it."""
    if _job is not None:
        _job.communicator.post_exit(reason[:1000])


def _abort_job(job: Job) -> None:
    """Aborts the groups, since destroying them would wait for collectives that may never end."""
    world = job.world
    if job.rank == 0 and not dist.is_torchelastic_launched():
        # The job's store ends with this process, and the other ranks read the cause from it.
        time.sleep(_READING_SECONDS)

    def abort() -> None:
        job.communicator.abort()
        world.abort()
        dist.destroy_process_group()

    aborting = threading.Thread(target=abort, daemon=True)
    aborting.start()
    aborting.join(_ABORT_SECONDS)
    if aborting.is_alive():
        sys.stdout.flush()
        os._exit(1)


@atexit.register
def _leave_job() -> None:
    # Backends must stop their threads while the interpreter is still whole.
    if _job is not None:
        if (error := getattr(sys, "last_value", None)) is not None:
            announce_failure(f"ended with {type(error).__name__}: {error}")
        if _job.is_on_accelerators() and _job.communicator.has_failed():
            _abort_job(_job)
        _job.close()
    if _started_process_group and dist.is_initialized():
        dist.destroy_process_group()
