"""The tokens that a batch predicts."""

import torch

from shardwright._step.loss import IGNORED_LABEL


def count_live_tokens(batch: dict[str, torch.Tensor]) -> int:
    return int((batch["labels"] != IGNORED_LABEL).sum())
