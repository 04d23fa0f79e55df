"""A micro-batch's loss, and its weight in the step: what the mean has divided by."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import nn

from shardwright import _C
from shardwright._compat.pytree import tree_map_only
from shardwright._model.batch import IGNORED_LABEL, Batch
from shardwright._tensor.nested import tensors_in

LossFunction: TypeAlias = Callable[[Any, dict[str, Any]], torch.Tensor | tuple[torch.Tensor, Any]]


def is_already_normalized(batch: Batch, loss_fn: LossFunction | None) -> bool:
    """Given the whole batch's count, Hugging Face's losses divide by that, and so just add up."""
    return loss_fn is None and batch.get("num_items_in_batch") is not None


def count_loss_repeatedly(model: nn.Module, times: int) -> None:
    """Multiplies the gradients that come back through the model's outputs."""

    def scaled(output: torch.Tensor) -> torch.Tensor:
        if not output.requires_grad:
            return output
        alias = output.view_as(output)
        alias.register_hook(lambda gradient: gradient * times)
        return alias

    model.register_forward_hook(lambda _, __, output: tree_map_only(torch.Tensor, scaled, output))


def _tied_to(output: Any, constant: torch.Tensor) -> torch.Tensor:
    """A constant loss, as for a micro-batch without labels, gets a backward pass of zeros. The
    replicas that share its experts wait for one."""
    first = next((one for one in tensors_in(output) if one.requires_grad), None)
    return constant if first is None else constant + first.nan_to_num().mul(0).sum()


def _run(
    model: Callable[..., Any], arguments: dict[str, Any], loss_fn: LossFunction | None
) -> tuple[Any, Any]:
    """The loss, perhaps with its weight, and the model's output."""
    if loss_fn is not None:
        output = model(**{name: value for name, value in arguments.items() if name != "labels"})
        return loss_fn(output, arguments), output
    output = model(**arguments)
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None:
        raise ValueError("the model's output has no loss: put labels in the batch, or pass loss_fn")
    return loss, output


def weighted_loss(
    model: Callable[..., Any],
    arguments: dict[str, Any],
    rows: int,
    total_rows: int,
    loss_fn: LossFunction | None,
    shares_experts: bool,
) -> tuple[torch.Tensor, float]:
    share = rows / total_rows
    if is_normalized := is_already_normalized(arguments, loss_fn):
        # The labels' term comes out the same. Any other, such as a router's, would otherwise count
        # once for each micro-batch.
        count = arguments["num_items_in_batch"]
        arguments = {**arguments, "num_items_in_batch": count * share if share < 1 else count}
    with _C.LabelCounter() as counter:
        result, output = _run(model, arguments, loss_fn)
        counts = [float(count) for count in counter.counts()]
        is_certain = counter.saw_only_means() and len(set(counts)) <= 1
    loss, weight = result if isinstance(result, tuple) else (result, None)
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        raise ValueError(f"the loss must be one number, not {getattr(loss, 'shape', loss)!r}")
    if shares_experts and not loss.requires_grad:
        loss = _tied_to(output, loss)
    if weight is not None:
        return loss, float(weight)
    if is_normalized:
        return loss * share, 1.0
    if share < 1 and not is_certain:
        warnings.warn(
            "the loss is not one mean over labels, so what it divides by cannot be seen. "
            "Micro-batches and replicas are weighted by the live labels of its first term. If it "
            "divides by something else, return (loss, divisor) from loss_fn.",
            stacklevel=2,
        )
    if counts:
        return loss, counts[0]
    labels = arguments.get("labels")
    if isinstance(labels, torch.Tensor) and labels.dtype == torch.long:
        return loss, float((labels != IGNORED_LABEL).sum())
    return loss, rows
