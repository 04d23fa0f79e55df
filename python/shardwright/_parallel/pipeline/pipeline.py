"""What a model that has been cut into stages carries."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

import torch
from torch import nn

from shardwright import _C
from shardwright._compat.modules import call_with_hooks
from shardwright._model.batch import Batch
from shardwright._model.info import ModelInfo
from shardwright._model.slots import ParameterSlots, modules_in
from shardwright._parallel.copies import twin_of
from shardwright._parallel.fsdp.sites import Site
from shardwright._parallel.fsdp.units import ShardGroup, engine_for, register_slots
from shardwright._parallel.pipeline.absent_weights import made_up_weights
from shardwright._parallel.pipeline.known_calls import KnownCalls
from shardwright._parallel.pipeline.parameters import StageParameters
from shardwright._parallel.pipeline.stage_skip import Activity, StagePass, StageSkip
from shardwright._parallel.placement import mesh_for
from shardwright._parallel.randomness import MicroBatchSeed
from shardwright._plan.plan import Plan, ranks_of, shard_count
from shardwright._plan.policies import ShardingPolicy
from shardwright._plan.schedules import PipelineSchedule
from shardwright._plan.stages import Crossings, Split
from shardwright._tensor.mesh import DeviceMesh
from shardwright._tensor.nested import is_cache


def _job_mesh(device_type: str, plan: Plan) -> _C.Mesh:
    return DeviceMesh(device_type, ranks_of(plan).flatten())._handle


def stage_meshes(device_type: str, plan: Plan) -> list[_C.Mesh]:
    """Returns a mesh for each place in the pipeline."""
    job = _job_mesh(device_type, plan)
    return [mesh_for(plan, device_type, own).as_stage_of(job) for own in ranks_of(plan)]


def _distributing(mesh: _C.Mesh, head: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> Any:
    output = head(*inputs, **keywords)
    if not isinstance(output, torch.Tensor) or _C.is_distributed(output):
        return output
    return _C.from_local(
        output, mesh, _C.ShapedLayout.replicated(output.shape), output.shape, True, ()
    )


class _Caller(nn.Module):
    """Carries a Site's hooks, which on the module itself would gather even when it is skipped."""

    def forward(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **keywords)


class Pipeline:
    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        split: Split,
        meshes: Sequence[_C.Mesh],
        transport: _C.PipelineTransport,
        example: Batch,
        info: ModelInfo,
    ) -> None:
        assert plan.stages is not None
        self.stages, self.split = plan.stages, split
        # These two are about the latest call.
        self.info, self._crossings = info, split.crossings
        schedule = plan.stages.schedule
        self.fixed_micro_batch_count = (
            schedule._handle.micro_batch_count if isinstance(schedule, PipelineSchedule) else None
        )
        self.mesh = mesh = next(mesh for mesh in meshes if mesh.is_member)
        self.job = _job_mesh(mesh.device.type, plan)
        self.parameters = StageParameters(model, plan, split, meshes, self.job)
        self.ranks = [place.grid.ranks[mesh.grid.ranks.index(mesh.rank)] for place in meshes]
        self._new_executor = functools.partial(
            _C.Executor, mesh, self.ranks, split.rank_of_stage, transport, self.job.grid.ranks
        )
        self.executor = self._new_executor()
        self.last_step: tuple[_C.RankOrder, list[_C.TimedAction]] | None = None
        self._meshes, self._shard_size = meshes, shard_count(plan)
        self._callers: dict[str, _Caller] = {}
        self._activity = Activity(mesh)
        self._skips: list[StageSkip] = []
        self._orders: dict[tuple[int | None, bool], _C.RankOrder] = {}
        self._model, self._plan = model, plan
        self._gathered_dtype: torch.dtype | None = None
        self._calls = KnownCalls(model, plan.stages, split, info, example, mesh.device.type)

    def shard(
        self, model: nn.Module, policy: ShardingPolicy, accumulation_steps: int
    ) -> _C.ShardingEngine:
        groups = [
            ShardGroup(mesh, self._shard_size, (0,), accumulation_steps) for mesh in self._meshes
        ]
        group = groups[self.parameters.place]
        engine, self._gathered_dtype = engine_for(group), policy.precision.param_dtype
        for path, units in self.parameters.shard(engine, groups, policy).items():
            self._callers[path] = _Caller()
            Site(self._callers[path], engine, group, units, policy.precision, None)
        with self.parameters.of_own_stages(model, False):
            register_slots(model)
        return engine

    def install_skips(self, model: nn.Module) -> None:
        for stage, paths in enumerate(self.stages.modules):
            for path in paths:
                module = model.get_submodule(path)
                module.forward = skip = StageSkip(module, path, stage, self._activity)
                skip.run = self._gathering(path, skip.run)
                if path == self.split.wrapped_head:
                    skip.run = functools.partial(_distributing, self.mesh, skip.run)
                self._skips.append(skip)
        self._prepare_skips(self._crossings)

    def _prepare_skips(self, crossings: Crossings) -> None:
        """Sets the skips up for one kind of call. Inner modules have one only if it needs that."""
        model, self._crossings = self._model, crossings
        while self._skips[-1].is_inner:
            skip = self._skips.pop()
            skip.module.forward = skip.__wrapped__
        for outer in list(self._skips):
            outer.has_inner = outer.path in crossings.inner_modules
            for path in crossings.inner_modules.get(outer.path, ()):
                module = model.get_submodule(path)
                module.forward = skip = StageSkip(module, path, outer.stage, self._activity, True)
                self._skips.append(skip)
        for skip in self._skips:
            stored = crossings.stored[skip.path]
            skip.stores = [(model.get_submodule(path), name) for path, name in stored]

    def _gathering(self, path: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Has the sharded parameters of a stage module, or with "" the others, gathered for it."""
        return (
            functools.partial(self._callers[path], function) if path in self._callers else function
        )

    @contextmanager
    def running(self, model: nn.Module) -> Iterator[list[torch.Tensor]]:
        """Prepares the model for a step or a call, and yields the parameters that it then has."""
        if _C.running_stage(self.mesh) is not None:
            raise RuntimeError("a pipelined model cannot be called while it runs")
        self.parameters.send_tied_weights()
        with self.parameters.of_own_stages(model, torch.is_grad_enabled()) as own:
            yield own

    def has_stage(self, stage: int) -> bool:
        return self.split.rank_of_stage[stage] == self.parameters.place

    @contextmanager
    def _weights_for(self, model: nn.Module, stage: int) -> Iterator[None]:
        """Lets a rehearsal run another rank's stage, which keeps nothing for a backward pass."""
        if self.has_stage(stage):
            yield
            return
        weights = made_up_weights(
            model, self._plan, self.mesh, self.split.plain, self._gathered_dtype
        )
        with (
            ParameterSlots(modules_in(model)).substituted(weights),
            torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)),
        ):
            yield

    @contextmanager
    def stage_pass(
        self,
        model: nn.Module,
        stage: int,
        received: tuple[Sequence[torch.Tensor], bytes],
        seed: MicroBatchSeed,
    ) -> Iterator[StagePass]:
        """Yields a forward pass, within which the model skips the modules of other stages."""
        call = self._gathering("", functools.partial(call_with_hooks, model))
        ports = self._crossings.ports[stage] if stage < len(self._crossings.ports) else None
        self._activity.forward = own = StagePass(call, stage, ports, self.mesh, seed, received)
        repeats_writes = self.info.updates_buffers and not own.is_last
        buffers = self.parameters.buffers.of_earlier_stage(stage)
        try:
            with (
                buffers if repeats_writes else nullcontext(),
                self._weights_for(model, stage),
                own.among(self._skips),
            ):
                yield own
        finally:
            self._activity.forward = None

    def check_arguments(self, arguments: Batch) -> None:
        """Prepares the stages for a call with these arguments, or refuses it."""
        if any(map(is_cache, arguments.values())):
            raise ValueError(
                "a pipelined model keeps no cache; pass use_cache=False, or rule pipelines out "
                "with parallel='auto,pp=1'"
            )
        crossings, self.info = self._calls.find(self._model, arguments)
        if crossings is not self._crossings:
            self._prepare_skips(crossings)

    def order_for(self, count: int | None, has_backward: bool) -> _C.RankOrder:
        """Orders this rank's work on `count` micro-batches. With None, one passes through once."""
        if (count, has_backward) not in self._orders:
            schedule = self._schedule_for(count)
            self._orders[count, has_backward] = _C.RankOrder(
                schedule if has_backward else schedule.without_backward(),
                self.split.costs,
                self.parameters.place,
            )
        return self._orders[count, has_backward]

    def _schedule_for(self, count: int | None) -> _C.Schedule:
        schedule, places, costs = self.stages.schedule, self.split.rank_of_stage, self.split.costs
        if count is None:
            return _C.Schedule(
                [
                    " ".join(f"{stage}F0" for stage, own in enumerate(places) if own == place)
                    for place in range(len(self.ranks))
                ]
            )
        if isinstance(schedule, PipelineSchedule):
            return schedule._handle
        if schedule != "search":
            return _C.Schedule.named(schedule, len(self.ranks), len(places), count)
        limits = self.split.activation_limits
        if limits[0] == float("inf"):
            usual = _C.Schedule.named("zb-h1", len(self.ranks), len(places), count)
            limits = [max(usual.simulate(costs).peak_activations)] * len(limits)
        return _C.Schedule.search(costs, count, limits, False)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Pipeline":
        twin = twin_of(self, memo, "parameters", "_model", "_callers", "_activity", "_skips")
        twin.executor, twin.last_step = self._new_executor(), None
        return twin

    def __reduce__(self) -> NoReturn:
        raise TypeError("a pipelined model cannot be pickled; save its state_dict() instead")
