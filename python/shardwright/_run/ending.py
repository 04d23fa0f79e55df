"""How a script ends on several ranks: with one report, and one exit status."""

import contextlib
import signal
import sys
from types import TracebackType
from typing import TextIO

import torch.distributed as dist

from shardwright._job.errors import UsageError
from shardwright._job.job import announce_failure
from shardwright._run.peers import Peers, wait_until
from shardwright._run.script import package_of

ENDED, FAILURE = "the end", "the failure"
# Most errors come on every rank, and the first rank has yet to print what led up to it.
_FIRST_RANK_SECONDS = 3
_LEAVING_SECONDS = 10


def exit_status(error: BaseException) -> int:
    if isinstance(error, SystemExit):
        return error.code % 256 if isinstance(error.code, int) else int(error.code is not None)
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT
    return 2 if isinstance(error, UsageError) else 1


def _from_the_script(trace: TracebackType | None) -> TracebackType | None:
    while trace is not None and package_of(trace.tb_frame) == "shardwright":
        trace = trace.tb_next
    return trace


def _print_failure(error: BaseException, rank: int) -> None:
    if rank > 0:
        print(f"shardwright: the script has failed on rank {rank}.", file=sys.stderr)
    if isinstance(error, UsageError):
        print(f"shardwright: {error}", file=sys.stderr)
    elif not isinstance(error, SystemExit):
        trace = _from_the_script(error.__traceback__)
        sys.excepthook(type(error), error.with_traceback(trace), trace)
    elif not isinstance(error.code, int):
        print(error.code, file=sys.stderr)
    sys.stderr.flush()


def report_failure(error: BaseException, peers: Peers, terminal: TextIO) -> int:
    """Prints the error unless another rank has printed one, and returns that one's exit status.

    No rank leaves before that, because the launcher would then end the others.
    """
    status, is_reporter = exit_status(error), True
    # Without the store, no rank can know that another has spoken.
    with contextlib.suppress(dist.DistError):
        if peers.rank > 0:
            wait_until(lambda: peers.is_claimed(FAILURE), _FIRST_RANK_SECONDS)
        is_reporter = peers.claim(FAILURE)
    if is_reporter:
        with contextlib.redirect_stderr(terminal):
            _print_failure(error, peers.rank)
    with contextlib.suppress(dist.DistError):
        if is_reporter:
            peers.post(FAILURE, str(status).encode())
        wait_until(lambda: peers.outcome(FAILURE), _LEAVING_SECONDS)
        status = int(peers.outcome(FAILURE) or status)
        announce_failure(f"ended with {type(error).__name__}: {error}")
    return status


def leave(peers: Peers, has_failed: bool) -> None:
    with contextlib.suppress(dist.DistError):
        peers.arrive(ENDED)
        if peers.rank == 0 and not dist.is_torchelastic_launched():
            # The store ends with this process, and slower ranks still read from it.
            seconds = _FIRST_RANK_SECONDS if has_failed else _LEAVING_SECONDS
            wait_until(lambda: peers.arrivals(ENDED) == peers.count, seconds)
