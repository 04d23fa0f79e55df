"""Turning documents into an endless, seeded stream of batches."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import torch

from shardwright._cli.errors import RunError
from shardwright._parallel.loss import IGNORED_LABEL

Row: TypeAlias = list[list[int]]
"""The pieces of documents that fill one row."""


def _shuffled_forever(documents: Sequence[str], seed: int) -> Iterator[str]:
    generator = random.Random(seed)
    while True:
        yield from generator.sample(documents, len(documents))


def _rows(documents: Iterator[list[int]], length: int, share_rows: bool) -> Iterator[Row]:
    row: Row = []
    room = length
    for tokens in documents:
        start = 0
        while start < len(tokens):
            row.append(tokens[start : start + room])
            start += room
            room -= len(row[-1])
            if room == 0 or not share_rows:
                # Single tokens give nothing to predict.
                if any(len(piece) > 1 for piece in row):
                    yield row
                row, room = [], length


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


def packed_batches(
    documents: Sequence[str],
    encode: Callable[[str], list[int]],
    *,
    rows: int,
    length: int,
    seed: int,
    share_rows: bool = True,
) -> Iterator[dict[str, torch.Tensor]]:
    """Documents are cut where rows end. Without `share_rows`, a row holds one and is padded."""
    if all(len(encode(document)) < 2 for document in documents):
        raise RunError("no document has two tokens, so there is nothing to predict.")
    stream = _rows(map(encode, _shuffled_forever(documents, seed)), length, share_rows)
    while True:
        yield to_batch(list(itertools.islice(stream, rows)), length)


def count_live_tokens(batch: dict[str, torch.Tensor]) -> int:
    return int((batch["labels"] != IGNORED_LABEL).sum())
