"""What a model that has been cut into stages carries."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import nn

from shardwright import _C
from shardwright._model.batch import Batch
from shardwright._parallel.fsdp.sites import Site
from shardwright._parallel.fsdp.units import Group, Unit, engine_for, register_slots
from shardwright._parallel.pipeline.parameters import StageParameters
from shardwright._parallel.pipeline.stage_skip import Activity, Gate
from shardwright._parallel.placement import mesh_for
from shardwright._parallel.plain_weights import PlainWeights
from shardwright._plan.plan import Plan, ranks_of, shard_count
from shardwright._plan.policies import ShardingPolicy
from shardwright._plan.schedules import PipelineSchedule
from shardwright._plan.stages import Split
from shardwright._tensor.mesh import DeviceMesh
from shardwright._tensor.nested import is_cache


def _job_mesh(device_type: str, plan: Plan) -> _C.Mesh:
    return DeviceMesh(device_type, ranks_of(plan).flatten())._handle


def stage_meshes(device_type: str, plan: Plan) -> list[_C.Mesh]:
    """One for each place in the pipeline."""
    job = _job_mesh(device_type, plan)
    return [mesh_for(plan, device_type, own).as_stage_of(job) for own in ranks_of(plan)]


def _output_flags(arguments: Batch) -> set[str]:
    return {
        name for name, value in arguments.items() if name.startswith("output_") and value is True
    }


def _distributing(mesh: _C.Mesh, head: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> Any:
    output = head(*inputs, **keywords)
    if not isinstance(output, torch.Tensor) or _C.is_distributed(output):
        return output
    return _C.from_local(
        output, mesh, _C.ShapedLayout.replicated(output.shape), output.shape, True, ()
    )


class _Caller(nn.Module):
    """Carries a Site's hooks, which on the piece itself would gather even when it is skipped."""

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
    ) -> None:
        assert plan.stages is not None
        self.stages, self.split = plan.stages, split
        self.mesh = mesh = next(one for one in meshes if one.is_member)
        self.job = _job_mesh(mesh.device.type, plan)
        self.parameters = StageParameters(model, plan, split, meshes, self.job)
        self.ranks = [one.grid.ranks[mesh.grid.ranks.index(mesh.rank)] for one in meshes]
        self.executor = _C.PipelineExecutor(
            mesh, self.ranks, split.rank_of_stage, transport, self.job.grid.ranks
        )
        self.last_program: _C.RankProgram | None = None
        self.measured: list[_C.TimedAction] = []
        self.units: dict[str, list[Unit]] = {}
        self._meshes, self._shard_size = meshes, shard_count(plan)
        self.degrees = dict(plan.degrees)
        self._callers: dict[str, _Caller] = {}
        self.activity = Activity()
        self.gates: list[Gate] = []
        self._programs: dict[tuple[int | None, bool], _C.RankProgram] = {}
        self._example_flags = _output_flags(example)

    def shard(
        self, model: nn.Module, policy: ShardingPolicy, accumulation_steps: int
    ) -> _C.ShardingEngine:
        groups = [Group(mesh, self._shard_size, (0,), accumulation_steps) for mesh in self._meshes]
        group = groups[self.parameters.place]
        engine = engine_for(group)
        self.units = self.parameters.shard(engine, groups, policy)
        for path, units in self.units.items():
            self._callers[path] = _Caller()
            Site(self._callers[path], engine, group, units, policy.precision, None)
        with self.parameters.stand_ins(model):
            register_slots(model)
        return engine

    def install_gates(self, model: nn.Module) -> None:
        for stage, paths in enumerate(self.stages.modules):
            for path in paths:
                module = model.get_submodule(path)
                module.forward = gate = Gate(module, path, stage, self.activity)
                gate.run = self.gathering(path, gate.run)
                if path == self.split.wrapped_head:
                    gate.run = functools.partial(_distributing, self.mesh, gate.run)
                gate.stores = [
                    (vars(model.get_submodule(inner)), name)
                    for inner, name in self.split.stored[path]
                ]
                self.gates.append(gate)

    def gathering(self, path: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, with the sharded parameters of a piece, or of the glue, gathered."""
        return (
            functools.partial(self._callers[path], function) if path in self._callers else function
        )

    @contextmanager
    def stages_apart(
        self, model: nn.Module, plain: PlainWeights | None = None
    ) -> Iterator[list[torch.Tensor]]:
        """Yields the parameters that this rank computes with."""
        if self.activity.stage is not None:
            raise RuntimeError("a pipelined model cannot be called while it runs")
        self.mesh.set_runs_apart(True)
        try:
            with self.parameters.stand_ins(model, plain) as own:
                yield own
        finally:
            self.mesh.set_runs_apart(False)

    def check_arguments(self, arguments: Batch) -> None:
        if flags := _output_flags(arguments) - self._example_flags:
            raise ValueError(
                f"{min(flags)} needs tensors from earlier stages, so the example batch that "
                "parallelize is given must set it too"
            )
        if any(map(is_cache, arguments.values())):
            raise ValueError(
                "a pipelined model keeps no cache; pass use_cache=False, or rule pipelines out "
                "with parallel='auto,pp=1'"
            )

    def program_for(self, count: int | None, has_backward: bool) -> _C.RankProgram:
        """For `count` micro-batches. With None, one passes through the stages once."""
        if (count, has_backward) not in self._programs:
            schedule = self._schedule_for(count)
            self._programs[count, has_backward] = _C.RankProgram(
                schedule if has_backward else schedule.without_backward(),
                self.split.costs,
                self.parameters.place,
            )
        return self._programs[count, has_backward]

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

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a pipelined model cannot be copied or pickled; do that before parallelize, or take "
            "its state_dict()"
        )
