"""forward_backward: one batch, as micro-batches on replicas, with the gradients of one process."""

import torch
from torch import nn

from shardwright import _C
from shardwright._model.batch import Batch, count_rows, map_tensors
from shardwright._parallel.state import ParallelState, state_in_step, state_of
from shardwright._plan.dry_run import find_dry_state
from shardwright._step.loss import LossFunction
from shardwright._step.micro_batches import bins_for
from shardwright._step.step import Step
from shardwright._tensor.tensor import whole


def _expect_same_batch(state: ParallelState, batch: Batch) -> None:
    def check(tensor: torch.Tensor) -> torch.Tensor:
        if not _C.is_distributed(tensor):
            _C.expect_replicated(tensor, state.job_mesh, "forward_backward")
        return tensor

    map_tensors(batch, check)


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
    if micro_batch is not None and (type(micro_batch) is not int or micro_batch < 1):
        raise ValueError(f"micro_batch is a positive number of samples, not {micro_batch!r}")
    if state_in_step() is not None:
        raise RuntimeError("forward_backward cannot run inside another forward_backward")
    batch = state.dataset.whole_batch(batch) if state.dataset else batch
    count_rows(batch)
    micro_batch = micro_batch or (state.plan.micro_batch if state.plan else None)
    if _C.is_checking() and not state.replicas.have_own_batches:
        _expect_same_batch(state, batch)
    if (pipeline := state.pipeline) is None:
        state.watch(state.parameters_of(model))
        loss = Step(model, state, batch, loss_fn, micro_batch).run()
    else:
        pipeline.check_arguments(batch)
        # Tensors that are made under inference_mode do not count their writes, as stages need.
        has_backward = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(has_backward):
            batch = bins_for(state.replicas, batch) or map_tensors(batch, whole)
            with pipeline.running(model) as parameters:
                state.watch(parameters)
                loss = Step(model, state, batch, loss_fn, micro_batch).run()
    return loss.to(torch.promote_types(next(model.parameters()).dtype, torch.float32))
