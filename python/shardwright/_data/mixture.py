"""Several corpora as one endless dataset, in which each has a given share of the tokens."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shardwright._data.corpus import Corpus
from shardwright._data.passes import ENDLESS, Lengths, Passes


class Mixture:
    """Takes turns among the corpora at even distances, so any run of positions has their shares.

    Each goes through its own passes, and a position alone says where each of them is.
    """

    def __init__(self, corpora: Sequence[Corpus], weights: Sequence[float], seed: int) -> None:
        used = [entry for entry in zip(corpora, weights, strict=True) if entry[1] > 0]
        self._sources = [Passes(corpus, seed) for corpus, _ in used]
        rates = [weight * len(corpus) / corpus.token_count for corpus, weight in used]
        # Each source's share of the positions that those before it have left.
        self._shares = [rate / sum(rates[index:]) for index, rate in enumerate(rates)]
        self.lengths = Lengths(ENDLESS, self._lengths_at)

    def _located(self, positions: Any) -> Iterator[tuple[Passes, Any, Any]]:
        """Yields each source, the indices of its positions among these, and its own for them."""
        indices = np.arange(len(positions))
        for source, share in zip(self._sources, self._shares, strict=True):
            before, after = (np.floor((positions + more) * share + 0.5) for more in (0, 1))
            is_own, before = after > before, before.astype(np.int64)
            if is_own.any():
                yield source, indices[is_own], before[is_own]
            indices, positions = indices[~is_own], (positions - before)[~is_own]

    def _lengths_at(self, positions: Any) -> Any:
        lengths = np.empty(len(positions), np.int64)
        for source, indices, own in self._located(np.asarray(positions)):
            lengths[indices] = source.lengths[own]
        return lengths

    def __len__(self) -> int:
        return ENDLESS

    def __getitem__(self, position: int) -> dict[str, Any]:
        ((source, _, (own,)),) = self._located(np.array([position]))
        return source[int(own)]
