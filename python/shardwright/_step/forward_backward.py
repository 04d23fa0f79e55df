"""forward_backward: one batch, as micro-batches on replicas, with the gradients of one process."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from shardwright._model.batch import Batch, map_tensors
from shardwright._parallel.bins import Bins
from shardwright._parallel.fsdp.controls import expect_averaged_gradients
from shardwright._parallel.state import ParallelState, state_in_step, state_of
from shardwright._plan.dry_run import find_dry_state
from shardwright._step.checked_batch import CheckedBatch
from shardwright._step.loss import LossFunction
from shardwright._step.micro_batches import bins_for
from shardwright._step.step import Step
from shardwright._tensor.tensor import whole


@contextmanager
def _ready_for_step(model: nn.Module, state: ParallelState) -> Iterator[None]:
    """Does what a step needs whatever its batch is, so that a rank that refuses one does it too."""
    if state.pipeline is None:
        state.watch(state.parameters_of(model))
        yield
        return
    # Tensors that are made under inference_mode do not count their writes, as stages need.
    has_backward = torch.is_grad_enabled()
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(has_backward),
        state.pipeline.running(model) as parameters,
    ):
        state.watch(parameters)
        yield


def forward_backward(
    model: nn.Module,
    batch: Batch,
    loss_fn: LossFunction | None = None,
    micro_batch: int | None = None,
) -> torch.Tensor:
    """Adds the whole batch's gradients to `.grad`, and returns its loss on every rank.

    The loss is the output's `.loss`, or `loss_fn(output, micro_batch)`, in which case `labels` is
    kept from the model. Either must be a mean. `micro_batch` is the number of samples that a
    replica runs at a time; by default the plan's. Micro-batches and replicas are weighted by the
    labels that their loss counts, or else by their rows. `loss_fn` may instead return (loss, what
    it divided by).
    """
    if dry := find_dry_state(model):
        return dry.step()
    state = state_of(model)
    if state_in_step() is not None:
        raise RuntimeError("forward_backward cannot run inside another forward_backward")
    if isinstance(batch, Bins) and batch.expect_fit:
        batch.expect_fit(model)
    if state.replicas.compute_plain:
        expect_averaged_gradients(model)
    if micro_batch is None and state.plan:
        micro_batch = state.plan.micro_batch
    with _ready_for_step(model, state), CheckedBatch(state) as checked:
        batch = checked.accept(batch, micro_batch)
        if state.pipeline:
            state.pipeline.check_arguments(batch)
            batch = bins_for(state.replicas, batch) or map_tensors(batch, whole)
        loss = Step(model, state, batch, loss_fn, micro_batch, checked).run()
    return loss.to(torch.promote_types(next(model.parameters()).dtype, torch.float32))
