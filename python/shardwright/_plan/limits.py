"""How far a job can be stretched: the fewest ranks, and the longest row, that fit."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shardwright import _C
from shardwright._plan.clusters import MOST_RANKS
from shardwright._plan.forecast import Forecast
from shardwright._plan.modes import Degrees

# A pipeline spares the buffers of gathers, and so may fit where sharding alone needs this much.
_NEAR_MISS = 1.25
_MOST_TP = 8
# The longest row is found to within this share.
_PRECISION = 1 / 16


def _leanest_degrees(allowed: Sequence[Degrees], with_pipelines: bool) -> list[Degrees]:
    """Returns for each pp and tp the degrees that shard the most, with the least and most cp."""
    kept: dict[tuple[int, int], list[Degrees]] = {}
    for degrees in allowed:
        if (
            degrees["dp"] == 1
            and degrees["tp"] <= _MOST_TP
            and (degrees["pp"] > 1) == with_pipelines
        ):
            kept.setdefault((degrees["pp"], degrees["tp"]), []).append(degrees)
    return [
        max(alike, key=lambda degrees: (sign * degrees["cp"], degrees["ep"]))
        for alike in kept.values()
        for sign in (-1, 1)
    ]


@dataclass(frozen=True)
class Limits:
    """Searches only the plans that need the least memory, which is quick."""

    request: _C.JobRequest
    allowed: Callable[[int, int], Sequence[Degrees]]
    """Gives the degrees for a number of ranks, and for rows of so many times the length."""
    search: Callable[[_C.JobRequest, Sequence[Degrees]], _C.Answer]
    ranks_per_host: int

    def leanest(self, rank_count: int, stretch: int = 1) -> Forecast | None:
        """A row of `stretch` times the length takes the memory of so many rows."""
        request = _C.JobRequest(self.request)
        request.row_count *= stretch
        request.micro_batch = 0 if request.keeps_share_whole else stretch
        found: list[Forecast] = []
        for with_pipelines in (False, True):
            if degrees := _leanest_degrees(self.allowed(rank_count, stretch), with_pipelines):
                try:
                    found.append(Forecast(**self.search(request, degrees).summaries()[0]))
                except ValueError:
                    continue
                if (
                    not request.memory_limit
                    < found[0].peak_bytes
                    < _NEAR_MISS * request.memory_limit
                ):
                    break
        return min(found, key=lambda forecast: forecast.excess_bytes, default=None)

    def _fits(self, rank_count: int, stretch: int = 1) -> bool:
        found = self.leanest(rank_count, stretch)
        return found is not None and found.excess_bytes == 0

    def fewest_ranks(self, least: int = 1) -> int | None:
        """Counts in powers of two within a host, and in whole hosts beyond it."""
        count, earlier = least, None
        while (found := self.leanest(count)) is None or found.excess_bytes > 0:
            has_stalled = found and earlier and found.peak_bytes > 0.98 * earlier.peak_bytes
            if has_stalled or 2 * count > MOST_RANKS:
                return None
            count, earlier = 2 * count, found
        host = self.ranks_per_host
        between = range(-(-max(count // 2 + 1, least) // host) * host, count, host)
        return [*between, count][bisect.bisect_left(between, True, key=self._fits)]

    def most_stretch(self, rank_count: int) -> int:
        """Returns how many times as long the rows can be, or 0 if they do not fit as they are."""
        stretch = 1
        while stretch < MOST_RANKS and self._fits(rank_count, stretch):
            stretch *= 4
        between = range(stretch // 4, stretch, max(int(stretch * _PRECISION / 2), 1))
        fitting = bisect.bisect_left(
            between, True, 1, key=lambda own: not self._fits(rank_count, own)
        )
        return between[fitting - 1]
