"""One step of a model: what the executor is told, and what it calls back."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from shardwright import _C
from shardwright._hf.masks import reading_masks_from
from shardwright._model.batch import IGNORED_LABEL, Batch
from shardwright._model.isolation import restoring_generators
from shardwright._model.row_facts import RowFacts
from shardwright._parallel.drift import with_drift_check
from shardwright._parallel.randomness import MicroBatchSeed, draw_seed
from shardwright._parallel.state import ParallelState
from shardwright._step.checked_batch import CheckedBatch
from shardwright._step.loss import (
    LossFunction,
    expect_own_leaves,
    is_already_normalized,
    model_arguments,
    weighted_loss,
    with_countable_labels,
)
from shardwright._step.micro_batches import MicroBatches, Share, own_share, slices_of

# The tensors and the note for the next stage, or the loss and its weight.
_Forward = tuple[list[torch.Tensor], bytes, torch.Tensor | None]


@functools.lru_cache(maxsize=32)
def _single_stage_order(count: int, has_backward: bool) -> _C.RankOrder:
    schedule = _C.single_stage_schedule(count)
    costs = [_C.StageCost(1, 1, 1, 0, 1, 1)]
    return _C.RankOrder(schedule if has_backward else schedule.without_backward(), costs, 0)


def _path_key(state: ParallelState, share: Share, slices: list[slice]) -> int | None:
    """Returns a number that replicas must share to gather by a program, or None if they never may.

    A replica that leaves the program needs the others to get to the end of the step without it.
    Where they wait for its messages or its experts, they must all have the same shapes instead.
    """
    if state.info is None or state.info.path_depends_on_data:
        return None
    if state.pipeline is None and not state.replicas.share_experts:
        return 0
    rows = tuple(len(share.rows[own]) for own in slices)
    return hash((rows, share.bins.sizes() if share.bins else ())) % 2**61


class Step:
    """Opens a step on all ranks, which agree on its seed and its micro-batches."""

    def __init__(
        self,
        model: nn.Module,
        state: ParallelState,
        batch: Batch,
        loss_fn: LossFunction | None,
        micro_batch: int | None,
        checked: CheckedBatch,
    ) -> None:
        self._model, self._state, self._batch, self._loss_fn = model, state, batch, loss_fn
        share = own_share(state, batch, checked.samples)
        slices = slices_of(state, share, micro_batch)
        self._opening = opening = checked.open(
            draw_seed(state.job_mesh),
            len(slices),
            share.total_rows * state.replicas.have_own_batches,
            share.total_labels * state.replicas.have_own_batches,
            _path_key(state, share, slices),
        )
        if state.replicas.have_own_batches:
            rows = range(opening.rows_before, opening.rows_before + len(share.rows))
            share = replace(share, rows=rows, total_rows=opening.rows, total_labels=opening.labels)
        self._share = share
        self._micro_batches = MicroBatches(
            state, share, slices, opening.micro_batch_count, checked.host_copies
        )
        self._facts = state.info.rows if state.info else RowFacts()

    def _estimated_weight(self) -> torch.Tensor | None:
        """Guesses that of a causal language model. If it is right, no gradient needs scaling."""
        if is_already_normalized(self._batch, self._loss_fn):
            return None
        labels = self._batch.get("labels")
        if (
            isinstance(labels, torch.Tensor)
            and not (_C.is_distributed(labels) or self._state.replicas.have_own_batches)
            and labels.dtype == torch.long
            and labels.dim() == 2
        ):
            return (labels[:, 1:] != IGNORED_LABEL).sum()
        return torch.tensor(self._share.total_labels, device="cpu")

    def run(self) -> torch.Tensor:
        """Runs this rank's program, and returns the whole batch's loss."""
        state, pipeline, replicas = self._state, self._state.pipeline, self._state.replicas
        count, has_backward = self._opening.micro_batch_count, torch.is_grad_enabled()
        if pipeline:
            order = pipeline.order_for(count, has_backward)
        else:
            order = _single_stage_order(count, has_backward)
        rows = zip(self._micro_batches.rows, self._micro_batches.is_filler, strict=True)
        state.expert_loads = {}
        callbacks = pipeline.parameters.callbacks(state.gradient_sync) if pipeline else {}
        pass_count = sum(map(bool, self._micro_batches.rows))
        with restoring_generators(replicas.mesh.device, self._facts.draws_in_python):
            result = state.executor.run(
                order,
                self._forward,
                replicas.lockstep_ranks,
                self._opening,
                [(own.start, own.start + len(own), is_filler) for own, is_filler in rows],
                owner=state,
                sync=state.gradient_sync,
                replicas_run_apart=replicas.run_apart,
                loss=(self._estimated_weight(), replicas.gradient_factor, *state.loss_group),
                **with_drift_check(callbacks, self._model, state, pass_count),
            )
        state.expert_loads = result.expert_loads
        if pipeline:
            pipeline.last_step = order, state.executor.measured()
        return result.loss

    def _forward(self, action: _C.Action, tensors: list[torch.Tensor], note: bytes) -> _Forward:
        """Runs one micro-batch through one stage. Without a pipeline that is the whole model."""
        state, pipeline, index = self._state, self._state.pipeline, action.micro_batch
        rows = self._micro_batches.rows[index]
        device = state.replicas.mesh.device
        seed = MicroBatchSeed(device, self._opening.seed, rows.start, self._facts)
        seed.begin()
        arguments = self._micro_batches.arguments(index)
        with reading_masks_from(self._micro_batches.host_copies):
            if pipeline is None:
                forward = self._run_to_loss(self._model, index)
            else:
                with pipeline.stage_pass(self._model, action.stage, (tensors, note), seed) as stage:
                    if stage.is_last:
                        forward = self._run_to_loss(stage.model, index)
                    else:
                        inputs = model_arguments(arguments, self._loss_fn)
                        forward = *stage.run_up_to_next_stage((), inputs), None
        # A pipeline walks each stage's graph only once.
        if index == 0 if pipeline else len(rows) < self._share.total_rows:
            known = pipeline.parameters.plain_leaves() if pipeline else []
            expect_own_leaves(state.gradient_sync, forward[0], known)
        return forward

    def _run_to_loss(self, model: Callable[..., Any], index: int) -> _Forward:
        replicas = self._state.replicas
        loss, weight = weighted_loss(
            model,
            with_countable_labels(replicas, self._micro_batches.arguments(index)),
            len(self._micro_batches.rows[index]),
            self._share.total_rows,
            self._loss_fn,
            replicas.share_experts,
        )
        if self._micro_batches.is_filler[index]:
            weight = torch.zeros((), device="cpu")
        if torch.is_grad_enabled() and not loss.requires_grad and weight:
            raise RuntimeError("the loss does not depend on any parameter that requires a gradient")
        return [loss], b"", weight
