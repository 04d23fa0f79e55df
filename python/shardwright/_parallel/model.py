"""parallelize: plan a model, split its parameters and wire up the reduction of its gradients."""

import functools
import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch
from torch import nn

from shardwright import _C
from shardwright._job import current_job
from shardwright._layout import Layout
from shardwright._mesh import DeviceMesh, init_device_mesh
from shardwright._parallel import activations, initialize, modes, placing
from shardwright._parallel.batch import Batch, count_rows, shared_inputs
from shardwright._parallel.blocks import find_sites, with_stray_uses
from shardwright._parallel.capture import capture_graph
from shardwright._parallel.chunked_loss import ChunkedLoss
from shardwright._parallel.options import PIPELINE_OPTIONS, Options
from shardwright._parallel.plan import AXES, Plan, check_plan_fits, plan_from_graph
from shardwright._parallel.state import (
    ParallelState,
    Replicas,
    find_state,
    is_left_out,
    make_reducer,
    refuse_adapters,
)
from shardwright._parameters import swappable_parameters
from shardwright._pipeline.call import call_pipelined
from shardwright._pipeline.pipeline import Pipeline, stage_meshes
from shardwright._pipeline.schedules import PipelineSchedule, transport_named
from shardwright._pipeline.splitting import split_into_stages
from shardwright._sharding.policies import MixedPrecisionPolicy, OffloadPolicy, ShardingPolicy
from shardwright._sharding.units import Group

Model = TypeVar("Model", bound=nn.Module)
# Gives values to the named parameters and buffers, which were on meta.
Fill = Callable[[nn.Module, Collection[str]], None]


def _device_type_of(model: nn.Module) -> str:
    kinds = {parameter.device.type for parameter in model.parameters()} - {"meta"}
    if len(kinds) > 1:
        raise ValueError(f"the model's parameters are on {sorted(kinds)}; pass device_type=")
    return kinds.pop() if kinds else "cpu"


def _main_input(model: nn.Module, batch: Batch) -> str | None:
    rows = count_rows(batch)
    for name in [getattr(model, "main_input_name", ""), *batch]:
        value = batch.get(name)
        if name != "labels" and isinstance(value, torch.Tensor) and value.shape[:1] == (rows,):
            return name
    return None


def _check_ranks_agree(plan: Plan, mesh: _C.Mesh) -> None:
    digests = mesh.all_gather(torch.tensor(zlib.crc32(plan.to_json().encode()))).tolist()
    others = [rank for rank, digest in enumerate(digests) if digest != digests[0]]
    if others:
        raise ValueError(
            f"ranks {others} arrived at another plan than rank 0. Give every rank the same model, "
            "the same `parallel`, and an example batch of the same shape."
        )


class _Parallelization:
    """One call of parallelize. Whatever can be refused is, before the model changes."""

    def __init__(
        self, model: nn.Module, batch: Batch, parallel: str | Plan, options: Options
    ) -> None:
        self.model, self.batch, self.options = model, batch, options
        self.settings = settings = _C.Settings()
        modes.check_settings_apply(settings)
        self.mode = settings["parallel_mode"]
        self.parameters = {
            name: one for name, one in model.named_parameters() if not is_left_out(one)
        }
        if self.mode != "hybrid_parallel" and any(map(is_left_out, model.parameters())):
            raise ValueError(
                "a parameter is marked layerwise_parallel, which needs parallel_mode "
                "'hybrid_parallel'"
            )
        self.main_input = _main_input(model, batch)
        device_type = options.device_type or _device_type_of(model)
        self.job = job = current_job(device_type)
        given = self._given_plan(parallel)
        degrees = modes.degrees_for(
            given.parallel if given else str(parallel), settings, job.rank_count
        )
        self.is_sharded = degrees["fsdp"] > 1 or bool(options.mp_policy or options.offload_policy)
        trained = [one for one in self.parameters.values() if one.requires_grad]
        modes.check_buckets_apply(
            settings, degrees, self.is_sharded, [one.nbytes for one in trained]
        )
        self.recomputed = activations.modules_to_recompute(model, options.recompute)
        self.pipeline: Pipeline | None = None
        if degrees["pp"] > 1:
            self._plan_pipeline(device_type, degrees, given)
        else:
            self._plan_one_stage(device_type, degrees, given)
        self.policy = ShardingPolicy(
            options.mp_policy or MixedPrecisionPolicy(),
            options.offload_policy or OffloadPolicy(),
            self.plan.zero_stage,
            settings["gradient_fp32_sync"],
            self.mesh.size() if settings["gradients_mean"] else 1,
        )
        self.chunked_loss = (
            None if options.loss_chunk is None else ChunkedLoss(model, options.loss_chunk)
        )
        if self.mode in modes.OWN_BATCH_MODES and not settings["parameter_broadcast"]:
            placing.expect_equal_replicas(self.parameters, self.mesh)

    def _plan_one_stage(
        self, device_type: str, degrees: dict[str, int], given: Plan | None
    ) -> None:
        for name in PIPELINE_OPTIONS:
            if getattr(self.options, name) is not None:
                raise ValueError(f"{name} has no effect without a pp degree")
        if self.mode == "stand_alone":
            self.mesh = DeviceMesh(device_type, [[self.job.rank]], mesh_dim_names=AXES)
        else:
            shape = degrees["dp"] * degrees["fsdp"], degrees["tp"]
            self.mesh = init_device_mesh(device_type, shape, mesh_dim_names=AXES)
        self.plan = self._complete(
            replace(given, degrees=degrees) if given else self._search(degrees)
        )
        _check_ranks_agree(self.plan, self.mesh._handle)

    def _plan_pipeline(self, device_type: str, degrees: dict[str, int], given: Plan | None) -> None:
        model, options = self.model, self.options
        transport = transport_named(options.transport or "edges")
        meshes = stage_meshes(device_type, degrees)
        self.mesh = DeviceMesh._of(next(mesh for mesh in meshes if mesh.is_member))
        # Even a given plan does not say which tensors cross its cuts.
        captured = capture_graph(model, self.batch, self.mesh, None)
        plan = (
            replace(given, degrees=degrees)
            if given
            else plan_from_graph(model, captured.graph, degrees)
        )
        asked = set(self.recomputed)
        recomputed = {path for path, module in model.named_modules() if module in asked}
        self.plan, split = split_into_stages(
            model, self._complete(plan), captured, options, recomputed, device_type != "cpu"
        )
        assert self.plan.stages is not None
        pieces = [path for paths in self.plan.stages.modules for path in paths]
        self.recomputed = [
            model.get_submodule(path)
            for path in recomputed
            if not any(piece.startswith(f"{path}.") for piece in pieces)
        ]
        _check_ranks_agree(self.plan, init_device_mesh(device_type, (self.job.rank_count,))._handle)
        self.pipeline = Pipeline(model, self.plan, split, meshes, transport, self.batch)

    def _given_plan(self, parallel: str | Plan) -> Plan | None:
        given = parallel if isinstance(parallel, Plan) else None
        if path := self.settings["strategy_ckpt_load_file"]:
            stored = Plan.load(path)
            if parallel not in ("auto", stored.parallel, stored):
                raise ValueError(
                    "parallel conflicts with strategy_ckpt_load_file, whose plan is "
                    f"{stored.parallel}"
                )
            given = stored
        if given:
            check_plan_fits(given, self.model, self.job.rank_count)
        return given

    def _search(self, degrees: dict[str, int]) -> Plan:
        sites = find_sites(self.model) if self.is_sharded else {}
        if self.mode != "auto_parallel":
            # The model may hold collectives, and every rank holds all of it, so nothing is
            # captured.
            shapes = {name: tuple(one.shape) for name, one in self.parameters.items()}
            return Plan(
                degrees,
                shapes,
                {name: Layout(*[None] * len(shape)) for name, shape in shapes.items()},
            )
        captured = capture_graph(self.model, self.batch, self.mesh, sites)
        graph = captured.graph
        uses = dict(zip(self.parameters, graph.uses_of_parameters(), strict=True))
        return replace(
            plan_from_graph(self.model, graph, degrees),
            gathered_by=sites and with_stray_uses(sites, captured.ranges, uses),
        )

    def _complete(self, plan: Plan) -> Plan:
        options = self.options
        if options.mixes_samples is not None:
            plan = replace(plan, mixes_samples="the model" if options.mixes_samples else None)
        if options.zero_stage is not None:
            if plan.degrees["fsdp"] == 1 and self.mesh.size(0) > 1:
                raise ValueError(
                    f"zero_stage has no effect under {plan.parallel}; give an fsdp degree"
                )
            plan = replace(plan, zero_stage=options.zero_stage)
        if self.is_sharded and not plan.gathered_by:
            sites = {
                path: [name for name in names if name in self.parameters]
                for path, names in find_sites(self.model).items()
            }
            plan = replace(plan, gathered_by=sites)
        return plan

    def _replicas(self) -> Replicas:
        is_own = self.mode != "auto_parallel"
        count = self.mesh.size(0)
        return Replicas(
            self.mesh._handle,
            self.mesh["dp"]._handle,
            run_apart=is_own or (count > 1 and self.plan.mixes_samples is None),
            compute_plain=is_own,
            have_own_batches=is_own,
            gradient_factor=count if is_own and not self.settings["gradients_mean"] else 1,
        )

    def _place(self, replicas: Replicas) -> _C.GradientReducer | _C.ShardingEngine:
        model, mesh = self.model, self.mesh._handle
        if self.pipeline and self.is_sharded:
            return self.pipeline.shard(model, self.policy, self.settings["grad_accumulation_step"])
        if self.pipeline:
            self.pipeline.parameters.distribute()
            return make_reducer(replicas, self.settings)
        if replicas.compute_plain:
            plain = {
                name: one
                for name, one in model.named_parameters()
                if not self.is_sharded or is_left_out(one)
            }
            placing.keep_parameters_plain(plain, mesh)
        if self.is_sharded:
            group = Group(
                mesh, self.plan.degrees["fsdp"], (0,), self.settings["grad_accumulation_step"]
            )
            return placing.shard_parameters(
                model, self.plan, group, self.policy, replicas.compute_plain
            )
        if not replicas.compute_plain:
            placing.split_parameters(model, self.plan, mesh)
        return make_reducer(replicas, self.settings)

    def apply(self, fill: Fill) -> None:
        model, settings, pipeline = self.model, self.settings, self.pipeline
        mesh = pipeline.job if pipeline else self.mesh._handle
        replicas = self._replicas()
        unset = initialize.names_on_meta(model)
        self.job.communicator.set_concurrency(settings["communi_parallel_mode"])
        with swappable_parameters(model):
            reducer = self._place(replicas)
        if unset:
            initialize.allocate_buffers(model, mesh.device)
            fill(model, unset)
        broadcasts = not replicas.compute_plain or settings["parameter_broadcast"]
        for buffer in model.buffers():
            buffer.data = mesh.broadcast(buffer.detach()) if broadcasts else buffer.to(mesh.device)
        for name, parameter in self.parameters.items():
            if not _C.is_distributed(parameter) and (broadcasts or name in unset):
                parameter.data = mesh.broadcast(parameter.detach())

        state = ParallelState(
            self.plan,
            replicas,
            reducer,
            settings,
            self.main_input,
            frozenset(shared_inputs(self.batch)),
            pipeline,
        )
        if pipeline is None:
            state.watch(list(model.parameters()))
        refuse_adapters(model)
        model.register_forward_pre_hook(state, with_kwargs=True)
        activations.recompute_in_backward(self.recomputed, self.options.recompute == "selective")
        if self.options.offload_activations:
            activations.offload_saved_tensors(model)
        if self.chunked_loss:
            self.chunked_loss.install(model)
        if pipeline:
            short_of_memory = [model.get_submodule(path) for path in pipeline.stages.recomputed]
            activations.recompute_in_backward(short_of_memory, False)
            pipeline.install_gates(model)
            model._call_impl = functools.partial(call_pipelined, model, pipeline)  # type: ignore[method-assign]
        if (path := settings["strategy_ckpt_save_file"]) and self.job.rank == 0:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            self.plan.save(path)


def parallelize_and_fill(
    model: nn.Module, example_batch: Batch, parallel: str | Plan, options: Options, fill: Fill
) -> None:
    if not isinstance(parallel, str | Plan):
        raise TypeError(f"parallel is a string such as 'dp=2,tp=2', or a Plan, not {parallel!r}")
    if find_state(model) or any(map(_C.is_distributed, model.parameters())):
        raise ValueError("this model is already distributed")
    _Parallelization(model, example_batch, parallel, options).apply(fill)


def parallelize(
    model: Model,
    example_batch: Batch,
    parallel: str | Plan = "auto",
    *,
    device_type: str | None = None,
    mixes_samples: bool | None = None,
    zero_stage: int | None = None,
    mp_policy: MixedPrecisionPolicy | None = None,
    offload_policy: OffloadPolicy | None = None,
    recompute: activations.Recompute = None,
    offload_activations: bool = False,
    loss_chunk: int | None = None,
    schedule: str | PipelineSchedule | None = None,
    cuts: Sequence[str] | None = None,
    micro_batch: int | None = None,
    memory_limit: float | None = None,
    transport: str | None = None,
) -> Model:
    """Splits a model over the job's ranks, in place, and returns it.

    `parallel` is a Plan, or degrees such as "fsdp=2,tp=2"; "auto" gives dp the ranks that are left.
    The split is worked out from one forward pass on `example_batch`, which needs no weights. Every
    rank takes its shards of rank 0's weights, onto `device_type` (by default, where the model is).
    A model on meta is initialised in shards.

    `mixes_samples` overrides what that pass shows about samples affecting each other. `zero_stage`
    says what fsdp shards: 1 the optimizer's state, 2 the gradients too, 3 (the default) the
    parameters too. `recompute` is "full", "selective" or a list of module names. `loss_chunk` is
    the most tokens whose logits a language model holds at once.

    The rest are for pp. `schedule` is a name or a PipelineSchedule. `cuts` names the module that
    begins each stage but the first. Without them, stages are balanced for batches like the example,
    in micro-batches of `micro_batch` rows, and recompute as much as it takes to stay under
    `memory_limit` bytes on each rank. `transport` is "edges", "batched" or "plain".
    """
    options = Options(
        device_type,
        mixes_samples,
        zero_stage,
        mp_policy,
        offload_policy,
        recompute,
        offload_activations,
        loss_chunk,
        schedule,
        cuts,
        micro_batch,
        memory_limit,
        transport,
    )
    parallelize_and_fill(model, example_batch, parallel, options, initialize.initialize)
    return model
