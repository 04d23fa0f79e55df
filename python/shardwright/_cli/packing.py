"""Turning documents into an endless, seeded stream of batches."""

import random
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from shardwright._cli.errors import RunError
from shardwright._parallel.loss import IGNORED_LABEL

Row: TypeAlias = list[list[int]]
"""The pieces of documents that fill one row."""


def to_batch(rows: Sequence[Row], length: int) -> dict[str, torch.Tensor]:
    """Positions restart with each piece, which is how Hugging Face models tell documents apart."""
    ids = torch.zeros(len(rows), length, dtype=torch.long)
    labels = torch.full_like(ids, IGNORED_LABEL)
    positions = torch.arange(length).repeat(len(rows), 1)
    for index, row in enumerate(rows):
        start = 0
        for piece in row:
            end = start + len(piece)
            ids[index, start:end] = torch.tensor(piece)
            # The model shifts labels by one, and nothing may predict a piece's first token.
            labels[index, start + 1 : end] = ids[index, start + 1 : end]
            positions[index, start:end] = torch.arange(len(piece))
            start = end
    return {"input_ids": ids, "labels": labels, "position_ids": positions}


class PackedBatches(Iterator[dict[str, torch.Tensor]]):
    """Documents are cut where rows end. Without `share_rows`, a row holds one and is padded."""

    def __init__(
        self,
        documents: Sequence[str],
        encode: Callable[[str], list[int]],
        *,
        rows: int,
        length: int,
        seed: int,
        share_rows: bool = True,
    ) -> None:
        if all(len(encode(document)) < 2 for document in documents):
            raise RunError("no document has two tokens, so there is nothing to predict.")
        self._documents, self._encode, self._seed = documents, encode, seed
        self._rows, self._length, self._shares_rows = rows, length, share_rows
        checksum = seed & 0xFFFFFFFF
        for document in documents:
            checksum = zlib.crc32(document.encode(errors="replace"), checksum)
        self._source = f"{len(documents)}:{checksum:08x}"
        self.has_other_source = False
        self._go_to(0, 0)

    def _go_to(self, document: int, token: int) -> None:
        """`document` counts over all passes."""
        self._document, self._token = document, token
        self._tokens: list[int] = []
        self._order: list[str] = []
        self._generator, self._passes = random.Random(self._seed), 0

    def state_dict(self) -> dict[str, Any]:
        return {"source": self._source, "document": self._document, "token": self._token}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A position in other documents, or in another order of them, means nothing here."""
        self.has_other_source = state["source"] != self._source
        if not self.has_other_source:
            self._go_to(state["document"], state["token"])

    def _take(self, most: int) -> list[int]:
        if not self._tokens:
            passes, index = divmod(self._document, len(self._documents))
            while self._passes <= passes:
                self._order = self._generator.sample(self._documents, len(self._documents))
                self._passes += 1
            self._tokens = self._encode(self._order[index])
        piece = self._tokens[self._token : self._token + most]
        self._token += most
        if self._token >= len(self._tokens):
            self._document, self._token, self._tokens = self._document + 1, 0, []
        return piece

    def _next_row(self) -> Row:
        row: Row = []
        # Single tokens give nothing to predict.
        while all(len(piece) < 2 for piece in row):
            row, room = [], self._length
            while room > 0 and (self._shares_rows or not row):
                if piece := self._take(room):
                    row.append(piece)
                    room -= len(piece)
        return row

    def __next__(self) -> dict[str, torch.Tensor]:
        return to_batch([self._next_row() for _ in range(self._rows)], self._length)


def count_live_tokens(batch: dict[str, torch.Tensor]) -> int:
    return int((batch["labels"] != IGNORED_LABEL).sum())
