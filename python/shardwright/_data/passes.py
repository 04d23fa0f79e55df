"""A corpus as one long dataset, which is shuffled anew on each pass."""

from collections.abc import Callable
from typing import Any

import numpy as np

from shardwright import _C
from shardwright._data.corpus import Corpus

ENDLESS = 2**62
_POSITIONS_AT_ONCE = 1 << 20


class Lengths:
    """The lengths of a dataset's samples, which are looked up as they are asked for."""

    def __init__(self, count: int, look_up: Callable[[Any], Any]) -> None:
        self._count, self._look_up = count, look_up

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, positions: Any) -> Any:
        return self._look_up(positions)


class Passes:
    def __init__(self, corpus: Corpus, seed: int, epochs: float | None = None) -> None:
        self.corpus, self.seed = corpus, seed
        self._count = min(max(round(epochs * len(corpus)), 1), ENDLESS) if epochs else ENDLESS
        self.lengths = Lengths(self._count, lambda own: corpus.lengths[self.indices_at(own)])

    def indices_at(self, positions: Any) -> Any:
        passes, places = np.divmod(positions, len(self.corpus))
        return _C.shuffled_indices(places, len(self.corpus), self.seed, passes)

    def count_steps(self, position: int, tokens: int) -> int:
        """Counts the steps from there to the end, if each takes the samples that fit `tokens`."""
        lengths, steps, at_once = (
            self.corpus.lengths.mapped(),
            0,
            max(_POSITIONS_AT_ONCE, 2 * tokens),
        )
        while position < self._count:
            end = min(position + at_once, self._count)
            totals = np.append(0, lengths[self.indices_at(np.arange(position, end))].cumsum())
            first, last = 0, end - position
            while first < last:
                following = int(np.searchsorted(totals, totals[first] + tokens, "right")) - 1
                if following == last and end < self._count:
                    break
                first, steps = following, steps + 1
            position += first
        return steps

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, position: int) -> dict[str, Any]:
        return self.corpus[int(self.indices_at(np.array([position]))[0])]
