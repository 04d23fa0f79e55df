"""Small batches that are written out by hand, and the tokens that a batch predicts."""

from collections.abc import Sequence
from typing import TypeAlias

import torch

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


def count_live_tokens(batch: dict[str, torch.Tensor]) -> int:
    return int((batch["labels"] != IGNORED_LABEL).sum())
