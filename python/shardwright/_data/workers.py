"""Running a function over many batches on all of this host's cores, in order."""

import collections
import itertools
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar
from unittest import mock

import torch

from shardwright._job.errors import UsageError
from shardwright._job.local_ranks import end_with_parent

Item = TypeVar("Item")
Result = TypeVar("Result")

# Little data is done sooner than workers would start. These also fill the caches that they inherit.
_BATCHES_AT_HOME = 4
_work: Callable[[Any], Any]


def _start_worker(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    end_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)


def _run(batch: Any) -> Any:
    return _work(batch)


def on_all_cores(
    work: Callable[[Item], Result], batches: Iterable[Item]
) -> Iterator[tuple[Item, Result]]:
    """Yields each batch with its result. Workers are forked, so `work` need not be picklable."""
    rest, cores = iter(batches), len(os.sched_getaffinity(0))
    for batch in itertools.islice(rest, _BATCHES_AT_HOME if cores > 1 else None):
        yield batch, work(batch)
    running: collections.deque[tuple[Item, Future[Result]]] = collections.deque()
    context = multiprocessing.get_context("fork")
    with (
        # The tokenizers library has threads of its own, which a fork does not take along.
        mock.patch.dict(os.environ, TOKENIZERS_PARALLELISM="false"),
        ProcessPoolExecutor(cores, context, _start_worker, (work,)) as pool,
    ):
        try:
            while True:
                more = itertools.islice(rest, 2 * cores - len(running))
                running.extend((batch, pool.submit(_run, batch)) for batch in more)
                if not running:
                    return
                batch, result = running.popleft()
                yield batch, result.result()
        except BrokenProcessPool as error:
            raise UsageError("a tokenising process has died, perhaps for its memory.") from error
        finally:
            pool.shutdown(cancel_futures=True)
