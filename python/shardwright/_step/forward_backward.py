"""forward_backward: one batch, as micro-batches on replicas, with the gradients of one process."""

from typing import Any

import torch
from torch import nn

from shardwright import _C
from shardwright._job.job import current_job
from shardwright._model.batch import Batch, count_rows, map_tensors
from shardwright._parallel.state import ParallelState, Replicas, state_of
from shardwright._plan.dry_run import find_dry_state
from shardwright._step import micro_batches
from shardwright._step.loss import LossFunction, is_already_normalized, weighted_loss
from shardwright._step.micro_batches import MicroBatch, Randomness
from shardwright._step.pipeline_step import run_step
from shardwright._tensor.mesh import DeviceMesh


def _with_countable_labels(replicas: Replicas, arguments: dict[str, Any]) -> dict[str, Any]:
    """Only a loss with a distributed operand tells what it divides by, so plain labels are
    wrapped."""
    labels = arguments.get("labels")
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
        "labels": _C.from_local(labels, alone._handle, [_C.Replicate()], None, True, ()),
    }


class _Step:
    """The total weight is known only after the last forward pass, so earlier backward passes use an
    estimate of it that all replicas share, and their gradients are corrected once."""

    def __init__(
        self, model: nn.Module, state: ParallelState, loss_fn: LossFunction | None
    ) -> None:
        self.model, self.state, self.loss_fn = model, state, loss_fn
        if state.replicas.in_step_with:
            # After an error, the others would not be there to make it.
            self._job.join_host_group(state.replicas.in_step_with)
        self.weight = 0.0
        self.weighted_loss = 0.0
        self.estimate = 0.0
        self.has_total = False
        self.losses_add_up = False

    @property
    def _job(self) -> _C.Communicator:
        return current_job(self.state.replicas.mesh.device.type).communicator

    def run(self, batch: Batch, micro_batch: int | None) -> float:
        self.losses_add_up = is_already_normalized(batch, self.loss_fn)
        mesh = self.state.replicas.mesh
        seed = micro_batches.agree_on_seed(mesh)
        share = micro_batches.own_share(self.state, batch)
        slices = micro_batches.slices_of(self.state, share, micro_batch)
        own = micro_batches.micro_batches_of(self.state, batch, share, slices)
        rows = share.total_rows
        self.estimate = 1 if self.losses_add_up else max(share.total_labels, 1)
        try:
            for micro in own:
                with micro_batches.restoring_generators(mesh), Randomness(mesh, seed, micro.rows):
                    self._run_one(micro, micro is own[-1], rows)
        except Exception as error:
            self._end_job_if_alone(error)
            if not self.has_total:
                self._share_totals(failed=True)
            raise
        if not own:
            self._share_totals()
        self.state.reducer.finish_step()
        return self.weighted_loss / self.weight if self.weight else float("nan")

    def _end_job_if_alone(self, error: Exception) -> None:
        """Ends the job unless the ranks in step with this one have raised too.

        They are blocked in a collective with it, so replicas could never agree on the failure.
        """
        if not (ranks := self.state.replicas.in_step_with):
            return
        if isinstance(error, torch.distributed.DistError):
            # The failure spreads through this rank's other groups, even if the caller catches it.
            self._job.abort()
        elif not self._job.end_job_unless_all_fail(ranks, f"{type(error).__name__}: {error}"):
            raise error

    def _run_one(self, micro: MicroBatch, is_last: bool, rows: int) -> None:
        self.state.runs_filler = micro.is_filler
        loss, weight = weighted_loss(
            self.model,
            _with_countable_labels(self.state.replicas, micro.arguments),
            len(micro.rows),
            rows,
            self.loss_fn,
            self.state.replicas.share_experts,
        )
        weight = 0 if micro.is_filler else weight
        if len(micro.rows) < rows and loss.requires_grad:
            self.state.check_leaves(loss)
        # Without live labels the mean is NaN, and counts for nothing.
        value = float(loss.detach())
        self.weighted_loss += value * weight if weight else 0.0
        self.weight += weight
        if is_last:
            self._share_totals()
        factor = self.state.replicas.gradient_factor
        divisor = self.weight if is_last else self.estimate
        if loss.requires_grad or (weight and torch.is_grad_enabled()):
            loss.backward(torch.full_like(loss, factor * weight / divisor if weight else 0.0))

    def _share_totals(self, failed: bool = False) -> None:
        self.has_total = True
        if isinstance(self.state.reducer, _C.ShardingEngine):
            self.state.reducer.wait_for_replicas()
        if self.state.replicas.run_apart:
            own = torch.tensor([self.weight, self.weighted_loss, failed], dtype=torch.float64)
            totals = self.state.replicas.data_mesh.all_gather(own).cpu()
            self.weight, self.weighted_loss, failures = totals.sum(0).tolist()
            if failures and not failed:
                replicas = totals[:, 2].nonzero().flatten().tolist()
                raise RuntimeError(f"the step failed on data-parallel replicas {replicas}")
        if self.losses_add_up:
            self.weight = 1.0
        self.state.reducer.before_last_backward(self.estimate / self.weight if self.weight else 1.0)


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
    if ParallelState.in_step is not None:
        raise RuntimeError("forward_backward cannot run inside another forward_backward")
    batch = state.dataset.whole_batch(batch) if state.dataset else batch
    count_rows(batch)
    micro_batch = micro_batch or (state.plan.micro_batch if state.plan else None)
    if _C.is_checking() and not state.replicas.have_own_batches:
        _expect_same_batch(state, batch)
    if state.pipeline is not None:
        loss = run_step(model, state, batch, loss_fn, micro_batch)
    else:
        with state.stepping(state.watched_in(model)):
            loss = _Step(model, state, loss_fn).run(batch, micro_batch)
    dtype = torch.promote_types(next(model.parameters()).dtype, torch.float32)
    return torch.tensor(loss, dtype=dtype, device=state.replicas.mesh.device)
