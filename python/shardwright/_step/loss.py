"""A micro-batch's loss and its weight in the step, which is what its mean has divided by."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import nn

from shardwright import _C
from shardwright._model.batch import IGNORED_LABEL, Batch
from shardwright._model.parameters import is_left_out
from shardwright._parallel.state import Replicas
from shardwright._tensor.mesh import DeviceMesh
from shardwright._tensor.nested import tensors_in

LossFunction: TypeAlias = Callable[[Any, dict[str, Any]], torch.Tensor | tuple[torch.Tensor, Any]]


def is_already_normalized(batch: Batch, loss_fn: LossFunction | None) -> bool:
    """Returns whether the losses just add up, as Hugging Face's do given the batch's count."""
    return loss_fn is None and batch.get("num_items_in_batch") is not None


def model_arguments(arguments: Batch, loss_fn: LossFunction | None) -> Batch:
    """Keeps `labels` from the model if `loss_fn` computes the loss."""
    return {name: value for name, value in arguments.items() if name != "labels" or loss_fn is None}


def with_countable_labels(replicas: Replicas, arguments: dict[str, Any]) -> dict[str, Any]:
    """Wraps plain labels, because only a loss with a distributed operand tells its divisor."""
    name = "labels" if arguments.get("shift_labels") is None else "shift_labels"
    labels = arguments.get(name)
    if (
        not replicas.compute_plain
        or not isinstance(labels, torch.Tensor)
        or labels.is_floating_point()
    ):
        return arguments
    if replicas.mesh is not replicas.data_mesh and not replicas.have_own_batches:
        # Under tensor parallel the logits are distributed, and on another mesh.
        return arguments
    alone = DeviceMesh(labels.device.type, [replicas.mesh.rank])
    return {
        **arguments,
        name: _C.from_local(labels, alone._handle, [_C.Replicate()], None, True, ()),
    }


def expect_own_leaves(
    sync: _C.GradientSync, outputs: Sequence[torch.Tensor], substitutes: Sequence[torch.Tensor]
) -> None:
    """Refuses outputs that would give a gradient to a parameter outside the model."""
    known = set(map(id, substitutes))
    for leaf in (leaf for output in outputs for leaf in sync.foreign_leaves(output)):
        if id(leaf) in known:
            continue
        if is_left_out(leaf):
            raise ValueError(
                "forward_backward cannot weigh the gradient of a layerwise_parallel parameter; "
                "call backward yourself"
            )
        message = (
            f"the loss trains a tensor of shape {tuple(leaf.shape)} outside the model, whose "
            "gradient micro-batches and replicas would get wrong. Make it a parameter of the "
            "model, or detach it."
        )
        if isinstance(leaf, nn.Parameter):
            raise ValueError(message)
        # Other leaves may be temporaries, whose gradients nobody reads.
        if not _C.is_distributed(leaf):
            warnings.warn(message, stacklevel=2)


def _as_weight(weight: Any) -> torch.Tensor:
    if not isinstance(weight, torch.Tensor):
        return torch.tensor(float(weight), dtype=torch.float64, device="cpu")
    if weight.numel() != 1:
        raise ValueError(f"the loss's divisor must be one number, not {weight.shape!r}")
    return weight


def _tied_to(output: Any, constant: torch.Tensor) -> torch.Tensor:
    """Gives a constant loss, as of a micro-batch without labels, a backward pass of zeros.

    The replicas that share this one's experts wait for that pass.
    """
    # A single number may be the model's own mean of nothing.
    largest = max(
        (tensor for tensor in tensors_in(output) if tensor.requires_grad),
        key=torch.numel,
        default=None,
    )
    return constant if largest is None else constant + largest.nan_to_num().mul(0).sum()


def _run(
    model: Callable[..., Any], arguments: dict[str, Any], loss_fn: LossFunction | None
) -> tuple[Any, Any]:
    """Returns the loss, perhaps with its weight, and the model's output."""
    output = model(**model_arguments(arguments, loss_fn))
    if loss_fn is not None:
        return loss_fn(output, arguments), output
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None:
        raise ValueError("the model's output has no loss: put labels in the batch, or pass loss_fn")
    return loss, output


def _live_labels(arguments: Batch, rows: int) -> torch.Tensor | int:
    labels = arguments.get("labels")
    are_classes = isinstance(labels, torch.Tensor) and labels.dtype == torch.long
    return (arguments["labels"] != IGNORED_LABEL).sum() if are_classes else rows


def weighted_loss(
    model: Callable[..., Any],
    arguments: dict[str, Any],
    rows: int,
    total_rows: int,
    loss_fn: LossFunction | None,
    shares_experts: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns a micro-batch's loss and its weight. For one class loss it reads neither."""
    share = rows / total_rows
    if is_normalized := is_already_normalized(arguments, loss_fn):
        # The labels' term comes out the same. Any other, such as a router's, would otherwise count
        # once for each micro-batch.
        count = arguments["num_items_in_batch"]
        arguments = {**arguments, "num_items_in_batch": count * share if share < 1 else count}
    with _C.LabelCounter() as counter:
        result, output = _run(model, arguments, loss_fn)
        counts, are_means = counter.counts(), counter.saw_only_means()
    loss, weight = result if isinstance(result, tuple) else (result, None)
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        raise ValueError(f"the loss must be one number, not {getattr(loss, 'shape', loss)!r}")
    if weight is None and is_normalized:
        loss, weight = loss * share, 1
    is_ambiguous = weight is None and share < 1
    if is_ambiguous and (not are_means or any(count != counts[0] for count in counts[1:])):
        warnings.warn(
            "the loss is not one mean over labels, so what it divides by cannot be seen. "
            "Micro-batches and replicas are weighted by the live labels of its first term. If it "
            "divides by something else, return (loss, divisor) from loss_fn.",
            stacklevel=2,
        )
    if weight is None and counts:
        weight = counts[0]
    else:
        weight = _as_weight(_live_labels(arguments, rows) if weight is None else weight)
        # Unlike a class loss, one that has divided by zero itself has NaN as its gradient.
        if share < 1 and weight == 0:
            loss = loss.detach()
    if shares_experts and not loss.requires_grad:
        loss = _tied_to(output, loss)
    return loss, weight
