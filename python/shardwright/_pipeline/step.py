"""Running a pipelined model: a step of micro-batches, or one call."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from shardwright import _C
from shardwright._nested import from_outline, outline_of, tensors_in
from shardwright._parallel import micro_batches
from shardwright._parallel.batch import Batch, map_tensors
from shardwright._parallel.loss import LossFunction, is_already_normalized, weighted_loss
from shardwright._parallel.micro_batches import MicroBatch, Randomness, Share
from shardwright._parallel.state import ParallelState, find_state
from shardwright._pipeline.gates import OTHER_PATH, StagePass
from shardwright._pipeline.pipeline import Pipeline
from shardwright._pipeline.schedules import PipelineSchedule
from shardwright._pipeline.splitting import default_micro_batch
from shardwright._pipeline.timeline import Timeline
from shardwright._tensor import whole

_Parcel = tuple[list[torch.Tensor], bytes]


@contextlib.contextmanager
def _explaining_ghosts() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, NotImplementedError) as error:
        if "meta tensor" not in str(error).lower():
            raise
        raise RuntimeError(
            "a stage reads a tensor that stayed in another stage. A loss_fn has the model's output "
            "and the batch, but no other stage's weights or activations. If the model itself reads "
            "it, give parallelize an example batch that takes the same path."
        ) from error


class _Work:
    """What the executor calls. The last stage's part is left to subclasses."""

    def __init__(
        self, model: nn.Module, pipeline: Pipeline, batches: Sequence[MicroBatch], seed: int
    ) -> None:
        self.model, self.pipeline, self.batches, self.seed = model, pipeline, batches, seed
        self._randomness: dict[tuple[int, int], Randomness] = {}
        self._active: Randomness | None = None
        pipeline.parameters.send_tied_weights()

    def begin(self, action: _C.Action) -> None:
        self.pipeline.activity.stage = action.stage
        key, rows = (action.stage, action.micro_batch), self.batches[action.micro_batch].rows
        if rows and key not in self._randomness:
            self._randomness[key] = Randomness(
                self.pipeline.mesh, self.seed, rows, seeds_python=True
            )
            self._randomness[key].reseed(0)
        # Recomputation needs the forward pass's keys.
        self._active = self._randomness.get(key)
        if self._active:
            self._active.keys.activate()

    def end(self, action: _C.Action) -> None:
        self._rest()

    def _rest(self) -> None:
        self.pipeline.activity.stage = self.pipeline.activity.forward = None
        if self._active:
            self._active.keys.deactivate()

    def totals(self) -> list[float]:
        return []

    def forward(self, action: _C.Action, tensors: list[torch.Tensor], note: bytes) -> _Parcel:
        micro, pipeline = self.batches[action.micro_batch], self.pipeline
        if not micro.rows:
            return [], b""
        is_last = action.stage == len(pipeline.split.ports)
        stage_pass = pipeline.activity.forward = StagePass(
            action.stage,
            None if is_last else pipeline.split.ports[action.stage],
            pipeline.mesh,
            self._randomness[action.stage, action.micro_batch],
            (tensors, note),
        )

        def run_early_stage(*arguments: Any, **keywords: Any) -> list[torch.Tensor]:
            return stage_pass.run_up_to_next_stage(lambda: self.call_model(*arguments, **keywords))

        with stage_pass.among(pipeline.gates), _explaining_ghosts():
            if is_last:
                return self.run_last_stage(micro), b""
            arguments, keywords = self.inputs_of(micro)
            sent = pipeline.gathering("", run_early_stage)(*arguments, **keywords)
            return sent, stage_pass.note()

    def call_model(self, *arguments: Any, **keywords: Any) -> Any:
        return nn.Module._call_impl(self.model, *arguments, **keywords)  # type: ignore[no-untyped-call]

    def inputs_of(self, micro: MicroBatch) -> tuple[Sequence[Any], Batch]:
        raise NotImplementedError

    def run_last_stage(self, micro: MicroBatch) -> list[torch.Tensor]:
        raise NotImplementedError

    def run(self, program: _C.RankProgram) -> list[float]:
        mesh = self.pipeline.mesh
        try:
            with micro_batches.restoring_generators(mesh, with_python=True):
                return self.pipeline.executor.run(program, self, mesh.lockstep_ranks())
        finally:
            self._rest()


def _slices(
    state: ParallelState, pipeline: Pipeline, share: Share, size: int | None
) -> list[slice]:
    """Every replica gets as many, because replicas run the same schedule. Some may be empty."""
    replicas, schedule = state.replicas, pipeline.stages.schedule
    most_rows = -(-share.total_rows // replicas.count)
    size = size or pipeline.stages.micro_batch
    fixed = schedule._handle.micro_batch_count if isinstance(schedule, PipelineSchedule) else None
    if fixed and size is None:
        rows = len(share.rows)
        return [slice(rows * index // fixed, rows * (index + 1) // fixed) for index in range(fixed)]
    size = size or default_micro_batch(most_rows, len(pipeline.ranks))
    count = -(-most_rows // size)
    if fixed and count > fixed:
        raise ValueError(
            f"micro-batches of {size} make {count} of a replica's {most_rows} rows, but the "
            f"schedule has {fixed}"
        )
    slices = micro_batches.slices_of(state, share, size)
    return slices + [slice(0, 0)] * ((fixed or count) - len(slices))


class _Step(_Work):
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
        self.losses_add_up = is_already_normalized(batch, loss_fn)
        self.estimate = 1 if self.losses_add_up else max(share.total_labels, 1)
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

    def forward(self, action: _C.Action, tensors: list[torch.Tensor], note: bytes) -> _Parcel:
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
        rows = len(micro.rows)
        loss, weight = weighted_loss(
            model, micro.arguments, rows, self.loss_fn, rows < self.total_rows
        )
        # Without live labels the mean is NaN, and counts for nothing.
        value = float(loss.detach())
        self.weighted_loss += value * weight if weight else 0.0
        self.weight += weight
        if weight and torch.is_grad_enabled() and not loss.requires_grad:
            raise RuntimeError("the loss does not depend on any parameter that requires a gradient")
        return [loss * (weight / self.estimate)]

    def totals(self) -> list[float]:
        data, tensor = self.pipeline.mesh.coordinate
        speaks = tensor == 0 and (data == 0 or self.state.replicas.run_apart)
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
        step = _Step(model, state, map_tensors(batch, whole), loss_fn, micro_batch)
        program = pipeline.program_for(len(step.batches), has_backward)
        buffers = pipeline.parameters.own_buffers()
        with pipeline.stages_apart(model, step.plain) as parameters, state.stepping(parameters):
            weight, loss = step.run(program)
            weight = 1.0 if step.losses_add_up else weight
            scale = step.estimate / weight if weight else 1.0
            state.reducer.before_last_backward(scale)
            if step.plain:
                step.plain.pass_gradients_on(scale)
            state.reducer.finish_step()
        pipeline.last_program, pipeline.measured = program, pipeline.executor.measured()
        pipeline.parameters.share_results(buffers)
    return loss / weight if weight else float("nan")


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, output: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        return output.detach()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> NoReturn:
        raise RuntimeError(
            "a call of a pipelined model keeps no graph; train it with shardwright.forward_backward"
        )


class _Call(_Work):
    """All replicas run it as one program."""

    def __init__(
        self, model: nn.Module, pipeline: Pipeline, arguments: Sequence[Any], keywords: Batch
    ) -> None:
        rows = max([1, *(len(one) for one in tensors_in((arguments, keywords)) if one.dim() > 0)])
        batches = [MicroBatch(dict(keywords), range(rows))]
        super().__init__(model, pipeline, batches, micro_batches.agree_on_seed(pipeline.job))
        self.arguments = arguments
        self.outline = b""
        self.outputs: dict[int, torch.Tensor] = {}

    def inputs_of(self, micro: MicroBatch) -> tuple[Sequence[Any], Batch]:
        return self.arguments, micro.arguments

    def run_last_stage(self, micro: MicroBatch) -> list[torch.Tensor]:
        def describe(tensor: torch.Tensor) -> Any:
            if _C.is_ghost(tensor):
                raise RuntimeError(f"the model returns a tensor of an earlier stage. {OTHER_PATH}")
            if id(tensor) not in self.outputs:
                self.outputs[id(tensor)] = whole(tensor)
            return id(tensor), tuple(tensor.shape), tensor.dtype

        output = self.pipeline.gathering("", self.call_model)(*self.arguments, **micro.arguments)
        self.outline = outline_of(output, describe)
        # Every rank of the stage made its own, and the first one's is what counts.
        self.outputs = dict(enumerate(self.outputs.values()))
        return []

    def output_for_all(self, anchor: torch.Tensor | None) -> Any:
        pipeline = self.pipeline
        share = functools.partial(
            pipeline.parameters.from_place, place=pipeline.split.rank_of_stage[-1]
        )
        outline = torch.zeros(int(share(torch.tensor(len(self.outline)))), dtype=torch.uint8)
        outline[: len(self.outline)] = torch.tensor(list(self.outline[: len(outline)]))
        made: dict[int, torch.Tensor] = {}

        def make(description: Any) -> torch.Tensor:
            name, shape, dtype = description
            if name not in made:
                own = self.outputs.get(len(made))
                plain = share(torch.empty((), dtype=dtype).expand(shape) if own is None else own)
                made[name] = _C.from_local(plain, pipeline.job, [_C.Replicate()], None, True, ())
                if anchor is not None and dtype.is_floating_point:
                    with torch.enable_grad():
                        made[name] = _NoBackward.apply(made[name], anchor)  # type: ignore[no-untyped-call]
            return made[name]

        return from_outline(bytes(share(outline).tolist()), make)


def call_pipelined(
    model: nn.Module, pipeline: Pipeline, /, *arguments: Any, **keywords: Any
) -> Any:
    """Stands in for the model's `__call__`. Every rank gets the last stage's output."""
    pipeline.check_arguments(keywords)
    if ParallelState.in_step is not None:
        raise RuntimeError("a pipelined model cannot be called inside forward_backward")
    anchor = torch.zeros((), requires_grad=True) if torch.is_grad_enabled() else None
    with torch.inference_mode(False), torch.no_grad():
        inputs = map_tensors({"arguments": arguments, "keywords": keywords}, whole)
        call = _Call(model, pipeline, inputs["arguments"], inputs["keywords"])
        buffers = pipeline.parameters.own_buffers()
        with pipeline.stages_apart(model):
            call.run(pipeline.program_for(None, False))
        pipeline.parameters.share_results(buffers)
        return call.output_for_all(anchor)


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
