"""The signals that end a run in good order."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from shardwright import _C
from shardwright._job.agreement import agree
from shardwright._job.local_ranks import STOP_SIGNALS, heeded_signals


@contextmanager
def noting_signals() -> Iterator[set[int]]:
    """Defers the signals that stop a run, and yields those received. A second Ctrl-C raises."""
    received: set[int] = set()

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.add(number)

    previous = {number: signal.signal(number, note) for number in heeded_signals()}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def agreed_signal(job: _C.Mesh, received: set[int]) -> int | None:
    """Returns a signal that any rank has received, so that all stop after the same step."""
    own = [number in received for number in STOP_SIGNALS]
    flags = agree(job.communicator, job.grid, "going on", flags=own).flags
    return next((number for number, flag in zip(STOP_SIGNALS, flags, strict=True) if flag), None)
