"""A corpus as one endless dataset, shuffled anew on each pass, and positions in it."""

import random
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from shardwright import _C
from shardwright._data.corpus import Corpus
from shardwright._data.readers.data_files import kind_of
from shardwright._data.readers.documents import help_topics
from shardwright._data.readers.text_files import pieces_of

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
        self.opening: Any = np.zeros(0, np.int64)
        """Samples that come before the first pass."""

    @property
    def lengths(self) -> _Lengths:
        return _Lengths(self)

    def indices_at(self, positions: Any) -> Any:
        is_opening = positions < len(self.opening)
        passes, places = np.divmod(np.maximum(positions - len(self.opening), 0), len(self.corpus))
        indices = _C.shuffled_indices(places, len(self.corpus), self.seed, passes)
        indices[is_opening] = self.opening[positions[is_opening]]
        return indices

    def __len__(self) -> int:
        return _ENDLESS

    def __getitem__(self, position: int) -> dict[str, Any]:
        return self.corpus[int(self.indices_at(np.array([position]))[0])]


def _texts_of(corpus: Corpus) -> Iterator[Iterator[str]]:
    """Each document in parts, with a text file exactly as it is."""
    if not corpus.text_files:
        yield from (iter([document.text]) for document in help_topics())
    for path in corpus.text_files:
        if kind_of(path, corpus.record_limit) == "text":
            yield (piece for _, piece in pieces_of(path, corpus.record_limit))
        else:
            yield from (iter([document.text]) for document in corpus.documents_of(path))


def rest_of_unversioned_pass(corpus: Corpus, seed: int, state: Mapping[str, Any]) -> Any:
    """The samples that a position without a version had left of its pass, or None if it is one in
    other data. It counts documents, in the orders that Python's generator gives."""
    count, checksum = 0, seed & 0xFFFFFFFF
    for parts in _texts_of(corpus):
        count += 1
        for part in parts:
            checksum = zlib.crc32(part.encode(errors="replace"), checksum)
    if state["source"] != f"{count}:{checksum:08x}" or corpus.has_megatron_files:
        return None
    passes, done = divmod(state["document"], count)
    generator = random.Random(seed)
    for _ in range(passes + 1):
        order = generator.sample(range(count), count)
    return corpus.samples_within(order[done:], state["token"])
