"""parallelize: plan a model, split its parameters and wire up the reduction of its gradients."""

import functools
import os
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch
from torch import nn

from shardwright import _C
from shardwright._compat import dynamo, flex_attention
from shardwright._compat.modules import replace_call
from shardwright._compat.pytree import tree_map_only
from shardwright._hf.adapters import refuse_adapters
from shardwright._hf.attention_kernels import localize_attention
from shardwright._hf.caches import keep_convolution_states_split
from shardwright._hf.context_attention import attend_in_context
from shardwright._hf.eager_attention import adapt_eager_attention
from shardwright._hf.experts import route_experts
from shardwright._hf.hub_kernels import choose_training_kernels, keep_kernels
from shardwright._hf.media import find_media
from shardwright._hf.model_methods import adapt_methods
from shardwright._hf.parameter_adapters import run_parameter_adapters
from shardwright._hf.sequence_kernels import adapt_sequence_kernels
from shardwright._job.agreement import from_first, gather_json
from shardwright._job.devices import default_device_type, local_device
from shardwright._job.job import current_job, place_in_job
from shardwright._model import initialize
from shardwright._model.batch import Batch, count_rows, with_samples_first
from shardwright._model.boundaries import install_boundaries
from shardwright._model.distributed_modules import note_distributed
from shardwright._model.float8_layers import float8_layers
from shardwright._model.kernels import localize_functions, localize_modules
from shardwright._model.parameters import is_left_out, shared_parameters
from shardwright._model.row_facts import switches_of
from shardwright._model.tracked_loss import LossFunction
from shardwright._parallel import activations, placement
from shardwright._parallel.dataset import dataset_strategy_of
from shardwright._parallel.float8.layers import check_float8, use_float8
from shardwright._parallel.fsdp.units import ShardGroup
from shardwright._parallel.generation import adapt_generation
from shardwright._parallel.heads import DeferringForward, find_heads
from shardwright._parallel.local_blocks import localize_blocks
from shardwright._parallel.pipeline.call import call_pipelined
from shardwright._parallel.pipeline.pipeline import Pipeline, stage_meshes
from shardwright._parallel.state import (
    ParallelState,
    Replicas,
    find_state,
    make_reducer,
    state_in_step,
)
from shardwright._plan import decision, dry_run, modes
from shardwright._plan.clusters import chosen_cluster, cluster_at_hand
from shardwright._plan.groups_file import save_groups
from shardwright._plan.options import Options
from shardwright._plan.plan import Plan, ranks_of, shard_count
from shardwright._plan.planner import Planning
from shardwright._plan.policies import MixedPrecisionPolicy, OffloadPolicy
from shardwright._plan.recomputation import Recompute
from shardwright._plan.schedules import PipelineSchedule, transport_named
from shardwright._plan.task import Task
from shardwright._tensor.mesh import DeviceMesh, init_device_mesh
from shardwright._tensor.parameters import swappable_parameters
from shardwright._tensor.state_dicts import keep_tensors_on_load

Model = TypeVar("Model", bound=nn.Module)
# Gives values to the named parameters and buffers, which were on meta.
Fill = Callable[[nn.Module, Collection[str]], None]


def _device_type_of(model: nn.Module) -> str:
    kinds = {parameter.device.type for parameter in model.parameters()} - {"meta"}
    if len(kinds) > 1:
        raise ValueError(f"the model's parameters are on {sorted(kinds)}; pass device_type=")
    return next(iter(kinds - {"cpu"}), default_device_type())


def _count_loss_repeatedly(model: nn.Module, times: int) -> None:
    """Multiplies the gradients that come back through the model's outputs outside a step."""

    def scaled(output: torch.Tensor) -> torch.Tensor:
        if not output.requires_grad or state_in_step() is not None:
            return output
        alias = output.view_as(output)
        alias.register_hook(lambda gradient: gradient * times)
        return alias

    model.register_forward_hook(lambda _, __, output: tree_map_only(torch.Tensor, scaled, output))


def _save_plan(plan: Plan, settings: _C.Settings) -> None:
    if path := settings["strategy_ckpt_save_file"]:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        plan.save(path)


def _task_for(model: nn.Module, parallel: str | Plan, options: Options) -> Task:
    settings = _C.Settings()
    modes.check_settings_apply(settings)
    if settings["parallel_mode"] != "hybrid_parallel" and any(map(is_left_out, model.parameters())):
        raise ValueError(
            "a parameter is marked layerwise_parallel, which needs parallel_mode 'hybrid_parallel'"
        )
    device_type = options.device_type or _device_type_of(model)
    job = current_job(device_type)
    if device_type == "cpu" and job.rank_count > 1 and not job.carries_cpu_tensors():
        raise ValueError(
            "the job was joined for accelerators, and its backend takes no CPU tensors. Call "
            "init_process_group('cpu:gloo,cuda:nccl') first to use both."
        )
    rank_count = settings["device_num"] or job.rank_count
    stored = decision.stored_plan(model, parallel, settings, rank_count)
    cluster = chosen_cluster(options.cluster) or cluster_at_hand(device_type, job.ranks_per_host)
    return Task(
        stored.parallel if stored else str(parallel),
        stored,
        options,
        settings,
        cluster,
        rank_count,
        device_type,
    )


def _dry_run(model: nn.Module, batch: Batch, task: Task) -> None:
    settings, task = task.settings, decision.checked_task(model, task)[0]
    if dataset := dataset_strategy_of(settings, batch, task.device_type, task.rank_count):
        batch, rows = dataset.example_for_planning(batch)
        task = replace(task, rows=rows)
    # The trial of a model's images computes, which one process could not afford for a large one.
    task = replace(task, only_estimates=find_media(model, batch) is not None)
    planned, answer = Planning(model, batch, task).run()
    rehearsed = dry_run.price_rank(planned, answer, settings["global_rank"] or 0)
    dry_run.become_rank(model, dry_run.DryState(planned, rehearsed), local_device(task.device_type))
    _save_plan(planned.plan, settings)
    if path := settings["group_ckpt_save_file"]:
        save_groups(
            path,
            planned.plan,
            [(collective.ranks, "planned") for collective in rehearsed.collectives],
        )


class _Parallelization:
    """Carries out one call of parallelize. It refuses what it can before it changes the model."""

    def __init__(self, model: nn.Module, batch: Batch, task: Task) -> None:
        self.model, self.options = model, task.options
        self.settings, self.mode = task.settings, task.settings["parallel_mode"]
        options, settings, device_type = task.options, task.settings, task.device_type
        self.parameters = shared_parameters(model)
        self.job = job = current_job(device_type)
        self.is_planned = self.mode in modes.PLANNED_MODES
        # The other modes promise plain tensors, which deferred logits are not.
        defers = self.is_planned or options.loss_chunk
        self.heads = find_heads(model, options.loss_chunk) if defers else []
        backend = "inductor" if options.compile is True else options.compile
        self.compiler = dynamo.Compiler(backend) if backend else None
        if options.float8:
            check_float8(device_type)
        self.float8_layers = float8_layers(model) if options.float8 else []
        transport = transport_named(options.transport or "edges")
        self.dataset = (
            dataset_strategy_of(settings, batch, device_type, job.rank_count)
            if self.is_planned
            else None
        )

        is_alone = self.mode == "stand_alone"
        everyone = (
            DeviceMesh(device_type, [job.rank])
            if is_alone
            else init_device_mesh(device_type, (job.rank_count,))
        )
        example = self.dataset.whole_batch(batch) if self.dataset else batch
        self.planned = decision.decide(model, example, task, everyone._handle)
        self.plan = plan = self.planned.plan
        self.options = options = options.offloading(plan.offload)
        # A search that has chosen tp has priced those splits.
        if plan.poor_splits and job.rank == 0 and modes.names(task.parallel, "tp"):
            warnings.warn(" ".join(plan.poor_splits), stacklevel=4)
        self.is_sharded = options.is_sharded(plan.degrees)
        self.pipeline: Pipeline | None = None
        if self.planned.split:
            meshes = stage_meshes(device_type, plan)
            self.mesh = DeviceMesh._of(next(mesh for mesh in meshes if mesh.is_member))
            self.pipeline = Pipeline(
                model, plan, self.planned.split, meshes, transport, batch, self.planned.info
            )
        else:
            ranks = torch.tensor([[job.rank]], device="cpu") if is_alone else ranks_of(plan)[0]
            self.mesh = DeviceMesh._of(placement.mesh_for(plan, device_type, ranks))
        self.policy = options.sharding_policy(settings, plan.zero_stage, self.mesh.size())
        if self.mode in modes.OWN_BATCH_MODES and not settings["parameter_broadcast"]:
            placement.expect_equal_replicas(self.parameters, self.mesh)
        self.everyone = everyone._handle
        if settings["strategy_ckpt_save_file"] or settings["group_ckpt_save_file"]:
            from_first(job.communicator, self.everyone.grid.ranks, "the files", self._begin_files)

    def _begin_files(self) -> None:
        _save_plan(self.plan, self.settings)
        if path := self.settings["group_ckpt_save_file"]:
            save_groups(path, self.plan, [])

    def _replicas(self) -> Replicas:
        is_own = not self.is_planned
        mesh, degrees = self.mesh, dict(self.plan.degrees)
        one_of_each, context = mesh["dp"], degrees["cp"]
        if context > 1:
            ranks = one_of_each.mesh[mesh.get_local_rank(0) % context :: context]
            one_of_each = DeviceMesh(mesh.device_type, ranks, mesh_dim_names=("dp",))
        count = one_of_each.size()
        run_apart = is_own or (count > 1 and self.plan.mixes_samples is None)
        lockstep = _C.ranks_in_step(mesh._handle, degrees, run_apart)
        return Replicas(
            mesh._handle,
            one_of_each._handle,
            run_apart,
            lockstep,
            compute_plain=is_own,
            have_own_batches=is_own,
            gradient_factor=(count if is_own and not self.settings["gradients_mean"] else 1)
            * (1 if self.settings["loss_repeated_mean"] else degrees["tp"]),
            share_experts=run_apart and len(lockstep) > context * degrees["tp"],
        )

    def _place(self, replicas: Replicas) -> _C.GradientSync:
        model, mesh = self.model, self.mesh._handle
        if self.pipeline and self.is_sharded:
            return self.pipeline.shard(model, self.policy, self.settings["grad_accumulation_step"])
        if self.pipeline:
            self.pipeline.parameters.distribute()
            return make_reducer(replicas, self.settings)
        if replicas.compute_plain:
            plain = {
                name: parameter
                for name, parameter in model.named_parameters()
                if not self.is_sharded or is_left_out(parameter)
            }
            placement.keep_parameters_plain(plain, mesh)
        if self.is_sharded:
            group = ShardGroup(
                mesh, shard_count(self.plan), (0,), self.settings["grad_accumulation_step"]
            )
            return placement.shard_parameters(
                model, self.plan, group, self.policy, replicas.compute_plain
            )
        if not replicas.compute_plain:
            placement.split_parameters(model, self.plan, mesh)
        return make_reducer(replicas, self.settings)

    def apply(self, fill: Fill) -> None:
        model, settings, pipeline = self.model, self.settings, self.pipeline
        mesh = pipeline.job if pipeline else self.mesh._handle
        replicas = self._replicas()
        unset = initialize.names_on_meta(model)
        unread = placement.put_unread_on_meta(self.parameters, self.everyone)
        self.job.communicator.set_concurrency(settings["communi_parallel_mode"])
        self.job.communicator.set_all_to_all(settings["enable_alltoall"])
        with swappable_parameters(model):
            gradient_sync = self._place(replicas)
        if unset:
            initialize.allocate_buffers(model, mesh.device)
            fill(model, unset)
        for name, source in unread.items():
            source.fill(self.parameters[name])
        broadcasts = not replicas.compute_plain or settings["parameter_broadcast"]
        for buffer in model.buffers():
            buffer.data = mesh.broadcast(buffer.detach()) if broadcasts else buffer.to(mesh.device)
        for name, parameter in self.parameters.items():
            if not _C.is_distributed(parameter) and (broadcasts or name in unset):
                parameter.data = mesh.broadcast(parameter.detach())

        state = ParallelState(
            self.plan,
            replicas,
            gradient_sync,
            settings,
            self.planned.info.main_input,
            pipeline,
            self.planned.explanation,
            self.dataset,
            self.planned.info,
            self.options.loss_fn,
            self.options.mixes_samples,
        )
        state.gathered_dtype = self.policy.precision.param_dtype
        note_distributed(model)
        if pipeline is None:
            state.watch(list(model.parameters()))
        model.register_forward_pre_hook(state, with_kwargs=True)
        self._wrap_modules(replicas)
        state.example_switches = switches_of(model, as_if_training=True)
        self._save_groups()

    def _wrap_modules(self, replicas: Replicas) -> None:
        """Wraps the model's modules, from the innermost wrapper to the outermost."""
        model, plan, pipeline = self.model, self.plan, self.pipeline
        refuse_adapters(model)
        adapt_methods(model)
        keep_kernels(model)
        keep_tensors_on_load(model)
        dynamo.keep_package_from_tracing()
        dynamo.keep_draws_from_fusing()
        for head in self.heads:
            head.forward = DeferringForward(head, self.options.loss_chunk, self.compiler)  # type: ignore[method-assign]
        if self.float8_layers:
            use_float8(model, self.float8_layers, self.planned.info)
        if self.is_planned:
            route_experts(model)
            adapt_generation(model)
        else:
            run_parameter_adapters(model, {})
        localize_attention(model)
        localize_functions(plan.kernel_functions)
        localize_modules(model, plan.kernel_modules)
        adapt_sequence_kernels(model, plan.degrees["cp"] > 1)
        if plan.degrees["cp"] > 1:
            attend_in_context(model, adapt_eager_attention(model))
        install_boundaries(model, plan.activations, self.mesh._handle)
        if self.is_planned or self.compiler:
            stage_modules = (
                [path for stage in plan.stages.modules for path in stage] if plan.stages else []
            )
            entered = [*plan.gathered_by, *stage_modules, *plan.recomputed]
            has_kernels = bool(plan.kernel_functions or plan.kernel_modules)
            needs_dispatch = self.is_planned and self.planned.info.blocks_need_dispatch
            localize_blocks(model, replicas, needs_dispatch, has_kernels, entered, self.compiler)
        recomputed = [model.get_submodule(path) for path in plan.recomputed]
        activations.recompute_in_backward(
            recomputed, plan.recomputes_selectively, self.planned.info.draws_in_python
        )
        if self.options.offload_activations:
            activations.offload_saved_tensors(model)
        if not self.settings["loss_repeated_mean"] and plan.degrees["tp"] > 1:
            _count_loss_repeatedly(model, plan.degrees["tp"])
        if pipeline:
            pipeline.install_skips(model)
            replace_call(model, functools.partial(call_pipelined, model, pipeline))

    def _save_groups(self) -> None:
        job = self.job
        if path := self.settings["group_ckpt_save_file"]:
            voters = job.communicator, self.everyone.grid.ranks, "group_ckpt_save_file"
            own = [(ranks, backend) for ranks, backend in job.made_groups() if ranks[0] == job.rank]
            groups = gather_json(*voters, own)
            from_first(*voters, lambda: save_groups(path, self.plan, groups))


def parallelize_and_fill(
    model: nn.Module,
    example_batch: Batch,
    parallel: str | Plan,
    options: Options,
    fill: Fill,
    is_example_guessed: bool = False,
) -> None:
    if not isinstance(parallel, str | Plan):
        raise TypeError(f"parallel is a string such as 'dp=2,tp=2', or a Plan, not {parallel!r}")
    if find_state(model) or any(map(_C.is_distributed, model.parameters())):
        raise ValueError("this model is already distributed")
    count_rows(example_batch)  # Every rank refuses what is no batch, not only the one that plans.
    flex_attention.refuse_distributed_operands()
    task = replace(_task_for(model, parallel, options), is_example_guessed=is_example_guessed)
    choose_training_kernels(model)
    keep_convolution_states_split()
    # A strategy of parts counts the batch's tensors in their order.
    if isinstance(task.settings["dataset_strategy"], str):
        example_batch = with_samples_first(model, example_batch)
    if task.rank_count > place_in_job()[1]:
        _dry_run(model, example_batch, task)
    else:
        _Parallelization(model, example_batch, task).apply(fill)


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
    recompute: Recompute = None,
    offload_activations: bool = False,
    loss_chunk: int | None = None,
    schedule: str | PipelineSchedule | None = None,
    cuts: Sequence[str] | None = None,
    micro_batch: int | None = None,
    memory_limit: float | None = None,
    transport: str | None = None,
    sequence_parallel: bool | None = None,
    cluster: str | os.PathLike[str] | None = None,
    cp_method: str | None = None,
    loss_fn: LossFunction | None = None,
    float8: bool = False,
    compile: bool | dynamo.Backend = False,
) -> Model:
    """Splits a model over the job's ranks, in place, and returns it.

    The plan is worked out from one forward pass on the example, which needs no weights. Every rank
    must make this call, and takes its shards of rank 0's weights. The planner keeps whatever is
    given here, and chooses the rest.

    Args:
        model: Any module. One on the meta device is initialised in shards.
        example_batch: A dict of the model's keyword arguments. The plan is made for batches of this
            size.
        parallel: "auto" for the fastest plan that fits, degrees such as "fsdp=2,tp=2", both as in
            "auto,tp=2", or a `Plan`.
        device_type: Where the shards go. The default is the accelerator, if there is one.
        mixes_samples: Whether samples affect each other, as under batch norm. By default the
            example shows that.
        zero_stage: What fsdp shards, as in ZeRO: 1 for the optimizer's state, 2 for the gradients
            too, and 3 for the weights too. Without a search, the default is 3.
        mp_policy: A `MixedPrecisionPolicy`, to gather and compute in bf16 or fp16.
        offload_policy: A `CPUOffloadPolicy`, to keep the shards and the optimizer's state in host
            memory.
        recompute: Activation checkpointing: "none", "full", "selective", or a list of module names.
        offload_activations: Whether saved activations wait in host memory.
        loss_chunk: The most tokens whose logits the fused loss computes at a time.
        schedule: Under pp, the name of a schedule, or a `PipelineSchedule`.
        cuts: Under pp, the name of the module that begins each stage but the first. By default the
            stages are balanced.
        micro_batch: The number of rows that a replica runs at a time, for gradient accumulation.
        memory_limit: The bytes that each rank may use. The default is the device's memory.
        transport: Under pp, how stages exchange tensors: "edges" (the default), "batched" or
            "plain".
        sequence_parallel: Whether tp also splits the tokens between its matrix products.
        cluster: The figures to plan with: the name of a preset, or a file from `shardwright
            calibrate`.
        cp_method: Under cp, how attention is split: "ulysses", "ring" or "hybrid". The default is
            the fastest.
        loss_fn: The default loss of `forward_backward`. The plan is priced for it.
        float8: Whether the products of the blocks' linear layers run in FP8, through torchao.
        compile: True runs the blocks and the fused loss through `torch.compile`. It may also be a
            backend to use in place of Inductor.

    Example: docs/guides/own-loop.md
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
        sequence_parallel,
        cluster,
        cp_method,
        loss_fn,
        float8,
        compile,
    )
    initialize.expect_repeatable_values(model)
    parallelize_and_fill(model, example_batch, parallel, options, initialize.initialize)
    return model
