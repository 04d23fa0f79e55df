"""Choosing the one rank that makes a change to files, where the script asks it of every rank."""

import collections
import hashlib
import os
import pickle
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

from shardwright._job.agreement import pickled_error
from shardwright._run.ending import ENDED, FAILURE
from shardwright._run.peers import Peers, wait_until
from shardwright._run.script import Script, caller_behind

# How long ranks wait for others that may not be making this write at all.
_MEETING_SECONDS = 5
# Writes that follow each other so closely after a vain wait are likely under the same condition.
_SAME_BRANCH_SECONDS = 1
# They write the files that their caller names, and keep no caches that ranks would lock.
_WRITING_FOR_CALLERS = frozenset(
    ("numpy", "pandas", "scipy", "joblib", "matplotlib", "PIL", "omegaconf", "jsonlines")
)


def _digest(text: bytes) -> str:
    return hashlib.blake2b(text, digest_size=12).hexdigest()


@dataclass(frozen=True)
class Write:
    """One change to one path, or a step of it."""

    peers: Peers
    name: str
    is_ours: bool

    def step(self, name: str) -> "Write":
        return Write(self.peers, f"{self.name}/{name}", self.is_ours)

    def finish(self, result: Any = None) -> None:
        self.peers.post(self.name, pickle.dumps((result, None)))

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.peers.post(self.name, pickle.dumps((None, pickled_error(error))))
            raise

    def result(self) -> Any:
        """Waits for the rank that writes, and returns what it got, or raises what it raised."""
        wait_until(lambda: self.peers.outcome(self.name) or self.peers.outcome(FAILURE))
        if (outcome := self.peers.outcome(self.name)) is None:
            raise RuntimeError("another rank has failed while this one waited for a file")
        result, error = pickle.loads(outcome)
        if error is not None:
            raise pickle.loads(error)
        return result


class SingleWriter:
    """Ranks meet before each write, so none sees a file before its own script has written it."""

    def __init__(self, script: Script, peers: Peers) -> None:
        self._script, self._peers = script, peers
        self._visits: collections.Counter[str] = collections.Counter()
        self._owner = os.getpid(), threading.get_ident()
        self._is_paused = self._has_stopped = False
        self._alone_until = 0.0

    @property
    def is_running(self) -> bool:
        return self._owner[0] == os.getpid() and not self._has_stopped

    @property
    def is_active(self) -> bool:
        """Workers and threads come in no fixed order, so they write for themselves."""
        return self.is_running and self._owner[1] == threading.get_ident() and not self._is_paused

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def stop(self) -> None:
        self._has_stopped = True

    def site_of(self, frame: FrameType | None) -> str | None:
        """Names the place in the script for which this frame writes, if it is for any."""
        if not self.is_active:
            return None
        caller = caller_behind(frame, _WRITING_FOR_CALLERS)
        if caller is None or not self._script.owns(caller):
            return None
        # One helper may write for all ranks here, and for the first alone there.
        lines = [
            (own.f_globals.get("__name__"), line)
            for own, line in traceback.walk_stack(caller)
            if self._script.owns(own)
        ]
        return _digest(repr(lines).encode())

    def begin(self, site: str, path: Any) -> Write:
        """Meets the other ranks, and settles which of those that name this path writes it."""
        peers, visit = self._peers, self._visits[site]
        self._visits[site] += 1
        place = f"{site}/{visit}"
        name = f"{place}/{_digest(os.fsencode(os.path.abspath(path)))}"
        is_ours = peers.rank == 0 and peers.claim(name)
        peers.arrive(place)
        # Those that have not come here the last time are not waited for again.
        expected = peers.arrivals(f"{site}/{visit - 1}") if visit else peers.count
        have_met = wait_until(
            lambda: peers.arrivals(place) >= min(expected, peers.count - peers.arrivals(ENDED)),
            _MEETING_SECONDS if time.monotonic() > self._alone_until else 0,
        )
        self._alone_until = 0 if have_met else time.monotonic() + _SAME_BRANCH_SECONDS
        return Write(peers, name, is_ours or (peers.rank > 0 and peers.claim(name)))
