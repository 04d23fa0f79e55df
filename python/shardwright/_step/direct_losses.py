"""Losses that a micro-batch computes as it is, because what they divide by is known."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from shardwright import _C
from shardwright._compat.autograd import version_of
from shardwright._model.batch import IGNORED_LABEL, Batch
from shardwright._model.tracked_loss import TrackedLoss, expect_one_number, own_loss_of
from shardwright._parallel.randomness import loss_randomness
from shardwright._parallel.state import Replicas
from shardwright._step.methods import AnotherMethodError, Method
from shardwright._step.other_models import OtherModels
from shardwright._step.step import Call, MicroBatch, Step, Weight
from shardwright._tensor.mesh import DeviceMesh
from shardwright._tensor.methods import reading_whole_values
from shardwright._tensor.nested import tensors_in

_SCALINGS = frozenset(
    {"MulBackward0", "MulBackward1", "DivBackward0", "DivBackward1", "ToCopyBackward0"}
)


def number(value: float) -> torch.Tensor:
    return torch.tensor(value, dtype=torch.float64, device="cpu")


def weight_of_term(step: Step, rows: range, likely_divisor: int) -> Weight:
    """Returns the weight under which the micro-batches' losses just add up."""
    return number(likely_divisor), number(likely_divisor * len(rows) / step.share.total_rows)


def with_backward_pass(call: Call, loss: torch.Tensor, output: Any) -> torch.Tensor:
    """Gives a constant loss, as of a micro-batch without labels, a backward pass of zeros.

    The replicas that share this one's experts wait for that pass.
    """
    if loss.requires_grad or not call.state.replicas.share_experts:
        return loss
    # A single number may be the model's own mean of nothing.
    largest = max(
        (tensor for tensor in tensors_in(output) if tensor.requires_grad),
        key=torch.numel,
        default=None,
    )
    return loss if largest is None else loss + largest.nan_to_num().mul(0).sum()


def _may_be_constant(call: Call, micro_batch: MicroBatch) -> bool:
    """Rows without images meet no trained weight if only an encoder trains."""
    media = [micro_batch.inputs.get(name) for name in call.facts.media_inputs]
    has_pixels = any(own.is_floating_point() for own in tensors_in(media))
    return micro_batch.is_filler or (bool(media) and not has_pixels)


def expect_gradient(call: Call, micro_batch: MicroBatch, loss: torch.Tensor) -> torch.Tensor:
    if call.has_backward and not loss.requires_grad and not _may_be_constant(call, micro_batch):
        raise RuntimeError("the loss does not depend on any parameter that requires a gradient")
    return loss


@contextmanager
def around_loss_fn(
    call: Call, step: Step, is_whole: bool, tracked: TrackedLoss | None = None
) -> Iterator[None]:
    """Makes `loss_fn` see one process: its random numbers, its other models, and whole tensors."""
    replicas = call.state.replicas
    with ExitStack() as stack:
        stack.enter_context(OtherModels(call.model, call.state, is_whole, tracked).intercepted())
        if is_whole or tracked:
            stack.enter_context(loss_randomness(replicas.mesh.device, step.seed, False))
        if tracked or (is_whole and replicas.count > 1):
            stack.enter_context(reading_whole_values(replicas.splits_each_row))
        yield


def whole_loss(call: Call, step: Step, micro_batch: MicroBatch) -> tuple[torch.Tensor, Weight]:
    """Computes any loss, for a micro-batch that is the whole batch."""
    output = micro_batch.run_model(**micro_batch.inputs)
    if call.loss_fn is None:
        loss = own_loss_of(output)
    else:
        with around_loss_fn(call, step, is_whole=True):
            loss = call.loss_fn(output, micro_batch.batch)
    loss = expect_one_number(loss[0] if isinstance(loss, tuple) else loss)
    return expect_gradient(call, micro_batch, loss), number(1)


def _with_countable_labels(replicas: Replicas, arguments: Batch) -> Batch:
    """Wraps plain labels, because only a loss with a distributed operand tells its divisor."""
    name = "labels" if arguments.get("shift_labels") is None else "shift_labels"
    labels = arguments.get(name)
    if (
        not replicas.compute_plain
        or not isinstance(labels, torch.Tensor)
        or labels.is_floating_point()
    ):
        return arguments
    if not replicas.counts_labels_alone:
        # Under tensor parallel the logits are distributed, and on another mesh.
        return arguments
    alone = DeviceMesh(labels.device.type, [replicas.mesh.rank])
    return {
        **arguments,
        name: _C.from_local(labels, alone._handle, [_C.Replicate()], None, True, ()),
    }


def _is_multiple(loss: torch.Tensor, term: torch.Tensor) -> bool:
    """Returns whether the graph leads from the loss to this term alone, through scalings."""
    if version_of(term) > 0:
        return False
    node = loss.grad_fn
    while node is not None and node is not term.grad_fn:
        following = [next_node for next_node, _ in node.next_functions if next_node is not None]
        if node.name() not in _SCALINGS or len(following) != 1:
            return False
        node = following[0]
    return True


def own_class_loss(
    call: Call, has_auxiliary_loss: bool, step: Step, micro_batch: MicroBatch
) -> tuple[torch.Tensor, Weight]:
    """Runs a model whose loss the capture has shown to be one class loss, and reads no number.

    An auxiliary loss is that of this micro-batch, and is weighted as the class loss is.
    """
    inputs = _with_countable_labels(call.state.replicas, micro_batch.inputs)
    share = len(micro_batch.rows) / step.share.total_rows
    if has_auxiliary_loss and (count := inputs.get("num_items_in_batch")) is not None:
        # The labels' term comes out the same. The other would count once for each micro-batch.
        inputs = {**inputs, "num_items_in_batch": count * share}
    with _C.LabelCounter() as counter:
        output = micro_batch.run_model(**inputs)
        counts, is_mean, term = counter.counts(), counter.saw_only_means(), counter.last_loss()
    loss = expect_one_number(own_loss_of(output))
    if len(counts) != 1 or not (has_auxiliary_loss or _is_multiple(loss, term)):
        raise AnotherMethodError(Method.TRACKED)
    expect_gradient(call, micro_batch, loss)
    if is_mean:
        return loss, counts[0]
    labels = step.share.total_labels
    if has_auxiliary_loss:
        return loss, number(labels * share)
    return loss, weight_of_term(step, micro_batch.rows, labels)


def _live_labels(batch: Batch, rows: int) -> torch.Tensor | int:
    labels = batch.get("labels")
    are_classes = isinstance(labels, torch.Tensor) and labels.dtype == torch.long
    return (batch["labels"] != IGNORED_LABEL).sum() if are_classes else rows


def declared_loss(call: Call, step: Step, micro_batch: MicroBatch) -> tuple[torch.Tensor, Weight]:
    """Computes a mean that the user vouches for: `loss_fn` has returned its divisor, or
    `mixes_samples=False` says that the model's own fused loss is one over its labels."""
    output = micro_batch.run_model(**micro_batch.inputs)
    if call.loss_fn is None:
        result = own_loss_of(output), _live_labels(micro_batch.batch, len(micro_batch.rows))
    else:
        with around_loss_fn(call, step, is_whole=False):
            result = call.loss_fn(output, micro_batch.batch)
    if not isinstance(result, tuple):
        raise AnotherMethodError(Method.TRACKED)
    loss, weight = expect_one_number(result[0]), result[1]
    weight = weight if isinstance(weight, torch.Tensor) else number(float(weight))
    if weight.numel() != 1:
        raise ValueError(f"the loss's divisor must be one number, not {weight.shape!r}")
    # Unlike a class loss, one that has divided by zero itself has NaN as its gradient.
    if weight == 0:
        return with_backward_pass(call, loss.detach(), output), weight
    return with_backward_pass(call, expect_gradient(call, micro_batch, loss), output), weight
