"""Keeping Gloo's network threads from holding up the threads that they wait for."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


def _threads() -> set[Path]:
    return set(Path("/proc/self/task").glob("*"))


@contextlib.contextmanager
def patient_network_threads() -> Iterator[None]:
    """Gives Linux's batch policy to the network threads of the Gloo groups made inside it.

    Gloo's thread spins until it gets a connection's lock. If it has just taken the core from the
    thread that holds that lock, it spins for a whole time slice: over a millisecond for one small
    message. Under the batch policy, a thread that wakes up does not take a core from another.
    """
    before = _threads()
    yield
    for thread in _threads() - before:
        with contextlib.suppress(OSError):
            if (thread / "comm").read_text().startswith("gloo_tcp_loop"):
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))
