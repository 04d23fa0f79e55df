"""Calls of TRL's fused head, rewritten so that the model keeps rows and tokens apart.

The head would drop each row's last token, which gathers the tokens under cp. It would also return
their mean, which would keep a step from cutting the batch. Both are done outside the model instead.
"""

import dataclasses
import functools
import inspect
from types import MethodType
from typing import Any

import torch.nn.functional as F
from torch import nn

from shardwright._model.batch import IGNORED_LABEL, Batch
from shardwright._model.entries import map_nested_tensors

# They are aligned with the labels, and padded with -1.
_CANDIDATES = ("support_ids", "score_ids")


def is_fused(batch: Batch) -> bool:
    return bool(batch.get("fused_lm_head"))


def _can_shift(model: nn.Module, batch: Batch) -> bool:
    # Prompt tuning lengthens the labels, but would leave the shifted ones as they are.
    adds_tokens = getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)
    has_labels = batch.get("labels") is not None and batch.get("shift_labels") is None
    return is_fused(batch) and has_labels and not adds_tokens


def with_shifted_labels(model: nn.Module, batch: Batch) -> Batch:
    if not _can_shift(model, batch):
        return batch
    shifted = {
        name: F.pad(batch[name][:, 1:], (0, 0, 0, 1), value=-1)
        for name in _CANDIDATES
        if batch.get(name) is not None
    }
    shifted["shift_labels"] = F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED_LABEL)
    return {**batch, **shifted}


def leave_mean_out(model: nn.Module) -> None:
    usual = model.forward
    # As a method, it goes with a deep copy to the new model.
    function = getattr(usual, "__func__", usual)

    # Under the model's own name, a capture keeps it.
    @functools.wraps(function)
    def forward(*arguments: Any, **keywords: Any) -> Any:
        output = function(*arguments, **keywords)
        is_mean = is_fused(keywords) and output.aux_loss is None
        return dataclasses.replace(output, loss=None) if is_mean else output

    model.forward = MethodType(forward, usual.__self__) if inspect.ismethod(usual) else forward


def as_asked_for(model: nn.Module, batch: Batch, output: Any) -> Any:
    """Returns the output of the call with `batch`, given that of the rewritten one."""
    if _can_shift(model, batch):
        output = map_nested_tensors(output, lambda own: own[:, :-1].clone() if own.dim() else own)
    if not is_fused(batch) or output.loss is not None:
        return output
    count = batch.get("num_items_in_batch")
    count = output.label_mask.sum().clamp(min=1) if count is None else count
    return dataclasses.replace(output, loss=-output.log_probs.sum() / count)
