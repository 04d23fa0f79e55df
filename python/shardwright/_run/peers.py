"""What the ranks of a script tell each other outside of training, through the job's store.

An agreement would need every rank to come. A script may write under `if rank == 0`, or fail on one
rank alone, so these waits end by themselves.
"""

import math
import time
from collections.abc import Callable

import torch.distributed as dist

_LONGEST_PAUSE = 0.02


def wait_until(is_over: Callable[[], object], seconds: float = math.inf) -> bool:
    """Polls, because the store's own wait knows one condition only, and logs a time-out."""
    deadline, pause = time.monotonic() + seconds, 1e-4
    while not is_over():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
    return True


class Peers:
    def __init__(self, store: dist.Store, rank: int, count: int) -> None:
        self._store, self.rank, self.count = store, rank, count

    def arrive(self, place: str) -> None:
        self._store.add(f"arrived/{place}", 1)

    def arrivals(self, place: str) -> int:
        return self._store.add(f"arrived/{place}", 0)

    def claim(self, task: str) -> bool:
        """Returns whether this rank is the first to ask."""
        return self._store.add(f"claimed/{task}", 1) == 1

    def is_claimed(self, task: str) -> bool:
        return self._store.add(f"claimed/{task}", 0) > 0

    def post(self, task: str, outcome: bytes) -> None:
        self._store.set(f"outcome/{task}", outcome)  # type: ignore[arg-type]

    def outcome(self, task: str) -> bytes | None:
        key = f"outcome/{task}"
        return self._store.get(key) if self._store.check([key]) else None
