"""Starting all ranks again with a leaner plan, if the first steps run out of memory.

A rank that has run out may leave the others inside a collective, and their memory in any state. So
each process replaces itself with a new one, which is told how many plans have failed.
"""

import contextlib
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import NoReturn

import torch.distributed as dist

from shardwright._job.devices import is_out_of_memory
from shardwright._job.job import current_job
from shardwright._job.local_ranks import FAILED_PLANS

# The second step is the first that holds the optimizer's state. After the third, all have had it.
FIRST_STEPS = 3
_VERDICT, _FINE = "verdict", b"fine"
# How long a rank that has failed waits to hear that another has run out of memory.
_PATIENCE = timedelta(seconds=2)
_ENDING_SECONDS = 30


def failed_plan_count() -> int:
    return int(os.environ.get(FAILED_PLANS, "0"))


class FirstSteps:
    """Watches one rank until the job has a verdict on its plan, which the first to know gives."""

    def __init__(self, device_type: str) -> None:
        self._job = job = current_job(device_type)
        self._environment, self._folder = dict(os.environ), os.getcwd()
        self._store = job.store_for("first-steps")
        self._watcher = threading.Thread(
            target=self._watch, args=[self._store.clone()], daemon=True
        )
        self._steps = 0

    def note_step(self) -> None:
        self._steps += 1
        if self._steps == FIRST_STEPS:
            self._conclude(_FINE)

    def _conclude(self, verdict: bytes) -> None:
        """It returns only if the verdict that stands is that the plan is fine."""
        if self._watcher.is_alive():
            with contextlib.suppress(dist.DistError):
                self._store.compare_set(_VERDICT, "", verdict.decode())
            self._watcher.join()

    @contextlib.contextmanager
    def watching(self, is_training: Callable[[], bool]) -> Iterator[None]:
        """It does not return if the job starts again. Until `is_training`, no plan is to blame."""
        if self._watcher.ident is None:
            self._job.communicator.set_lingering(timedelta(seconds=_ENDING_SECONDS))
            self._watcher.start()
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error) and is_training():
                self._conclude(b"%d" % self._job.rank)
            elif self._job.rank_count > 1:
                self._watcher.join(_PATIENCE.total_seconds())
            raise
        finally:
            self._conclude(_FINE)

    def _watch(self, store: dist.Store) -> None:
        with contextlib.suppress(dist.DistError):
            store.wait([_VERDICT], timedelta(days=20))
            if (verdict := store.get(_VERDICT)) != _FINE:
                self._start_again(store, int(verdict))
        self._job.communicator.set_lingering(timedelta())

    def _start_again(self, store: dist.Store, failed_rank: int) -> NoReturn:
        job, deadline = self._job, time.monotonic() + _ENDING_SECONDS
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        store.add("heard", 1)
        if job.rank == 0:
            text = f"rank {failed_rank} has run out of memory. All ranks go on with the next plan."
            os.write(2, f"\nshardwright: {text}\n".encode())
            # The store may end with this process.
            while store.add("heard", 0) < job.rank_count and time.monotonic() < deadline:
                time.sleep(0.01)
        # A loader's workers, connections and locks must not outlive the attempt.
        for worker in multiprocessing.active_children():
            worker.kill()
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                os.set_inheritable(descriptor, descriptor < 3)
        os.chdir(self._folder)
        environment = self._environment | {FAILED_PLANS: str(failed_plan_count() + 1)}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
