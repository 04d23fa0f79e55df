"""Runs test functions on a pool of ranks that is started once for each world size."""

import datetime
import functools
import importlib
import inspect
import math
import mmap
import multiprocessing
import os
import signal
import traceback
import warnings
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

import pytest

FOLDER = os.path.dirname(__file__)
TEST_SECONDS = 300
# Long enough for a slow peer, since ranks may outnumber cores.
# A shorter one finds a hang sooner, on an idle machine.
COLLECTIVE_SECONDS = int(os.environ.get("COLLECTIVE_SECONDS", "120"))
# How long the other ranks get to report after one has failed.
GRACE_SECONDS = 3
MOST_IDLE_RANKS = 14
MOST_IDLE_BYTES = 1200 << 20
TRANSPORT = os.environ.get("SHARDWRIGHT_TRANSPORT") or "auto"


@dataclass(frozen=True)
class Job:
    size: int
    backend: str = "gloo"
    checks: bool = False
    """Whether SHARDWRIGHT_CHECK is set."""
    seconds: float = COLLECTIVE_SECONDS
    transport: str = TRANSPORT
    hosts: int = 1
    """How many the launcher is said to have."""


def _serve(rank, job, port, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["SHARDWRIGHT_TRANSPORT"] = job.transport
    os.environ["GROUP_WORLD_SIZE"] = str(job.hosts)
    if job.checks:
        os.environ["SHARDWRIGHT_CHECK"] = "1"
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    device = None
    if job.backend != "gloo":
        from shardwright._job.devices import allow_shared_devices, select_device

        os.environ.update(
            LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(job.size), NCCL_SOCKET_IFNAME="lo"
        )
        device = select_device(torch.accelerator.current_accelerator().type, None)
        allow_shared_devices(device.type, rank)
    store = dist.TCPStore("127.0.0.1", port, timeout=datetime.timedelta(seconds=COLLECTIVE_SECONDS))
    # A short time-out must not count the time that the ranks take to start.
    store.set(f"started/{rank}", "")
    store.wait([f"started/{other}" for other in range(job.size)])
    timeout = datetime.timedelta(seconds=job.seconds)
    dist.init_process_group(
        job.backend, store=store, rank=rank, world_size=job.size, timeout=timeout, device_id=device
    )
    while request := connection.recv():
        module, name, arguments = request
        try:
            torch.manual_seed(0)
            with warnings.catch_warnings():
                # An operator that silently falls back to gathering would hide a broken rule.
                warnings.filterwarnings("error", message="Shardwright has no rule")
                getattr(importlib.import_module(module), name).__wrapped__(**arguments)
            if device and job.seconds == COLLECTIVE_SECONDS:
                # A device reports its errors when the host next waits for it.
                torch.accelerator.synchronize()
            connection.send(None)
        except BaseException:
            connection.send(traceback.format_exc())
    dist.destroy_process_group()


def fork_server():
    """Forking from a server that has imported these saves each rank many seconds."""
    # A server that had initialised CUDA to look for a GPU could not fork ranks that use it.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["checks", "models", "torch._dynamo", "torch.testing"])
    # The server does not inherit sys.path.
    if FOLDER not in (path := os.environ.get("PYTHONPATH", "")):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [FOLDER, path]))
    return context


class Pool:
    def __init__(self, job):
        import torch.distributed as dist

        context = fork_server()
        self.store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self.connections, self.processes = [], []
        for rank in range(job.size):
            ours, theirs = context.Pipe()
            arguments = (rank, job, self.store.port, theirs)
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.connections.append(ours)

    def run(self, request, dying=None):
        """Returns what went wrong, by rank. The rank `dying` is expected not to answer."""
        for connection in self.connections:
            connection.send(request)
        failures, waiting = {}, list(self.connections)
        while waiting and (ready := wait(waiting, GRACE_SECONDS if failures else TEST_SECONDS)):
            for connection in ready:
                waiting.remove(connection)
                try:
                    report = connection.recv()
                except (EOFError, ConnectionError):
                    report = "the process died"
                if report and (rank := self.connections.index(connection)) != dying:
                    failures[rank] = report
        return failures | {self.connections.index(silent): "no answer" for silent in waiting}

    def is_fit_for_more(self):
        """The kernel kills the largest process when memory runs out, and ranks only ever grow."""
        codes = [process.exitcode for process in self.processes]
        assert set(codes) <= {None, -signal.SIGKILL}, f"idle ranks have ended with {codes}"
        if -signal.SIGKILL in codes:
            warnings.warn("an idle rank was killed, perhaps for its memory", stacklevel=1)
            return False
        pages = (Path(f"/proc/{own.pid}/statm").read_text().split() for own in self.processes)
        return max(int(own[1]) - int(own[2]) for own in pages) * mmap.PAGESIZE < MOST_IDLE_BYTES

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


_pools = {}


def close_pools():
    while _pools:
        _pools.popitem()[1].close()


def _pool_for(job):
    """Ends the pools that have been idle longest, since all of them together fill the memory."""
    pool = _pools.pop(job, None)
    if pool and not pool.is_fit_for_more():
        pool = pool.close()
    while _pools and job.size + sum(other.size for other in _pools) > MOST_IDLE_RANKS:
        _pools.pop(next(iter(_pools))).close()
    _pools[job] = pool or Pool(job)
    return _pools[job]


def ranks_in(parallel, **_):
    """The ranks that degrees such as "fsdp=2,ep=2" take."""
    degrees = dict(item.split("=") for item in parallel.split(","))
    return math.prod(int(degree) for key, degree in degrees.items() if key != "ep")


def on_ranks(
    size,
    backend="gloo",
    *,
    checks=False,
    breaks_after=None,
    dying=None,
    transport=TRANSPORT,
    hosts=1,
):
    """Makes a test run on every rank. `size` and `transport` may be functions of its arguments.

    A test that breaks its job gives `breaks_after`, the time-out in seconds, and gets ranks of its
    own.
    """

    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            count = size(**arguments) if callable(size) else size
            chosen = transport(**arguments) if callable(transport) else transport
            job = Job(count, backend, checks, breaks_after or COLLECTIVE_SECONDS, chosen, hosts)
            failures = _pool_for(job).run((test.__module__, test.__name__, arguments), dying)
            if failures or breaks_after:
                # The ranks may no longer be in step.
                _pools.pop(job).close()
            if failures:
                reports = {report: rank for rank, report in reversed(failures.items())}
                text = "\n".join(f"rank {rank}: {report}" for report, rank in reports.items())
                pytest.fail(text, pytrace=False)

        run.__signature__ = inspect.signature(test)
        return run

    return decorate
