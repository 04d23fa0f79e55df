"""A corpus as one endless dataset, which is shuffled anew on each pass."""

from typing import Any

import numpy as np

from shardwright import _C
from shardwright._data.corpus import Corpus

_ENDLESS = 2**62


class _Lengths:
    def __init__(self, passes: "Passes") -> None:
        self._passes = passes

    def __len__(self) -> int:
        return _ENDLESS

    def __getitem__(self, positions: Any) -> Any:
        return self._passes.corpus.lengths[self._passes.indices_at(positions)]


class Passes:
    def __init__(self, corpus: Corpus, seed: int) -> None:
        self.corpus, self.seed = corpus, seed

    @property
    def lengths(self) -> _Lengths:
        return _Lengths(self)

    def indices_at(self, positions: Any) -> Any:
        passes, places = np.divmod(positions, len(self.corpus))
        return _C.shuffled_indices(places, len(self.corpus), self.seed, passes)

    def __len__(self) -> int:
        return _ENDLESS

    def __getitem__(self, position: int) -> dict[str, Any]:
        return self.corpus[int(self.indices_at(np.array([position]))[0])]
