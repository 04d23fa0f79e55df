"""forward_backward on a pipelined model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from shardwright import _C
from shardwright._model.batch import IGNORED_LABEL, Batch, map_tensors
from shardwright._parallel.pipeline.pipeline import Pipeline
from shardwright._parallel.state import ParallelState, find_state
from shardwright._plan.schedules import PipelineSchedule
from shardwright._plan.timeline import Timeline
from shardwright._step import micro_batches
from shardwright._step.loss import LossFunction, is_already_normalized, weighted_loss
from shardwright._step.micro_batches import MicroBatch, Share
from shardwright._step.work import Parcel, Work
from shardwright._tensor.tensor import whole


def _slices(
    state: ParallelState, pipeline: Pipeline, share: Share, size: int | None
) -> list[slice]:
    """Every replica gets as many, because replicas run the same schedule. Some may be empty."""
    replicas, schedule = state.replicas, pipeline.stages.schedule
    most_rows = -(-share.total_rows // replicas.count)
    fixed = schedule._handle.micro_batch_count if isinstance(schedule, PipelineSchedule) else None
    if fixed and size is None:
        rows = len(share.rows)
        return [slice(rows * index // fixed, rows * (index + 1) // fixed) for index in range(fixed)]
    size = size or _C.usual_micro_batch(most_rows, len(pipeline.ranks))
    count = -(-most_rows // size)
    if fixed and count > fixed:
        raise ValueError(
            f"micro-batches of {size} make {count} of a replica's {most_rows} rows, but the "
            f"schedule has {fixed}"
        )
    slices = micro_batches.slices_of(state, share, size)
    return slices + [slice(0, 0)] * ((fixed or count) - len(slices))


def _likely_weight(batch: Batch, share: Share) -> int:
    """That of a causal language model. Where it is right, no gradient needs correcting."""
    labels = batch.get("labels")
    if isinstance(labels, torch.Tensor) and labels.dtype == torch.long and labels.dim() == 2:
        return int((labels[:, 1:] != IGNORED_LABEL).sum())
    return share.total_labels


class _Step(Work):
    """Backward passes use an estimate of the total weight, and the gradients are corrected once."""

    def __init__(
        self,
        model: nn.Module,
        state: ParallelState,
        batch: Batch,
        loss_fn: LossFunction | None,
        micro_batch: int | None,
    ) -> None:
        assert state.pipeline is not None
        share = micro_batches.own_share(state, batch)
        slices = _slices(state, state.pipeline, share, micro_batch)
        super().__init__(
            model,
            state.pipeline,
            micro_batches.micro_batches_of(state, batch, share, slices),
            micro_batches.agree_on_seed(state.pipeline.job),
        )
        self.state, self.loss_fn, self.total_rows = state, loss_fn, share.total_rows
        self.runs_apart = state.replicas.run_apart
        self.losses_add_up = is_already_normalized(batch, loss_fn)
        self.estimate = 1 if self.losses_add_up else max(_likely_weight(batch, share), 1)
        self.weight = self.weighted_loss = 0.0
        self.plain = self.pipeline.parameters.plain_weights() if torch.is_grad_enabled() else None

    def _hold_reductions(self, holds: bool) -> None:
        for units in self.pipeline.units.values():
            for unit in units:
                unit.handle.synchronises = not holds

    def begin(self, action: _C.Action) -> None:
        super().begin(action)
        # A unit's gradient is reduced once, with its products' share.
        self._hold_reductions(action.work == _C.Work.INPUT_GRADIENT)

    def _rest(self) -> None:
        super()._rest()
        self._hold_reductions(False)

    def end(self, action: _C.Action) -> None:
        super().end(action)
        if isinstance(self.state.reducer, _C.ShardingEngine):
            self.state.reducer.wait_for_replicas()

    def forward(self, action: _C.Action, tensors: list[torch.Tensor], note: bytes) -> Parcel:
        self.state.runs_filler = self.batches[action.micro_batch].is_filler
        outputs, own_note = super().forward(action, tensors, note)
        for output in outputs if action.micro_batch == 0 else ():
            if output.requires_grad:
                self.state.check_leaves(output, self.plain.leaves() if self.plain else ())
        return outputs, own_note

    def inputs_of(self, micro: MicroBatch) -> tuple[Sequence[Any], Batch]:
        kept = () if self.loss_fn is None else ("labels",)
        return (), {name: value for name, value in micro.arguments.items() if name not in kept}

    def run_last_stage(self, micro: MicroBatch) -> list[torch.Tensor]:
        model = self.pipeline.gathering("", self.call_model)
        loss, weight = weighted_loss(
            model,
            micro.arguments,
            len(micro.rows),
            self.total_rows,
            self.loss_fn,
            self.state.replicas.share_experts,
        )
        weight = 0 if micro.is_filler else weight
        # Without live labels the mean is NaN, and counts for nothing.
        value = float(loss.detach())
        self.weighted_loss += value * weight if weight else 0.0
        self.weight += weight
        if weight and torch.is_grad_enabled() and not loss.requires_grad:
            raise RuntimeError("the loss does not depend on any parameter that requires a gradient")
        return [loss * (weight / self.estimate)]

    def totals(self) -> list[float]:
        mesh = self.pipeline.mesh
        (replica, context), tensor = (
            divmod(mesh.coordinate[0], mesh.context_size),
            mesh.coordinate[1],
        )
        speaks = tensor == context == 0 and (replica == 0 or self.state.replicas.run_apart)
        return [self.weight, self.weighted_loss] if speaks else [0.0, 0.0]


def run_step(
    model: nn.Module,
    state: ParallelState,
    batch: Batch,
    loss_fn: LossFunction | None,
    micro_batch: int | None,
) -> float:
    pipeline = state.pipeline
    assert pipeline is not None
    pipeline.check_arguments(batch)
    # Tensors that are made under inference_mode do not count their writes, which stages rely on.
    has_backward = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(has_backward):
        batch = micro_batches.bins_for(state.replicas, batch) or map_tensors(batch, whole)
        step = _Step(model, state, batch, loss_fn, micro_batch)
        program = pipeline.program_for(len(step.batches), has_backward)
        buffers = pipeline.parameters.own_buffers()
        with pipeline.stages_apart(model, step.plain) as parameters, state.stepping(parameters):
            weight, loss = step.run(program)
            weight = 1.0 if step.losses_add_up else weight
            scale = step.estimate / weight if weight else 1.0
            state.reducer.before_last_backward(scale)
            if step.plain:
                step.plain.pass_assignments_on()
                step.plain.pass_gradients_on(scale)
            state.reducer.finish_step()
        pipeline.last_program, pipeline.measured = program, pipeline.executor.measured()
        pipeline.parameters.share_results(buffers)
    return loss / weight if weight else float("nan")


def timelines_of(model: nn.Module) -> tuple[Timeline, Timeline]:
    """The last forward_backward of a pipelined model, as predicted and as measured, in seconds.

    Every rank must call it, and gets the timeline of its own pipeline.
    """
    state = find_state(model)
    if state is None or state.pipeline is None or state.pipeline.last_program is None:
        raise ValueError("this model has not run forward_backward under a pp degree")
    pipeline, schedule = state.pipeline, state.pipeline.last_program.schedule
    actions = schedule.actions
    own = torch.zeros(max(map(len, actions)), 2, dtype=torch.float64)
    own[: len(pipeline.measured)] = torch.tensor(
        [[one.start, one.end] for one in pipeline.measured]
    )
    times = pipeline.job.all_gather(own).tolist()
    measured = [
        [_C.TimedAction(action, *span) for action, span in zip(row, times[rank], strict=False)]
        for row, rank in zip(actions, pipeline.ranks, strict=True)
    ]
    return Timeline(schedule.simulate(pipeline.split.costs)), Timeline(_C.Timeline(measured))
